"""The work that `kvrelay bench kernels` times: each kernel's inputs, its peer, and its least cost.

Inputs are random, since zeros run faster than real data. They are made a case at a time, by
iterators that go on after one case raises, which a generator would not.
"""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product, starmap
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvrelay.config.quantization import ONLINE_SCHEMES
from kvrelay.weights.quant.online import quantize
from kvrelay.weights.quant.values import to_matrix
from kvrelay_cli.commands.bench.kernels_timing import Call
from kvrelay_kernels import Kernels
from kvrelay_kernels.batch import RaggedBatch, SamplingBatch, Span, pack_step
from kvrelay_kernels.matrix import PackedWeight, pack_scales

CUDNN_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
NORM_EPS = 1e-5
EXPERTS, TOP_K = 8, 2


class Step(NamedTuple):
    """Sequences of like lengths. With `groups`, each group shares its first `prefix` keys."""

    sequences: int
    queries: int
    keys: int
    groups: int = 0
    prefix: int = 0

    def __str__(self) -> str:
        return "x".join(map(str, self[:3])) + (f"/{self.groups}x{self.prefix}" * bool(self.groups))


@dataclass(frozen=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    steps: tuple[Step, ...]
    rows: tuple[int, ...]  # of the other kernels' inputs; the last is a prompt's
    vocab_size: int

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype)


class Case(NamedTuple):
    kernel: str
    shape: str
    run: Callable[[Kernels], Tensor]
    peer: str
    run_peer: Call
    flops: int
    num_bytes: int  # each input read once, and each output written once


def attention_inputs(setup: Setup, step: Step) -> tuple[Tensor, Tensor, RaggedBatch]:
    """Queries, one layer of a pool whose pages are shuffled, and the step."""
    size, cached = setup.page_size, step.keys - step.queries
    shared = step.prefix // size
    own = -(-step.keys // size) - shared
    count = step.groups * shared + step.sequences * own
    free = iter(random.Random(0).sample(range(count), count))
    prefixes = [[next(free) for _ in range(shared)] for _ in range(step.groups)] or [[]]
    groups = [
        prefixes[index % len(prefixes)] + [next(free) for _ in range(own)]
        for index in range(step.sequences)
    ]
    spans = [Span([0] * step.queries, cached, table) for table in groups]
    packed, layout = pack_step(spans, size, setup.heads // setup.kv_heads, None, setup.kv_heads)
    return (
        setup.randn(layout.num_tokens, setup.heads, setup.head_dim),
        setup.randn(2, count, size, setup.kv_heads, setup.head_dim).to(setup.kv_dtype),
        layout.view(torch.from_numpy(packed).to(setup.device)),
    )


def _first_that_runs(attend: Callable[[SDPBackend], Tensor]) -> SDPBackend:
    """Tries torch's back ends one at a time, since torch does not say which one it picks."""
    for backend in CUDNN_FIRST[:-1]:
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            attend(backend)
            return backend
    return CUDNN_FIRST[-1]


def attention(setup: Setup) -> Iterator[Case]:
    def case(step: Step) -> Case:
        queries, kv, batch = attention_inputs(setup, step)
        dense = queries.unflatten(0, (step.sequences, -1)).transpose(1, 2)
        keys, values = setup.randn(2, step.sequences, setup.kv_heads, step.keys, setup.head_dim)

        def peer(backend: SDPBackend) -> Tensor:
            # Its causal mask suits only a whole prompt, so queries after cached keys go unmasked.
            with sdpa_kernel(backend):
                return F.scaled_dot_product_attention(
                    dense, keys, values, is_causal=step.queries == step.keys, enable_gqa=True
                )

        backend = _first_that_runs(peer)
        seen = step.sequences * step.queries * (2 * step.keys - step.queries + 1) // 2
        read = step.sequences * (step.keys - step.prefix) + step.groups * step.prefix
        return Case(
            "paged_attention",
            str(step),
            lambda ops: ops.paged_attention(queries, kv, batch, None),
            f"dense SDPA, {backend.name.lower().removesuffix('_attention')}",
            partial(peer, backend),
            4 * seen * setup.heads * setup.head_dim,
            2 * queries.nbytes + read * kv[:, 0, 0].nbytes,
        )

    return map(case, setup.steps)


def layers(setup: Setup) -> Iterator[Case]:
    width = setup.heads * setup.head_dim

    def norm(rows: int) -> Case:
        x, residual, weight = setup.randn(rows, width), setup.randn(rows, width), setup.randn(width)
        return Case(
            "add_rms_norm",
            f"{rows}x{width}",
            lambda ops: ops.add_rms_norm(x, residual, weight, NORM_EPS)[0],
            "add, rms_norm",
            lambda: F.rms_norm(x + residual, (width,), weight, NORM_EPS),
            0,
            4 * x.nbytes,
        )

    def rope(rows: int) -> Case:
        _, kv, batch = attention_inputs(setup, Step(1, rows, rows))
        qkv = setup.randn(rows, setup.heads + 2 * setup.kv_heads, setup.head_dim)
        cos_sin = setup.randn(rows, 2, setup.head_dim // 2).float()
        return Case(
            "rope_and_store",
            "x".join(map(str, qkv.shape)),
            lambda ops: ops.rope_and_store(qkv, kv, batch, cos_sin, None, NORM_EPS),
            "a plain copy",
            qkv.clone,
            0,
            qkv.nbytes + rows * (width * qkv.element_size() + kv[:, 0, 0].nbytes),
        )

    def silu(rows: int) -> Case:
        gate_up = setup.randn(rows, 8 * width)
        gate, up = gate_up.chunk(2, dim=1)
        return Case(
            "silu_and_multiply",
            f"{rows}x{4 * width}",
            lambda ops: ops.silu_and_multiply(gate_up),
            "silu, multiply",
            lambda: F.silu(gate) * up,
            0,
            3 * gate.nbytes,
        )

    return starmap(lambda case, rows: case(rows), product((norm, rope, silu), setup.rows))


def pages(setup: Setup) -> Iterator[Case]:
    count = -(-setup.rows[-1] // setup.page_size)
    page = setup.page_size, setup.kv_heads, setup.head_dim
    pool = setup.randn(32, 2, 2 * count, *page).to(setup.kv_dtype)
    ids = torch.randperm(2 * count, device=setup.device, dtype=torch.int32)[:count]
    yield Case(
        "gather_pages",
        f"{count} pages, {len(pool)} layers",
        lambda ops: ops.gather_pages(pool, ids),
        "index_select",
        lambda: pool.view(torch.uint8).index_select(2, ids),
        0,
        pool.nbytes,
    )


def sampling(setup: Setup) -> Iterator[Case]:
    kinds = {
        "greedy": (0.0, 0, 1),
        "plain": (1.0, 0, 1),
        "top-k": (1.0, 50, 1),
        "top-p": (1.0, 0, 0.9),
    }

    def case(rows: int, name: str) -> Case:
        temperature, top_k, top_p = kinds[name]
        logits = 3 * setup.randn(rows, setup.vocab_size).float()
        filters = logits.new_tensor([(top_k, top_p, 0)] * rows) if top_k or top_p < 1 else None
        keys = torch.arange(rows, device=setup.device)
        batch = SamplingBatch(logits.new_full((rows,), temperature), keys, filters)

        def draw() -> Tensor:
            kept = logits.topk(top_k).values if top_k else logits
            shares = (kept.sort(descending=True).values if top_p < 1 else kept).softmax(1)
            if top_p < 1:
                shares = shares * (shares.cumsum(1) - shares < top_p)
            return (shares / torch.empty_like(shares).exponential_()).argmax(1)

        return Case(
            f"sample, {name}",
            f"{rows}x{setup.vocab_size}",
            lambda ops: ops.sample(logits, batch),
            {"greedy": "argmax", "top-k": "topk, draw", "top-p": "sort, draw"}.get(
                name, "softmax, draw"
            ),
            draw if temperature else partial(logits.argmax, 1),
            0,
            logits.nbytes,
        )

    return starmap(case, product(setup.rows[:-1], kinds))


def _laid_out(matrix: PackedWeight, dtype: torch.dtype) -> Callable[[Kernels], PackedWeight]:
    """Each back end lays the matrix out on its first call, so that no timed call does."""
    once = cache(lambda lay_out: lay_out(matrix, dtype))
    return lambda ops: once(ops.lay_out)


def _formats(weights: Tensor) -> dict[str, PackedWeight]:
    """A stack of matrices in each format that it can be quantized to."""
    formats: dict[str, PackedWeight] = {}
    for name, scheme in ONLINE_SCHEMES.items():
        each = [to_matrix([quantize(expert, scheme)], weights.dtype) for expert in weights]
        stacked = {key: torch.cat([one.tensors[key] for one in each]) for key in each[0].tensors}
        formats[name] = replace(each[0], shape=PackedWeight.plain(weights).shape, **stacked)  # type: ignore[arg-type]
    return formats | {"mxfp4 packed": pack_scales(formats["mxfp4"])}


def matmul(setup: Setup) -> Iterator[Case]:
    width = setup.heads * setup.head_dim
    weights = setup.randn(1, 4 * width, width) / width**0.5
    matrices = {"plain": PackedWeight.plain(weights)} | _formats(weights)

    def case(name: str, rows: int) -> Case:
        x, matrix = setup.randn(rows, width), matrices[name]
        held = _laid_out(matrix, setup.dtype)
        return Case(
            "linear, plain" if name == "plain" else f"quantized_matmul, {name}",
            f"{rows}x{width}x{4 * width}",
            lambda ops: ops.linear(x, held(ops)),
            "unquantized linear",
            lambda: F.linear(x, weights[0]),
            2 * rows * weights.numel(),
            matrix.nbytes + 5 * x.nbytes,
        )

    return starmap(case, product(matrices, setup.rows))


def experts(setup: Setup) -> Iterator[Case]:
    width = setup.heads * setup.head_dim
    weights = [setup.randn(EXPERTS, outputs, width) / width**0.5 for outputs in (2 * width, width)]
    gate_ups, downs = ({"plain": PackedWeight.plain(each)} | _formats(each) for each in weights)

    def case(name: str, rows: int) -> Case:
        x, logits = setup.randn(rows, width), setup.randn(rows, EXPERTS)
        # Back ends may break a tie differently, and 16-bit logits often tie. Their ranks never do.
        logits = logits.argsort(dim=1).to(setup.dtype) / 4
        gate_up, down = (_laid_out(each[name], setup.dtype) for each in (gate_ups, downs))
        used = len(logits.topk(TOP_K).indices.unique())
        routed = setup.randn(used, -(-rows * TOP_K // used), width)

        def peer() -> Tensor:
            """Multiplies as if rows came sorted, and evenly divided between experts."""
            gate, up = (routed @ weights[0][:used].mT).chunk(2, dim=2)
            return torch.bmm(F.silu(gate) * up, weights[1][:used].mT)

        return Case(
            f"mix_experts, {name}",
            f"{rows}x{width}, {TOP_K} of {EXPERTS}",
            lambda ops: ops.mix_experts(x, logits, gate_up(ops), down(ops), TOP_K, True),
            "unquantized bmm",
            peer,
            6 * rows * TOP_K * width**2,
            (gate_ups[name].nbytes + downs[name].nbytes) * used // EXPERTS + 2 * x.nbytes,
        )

    return starmap(case, product(gate_ups, setup.rows))


FAMILIES: dict[str, Callable[[Setup], Iterator[Case]]] = {
    each.__name__: each for each in (attention, layers, pages, sampling, matmul, experts)
}
