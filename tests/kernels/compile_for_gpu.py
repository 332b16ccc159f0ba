"""Compiles, with no GPU, exactly the kernel variants that a worker would launch on one.

    python -m tests.kernels.compile_for_gpu CAPABILITY DTYPE HEAD_DIM [PAGE_SIZE [KV_DTYPE]]

Triton is given a driver that only names a target, and each launch stops after its compile. The
real runner and sampler do the launching, so argument types and specializations are the real ones.
Prints as JSON each variant's shared memory, the variants that warm-up had missed, and what the
compiler made of each attention kernel.
"""

import json
import random
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from kvrelay.config.model import ModelInfo, Rope
from kvrelay.engine.runner import ModelRunner
from kvrelay.models.registry import build_model
from kvrelay.protocol.messages import Capacity, Fingerprint
from kvrelay.weights.checkpoint import RandomWeights
from kvrelay.weights.loader import Loader
from kvrelay_kernels import load_kernels
from kvrelay_kernels.batch import SamplingBatch, Span


class TargetOnly:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device=None: 0


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        usage = subprocess.check_output(command, text=True)
    ptx = kernel.asm["ptx"]
    return {
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "slow_conversions": usage.count(" F2F."),
        "has_wgmma": "wgmma.mma_async" in ptx,
        "copies_in_flight": max(map(int, re.findall(r"cp.async.wait_group\s+(\d+)", ptx) or [0])),
    }


def main(capability, dtype, head_dim, page_size=16, kv_dtype=None):
    triton.runtime.driver.set_active(TargetOnly(capability))
    compiled, attention = {}, {}
    launch = JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = (kernel.name, kernel.metadata.shared)
        if kernel.name == "_attend":
            attention[kwargs["ROWS"]] = kernel

    JITFunction.run = compile_only

    is_qwen_like = head_dim == 128
    family = "qwen3:Qwen3ForCausalLM" if is_qwen_like else "mistral:MistralForCausalLM"
    config = ModelInfo(
        model_class=f"kvrelay.models.{family}",
        settings={"attention_bias": False},
        windows=() if is_qwen_like else (300,),
        vocab_size=9001,
        hidden_size=64,
        intermediate_size=96,
        num_heads=32 if is_qwen_like else 15,
        num_kv_heads=8 if is_qwen_like else 5,
        head_dim=head_dim,
        num_layers=1,
        context_length=4096,
        rope=Rope(10000.0),
        norm_eps=1e-5,
        tied_embeddings=True,
        dtype=dtype,
        eos_tokens=(),
    )
    kernels = load_kernels("triton")
    model = build_model(
        Loader(config, RandomWeights(torch.device("cpu"), getattr(torch, dtype)), kernels=kernels)
    )
    runner = ModelRunner(
        model, Fingerprint("", dtype, int(page_size)), Capacity(256, 256, 512, 0), kv_only=False
    )
    runner.pool = runner.pool.to(getattr(torch, kv_dtype or dtype))

    def sample(rows, filters):
        batch = SamplingBatch(torch.ones(rows), torch.zeros(rows, dtype=torch.int64), filters)
        kernels.sample(torch.zeros(rows, config.vocab_size), batch)
        masks = torch.zeros(rows, -(-config.vocab_size // 32), dtype=torch.int32)
        kernels.apply_masks(torch.zeros(rows, config.vocab_size), masks[:, 0].clone(), masks)

    for spans in runner.warm_up_steps(512):
        runner.run(spans)
    runner.write_pages([0], runner.read_pages([0]))
    sample(1, None)
    sample(1, torch.ones(1, 3))
    warm = set(compiled)

    rng = random.Random(0)
    for _ in range(60):
        count = rng.choice([1, 2, 3, 5, 9, 16, 33, 64])
        lengths = [rng.choice([1, rng.randint(1, 512 // count)]) for _ in range(count)]
        runner.run([Span([0] * n, rng.randrange(3000), [0] * 256) for n in lengths])
        runner.write_pages(range(count), runner.read_pages(range(count)))
        sample(count, rng.choice([None, torch.ones(count, 3)]))
    runner.run(
        [Span([0] * 8, 0, [0] * 64)] + [Span([0], 4000, [0] * (4096 // int(page_size)))] * 255
    )
    late = [name for key, (name, _) in compiled.items() if key not in warm]
    tiles = [describe(kernel) for _, kernel in sorted(attention.items())]
    print(json.dumps({"variants": list(compiled.values()), "late": late, "attention": tiles}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), *sys.argv[4:])
