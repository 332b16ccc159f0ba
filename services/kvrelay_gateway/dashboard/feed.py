"""All that the page draws, in one reply of bounded size."""

import heapq
import time
from collections import defaultdict
from statistics import median_low
from typing import Any, get_args

from kvrelay import __version__
from kvrelay.protocol.messages import Role
from kvrelay_gateway.cluster.history import WorkerEvent
from kvrelay_gateway.cluster.jobs import Cluster
from kvrelay_gateway.dashboard.history import History
from kvrelay_gateway.dashboard.pressure import advise
from kvrelay_gateway.dashboard.trails import Trails
from kvrelay_gateway.dashboard.tree import draw_tree
from kvrelay_gateway.input.processor import InputProcessor
from kvrelay_gateway.scheduling.workers import WorkerView

Json = dict[str, Any]

MAX_WORKERS = 16  # listed for each role
STEADY_SAMPLES = 10  # advice goes by their median, so that one burst changes nothing
MISSED_SECONDS = 300  # after which a worker that left is taken to have been scaled away


class Dashboard:
    def __init__(self, cluster: Cluster, inputs: InputProcessor) -> None:
        self.history = History(cluster)
        self._cluster, self._inputs = cluster, inputs
        self._trails: defaultdict[str | None, Trails] = defaultdict(Trails)

    def trails(self, api_key: str | None) -> Trails:
        """A key sees those trails that its own requests could hit, and no others."""
        return self._trails[None if self._inputs.options.share_cache_between_keys else api_key]

    def feed(self, api_key: str | None) -> Json:
        dispatcher, served = self._cluster.dispatcher, self._cluster.model
        page_size = served.fingerprint.page_size if served else 0
        workers = list(dispatcher.workers.values())
        steady = list(self.history.samples)[-STEADY_SAMPLES:]
        pressure = {
            "prefill": median_low([each.prefill_pressure for each in steady] or [0.0]),
            "decode": median_low([each.decode_pressure for each in steady] or [0.0]),
        }
        has_decode = bool(dispatcher.ready("decode"))
        return {
            "version": __version__,
            "model": self._inputs.name,
            "has_chat_template": self._inputs.tokenizer.has_chat_template,
            "page_size": page_size,
            "waiting": dispatcher.num_waiting,
            "running": len(dispatcher.routes),
            "advice": advise(pressure["prefill"], pressure["decode"], has_decode=has_decode),
            "events": list(reversed(self._cluster.registry.history.events)),
            "trouble": self._trouble(workers),
            "signals": self.history.signals,
            "roles": {
                role: _role([each for each in workers if each.info.role == role], pressure[role])
                for role in get_args(Role)
            },
            "history": list(self.history.samples),
            "tree": draw_tree(self.trails(api_key).latest(), dispatcher.held, workers, page_size),
        }

    def _trouble(self, workers: list[WorkerView]) -> WorkerEvent | None:
        """Returns the latest event that the banner should still show."""
        history = self._cluster.registry.history
        draining = {each.info.id for each in workers if each.status.state == "draining"}
        current = [x for x in history.events if x.kind == "draining" and x.id in draining]
        current += [x for x in history.vacancies() if time.time() - x.at < MISSED_SECONDS]
        return max(current, key=lambda event: event.at, default=None)


def _role(workers: list[WorkerView], pressure: float) -> Json:
    """Of many, it lists those that are not ready, and then the busiest."""
    listed = heapq.nlargest(
        MAX_WORKERS,
        sorted(workers, key=lambda each: each.info.id),
        key=lambda each: (not each.is_ready, each.status.pages.pinned),
    )
    return {
        "pressure": pressure,
        "count": len(workers),
        "ready": sum(each.is_ready for each in workers),
        "workers": [_worker(each) for each in sorted(listed, key=lambda each: each.info.id)],
    }


def _worker(worker: WorkerView) -> Json:
    status = worker.status
    return {
        "id": worker.info.id,
        "host": worker.info.host,
        "state": status.state,
        "running": status.running,
        "slots": status.capacity.sequences if status.capacity else 0,
        "backlog_tokens": worker.backlog_tokens + status.others.backlog_tokens,
        "pages": status.pages,
    }
