"""All that a worker process is told."""

from msgspec import Struct

from kvrelay.engine.memory import GpuShare
from kvrelay.models.config import ModelConfig
from kvrelay.options import ClusterOptions, DecodeOptions, EngineOptions, ListenOptions
from kvrelay.protocol.auth import NO_SECRET, Credentials
from kvrelay.protocol.messages import Role


class DraftSpec(Struct, frozen=True):
    folder: str
    model: ModelConfig


class WorkerSpec(Struct, frozen=True, kw_only=True, tag=True):
    role: Role
    folder: str
    model: ModelConfig
    options: EngineOptions
    gpu_share: GpuShare = GpuShare()
    cluster: ClusterOptions = ClusterOptions()
    listen: ListenOptions = ListenOptions()  # an address that is left out is loopback
    credentials: Credentials = NO_SECRET
    decode: DecodeOptions = DecodeOptions()
    draft: DraftSpec | None = None
    keeper: str | None = None  # of the memory that it shares with others on its device
    tokenizer_fd: int | None = None  # an inherited file that holds a TokenizerInfo, as JSON

    @property
    def uses_outbox(self) -> bool:
        return self.keeper is not None and self.cluster.kv_transfer == "auto"
