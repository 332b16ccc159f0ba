"""Refuses a model that cannot fit, before its weights are downloaded.

The figures are lower bounds, so nothing that could run is refused.
"""

from pathlib import Path

from kvrelay.engine.memory import GIB, installed_bytes, token_bytes
from kvrelay.errors import StartupError
from kvrelay.models.config import ModelConfig
from kvrelay.options import EngineOptions
from kvrelay_cli.seating import visible_gpus

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_room(config: ModelConfig, options: EngineOptions, workers: int) -> None:
    is_wide = options.dtype == "float32" or (options.dtype, config.dtype) == ("auto", "float32")
    if visible_gpus(options):
        import torch

        ranks = options.tensor_parallel_size
        needed = config.weight_bytes(4 if is_wide else 2, options.quantization) / ranks
        room = torch.cuda.get_device_properties(0).total_memory * options.gpu_memory_fraction
        _require(
            needed, room, "on each GPU for weights", "--quantization or --tensor-parallel-size"
        )
    elif options.device != "cuda":  # or its workers will say that there is no GPU
        # In float32 too, a 16-bit checkpoint's matrices are held in 16 bits.
        is_wide = is_wide and config.dtype == "float32"
        needed = workers * config.weight_bytes(4 if is_wide else 2, options.quantization)
        remedy = "--quantization" + " or --prefill 0" * (workers > 1)
        _require(needed, _host_bytes(), f"for the weights of {workers} worker(s)", remedy)
        element_bytes = 4 if options.dtype in ("auto", "float32") else 2
        pool = (options.max_total_tokens or 0) * token_bytes(config, options, element_bytes)
        _require(pool, installed_bytes(), "for a KV pool", "fewer --max-total-tokens")


def _require(needed: float, room: float, purpose: str, remedy: str) -> None:
    if needed > room:
        raise StartupError(
            f"too little memory: {needed / GIB:,.1f} GiB are needed {purpose}, and there are "
            f"{room / GIB:.1f}; try a smaller model, {remedy}"
        )


def _host_bytes() -> int:
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else "max"
    return installed_bytes() if limit == "max" else min(installed_bytes(), int(limit))
