"""Several connections between two workers, since one cannot carry KV as fast as prefill makes it.

The worker that dials opens the lanes, and greets on each with `Lane`. Lane 0 is the connection that
every other message takes. Frames are cut into stripes, which go round the lanes and are put back in
order. The lanes live and die together, so no stripe is lost while its session goes on.
"""

import itertools
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import FrameReady, Lane, Pages, Peer, Slot, StagingAddress, Stripe

LANES = 4
STRIPE_BYTES = 4 * 2**20


@dataclass
class Arrival:
    """A frame arrives as stripes, or as its slot in the sender's staging buffer."""

    pages: Pages
    stripes: dict[int, memoryview] = field(default_factory=dict)
    missing: int = 0
    berth: Slot | None = None


@dataclass(eq=False)
class Session:
    key: bytes
    lanes: dict[int, Peer] = field(default_factory=dict)
    outbox: StagingAddress | None = None  # of the peer's staging buffer
    berths: set[Slot] = field(default_factory=set)  # our slots that the peer has yet to read
    has_ended: bool = False
    frames: Iterator[int] = field(default_factory=itertools.count)  # numbers those that we send
    delivered: int = 0
    arrivals: dict[int, Arrival] = field(default_factory=dict)
    is_lane_0_next: bool = False


class Lanes:
    """It belongs to the sockets' event loop."""

    def __init__(self, sockets: SocketManager, deliver: Callable[[Session, Arrival], None]) -> None:
        self.outbox: StagingAddress | None = None  # of this worker's staging buffer
        self._sockets, self._deliver = sockets, deliver
        self._by_lane: dict[Peer, Session] = {}
        self._by_key: dict[bytes, Session] = {}
        self._turns = itertools.count()

    def session(self, peer: Peer) -> Session | None:
        return self._by_lane.get(peer)

    def dial(self, endpoint: str) -> None:
        if endpoint in self._by_lane:
            return
        session = Session(secrets.token_bytes(16))
        for index in range(LANES):
            lane = session.lanes[index] = f"{endpoint}#{index}" if index else endpoint
            self._by_lane[lane] = session
            self._greet(session, index)

    def probe_callers(self) -> None:
        """A listening socket learns that a peer has gone only when it sends to it."""
        for session in self._by_key.values():
            for index in session.lanes:
                self._greet(session, index)

    def hold_frames_behind(self, peer: Peer) -> None:
        """Keeps later frames from overtaking what has been sent to the peer as other messages."""
        if session := self._by_lane.get(peer):
            session.is_lane_0_next = True

    def send_stripes(self, session: Session, pages: Pages, frame: memoryview) -> None:
        lanes, starts = list(session.lanes.values()), range(0, len(frame), STRIPE_BYTES)
        number = next(session.frames)
        for index, start in enumerate(starts):
            lane = lanes[next(self._turns) % len(lanes)]
            if session.is_lane_0_next:
                lane, session.is_lane_0_next = session.lanes.get(0, lane), False
            stripe = Stripe(number, pages, index, len(starts))
            self._sockets.send(lane, stripe, frame[start : start + STRIPE_BYTES])

    def receive(
        self, lane: Peer, message: Lane | Stripe | FrameReady, payload: memoryview | None
    ) -> None:
        if isinstance(message, Lane):
            self._on_greeting(lane, message)
        if not (session := self._by_lane.get(lane)):
            return
        if isinstance(message, FrameReady):
            session.arrivals[message.frame] = Arrival(message.pages, berth=message.berth)
        elif isinstance(message, Stripe) and payload is not None:
            new = Arrival(message.pages, missing=message.count)
            arrival = session.arrivals.setdefault(message.frame, new)
            arrival.stripes[message.index] = payload
            arrival.missing -= 1
        while (due := session.arrivals.get(session.delivered)) and due.missing <= 0:
            del session.arrivals[session.delivered]
            session.delivered += 1
            if 0 in session.lanes:
                self._deliver(session, due)

    def end(self, lane: Peer) -> Session | None:
        """Ends the session that a lost connection belongs to."""
        if session := self._by_lane.get(lane):
            session.has_ended = True
            self._by_key.pop(session.key, None)
            for each in session.lanes.values():
                del self._by_lane[each]
                if isinstance(each, str):
                    self._sockets.hang_up(each)
        return session

    def _on_greeting(self, lane: Peer, greeting: Lane) -> None:
        if isinstance(lane, bytes) and lane not in self._by_lane:
            session = self._by_key.setdefault(greeting.session, Session(greeting.session))
            if greeting.index in session.lanes:
                return
            session.lanes[greeting.index], self._by_lane[lane] = lane, session
            self._greet(session, greeting.index)
        if lane in self._by_lane:
            self._by_lane[lane].outbox = greeting.outbox

    def _greet(self, session: Session, index: int) -> None:
        self._sockets.send(session.lanes[index], Lane(session.key, index, self.outbox))
