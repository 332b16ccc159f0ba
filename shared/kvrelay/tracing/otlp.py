"""Spans by OpenTelemetry's SDK, which also reads its own `OTEL_*` variables."""

import os
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.tracing import Span, Tracer

HTTP_PORT, HTTP_PATH = 4318, "/v1/traces"
EXPORT_SECONDS = 3  # for one batch, so that a collector that is down cannot hold up an exit

_w3c = TraceContextTextMapPropagator()


class OtlpSpan(Span):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer, self._span = tracer, span
        self._context = trace.set_span_in_context(span)
        _w3c.inject(headers := dict[str, str](), self._context)
        self.traceparent = headers.get("traceparent", "")
        self.trace_id = trace.format_trace_id(span.get_span_context().trace_id)

    def add_phase(self, name: str, start: float, end: float) -> None:
        epoch = time.time_ns() - time.monotonic_ns()
        start_ns, end_ns = (epoch + int(1e9 * each) for each in (start, end))
        self._tracer.start_span(name, self._context, start_time=start_ns).end(end_ns)

    def end(self, attributes: Mapping[str, Any], *, failed: bool = False) -> None:
        self._span.set_attributes({f"kvrelay.{name}": value for name, value in attributes.items()})
        if failed:
            self._span.set_status(trace.StatusCode.ERROR)
        self._span.end()


class OtlpTracer(Tracer):
    def __init__(self, endpoint: str, service: str) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME") or f"kvrelay-{service}"
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}))
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvrelay")

    def start(self, name: str, traceparent: str, tracestate: str = "") -> Span:
        parent = _w3c.extract({"traceparent": traceparent, "tracestate": tracestate})
        return OtlpSpan(self._tracer, self._tracer.start_span(name, parent, trace.SpanKind.SERVER))

    def close(self) -> None:
        self._provider.shutdown()


def _exporter(endpoint: str) -> SpanExporter:
    """It is gRPC's, as in vLLM, unless the variable or the address is that of OTLP over HTTP."""
    url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
    protocol = protocol or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    looks_like_http = url.path.endswith(HTTP_PATH) or url.netloc.endswith(f":{HTTP_PORT}")
    if protocol != "grpc" if protocol else looks_like_http:
        whole = url._replace(path=url.path.rstrip("/") or HTTP_PATH).geturl()
        return over_http.OTLPSpanExporter(whole, timeout=EXPORT_SECONDS)
    return over_grpc.OTLPSpanExporter(url.netloc, url.scheme != "https", timeout=EXPORT_SECONDS)
