"""Streams and events, and the check that two accesses to one buffer are ordered.

Every launch really runs at once. It counts as in flight until the host waits for it, and until
then only its own stream may touch what it writes, or write what it reads.
"""

import threading

_lock = threading.Lock()


class _ThreadState(threading.local):
    stream = None
    capture = None  # the graph that this thread is recording


thread = _ThreadState()


class RaceError(RuntimeError):
    pass


def forbid_in_capture(what):
    if thread.capture:
        thread.capture.is_invalid = True
        raise RuntimeError(f"CUDA error: {what} is not permitted when a stream is capturing")


class Stream:
    def __init__(self, device=None):
        self.launched = self.finished = 0

    def record_event(self):
        return Event(self)

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return self.finished == self.launched


class Event:
    def __init__(self, stream):
        self._stream, self._launched = stream, stream.launched

    def synchronize(self):
        forbid_in_capture("a sync")
        with _lock:
            self._stream.finished = max(self._stream.finished, self._launched)


DEFAULT_STREAM = Stream()


def current_stream(device=None):
    return thread.stream or DEFAULT_STREAM


def set_stream(stream):
    thread.stream = stream


class Buffer:
    """A storage's place, and the number of each stream's last launch that read or wrote it."""

    def __init__(self):
        self.is_on_device = False
        self.reads, self.writes = {}, {}


def launch(name, reads, writes):
    """Queues work on the current stream. `reads` and `writes` are lists of buffers."""
    stream = current_stream()
    with _lock:
        _require_order(name, stream, reads, writes)
        stream.launched += 1
        for buffer in reads:
            buffer.reads[stream] = stream.launched
        for buffer in writes:
            buffer.writes[stream] = stream.launched


def access_from_host(name, reads, writes):
    with _lock:
        _require_order(name, None, reads, writes)


def _require_order(name, stream, reads, writes):
    for conflicts in [each.writes for each in reads + writes] + [each.reads for each in writes]:
        if any(other is not stream and last > other.finished for other, last in conflicts.items()):
            raise RaceError(f"{name} races with work in flight on a stream; a fence is missing")
