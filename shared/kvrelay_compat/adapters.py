"""Released names whose live successors have other arguments, or fewer methods."""

from collections.abc import Callable, Iterator

from torch import Tensor

from kvrelay.device import Event
from kvrelay.directory import Directory
from kvrelay.directory.embedded import EmbeddedDirectory
from kvrelay.engine import images
from kvrelay.engine.kv_receiver import KvReceiver
from kvrelay.engine.scheduler import S
from kvrelay.engine.sequence import Sequence, Source
from kvrelay.engine.tensor_parallel.driver import TpRunner, TpWorkers
from kvrelay.models.base import Model
from kvrelay.models.vision import VisionTower
from kvrelay.net.sockets import SocketManager
from kvrelay.options import ClusterOptions
from kvrelay.protocol.messages import Capacity, Fingerprint, Pages, Peer, Route, Slot, TileRows
from kvrelay.transfer import shm, zmq
from kvrelay.transfer.transport import KvTransport
from kvrelay.worker import process
from kvrelay.worker.metrics import WorkerMetrics
from kvrelay_kernels.tiles import LONG

HUNG_STEP_SECONDS = ClusterOptions().hang_timeout_seconds
PROGRAMS_TO_FILL_GPU = LONG.programs_to_fill_gpu


class Worker(process.Worker):
    async def run(self, name: str, directory: str | Directory) -> None:
        if isinstance(directory, str):
            directory = EmbeddedDirectory(self._spec.credentials, endpoint=directory)
        await super().run(name, directory)


class WorkerMonitor(WorkerMetrics):
    def on_frame_received(self, frame: memoryview) -> None:
        self.count_frame("received", "frames", frame.nbytes)


class Importer(KvReceiver[S]):
    def start(self, sequence: S, peer: Peer, end_page: int, *, compute: bool) -> None:
        sequence.sources.insert(0, Source(peer, end_page, compute))
        self.fetch_next(sequence)


class ImageRows(images.ImageEmbeddings):
    def to_hand_on(self, sequence: Sequence) -> Iterator[TileRows]:
        for rows in self.start_downloads(sequence):
            Event(self._tower.device).wait()
            yield rows.message()


class LeadRunner(TpRunner):
    def __init__(
        self,
        followers: TpWorkers,
        model: Model,
        fingerprint: Fingerprint,
        capacity: Capacity,
        *,
        kv_only: bool,
        tower: VisionTower | None,
    ) -> None:
        super().__init__(followers, model, fingerprint, capacity, kv_only=kv_only, tower=tower)


class Courier(KvTransport):
    def __init__(
        self,
        switchboard: SocketManager,
        deliver: Callable[[Peer, Pages, Tensor | None], None],
        count: Callable[[str, Route, int], None],
    ) -> None:
        super().__init__(switchboard, deliver, count)


class Lanes(zmq.Lanes):
    def __init__(
        self, switchboard: SocketManager, deliver: Callable[[zmq.Session, zmq.Arrival], None]
    ) -> None:
        super().__init__(switchboard, deliver)


class Outbox(shm.StagingBuffer):
    park = shm.StagingBuffer.stage

    def release(self, berth: Slot) -> None:
        super().release(berth)


def take(block: Tensor, berth: Slot) -> Tensor | None:
    return shm.take(block, berth)
