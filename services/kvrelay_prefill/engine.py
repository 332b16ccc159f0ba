"""A prefill worker's life is answering fetches.

1. A decode worker asks for pages, and sends the tokens and images along. If all the pages are
   cached, they go at once.
2. Otherwise a sequence waits its turn, and is admitted with room for the whole prompt.
3. If the asker holds more of the prefix than this worker does, as it holds a conversation's
   earlier replies, those pages are fetched back from it instead of being computed again. So are
   any more that the gateway knows another worker to hold.
4. The rest is computed chunk by chunk; each chunk's pages travel while the next one runs.

It never samples, so the model stops at the last layer's keys and values.
"""

from collections import deque

from kvrelay.device import Event
from kvrelay.engine.core import Engine
from kvrelay.engine.kv_sender import OutgoingFetch
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.scheduler import Chunk
from kvrelay.engine.sequence import Sequence, Source
from kvrelay.protocol.messages import Fetch, FetchFailed, Peer
from kvrelay.transfer.link import Link


class PrefillEngine(Engine[Sequence]):
    def __init__(self, runner: ModelRunner, link: Link, transfer_timeout: float) -> None:
        super().__init__(runner, link, transfer_timeout)
        self._fetch_of: dict[Sequence, OutgoingFetch] = {}
        self._in_flight: deque[Event] = deque()

    def _compute(self, peer: Peer, fetch: Fetch) -> str | None:
        if not (prompt := fetch.compute):
            return super()._compute(peer, fetch)
        if fault := self._find_fault(prompt.tokens, len(prompt.tokens)):
            return fault
        sequence = Sequence(prompt.root, prompt.tokens, self.runner.page_size, prompt.images)
        if fault := self._find_image_fault(sequence):
            return fault
        if sequence.names != fetch.names:
            return "the tokens do not match the pages' hashes"
        sequence.request_id, sequence.tenant = prompt.request_id, prompt.tenant
        sequence.adapter = prompt.adapter
        sequence.branches.update(prompt.branches)
        sequence.sources = [Source(peer, fetch.first_page)]
        if prompt.holder:
            sequence.sources.append(Source(prompt.holder.endpoint, prompt.holder.pages))
        export = self._fetch_of[sequence] = self.sender.accept(peer, fetch)
        export.sequence = sequence
        self.scheduler.add(sequence)
        return None

    def _on_admit(self, sequence: Sequence) -> None:
        # Not before: pins held by waiting fetches could leave no room to admit any of them.
        self.sender.open(self._fetch_of[sequence])
        self.receiver.fetch_next(sequence)

    def _run(self, chunks: list[Chunk[Sequence]]) -> bool:
        if chunks:
            # One step may queue behind the running one. More would put cancels and new
            # prompts behind work that the host has long since launched.
            if len(self._in_flight) == 2:
                self._in_flight.popleft().wait()
            self._launch(chunks)
            self._in_flight.append(Event(self.runner.device))
        finished = [sequence for sequence in self.scheduler.running if not sequence.gap]
        for sequence in finished:
            # Nothing is evicted before the sender's next pump, which pins what is unsent.
            export = self._fetch_of.pop(sequence)
            self._remove(sequence)
            self._send_image_rows(export.peer, sequence)
        return bool(chunks or finished)

    def _fail(self, sequence: Sequence, fault: str) -> None:
        export = self._fetch_of[sequence]
        self.link.send(export.peer, FetchFailed(export.fetch.id, fault))
        self.sender.end(export.peer, export.fetch.id)

    def _on_fetch_end(self, export: OutgoingFetch) -> None:
        if export.sequence and self._fetch_of.pop(export.sequence, None):
            self._remove(export.sequence)
