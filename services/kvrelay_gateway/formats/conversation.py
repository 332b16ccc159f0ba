"""How a model's template shows a chat, and a chat's messages and tools as it can show them.

All of it is learned at start-up, by rendering samples. What a template would leave out (tools,
past calls, their results, or some system messages) is written into the messages' text.
"""

import json
import logging
import re
from itertools import count
from typing import TypeVar

from kvrelay.errors import StartupError
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.formats.calls.arguments import JsonArguments
from kvrelay_gateway.formats.calls.format import CallFormat
from kvrelay_gateway.formats.families import CALL_FORMATS, REASONING_FORMATS, hermes
from kvrelay_gateway.formats.history import Json
from kvrelay_gateway.formats.reasoning import THINK, Thinking
from kvrelay_gateway.formats.tokenizer import ModelTokenizer

logger = logging.getLogger(__name__)

F = TypeVar("F")

TAIL_TOKENS = 16  # of a prompt, in which a template opens or closes a thought
INSTRUCTIONS = "You can call these functions:\n{tools}\n\nWrite each call like this:\n{call}"

_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A"}}}
_FUNCTION = {"name": "probe", "description": "DESCRIBED", "parameters": _PARAMETERS}
_CALL = {"name": "probe", "arguments": {"sample": "PASSED"}}
_SAMPLE_TOOLS = [{"type": "function", "function": _FUNCTION}]
_SAMPLE_TURNS: list[Json] = [
    {"role": "user", "content": "?"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abcdefghi", "type": "function", "function": _CALL}],
    },
    {"role": "tool", "content": "ANSWERED", "tool_call_id": "abcdefghi"},
]


class ChatFormat:
    def __init__(
        self, tokenizer: ModelTokenizer, calls: str | None = None, reasoning: str | None = None
    ) -> None:
        """`calls` and `reasoning` name formats to take in place of the template's."""
        self._tokenizer = tokenizer
        template = tokenizer.template
        self.takes_effort = "reasoning_effort" in template
        own_reasoning = next((x for x in REASONING_FORMATS.values() if x.sign in template), None)
        own_reasoning = _named(REASONING_FORMATS, reasoning, "--reasoning-parser") or own_reasoning
        self._can_think, self.reasoning = bool(own_reasoning), own_reasoning or THINK

        # Templates that cannot show these refuse them, or leave them out without a word.
        self._takes_system = self._shows_all("system", "user")
        self._takes_two_systems = self._shows_all("system", "system", "user")
        self._takes_late_system = self._shows_all("system", "user", "assistant", "system", "user")
        self._takes_repeats = self._shows_all("user", "user", "assistant", "assistant", "user")

        with_tools = self._render(_SAMPLE_TURNS[:1], _SAMPLE_TOOLS)
        with_calls = self._render(_SAMPLE_TURNS, _SAMPLE_TOOLS)
        own = _find_call_format(template, with_calls)
        chosen = _named(CALL_FORMATS, calls, "--tool-call-parser")
        self._has_own_calls, self.calls = bool(chosen or own), chosen or own or hermes.CALLS
        if chosen and not (_is_whole(with_calls) or isinstance(chosen.arguments, JsonArguments)):
            raise StartupError(f"--tool-call-parser {calls} needs a template that shows its calls")
        own = chosen or own
        self._shows_tools = bool(own) and "DESCRIBED" in with_tools
        self._shows_calls = bool(own) and "PASSED" in with_calls
        turns = _SAMPLE_TURNS if self._shows_calls else self._with_written_calls(_SAMPLE_TURNS)
        self._shows_results = bool(own) and self._marks_result(turns)

        # A reply's text keeps these control tokens, for the parsers to find.
        self.markers = tokenizer.control_tokens_in(*self.calls.texts, *self.reasoning.texts)

    def log_choice(self) -> None:
        reasoning = self.reasoning.name if self._can_think else "none"
        if self._has_own_calls:
            logger.info("chat formats: tool calls %s, reasoning %s", self.calls.name, reasoning)
        elif self._tokenizer.has_chat_template:
            logger.warning(
                "the chat template has no known format for tool calls, so a request with tools "
                "asks the model for that of Hermes; reasoning: %s",
                reasoning,
            )

    def adapt(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """Returns the messages and tools to give the template."""
        messages = self.calls.adapt(messages)
        if not self._shows_calls:
            messages = self._with_written_calls(messages)
        if not self._shows_results:
            messages = _with_results_as_text(messages)
        if tools and not self._shows_tools:
            messages, tools = self._with_instructions(messages, tools), []
        messages = self._place_system_messages(messages)
        if not self._takes_repeats:
            messages = _with_repeats_joined(messages)
        return list(map(self.reasoning.adapt, messages)), tools

    def thinking(self, prompt: list[int], continued: str | None = None) -> Thinking:
        """`continued` is the text of a last message that the reply goes on from."""
        opener, closer = self.reasoning.opener, self.reasoning.closer
        if continued and continued.rfind(opener) > continued.rfind(closer):
            return Thinking.BEGUN
        ending = self._tokenizer.decode(prompt[-TAIL_TOKENS:]).rstrip()
        if not self._can_think or ending.endswith(closer):
            return Thinking.NO
        if ending.endswith(opener):
            return Thinking.BEGUN
        return Thinking.MAY if continued is None else Thinking.NO

    def _with_written_calls(self, messages: list[Json]) -> list[Json]:
        written, numbers = [], count()
        for message in map(dict, messages):
            if functions := [call["function"] for call in message.pop("tool_calls", ())]:
                calls = ((x["name"], str(next(numbers)), _dump(x["arguments"])) for x in functions)
                text = self.calls.write(calls, self._tokenizer.as_control)
                text = "\n".join(filter(None, [message["content"], text]))
                # A model that is shown a call with no thought before it stops thinking.
                if self._can_think and (thought := message.pop("reasoning_content", "")):
                    text = f"{self.reasoning.write(thought, self._tokenizer.as_control)}\n\n{text}"
                message["content"] = text
            written.append(message)
        return written

    def _with_instructions(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        call = self.calls.write([("NAME", "0", "JSON_OBJECT")], self._tokenizer.as_control)
        listing = "\n".join(_dump(each["function"]) for each in tools)
        system = {"role": "system", "content": INSTRUCTIONS.format(tools=listing, call=call)}
        if messages[0]["role"] == "system":
            return [_joined(messages[0], system), *messages[1:]]
        return [system, *messages]

    def _place_system_messages(self, messages: list[Json]) -> list[Json]:
        """One that the template cannot show joins the first, or is said by the user."""
        placed: list[Json] = []
        for message in messages:
            if message["role"] != "system":
                placed.append(message)
                continue
            is_leading = not placed or placed[-1]["role"] == placed[0]["role"] == "system"
            if not (self._takes_system if is_leading else self._takes_late_system):
                placed.append(message | {"role": "user"})
            elif is_leading and placed and not self._takes_two_systems:
                placed[-1] = _joined(placed[-1], message)
            else:
                placed.append(message)
        return placed

    def _marks_result(self, turns: list[Json]) -> bool:
        """A result that is shown just as a user's turn would be is taken for the user's words."""
        *before, result = turns
        text = self._render(turns, _SAMPLE_TOOLS)
        as_user = self._render([*before, result | {"role": "user"}], _SAMPLE_TOOLS)
        return result["content"] in text and text != as_user

    def _shows_all(self, *roles: str) -> bool:
        messages = [{"role": role, "content": f"SAID{at}"} for at, role in enumerate(roles)]
        text = self._render(messages)
        return all(each["content"] in text for each in messages)

    def _render(self, messages: list[Json], tools: list[Json] | None = None) -> str:
        try:
            return self._tokenizer.decode(self._tokenizer.encode_chat(messages, {}, tools=tools))
        except ApiError:
            return ""


def _named(formats: dict[str, F], name: str | None, flag: str) -> F | None:
    if name and name not in formats:
        raise StartupError(f"{flag} {name} is not one of {', '.join(formats)}")
    return formats.get(name or "")


def _is_whole(with_calls: str) -> bool:
    return "DESCRIBED" in with_calls and "PASSED" in with_calls


def _find_call_format(template: str, with_calls: str) -> CallFormat | None:
    """What a template does not show we must write, and we write arguments only as JSON."""
    is_whole = _is_whole(with_calls)
    for format in CALL_FORMATS.values():
        if re.search(format.sign, with_calls if "PASSED" in with_calls else template):
            return format if is_whole or isinstance(format.arguments, JsonArguments) else None
    return None


def _with_results_as_text(messages: list[Json]) -> list[Json]:
    plain: list[Json] = []
    for at, message in enumerate(messages):
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if message["role"] != "tool":
            plain.append(message)
        elif at and messages[at - 1]["role"] == "tool":
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    return plain


def _with_repeats_joined(messages: list[Json]) -> list[Json]:
    """Some templates insist that the user and the assistant take turns."""
    joined: list[Json] = []
    for message in messages:
        is_repeat = bool(joined) and joined[-1]["role"] == message["role"] in ("user", "assistant")
        if is_repeat and "tool_calls" not in joined[-1]:
            joined[-1] = _joined(joined[-1], message)
        else:
            joined.append(message)
    return joined


def _joined(first: Json, second: Json) -> Json:
    content = "\n\n".join(filter(None, [first["content"], second["content"]]))
    return first | second | {"content": content}


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
