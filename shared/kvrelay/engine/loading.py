"""From options to a model on its device."""

import os
from pathlib import Path
from typing import NamedTuple

import torch

from kvrelay.engine.spec import WorkerSpec
from kvrelay.errors import StartupError
from kvrelay.models.decoder import Decoder
from kvrelay.models.shard import WHOLE, Shard
from kvrelay.models.storage import PLAIN, Storage
from kvrelay.models.vision import VisionTower
from kvrelay.models.weights import Checkpoint, RandomWeights, Weights
from kvrelay.sharing.blocks import Blocks, SharedWeights
from kvrelay.sharing.keeper import KeeperClient
from kvrelay_kernels import Backend, load_kernels

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Hardware(NamedTuple):
    device: torch.device
    dtype: str
    backend: Backend


class LoadedModel(NamedTuple):
    decoder: Decoder
    tower: VisionTower | None
    identity: str  # of the weights
    shared_bytes: int  # of them, which other workers on the GPU read too


def choose_hardware(spec: WorkerSpec) -> Hardware:
    options = spec.options
    has_gpu = torch.cuda.is_available()
    if options.device == "cuda" and not has_gpu:
        raise StartupError(
            f"--device cuda: torch {torch.__version__} finds no GPU; check nvidia-smi and that "
            "torch is a CUDA build, or pass --device cpu"
        )
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    on_gpu = options.device == "cuda" or (
        options.device == "auto" and has_gpu and not is_interpreted
    )
    if on_gpu and (ranks := options.tensor_parallel_size) > (gpus := torch.cuda.device_count()):
        raise StartupError(f"--tensor-parallel-size {ranks} needs as many GPUs; {gpus} are visible")

    dtype: str = options.dtype
    if dtype == "auto":
        dtype = spec.model.dtype if on_gpu else "float32"
    if dtype not in DTYPES:
        raise StartupError(f"the checkpoint's dtype {dtype} is not supported; pass --dtype")

    backend = options.kernels
    if backend == "auto":
        backend = "triton" if on_gpu else "torch"
    if backend == "triton" and on_gpu == is_interpreted:
        raise StartupError(
            "Triton kernels need either a GPU, or --device cpu and TRITON_INTERPRET=1"
        )
    if backend == "triton" and is_interpreted and dtype == "bfloat16":
        raise StartupError("Triton's interpreter multiplies bfloat16 wrongly; use --dtype float32")
    return Hardware(torch.device("cuda" if on_gpu else "cpu"), dtype, backend)


def load_model(spec: WorkerSpec, hardware: Hardware, shard: Shard = WHOLE) -> LoadedModel:
    options, folder = spec.options, Path(spec.folder)
    device, dtype = hardware.device, DTYPES[hardware.dtype]
    weights: Weights = (
        RandomWeights(device, dtype)
        if options.load_format == "dummy"
        else Checkpoint(folder, device, dtype)
    )
    # On CPU each worker lays its matrices out for itself, in memory that a library owns.
    blocks = shared_blocks(spec, device) if device.type == "cuda" else None
    shared = blocks and SharedWeights(blocks)
    storage = Storage(
        options.quantization, options.packed_scales, shared.keep if shared else PLAIN.keep
    )
    decoder = Decoder(spec.model, weights, load_kernels(hardware.backend), shard, storage)
    has_tower = spec.model.image_token is not None and shard.rank == 0
    tower = VisionTower(folder, weights, storage) if has_tower else None
    identity = " as ".join(filter(None, (weights.identity()[:16], options.quantization)))
    return LoadedModel(decoder, tower, identity, shared.nbytes if shared else 0)


def shared_blocks(spec: WorkerSpec, device: torch.device) -> Blocks | None:
    return Blocks(KeeperClient(spec.keeper), device) if spec.keeper else None
