"""A layer's dense projections."""

import torch
from torch import Tensor

from kvrelay.models.formats import Projection
from kvrelay.models.loader import Loader
from kvrelay.models.storage import PLAIN, Storage
from kvrelay.models.weights import Weights, load_matrix, load_part
from kvrelay_kernels import Kernels, complete, twins
from kvrelay_kernels.matrix import Matrix


class Linear:
    """Projections of one input, given as {name: output width}, fused into one matrix.

    A rank has either some `rows` of each projection, or some `columns` of the input.
    """

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        outputs: dict[str, int],
        bias: bool,
        *,
        rows: list[slice] | None = None,
        columns: slice | None = None,
        storage: Storage = PLAIN,
        kernels: Kernels = twins,
    ) -> None:
        parts = _projections(inputs, outputs, rows, columns)
        loaded = [
            load_matrix(weights, each.name, *each.shape, part=(each.rows, each.columns))
            for each in parts
        ]
        fused, self._dtype = torch.cat([tensor for tensor, _ in loaded]), loaded[0][1]
        self._matrix = hold(fused, self._dtype, kernels, storage)
        self._linear = kernels.linear
        self.bias = _bias(weights, parts, storage) if bias else None
        self.nbytes = self._matrix.nbytes + count_bytes(self.bias)

    @property
    def weight(self) -> Tensor:
        return self._matrix.weights()[0].to(self._dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._linear(x, self._matrix, self.bias)


class QuantizedLinear:
    def __init__(
        self, loader: Loader, parts: list[Projection], bias: bool, kernels: Kernels
    ) -> None:
        matrix, order = loader.fused(parts)
        self.matrix = loader.keep(matrix, complete(kernels))
        self._order = None if order is None else loader.storage.keep(order)
        self.bias = _bias(loader.weights, parts, loader.storage) if bias else None
        self.nbytes = count_bytes(self.matrix, self._order, self.bias)
        self._multiply = kernels.quantized_matmul

    def __call__(self, x: Tensor) -> Tensor:
        if self._order is not None:
            x = x.index_select(1, self._order)
        product = self._multiply(x, self.matrix)
        return product if self.bias is None else product.add_(self.bias)


def load_linear(
    loader: Loader,
    kernels: Kernels,
    inputs: int,
    outputs: dict[str, int],
    bias: bool,
    *,
    rows: list[slice] | None = None,
    columns: slice | None = None,
) -> Linear | QuantizedLinear:
    parts, kernels = _projections(inputs, outputs, rows, columns), complete(kernels)
    if any(loader.is_quantized(part.name) for part in parts):
        return QuantizedLinear(loader, parts, bias, kernels)
    weights, storage = loader.weights, loader.storage
    return Linear(
        weights, inputs, outputs, bias, rows=rows, columns=columns, storage=storage, kernels=kernels
    )


def hold(weights: Tensor, dtype: torch.dtype, kernels: Kernels, storage: Storage) -> Matrix:
    """Lays out plain `[outputs, inputs]` weights for activations of `dtype`, and keeps them."""
    return kernels.lay_out(Matrix.plain(weights.contiguous()[None]), dtype).map(storage.keep)


def count_bytes(*held: object) -> int:
    return sum(getattr(each, "nbytes", 0) for each in held)


def _projections(
    inputs: int, outputs: dict[str, int], rows: list[slice] | None, columns: slice | None
) -> list[Projection]:
    rows = rows or [slice(0, count) for count in outputs.values()]
    return [
        Projection(f"{name}.weight", (count, inputs), part, columns or slice(0, inputs))
        for (name, count), part in zip(outputs.items(), rows, strict=True)
    ]


def _bias(weights: Weights, parts: list[Projection], storage: Storage) -> Tensor | None:
    """Every rank reads it, so that all come to one identity."""
    biases = [
        load_part(
            weights, each.name.removesuffix("weight") + "bias", each.shape[0], part=(each.rows,)
        )
        for each in parts
    ]
    # The ranks' outputs are summed, so only one of them adds the bias.
    return None if parts[0].columns.start else storage.keep(torch.cat(biases))
