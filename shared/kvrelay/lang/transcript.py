"""What a state has said so far, both as messages and as one text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from msgspec import Struct

from kvrelay.lang.expressions import Role

Message = dict[str, str]


class Frame(Struct, frozen=True):
    """What a chat template writes around one role's message."""

    first_prefix: str  # at the start, where a template may add a default system message
    prefix: str
    suffix: str


Frames = Mapping[str, Frame]
PLAIN_FRAMES = {
    role: Frame(f"{role}: ", f"{role}: ", "\n") for role in ("system", "user", "assistant")
}


@dataclass(frozen=True)
class Transcript:
    """Text outside any role is a raw prompt, until there are roles.

    Then it is the user's if it came before them all, and otherwise the assistant's.
    """

    text: str = ""
    messages: tuple[Message, ...] = ()  # that have ended
    role: Role | None = None  # that has begun
    content: str = ""  # since the last message ended

    @property
    def is_chat(self) -> bool:
        return bool(self.messages or self.role)

    @property
    def speaker(self) -> Role:
        return self.role or ("assistant" if self.messages else "user")

    def all_messages(self) -> list[Message]:
        unfinished = [{"role": self.speaker, "content": self.content}] if self.content else []
        return [*self.messages, *unfinished]

    def append(self, text: str) -> "Transcript":
        return replace(self, text=self.text + text, content=self.content + text)

    def begin(self, role: Role, frames: Frames) -> "Transcript":
        if self.role:
            raise ValueError(f"a {role} message cannot begin inside a {self.role} message")
        messages = tuple(self.all_messages()) if self.content.strip() else self.messages
        prefix = frames[role].prefix if self.text else frames[role].first_prefix
        return Transcript(self.text + prefix, messages, role)

    def end(self, role: Role, frames: Frames) -> "Transcript":
        if role != self.role:
            raise ValueError(f"a {role} message cannot end, since none has begun")
        ended = {"role": role, "content": self.content}
        return Transcript(self.text + frames[role].suffix, (*self.messages, ended))
