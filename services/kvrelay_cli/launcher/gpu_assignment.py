"""Which GPUs each worker of `kvrelay serve` gets, and how those on one card divide it."""

import ctypes
import importlib.metadata
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kvrelay.config.worker import GpuShare
from kvrelay.options import ClusterOptions, EngineOptions
from kvrelay.protocol.messages import Role

# Decode holds every running sequence's KV; prefill holds a prompt only until it is handed off.
POOL_WEIGHTS: dict[Role, int] = {"prefill": 1, "decode": 5}
DRIVER_LIBRARY = "libcuda.so.1"
DRIVER_VERSION = Path("/sys/module/nvidia/version")
OLDEST_DRIVERS = {"12": 525, "13": 580}  # for each major version of CUDA


class Assignment(NamedTuple):
    name: str
    role: Role
    share: GpuShare
    environment: dict[str, str]


def has_nvidia_driver() -> bool:
    """Asking torch would cost a host with no GPU seconds of start-up, and 150 MB."""
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return False
    return True


def visible_gpus(options: EngineOptions) -> list[str]:
    """Lists the GPUs that torch can use, as CUDA_VISIBLE_DEVICES would name them."""
    if not _may_use_gpu(options):
        return []
    import torch  # counting makes no CUDA context

    # torch counts GPUs through NVML, which also sees those whose driver is too old for it.
    with warnings.catch_warnings(action="ignore"):  # `why_no_gpu` gives the remedy too
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else [*map(str, range(count))])[:count]


def has_unusable_gpu(options: EngineOptions) -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return _may_use_gpu(options) and not is_hidden and not visible_gpus(options)


def why_no_gpu() -> str:
    """Gives the cause and its remedy, for a host on which `visible_gpus` is empty."""
    finding = f"torch {importlib.metadata.version('torch')} finds no GPU"
    if not has_nvidia_driver():
        return f"{finding}; {DRIVER_LIBRARY} does not load, so install the NVIDIA driver"
    import torch

    if not (needed := torch.version.cuda):
        return f"{finding}; it is built without CUDA, so install a CUDA build of torch"
    major, minor = _driver_cuda_version()
    if not 0 < major < int(needed.partition(".")[0]):
        return f"{finding}; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    driver = f" {DRIVER_VERSION.read_text().strip()}" if DRIVER_VERSION.exists() else ""
    oldest = OLDEST_DRIVERS.get(needed.partition(".")[0])
    return (
        f"{finding}; it needs CUDA {needed}, and the NVIDIA driver{driver} supports only CUDA "
        f"{major}.{minor}, so upgrade the driver{f' to {oldest} or later' if oldest else ''} "
        f"or install a build of torch for CUDA {major}"
    )


def _may_use_gpu(options: EngineOptions) -> bool:
    is_interpreted = options.device == "auto" and os.environ.get("TRITON_INTERPRET") == "1"
    return options.device != "cpu" and not is_interpreted and has_nvidia_driver()


def _driver_cuda_version() -> tuple[int, int]:
    version = ctypes.c_int()  # 12080 is 12.8, and it stays 0 if the call fails
    ctypes.CDLL(DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def assign_gpus(cluster: ClusterOptions, gpus: Sequence[str], ranks: int) -> list[Assignment]:
    """Each worker gets GPUs of its own while there are enough; then they are dealt round again."""
    groups = [gpus[start : start + ranks] for start in range(0, len(gpus) - ranks + 1, ranks)]
    workers = _workers(cluster)
    assignments = []
    for index, (name, role) in enumerate(workers):
        group, count = index % max(1, len(groups)), max(1, len(groups))
        share = share_among([each for _, each in workers[group::count]], role)
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(groups[group])} if groups else {}
        assignments.append(Assignment(name, role, share, environment))
    return assignments


def gpu_share(cluster: ClusterOptions, role: Role) -> GpuShare:
    """Returns a worker's share when all the workers are on one card."""
    return share_among([each for _, each in _workers(cluster)], role)


def share_among(roles: Sequence[Role], role: Role) -> GpuShare:
    pool = POOL_WEIGHTS[role] / sum(POOL_WEIGHTS[each] for each in roles)
    return GpuShare(len(roles), pool, with_prefill="prefill" in roles, roles=tuple(roles))


def _workers(cluster: ClusterOptions) -> list[tuple[str, Role]]:
    counts: dict[Role, int] = {"prefill": cluster.prefill, "decode": cluster.decode}
    return [(f"{role}-{index}", role) for role, count in counts.items() for index in range(count)]
