"""A format describes a family's tool calls once, for the parser, the grammar and past turns.

opener intro  head ARGUMENTS tail  (separator  head ARGUMENTS tail)*  closer
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvrelay_gateway.formats.calls.arguments import JsonArguments, Syntax
from kvrelay_gateway.formats.history import Json

NAME, ID = "NAME", "ID"  # they stand for the function's name and the call's id in a head or a tail


@dataclass(frozen=True, kw_only=True, eq=False)
class CallFormat:
    name: str
    # A regex that tells the format: in a call that a template renders, or else in its source.
    sign: str
    opener: str  # if empty, calls are the whole reply
    intro: str = ""
    heads: tuple[str, ...]  # a model may write any of these; the first is its template's
    arguments: Syntax = field(default_factory=JsonArguments)
    tails: tuple[str, ...] = ("",)  # likewise; the others only leave words of the first out
    separator: str | None  # None: a reply holds one call
    closer: str = ""
    id_pattern: str = ""
    trigger: str = ""  # a regex that ends where the calls begin, if there is no opener to find
    adapt: Callable[[list[Json]], list[Json]] = list  # fits past turns to the family's template

    @property
    def texts(self) -> tuple[str, ...]:
        """Returns all its fixed text, in which any of a tokenizer's control tokens may occur."""
        ends = self.opener, self.intro, self.separator or "", self.closer
        return *ends, *self.heads, *self.tails, *self.arguments.texts

    def write(self, calls: Iterable[tuple[str, str, str]], fixed: Callable[[str], str]) -> str:
        """Takes each call's name, id and written arguments. Its own text goes through `fixed`."""

        def filled(pattern: str, name: str, id: str) -> str:
            values = {NAME: name, ID: id}
            return "".join(values.get(part) or fixed(part) for part in split_fields(pattern))

        written = (
            filled(self.heads[0], name, id) + arguments + filled(self.tails[0], name, id)
            for name, id, arguments in calls
        )
        between = fixed(self.separator or "")
        return fixed(self.opener + self.intro) + between.join(written) + fixed(self.closer)


def split_fields(pattern: str) -> list[str]:
    """Cuts a head or a tail into its fixed text, `NAME` and `ID`."""
    return list(filter(None, re.split(rf"\b({NAME}|{ID})\b", pattern)))
