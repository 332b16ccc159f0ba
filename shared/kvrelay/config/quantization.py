"""How a checkpoint's weights are quantized, from the `quantization_config` of its config.json."""

from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from kvrelay.errors import StartupError
from kvrelay.options import Quantization

Method = Literal["fp8", "compressed-tensors", "awq", "gptq", "gptq_v2"]
WHOLE = 0  # as a size: one scale for all
GROUP_UNIT = 16  # the kernel's groups are multiples of this


class QuantizationConfig(Struct, frozen=True):
    format: Quantization
    group_size: int  # inputs that share a scale
    group_outputs: int = 1  # outputs that do
    has_zeros: bool = False
    method: Method | None = None  # names and orders a checkpoint's tensors

    @property
    def bytes_per_weight(self) -> float:
        """Counts a weight as it is held, where each output has scales of its own."""
        code, scale = {"fp8": (1, 4), "int4": (0.5, 2), "mxfp4": (0.5, 1)}[self.format]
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
    try:
        require("quantization", method := config.get("quant_method"), tuple(readers))
        scheme = msgspec.convert(
            asdict(readers[method](config)), QuantizationConfig
        )  # checks the types
    except (AttributeError, KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"config.json's quantization_config is not valid: {error!r}") from error
    if scheme.group_size % GROUP_UNIT or min(scheme.group_size, scheme.group_outputs) < 0:
        raise StartupError(
            f"{method} groups of {scheme.group_outputs} by {scheme.group_size} weights are not "
            f"supported; kvrelay runs multiples of {GROUP_UNIT} inputs"
        )
    return scheme


def _fp8(config: dict[str, Any]) -> QuantizationConfig:
    require("fp8 fmt", config.get("fmt", "e4m3"), ("e4m3",))
    require("fp8 expert_dtype", config.get("expert_dtype", "fp8"), ("fp8",))
    outputs, inputs = config.get("weight_block_size") or (WHOLE, WHOLE)
    return QuantizationConfig("fp8", inputs, outputs, method="fp8")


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
    if len(schemes) != 1:
        raise StartupError(
            f"the compressed-tensors config_groups quantize weights in {len(schemes)} ways; "
            "kvrelay runs checkpoints with one, which may leave any layers out"
        )
    return schemes.pop()


def _config_group(weights: dict[str, Any], packing: str) -> QuantizationConfig:
    formats: dict[str, Quantization] = {
        "float8 float-quantized": "fp8",
        "float8 naive-quantized": "fp8",
        "int4 pack-quantized": "int4",
        "float4 mxfp4-pack-quantized": "mxfp4",
    }
    kind = f"{weights['type']}{weights['num_bits']} {packing}"
    require("compressed-tensors format", kind, tuple(formats))
    sizes: dict[str, Any] = {
        "tensor": (WHOLE, WHOLE),
        "channel": (1, WHOLE),
        "group": (1, weights.get("group_size")),
        "block": weights.get("block_structure"),
    }
    is_int4, has_zeros = formats[kind] == "int4", not weights.get("symmetric", True)
    strategies = ("channel", "group") if is_int4 else tuple(sizes)
    require(f"{kind} strategy", weights["strategy"], strategies)
    require(f"{kind} with symmetric", is_int4 or not has_zeros, (True,))
    outputs, inputs = sizes[weights["strategy"]]
    return QuantizationConfig(formats[kind], inputs, outputs, has_zeros, "compressed-tensors")
