"""Finds the shared memory and tensor memory that each row of the tile tables needs on a GPU.

    python -m tests.kernels.compile_tables_for_gpu CAPABILITY [WORDS]

Prints `{variant: [shared bytes, tensor memory columns]}` as JSON, for variants with WORDS in them.
Each compile stops once memory is allocated, which saves most of its time.
"""

import json
import sys
from functools import partial
from itertools import product

import torch
import triton
from triton.backends.nvidia import compiler
from triton.runtime.jit import JITFunction

from kvrelay_kernels.matrix import CODE_BITS, PackedWeight, pack_codes, scale_dtype
from kvrelay_kernels.options import AttentionOptions
from kvrelay_kernels.triton_ops import attention, expand_kv, gemm
from tests.kernels.compile_for_gpu import TargetOnly
from tests.support.kernels import random_step


class Allocated(Exception):
    """Ends a compile. Its argument is the module, whose attributes give the memory allocated."""


def stop_before_lowering():
    make_llir = compiler.CUDABackend.make_llir

    def allocate(backend, module, *others):
        def stop(passes, *_):
            passes.run(module, "allocate")
            raise Allocated(module)

        compiler.nvidia.passes.ttgpuir.add_to_llvmir = stop
        make_llir(backend, module, *others)

    compiler.CUDABackend.make_llir = allocate
    triton.knobs.compilation.always_compile = True  # A cached kernel would skip the passes.


def attention_variants(dtype):
    for head_dim, page_size, kv_dtype, (kind, new) in product(
        (64, 128, 256, 512), (16, 64), (dtype, torch.float8_e4m3fn), [("short", 1), ("long", 40)]
    ):
        batch, _, pages = random_step([(0, new)], page_size, 4, "cpu")
        kv = torch.zeros(2, pages, page_size, 8, head_dim, dtype=kv_dtype)
        queries = torch.zeros(new, 32, head_dim, dtype=dtype)
        name = f"{kind} tiles, {dtype}, heads of {head_dim}, pages of {page_size} in {kv_dtype}"
        yield name, partial(attention.paged_attention, queries, kv, batch, None)

    # These are DeepSeek's latent, and gpt-oss's sliding layers.
    latent, sinks = AttentionOptions(value_dim=512), AttentionOptions(sinks=torch.zeros(64))
    for (what, halves, kv_heads, head_dim, window, options), group, kv_dtype, new in product(
        [("a latent", 1, 1, 576, None, latent), ("sinks", 2, 8, 64, 128, sinks)],
        [8],
        (dtype, torch.float8_e4m3fn),
        (1, 40),
    ):
        batch, _, pages = random_step([(0, new)], 64, group, "cpu")
        kv = torch.zeros(halves, pages, 64, kv_heads, head_dim, dtype=kv_dtype)
        queries = torch.zeros(new, group * kv_heads, head_dim, dtype=dtype)
        name = f"{new} queries with {what}, {dtype}, pages in {kv_dtype}"
        yield name, partial(attention.paged_attention, queries, kv, batch, window, options=options)


def zeros_matrix(format, dtype, experts=1, outputs=256, inputs=1024):
    if format == "plain":
        return PackedWeight.plain(torch.zeros(experts, outputs, inputs, dtype=dtype))
    codes = pack_codes(torch.zeros(outputs, inputs, dtype=torch.uint8), CODE_BITS[format])
    group_size = {"fp8": 128, "int8": 128, "int4": 64, "mxfp4": 32, "nvfp4": 16}[format]
    factors = torch.zeros(experts, outputs) if format == "nvfp4" else None
    scales = torch.zeros(experts, inputs // group_size, outputs, dtype=scale_dtype(format, dtype))
    shape = experts, outputs, inputs
    return PackedWeight(
        format, shape, codes.repeat(experts, 1, 1, 1), group_size, scales, factors=factors
    )


def gemm_variants(dtype):
    for format, experts in product(("plain", *CODE_BITS), (1, 2)):
        if (format, experts) == ("plain", 1):
            continue  # cuBLAS multiplies plain dense layers
        for tile in gemm.tiles_for(dtype, format):
            rows = tile.rows * experts
            pairs = torch.zeros(experts, rows, dtype=torch.int32)
            routes = gemm.Routes(pairs, pairs[:, 0].clone(), torch.zeros(1, rows))
            x, matrix = torch.zeros(rows, 1024, dtype=dtype), zeros_matrix(format, dtype, experts)
            name = f"gemm, {dtype}, {experts} of {format}, {tile}"
            yield name, partial(gemm.gemm, x, matrix, routes if experts > 1 else None)


def main(capability, words=""):
    triton.runtime.driver.set_active(TargetOnly(capability))
    launch, needs = JITFunction.run, []

    def allocate_only(self, *args, grid, warmup, **kwargs):
        if self.__name__ in ("_attend", "_gemm"):
            try:
                launch(self, *args, grid=grid, warmup=True, **kwargs)
            except Allocated as allocated:
                names = "ttg.shared", "ttg.tensor_memory_size"
                needs.append([allocated.args[0].get_int_attr(name) or 0 for name in names])

    stop_before_lowering()
    JITFunction.run = allocate_only
    expand_kv.MAX_SCRATCH_BYTES = 0  # Expanded pages would only repeat the 16-bit variants.
    found = {}
    for dtype in (torch.bfloat16, torch.float32):
        for name, call in (*attention_variants(dtype), *gemm_variants(dtype)):
            if words in name:
                call()
                found[name] = needs.pop()
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
