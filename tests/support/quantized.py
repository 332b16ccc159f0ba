"""Quantized copies of a tiny model, each with a plain copy of the same values as its oracle.

compressed-tensors and transformers pack and unpack their own formats. The AWQ and GPTQ packers
here are held to their libraries' output by tests/shared/int4_samples.
"""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.support.models import Oracle
from tests.support.tools import package

PROJECTIONS = r"(_proj|w\d|put_linear)\.weight$"
GROUP_SIZE = 32


def compressed_tensors(weight, activations=False, **arguments):
    """Each of these returns {suffix: tensor}, what they stand for, and a quantization_config."""
    package("compressed_tensors")  # the other formats' `gpu` tests run on hosts that lack it
    from compressed_tensors import ModelCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import (
        QuantizationConfig,
        QuantizationScheme,
        apply_quantization_config,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.Sequential(layer := torch.nn.Linear(*weight.shape[::-1], bias=False))
    layer.weight.data = weight.clone()
    inputs = arguments | {"strategy": "token", "dynamic": True} if activations else None
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, input_activations=inputs)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))

    rows, columns = torch.atleast_2d(layer.weight_scale).shape
    tall, wide = scheme.weights.block_structure or (len(weight) // rows, weight.shape[1] // columns)
    cells = F.pad(weight, (0, columns * wide - weight.shape[1], 0, rows * tall - len(weight)))
    cells = cells.view(rows, tall, columns, wide)
    whole = None
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(cells.amin((1, 3)), cells.amax((1, 3)), scheme.weights, whole)
    layer.weight_scale.data = scale.view_as(layer.weight_scale)
    layer.weight_zero_point.data = zero.view_as(layer.weight_zero_point)

    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: each.clone() for name, each in layer.state_dict().items()}
    config = compressor.quantization_config.model_dump(mode="json")
    compressor.decompress_model(model)
    if whole is None:
        return tensors, layer.weight.data.float(), config
    # Its own unpacking rounds each product to bfloat16, but the codes' values are exact.
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, torch.float32)
    plain = codes * (tensors["weight_scale"].float() / whole).repeat_interleave(wide, 1)
    torch.testing.assert_close(plain, layer.weight.data.float(), atol=0, rtol=0.02)
    return tensors, plain, config


def modelopt(weight, algorithm):
    """Its tensors hold what compressed-tensors' do, under other names."""
    if algorithm == "FP8":
        return *FORMATS["ct-fp8-tensor"](weight)[:2], {"quant_algo": algorithm}
    theirs, plain, _ = FORMATS["ct-nvfp4"](weight)
    tensors = {"weight": theirs["weight_packed"], "weight_scale": theirs["weight_scale"]}
    tensors["weight_scale_2"] = 1 / theirs["weight_global_scale"]
    return tensors, plain, {"quant_algo": algorithm}


def native_fp8(weight, block):
    config = FineGrainedFP8Config(weight_block_size=block)
    quantize = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = quantize.convert({"x.weight": weight})
    plain = quantize.reverse_op._dequantize_one(*tensors.values(), torch.float32)
    return {name[2:]: each for name, each in tensors.items()}, plain, config.to_dict()


def pack_int4(method, codes, scales, zeros, g_idx):
    def words(nibbles, order=range(8)):
        return sum(nibbles[:, place::8].long() << 4 * at for at, place in enumerate(order)).int()

    if method == "awq":
        pack = partial(words, order=(0, 2, 4, 6, 1, 3, 5, 7))
        return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T.half()}
    return {
        "qweight": words(codes).T,
        "qzeros": words(zeros.T - 1 if method == "gptq" else zeros.T),
        "scales": scales.T.half(),
        "g_idx": g_idx.int(),
    }


def int4(weight, method, group_size=GROUP_SIZE, desc_act=False):
    inputs = weight.shape[1]
    g_idx = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
    if desc_act:  # projections of one input share their order
        g_idx = g_idx[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
    zeros = torch.randint(6, 10, (len(weight), int(g_idx.max()) + 1))
    scales = ((1 + torch.rand(zeros.shape)) / 25).half().float()
    codes = (weight / scales[:, g_idx] + zeros[:, g_idx]).round().clamp(0, 15)
    config = {"quant_method": method.removesuffix("_v2"), "bits": 4, "group_size": group_size}
    config |= {"version": "GEMM"} if method == "awq" else {"checkpoint_format": method}
    plain = (codes - zeros[:, g_idx]) * scales[:, g_idx]
    return pack_int4(method, codes, scales, zeros, g_idx), plain, config


_fp8 = partial(compressed_tensors, type="float", num_bits=8)
_w4a16 = partial(compressed_tensors, type="int", num_bits=4)
FORMATS = {
    "fp8-blocks": partial(native_fp8, block=(16, 32)),
    "fp8-tensor": partial(native_fp8, block=None),
    "ct-fp8-tensor": partial(_fp8, strategy="tensor"),
    "ct-fp8-channel": partial(_fp8, strategy="channel"),
    "ct-fp8-blocks": partial(_fp8, strategy="block", block_structure=[64, 64]),
    "ct-w4a16": partial(_w4a16, group_size=GROUP_SIZE),
    "ct-w4a16-zeros": partial(_w4a16, group_size=GROUP_SIZE, symmetric=False),
    "ct-mxfp4": partial(
        compressed_tensors, type="float", num_bits=4, group_size=32, scale_dtype=torch.uint8
    ),
    "ct-nvfp4": partial(
        compressed_tensors,
        type="float",
        num_bits=4,
        group_size=16,
        strategy="tensor_group",
        scale_dtype=torch.float8_e4m3fn,
    ),
    "ct-w8a16": partial(compressed_tensors, type="int", num_bits=8, group_size=GROUP_SIZE),
    "ct-w8a8": partial(
        compressed_tensors, type="int", num_bits=8, strategy="channel", activations=True
    ),
    "modelopt-nvfp4": partial(modelopt, algorithm="NVFP4"),
    "modelopt-fp8": partial(modelopt, algorithm="FP8"),
    "awq": partial(int4, method="awq"),
    "gptq": partial(int4, method="gptq"),
    "gptq-v2-channel": partial(int4, method="gptq_v2", group_size=-1),
    "gptq-act-order": partial(int4, method="gptq", desc_act=True),
}


def write_copy(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    tensors = {name: each.contiguous() for name, each in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(folder)


class QuantizedModel:
    def __init__(self, source, format, folder, names=PROJECTIONS):
        torch.manual_seed(0)
        plain = load_file(Path(source) / "model.safetensors")
        packed = dict(plain)
        for name in filter(re.compile(names).search, list(plain)):
            weight = packed.pop(name)
            join = torch.stack if weight.ndim == 3 else torch.cat  # experts may be stacked
            matrices = weight.view(-1, *weight.shape[-2:])
            tensors, values, (config, *_) = zip(*map(FORMATS[format], matrices), strict=True)
            plain[name] = join(values)
            for suffix in tensors[0]:
                packed[name.removesuffix("weight") + suffix] = join([e[suffix] for e in tensors])
        self.folder = write_copy(source, folder / "packed", packed, quantization_config=config)
        self.oracle = Oracle(write_copy(source, folder / "plain", plain))
