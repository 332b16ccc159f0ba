"""A rank's connection to the others: NCCL between GPUs, and gloo on CPU."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kvrelay.engine.graphs import Capture, CaptureError, Replay
from kvrelay.errors import RankLostError
from kvrelay.weights.shard import Shard


def join_group(rank: int, size: int, rendezvous: str, device: torch.device) -> Shard:
    """Waits for every rank. They meet through a file, so that no port is open to the network."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo")
    is_gpu = device.type == "cuda"
    if not is_gpu:
        torch.set_num_threads(max(1, torch.get_num_threads() // size))
    dist.init_process_group(
        "nccl" if is_gpu else "gloo",
        init_method=f"file://{rendezvous}",
        rank=rank,
        world_size=size,
        device_id=torch.device("cuda", torch.cuda.current_device()) if is_gpu else None,
    )
    all_reduce(torch.zeros(1, device=device))  # after this, nobody needs the file
    return Shard(rank, size, all_reduce)


def all_reduce(x: Tensor) -> Tensor:
    _communicate(dist.all_reduce, x)
    return x


def on_every_rank(capture: Capture, device: torch.device) -> Capture:
    """Makes a capture fail on every rank if it fails on any, so that their collectives match."""

    def capture_and_agree(forward: Replay) -> Replay:
        try:
            replay = capture(forward)
        except CaptureError:
            all_reduce(torch.ones(1, device=device))
            raise
        if all_reduce(torch.zeros(1, device=device)).item():
            raise CaptureError("it failed on another rank")
        return replay

    return capture_and_agree


def send(data: Tensor, rank: int) -> None:
    _communicate(dist.send, data.contiguous().view(torch.uint8), rank)


def receive(data: Tensor, rank: int) -> Tensor:
    """Fills contiguous `data`."""
    _communicate(dist.recv, data.view(torch.uint8), rank)
    return data


def _communicate(operation: Callable[..., Any], *arguments: Any) -> None:
    try:
        operation(*arguments)
    except RuntimeError as error:
        raise RankLostError(f"lost touch with another rank: {error!s:.200}") from error
