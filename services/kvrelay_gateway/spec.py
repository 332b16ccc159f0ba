"""All that a gateway process is told."""

from msgspec import Struct

from kvrelay.config.model import ModelInfo
from kvrelay.net.auth import NO_SECRET, Credentials
from kvrelay.options import ClusterOptions, GatewayOptions


class GatewaySpec(Struct, frozen=True, kw_only=True, tag=True):
    name: str
    folder: str
    model: ModelInfo
    options: GatewayOptions
    cluster: ClusterOptions
    credentials: Credentials = NO_SECRET
    redis_url: str | None = None
    http_fd: int
    # These two are -1 without a launcher. It owns the sockets, so a restart keeps the ports.
    directory_fd: int = -1
    ready_fd: int = -1  # a pipe that gets a byte just before /ready first answers 200
