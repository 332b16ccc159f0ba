"""The first stage. It describes the machine, and chooses the hardware as `serve` would."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace

from kvrelay import __version__
from kvrelay.cgroups import quota_threads
from kvrelay.options import BY_DEVICE, DecodeOptions
from kvrelay.worker.memory import GIB
from kvrelay.worker.startup import choose_hardware
from kvrelay_cli.commands.check.model import write_model
from kvrelay_cli.commands.check.results import Finding, Job
from kvrelay_cli.launcher.gpu_assignment import (
    DRIVER_VERSION,
    has_nvidia_driver,
    has_unusable_gpu,
    why_no_gpu,
)
from kvrelay_cli.launcher.models import prepare_worker
from kvrelay_kernels import cpu

PACKAGES = "torch", "triton", "transformers"
# Small limits keep warm-up short, and leave room for whatever else is on the device.
LIMITS = {"max_total_tokens": 4096, "max_step_tokens": 256, "max_running_requests": 16}


def describe(job: Job) -> Iterator[Finding]:
    """Also leaves the model and a worker's spec in the job's folder, for the other stages."""
    packages = [f"{name} {importlib.metadata.version(name)}" for name in PACKAGES]
    versions = f"kvrelay {__version__}", f"Python {platform.python_version()}", *packages
    yield Finding("versions", ", ".join(versions))
    yield Finding("system", platform.platform())
    yield Finding("processor", _processor())
    if has_nvidia_driver():
        driver = DRIVER_VERSION.read_text().strip() if DRIVER_VERSION.exists() else "unknown"
        yield Finding("NVIDIA driver", f"version {driver}; torch has CUDA {torch.version.cuda}")
    if job.options.device == "auto" and has_unusable_gpu(job.options):
        yield Finding("GPU", why_no_gpu(), passed=False)

    write_model(Path(job.folder))
    options = replace(job.options, page_size=BY_DEVICE, **LIMITS)
    spec = prepare_worker("decode", job.folder, None, options, DecodeOptions())
    device, dtype, backend = choose_hardware(spec)
    if device.type == "cuda":
        yield from map(_describe_gpu, range(torch.cuda.device_count()))
    elif options.kernels in ("auto", "cpu"):
        yield _describe_cpu_kernels()
    yield Finding("testing", f"--device {device.type} --dtype {dtype} --kernels {backend}")
    chosen = replace(spec.options, device=device.type, dtype=dtype, kernels=backend)
    job.spec_file.write_bytes(msgspec.json.encode(replace(spec, options=chosen)))


def _processor() -> str:
    model = re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    quota = f", of which a quota allows {threads}" if (threads := quota_threads()) else ""
    cores = len(os.sched_getaffinity(0))
    return f"{model[1] if model else platform.machine()}, {cores} logical cores{quota}"


def _describe_gpu(index: int) -> Finding:
    card = torch.cuda.get_device_properties(index)
    return Finding(
        f"GPU {index}",
        f"{card.name}, sm_{card.major}{card.minor}, {card.multi_processor_count} SMs, "
        f"{card.total_memory / GIB:.1f} GiB",
    )


def _describe_cpu_kernels() -> Finding:
    try:
        return Finding("CPU kernels", cpu.describe())
    except cpu.BuildError as error:
        remedy = "install gcc or clang, or set CC; until then serve uses torch's slower ops"
        return Finding("CPU kernels", f"{error}; {remedy}", passed=False)
