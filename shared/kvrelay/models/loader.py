"""From a model's projections to the matrices that a rank holds, plain or quantized."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.errors import StartupError
from kvrelay.models.codes import Codes, quantize, to_matrix
from kvrelay.models.config import ModelConfig
from kvrelay.models.formats import Projection, Reader, covering, spellings
from kvrelay.models.schemes import GROUP_UNIT
from kvrelay.models.shard import width
from kvrelay.models.storage import Storage
from kvrelay.models.weights import Checkpoint, Weights, load_part
from kvrelay_kernels import Kernels, twins
from kvrelay_kernels.matrix import Matrix, pack_scales, padded
from kvrelay_kernels.twins.gemm import dequantize


class Loader:
    def __init__(self, config: ModelConfig, weights: Weights, storage: Storage) -> None:
        self.weights, self.storage = weights, storage
        self.scheme = config.scheme_with(storage.quantization)
        # Random weights stand in for a quantized checkpoint by being quantized as they load.
        self._checkpoint = weights if config.scheme and isinstance(weights, Checkpoint) else None

    def has(self, name: str) -> bool:
        return any(each in self.weights for each in spellings(name))

    def is_quantized(self, name: str) -> bool:
        """A checkpoint may leave any layer plain."""
        if self._checkpoint:
            return not self._checkpoint.is_plain(name)
        return self.scheme is not None

    def plain(self, projection: Projection) -> Tensor:
        """Whatever the file holds: routers and output heads are never kept quantized."""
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

    def fused(self, projections: Sequence[Projection]) -> tuple[Matrix, Tensor | None]:
        """A stack of one, and the order in which it takes its inputs, if not their own."""
        self._require_alike(projections)
        if not self.is_quantized(projections[0].name):
            return Matrix.plain(torch.cat(list(map(self.plain, projections)))[None]), None
        parts = list(map(self._codes, projections))
        if len({None if part.order is None else tuple(part.order.tolist()) for part in parts}) > 1:
            names = " and ".join(each.name for each in projections)
            raise StartupError(f"{names} run as one matrix, but their activation orders differ")
        dtype = self._checkpoint.dtype if self._checkpoint else parts[0].scales.dtype
        return to_matrix(parts, dtype), parts[0].order

    def stacked(self, experts: Sequence[Sequence[Projection]]) -> Matrix:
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
            for name, tensor in matrix.tensors.items():
                stack.tensors[name][index] = tensor[0]
        assert stack is not None
        return replace(stack, shape=(len(experts), *stack.shape[1:]))

    def keep(self, matrix: Matrix, kernels: Kernels = twins) -> Matrix:
        matrix = pack_scales(matrix) if self.storage.packed_scales else matrix
        # Only plain values and int4's scales have the activations' dtype, or depend on it.
        typed = matrix.scales if matrix.format == "int4" else matrix.values
        assert typed is not None
        return kernels.lay_out(matrix, typed.dtype).map(self.storage.keep)

    def _require_alike(self, projections: Sequence[Projection]) -> None:
        kinds = {self.is_quantized(each.name): each.name for each in projections}
        if len(kinds) > 1 and self.has(kinds[True]):
            raise StartupError(
                f"{kinds[True]} is quantized and {kinds[False]} is not, but they run as one matrix"
            )

    def _codes(self, projection: Projection) -> Codes:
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


def _regroup(codes: Codes, projection: Projection) -> Codes:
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
