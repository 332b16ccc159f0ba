"""A Responses body, and the conversation that its items hold."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from kvrelay_gateway.apis.fields import GenerationFields, ResponseFormat
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.input.messages import (
    MAX_TOOLS,
    AllowedTools,
    CalledCustomTool,
    CalledFunction,
    ChatMessage,
    ContentPart,
    Conversation,
    CustomTool,
    Effort,
    Function,
    ImageUrl,
    NamedChoice,
    Tool,
    ToolCall,
    ToolChoice,
    ToolName,
)
from kvrelay_gateway.input.request import NonNegative


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


class Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str = ""
    arguments: Any = None
    input: str = ""
    output: str | list[Part] | None = None


class DeclaredTool(Struct, omit_defaults=True):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom")

    def converted(self, field: str) -> Tool:
        if not self.name:
            raise bad_field(field, f"a {self.type} tool needs a name")
        if self.type == "custom":
            return Tool(custom=CustomTool(self.name, self.description, self.format))
        return Tool(Function(self.name, self.description, self.parameters, self.strict))


class Choice(DeclaredTool, omit_defaults=True):
    mode: Literal["auto", "required"] | None = None
    tools: list[DeclaredTool] | None = None


class TextConfig(Struct, omit_defaults=True):
    format: dict[str, Any] | None = None
    verbosity: str | None = None


class ReasoningConfig(Struct):
    effort: Effort | None = None
    summary: str | None = None


class ResponsesBody(GenerationFields, kw_only=True):
    model: str | None = None
    input: str | list[Item] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: Annotated[str, Meta(max_length=256)] | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: NonNegative | None = None
    tools: Annotated[list[DeclaredTool], Meta(max_length=MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = field(default_factory=TextConfig)
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    include: list[str] = field(default_factory=list)
    metadata: Annotated[dict[str, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)] = (
        field(default_factory=dict)
    )
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    thinking_token_budget: NonNegative | None = None

    def chat_messages(self) -> list[ChatMessage]:
        if isinstance(self.input, str):
            return [ChatMessage("user", self.input)]
        return as_messages(self.input)

    def conversation(self, history: list[ChatMessage]) -> Conversation:
        """A hosted tool, which OpenAI itself would run, is left out."""
        opening = [ChatMessage("system", self.instructions)] if self.instructions else []
        return Conversation(
            messages=opening + history,
            tools=[each.converted("tools") for each in self.tools if not each.is_hosted],
            tool_choice=self._choice(),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
            thinking_token_budget=self.thinking_token_budget,
        )

    def format(self) -> ResponseFormat | None:
        if not (format := self.text.format):
            return self.response_format
        if format.get("type") not in ("text", "json_object", "json_schema"):
            raise bad_field("text", "format.type must be text, json_object or json_schema")
        return ResponseFormat(format["type"], schema=format.get("schema"))

    def _choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            if choice == "required":
                _refuse_if_all_hosted(self.tools)
            return choice
        allowed, mode = choice.tools or [], choice.mode or "auto"
        if choice.type != "allowed_tools":
            _refuse_if_all_hosted([choice])
            tool = choice.converted("tool_choice")
            return NamedChoice(tool.function, tool.custom)
        if mode == "required":
            _refuse_if_all_hosted(allowed)
        tools = [each.converted("tool_choice") for each in allowed if not each.is_hosted]
        return NamedChoice(allowed_tools=AllowedTools(tools, mode))


def as_messages(items: Iterable[Item]) -> list[ChatMessage]:
    """The reasoning, text and calls that follow one another are one turn of the assistant's."""
    messages: list[ChatMessage] = []

    def turn() -> ChatMessage:
        if not messages or messages[-1].role != "assistant":
            messages.append(ChatMessage("assistant"))
        return messages[-1]

    for item in items:
        match item.type:
            case "message" if item.role == "assistant":
                message = turn()
                earlier = message.content if isinstance(message.content, list) else []
                earlier += _parts(item.content)
                message.content = earlier
            case "message" if item.role and item.content is not None:
                messages.append(ChatMessage(item.role, _parts(item.content)))
            case "reasoning":
                thought = "".join(each.text or "" for each in _parts(item.content or item.summary))
                turn().reasoning_content = (turn().reasoning_content or "") + thought
            case "function_call" | "custom_tool_call":
                calls = turn().tool_calls = turn().tool_calls or []
                calls.append(_call(item))
            case "function_call_output" | "custom_tool_call_output":
                messages.append(ChatMessage("tool", _parts(item.output), tool_call_id=item.call_id))
            case "message":
                raise bad_field("input", "a message needs a role and content")
            case other:
                raise bad_field("input", f"an item of type {other!r:.50} cannot be read here")
    return messages


def _call(item: Item) -> ToolCall:
    if item.type == "custom_tool_call":
        return ToolCall(custom=CalledCustomTool(item.name, item.input), id=item.call_id)
    return ToolCall(CalledFunction(item.name, item.arguments), id=item.call_id)


def _parts(content: str | list[Part] | None) -> list[ContentPart]:
    if not isinstance(content, list):
        return [ContentPart("text", content or "")]
    return list(map(_part, content))


def _part(part: Part) -> ContentPart:
    if part.type == "input_image" and part.image_url:
        return ContentPart("image_url", image_url=ImageUrl(part.image_url, part.detail))
    if part.type == "refusal" or part.type.endswith("text"):
        return ContentPart("text", part.text or part.refusal or "")
    known = "text, and images by image_url"
    raise bad_field("input", f"this {part.type!r:.50} part cannot be read; these can: {known}")


def _refuse_if_all_hosted(tools: list[DeclaredTool]) -> None:
    if tools and all(each.is_hosted for each in tools):
        problem = f"{tools[0].type!r:.50} is a hosted tool, which this server cannot run"
        raise bad_field("tool_choice", problem, "unsupported_parameter")
