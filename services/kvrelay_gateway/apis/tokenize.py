"""`/tokenize` and `/detokenize`, as vLLM has them. Both run on any thread."""

from typing import Any

from msgspec import Struct

from kvrelay_gateway import limits
from kvrelay_gateway.apis.base import Json
from kvrelay_gateway.apis.body import parse_body, pick
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.input.images.reader import place_pictures
from kvrelay_gateway.input.messages import (
    Conversation,
    Effort,
    Messages,
    ToolChoice,
    Tools,
    images_in,
)
from kvrelay_gateway.input.processor import InputProcessor
from kvrelay_gateway.input.prompts import check_token_ids


class TokenizeBody(Struct, kw_only=True):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: Messages | None = None
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]


def tokenize(inputs: InputProcessor, raw: bytes) -> Json:
    body = parse_body(raw, TokenizeBody, lambda body: images_in(body.messages))
    inputs.check_model(body.model)
    if (body.prompt is None) == (body.messages is None):
        raise bad_field("prompt", "give either prompt or messages")
    limit, with_special = _limit(inputs), body.add_special_tokens
    if body.prompt is None:
        tokens = conversation_tokens(inputs, pick(Conversation, body))
    else:
        tokens = inputs.tokenizer.encode(body.prompt, add_special_tokens=with_special, limit=limit)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": inputs.config.context_length}


def conversation_tokens(inputs: InputProcessor, conversation: Conversation) -> list[int]:
    tokens = inputs.prompts.render(conversation, _limit(inputs))
    if pictures := inputs.images.read("messages", images_in(conversation.messages)):
        tokens, _ = place_pictures("messages", tokens, inputs.config.image_token, pictures)
    return tokens


def detokenize(inputs: InputProcessor, raw: bytes) -> Json:
    body = parse_body(raw, DetokenizeBody)
    inputs.check_model(body.model)
    if len(body.tokens) > (limit := _limit(inputs)):
        raise bad_field("tokens", f"may be at most {limit}")
    check_token_ids("tokens", body.tokens, inputs.config.vocab_size)
    return {"prompt": inputs.tokenizer.decode(body.tokens)}


def _limit(inputs: InputProcessor) -> int:
    """It is more than the context, since clients count a text to learn that it is too long."""
    return max(2 * inputs.config.context_length, limits.MIN_TOKENIZE_LIMIT)
