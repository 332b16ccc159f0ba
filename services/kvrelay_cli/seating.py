"""Which GPUs each worker of `kvrelay serve` gets, and how those on one card divide it."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.engine.memory import GpuShare
from kvrelay.options import ClusterOptions, EngineOptions
from kvrelay.protocol.messages import Role

# Decode holds every running sequence's KV; prefill holds a prompt only until it is handed off.
POOL_WEIGHTS: dict[Role, int] = {"prefill": 1, "decode": 5}


class Seat(NamedTuple):
    name: str
    role: Role
    share: GpuShare
    environment: dict[str, str]


def visible_gpus(options: EngineOptions) -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them."""
    if options.device == "cpu":
        return []
    import torch  # counting makes no CUDA context

    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else [*map(str, range(count))])[:count]


def seat_workers(cluster: ClusterOptions, gpus: Sequence[str], ranks: int) -> list[Seat]:
    """Each worker gets GPUs of its own while there are enough; then they are dealt round again."""
    tables = [gpus[start : start + ranks] for start in range(0, len(gpus) - ranks + 1, ranks)]
    workers = _workers(cluster)
    seats = []
    for index, (name, role) in enumerate(workers):
        table, count = index % max(1, len(tables)), max(1, len(tables))
        share = share_among([each for _, each in workers[table::count]], role)
        environment = {"CUDA_VISIBLE_DEVICES": ",".join(tables[table])} if tables else {}
        seats.append(Seat(name, role, share, environment))
    return seats


def gpu_share(cluster: ClusterOptions, role: Role) -> GpuShare:
    """When all the workers are on one card."""
    return share_among([each for _, each in _workers(cluster)], role)


def share_among(roles: Sequence[Role], role: Role) -> GpuShare:
    pool = POOL_WEIGHTS[role] / sum(POOL_WEIGHTS[each] for each in roles)
    return GpuShare(len(roles), pool, with_prefill="prefill" in roles)


def _workers(cluster: ClusterOptions) -> list[tuple[str, Role]]:
    counts: dict[Role, int] = {"prefill": cluster.prefill, "decode": cluster.decode}
    return [(f"{role}-{index}", role) for role, count in counts.items() for index in range(count)]
