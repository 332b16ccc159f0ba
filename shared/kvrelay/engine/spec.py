"""All that a worker process is told."""

from msgspec import Struct

from kvrelay.engine.memory import GpuShare
from kvrelay.models.config import ModelConfig
from kvrelay.options import EngineOptions
from kvrelay.protocol.messages import Role


class WorkerSpec(Struct, frozen=True, kw_only=True, tag=True):
    role: Role
    folder: str
    model: ModelConfig
    options: EngineOptions
    gpu_share: GpuShare = GpuShare()
