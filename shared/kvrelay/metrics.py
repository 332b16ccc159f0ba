"""What the gateway's and the workers' `/metrics` have in common."""

from aiohttp import web
from prometheus_client import CollectorRegistry, disable_created_metrics
from prometheus_client.exposition import choose_encoder

disable_created_metrics()

# From a millisecond to about four minutes.
SECONDS_BUCKETS = [round(0.001 * 2**power, 3) for power in range(19)]


def metrics_response(registry: CollectorRegistry) -> web.Response:
    encoder, content_type = choose_encoder("text/plain")
    return web.Response(body=encoder(registry), headers={"Content-Type": content_type})
