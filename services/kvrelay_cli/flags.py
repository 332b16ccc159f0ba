"""Command-line flags and `KVRELAY_*` variables, generated from the structs of `kvrelay.options`."""

import argparse
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Struct

from kvrelay.errors import StartupError

O = TypeVar("O", bound=Struct)  # noqa: E741

_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
# These are other spellings of a flag's choices, which vLLM and SGLang take.
_SYNONYMS = {
    "dtype": {"half": "float16", "fp16": "float16", "bf16": "bfloat16"}
    | {"float": "float32", "fp32": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": {"safetensors": "auto"},
    "log_level": {"warn": "warning"},
}
# As in vLLM, 8k is 8,000 and 8K is 8,192.
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_WITH_MULTIPLE = re.compile(r"(\d{1,12}(?:\.\d{1,9})?)([kmgKMG])")


@dataclass(frozen=True)
class _Flag:
    field: msgspec.structs.FieldInfo
    names: tuple[str, ...]
    negations: tuple[str, ...]  # names that turn a switch off
    help: str

    @property
    def is_switch(self) -> bool:
        return isinstance(self.field.default, bool)

    @property
    def is_repeatable(self) -> bool:
        return isinstance(self.field.default, tuple)


class _Record(argparse.Action):
    """Keeps every use of a flag, so that uses that contradict each other can be refused."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        use = option_string, self.const if self.nargs == 0 else values
        setattr(namespace, self.dest, [*getattr(namespace, self.dest), use])


def add_flags(
    parser: argparse.ArgumentParser, options: type[Struct], only: Collection[str] | None = None
) -> None:
    """`only` names some of the fields, for a command that has no use for the others."""
    group = parser.add_argument_group(options.__doc__ if only is None else None)
    for flag in _flags(options, only):
        shared: dict[str, Any] = {"dest": flag.field.name, "action": _Record, "default": []}
        names = [f"--{name}" for name in flag.names]
        if flag.is_switch:
            negations = [f"--{name}" for name in flag.negations]
            group.add_argument(*names, nargs=0, const=True, help=flag.help, **shared)
            if negations:
                group.add_argument(*negations, nargs=0, const=False, help="turn that off", **shared)
        else:
            group.add_argument(*names, metavar=_metavar(flag), help=flag.help, **shared)


def read_options(
    options: type[O],
    args: argparse.Namespace,
    environ: Mapping[str, str],
    only: Collection[str] | None = None,
) -> O:
    """A flag wins over its variable."""
    values = {}
    for flag in _flags(options, only):
        uses = getattr(args, flag.field.name) or _uses_in_environment(flag, environ)
        if flag.is_repeatable and uses:
            values[flag.field.name] = _convert(flag, uses[0][0], [value for _, value in uses])
            continue
        for source, given in uses:
            value = _convert(flag, source, given)
            if values.setdefault(flag.field.name, value) != value:
                raise StartupError(f"{uses[0][0]} and {source} contradict each other")
    return options(**values)


def switch_names(options: type[Struct]) -> list[str]:
    """Lists the flags that take no value."""
    switches = (each for each in _flags(options, None) if each.is_switch)
    return [f"--{name}" for each in switches for name in (*each.names, *each.negations)]


def is_given(
    options: type[Struct], name: str, args: argparse.Namespace, environ: Mapping[str, str]
) -> bool:
    (flag,) = _flags(options, [name])
    return bool(getattr(args, name) or _uses_in_environment(flag, environ))


def _flags(options: type[Struct], only: Collection[str] | None) -> list[_Flag]:
    flags = []
    for field in msgspec.structs.fields(options):
        if only is not None and field.name not in only:
            continue
        meta, name = get_args(field.type)[-1], field.name.replace("_", "-")
        negations = (f"no-{name}", *meta.extra["negations"]) if field.default is True else ()
        default = ("off", "on")[field.default] if isinstance(field.default, bool) else field.default
        help = meta.description + ("" if default in (None, ()) else f" (default: {default})")
        flags.append(_Flag(field, (name, *meta.extra["aliases"]), negations, help))
    return flags


def _parts(annotation: object) -> list[object]:
    """Returns the plain types and literal values in it, at any depth."""
    return [part for each in get_args(annotation) for part in _parts(each)] or [annotation]


def _metavar(flag: _Flag) -> str:
    choices = [part for part in _parts(flag.field.type) if isinstance(part, str)]
    return "|".join(choices) or flag.field.name.rpartition("_")[2].upper()


def _uses_in_environment(flag: _Flag, environ: Mapping[str, str]) -> list[tuple[str, object]]:
    uses: list[tuple[str, object]] = []
    for name in (*flag.names, *flag.negations):
        variable = "KVRELAY_" + name.replace("-", "_").upper()
        if not (text := environ.get(variable, "").strip()):
            continue
        if flag.is_repeatable:
            uses += [(variable, item.strip()) for item in text.split(",")]
        elif not flag.is_switch:
            uses.append((variable, text))
        elif text.lower() in _SWITCH_WORDS:
            uses.append((variable, _SWITCH_WORDS[text.lower()] != (name in flag.negations)))
        else:
            raise StartupError(f"{variable}={text!r}: expected 1 or 0")
    return uses


def _respell(flag: _Flag, value: object) -> object:
    parts = _parts(flag.field.type)
    if not isinstance(value, str):
        return value
    if float in parts:
        return float(value)  # msgspec reads numbers as JSON does, and would refuse ".5"
    if int in parts and (match := _WITH_MULTIPLE.fullmatch(value)):
        return round(float(match[1]) * _MULTIPLES[match[2]])
    choice = _SYNONYMS.get(flag.field.name, {}).get(value.lower(), value.lower())
    return choice if choice in parts else value


def _convert(flag: _Flag, source: str, value: object) -> object:
    try:
        return msgspec.convert(_respell(flag, value), flag.field.type, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        shown = "" if flag.is_repeatable else f" {value!r}"  # keys stay out of logs
        hint = f"; choose from {_metavar(flag)}" if "|" in _metavar(flag) else ""
        if source.startswith("KVRELAY_") and str(value).startswith("tcp://"):
            hint = (
                "; Kubernetes sets it for a Service of that name unless enableServiceLinks is false"
            )
        raise StartupError(f"{source}{shown}: {error}{hint}") from error
