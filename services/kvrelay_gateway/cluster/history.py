"""What has lately happened to the workers, for the dashboard."""

import time
from collections import deque
from typing import Literal

from msgspec import Struct

from kvrelay.protocol.messages import Announce, Role

MAX_EVENTS = 50

Kind = Literal["lost", "draining", "drained", "restarted", "refused"]


class WorkerEvent(Struct):
    at: float  # by the wall clock
    kind: Kind
    id: str
    role: Role
    reason: str = ""
    is_replaced: bool = False  # a worker of the same role has become ready since it left


class WorkerHistory:
    def __init__(self) -> None:
        self.events: deque[WorkerEvent] = deque(maxlen=MAX_EVENTS)

    def record(self, kind: Kind, worker: Announce, reason: str = "") -> None:
        self.events.append(WorkerEvent(time.time(), kind, worker.id, worker.role, reason))

    def record_ready(self, worker: Announce) -> None:
        if vacancies := [each for each in self.vacancies() if each.role == worker.role]:
            vacancies[-1].is_replaced = True
            self.record("restarted", worker, vacancies[-1].id)

    def vacancies(self) -> list[WorkerEvent]:
        """Returns the departures that no worker has made up for, the oldest first."""
        return [x for x in self.events if x.kind in ("lost", "drained") and not x.is_replaced]
