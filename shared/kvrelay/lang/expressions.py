"""What a program can append: text, and the primitives below, joined with `+`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Unpack

from kvrelay.lang.choices import ChoiceMethod, token_length_normalized
from kvrelay.lang.images import ImageSource, image_url
from kvrelay.lang.settings import Chosen, Settings, choose
from kvrelay.lang.typed import json_schema_of

Role = Literal["system", "user", "assistant"]

# A number may end on a space or a line break, since a model seldom ends its turn there.
_END_OF_NUMBER = {"stop": [" ", "\n"]}
_DTYPES: dict[str, Chosen] = {
    "int": {"regex": r"[-+]?[0-9]+[ \n]?"} | _END_OF_NUMBER,
    "float": {"regex": r"[-+]?[0-9]*\.?[0-9]+[ \n]?"} | _END_OF_NUMBER,
    "str": {"regex": r'"[^"\\\x00-\x1f]*"'},
    "bool": {"regex": "True|False"},
}


@dataclass(frozen=True)
class Gen:
    name: str | None
    settings: Chosen
    schema: Any = None


@dataclass(frozen=True)
class Select:
    name: str | None
    choices: tuple[str, ...]
    method: ChoiceMethod


@dataclass(frozen=True)
class Picture:
    url: str = field(repr=False)


@dataclass(frozen=True)
class Begin:
    role: Role


@dataclass(frozen=True)
class End:
    role: Role


Part = str | Gen | Select | Picture | Begin | End


class Expression:
    def __init__(self, *parts: Part) -> None:
        self.parts = parts

    def __add__(self, other: "Expression | str") -> "Expression":
        return Expression(*self.parts, *parts_of(other))

    def __radd__(self, other: str) -> "Expression":
        return Expression(*parts_of(other), *self.parts)

    def __format__(self, spec: str) -> str:
        raise TypeError("a primitive cannot stand in an f-string; join it with +")


def parts_of(value: Expression | str) -> tuple[Part, ...]:
    if not isinstance(value, Expression | str):
        raise TypeError(f"only text and primitives can be appended, and not {type(value).__name__}")
    return (value,) if isinstance(value, str) else value.parts


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    *,
    schema: Any = None,
    dtype: type | str | None = None,
    choices: Sequence[str] | None = None,
    choices_method: ChoiceMethod | None = None,
    **settings: Unpack[Settings],
) -> Expression:
    """Generates text into `name`. With `schema`, a type, the value is an instance of it."""
    chosen = choose({"max_tokens": max_tokens, **settings})
    kinds = {"schema": schema, "dtype": dtype, "choices": choices}
    kinds |= {key: chosen.get(key) for key in ("regex", "json_schema")}
    if len(given := [key for key, value in kinds.items() if value is not None]) > 1:
        raise ValueError(f"gen takes only one of {' and '.join(given)}")
    if choices is not None:
        return select(name, choices, choices_method=choices_method or token_length_normalized)
    if dtype is not None:
        if not (rules := _DTYPES.get(dtype if isinstance(dtype, str) else dtype.__name__)):
            raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}")
        chosen |= rules | {"stop": [*chosen.get("stop", ()), *rules.get("stop", ())]}
    if schema is not None:
        chosen["json_schema"] = json_schema_of(schema)
    return Expression(Gen(name, chosen, schema))


def gen_int(
    name: str | None = None, max_tokens: int | None = None, **settings: Unpack[Settings]
) -> Expression:
    return gen(name, max_tokens, dtype=int, **settings)


def gen_string(
    name: str | None = None, max_tokens: int | None = None, **settings: Unpack[Settings]
) -> Expression:
    """Returns a string in double quotes, which the value keeps."""
    return gen(name, max_tokens, dtype=str, **settings)


def select(
    name: str | None = None,
    choices: Sequence[str] = (),
    temperature: float = 0.0,
    choices_method: ChoiceMethod = token_length_normalized,
) -> Expression:
    """Appends whichever choice the model finds likeliest."""
    if (
        isinstance(choices, str)
        or not choices
        or not all(isinstance(each, str) and each for each in choices)
    ):
        raise ValueError("choices must be a list of one or more strings, none of them empty")
    if temperature > 1e-5:
        raise ValueError("select takes the best choice, so its temperature must be 0")
    return Expression(Select(name, tuple(choices), choices_method))


def image(source: ImageSource) -> Expression:
    """From a file's path or bytes, a Pillow image, or a URL, which the server must allow."""
    return Expression(Picture(image_url(source)))


def message(role: Role, content: Expression | str = "") -> Expression:
    return Expression(Begin(role), *parts_of(content), End(role))


def system(content: Expression | str = "") -> Expression:
    return message("system", content)


def user(content: Expression | str = "") -> Expression:
    return message("user", content)


def assistant(content: Expression | str = "") -> Expression:
    return message("assistant", content)


def system_begin() -> Expression:
    return Expression(Begin("system"))


def system_end() -> Expression:
    return Expression(End("system"))


def user_begin() -> Expression:
    return Expression(Begin("user"))


def user_end() -> Expression:
    return Expression(End("user"))


def assistant_begin() -> Expression:
    return Expression(Begin("assistant"))


def assistant_end() -> Expression:
    return Expression(End("assistant"))
