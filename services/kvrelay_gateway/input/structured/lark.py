"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

Schema = dict[str, Any]

ANY_TEXT = "/(?s:.*)/"
_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Rules:
    """A grammar that is being written. Each method returns an expression for use in another."""

    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        """A grammar names `control_tokens` by id, since no text matches them."""
        self._control_tokens = control_tokens
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._any_control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._bodies: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items()
        )

    def rule(self, body: str = "", name: str | None = None) -> str:
        """A rule that refers to itself is first added with no body, and then again by name."""
        name = name or f"rule_{len(self._bodies)}"
        self._bodies[name] = body
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, f"TEXT_{len(self._bodies)}")

    def literal(self, text: str) -> str:
        ids = self._control_tokens
        parts = filter(None, self._any_control.split(text))
        return " ".join(f"<[{ids[x]}]>" if x in ids else quote(x) for x in parts)

    def through(self, marker: str, texts: str = ANY_TEXT, padding: str = "") -> str:
        """Returns one of `texts` that does not hold `marker`, then `padding` and the marker."""
        free = f"(({texts}) & ~({ANY_TEXT} {quote(marker.strip())} {ANY_TEXT}))"
        # The lexer never backs up, so text and the text that ends it must be one terminal.
        text, *rest = self._any_control.split(padding + marker, maxsplit=1)
        terminal = self.terminal(f"{free} {quote(text) if text else ''}")
        return f"{terminal} {self.literal(''.join(rest))}"


def json_value(schema: Schema, whitespace_pattern: str | None = None) -> str:
    spacing = {"whitespace_pattern": whitespace_pattern} if whitespace_pattern else _FIXED_SPACING
    return f"%json {quote(schema | {'x-guidance': spacing})}"


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, use_ascii='d')}/"  # or \d would take any script's digits


def one_of(choices: Sequence[str]) -> str:
    """Returns a whole grammar. One terminal has no limit on its alternatives, as a rule would."""
    return "start: CHOICE\nCHOICE: " + " | ".join(map(quote, choices))


def either(*alternatives: str | None) -> str | None:
    """None stands for what nothing matches."""
    possible = [each for each in alternatives if each is not None]
    return f"({' | '.join(possible)})" if possible else None


def quote(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
