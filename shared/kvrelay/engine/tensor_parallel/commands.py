"""What rank 0 tells the others, a line of JSON at a time. Tensors go by torch.distributed."""

from msgspec import Struct

from kvrelay.config.worker import WorkerSpec
from kvrelay.protocol.messages import Capacity, Fingerprint

# Only rank 0 embeds tokens, so the others need just each span's length, start and pages.
SpanShapes = list[tuple[int, int, list[int]]]


class Join(Struct, tag=True):
    spec: WorkerSpec
    rank: int
    rendezvous: str
    leader_pid: int


class MakePool(Struct, tag=True):
    fingerprint: Fingerprint
    capacity: Capacity


class Run(Struct, tag=True):
    spans: SpanShapes
    is_eager: bool
    tables: list[list[int]] = []
    adapter_slots: list[int] = []


class RunMtp(Struct, tag=True):
    spans: SpanShapes
    needs_output: bool


class CaptureGraphs(Struct, tag=True):
    pass


class ReadPages(Struct, tag=True):
    pages: list[int]
    group: int = 0


class WritePages(Struct, tag=True):
    pages: list[int]
    group: int = 0


class WriteAdapter(Struct, tag=True):
    slot: int
    ranks: dict[str, int]
    size: int  # of the weights that follow


Command = Join | MakePool | Run | RunMtp | CaptureGraphs | ReadPages | WritePages | WriteAdapter
