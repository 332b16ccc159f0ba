"""Compiles a hybrid model's kernels with no GPU, with adapters and its MTP layer, at real sizes.

    python -m tests.kernels.compile_hybrid_for_gpu CAPABILITY DTYPE

Prints, as JSON, each variant's shared memory and spills, and those that warm-up had missed.
"""

import json
import random
import sys

import torch
import transformers
import triton
from triton.runtime.jit import JITFunction

from kvrelay.engine.runner import ModelRunner
from kvrelay.models.qwen3_5 import Qwen3_5ForCausalLM
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay.weights.checkpoint import RandomWeights
from kvrelay.weights.loader import Loader
from kvrelay.weights.lora import AdapterSlots
from kvrelay_kernels import triton_ops
from kvrelay_kernels.batch import Span
from tests.kernels.compile_for_gpu import TargetOnly, describe


def main(capability, dtype):
    triton.runtime.driver.set_active(TargetOnly(capability))
    launch, compiled = JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    hf = transformers.Qwen3_5TextConfig(
        vocab_size=99,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
    )
    config, like = (
        Qwen3_5ForCausalLM.describe(hf).with_mtp(64),
        torch.empty(0, dtype=getattr(torch, dtype)),
    )
    adapters = AdapterSlots(None, 2, 64, like, has_tower=False)
    adapters.like = like  # as on a GPU
    weights = RandomWeights(like.device, like.dtype)
    model = Qwen3_5ForCausalLM(Loader(config, weights, kernels=triton_ops, adapters=adapters))
    runner = ModelRunner(
        model, Fingerprint("", dtype, 64), Capacity(8, 8, 128, 0), kv_only=False, adapters=adapters
    )
    runner.warm_up(most_tokens=128)
    warm, rng = set(compiled), random.Random(0)
    for _ in range(30):
        spans = [
            Span([0] * rng.choice([1, 3, 16, 21]), 70, [0] * 8) for _ in range(rng.randint(1, 6))
        ]
        slots = [rng.randrange(2) for _ in spans]
        runner.run_mtp(spans, runner.run(spans, None, None, (), slots))
    variants = [
        (x.name, x.metadata.shared, describe(x)["spilled_bytes"]) for x in compiled.values()
    ]
    late = [each.name for key, each in compiled.items() if key not in warm]
    print(json.dumps({"variants": variants, "late": late}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
