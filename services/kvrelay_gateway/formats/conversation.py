"""A chat's messages and tools, as a model's template can show them.

A template that writes tool calls in a format that we parse is given them as they are. For any
other, tools, calls and results are written into the messages' text in the Hermes format.
"""

import json
from typing import Any

from kvrelay.markers import CALL_CLOSE, CALL_OPEN, THINK_CLOSE, THINK_OPEN
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.formats.reasoning import Thinking
from kvrelay_gateway.formats.tokenizer import ModelTokenizer
from kvrelay_gateway.formats.tool_calls import CallFormat

Json = dict[str, Any]

TAIL_TOKENS = 16  # of a prompt, in which a template opens or closes a thought
INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\nWrite each call like this:\n"
    + CALL_OPEN
    + '\n{{"name": NAME, "arguments": JSON_OBJECT}}\n'
    + CALL_CLOSE
)


class ChatFormat:
    def __init__(self, tokenizer: ModelTokenizer) -> None:
        self._tokenizer = tokenizer
        self._native = self._probe_template()
        self.call_format = self._native or CallFormat.HERMES

    def adapt(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """Returns the messages and tools to give the template."""
        if self._native is CallFormat.LLAMA:  # whose template takes one call to a message
            return [part for message in messages for part in _one_call_each(message)], tools
        if self._native:
            return messages, tools
        return _as_plain_text(messages, tools), []

    def thinking(self, prompt: list[int]) -> Thinking:
        ending = self._tokenizer.decode(prompt[-TAIL_TOKENS:]).rstrip()
        if not self._tokenizer.can_think or ending.endswith(THINK_CLOSE):
            return Thinking.NO
        return Thinking.BEGUN if ending.endswith(THINK_OPEN) else Thinking.MAY

    def _probe_template(self) -> CallFormat | None:
        parameters = {"type": "object", "properties": {}}
        function = {"name": "probe", "description": "DESCRIBED", "parameters": parameters}
        call = {
            "id": "abcdefghi",
            "type": "function",
            "function": {"name": "probe", "arguments": {"x": 1}},
        }
        messages: list[Json] = [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "ANSWERED", "tool_call_id": call["id"]},
        ]
        try:
            tools = [{"type": "function", "function": function}]
            text = self._tokenizer.decode(self._tokenizer.encode_chat(messages, {}, tools=tools))
        except ApiError:
            return None
        text = "".join(text.split())
        if "DESCRIBED" not in text or "ANSWERED" not in text:
            return None
        if CALL_OPEN + '{"name":"probe"' in text or CALL_OPEN + '{"arguments":{"x"' in text:
            return CallFormat.HERMES
        return CallFormat.LLAMA if '{"name":"probe","parameters":{"x"' in text else None


def _one_call_each(message: Json) -> list[Json]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _as_plain_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    plain: list[Json] = []
    for at, message in enumerate(messages):
        if message["role"] != "tool":
            calls = (
                f"{CALL_OPEN}\n{_dump(each['function'])}\n{CALL_CLOSE}"
                for each in message.get("tool_calls", ())
            )
            plain.append(
                message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
            )
            plain[-1].pop("tool_calls", None)
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if at and messages[at - 1]["role"] == "tool":  # some templates insist that roles alternate
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if tools:
        if plain[0]["role"] != "system":
            plain.insert(0, {"role": "system", "content": ""})
        listing = INSTRUCTIONS.format(tools="\n".join(_dump(each["function"]) for each in tools))
        plain[0]["content"] = "\n\n".join(filter(None, [plain[0]["content"], listing]))
    return plain


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
