"""Spans reach a real OTLP receiver, and logs are JSON."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as services

from tests.support.cluster import Cluster
from tests.support.models import prompt
from tests.support.server import wait_for

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collector():
    """Yields its gRPC and HTTP addresses, and the spans by service and name."""
    spans = {}

    class Receiver(services.TraceServiceServicer):
        def Export(self, request, context):
            for batch in request.resource_spans:
                (service,) = (x.value for x in batch.resource.attributes if x.key == "service.name")
                for span in (span for scope in batch.scope_spans for span in scope.spans):
                    spans[service.string_value, span.name] = span
            return messages.ExportTraceServiceResponse()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            Receiver().Export(messages.ExportTraceServiceRequest.FromString(body), None)
            self.send_response(200)
            self.end_headers()

    over_grpc = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Receiver(), over_grpc)
    port = over_grpc.add_insecure_port("127.0.0.1:0")
    over_grpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever).start()
        yield f"grpc://127.0.0.1:{port}", f"http://127.0.0.1:{http.server_port}/v1/traces", spans
        http.shutdown()
    over_grpc.stop(0)


def test_a_trace_goes_on_from_the_client_through_every_role(llama, collector):
    over_grpc, over_http, spans = collector
    with Cluster(llama.folder, LOG_FORMAT="json", OTLP_TRACES_ENDPOINT=over_grpc) as cluster:
        gateway = cluster.gateway("--otlp-traces-endpoint", over_http)
        gateway.wait_to_see(cluster.prefill(), cluster.decode())
        gateway.headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-Id": "mine"}
        reply = gateway.complete(prompt(100), 3)
        assert [each.stop() for each in cluster.services] == [0] * 3
        lines = [json.loads(x) for each in cluster.services for x in each.log.splitlines()]

    wait_for(lambda: len(spans) == 4, "the spans")
    request = spans["kvrelay-gateway", "POST /v1/completions"]
    decode, prefill = spans["kvrelay-decode", "decode"], spans["kvrelay-prefill", "prefill"]
    assert {each.trace_id.hex() for each in spans.values()} == {TRACE}
    assert request.parent_span_id.hex() == PARENT
    assert spans["kvrelay-gateway", "queue"].parent_span_id == request.span_id
    assert (decode.parent_span_id, prefill.parent_span_id) == (request.span_id, decode.span_id)

    (line,) = (each for each in lines if each.get("request_id") == reply["id"])
    expected = {"level": "INFO", "status": 200, "trace_id": TRACE, "client_request_id": "mine"}
    assert line.items() >= (expected | {"decode_worker": reply["stats"]["decode_worker"]}).items()
