"""Runs `kvrelay bench kernels`. Each row is judged, printed and saved as it is measured."""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from kvrelay.errors import StartupError, cause_of
from kvrelay.options import GPU_PAGE_SIZE
from kvrelay_cli.commands.bench.kernels_cases import FAMILIES, Case, Setup, Step
from kvrelay_cli.commands.bench.kernels_timing import Ceilings, microseconds
from kvrelay_kernels import Kernels, load_kernels

# An 8B Llama on a GPU, and SmolLM2-135M on CPU.
GPU_SETUP = Setup(
    device=torch.device("cuda"),
    dtype=torch.bfloat16,
    kv_dtype=torch.bfloat16,
    heads=32,
    kv_heads=8,
    head_dim=128,
    page_size=GPU_PAGE_SIZE,
    steps=(
        Step(1, 4096, 4096),
        Step(8, 1024, 1024),
        Step(32, 64, 4160),
        Step(1, 1, 8192),
        Step(32, 1, 4096),
        Step(128, 1, 1024),
        Step(128, 1, 4160, 8, 4096),
        Step(64, 1, 4160, 32, 4096),
        Step(32, 5, 4160, 1, 4096),
        Step(32, 64, 4160, 1, 4096),
    ),
    rows=(1, 8, 128, 2048),
    vocab_size=128_256,
)
CPU_SETUP = Setup(
    device=torch.device("cpu"),
    dtype=torch.float32,
    kv_dtype=torch.float32,
    heads=9,
    kv_heads=3,
    head_dim=64,
    page_size=16,
    steps=(Step(1, 512, 512), Step(1, 1, 100), Step(8, 1, 800), Step(8, 1, 800, 1, 768)),
    rows=(1, 8, 128),
    vocab_size=49_152,
)
COLUMNS = "{:32}{:22}{:>10}{:>10}{:>9}{:>10}{:>9}  {}"
# A right kernel differs from the reference by a few roundings, which is well under these errors.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}

Save = Callable[[dict[str, Any]], None]


class Failure(Struct, frozen=True):
    case: str
    cause: str

    def __str__(self) -> str:
        return f"FAILED {self.case}: {self.cause}"


class Row(Struct, frozen=True):
    kernel: str
    shape: str
    microseconds: float
    share_of_limit: float
    error: float | str | None  # JSON has no NaN or infinity, so those are "nan" and "inf".
    peer: str
    peer_microseconds: float

    def __str__(self) -> str:
        return COLUMNS.format(
            self.kernel,
            self.shape,
            f"{self.microseconds:,.1f}",
            f"{self.share_of_limit:.0%}",
            f"{self.error:.0e}" if isinstance(self.error, float) else self.error or "",
            f"{self.peer_microseconds:,.1f}",
            f"{self.microseconds / self.peer_microseconds:.2f}",
            self.peer,
        )


def measure(args: argparse.Namespace, save: Save = lambda _: None) -> dict[str, Any]:
    """Returns every figure, and calls `save` with the figures so far each time one is added."""
    setup = _choose_setup(args)
    on_gpu = setup.device.type == "cuda"
    if args.sweep and not on_gpu:
        raise StartupError(f"--sweep tunes a GPU's kernels; torch {torch.__version__} finds no GPU")
    about = {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "torch": str(torch.__version__),
        "dtype": str(setup.dtype).removeprefix("torch."),
        "kv_dtype": str(setup.kv_dtype).removeprefix("torch."),
    } | {name: getattr(setup, name) for name in ("heads", "kv_heads", "head_dim")}
    if not args.sweep:
        about |= {"page_size": setup.page_size, "kernels": "triton" if on_gpu else "cpu"}
    print(", ".join(f"{name} {value}" for name, value in about.items()))
    torch.manual_seed(0)
    try:
        with torch.inference_mode():
            for figures in _sweep(setup, args.page_size) if args.sweep else _time(setup, args.only):
                about |= figures
                save(about)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "the GPU ran out of memory; free it, or give a smaller --step"
        ) from error
    return about


def _choose_setup(args: argparse.Namespace) -> Setup:
    setup = GPU_SETUP if torch.cuda.is_available() else CPU_SETUP
    names = "heads", "kv_heads", "head_dim", "page_size"
    dtype = getattr(torch, args.dtype) if args.dtype else setup.dtype
    setup = replace(
        setup,
        dtype=dtype,
        kv_dtype=torch.float8_e4m3fn if args.kv_cache_dtype == "fp8" else dtype,
        steps=tuple(Step(*each) for each in args.step or setup.steps),
        **{name: getattr(args, name) or getattr(setup, name) for name in names},
    )
    if setup.heads % setup.kv_heads:
        raise StartupError(f"--heads {setup.heads} is no multiple of --kv-heads {setup.kv_heads}")
    if setup.head_dim % 2:
        raise StartupError(f"--head-dim {setup.head_dim} is odd, and rotation needs pairs")
    return setup


def _sweep(setup: Setup, page_size: int | None) -> Iterator[dict[str, Any]]:
    from kvrelay_cli.commands.bench.kernels_sweep import PAGE_SIZES, describe_best, sweep

    trials = []
    for trial in sweep(setup, [page_size] if page_size else PAGE_SIZES):
        trials.append(trial)
        yield {"trials": trials}
    print(describe_best(setup, trials))


def _time(setup: Setup, only: list[str] | None) -> Iterator[dict[str, Any]]:
    kernels = _load_back_end(setup.device)
    ceilings = Ceilings.measure(setup.device, setup.dtype)
    print(
        f"limits: {ceilings.bytes_per_second / 1e9:,.0f} GB/s in a copy, "
        f"{ceilings.flops_per_second / 1e9:,.0f} GFLOP/s in a product\n"
    )
    print(COLUMNS.format("kernel", "shape", "µs", "of limit", "error", "peer, µs", "ratio", "peer"))
    rows: list[Row] = []
    failures: list[Failure] = []
    for family in dict.fromkeys(only or FAMILIES):
        for outcome in _time_family(family, setup, kernels, ceilings):
            if isinstance(outcome, Row):
                rows.append(outcome)
            else:
                failures.append(outcome)
            print(outcome, flush=True)
            yield {"ceilings": ceilings, "rows": rows, "failures": failures}


def _load_back_end(device: torch.device) -> Kernels:
    if device.type == "cuda":
        return load_kernels("triton")
    from kvrelay_kernels import cpu

    try:
        print(f"kernels: {cpu.describe()}")
    except cpu.BuildError as error:
        raise StartupError(
            f"the CPU kernels cannot be built: {error}; install a C compiler, or name one in CC"
        ) from error
    return load_kernels("cpu")


def _time_family(
    family: str, setup: Setup, kernels: Kernels, ceilings: Ceilings
) -> Iterator[Row | Failure]:
    """A case that raises, even while its inputs are made, does not stop the cases after it."""
    try:
        cases = FAMILIES[family](setup)
    except Exception as error:
        yield Failure(family, _explain(error))
        return
    tolerance = TOLERANCES[setup.dtype]
    while True:
        name = f"the inputs of a case of {family}"
        try:
            if (case := next(cases, None)) is None:
                return
            name = f"{case.kernel} {case.shape}"
            row = _time_case(case, kernels, setup.device, ceilings)
        except Exception as error:
            yield Failure(name, _explain(error))
            continue
        yield row
        if not isinstance(row.error, float):
            yield Failure(name, f"its error against the reference is {row.error}")
        elif row.error > tolerance:
            yield Failure(name, f"its error is {row.error:.1e}, and {tolerance:.0e} is allowed")


def _explain(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU ran out of memory; free it, or give a smaller --step"
    return f"{type(error).__name__}: {cause_of(error)}"


def _time_case(case: Case, kernels: Kernels, device: torch.device, ceilings: Ceilings) -> Row:
    run = partial(case.run, kernels)
    distance = _distance(run(), case.run(load_kernels("torch")))
    error = distance if math.isfinite(distance) else str(distance)
    taken = microseconds(run, device)
    share = ceilings.least_microseconds(case.flops, case.num_bytes) / taken
    peer = microseconds(case.run_peer, device)
    return Row(case.kernel, case.shape, taken, share, error, case.peer, peer)


def _distance(result: Tensor, expected: Tensor) -> float:
    """Returns the share of sampled tokens that differ, or else the difference's relative norm."""
    if not expected.is_floating_point():
        return float((result != expected).float().mean())
    return float((result.float() - expected.float()).norm() / expected.float().norm())
