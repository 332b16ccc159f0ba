"""Runs each kernel and its reference op on the same inputs, most of them from `bench kernels`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from kvrelay.device import upload
from kvrelay.worker.startup import DTYPES
from kvrelay_cli.commands.bench.kernels_cases import FAMILIES, Setup, Step, attention_inputs
from kvrelay_cli.commands.check.compare import TOLERANCES, judge, relative_error
from kvrelay_cli.commands.check.results import Finding, Job, NotApplicableError
from kvrelay_kernels import Backend, Kernels, load_kernels
from kvrelay_kernels.lora import NONE, LoraWeights, pack_tiles
from kvrelay_kernels.matrix import PackedWeight
from kvrelay_kernels.options import GELU
from kvrelay_kernels.states import DeltaWeights, StateLayout, StateSpan

# These are a prompt, long decodes whose keys are split, decodes that share a prefix, and drafts.
STEPS = Step(1, 300, 300), Step(3, 1, 1500), Step(8, 1, 1100, 1, 1024), Step(2, 5, 700)
ROWS = {"cpu": (1, 9, 70), "cuda": (1, 9, 70, 600)}  # a GPU multiplies 600 rows in another way

Case = tuple[str, Callable[[Kernels], object]]


class SideBySide:
    """A back end that runs every op on the kernels and on the reference, and keeps the errors.

    Tensor arguments are compared afterwards too, since some ops write to them.
    """

    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self.errors: list[float] = []
        self._backends, self._dtype = (load_kernels(backend), load_kernels("torch")), dtype

    def lay_out(self, matrix: PackedWeight, dtype: torch.dtype) -> PackedWeight:
        return matrix  # each back end lays it out for itself, when an op is called

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self._compare, op)

    def _compare(self, op: str, *arguments: Any) -> Any:
        tensors = []
        for kernels in self._backends:
            own = [self._copy_for(kernels, each) for each in arguments]
            result = getattr(kernels, op)(*own)
            results = result if isinstance(result, tuple) else [result]
            tensors.append([each for each in (*results, *own) if isinstance(each, Tensor)])
        self.errors += [relative_error(*pair) for pair in zip(*tensors, strict=True)]
        return result

    def _copy_for(self, kernels: Kernels, argument: Any) -> Any:
        if isinstance(argument, PackedWeight):
            return kernels.lay_out(argument, self._dtype)
        return argument.clone() if isinstance(argument, Tensor) else argument


def compare_with_reference(job: Job, family: str) -> Iterator[Finding]:
    options = job.read_spec().options
    if options.kernels == "torch":
        raise NotApplicableError("torch's ops are in use, and they are the reference")
    dtype = torch.float32 if family == "sampling" else DTYPES[options.dtype]  # as logits are
    setup = Setup(
        device=torch.device(options.device),
        dtype=dtype,
        kv_dtype=dtype,
        heads=6,
        kv_heads=2,
        head_dim=128,
        page_size=options.page_size,
        steps=STEPS,
        rows=ROWS[options.device],
        vocab_size=5003,
    )
    torch.manual_seed(0)
    for name, run in _cases(family, setup):
        both = SideBySide(cast(Backend, options.kernels), dtype)
        run(cast(Kernels, both))
        yield judge(name, both.errors, TOLERANCES[dtype])


def _cases(family: str, setup: Setup) -> Iterator[Case]:
    for case in FAMILIES[family](setup):
        yield f"{case.kernel}, {case.shape}", case.run
    if family in UNTIMED_CASES:
        yield from UNTIMED_CASES[family](setup)


def _attention(setup: Setup) -> Iterator[Case]:
    queries, kv, batch = attention_inputs(setup, Step(2, 40, 700))
    fp8 = kv.to(torch.float8_e4m3fn)
    yield "paged_attention, a window", lambda ops: ops.paged_attention(queries, kv, batch, 100)
    yield "paged_attention, FP8 KV", lambda ops: ops.paged_attention(queries, fp8, batch, None)


def _layers(setup: Setup) -> Iterator[Case]:
    key_heads, heads, dims, taps = 2, 4, setup.head_dim, 4
    channels = (2 * key_heads + heads) * dims
    spans = (
        StateSpan(70, 0, [(16, 1), (70, 2)]),
        StateSpan(1, 3, [(1, 3)]),
        StateSpan(5, 4, [(1, 5)]),
    )
    layout = StateLayout(sum(each.length for each in spans), len(spans))
    batch = layout.view(upload(layout.pack(spans), np.int32, setup.device))
    weights = DeltaWeights(
        taps=setup.randn(taps, channels).float(),
        rates=-setup.randn(heads).float().abs() / 8,
        step_bias=setup.randn(heads).float(),
        norm=setup.randn(dims).float(),
        key_dim=dims,
        eps=1e-6,
    )
    states = setup.randn(
        6, key_heads, ((taps - 1) * channels + heads * dims**2) // key_heads
    ).float()
    rows = (
        setup.randn(layout.num_tokens, channels + heads * dims),
        setup.randn(layout.num_tokens, 2 * heads),
    )
    yield "activate, GELU", lambda ops: ops.activate(rows[0], GELU)
    yield "gated_delta", lambda ops: ops.gated_delta(*rows, states, batch, weights)


def _pages(setup: Setup) -> Iterator[Case]:
    page = setup.page_size, setup.kv_heads, setup.head_dim
    pool, data = setup.randn(4, 2, 9, *page), setup.randn(3, 4, 2, *page)
    pages = torch.tensor([7, 0, 4], dtype=torch.int32, device=setup.device)
    yield "scatter_pages", lambda ops: ops.scatter_pages(pool, pages, data)


def _sampling(setup: Setup) -> Iterator[Case]:
    logits, words = setup.randn(5, setup.vocab_size), -(-setup.vocab_size // 32)
    rows = torch.tensor([3, 1], dtype=torch.int32, device=setup.device)
    masks = torch.randint(-(2**31), 2**31, (2, words), dtype=torch.int32, device=setup.device)
    yield "apply_masks", lambda ops: ops.apply_masks(logits, rows, masks)


def _matmul(setup: Setup) -> Iterator[Case]:
    matrix = PackedWeight.plain(setup.randn(1, 1000, 256))
    x, bias = setup.randn(9, 256), setup.randn(1000)
    tokens = torch.randint(1000, (9,), dtype=torch.int32, device=setup.device)
    yield "linear, with a bias", lambda ops: ops.linear(x, matrix, bias)
    yield "embed", lambda ops: ops.embed(tokens, matrix, setup.dtype)
    stack, each = PackedWeight.plain(setup.randn(3, 70, 256)), setup.randn(3, 9, 256)
    yield "batched_linear", lambda ops: ops.batched_linear(each, stack)

    lora = LoraWeights.zeros(2, 16, 256, [600, 400], x if x.is_cuda else x.float())
    lora.down.normal_(std=1 / 16)
    lora.up.normal_(std=1 / 4)
    lora.ranks.fill_(16)
    tiles = upload(pack_tiles([4, 2, 3], [1, NONE, 0]), np.int32, setup.device)
    yield "add_lora", lambda ops: ops.add_lora(x, x.new_ones(9, 1000), lora, tiles)


# `bench kernels` has no such cases.
UNTIMED_CASES: dict[str, Callable[[Setup], Iterator[Case]]] = {
    "attention": _attention,
    "layers": _layers,
    "pages": _pages,
    "sampling": _sampling,
    "matmul": _matmul,
}
