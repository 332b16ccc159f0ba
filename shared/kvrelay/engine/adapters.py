"""Decides which adapters are on the device, and which wait in host memory.

A sequence is admitted only once its adapter has been read, on another thread, and has a slot. The
slot is not given to another while any running sequence uses it.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.sequence import Sequence
from kvrelay.errors import StartupError
from kvrelay.protocol.messages import Adapter
from kvrelay.weights.lora import HostAdapter
from kvrelay_kernels.lora import NONE

MAX_IN_HOST_MEMORY = 64  # beyond those that sequences wait for; others are read again when needed


class AdapterCache:
    def __init__(self, runner: ModelRunner, wake: Callable[[], None]) -> None:
        """Raises StartupError if one of --lora-modules cannot be served."""
        self._runner, self._wake = runner, wake
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="adapters")
        # Both have the least recently used first.
        self.reads: OrderedDict[Adapter, Future[HostAdapter]] = OrderedDict()
        self._slot_of: OrderedDict[str, int] = OrderedDict()  # by digest
        self._is_slot_awaited = False
        for adapter in runner.adapters.source.given() if runner.adapters else ():
            self.read(adapter).result()
            self.trim(())

    @property
    def on_device(self) -> tuple[str, ...]:
        return tuple(self._slot_of)

    def read(self, adapter: Adapter) -> Future[HostAdapter]:
        if adapter not in self.reads:
            self.reads[adapter] = self._reader.submit(self._read, adapter)
            self.reads[adapter].add_done_callback(lambda _: self._wake())
        self.reads.move_to_end(adapter)
        return self.reads[adapter]

    def find_fault(self, adapter: Adapter) -> str | None:
        """Begins to read it, if need be, and says why that has failed."""
        if adapter.digest in self._slot_of:
            return None
        read = self.read(adapter)
        return str(error) if read.done() and (error := read.exception()) else None

    def trim(self, awaited: Iterable[Adapter | None]) -> None:
        """It is called before each plan. A failure is forgotten, since the files may be mended."""
        self._is_slot_awaited, wanted = False, set(awaited)
        idle = [x for x, read in self.reads.items() if x not in wanted and read.done()]
        for at, adapter in enumerate(reversed(idle)):
            if at >= MAX_IN_HOST_MEMORY or self.reads[adapter].exception():
                del self.reads[adapter]

    def drop(self, adapter: Adapter) -> None:
        self.reads.pop(adapter, None)

    def may_admit(self, adapter: Adapter, running: Iterable[Sequence]) -> bool:
        """Once a sequence waits for a slot, later ones with adapters wait too, so one frees up."""
        if self._is_slot_awaited or adapter.digest in self._slot_of:
            return not self._is_slot_awaited
        if not (read := self.read(adapter)).done() or read.exception():
            return False
        self._is_slot_awaited = self._free_slot(running) is None
        return not self._is_slot_awaited

    def admit(self, adapter: Adapter, running: Iterable[Sequence]) -> None:
        if adapter.digest not in self._slot_of:
            slot = self._free_slot(running)
            assert slot is not None
            for replaced in [each for each, its in self._slot_of.items() if its == slot]:
                del self._slot_of[replaced]
            self._runner.write_adapter(slot, *self.read(adapter).result())
            self._slot_of[adapter.digest] = slot
        self._slot_of.move_to_end(adapter.digest)

    def slots(self, sequences: list[Sequence]) -> list[int]:
        """Returns each one's, or nothing if none has an adapter."""
        if not self._slot_of or not any(each.adapter for each in sequences):
            return []
        return [self._slot_of[x.adapter.digest] if x.adapter else NONE for x in sequences]

    def _free_slot(self, running: Iterable[Sequence]) -> int | None:
        assert self._runner.adapters is not None
        if len(self._slot_of) < self._runner.adapters.count:
            return len(self._slot_of)
        in_use = {each.adapter.digest for each in running if each.adapter}
        return next((slot for each, slot in self._slot_of.items() if each not in in_use), None)

    def _read(self, adapter: Adapter) -> HostAdapter:
        if not self._runner.adapters:
            raise StartupError("this worker was started without --lora-modules or --lora-dir")
        return self._runner.adapters.read(adapter)
