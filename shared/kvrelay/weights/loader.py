"""Turns a checkpoint's tensors into the weights that one rank holds, plain or quantized."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.config.model import ModelInfo
from kvrelay.config.quantization import GROUP_UNIT
from kvrelay.errors import StartupError
from kvrelay.options import Quantization
from kvrelay.weights.checkpoint import Checkpoint, Weights, load_matrix, load_part
from kvrelay.weights.lora import AdapterSlots
from kvrelay.weights.quant.online import quantize
from kvrelay.weights.quant.stored import Reader, spellings
from kvrelay.weights.quant.values import QuantizedValues, to_matrix
from kvrelay.weights.shard import WHOLE, Projection, Shard, covering, width
from kvrelay_kernels import Kernels, complete, reference
from kvrelay_kernels.matrix import STEP_INPUTS, PackedWeight, pack_scales, padded
from kvrelay_kernels.reference.gemm import dequantize

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Storage:
    """It says how a worker holds its weights."""

    quantization: Quantization | None = None  # applied to a plain checkpoint as it loads
    packed_scales: bool = False
    # Every tensor that the model holds for good passes through this once, in its final layout and
    # in a fixed order. The result stands in for it, and may be memory that other workers share.
    keep: Callable[[Tensor], Tensor] = lambda tensor: tensor
    scales_kv: bool = False  # the pool has 8 bits, so a checkpoint's scales for it apply


PLAIN = Storage()
# These are ModelOpt's, compressed-tensors' and AutoFP8's.
KV_SCALE_NAMES = ("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale"), ("kv_scale",) * 2


class Loader:
    """Layers ask it for their weights, and for the config, kernels and rank that they run with."""

    def __init__(
        self,
        config: ModelInfo,
        weights: Weights,
        storage: Storage = PLAIN,
        kernels: Kernels = reference,
        shard: Shard = WHOLE,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self.adapters = adapters
        self.config, self.weights, self.storage = config, weights, storage
        self.kernels, self.shard = complete(kernels), shard
        self.kept_bytes = 0
        self._scale_layouts: Counter[str] = Counter()  # of the MXFP4 matrices that it has kept
        self.scheme = config.scheme_with(storage.quantization)
        # Random weights stand in for a quantized checkpoint by being quantized as they load.
        self._checkpoint = weights if config.scheme and isinstance(weights, Checkpoint) else None

    def has(self, name: str) -> bool:
        return any(each in self.weights for each in spellings(name))

    def is_quantized(self, name: str) -> bool:
        """A checkpoint may leave any layer plain."""
        if self._checkpoint:
            return not self._checkpoint.is_plain(name)
        return self.scheme is not None and (".experts." in name or not self.scheme.is_for_experts)

    def add_view(self, name: str, source: str, view: Callable[[Tensor], Tensor]) -> None:
        """Lets a tensor that the checkpoint lays out in its own way be loaded as a usual one."""
        if isinstance(self.weights, Checkpoint):
            self.weights.add_view(name, source, view)

    def nest(self, prefix: str) -> None:
        """Lets a checkpoint that was saved without a head be loaded as if it had been with one."""
        if isinstance(self.weights, Checkpoint):
            for name in self.weights.names():
                self.weights.add_view(f"{prefix}.{name}", name, lambda tensor: tensor)

    def like(self) -> Tensor:
        """Returns an empty tensor with the model's device and dtype."""
        if isinstance(weights := self.weights, Checkpoint):
            return torch.empty(0, device=weights.device, dtype=weights.dtype)
        return weights.load("", 0)

    def float32(self, name: str, *shape: int) -> Tensor:
        """Loads a small tensor without rounding it to the model's dtype."""
        if isinstance(weights := self.weights, Checkpoint):
            return weights.plain(name, shape).to(weights.device, torch.float32, copy=True)
        return weights.load(name, *shape).float()

    def kv_scales(self, attention: str) -> tuple[float, float] | None:
        """Returns what a layer's keys and values are divided by in the pool, if anything."""
        if not (self.storage.scales_kv and isinstance(weights := self.weights, Checkpoint)):
            return None
        for names in KV_SCALE_NAMES:
            keys, values = (weights.peek(f"{attention}.{name}") for name in names)
            if keys is not None and values is not None:
                # The largest is safe for all heads, where each has its own.
                return float(keys.max()) or 1.0, float(values.max()) or 1.0
        return None

    def mlp_part(self, width: int) -> slice:
        """Returns this rank's part of an MLP's width."""
        if self.scheme and width <= STEP_INPUTS * (self.shard.size - 1):
            raise StartupError(
                f"--tensor-parallel-size {self.shard.size} is too many for quantized MLPs of width "
                f"{width}, which are cut only at multiples of {STEP_INPUTS}"
            )
        return self.shard.part(width, STEP_INPUTS if self.scheme else 1)

    def vector(self, name: str, size: int) -> Tensor:
        """Loads and keeps `[size]`."""
        return self.keep_tensor(self.weights.load(name, size))

    def vectors(self, names: Sequence[str], size: int) -> Tensor:
        """Loads and keeps `[len(names), size]`."""
        return self.keep_tensor(torch.stack([self.weights.load(name, size) for name in names]))

    def dense(self, projections: Sequence[Projection]) -> tuple[PackedWeight, Tensor | None]:
        """Loads and keeps what `fused` returns."""
        if any(self.is_quantized(each.name) for each in projections):
            matrix, order = self.fused(projections)
            return self.keep(matrix), None if order is None else self.keep_tensor(order)
        tensors, dtypes = zip(*map(self.narrow, projections), strict=True)
        return self.keep_plain(torch.cat(tensors), dtypes[0]), None

    def bias(self, projections: Sequence[Projection]) -> Tensor | None:
        """Loads and keeps `[outputs]`."""
        biases = []
        for each in projections:
            name = each.name.removesuffix("weight") + "bias"
            biases.append(load_part(self.weights, name, each.shape[0], part=(each.rows,)))
        # The ranks' outputs are summed, so only one of them adds the bias.
        return None if projections[0].columns.start else self.keep_tensor(torch.cat(biases))

    def narrow(self, projection: Projection) -> tuple[Tensor, torch.dtype]:
        """Returns plain `[rows, columns]` and the model's dtype, which may be wider than theirs."""
        part = projection.rows, projection.columns
        return load_matrix(self.weights, projection.name, *projection.shape, part=part)

    def plain(self, projection: Projection) -> Tensor:
        """Returns `[rows, columns]` in the model's dtype, dequantized if need be."""
        name, expert = projection.name, projection.expert
        if self._checkpoint and self.is_quantized(name):
            codes, dtype = self._codes(projection), self._checkpoint.dtype
            columns = slice(None) if codes.order is None else codes.order.argsort()
            return dequantize(to_matrix([codes], dtype))[columns].T.to(dtype).contiguous()
        part = projection.rows, projection.columns
        if expert is None:
            return load_part(self.weights, name, *projection.shape, part=part)
        in_stack = slice(expert, expert + 1), *part
        return load_part(self.weights, name, *projection.shape, part=in_stack)[0]

    def fused(self, projections: Sequence[Projection]) -> tuple[PackedWeight, Tensor | None]:
        """Returns one matrix for all, and the order in which it takes its inputs if that is new."""
        self._require_alike(projections)
        if not self.is_quantized(projections[0].name):
            return PackedWeight.plain(torch.cat(list(map(self.plain, projections)))[None]), None
        parts = list(map(self._codes, projections))
        if len({None if part.order is None else tuple(part.order.tolist()) for part in parts}) > 1:
            names = " and ".join(each.name for each in projections)
            raise StartupError(f"{names} run as one matrix, but their activation orders differ")
        if len({(part.format, part.group_size) for part in parts}) > 1:
            names = " and ".join(each.name for each in projections)
            raise StartupError(f"{names} run as one matrix, but are quantized in different ways")
        dtype = self._checkpoint.dtype if self._checkpoint else parts[0].scales.dtype
        return to_matrix(parts, dtype), parts[0].order

    def stacked(self, experts: Sequence[Sequence[Projection]]) -> PackedWeight:
        self._require_alike([projections[0] for projections in experts])
        stack = None
        for index, projections in enumerate(experts):
            matrix, order = self.fused(projections)
            if order is not None:
                raise StartupError(
                    f"{projections[0].name} is quantized in activation order (desc_act), "
                    "which is not supported for experts"
                )
            # Filled in place, since a list of experts and their stack would take twice the memory.
            stack = stack or matrix.map(lambda each: each.new_empty(len(experts), *each.shape[1:]))
            if matrix.format != stack.format:
                raise StartupError(
                    f"{projections[0].name} is {matrix.format}, unlike other experts"
                )
            for name, tensor in matrix.tensors.items():
                stack.tensors[name][index] = tensor[0]
        assert stack is not None
        return replace(stack, shape=(len(experts), *stack.shape[1:]))

    def keep(self, matrix: PackedWeight, kernels: Kernels | None = None) -> PackedWeight:
        """Lays a matrix out for the kernels, and holds it for good."""
        matrix = pack_scales(matrix) if self.storage.packed_scales else matrix
        self._scale_layouts[matrix.scale_layout] += matrix.format == "mxfp4"
        # Only plain values and int4's scales have the activations' dtype, or depend on it.
        typed = matrix.scales if matrix.format == "int4" else matrix.values
        assert typed is not None
        return (kernels or self.kernels).lay_out(matrix, typed.dtype).map(self.keep_tensor)

    def keep_plain(self, weights: Tensor, dtype: torch.dtype | None = None) -> PackedWeight:
        """Does the same for `[outputs, inputs]`, which may be narrower than the model's `dtype`."""
        matrix = PackedWeight.plain(weights.contiguous()[None])
        return self.kernels.lay_out(matrix, dtype or weights.dtype).map(self.keep_tensor)

    def keep_stack(self, weights: Tensor) -> PackedWeight:
        """Does the same for `[stack, outputs, inputs]`."""
        matrix = PackedWeight.plain(weights.contiguous())
        return self.kernels.lay_out(matrix, weights.dtype).map(self.keep_tensor)

    def report_packing(self) -> None:
        """Logs what --packed-scales has done, once the model is loaded."""
        if not self.storage.packed_scales or self.shard.rank:
            return
        if total := self._scale_layouts.total():
            logger.info(
                "packed the scales of %d of %d matrices", self._scale_layouts["offsets"], total
            )
        else:
            logger.warning("--packed-scales has no effect, since no weights are mxfp4")

    def keep_tensor(self, tensor: Tensor) -> Tensor:
        self.kept_bytes += tensor.nbytes
        return self.storage.keep(tensor)

    def _require_alike(self, projections: Sequence[Projection]) -> None:
        kinds = {self.is_quantized(each.name): each.name for each in projections}
        if len(kinds) > 1 and self.has(kinds[True]):
            raise StartupError(
                f"{kinds[True]} is quantized and {kinds[False]} is not, but they run as one matrix"
            )

    def _codes(self, projection: Projection) -> QuantizedValues:
        assert self.scheme is not None
        if self._checkpoint:
            return _regroup(Reader(self._checkpoint, self.scheme, projection).read(), projection)
        # Whole groups are read, so that the values do not depend on where the ranks are cut.
        columns, inputs = projection.columns, projection.shape[-1]
        size = self.scheme.group_size or inputs
        groups = covering(columns, size)
        whole_groups = slice(groups.start * size, min(groups.stop * size, inputs))
        codes = quantize(self.plain(replace(projection, columns=whole_groups)), self.scheme)
        ours = codes.codes.narrow(1, columns.start % size, width(columns))
        return _regroup(replace(codes, codes=ours), projection)


def _regroup(codes: QuantizedValues, projection: Projection) -> QuantizedValues:
    """Where a rank's columns start inside a group, smaller groups repeat the same scales."""
    start, inputs = projection.columns.start, width(projection.columns)
    if codes.scales.shape[1] == 1:
        return replace(codes, group_size=padded(inputs))
    size = math.gcd(codes.group_size, start)
    if size % GROUP_UNIT:
        raise StartupError(
            f"this --tensor-parallel-size cuts a group of {projection.name} at input {start}, "
            f"which is not a multiple of {GROUP_UNIT}"
        )
    firsts = torch.arange(0, inputs, size, device=codes.codes.device)
    groups = (firsts + start % codes.group_size) // codes.group_size
    zeros = None if codes.zeros is None else codes.zeros[:, groups]
    return replace(codes, group_size=size, scales=codes.scales[:, groups], zeros=zeros)
