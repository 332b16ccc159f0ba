"""From options to a model on its device."""

import logging
import os
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from kvrelay.engine.spec import WorkerSpec
from kvrelay.errors import StartupError
from kvrelay.models.decoder import Decoder
from kvrelay.models.shard import WHOLE, Shard
from kvrelay.models.storage import PLAIN, Storage
from kvrelay.models.vision import VisionTower
from kvrelay.models.weights import Checkpoint, RandomWeights, Weights
from kvrelay.sharing.blocks import Blocks, SharedWeights
from kvrelay.sharing.host import copy_to_huge_pages
from kvrelay.sharing.keeper import KeeperClient
from kvrelay_kernels import Backend, cpu, load_kernels

logger = logging.getLogger(__name__)

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
OLDEST_TRITON_GPU = 8, 0  # older ones have too little shared memory for the kernels' tiles


class Hardware(NamedTuple):
    device: torch.device
    dtype: str
    backend: Backend


class LoadedModel(NamedTuple):
    decoder: Decoder
    tower: VisionTower | None
    identity: str  # of the weights
    shared_bytes: int  # of them, which other workers on the device read too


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

    backend = _gpu_backend(options.kernels) if on_gpu else _cpu_backend(options.kernels)
    if backend == "triton" and on_gpu == is_interpreted:
        raise StartupError(
            "Triton kernels need either a GPU, or --device cpu and TRITON_INTERPRET=1"
        )
    if backend == "triton" and is_interpreted and dtype == "bfloat16":
        raise StartupError("Triton's interpreter multiplies bfloat16 wrongly; use --dtype float32")
    return Hardware(torch.device("cuda" if on_gpu else "cpu"), dtype, backend)


def _gpu_backend(asked: Backend | Literal["auto"]) -> Backend:
    if asked == "cpu":
        raise StartupError("--kernels cpu cannot run on a GPU; add --device cpu")
    if asked == "torch":
        return asked
    if (capability := torch.cuda.get_device_capability()) >= OLDEST_TRITON_GPU:
        return "triton"
    cause = "the Triton kernels need sm_80 or later, and this GPU is sm_{}{}".format(*capability)
    if asked == "triton":
        raise StartupError(f"{cause}; leave --kernels out")
    logger.warning("using torch's slower ops, since %s", cause)
    return "torch"


def _cpu_backend(asked: Backend | Literal["auto"]) -> Backend:
    if asked not in ("auto", "cpu"):
        return asked
    try:
        cpu.instructions()
    except cpu.BuildError as error:
        remedy = "install gcc or clang, or set CC"
        if asked == "cpu":
            raise StartupError(f"cannot build the CPU kernels: {error}; {remedy}") from error
        logger.warning("using torch's slower ops: %s; %s", error, remedy)
        return "torch"
    return "cpu"


def load_model(spec: WorkerSpec, hardware: Hardware, shard: Shard = WHOLE) -> LoadedModel:
    options, folder = spec.options, Path(spec.folder)
    device, dtype = hardware.device, DTYPES[hardware.dtype]
    weights: Weights = (
        RandomWeights(device, dtype)
        if options.load_format == "dummy"
        else Checkpoint(folder, device, dtype)
    )
    is_float32_by_default = (hardware.backend, options.dtype) == ("cpu", "auto")
    is_plain = not spec.model.scheme_with(options.quantization)
    if is_float32_by_default and is_plain and "bfloat16" in cpu.instructions() and not shard.rank:
        logger.info(
            "this CPU has bfloat16 instructions, so --dtype bfloat16 should speed up prompts and "
            "batches; its outputs differ a little from float32's"
        )
    blocks = shared_blocks(spec, device)
    shared = blocks and SharedWeights(blocks)
    keep_own = copy_to_huge_pages if hardware.backend == "cpu" else PLAIN.keep
    storage = Storage(
        options.quantization, options.packed_scales, shared.keep if shared else keep_own
    )
    decoder = Decoder(spec.model, weights, load_kernels(hardware.backend), shard, storage)
    has_tower = spec.model.image_token is not None and shard.rank == 0
    tower = VisionTower(folder, weights, storage) if has_tower else None
    identity = " as ".join(filter(None, (weights.identity()[:16], options.quantization)))
    return LoadedModel(decoder, tower, identity, shared.nbytes if shared else 0)


def shared_blocks(spec: WorkerSpec, device: torch.device) -> Blocks | None:
    return Blocks(KeeperClient(spec.keeper), device) if spec.keeper else None
