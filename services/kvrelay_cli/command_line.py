"""Reads a service's command line, with its --config file and any other server's flags."""

import argparse
import json
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import yaml

from kvrelay.errors import StartupError
from kvrelay_cli.other_servers import (
    NEEDLESS_SWITCHES,
    RENAMED,
    WITH_SEVERAL_VALUES,
    Flag,
    translate,
)


def parse_service(
    parser: argparse.ArgumentParser,
    words: list[str],
    switches: Collection[str],
    environ: Mapping[str, str],
) -> argparse.Namespace:
    """`words` begin with the command. The result's `notes` say which flags were not needed.

    The command line wins over the file, whose flags in turn win over variables.
    """
    notes: list[str] = []
    bare = {*switches, *NEEDLESS_SWITCHES, "--help", "-h"}
    models, flags = _read_words(words[1:], bare)
    path = _take(flags, "--config") or environ.get("KVRELAY_CONFIG")
    from_file = list(_read_file(path, bare)) if path else []
    named, in_file = _take(flags, "--model"), _take(from_file, "--model")
    if named and models and models != [named]:
        raise StartupError(f"MODEL {models[0]!r} and --model {named!r} contradict each other")
    models = models or [each for each in [named or in_file] if each]

    def parse(given: list[Flag]) -> argparse.Namespace:
        ours = [str(each) for flag in given for each in translate(flag, notes.append)]
        return parser.parse_args([words[0], *ours, *(["--", *models] if models else [])])

    args = parse(flags)
    for name, uses in vars(parse(from_file)).items() if from_file else ():
        setattr(args, name, getattr(args, name) or uses)
    args.notes = notes
    return args


def _read_words(words: list[str], bare: Collection[str]) -> tuple[list[str], list[Flag]]:
    """Returns the words that belong to no flag, and the flags. `bare` ones take no value."""
    models: list[str] = []
    flags: list[Flag] = []
    is_model_named = any(_name(word.partition("=")[0]) == "--model" for word in words)
    rest = deque(words)
    while rest:
        if (word := rest.popleft()) == "--":
            return [*models, *rest], flags
        if word.startswith("-"):
            name, has_value, value = word.partition("=")
            name = _name(name)
            if not has_value and name not in bare and rest and not rest[0].startswith("--"):
                flags.append(Flag(name, rest.popleft()))
            else:
                flags.append(Flag(name, value if has_value else None))
        elif (
            (models or is_model_named)
            and flags
            and (more := WITH_SEVERAL_VALUES.get(flags[-1].name))
        ):
            flags.append(Flag(more, word))
        elif word.strip():  # a pasted line may have a space after a backslash
            models.append(word)
    return models, flags


def _read_file(path: str, bare: Collection[str]) -> Iterator[Flag]:
    try:
        settings = yaml.safe_load(Path(path).expanduser().read_bytes()) or {}
    except OSError as error:
        raise StartupError(f"--config {path}: {error.strerror}") from error
    except yaml.YAMLError as error:  # its text would quote the line, which may hold a key
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ", in UTF-8"
        raise StartupError(f"--config {path} is not valid YAML{place}") from error
    if not isinstance(settings, dict):
        raise StartupError(f"--config {path} must have a line of `flag: value` for each flag")
    for key, value in settings.items():
        name = _name(f"--{str(key).lstrip('-')}")
        if value is True and name in bare:
            yield Flag(name)
        elif value is False:
            opposite = _name(f"--no-{name[2:]}")
            yield from [Flag(opposite)] if opposite in bare else ()
        elif value is not None:
            for at, each in enumerate(value if isinstance(value, list) else [value]):
                text = json.dumps(each, default=str) if isinstance(each, dict) else str(each)
                yield Flag(WITH_SEVERAL_VALUES.get(name, name) if at else name, text)


def _name(spelled: str) -> str:
    name = spelled.replace("_", "-")
    return RENAMED.get(name, name)


def _take(flags: list[Flag], name: str) -> str | None:
    """Removes every use of a flag, and returns its value."""
    values = {each.value for each in flags if each.name == name}
    flags[:] = [each for each in flags if each.name != name]
    if len(values) > 1 or None in values:
        raise StartupError(f"{name} takes one value")
    return values.pop() if values else None
