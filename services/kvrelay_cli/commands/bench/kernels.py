"""`kvrelay bench kernels`: times each kernel beside a peer, and against what the device allows.

Torch takes seconds to import, so this module leaves that until the command runs.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import msgspec

from kvrelay.errors import StartupError

KERNELS = "attention", "layers", "pages", "sampling", "matmul", "experts"
MAX_KEYS = 2**24  # in a step; each costs host memory as well


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 256:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 256")
    return int(text)


def _step(text: str) -> tuple[int, ...]:
    if not (match := re.fullmatch(r"(\d+)x(\d+)x(\d+)(?:/([1-9]\d*)x(\d+))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 32x1x4096 or 128x1x4160/8x4096")
    sequences, queries, keys, groups, prefix = step = tuple(map(int, match.groups("0")))
    if not (
        groups <= sequences and 0 < queries <= keys - prefix and 0 < sequences * keys <= MAX_KEYS
    ):
        raise argparse.ArgumentTypeError(
            f"{text!r}: the keys must hold the prefix and at least one query, each group needs a "
            f"sequence, and a step has 1 to {MAX_KEYS:,} keys in all"
        )
    return step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", action="append", choices=KERNELS, help="time only these kernels; repeatable")
    add(
        "--step",
        action="append",
        type=_step,
        metavar="SEQUENCESxQUERIESxKEYS[/GROUPSxPREFIX]",
        help="a step for attention, in place of the usual ones; repeatable",
    )
    add("--heads", type=_count, help="query heads (default: 32 on a GPU, 9 on CPU)")
    add("--kv-heads", type=_count, help="KV heads (default: 8 on a GPU, 3 on CPU)")
    add("--head-dim", type=_count, help="a head's size (default: 128 on a GPU, 64 on CPU)")
    add("--page-size", type=_count, help="tokens in a page (default: as for serve)")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="default: bfloat16 on a GPU")
    add("--kv-cache-dtype", choices=("auto", "fp8"), default="auto", help="as for `serve`")
    add("--sweep", action="store_true", help="try attention's tile sizes, and print the best")
    add("--json", type=Path, metavar="FILE", help="save every figure here, as it is measured")


def run(args: argparse.Namespace) -> None:
    if args.sweep and args.only:
        raise StartupError("--sweep tunes attention alone, so it takes no --only")
    if args.step and args.only and "attention" not in args.only:
        raise StartupError("--step is for attention, which --only leaves out")
    _save(args.json, b"", "ab")  # so that a bad path fails now, and not after minutes of work

    from kvrelay_cli.commands.bench.kernels_report import measure

    def save(figures: dict[str, Any]) -> None:
        _save(args.json, msgspec.json.format(msgspec.json.encode(figures)) + b"\n", "wb")

    if failures := measure(args, save).get("failures"):
        raise SystemExit("\n".join([f"{len(failures)} failed:", *map(str, failures)]))


def _save(path: Path | None, data: bytes, mode: str) -> None:
    if path is None:
        return
    try:
        with path.expanduser().open(mode) as file:
            file.write(data)
    except OSError as error:
        raise StartupError(f"--json: cannot write {path}: {error.strerror}") from error
