"""The thread that loads the model and steps the engine.

It meets the sockets only at its inbox and at the link, so a step never waits on a socket.
"""

import logging
import math
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kvrelay.engine.core import Engine
from kvrelay.engine.runner import ModelRunner
from kvrelay.protocol.messages import Message, Peer, PeerGone, Status

logger = logging.getLogger(__name__)

IDLE_TURN_SECONDS = 0.2  # deadlines need a turn now and then


class StepLoop:
    """Its attributes are written by one thread each, and may be read from any."""

    def __init__(self) -> None:
        self.inbox: queue.SimpleQueue[tuple[Peer, Message | PeerGone, Tensor | None] | None]
        self.inbox = queue.SimpleQueue()
        self.is_draining = False
        self.status = Status()
        self.spilled_pages = 0
        self.turns = 0
        self._runner: ModelRunner | None = None

    @property
    def progress(self) -> int:
        """Rises with every turn, and within a step with every layer. It is 0 while loading."""
        return self.turns + self._runner.model.layers_run if self._runner else 0

    @property
    def image_tiles(self) -> int:
        return self._runner.images.tiles_run if self._runner and self._runner.images else 0

    def run(
        self, start_engine: Callable[[], Engine[Any]], on_ready: Callable[[], object] = lambda: None
    ) -> None:
        """Returns once it is draining and has nothing left to do."""
        with torch.inference_mode():
            engine = start_engine()
            self._runner = engine.runner
            engine.wake = lambda: self.inbox.put(None)
            self.status = engine.status()
            logger.info("ready")
            on_ready()
            is_busy = False
            while not (self.is_draining and engine.is_idle and self.inbox.empty()):
                self.turns += 1
                self.status, self.spilled_pages = engine.status(), engine.cache.num_spilled
                parcels = []
                if not is_busy:
                    with suppress(queue.Empty):
                        patience = min(engine.pause or math.inf, IDLE_TURN_SECONDS)
                        parcels.append(self.inbox.get(timeout=patience))
                parcels += [self.inbox.get() for _ in range(self.inbox.qsize())]
                for parcel in filter(None, parcels):
                    engine.handle(*parcel)
                self.status = engine.status()
                is_busy = engine.step(time.monotonic(), time.monotonic)
