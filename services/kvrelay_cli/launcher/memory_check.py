"""Plans the memory of a command's workers before any download, and refuses what cannot fit."""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.config.model import ModelInfo
from kvrelay.config.worker import WorkerSpec
from kvrelay.errors import StartupError
from kvrelay.options import ClusterOptions, EngineOptions
from kvrelay.worker.memory import GIB, WorkerPlan, host_bytes, plan_cpu, plan_gpu
from kvrelay_cli.launcher.gpu_assignment import (
    assign_gpus,
    has_unusable_gpu,
    visible_gpus,
    why_no_gpu,
)

logger = logging.getLogger(__name__)


class DevicePlan(NamedTuple):
    name: str
    total_bytes: int
    workers: dict[str, WorkerPlan]


def plan_memory(worker: WorkerSpec) -> list[DevicePlan]:
    """Plans for the workers that `worker.cluster` counts, or raises StartupError."""
    options, gpus = worker.options, visible_gpus(worker.options)
    if gpus:
        devices = _plan_gpus(worker, gpus)
        _require_caches(worker, 0, 0)
        return devices
    if options.device == "cuda":
        raise StartupError(f"--device cuda: {why_no_gpu()}, or pass --device cpu")
    if has_unusable_gpu(options):
        logger.warning("running on CPU: %s, or pass --device cpu to silence this", why_no_gpu())
    return [_plan_host(worker)]


def check_room(config: ModelInfo, options: EngineOptions, workers: int) -> None:
    """Raises StartupError unless this host has room for that many decode workers."""
    cluster = ClusterOptions(prefill=0, decode=workers)
    plan_memory(
        WorkerSpec(role="decode", folder="", model=config, options=options, cluster=cluster)
    )


def format_plan(devices: list[DevicePlan]) -> str:
    row = "  {:<11}{:>12}{:>13}{:>12}{:>13}{:>10}".format
    lines = []
    for name, total, workers in devices:
        weights = next(iter(workers.values())).weight_bytes
        planned = weights + sum(plan.fixed_bytes + plan.pool_bytes for plan in workers.values())
        lines += [
            f"{name}: {_gib(planned)} planned, of {_gib(total)}",
            f"  weights: {_gib(weights)} for {len(workers)} worker(s)",
            row("worker", "fixed costs", "KV pool", "KV tokens", "step tokens", "requests"),
        ]
        for worker, plan in workers.items():
            sizes = _gib(plan.fixed_bytes), _gib(plan.pool_bytes), f"{plan.pool_tokens:,}"
            lines.append(row(worker, *sizes, f"{plan.limits.tokens:,}", plan.limits.sequences))
    return "\n".join(lines)


def _plan_gpus(worker: WorkerSpec, gpus: list[str]) -> list[DevicePlan]:
    import torch

    if (ranks := worker.options.tensor_parallel_size) > len(gpus):
        raise StartupError(
            f"--tensor-parallel-size {ranks} needs as many GPUs; {len(gpus)} are visible"
        )
    devices: dict[str, DevicePlan] = {}
    for assignment in assign_gpus(worker.cluster, gpus, ranks):
        first, *others = assignment.environment["CUDA_VISIBLE_DEVICES"].split(",")
        card = torch.cuda.get_device_properties(gpus.index(first))
        name = f"GPU {first} ({card.name})"
        name += f", rank 0 beside GPU {', '.join(others)}" if others else ""
        device = devices.setdefault(first, DevicePlan(name, card.total_memory, {}))
        assigned = replace(worker, role=assignment.role, gpu_share=assignment.share)
        device.workers[assignment.name] = plan_gpu(assigned, card.total_memory)
    return list(devices.values())


def _plan_host(worker: WorkerSpec) -> DevicePlan:
    """A default pool is sized to fit, so only one that was asked for can be refused."""
    plans = {
        assignment.name: plan_cpu(replace(worker, role=assignment.role, gpu_share=assignment.share))
        for assignment in assign_gpus(worker.cluster, [], 1)
    }
    plan, remedy = next(iter(plans.values())), "--quantization"
    if len(plans) > 1 and not worker.cluster.share_memory:
        remedy += " or --share-memory"
    _require(plan.weight_bytes, f"for the weights of {len(plans)} worker(s)", remedy)
    _require_caches(
        worker, plan.weight_bytes, plan.pool_bytes if worker.options.max_total_tokens else 0
    )
    return DevicePlan("CPU", host_bytes(), plans)


def _require_caches(worker: WorkerSpec, weight_bytes: int, pool_bytes: int) -> None:
    """They take memory only as they fill, and a worker would be killed when they had."""
    workers = worker.cluster.prefill + worker.cluster.decode
    needed = weight_bytes + workers * (pool_bytes + worker.options.host_cache_gb * GIB)
    remedy = "fewer --max-total-tokens or less --host-cache-gb"
    _require(needed, f"for the full caches of {workers} worker(s)", remedy)


def _require(needed: float, purpose: str, remedy: str) -> None:
    if needed > (room := host_bytes()):
        raise StartupError(
            f"too little memory: {needed / GIB:,.1f} GiB are needed {purpose}, and there are "
            f"{room / GIB:.1f}; try a smaller model, {remedy}"
        )


def _gib(nbytes: int) -> str:
    return f"{nbytes / GIB:,.2f} GiB"
