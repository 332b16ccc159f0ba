"""Request bodies, and their limits."""

import logging
import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvrelay_gateway.errors import ApiError, bad_field

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 8 * 2**20  # images aside
# Parsing holds the GIL, for seconds if it builds millions of containers. Brackets bound those.
MAX_BRACKETS = 2**18
MAX_FIELDS = 256
MAX_SEQUENCES = 2048  # prompts times n
MAX_TOTAL_PROMPT_TOKENS = 2**22  # over all those sequences
MAX_PROMPT_LOGPROBS = 2**20  # entries, alternatives included
MAX_TEMPLATE_KWARGS_DEPTH = 32
MAX_SCHEMA_DEPTH = 120  # llguidance reads JSON up to 128 deep
MAX_SCHEMA_REFS = 1024
MAX_GRAMMAR_CHARS = 2**19
MAX_PROCESSOR_ARGS_BYTES = 2**16
MAX_LOGGED_FIELDS = 1024

NonNegative = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=256)]

# Known fields that a route may be unable to honour, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "suffix": ("",),
    "stop_regex": ([], ""),
    "image_data": ([],),
    "return_hidden_states": (False,),
    "store": (False,),
    "use_beam_search": (False,),
} | dict.fromkeys(
    [
        *("custom_logit_processor", "structural_tag", "guided_whitespace_pattern"),
        *("audio_data", "video_data", "input_embeds", "token_ids_logprob", "session_params"),
        *("audio", "prediction", "reasoning_effort", "verbosity", "web_search_options"),
        *("chat_template", "lora_path", "prompt_logprobs", "truncate_prompt_tokens"),
    ],
    (),
)
# Other servers' own bookkeeping, which has no bearing on a reply.
IMMATERIAL = {
    *("user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "rid", "spaces_between_special_tokens"),
}


class Body(Struct, kw_only=True):
    model: str | None = None

    def image_urls(self) -> "list[ImageUrl]":
        """In the order in which they stand."""
        return []


class StreamOptions(Struct):
    include_usage: bool | None = None


JsonSchema = dict[str, Any] | str | bool
Choices = Annotated[list[str], Meta(min_length=1, max_length=2**16)]


class NamedSchema(Struct):
    schema: JsonSchema | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct, kw_only=True):
    """vLLM's object."""

    json: JsonSchema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    whitespace_pattern: str | None = None
    structural_tag: Any = None
    disable_additional_properties: bool | None = None


class ProcessorRequest(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=256)]
    args: dict[str, Any] | None = None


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
    return_token_origins: bool = False
    logits_processors: Annotated[tuple[ProcessorRequest, ...], Meta(max_length=8)] = ()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    regex: str | None = None
    choices: Choices | None = None
    grammar: str | None = None
    # SGLang's spellings, and vLLM's older ones.
    json_schema: JsonSchema | None = None
    ebnf: str | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None


class CompletionBody(GenerationBody, kw_only=True):
    prompt_field: ClassVar[str] = "prompt"
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None


class Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class NamedChoice(Struct):
    function: Function
    type: Literal["function"] = "function"


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct):
    function: CalledFunction
    id: str | None = None


Tools = Annotated[list[Tool], Meta(max_length=256)]
ToolChoice = Literal["none", "auto", "required"] | NamedChoice


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=8192)]


def as_image_url(given: ImageUrl | str) -> ImageUrl:
    return ImageUrl(given) if isinstance(given, str) else given


def images_in(messages: list[ChatMessage] | None) -> list[ImageUrl]:
    return [
        as_image_url(part.image_url)
        for message in messages or ()
        if isinstance(message.content, list)
        for part in message.content
        if part.type == "image_url" and part.image_url is not None
    ]


class ChatBody(GenerationBody, kw_only=True):
    prompt_field: ClassVar[str] = "messages"
    messages: Messages
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def image_urls(self) -> list[ImageUrl]:
        return images_in(self.messages)


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def image_urls(self) -> list[ImageUrl]:
        return images_in(self.messages)


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


B = TypeVar("B", bound=Body)
_logged_fields: set[str] = set()


def check_depth(field: str, value: object, limit: int) -> None:
    level = [value]
    for _ in range(limit + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [
            item
            for each in containers
            for item in (each.values() if isinstance(each, dict) else each)
        ]
    raise bad_field(field, f"may nest at most {limit} deep")


def parse_body(raw: bytes, kind: type[B]) -> B:
    """Null means absent. An unknown field is ignored, and logged once."""
    too_large = f"the body, images aside, is larger than the limit of {MAX_BODY_BYTES} bytes"
    if len(raw) > MAX_BODY_BYTES and raw.count(b",") > MAX_BODY_BYTES // 2:
        raise ApiError(413, too_large)  # known without building its millions of values
    if raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS:
        raise ApiError(400, f"the JSON body has more than {MAX_BRACKETS} opening brackets")
    try:
        document = msgspec.json.decode(raw.decode("utf-8-sig"), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object in UTF-8: {error}") from error
    if len(document) > MAX_FIELDS:
        raise ApiError(400, f"the JSON body has more than {MAX_FIELDS} fields")
    body = convert_fields(document, kind)
    if len(raw) > MAX_BODY_BYTES:
        # As JSON, in which a line break of base64 takes two bytes, and so may a slash.
        urls = (each.url for each in body.image_urls())
        spelled = sum(len(url) + sum(map(url.count, "/\r\n")) for url in urls)
        if len(raw) - spelled > MAX_BODY_BYTES:
            raise ApiError(413, too_large)
    return body


def convert_fields(document: dict[str, Any], kind: type[B]) -> B:
    fields = {
        # JSON has one kind of number, and some clients write 5 as 5.0.
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in document.items()
        if value is not None
    }
    for name, value in fields.items():
        if name in kind.__struct_fields__ or name in IMMATERIAL:
            continue
        if name in UNSUPPORTED:
            if value not in UNSUPPORTED[name]:
                raise bad_field(name, "not supported by this server", "unsupported_parameter")
        elif name[:64] not in _logged_fields and len(_logged_fields) < MAX_LOGGED_FIELDS:
            _logged_fields.add(name[:64])
            logger.warning("ignoring the unknown request field %r", name[:64])
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        *_, field = re.findall(r"(?:- at `\$\.|required field `)(\w+)", str(error)) or ["body"]
        raise bad_field(field, str(error)[:500]) from error
