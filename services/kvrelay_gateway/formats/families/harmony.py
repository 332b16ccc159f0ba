"""gpt-oss. A reply is a run of messages, each on a channel: a thought, then a call or text."""

from kvrelay_gateway.formats.calls.format import CallFormat
from kvrelay_gateway.formats.history import Json, one_call_each
from kvrelay_gateway.formats.reasoning import ReasoningFormat


def _with_thinking(message: Json) -> Json:
    """Beside a call, the template takes either text or a thought, and shows both alike."""
    if not (thought := message.get("reasoning_content")):
        return message
    if "tool_calls" not in message:
        return message | {"thinking": thought}
    joined = "\n\n".join(filter(None, [thought, message["content"]]))
    return message | {"thinking": joined, "content": ""}


CALLS = CallFormat(
    name="harmony",
    sign=r"to=functions\.",
    opener=" to=functions.",
    heads=(
        "NAME<|channel|>commentary json<|message|>",
        "NAME<|channel|>commentary <|constrain|>json<|message|>",
        "NAME <|constrain|>json<|message|>",
        "NAME<|constrain|>json<|message|>",
        "NAME<|message|>",
    ),
    separator=None,  # the token after a call ends the reply
    adapt=one_call_each,
)
REASONING = ReasoningFormat(
    name="harmony",
    sign="<|channel|>analysis<|message|>",
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    after_thought="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
    framing=(
        *(f"<|channel|>{each}" for each in ("analysis", "commentary", "final")),
        *("<|start|>assistant", "<|message|>", "<|end|>", "<|call|>"),
    ),
    adapt=_with_thinking,
)
