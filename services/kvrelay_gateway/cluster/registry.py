"""The gateway's connections to workers: who is there, alive, and running the same model.

1. The directory introduces a worker, and the gateway says `Hello`.
2. With its first heartbeat it joins the dispatcher's workers, and its cache is mirrored.
3. Once it has loaded, its fingerprint must be one of the cluster's, or differ from them only in
   its weights and its label. Otherwise it is refused.
4. It is dropped when its connection closes or its heartbeats stop. It may be introduced again.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from kvrelay.net.auth import Credentials
from kvrelay.net.sockets import SocketManager
from kvrelay.protocol.messages import (
    Adapter,
    AdapterLoaded,
    Announce,
    Booked,
    CacheChanges,
    DropAdapter,
    Fingerprint,
    Flush,
    Hello,
    Load,
    LoadAdapter,
    Message,
    Peer,
    PeerGone,
    Refuse,
    Status,
    Updates,
)
from kvrelay_gateway.cluster.history import WorkerHistory
from kvrelay_gateway.scheduling.dispatcher import Dispatcher
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.scheduling.workers import WorkerView

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
MAX_REMEMBERED = 4096
ELDER_TICKS = 4  # how long a new fingerprint waits for older workers to be heard


class Events(Protocol):
    def on_worker_ready(self) -> None: ...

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
    loads: dict[int, asyncio.Future[str | None]] = field(default_factory=dict)  # likewise, by id


class WorkerRegistry:
    def __init__(
        self,
        dispatcher: Dispatcher,
        events: Events,
        credentials: Credentials,
        patience: float,
        config_digest: str | None = None,
    ) -> None:
        self.history = WorkerHistory()
        self._dispatcher, self._events, self._patience = dispatcher, events, patience
        self._config_digest = config_digest
        self._sockets = SocketManager(self._receive, credentials, patience)
        self._contacts: dict[str, _Contact] = {}  # by endpoint
        self._load_ids = itertools.count()
        self._versions: set[Fingerprint] = set()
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

    async def load_adapter(self, adapter: Adapter) -> str | None:
        """Has every ready worker read it. Returns why one could not, if so."""
        id, answers = next(self._load_ids), []
        for contact in self._contacts.values():
            if contact.worker.is_ready:
                answers.append(contact.loads.setdefault(id, asyncio.Future()))
                self.send(contact.worker, LoadAdapter(id, adapter))
        return next(filter(None, await asyncio.shield(asyncio.gather(*answers))), None)

    def drop_adapter(self, adapter: Adapter) -> None:
        for worker in self._dispatcher.workers.values():
            self.send(worker, DropAdapter(adapter))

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

    def retire_versions(self, awaited: Collection[Fingerprint | None]) -> None:
        """Lets other weights take the place of those that no worker runs and no reply awaits."""
        running = (each.status.fingerprint for each in self._dispatcher.workers.values())
        if retired := self._versions.difference(running, awaited):
            self._versions -= retired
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
            case AdapterLoaded() if message.id in contact.loads:
                contact.loads.pop(message.id).set_result(message.error)
            case Updates():
                self._events.on_updates(message)
            case PeerGone():
                self._drop(contact, "its connection closed")

    def _on_status(self, contact: _Contact, status: Status) -> None:
        worker = contact.worker
        contact.is_heard = True
        self._dispatcher.workers[worker.info.endpoint] = worker
        if worker.status.fingerprint or not status.fingerprint:
            if worker.is_ready and status.state == "draining":
                self.history.record("draining", worker.info)
            worker.status = status
        elif differences := self._differences(status.fingerprint):
            self._refuse(contact, f"it runs another model: {differences}")
        elif status.fingerprint in self._versions or self._is_eldest(contact):
            self._versions.add(status.fingerprint)
            worker.status = status
            logger.info("%s is %s, with %s", worker.info.id, status.state, status.fingerprint.name)
            self.history.record_ready(worker.info)
            self._events.on_worker_ready()

    def _differences(self, new: Fingerprint) -> str:
        if self._config_digest not in (None, new.config):
            return f"config {new.config} against the gateway's {self._config_digest}"
        for known in () if new in self._versions else self._versions:
            if new.version and new.version != known.version:
                known = replace(known, weights=new.weights, version=new.version)
            if differences := new.differences(known):
                remedy = "; to roll out other weights, give them a new --weight-version"
                return differences + (remedy if new.weights != known.weights else "")
        return ""

    def _is_eldest(self, contact: _Contact) -> bool:
        """The eldest ready worker sets the standard, so that all gateways choose alike."""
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
        self.history.record("refused", contact.worker.info, why)
        self._dispatcher.remove_worker(contact.worker)
        self.send(contact.worker, Refuse(why))

    def _drop(self, contact: _Contact, why: str) -> None:
        worker = contact.worker
        del self._contacts[worker.info.endpoint]
        self._sockets.hang_up(worker.info.endpoint)
        for confirmation in contact.flushes:
            confirmation.set()
        for answer in contact.loads.values():
            answer.set_result(None)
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
            self.history.record("drained" if has_drained else "lost", worker.info, why)
            self._events.on_worker_lost(worker, self._dispatcher.remove_worker(worker))
