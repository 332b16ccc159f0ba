"""A Messages body, and the conversation that it holds."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from kvrelay_gateway.apis.fields import GenerationFields, ResponseFormat
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.input.messages import (
    MAX_MESSAGES,
    MAX_TOOLS,
    CalledFunction,
    ChatMessage,
    ContentPart,
    Conversation,
    Effort,
    Function,
    NamedChoice,
    Tool,
    ToolCall,
    ToolChoice,
    ToolName,
)
from kvrelay_gateway.input.request import NonNegative, StopString

# Some clients open the system prompt with this line. It differs in every request, so with it no
# page would ever be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class Source(Struct):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""


class Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    source: Source | str | None = None
    id: str | None = None
    name: str = ""
    input: Any = None
    tool_use_id: str | None = None
    content: Any = None  # of a tool's result: text, or blocks
    is_error: bool | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class DeclaredTool(Struct):
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None  # Anthropic's own tools have none
    strict: bool | None = None


class Choice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: str
    budget_tokens: NonNegative | None = None


class OutputConfig(Struct):
    effort: Effort | None = None
    format: ResponseFormat | None = None


class MessagesBody(GenerationFields, kw_only=True):
    model: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Block] = ""
    stream: bool = False
    stop_sequences: Annotated[tuple[StopString, ...], Meta(max_length=32)] = ()
    tools: Annotated[list[DeclaredTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Choice = field(default_factory=Choice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def chat_messages(self) -> list[ChatMessage]:
        system = "".join(_BILLING_LINE.sub("", each.text) for each in _blocks(self.system))
        turns = [part for message in self.messages for part in _convert(message)]
        return [ChatMessage("system", system), *turns] if system else turns

    def conversation(self) -> Conversation:
        """A tool that Anthropic itself would run is left out."""
        tools = [
            Tool(Function(each.name, each.description, each.input_schema, each.strict))
            for each in self.tools
            if each.name and each.input_schema is not None
        ]
        messages, thinking = self.chat_messages(), self.thinking
        last = messages[-1] if messages else None
        is_prefilled = bool(last and last.role == "assistant" and not last.tool_calls)
        if last and is_prefilled and not last.content:
            messages, is_prefilled = messages[:-1], False
        return Conversation(
            messages=messages,
            tools=tools,
            tool_choice=self._choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=is_prefilled,
            reasoning_effort=self.output_config.effort,
            enable_thinking=thinking.type != "disabled" if thinking else None,
            thinking_token_budget=thinking.budget_tokens if thinking else None,
        )

    def _choice(self) -> ToolChoice:
        kind, name = self.tool_choice.type, self.tool_choice.name
        hosted = [each.name for each in self.tools if each.input_schema is None]
        needs_hosted = name in hosted if kind == "tool" else len(hosted) == len(self.tools)
        if kind in ("tool", "any") and hosted and needs_hosted:
            problem = f"{name or hosted[0]} is a hosted tool, which this server cannot run"
            raise bad_field("tool_choice", problem, "unsupported_parameter")
        if kind == "tool":
            return NamedChoice(Function(name) if name else None)
        return "required" if kind == "any" else kind


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content


def _convert(message: Message) -> Iterator[ChatMessage]:
    """Tools' results become messages of their own, ahead of whatever else the user says."""
    parts, calls, thought, has_results = [], [], "", False
    for block in _blocks(message.content):
        if block.type == "tool_result":
            has_results = True
            yield ChatMessage("tool", _result(block), tool_call_id=block.tool_use_id)
        elif block.type == "tool_use":
            calls.append(ToolCall(CalledFunction(block.name, block.input), id=block.id))
        elif block.type == "thinking":
            thought += block.thinking
        elif block.type != "redacted_thinking" and (block.type != "text" or block.text):
            parts.append(_part(block))
    if parts or not has_results:
        yield ChatMessage(message.role, parts, tool_calls=calls, reasoning_content=thought)


def _result(block: Block) -> list[ContentPart]:
    try:
        content: str | list[Block] = msgspec.convert(block.content or "", str | list[Block])
    except msgspec.ValidationError as error:
        raise bad_field("messages", f"the content of a tool_result: {error}") from error
    opening = [ContentPart("text", "Error: ")] if block.is_error else []
    return [*opening, *map(_part, _blocks(content))]


def _part(block: Block) -> ContentPart:
    match block:
        case Block(type="text"):
            return ContentPart("text", block.text)
        case Block(type="image", source=Source(type="base64", media_type=kind, data=data)):
            return ContentPart("image_url", image_url=f"data:{kind};base64,{data}")
        case Block(type="image", source=Source(type="url", url=url)):
            return ContentPart("image_url", image_url=url)
        case Block(type="document", source=Source(type="text", data=text)):
            return ContentPart("text", text)
    known = (
        "text, images as base64 or a URL, documents as text, thinking, and tools' use and results"
    )
    raise bad_field("messages", f"this {block.type!r:.50} block cannot be read; these can: {known}")
