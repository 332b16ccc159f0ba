"""SGLang's native routes, as an adapter over the request path of OpenAI's."""
