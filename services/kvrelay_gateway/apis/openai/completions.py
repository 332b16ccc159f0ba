"""`/v1/completions`."""

from kvrelay_gateway.apis.base import Api, Encoder, Json, new_request_id
from kvrelay_gateway.apis.body import parse_body
from kvrelay_gateway.apis.openai.common import OpenAiBody, OpenAiEncoder
from kvrelay_gateway.formats.vocabulary import Vocabulary
from kvrelay_gateway.input.prompts import split_prompts
from kvrelay_gateway.input.request import Request, TopLogprobs
from kvrelay_gateway.output.events import Event, Token, joined

DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAiBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True


class Completions(Api):
    takes_messages = False

    def parse(self, raw: bytes, api_key: str | None) -> tuple[Request, Encoder]:
        body = parse_body(raw, CompletionBody)
        with_logprobs = body.logprobs is not None
        request = Request(
            id=new_request_id("cmpl"),
            model=body.model,
            stream=body.stream,
            sampling=body.sampling(max(DEFAULT_MAX_TOKENS, body.min_tokens)),
            constraint=body.constraint(),
            prompts=split_prompts(body.prompt),
            add_special_tokens=body.add_special_tokens,
            echo=body.echo,
            top_logprobs=body.logprobs,
            score_from=0 if body.echo and with_logprobs else None,
            field_names={"score_from": "echo"},
        )
        return request, CompletionEncoder("text_completion", body, with_logprobs=with_logprobs)


class CompletionEncoder(OpenAiEncoder):
    def _content(self, events: list[Event]) -> Json:
        return {"text": joined(events)}

    def _logprobs(self, tokens: list[Token], vocabulary: Vocabulary) -> Json:
        def alternatives(token: Token) -> dict[str, float] | None:
            """The token itself is always among them. Of two with one label, the likelier stays."""
            if not token.logprob:
                return None
            table: dict[str, float] = {}
            for id, value in (*token.logprob.top, (token.id, token.logprob.value)):
                table.setdefault(vocabulary.label(id), value)
            return table

        return {
            "tokens": [vocabulary.label(token.id) for token in tokens],
            "token_logprobs": [token.logprob and token.logprob.value for token in tokens],
            "top_logprobs": [alternatives(token) for token in tokens],
            "text_offset": [token.text_offset for token in tokens],
        }
