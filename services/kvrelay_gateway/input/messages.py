"""A conversation, in the form that chat templates take, and which every API converts to."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct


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


class Conversation(Struct, kw_only=True):
    messages: list[ChatMessage]
    tools: list[Tool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None  # by default, unless the last message is continued
    continue_final_message: bool = False
