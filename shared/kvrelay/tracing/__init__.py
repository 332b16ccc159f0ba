"""Spans, which do nothing unless --otlp-traces-endpoint is given."""

from collections.abc import Mapping

from kvrelay.errors import StartupError


class Span:
    trace_id = ""
    traceparent = ""  # in W3C's format, for the spans that continue this one

    def add_phase(self, name: str, start: float, end: float) -> None:
        """Records a part of it that is over. The times are `time.monotonic`'s."""

    def end(self, attributes: Mapping[str, object], *, failed: bool = False) -> None: ...


NO_SPAN = Span()


class Tracer:
    def start(self, name: str, traceparent: str, tracestate: str = "") -> Span:
        """A `traceparent` that is empty or malformed begins a new trace."""
        return NO_SPAN

    def close(self) -> None:
        """Sends the spans that are still waiting."""


def make_tracer(endpoint: str | None, service: str) -> Tracer:
    if endpoint is None:
        return Tracer()
    try:
        from kvrelay.tracing.otlp import OtlpTracer
    except ImportError as error:
        remedy = "pip install 'kvrelay[otel]'"
        raise StartupError(f"--otlp-traces-endpoint needs OpenTelemetry: {remedy}") from error
    return OtlpTracer(endpoint, service)
