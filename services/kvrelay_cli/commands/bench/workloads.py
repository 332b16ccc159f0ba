"""From a workload's name and flags to a plan: which requests, and when. The seed decides all."""

import itertools
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay_cli.commands.bench.options import Shape
from kvrelay_cli.commands.bench.trace import BLOCK_TOKENS, Line, read_trace

_BASE = Shape(requests=32, concurrency=8, input_tokens=128, output_tokens=128)
WORKLOADS = {
    "siso": _BASE,
    "silo": replace(_BASE, output_tokens=1024),
    "liso": replace(_BASE, input_tokens=4096),
    "lilo": replace(_BASE, input_tokens=4096, output_tokens=1024),
    "prefix": replace(_BASE, prefixes=4, prefix_tokens=2048, input_tokens=64, output_tokens=32),
    "multi-turn": replace(_BASE, requests=8, turns=4, output_tokens=64),
    "interference": replace(_BASE, requests=8, output_tokens=512, cold_prompt_tokens=4096),
}
WORKLOADS_HELP = (
    "siso (the default), silo, liso or lilo: short or long, in and out; "
    "prefix: shared prefixes; multi-turn: conversations; interference: streams beside long "
    "prompts. See also `kvrelay bench plot` and `kvrelay bench kernels`"
)
COLD_PROMPT_SECONDS = 2.0
_TRACE_FIELDS = {"trace_file", "trace_speed", "trace_block_tokens"}
_NOT_FOR_TRACES = {"input_tokens", "prefix_tokens", "prefixes", "turns"}


class Piece(NamedTuple):
    """A piece is part of a prompt. Pieces of one name have equal tokens, as far as both go."""

    name: str
    length: int


class Turn(NamedTuple):
    pieces: list[Piece]  # what it adds to the conversation
    output_tokens: int

    @property
    def input_tokens(self) -> int:
        return sum(piece.length for piece in self.pieces)


@dataclass(frozen=True)
class Plan:
    name: str
    shape: Shape
    salt: str  # of the tokens: two workloads share no prompt, unless they are the same in all
    conversations: list[list[Turn]]
    arrivals: list[float] | None  # seconds; None if `shape.concurrency` sets the pace

    def longest(self) -> int:
        """Returns the context that it needs."""
        return max(
            (self.shape.cold_prompt_tokens or 0) + 1,
            *(
                sum(turn.input_tokens + turn.output_tokens for turn in turns)
                for turns in self.conversations
            ),
        )

    def best_hit_rate(self) -> float:
        """Assumes a cache that starts empty, never evicts, and matches to the token."""
        seen: dict[str, int] = {}
        hits = total = 0
        for turns in self.conversations:
            history = 0
            for turn in turns:
                hits += history
                for name, length in turn.pieces:
                    hits += min(seen.get(name, 0), length)
                    seen[name] = max(seen.get(name, 0), length)
                total += history + turn.input_tokens
                history += turn.input_tokens + turn.output_tokens
        return hits / total


def make_plans(names: list[str], given: Shape, seed: int) -> list[Plan]:
    fields = msgspec.to_builtins(given)
    if given.concurrency and given.rate:
        raise StartupError("--concurrency and --rate contradict each other")
    if given.cold_prompt_seconds and not (given.cold_prompt_tokens or "interference" in names):
        raise StartupError("--cold-prompt-seconds needs --cold-prompt-tokens")
    if given.trace_file:
        if extra := names or _flags(fields.keys() & _NOT_FOR_TRACES):
            raise StartupError(f"--trace says what the prompts are, so leave out {extra[0]}")
        if given.trace_speed and (given.concurrency or given.rate):
            raise StartupError("--trace-speed contradicts --concurrency and --rate")
        return [_trace_plan(given, read_trace(Path(given.trace_file)), seed)]
    if extra := _flags(fields.keys() & _TRACE_FIELDS):
        raise StartupError(f"{extra[0]} needs --trace")
    if given.prefixes and not (given.prefix_tokens or "prefix" in names):
        raise StartupError("--prefixes needs --prefix-tokens")
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise StartupError(f"{unknown[0]!r} is not a workload; choose from {', '.join(WORKLOADS)}")
    if given.rate:
        fields["concurrency"] = None
    return [
        random_plan(name, replace(WORKLOADS[name], **fields), seed)
        for name in dict.fromkeys(names or ["siso"])
    ]


def random_plan(name: str, shape: Shape, seed: int) -> Plan:
    assert shape.requests and shape.input_tokens and shape.output_tokens
    conversations = []
    for index in range(shape.requests):
        turns = [
            Turn([Piece(f"request {index}, turn {turn}", shape.input_tokens)], shape.output_tokens)
            for turn in range(shape.turns or 1)
        ]
        if shape.prefix_tokens:
            prefix = Piece(f"prefix {index % (shape.prefixes or 1)}", shape.prefix_tokens)
            turns[0].pieces.insert(0, prefix)
        conversations.append(turns)
    random.Random(seed).shuffle(conversations)
    return _plan(name, shape, seed, conversations, None)


def _trace_plan(shape: Shape, lines: list[Line], seed: int) -> Plan:
    lines, block = lines[: shape.requests], shape.trace_block_tokens or BLOCK_TOKENS
    conversations = []
    for index, line in enumerate(lines):
        length = math.ceil(line.input_length * block / BLOCK_TOKENS)
        pieces = [
            Piece(f"block {id}", min(block, length - at * block))
            for at, id in enumerate(line.hash_ids)
        ]
        if (rest := length - len(pieces) * block) > 0:
            pieces.append(Piece(f"request {index}", rest))
        output = min(line.output_length, shape.output_tokens or line.output_length)
        conversations.append([Turn(pieces, max(1, output))])
    arrivals = [line.timestamp / 1000 / (shape.trace_speed or 1) for line in lines]
    return _plan("trace", shape, seed, conversations, None if shape.concurrency else arrivals)


def _plan(
    name: str,
    shape: Shape,
    seed: int,
    conversations: list[list[Turn]],
    arrivals: list[float] | None,
) -> Plan:
    if shape.rate:
        rng = random.Random(f"arrivals {seed}")
        waits = (rng.expovariate(shape.rate) for _ in conversations[1:])
        arrivals = list(itertools.accumulate(waits, initial=0.0))
    if shape.cold_prompt_tokens and not shape.cold_prompt_seconds:
        shape = replace(shape, cold_prompt_seconds=COLD_PROMPT_SECONDS)
    salt = msgspec.json.encode([name, seed, replace(shape, trace_file=None)]).decode()
    return Plan(name, shape, salt, conversations, arrivals)


def check_fits(plan: Plan, context: int) -> None:
    if (longest := plan.longest()) <= context:
        return
    remedy = "lower its lengths, as with --input-tokens"
    if plan.shape.trace_file:
        block = plan.shape.trace_block_tokens or BLOCK_TOKENS
        room = min((context - t.output_tokens) / t.input_tokens for (t,) in plan.conversations)
        fitting = int(block * room)
        remedy = f"try --trace-block-tokens {fitting}" if fitting > 0 else "set --output-tokens"
    raise StartupError(
        f"{plan.name} needs a context of {longest} tokens, and the model has {context}; {remedy}"
    )


def _flags(fields: set[str]) -> list[str]:
    return [f"--{field.replace('_', '-')}" for field in sorted(fields)]
