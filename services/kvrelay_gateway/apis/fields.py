"""The generation settings that OpenAI's bodies and SGLang's `sampling_params` both take."""

from typing import Literal

from msgspec import Struct

from kvrelay_gateway.apis.body import pick
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.input.request import SamplingParams, TokenLimit
from kvrelay_gateway.input.structured.sources import (
    Choices,
    GrammarSource,
    JsonSchema,
    StructuredOutputs,
    grammar_source,
)

# Each top-level field, and the member of `structured_outputs` that means the same.
SPELLINGS = {
    "json": ("json_schema", "guided_json"),
    "regex": ("regex", "guided_regex"),
    "choice": ("choices", "guided_choice"),
    "grammar": ("grammar", "guided_grammar", "ebnf"),
}


class NamedSchema(Struct):
    schema: JsonSchema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: JsonSchema | None = None  # where llama.cpp and others have it


class GenerationFields(SamplingParams, kw_only=True):
    max_completion_tokens: TokenLimit | None = None
    best_of: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    regex: str | None = None
    choices: Choices | None = None
    grammar: str | None = None
    # These are SGLang's spellings, and vLLM's older ones.
    json_schema: JsonSchema | None = None
    ebnf: str | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None

    def sampling(self, default_max_tokens: int | None) -> SamplingParams:
        if self.best_of not in (None, self.n):
            raise bad_field("best_of", "not supported, unless it equals n")
        given = self.max_completion_tokens, self.max_tokens
        limit = next((each for each in given if each is not None), default_max_tokens)
        limit = None if limit == -1 else limit
        if limit is not None and self.min_tokens > limit:
            raise bad_field("min_tokens", f"may not be more than max_tokens, which is {limit}")
        return pick(SamplingParams, self, max_tokens=limit)

    def constraint(self) -> GrammarSource | None:
        given = {
            name: StructuredOutputs(**{member: value})
            for member, names in SPELLINGS.items()
            for name in names
            if (value := getattr(self, name)) is not None
        }
        if self.structured_outputs is not None:
            given["structured_outputs"] = self.structured_outputs
        if self.response_format and self.response_format.type != "text":
            given["response_format"] = _from_response_format(self.response_format)
        if len(given) > 1:
            first, second, *_ = given
            raise bad_field(second, f"cannot be combined with {first}")
        return next((grammar_source(*each) for each in given.items()), None)


def _from_response_format(format: ResponseFormat) -> StructuredOutputs:
    schema = format.json_schema.schema if format.json_schema else format.schema
    if schema is not None:
        return StructuredOutputs(json=schema)
    if format.type == "json_object":
        return StructuredOutputs(json_object=True)
    raise bad_field("response_format", "json_schema needs json_schema.schema")
