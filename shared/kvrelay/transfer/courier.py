"""Carries frames of KV between workers: through an outbox on one device, and otherwise in lanes."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from kvrelay.errors import cause_of
from kvrelay.protocol.messages import (
    Berth,
    FetchFailed,
    Lane,
    OutboxAddress,
    Pages,
    Parked,
    Peer,
    Route,
    Stripe,
    Taken,
)
from kvrelay.protocol.switchboard import Switchboard
from kvrelay.sharing.blocks import SHARING_ERRORS, Blocks
from kvrelay.transfer.copier import Copier
from kvrelay.transfer.lanes import Arrival, Lanes, Session
from kvrelay.transfer.outbox import Outbox, take

logger = logging.getLogger(__name__)


class Courier:
    """Belongs to the switchboard's event loop, but for the methods that say otherwise."""

    def __init__(
        self,
        switchboard: Switchboard,
        deliver: Callable[[Peer, Pages, Tensor | None], None],
        count: Callable[[str, Route, int], None],
    ) -> None:
        """`deliver` gets frames in order, and `count` their sizes. Both run on any thread."""
        self.lanes = Lanes(switchboard, self._bring_in)
        self._switchboard, self._deliver, self._count = switchboard, deliver, count
        self._loop = asyncio.get_running_loop()
        self._copier: Copier | None = None
        self._blocks: Blocks | None = None
        self._outbox: Outbox | None = None
        self._peers_outboxes: WeakKeyDictionary[Session, Tensor | None] = WeakKeyDictionary()

    def equip(self, device: torch.device, blocks: Blocks | None, name: str, nbytes: int) -> None:
        """For the step loop, once it knows its device. With `blocks`, it tries for an outbox."""
        self._copier, self._blocks = Copier(device), blocks
        if not blocks:
            return
        try:
            self._outbox = Outbox(blocks.lend(name, nbytes))
        except SHARING_ERRORS as error:
            logger.warning(
                "KV will go over ZeroMQ, since it cannot pass through shared memory: %s; "
                "--kv-transfer frames silences this",
                cause_of(error),
            )
        else:
            self.lanes.outbox = OutboxAddress(blocks.place, name, nbytes)

    def when_written(self, then: Callable[[], None]) -> None:
        """For the step loop. `then` runs after its queued work, and before later pages are sent."""
        assert self._copier is not None
        self._copier.when_written(then)

    def send_pages(self, peer: Peer, pages: Pages, data: Tensor) -> None:
        """For the step loop. A peer that has gone is sent nothing."""
        if not (self._copier and (session := self.lanes.session(peer))):
            return
        ours, theirs = self.lanes.outbox, session.outbox
        is_near = ours and theirs and ours.place == theirs.place
        fail = partial(self._soon, self._report_failure, session, pages)
        # A full outbox is no reason to wait: a stopped peer could keep it so.
        if is_near and self._outbox and (berth := self._outbox.park(data)):
            self._copier.when_written(
                partial(self._soon, self._announce, session, pages, berth), partial(fail, berth)
            )
        else:
            self._copier.to_frame(data, partial(self._soon, self._send_frame, session, pages), fail)

    def receive(
        self, peer: Peer, message: Lane | Stripe | Parked | Taken, payload: memoryview | None
    ) -> None:
        if not isinstance(message, Taken):
            self.lanes.receive(peer, message, payload)
        elif (session := self.lanes.session(peer)) and message.berth in session.berths:
            self._release(session, message.berth)

    def on_gone(self, peer: Peer) -> Peer:
        """`peer` may be any lane. Returns the name by which the engine knows it."""
        if not (session := self.lanes.end(peer)):
            return peer
        for berth in list(session.berths):
            self._release(session, berth)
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

    def _announce(self, session: Session, pages: Pages, berth: Berth) -> None:
        session.berths.add(berth)
        if session.has_ended:
            self._release(session, berth)
            return
        self._count("sent", "outbox", berth.nbytes)
        self._switchboard.send(session.lanes[0], Parked(next(session.frames), pages, berth))

    def _report_failure(self, session: Session, pages: Pages, berth: Berth | None = None) -> None:
        """The receiver then ends the fetch, which unpins the pages here, and computes the rest."""
        if berth and self._outbox:
            self._outbox.release(berth)
        if not session.has_ended:
            failure = FetchFailed(pages.id, "it could not copy the pages from its device")
            self._switchboard.send(session.lanes[0], failure)

    def _release(self, session: Session, berth: Berth) -> None:
        assert self._outbox is not None
        session.berths.remove(berth)
        self._outbox.release(berth)

    def _bring_in(self, session: Session, arrival: Arrival) -> None:
        peer, berth = session.lanes[0], arrival.berth

        def deliver(data: Tensor | None) -> None:
            if berth:
                self._soon(self._confirm, session, berth)
            if data is not None:
                self._count("received", "outbox" if berth else "frames", data.nbytes)
            self._deliver(peer, arrival.pages, data)

        if self._copier and berth:
            self._copier.bring_in(partial(self._take, session, berth), deliver)
        elif self._copier:
            stripes = [each for _, each in sorted(arrival.stripes.items())]
            self._copier.to_device(stripes, deliver, partial(deliver, None))

    def _take(self, session: Session, berth: Berth) -> Tensor | None:
        if session not in self._peers_outboxes and self._blocks and (address := session.outbox):
            self._peers_outboxes[session] = self._blocks.find(address.name, address.nbytes)
        block = self._peers_outboxes.get(session)
        return None if block is None else take(block, berth)

    def _confirm(self, session: Session, berth: Berth) -> None:
        if not session.has_ended:
            self._switchboard.send(session.lanes[0], Taken(berth))
