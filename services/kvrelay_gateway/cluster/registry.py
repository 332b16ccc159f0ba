"""The gateway's connections to workers: who is there, alive, and running the same model.

1. The directory introduces a worker, and the gateway says `Hello`.
2. With its first heartbeat it joins the dispatcher's workers, and its cache is mirrored.
3. Once it has loaded, its fingerprint must be the cluster's, or it is refused.
4. It is dropped when its connection closes or its heartbeats stop. It may be introduced again.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.net.auth import Credentials
from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import (
    Announce,
    Booked,
    CacheChanges,
    Fingerprint,
    Flush,
    Hello,
    Load,
    Message,
    Peer,
    PeerGone,
    Refuse,
    Status,
    Updates,
)
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.workers import WorkerView

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
MAX_REMEMBERED = 4096
ELDER_TICKS = 4  # how long a gateway with no fingerprint yet waits to hear from older workers


class Events(Protocol):
    def on_worker_ready(self, fingerprint: Fingerprint) -> None: ...

    def on_worker_lost(self, worker: WorkerView, orphans: list[Job]) -> None: ...

    def on_updates(self, updates: Updates) -> None: ...


@dataclass(eq=False)
class _Contact:
    worker: WorkerView
    is_heard: bool = False
    is_refused: bool = False
    silent_ticks: int = 0  # ticks and not seconds, so that a stall here is not blamed on workers
    reported: Load = field(default_factory=Load)
    flushes: deque[asyncio.Event] = field(default_factory=deque)  # that it has yet to confirm


class WorkerRegistry:
    def __init__(
        self,
        dispatcher: Dispatcher,
        events: Events,
        credentials: Credentials,
        patience: float,
        config_digest: str | None = None,
    ) -> None:
        self._dispatcher, self._events, self._patience = dispatcher, events, patience
        self._config_digest = config_digest
        self._sockets = SocketManager(self._receive, credentials, patience)
        self._contacts: dict[str, _Contact] = {}  # by endpoint
        self._fingerprint: Fingerprint | None = None
        self._last_dropped: dict[str, str] = {}  # ids by endpoint, so that each is logged once

    def send(self, worker: WorkerView, message: Message) -> None:
        self._sockets.send(worker.info.endpoint, message)

    def close(self) -> None:
        self._sockets.close()

    async def flush_caches(self) -> None:
        confirmations = []
        for contact in self._contacts.values():
            if contact.worker.is_ready:
                contact.flushes.append(asyncio.Event())
                confirmations.append(contact.flushes[-1])
                self.send(contact.worker, Flush())
        for confirmation in confirmations:
            await confirmation.wait()

    def meet(self, info: Announce) -> None:
        if known := self._contacts.get(info.endpoint):
            if info.started_at <= known.worker.info.started_at:
                return
            self._drop(known, "another worker has its address")
        self._contacts[info.endpoint] = _Contact(WorkerView(info))
        self._sockets.send(info.endpoint, Hello())

    def cache_versions(self) -> dict[str, int]:
        return {endpoint: each.cache_version for endpoint, each in self._dispatcher.workers.items()}

    def on_cache_changes(self, endpoint: str, changes: CacheChanges) -> None:
        worker = self._dispatcher.workers.get(endpoint)
        if worker and changes.version > worker.cache_version:
            worker.cache_version = changes.version
            self._dispatcher.on_cache_changes(worker, changes)

    def tick(self) -> None:
        for contact in list(self._contacts.values()):
            contact.silent_ticks += 1
            if contact.silent_ticks * TICK_SECONDS > self._patience:
                self._drop(contact, f"it has not answered for {self._patience:g} s")
            elif (load := contact.worker.load) != contact.reported:
                contact.reported = load
                self.send(contact.worker, Booked(load))

    def release_fingerprint(self) -> None:
        """Lets other weights take over, once no worker is left that runs the present ones."""
        workers = self._dispatcher.workers.values()
        if self._fingerprint and not any(each.status.fingerprint for each in workers):
            self._fingerprint = None
            for contact in [each for each in self._contacts.values() if each.is_refused]:
                self._drop(contact, "to be met again")

    def _receive(self, peer: Peer, message: Message | PeerGone, _: memoryview | None) -> None:
        if not (isinstance(peer, str) and (contact := self._contacts.get(peer))):
            return
        contact.silent_ticks = 0
        match message:
            case Status() if not contact.is_refused:
                self._on_status(contact, message)
            case CacheChanges():
                self.on_cache_changes(peer, message)
            case Flush() if contact.flushes:
                contact.flushes.popleft().set()
            case Updates():
                self._events.on_updates(message)
            case PeerGone():
                self._drop(contact, "its connection closed")

    def _on_status(self, contact: _Contact, status: Status) -> None:
        worker = contact.worker
        contact.is_heard = True
        self._dispatcher.workers[worker.info.endpoint] = worker
        if worker.status.fingerprint or not status.fingerprint:
            worker.status = status
        elif differences := self._differences(status.fingerprint):
            self._refuse(contact, f"it runs another model: {differences}")
        elif self._fingerprint or self._is_eldest(contact):
            self._fingerprint, worker.status = status.fingerprint, status
            logger.info("%s is %s", worker.info.id, status.state)
            self._events.on_worker_ready(status.fingerprint)

    def _differences(self, fingerprint: Fingerprint) -> str:
        if self._config_digest not in (None, fingerprint.config):
            return f"config {fingerprint.config} against the gateway's {self._config_digest}"
        return fingerprint.differences(self._fingerprint or fingerprint)

    def _is_eldest(self, contact: _Contact) -> bool:
        """The eldest ready worker sets the fingerprint, so that all gateways choose alike."""
        started_at = contact.worker.info.started_at
        return all(
            each.is_heard
            or each.silent_ticks > ELDER_TICKS
            or each.worker.info.started_at >= started_at
            for each in self._contacts.values()
        )

    def _refuse(self, contact: _Contact, why: str) -> None:
        logger.warning("refused %s: %s", contact.worker.info.id, why)
        contact.is_refused = True
        self._dispatcher.remove_worker(contact.worker)
        self.send(contact.worker, Refuse(why))

    def _drop(self, contact: _Contact, why: str) -> None:
        worker = contact.worker
        del self._contacts[worker.info.endpoint]
        self._sockets.hang_up(worker.info.endpoint)
        for confirmation in contact.flushes:
            confirmation.set()
        is_news = self._last_dropped.pop(worker.info.endpoint, None) != worker.info.id
        self._last_dropped[worker.info.endpoint] = worker.info.id
        if len(self._last_dropped) > MAX_REMEMBERED:
            del self._last_dropped[next(iter(self._last_dropped))]
        if not contact.is_heard and is_news:
            logger.warning("cannot reach %s at %s: %s", worker.info.id, worker.info.endpoint, why)
        elif contact.is_heard and not contact.is_refused:
            has_drained = worker.status.state == "draining" and not worker.jobs
            level = logging.INFO if has_drained else logging.WARNING
            logger.log(level, "dropped %s: %s", worker.info.id, "drained" if has_drained else why)
            self._events.on_worker_lost(worker, self._dispatcher.remove_worker(worker))
