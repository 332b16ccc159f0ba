"""What a state has said so far, both as messages and as one text."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from msgspec import Struct

from kvrelay.lang.expressions import Picture, Role

Message = dict[str, Any]

IMAGE_TOKEN = "<image>"  # stands for an image in the text


class Frame(Struct, frozen=True):
    """A frame is what a chat template writes around one role's message."""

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
    pictures: tuple[tuple[int, Picture], ...] = ()  # each with its place in `text`

    @property
    def is_chat(self) -> bool:
        return bool(self.messages or self.role)

    @property
    def speaker(self) -> Role:
        return self.role or ("assistant" if self.messages else "user")

    def unfinished(self) -> Message:
        """Its content is OpenAI's list of parts if it has images, and otherwise a string."""
        parts = self.parts_from(len(self.text) - len(self.content))
        if all(isinstance(part, str) for part in parts):
            return {"role": self.speaker, "content": self.content}
        return {"role": self.speaker, "content": [*map(_content_part, parts)]}

    def all_messages(self) -> list[Message]:
        return [*self.messages, self.unfinished()] if self.content else [*self.messages]

    def parts_from(self, start: int) -> list[str | Picture]:
        parts: list[str | Picture] = []
        for at, picture in self.pictures:
            if at >= start:
                parts += self.text[start:at], picture
                start = at + len(IMAGE_TOKEN)
        return [part for part in (*parts, self.text[start:]) if part]

    def append(self, text: str) -> "Transcript":
        return replace(self, text=self.text + text, content=self.content + text)

    def show(self, picture: Picture) -> "Transcript":
        pictures = *self.pictures, (len(self.text), picture)
        return replace(self.append(IMAGE_TOKEN), pictures=pictures)

    def begin(self, role: Role, frames: Frames) -> "Transcript":
        if self.role:
            raise ValueError(f"a {role} message cannot begin inside a {self.role} message")
        messages = tuple(self.all_messages()) if self.content.strip() else self.messages
        prefix = frames[role].prefix if self.text else frames[role].first_prefix
        return Transcript(self.text + prefix, messages, role, pictures=self.pictures)

    def end(self, role: Role, frames: Frames) -> "Transcript":
        if role != self.role:
            raise ValueError(f"a {role} message cannot end, since none has begun")
        messages = *self.messages, self.unfinished()
        return Transcript(self.text + frames[role].suffix, messages, pictures=self.pictures)


def _content_part(part: str | Picture) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": part.url}}
