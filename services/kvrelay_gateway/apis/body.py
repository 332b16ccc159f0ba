"""Reads a JSON body into a struct, within the limits on its size."""

import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from kvrelay_gateway import limits
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.input.messages import ImageUrl

logger = logging.getLogger(__name__)

MAX_LOGGED_FIELDS = 1024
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
    "background": (False,),
    "mcp_servers": ([],),
    "use_beam_search": (False,),
} | dict.fromkeys(
    [
        *("custom_logit_processor", "structural_tag", "guided_whitespace_pattern"),
        *("audio_data", "video_data", "input_embeds", "token_ids_logprob", "session_params"),
        *("audio", "prediction", "web_search_options", "conversation", "container"),
        *("chat_template", "lora_path", "prompt_logprobs", "truncate_prompt_tokens"),
    ],
    (),
)
# Other servers' own bookkeeping, which has no bearing on a reply.
IMMATERIAL = {
    *("user", "metadata", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "rid", "spaces_between_special_tokens"),
    *("store", "verbosity", "reasoning_effort", "stream_options", "prompt_cache_options"),
    *("truncation", "max_tool_calls", "cache_control", "context_management"),
}
B = TypeVar("B", bound=Struct)
_logged_fields: set[str] = set()


def parse_body(
    raw: bytes, kind: type[B], images_of: Callable[[B], list[ImageUrl]] = lambda _: []
) -> B:
    """Null means absent, and an unknown field is logged once. Images may pass the body's limit."""
    too_large = f"the body, images aside, is larger than the limit of {limits.MAX_BODY_BYTES} bytes"
    if len(raw) > limits.MAX_BODY_BYTES and raw.count(b",") > limits.MAX_BODY_BYTES // 2:
        raise ApiError(413, too_large)  # known without building its millions of values
    if len(raw) > limits.MAX_BRACKETS and raw.count(b"[") + raw.count(b"{") > limits.MAX_BRACKETS:
        raise ApiError(400, f"the JSON body has more than {limits.MAX_BRACKETS} opening brackets")
    try:
        document = msgspec.json.decode(raw.decode("utf-8-sig"), type=dict[str, Any])
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ApiError(400, f"the body is not a JSON object in UTF-8: {error}") from error
    if len(document) > limits.MAX_FIELDS:
        raise ApiError(400, f"the JSON body has more than {limits.MAX_FIELDS} fields")
    body = convert_fields(document, kind)
    if len(raw) > limits.MAX_BODY_BYTES:
        # As JSON, in which a line break of base64 takes two bytes, and so may a slash.
        urls = (each.url for each in images_of(body))
        spelled = sum(len(url) + sum(map(url.count, "/\r\n")) for url in urls)
        if len(raw) - spelled > limits.MAX_BODY_BYTES:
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


def pick(kind: type[B], body: Struct, **changes: Any) -> B:
    """Makes a `kind` from those of its fields that `body` has too."""
    given = msgspec.structs.asdict(body)
    return kind(**{name: given[name] for name in kind.__struct_fields__ if name in given} | changes)
