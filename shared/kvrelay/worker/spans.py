"""A worker's spans. They follow its messages, so the engine knows nothing of them.

A `decode` span lasts from `Generate` to the last update, and a `prefill` span for a whole hand-off.
"""

from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.protocol.messages import (
    Cancel,
    EndFetch,
    Fetch,
    FetchFailed,
    Generate,
    Message,
    Peer,
    PeerGone,
    Updates,
)
from kvrelay.tracing import Span, Tracer


class _Open(NamedTuple):
    span: Span
    request_id: str
    tokens: int


class WorkerSpans:
    def __init__(self, tracer: Tracer, worker: str) -> None:
        self._tracer, self._worker = tracer, worker
        self._decodes: dict[tuple[Peer, int], _Open] = {}
        self._prefills: dict[tuple[Peer, int], _Open] = {}

    def on_received(self, peer: Peer, message: Message | PeerGone) -> None:
        match message:
            case Generate():
                span = self._tracer.start("decode", message.traceparent)
                self._decodes[peer, message.id] = _Open(
                    span, message.request_id, message.prompt_len
                )
            case Fetch(compute=prompt) if prompt:
                span = self._tracer.start("prefill", prompt.traceparent)
                self._prefills[peer, message.id] = _Open(
                    span, prompt.request_id, len(prompt.tokens)
                )
            case Cancel():
                self._end(self._decodes.pop((peer, message.id), None), "cancelled")
            case EndFetch():
                self._end(self._prefills.pop((peer, message.id), None), "ended")
            case PeerGone():
                for spans in (self._decodes, self._prefills):
                    for key in [each for each in spans if each[0] == peer]:
                        self._end(spans.pop(key), "failed")

    def on_sending(self, peer: Peer, message: Message) -> Message:
        """Returns the message to send, in which a hand-off names its parent span."""
        match message:
            case Updates():
                for update in message.updates:
                    if outcome := "failed" if update.error else update.finish_reason:
                        self._end(self._decodes.pop((peer, update.id), None), outcome)
            case FetchFailed():
                self._end(self._prefills.pop((peer, message.id), None), "failed")
            case Fetch(compute=prompt) if prompt:
                spans = (
                    x.span for x in self._decodes.values() if x.request_id == prompt.request_id
                )
                if parent := next(spans, None):
                    return replace(message, compute=replace(prompt, traceparent=parent.traceparent))
        return message

    def _end(self, opened: _Open | None, outcome: str) -> None:
        if opened:
            attributes = {"worker": self._worker, "request_id": opened.request_id}
            details = {"prompt_tokens": opened.tokens, "outcome": outcome}
            opened.span.end(attributes | details, failed=outcome == "failed")
