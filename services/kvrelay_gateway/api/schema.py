"""Request bodies, and their limits."""

import logging
import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvrelay_gateway.errors import ApiError, bad_field

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 8 * 2**20
# Parsing holds the GIL, for seconds if it builds millions of containers. Brackets bound those.
MAX_BRACKETS = 2**18
MAX_FIELDS = 256
MAX_SEQUENCES = 2048  # prompts times n
MAX_TOTAL_PROMPT_TOKENS = 2**22  # over all those sequences
MAX_PROMPT_LOGPROBS = 2**20  # entries, alternatives included
MAX_TEMPLATE_KWARGS_DEPTH = 32
MAX_LOGGED_FIELDS = 1024

NonNegative = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=256)]

# Known fields that cannot be honoured, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "response_format": ({"type": "text"},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "store": (False,),
    "use_beam_search": (False,),
} | dict.fromkeys(
    [
        *("regex", "choices", "grammar", "structured_outputs", "json_schema", "ebnf"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("audio", "prediction", "reasoning_effort", "verbosity", "web_search_options"),
        *("chat_template", "lora_path", "prompt_logprobs", "truncate_prompt_tokens"),
    ],
    (),
)
# OpenAI's own bookkeeping, which has no bearing on a reply.
IMMATERIAL = {
    *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention"),
}


class Body(Struct, kw_only=True):
    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationBody(Body, kw_only=True):
    max_tokens: NonNegative | None = None
    max_completion_tokens: NonNegative | None = None
    min_tokens: NonNegative = 0
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    best_of: int | None = None
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Fraction = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[
        dict[str, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)
    ] = {}
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=32)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    return_token_ids: bool = False


class CompletionBody(GenerationBody, kw_only=True):
    prompt_field: ClassVar[str] = "prompt"
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True


class ContentPart(Struct):
    type: str
    text: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=8192)]


class ChatBody(GenerationBody, kw_only=True):
    prompt_field: ClassVar[str] = "messages"
    messages: Messages
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


B = TypeVar("B", bound=Body)
_logged_fields: set[str] = set()


def parse_body(raw: bytes, kind: type[B]) -> B:
    """Null means absent. An unknown field is ignored, and logged once."""
    if raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS:
        raise ApiError(400, f"the JSON body has more than {MAX_BRACKETS} opening brackets")
    try:
        document = msgspec.json.decode(raw.decode("utf-8-sig"), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object in UTF-8: {error}") from error
    if len(document) > MAX_FIELDS:
        raise ApiError(400, f"the JSON body has more than {MAX_FIELDS} fields")
    fields = {
        # JSON has one kind of number, and some clients write 5 as 5.0.
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in document.items()
        if value is not None
    }
    for name, harmless in UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            raise bad_field(name, "not supported by this server", "unsupported_parameter")
    for name in fields.keys() - {*kind.__struct_fields__, *UNSUPPORTED, *IMMATERIAL}:
        if name[:64] not in _logged_fields and len(_logged_fields) < MAX_LOGGED_FIELDS:
            _logged_fields.add(name[:64])
            logger.warning("ignoring the unknown request field %r", name[:64])
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        *_, field = re.findall(r"(?:- at `\$\.|required field `)(\w+)", str(error)) or ["body"]
        raise bad_field(field, str(error)[:500]) from error
