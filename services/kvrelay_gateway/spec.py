"""All that a gateway process is told."""

from msgspec import Struct

from kvrelay.models.config import ModelConfig
from kvrelay.options import ClusterOptions, GatewayOptions


class GatewaySpec(Struct, frozen=True, kw_only=True, tag=True):
    name: str
    folder: str
    model: ModelConfig
    options: GatewayOptions
    cluster: ClusterOptions
    # The launcher owns both sockets, so a restarted gateway has the same ports.
    http_fd: int
    directory_fd: int
    ready_fd: int  # a pipe that gets a byte just before /ready first answers 200
