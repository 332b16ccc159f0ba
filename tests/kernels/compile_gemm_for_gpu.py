"""Compiles the GEMM's variants with no GPU, as `compile_for_gpu` does the other kernels'.

    python -m tests.kernels.compile_gemm_for_gpu MODEL CAPABILITY DTYPE ROWS...

Prints, as JSON, what each format compiles to at those numbers of rows, and the variants that a
worker's warm-up would miss. The second takes no compiling, so it covers every number of rows.
"""

import json
import re
import sys
from pathlib import Path

import torch
import triton
from msgspec.structs import replace
from triton.runtime.jit import JITFunction

from kvrelay.engine.runner import ModelRunner
from kvrelay.models.registry import build_model, read_model_info
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay.weights.checkpoint import RandomWeights
from kvrelay.weights.loader import Loader, Storage
from kvrelay_kernels import triton_ops
from kvrelay_kernels.batch import Span
from tests.kernels.compile_for_gpu import TargetOnly

STEP_TOKENS = 600


def main(folder, capability, dtype, row_counts):
    triton.runtime.driver.set_active(TargetOnly(capability))
    launch, compiled, asked = JITFunction.run, {}, []

    def compile_only(self, *args, grid, warmup, **kwargs):
        if kernel := launch(self, *args, grid=grid, warmup=True, **kwargs):
            # A tile of weights that is stored to shared memory has left the registers.
            spills = re.search(r"local_alloc %\S+ : \(tensor<128x16xb?f16", kernel.asm["ttgir"])
            compiled[kernel.hash] = kernel.name, kernel.metadata.shared, bool(spills)

    JITFunction.run = compile_only
    config = replace(read_model_info(folder), hidden_size=512)
    weights = RandomWeights(torch.device("cpu"), getattr(torch, dtype))
    models = {
        format: build_model(Loader(config, weights, Storage(format, format == "mxfp4"), triton_ops))
        for format in (None, "fp8", "int4", "mxfp4")
    }
    for rows in row_counts:
        x = weights.load("x", rows, config.hidden_size)
        for format, model in models.items():
            layer = model.layers[1]
            layer.mlp(x) if format in (None, "mxfp4") else layer.attention.qkv(x)

    triton.knobs.runtime.jit_cache_hook = lambda *, repr, key, **_: (
        asked.append((repr, key)) or True
    )
    runner = ModelRunner(
        models["int4"], Fingerprint("", dtype, 16), Capacity(64, 8, STEP_TOKENS, 0), kv_only=False
    )
    for spans in runner.warm_up_steps(STEP_TOKENS):
        runner.run(spans)
    warm = set(asked)
    for length in [*range(1, 70), *range(70, STEP_TOKENS, 13)]:
        runner.run([Span([0] * length, 0, [0] * 64)])
    late = [name for name, _ in set(asked) - warm]
    print(json.dumps({"variants": list(compiled.values()), "warm": len(warm), "late": late}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], list(map(int, sys.argv[4:])))
