"""A worker as its gateways see it: heartbeats, cached names, and what each of them has booked."""

import logging
from collections.abc import Callable

from msgspec.structs import astuple, replace

from kvrelay.directory.feed import CacheFeed
from kvrelay.protocol.messages import (
    Booked,
    CacheChanges,
    Hello,
    Load,
    Message,
    Peer,
    PeerGone,
    Refuse,
    Status,
)

logger = logging.getLogger(__name__)


class Heartbeat:
    def __init__(self, send: Callable[[Peer, Message], None], status: Callable[[], Status]) -> None:
        self.feed = CacheFeed(self._tell_gateways)
        self._send, self._status = send, status
        self._booked: dict[Peer, Load] = {}  # by each gateway
        self._refusals: dict[Peer, str] = {}

    @property
    def refusal(self) -> str | None:
        """Returns why it gets no work, if every gateway has refused it."""
        is_shunned = len(self._refusals) == len(self._booked)
        return next(iter(self._refusals.values()), None) if is_shunned else None

    def handle(self, peer: Peer, message: Hello | Booked | Refuse | PeerGone) -> None:
        match message:
            case Hello():
                self._booked[peer] = Load()
                self._send_heartbeat(peer, self._status())
                if not self.feed.is_carried:
                    self._send(peer, self.feed.listing())
            case Booked() if peer in self._booked:
                self._booked[peer] = message.load
            case Refuse() if peer in self._booked:
                logger.error("a gateway refuses this worker: %.500r", message.reason)
                self._refusals[peer] = message.reason
            case PeerGone():
                self._booked.pop(peer, None)
                self._refusals.pop(peer, None)

    def send_heartbeats(self) -> None:
        status = self._status()
        for gateway in self._booked:
            self._send_heartbeat(gateway, status)

    def _send_heartbeat(self, gateway: Peer, status: Status) -> None:
        others = [load for each, load in self._booked.items() if each != gateway and load.sequences]
        total = Load(*map(sum, zip(*map(astuple, others), strict=True)))
        self._send(gateway, replace(status, others=total, busy_others=len(others)))

    def _tell_gateways(self, changes: CacheChanges) -> None:
        for gateway in self._booked.keys() - self._refusals:
            self._send(gateway, changes)
