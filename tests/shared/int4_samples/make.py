"""Writes samples.safetensors: one matrix, as AutoAWQ and AutoGPTQ pack and unpack it.

    pip install --no-deps --target LIBS autoawq==0.2.9 auto-gptq==0.7.1
    python tests/shared/int4_samples/make.py LIBS

Both are archived, and need older releases of our dependencies, so tests use this file instead.
"""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
from safetensors.torch import save_file

OUTPUTS, INPUTS, GROUP_SIZE = 32, 96, 32


def import_alone(name):
    """Without running its packages' __init__, which import those dependencies."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), ModuleType(parts[depth - 1]))
        package.__path__ = [str(Path(sys.argv[1], *parts[:depth]))]
    return import_module(name)


def main():
    gptq = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    import_module("transformers.pytorch_utils")
    sys.modules["accelerate"] = ModuleType("accelerate")  # imported, and not used for packing
    awq = import_alone("awq.modules.linear.gemm")
    torch.manual_seed(0)
    groups = INPUTS // GROUP_SIZE
    codes, zeros = torch.randint(16, (OUTPUTS, INPUTS)), torch.randint(1, 16, (OUTPUTS, groups))
    scales = torch.randint(1, 64, (OUTPUTS, groups)) / 256
    samples = {"codes": codes.byte(), "zeros": zeros.byte(), "scales": scales}

    in_order = torch.arange(INPUTS) // GROUP_SIZE
    for name, g_idx in {"awq": in_order, "gptq": in_order[torch.randperm(INPUTS)]}.items():
        linear = torch.nn.Linear(INPUTS, OUTPUTS, bias=False)
        linear.weight.data = (codes - zeros[:, g_idx]) * scales[:, g_idx]
        if name == "awq":
            packed = awq.WQLinear_GEMM.from_linear(linear, 4, GROUP_SIZE, False, scales.T, zeros.T)
            read = awq.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP_SIZE)
        else:
            packed = gptq.QuantLinear(4, GROUP_SIZE, INPUTS, OUTPUTS, False)
            packed.pack(linear.half(), scales, zeros.clone(), g_idx.int())
            read = packed(torch.eye(INPUTS).half())
        samples |= {f"{name}.{key}": each for key, each in packed.state_dict().items()}
        samples[f"{name}.unpacked"] = read.T.half()
    samples = {name: each.contiguous() for name, each in samples.items()}
    save_file(samples, Path(__file__).with_name("samples.safetensors"))


if __name__ == "__main__":
    main()
