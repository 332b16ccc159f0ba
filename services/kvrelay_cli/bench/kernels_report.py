"""Runs `kvrelay bench kernels`, and prints each row as it is measured."""

import argparse
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec import Struct

from kvrelay.errors import StartupError
from kvrelay.options import GPU_PAGE_SIZE
from kvrelay_cli.bench.kernels_cases import FAMILIES, Case, Setup, Step
from kvrelay_cli.bench.kernels_timing import Ceilings, microseconds
from kvrelay_kernels import load_kernels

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


class Row(Struct, frozen=True):
    kernel: str
    shape: str
    microseconds: float
    share_of_limit: float
    error: float | None  # the distance from the twin's result, over that result's norm
    peer: str
    peer_microseconds: float

    def __str__(self) -> str:
        return COLUMNS.format(
            self.kernel,
            self.shape,
            f"{self.microseconds:,.1f}",
            f"{self.share_of_limit:.0%}",
            "" if self.error is None else f"{self.error:.0e}",
            f"{self.peer_microseconds:,.1f}",
            f"{self.microseconds / self.peer_microseconds:.2f}",
            self.peer,
        )


def measure(args: argparse.Namespace) -> dict[str, Any]:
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
        about["page_size"] = setup.page_size
    print(", ".join(f"{name} {value}" for name, value in about.items()))
    torch.manual_seed(0)
    try:
        with torch.inference_mode():
            figures = _sweep(setup, args.page_size) if args.sweep else _time(setup, args.only)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            "the GPU ran out of memory; free it, or give a smaller --step"
        ) from error
    return about | figures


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


def _sweep(setup: Setup, page_size: int | None) -> dict[str, Any]:
    from kvrelay_cli.bench.kernels_sweep import PAGE_SIZES, describe_best, sweep  # needs Triton

    trials = list(sweep(setup, [page_size] if page_size else PAGE_SIZES))
    print(describe_best(setup, trials))
    return {"trials": trials}


def _time(setup: Setup, only: list[str] | None) -> dict[str, Any]:
    ceilings = Ceilings.measure(setup.device, setup.dtype)
    print(
        f"limits: {ceilings.bytes_per_second / 1e9:,.0f} GB/s in a copy, "
        f"{ceilings.flops_per_second / 1e9:,.0f} GFLOP/s in a product\n"
    )
    print(COLUMNS.format("kernel", "shape", "µs", "of limit", "error", "peer, µs", "ratio", "peer"))
    rows = []
    for family in dict.fromkeys(only or FAMILIES):
        for case in FAMILIES[family](setup):
            rows.append(_time_case(case, setup.device, ceilings))
            print(rows[-1], flush=True)
    return {"ceilings": ceilings, "rows": rows}


def _time_case(case: Case, device: torch.device, ceilings: Ceilings) -> Row:
    on_gpu = device.type == "cuda"
    run, error = partial(case.run, load_kernels("triton" if on_gpu else "torch")), None
    if on_gpu and (result := run()).is_floating_point():
        expected = case.run(load_kernels("torch")).float()
        error = float((result.float() - expected).norm() / expected.norm())
    taken = microseconds(run, device)
    share = ceilings.least_microseconds(case.flops, case.num_bytes) / taken
    peer = microseconds(case.run_peer, device)
    return Row(case.kernel, case.shape, taken, share, error, case.peer, peer)
