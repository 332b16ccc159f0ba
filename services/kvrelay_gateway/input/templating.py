"""Turns a conversation into what a chat template reads: plain messages, and variables."""

from typing import Any

from kvrelay_gateway import limits
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.formats.tokenizer import IMAGE_MARK
from kvrelay_gateway.input.messages import MAX_MESSAGES, ChatMessage, ContentPart, Conversation
from kvrelay_gateway.input.tools import past_call

# Templates that take an effort know only these three.
_TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
# For a model whose template takes none, an effort is this many tokens of reasoning at most.
_EFFORT_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}


def template_messages(conversation: Conversation) -> list[dict[str, Any]]:
    if not 0 < len(conversation.messages) <= MAX_MESSAGES:
        raise bad_field("messages", f"must come to between 1 and {MAX_MESSAGES} messages")
    return [_plain(message) for message in conversation.messages]


def template_variables(conversation: Conversation) -> dict[str, Any]:
    """The client's own `chat_template_kwargs` win."""
    given, effort = conversation.chat_template_kwargs, conversation.reasoning_effort
    limits.check_depth("chat_template_kwargs", given, limits.MAX_TEMPLATE_KWARGS_DEPTH)
    variables: dict[str, Any] = {}
    thinks = conversation.enable_thinking
    if effort:
        variables["reasoning_effort"] = _TEMPLATE_EFFORTS.get(effort, effort)
        thinks = effort != "none" if thinks is None else thinks
    if thinks is not None:  # DeepSeek and Granite have the second name
        variables |= {"enable_thinking": thinks, "thinking": thinks}
    return variables | given


def thinking_budget(conversation: Conversation, *, template_takes_effort: bool) -> int | None:
    if conversation.thinking_token_budget is not None:
        return conversation.thinking_token_budget
    if template_takes_effort and conversation.reasoning_effort != "none":
        return None
    return _EFFORT_BUDGETS.get(conversation.reasoning_effort or "")


def text_of(message: ChatMessage) -> str:
    if message.content is None and message.role not in ("assistant", "tool"):
        raise bad_field("messages", f"a {message.role} message needs content")
    if isinstance(message.content, list):
        return "".join(map(_text_of_part, message.content))
    return message.content or message.refusal or ""


def _plain(message: ChatMessage) -> dict[str, Any]:
    role = "system" if message.role == "developer" else message.role
    optional = {
        "name": message.name,
        "tool_calls": [past_call(call) for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning or _thought(message),
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": role, "content": text_of(message), **given}


def _thought(message: ChatMessage) -> str:
    parts = message.content if isinstance(message.content, list) else []
    thoughts = (each.thinking or each.text or "" for each in parts if each.type == "thinking")
    return "".join(
        each if isinstance(each, str) else "".join(part.text or "" for part in each)
        for each in thoughts
    )


def _text_of_part(part: ContentPart) -> str:
    if part.type == "text" and part.text is not None:
        return part.text
    if part.type == "image_url" and part.image_url is not None:
        return IMAGE_MARK
    if part.type in ("refusal", "thinking", "redacted_thinking"):
        return part.refusal or ""
    if part.type in ("text", "image_url"):
        raise bad_field("messages", f"a part of type {part.type} needs the field {part.type}")
    known = "text, image_url, thinking and refusal"
    raise bad_field("messages", f"only {known} parts are read, and not {part.type!r:.50}")
