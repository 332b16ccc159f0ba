"""Where a worker listens, and which address it tells the others."""

import logging
import socket
import time

from msgspec.structs import replace

from kvrelay.directory.redis_client import RedisAddress
from kvrelay.errors import StartupError
from kvrelay.net.addresses import LOOPBACK, is_loopback
from kvrelay.options import ListenOptions

logger = logging.getLogger(__name__)

WILDCARDS = ("0.0.0.0", "::")
RESOLVE_RETRY_SECONDS = 1.0


def redis_host(url: str | None) -> str:
    return RedisAddress.parse(url).hosts[0][0]


def place(given: ListenOptions, redis: str, *, has_secret: bool) -> ListenOptions:
    """Fills in both addresses. `redis` is the directory's host."""
    host, advertised = given.host, given.advertise_host
    if advertised in WILDCARDS:
        raise StartupError(f"--advertise-host {advertised} is no address that others can dial")
    if host and advertised and is_loopback(host) and not is_loopback(advertised):
        raise StartupError(f"--host {host} and --advertise-host {advertised} contradict each other")
    if not is_loopback(host or advertised or redis) and not has_secret:
        raise StartupError(
            "off loopback, a worker needs --cluster-secret-file (`kvrelay secret FILE` writes "
            f"one); if every service is on this host, --host {LOOPBACK} does without"
        )
    if advertised is None:
        advertised = host if host and host not in WILDCARDS else _address_towards(redis)
        host = host or advertised
    elif host is None:
        # The advertised address may be a NAT's, which this host cannot bind.
        wildcard = "::" if ":" in advertised else "0.0.0.0"
        host = advertised if is_loopback(advertised) else wildcard
    return replace(given, host=host, advertise_host=advertised)


def _address_towards(host: str) -> str:
    """Returns the local end of the route. Nothing is sent, so `host` may be down."""
    has_warned = False
    while True:
        try:
            # AF_INET sorts first, as most hosts that have both listen on it.
            family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
        except OSError as error:
            if not has_warned:
                has_warned = True
                logger.warning("waiting for a route to Redis at %s: %s", host, error.strerror)
            time.sleep(RESOLVE_RETRY_SECONDS)
