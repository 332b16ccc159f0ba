"""A conversation, in the form that chat templates take, and which every API converts to."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

ToolName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:-]{1,128}\Z")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MAX_MESSAGES, MAX_TOOLS = 8192, 256


class ImageUrl(Struct):
    url: str
    detail: str | None = None


class ContentPart(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None
    refusal: str | None = None
    thinking: "str | list[ContentPart] | None" = None


class Function(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomTool(Struct):
    """It takes free text, where a function takes JSON."""

    name: ToolName
    description: str | None = None
    format: dict[str, Any] | None = None


class Tool(Struct):
    function: Function | None = None
    custom: CustomTool | None = None
    type: Literal["function", "custom"] = "function"


class AllowedTools(Struct):
    tools: list[Tool]
    mode: Literal["auto", "required"] = "auto"


class NamedChoice(Struct):
    """It names one tool that must be called, or those that may be."""

    function: Function | None = None
    custom: CustomTool | None = None
    allowed_tools: AllowedTools | None = None
    type: Literal["function", "custom", "allowed_tools"] = "function"


class CalledFunction(Struct):
    name: str
    arguments: Any = None


class CalledCustomTool(Struct):
    name: str
    input: str = ""


class ToolCall(Struct, omit_defaults=True):
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None
    id: str | None = None


Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | NamedChoice


class ChatMessage(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for the same
    refusal: str | None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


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
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
