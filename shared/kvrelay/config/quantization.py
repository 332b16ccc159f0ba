"""How a checkpoint's weights are quantized, from the `quantization_config` of its config.json."""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay.options import Quantization

Method = Literal["fp8", "compressed-tensors", "awq", "gptq", "gptq_v2", "modelopt", "mxfp4"]
WeightFormat = Quantization | Literal["int8", "nvfp4"]
WHOLE = 0  # as a size: one scale for all
GROUP_UNIT = 16  # the kernel's groups are multiples of this


class QuantizationConfig(Struct, frozen=True):
    format: WeightFormat
    group_size: int  # inputs that share a scale
    group_outputs: int = 1  # outputs that do
    has_zeros: bool = False
    method: Method | None = None  # names and orders a checkpoint's tensors
    # Some layers are in one of these instead. No two have the same format, which a tensor shows.
    others: "tuple[QuantizationConfig, ...]" = ()

    @property
    def is_for_experts(self) -> bool:
        """gpt-oss leaves all else plain."""
        return self.method == "mxfp4"

    @property
    def bytes_per_weight(self) -> float:
        """Counts a weight as it is held, where each output has scales of its own."""
        sizes = {"fp8": (1, 4), "int8": (1, 4), "int4": (0.5, 2)}
        code, scale = sizes.get(self.format, (0.5, 1))
        return code + ((scale + self.has_zeros) / self.group_size if self.group_size else 0)


# What --quantization makes of a plain checkpoint.
ONLINE_SCHEMES = {
    "fp8": QuantizationConfig("fp8", 128),
    "int4": QuantizationConfig("int4", 64, has_zeros=True),
    "mxfp4": QuantizationConfig("mxfp4", 32),
}


def require(what: str, value: object, supported: tuple[object, ...]) -> None:
    if value not in supported:
        choices = ", ".join(map(str, supported))
        raise StartupError(f"{what} {value!r} is not supported; kvrelay runs {choices}")


def read_scheme(config: Any) -> QuantizationConfig:
    readers = {"fp8": _fp8, "compressed-tensors": _compressed_tensors, "awq": _awq, "gptq": _gptq}
    readers |= {"modelopt": _modelopt, "mxfp4": _mxfp4}
    try:
        method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
        require("quantization", method, tuple(readers))
        # Converting it there and back checks the types.
        scheme = msgspec.convert(
            msgspec.to_builtins(readers[str(method)](config)), QuantizationConfig
        )
    except (AttributeError, KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"config.json's quantization_config is not valid: {error!r}") from error
    for each in (scheme, *scheme.others):
        if each.group_size % GROUP_UNIT or min(each.group_size, each.group_outputs) < 0:
            raise StartupError(
                f"{method} groups of {each.group_outputs} by {each.group_size} weights are not "
                f"supported; kvrelay runs multiples of {GROUP_UNIT} inputs"
            )
    return scheme


def _fp8(config: dict[str, Any]) -> QuantizationConfig:
    require("fp8 fmt", config.get("fmt", "e4m3"), ("e4m3", "float8_e4m3fn"))
    require("fp8 expert_dtype", config.get("expert_dtype", "fp8"), ("fp8",))
    outputs, inputs = config.get("weight_block_size") or (WHOLE, WHOLE)
    return QuantizationConfig("fp8", inputs, outputs, method="fp8")


def _mxfp4(config: dict[str, Any]) -> QuantizationConfig:
    return QuantizationConfig("mxfp4", 32, method="mxfp4")


def _modelopt(config: dict[str, Any]) -> QuantizationConfig:
    is_mixed, schemes = config["quant_algo"] == "MIXED_PRECISION", set()
    for layer in config["quantized_layers"].values() if is_mixed else [config]:
        nvfp4 = QuantizationConfig("nvfp4", layer.get("group_size") or 16)
        known = {
            "NVFP4": nvfp4,
            "W4A16_NVFP4": nvfp4,
            "FP8": QuantizationConfig("fp8", WHOLE, WHOLE),
            "FP8_PER_CHANNEL_PER_TOKEN": QuantizationConfig("fp8", WHOLE),
            "FP8_PB_WO": QuantizationConfig("fp8", 128, 128),
        }
        require("modelopt quant_algo", layer["quant_algo"], tuple(known))
        schemes.add(replace(known[layer["quant_algo"]], method="modelopt"))
    return _mixed(schemes)


def _mixed(schemes: set[QuantizationConfig]) -> QuantizationConfig:
    """The smallest leads, since the layers that have it are usually the largest."""
    if not schemes or len({each.format for each in schemes}) < len(schemes):
        raise StartupError(
            f"the checkpoint quantizes weights in {len(schemes)} ways; kvrelay runs one way for "
            "each format, and any layers may be left plain"
        )
    first, *others = sorted(schemes, key=lambda each: (each.bytes_per_weight, each.format))
    return replace(first, others=tuple(others))


def _awq(config: dict[str, Any]) -> QuantizationConfig:
    require("awq bits", config.get("bits", 4), (4,))
    layout = config.get("version") or config.get("format") or "gemm"
    require("awq version", layout.lower(), ("gemm",))
    return QuantizationConfig("int4", _group_size(config), has_zeros=True, method="awq")


def _gptq(config: dict[str, Any]) -> QuantizationConfig:
    require("gptq bits", config["bits"], (4,))
    require("gptq is_marlin_format", bool(config.get("is_marlin_format")), (False,))
    layout: Method = config.get("checkpoint_format") or config.get("format") or "gptq"
    require("gptq checkpoint_format", layout, ("gptq", "gptq_v2"))
    return QuantizationConfig("int4", _group_size(config), has_zeros=True, method=layout)


def _group_size(config: dict[str, Any]) -> int:
    size: int = config.get("group_size", 128)
    return WHOLE if size == -1 else size


def _compressed_tensors(config: dict[str, Any]) -> QuantizationConfig:
    if config.get("transform_config"):
        raise StartupError("compressed-tensors transforms (transform_config) are not supported")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    require("compressed-tensors sparsity", sparsity, ("dense",))
    schemes = {
        _config_group(group["weights"], group.get("format") or config["format"])
        for group in config["config_groups"].values()
        if group.get("weights")
    }
    return _mixed(schemes)


def _config_group(weights: dict[str, Any], packing: str) -> QuantizationConfig:
    formats: dict[str, WeightFormat] = {
        "float8 float-quantized": "fp8",
        "float8 naive-quantized": "fp8",
        "int4 pack-quantized": "int4",
        "int8 pack-quantized": "int8",
        "int8 int-quantized": "int8",
        "int8 naive-quantized": "int8",
        "float4 mxfp4-pack-quantized": "mxfp4",
        "float4 nvfp4-pack-quantized": "nvfp4",
    }
    kind = f"{weights['type']}{weights['num_bits']} {packing}"
    require("compressed-tensors format", kind, tuple(formats))
    sizes: dict[str, Any] = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, weights.get("group_size")),
        "tensor_group": (1, weights.get("group_size")),
        "block": weights.get("block_structure"),
    }
    is_int4, has_zeros = formats[kind] == "int4", not weights.get("symmetric", True)
    strategies = ("channel", "group") if is_int4 else tuple(sizes)
    require(f"{kind} strategy", weights["strategy"], strategies)
    require(f"{kind} with symmetric", is_int4 or not has_zeros, (True,))
    outputs, inputs = sizes[weights["strategy"]]
    return QuantizationConfig(formats[kind], inputs, outputs, has_zeros, "compressed-tensors")
