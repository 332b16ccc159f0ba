"""The process of a rank other than 0: it does as its standard input says."""

import ctypes
import logging
import os
import signal
import sys
from collections.abc import Iterator

import msgspec
import torch

from kvrelay.engine.graphs import CaptureError, cuda_capture
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.tensor_parallel import commands
from kvrelay.engine.tensor_parallel.group import join_group, on_every_rank, receive, send
from kvrelay.errors import RankLostError, StartupError
from kvrelay.heap import begin_loading, end_loading
from kvrelay.logs import start_logging
from kvrelay.worker.startup import choose_hardware, load_model
from kvrelay_kernels.batch import Span

logger = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1


def follow(orders: Iterator[commands.Command]) -> None:
    join = next(orders, None)
    # The kernel ends it with rank 0, even while it is stopped or inside a collective.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if not isinstance(join, commands.Join) or os.getppid() != join.leader_pid:
        return
    start_logging(f"rank-{join.rank}", "warning", join.spec.cluster.log_format)
    spec, hardware = join.spec, choose_hardware(join.spec)
    if hardware.device.type == "cuda":
        torch.cuda.set_device(join.rank)
    size = spec.options.tensor_parallel_size
    shard = join_group(join.rank, size, join.rendezvous, hardware.device)
    loaded = load_model(spec, hardware, shard)
    model, adapters = loaded.decoder, loaded.adapters
    # What matters of these is that they are given, which keeps a step out of the graphs.
    no_embeddings = torch.empty(0), torch.empty(0)

    for order in orders:
        match order:
            case commands.MakePool(fingerprint, capacity):
                runner = ModelRunner(
                    model, fingerprint, capacity, kv_only=spec.kv_only, adapters=adapters
                )
                end_loading()
            case commands.CaptureGraphs():
                try:
                    runner.capture_graphs(on_every_rank(cuda_capture(), runner.device))
                except CaptureError as error:
                    logger.warning("no CUDA graphs: %s", error)
            case commands.Run(shapes, is_eager, tables, slots):
                runner.run(_spans(shapes), None, no_embeddings if is_eager else None, tables, slots)
            case commands.RunMtp(shapes, needs_output):
                shape = sum(length for length, _, _ in shapes), model.config.hidden_size
                zeros = torch.zeros(shape, dtype=model.dtype, device=model.device)
                runner.run_mtp(_spans(shapes), zeros, needs_output=needs_output)
            case commands.WriteAdapter(slot, ranks, count) if adapters:
                runner.write_adapter(slot, ranks, receive(adapters.like.new_empty(count), 0))
            case commands.ReadPages(pages, group):
                if not shard.holds_a_copy(model.config.of_group(group)):
                    send(runner.read_pages(pages, group), 0)
            case commands.WritePages(pages, group):
                layers, halves, _, *page = runner.pools[group].shape
                data = runner.pools[group].new_empty(len(pages), layers, halves, *page)
                runner.write_pages(pages, receive(data, 0), group)


def _spans(shapes: commands.SpanShapes) -> list[Span]:
    return [Span([0] * length, start, pages) for length, start, pages in shapes]


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # an init system sends it to every process
    begin_loading()
    decoder: msgspec.json.Decoder[commands.Command] = msgspec.json.Decoder(commands.Command)
    try:
        with torch.inference_mode():
            follow(map(decoder.decode, sys.stdin.buffer))
    except (StartupError, RankLostError) as error:
        logger.error("%s", error)
    os._exit(1)


if __name__ == "__main__":
    main()
