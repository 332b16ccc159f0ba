"""Carries frames of KV between workers: in shared memory on one device, or else over ZeroMQ."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvrelay.errors import cause_of
from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import (
    FetchFailed,
    FrameReady,
    Lane,
    Pages,
    Peer,
    Route,
    Slot,
    SlotFreed,
    Stripe,
)
from kvrelay.sharing.blocks import SHARING_ERRORS, Blocks
from kvrelay.transfer.copier import Copier
from kvrelay.transfer.shm import SharedMemory
from kvrelay.transfer.zmq import Arrival, Lanes, Session

logger = logging.getLogger(__name__)


class KvTransport:
    """It belongs to the sockets' event loop, but for the methods that say otherwise."""

    def __init__(
        self,
        sockets: SocketManager,
        deliver: Callable[[Peer, Pages, Tensor | None], None],
        count: Callable[[str, Route, int], None],
    ) -> None:
        """`deliver` gets frames in order, and `count` their sizes. Both run on any thread."""
        self.lanes = Lanes(sockets, self._on_arrival)
        self._sockets, self._deliver, self._count = sockets, deliver, count
        self._loop = asyncio.get_running_loop()
        self._copier: Copier | None = None
        self._shm: SharedMemory | None = None

    def equip(self, device: torch.device, blocks: Blocks | None, name: str, nbytes: int) -> None:
        """The step loop calls this once it has a device. With `blocks`, it shares memory."""
        self._copier = Copier(device)
        try:
            self._shm = SharedMemory(blocks, name, nbytes) if blocks else None
        except SHARING_ERRORS as error:
            logger.warning(
                "KV will go over ZeroMQ, since it cannot pass through shared memory: %s; "
                "--kv-transfer frames silences this",
                cause_of(error),
            )
        self.lanes.outbox = self._shm.address if self._shm else None

    def when_written(self, then: Callable[[], None]) -> None:
        """Calls `then` after the step loop's queued work, and before any later pages are sent."""
        assert self._copier is not None
        self._copier.when_written(then)

    def send_pages(self, peer: Peer, pages: Pages, data: Tensor) -> None:
        """The step loop calls this. A peer that has gone is sent nothing."""
        if not (self._copier and (session := self.lanes.session(peer))):
            return
        fail = partial(self._soon, self._report_failure, session, pages)
        # A full staging buffer is no reason to wait: a stopped peer could keep it so.
        if self._shm and (slot := self._shm.write(session, data)):
            announce = partial(self._soon, self._announce, session, pages, slot)
            self._copier.when_written(announce, partial(fail, slot))
        else:
            self._copier.to_frame(data, partial(self._soon, self._send_frame, session, pages), fail)

    def receive(
        self,
        peer: Peer,
        message: Lane | Stripe | FrameReady | SlotFreed,
        payload: memoryview | None,
    ) -> None:
        if not isinstance(message, SlotFreed):
            self.lanes.receive(peer, message, payload)
        elif (session := self.lanes.session(peer)) and message.berth in session.berths:
            self._release(session, message.berth)

    def on_gone(self, peer: Peer) -> Peer:
        """`peer` may be any lane. Returns the name by which the engine knows it."""
        if not (session := self.lanes.end(peer)):
            return peer
        for slot in list(session.berths):
            self._release(session, slot)
        return session.lanes.get(0, peer)

    def close(self) -> None:
        if self._copier:
            self._copier.close()

    def _soon(self, method: Callable[..., None], *arguments: object) -> None:
        self._loop.call_soon_threadsafe(method, *arguments)

    def _send_frame(self, session: Session, pages: Pages, frame: memoryview) -> None:
        if not session.has_ended:
            self._count("sent", "frames", frame.nbytes)
            self.lanes.send_stripes(session, pages, frame)

    def _announce(self, session: Session, pages: Pages, slot: Slot) -> None:
        if session.has_ended:
            self._release(session, slot)
            return
        session.berths.add(slot)
        self._count("sent", "outbox", slot.nbytes)
        self._tell(session, FrameReady(next(session.frames), pages, slot))

    def _report_failure(self, session: Session, pages: Pages, slot: Slot | None = None) -> None:
        """The receiver then ends the fetch, which unpins the pages here, and computes the rest."""
        if slot:
            self._release(session, slot)
        self._tell(session, FetchFailed(pages.id, "it could not copy the pages from its device"))

    def _release(self, session: Session, slot: Slot) -> None:
        assert self._shm is not None
        session.berths.discard(slot)
        self._shm.buffer.release(slot)

    def _on_arrival(self, session: Session, arrival: Arrival) -> None:
        peer, slot = session.lanes[0], arrival.berth

        def deliver(data: Tensor | None) -> None:
            if slot:
                self._soon(self._tell, session, SlotFreed(slot))
            if data is not None:
                self._count("received", "outbox" if slot else "frames", data.nbytes)
            self._deliver(peer, arrival.pages, data)

        if self._copier and slot:
            shm = self._shm
            self._copier.bring_in(lambda: shm.read(session, slot) if shm else None, deliver)
        elif self._copier:
            stripes = [each for _, each in sorted(arrival.stripes.items())]
            self._copier.to_device(stripes, deliver, partial(deliver, None))

    def _tell(self, session: Session, message: FrameReady | SlotFreed | FetchFailed) -> None:
        if not session.has_ended:
            self._sockets.send(session.lanes[0], message)
