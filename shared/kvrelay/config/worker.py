"""All that a worker process is told."""

from msgspec import Struct

from kvrelay.config.model import ModelInfo
from kvrelay.net.auth import NO_SECRET, Credentials
from kvrelay.options import (
    DEFAULT_MAX_LORA_RANK,
    DEFAULT_MAX_LORAS,
    ClusterOptions,
    DecodeOptions,
    EngineOptions,
    ListenOptions,
)
from kvrelay.protocol.messages import HubOrigin, Role

# A worker keeps this much of the vision tower's output, for tiles that are needed again.
KEPT_IMAGE_BYTES = 64 * 2**20


class GpuShare(Struct, frozen=True):
    """A worker's part in a GPU. Each worker pays its fixed costs; `pool` divides what is left."""

    workers: int = 1
    pool: float = 1.0
    with_prefill: bool = False
    roles: tuple[Role, ...] = ()  # of all the workers; if it is empty, they are like this one


class DraftSpec(Struct, frozen=True):
    folder: str
    model: ModelInfo


class WorkerSpec(Struct, frozen=True, kw_only=True, tag=True):
    role: Role
    folder: str
    model: ModelInfo
    options: EngineOptions
    gpu_share: GpuShare = GpuShare()
    cluster: ClusterOptions = ClusterOptions()
    listen: ListenOptions = ListenOptions()  # an address that is left out is loopback
    credentials: Credentials = NO_SECRET
    decode: DecodeOptions = DecodeOptions()
    draft: DraftSpec | None = None
    origin: HubOrigin | None = None  # unless the model was given as a folder
    keeper: str | None = None  # the address of the descriptor broker, if it shares memory
    tokenizer_fd: int | None = None  # an inherited file that holds a TokenizerInfo, as JSON

    @property
    def kv_only(self) -> bool:
        """A prefill worker has no use for the last layer's output, unless an MTP layer reads it."""
        return self.role == "prefill" and not self.model.mtp_pool_layers

    @property
    def adapter_room(self) -> tuple[int, int]:
        """Returns how many adapters it holds on its device, and their highest rank."""
        slots = self.options.max_loras or DEFAULT_MAX_LORAS
        return (
            slots * self.cluster.has_adapters,
            self.options.max_lora_rank or DEFAULT_MAX_LORA_RANK,
        )

    @property
    def uses_outbox(self) -> bool:
        return self.keeper is not None and self.cluster.kv_transfer == "auto"
