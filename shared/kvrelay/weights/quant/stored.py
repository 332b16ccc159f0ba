"""Reads a rank's part of one quantized projection, as each library lays it out on disk."""

import torch
from torch import Tensor

from kvrelay.config.quantization import QuantizationConfig
from kvrelay.errors import StartupError
from kvrelay.weights.checkpoint import Checkpoint
from kvrelay.weights.quant.values import QuantizedValues
from kvrelay.weights.shard import Projection, covering
from kvrelay_kernels.matrix import INT8_MIDDLE

SCALE_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e8m0fnu)
IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of a word's outputs


def spellings(name: str) -> tuple[str, ...]:
    """Returns what the tensor of a weight's values may be called."""
    return name, f"{name}_packed", f"{name.removesuffix('weight')}qweight"


class Reader:
    """Its result has the projection's own columns, and the scales of each group that they touch."""

    def __init__(
        self, checkpoint: Checkpoint, scheme: QuantizationConfig, projection: Projection
    ) -> None:
        if scheme.others:
            format = _stored_format(checkpoint, projection)
            scheme = next((each for each in scheme.others if each.format == format), scheme)
        self._checkpoint, self._scheme, self._projection = checkpoint, scheme, projection
        self._outputs, self._inputs = projection.shape[-2:]
        self._group_size = scheme.group_size or self._inputs

    def read(self) -> QuantizedValues:
        if self._scheme.format == "fp8":
            return self._fp8()
        if self._scheme.format == "nvfp4":
            return self._nvfp4()
        if self._scheme.format == "int8":
            return self._int8()
        if self._scheme.method in ("compressed-tensors", "mxfp4"):
            return self._compressed_tensors()
        return self._awq_or_gptq()

    def _fp8(self) -> QuantizedValues:
        name, scheme = self._projection.name, self._scheme
        codes = self._cells(name, (torch.float8_e4m3fn,)).view(torch.uint8)
        # Despite its name, the inverse scale is also what a code is multiplied by.
        is_inverse = scheme.method == "fp8" and (
            scheme.group_size or f"{name}_scale_inv" in self._checkpoint
        )
        scales = self._scales(f"{name}_scale_inv" if is_inverse else f"{name}_scale")
        return QuantizedValues("fp8", codes, self._group_size, scales)

    def _nvfp4(self) -> QuantizedValues:
        name, size, is_modelopt = (
            self._projection.name,
            self._group_size,
            self._scheme.method == "modelopt",
        )
        codes = self._along_inputs(name if is_modelopt else f"{name}_packed", torch.uint8)
        scales = self._cells(f"{name}_scale", (torch.float8_e4m3fn,), wide=size).view(torch.uint8)
        # ModelOpt stores the tensor's factor, and compressed-tensors what it divides by.
        whole = f"{name}_scale_2" if is_modelopt else f"{name}_global_scale"
        factor = self._cells(whole, SCALE_DTYPES, self._outputs, self._inputs).float().flatten()
        factors = (factor if is_modelopt else 1 / factor).expand(len(codes))
        return QuantizedValues("nvfp4", codes, size, scales, factors=factors)

    def _int8(self) -> QuantizedValues:
        name = self._projection.name
        if name in self._checkpoint:
            codes = self._cells(name, (torch.int8,)).view(torch.uint8) ^ INT8_MIDDLE
        else:  # Packed codes already count up from the middle.
            words = self._cells(f"{name}_packed", (torch.int32,), wide=4).contiguous()
            codes = _trim(words.view(torch.uint8), 1, self._projection.columns, 4)
        return self._integers(codes, self._scales(f"{name}_scale"), None, f"{name}_g_idx")

    def _compressed_tensors(self) -> QuantizedValues:
        name, size = self._projection.name, self._group_size
        if self._scheme.format == "mxfp4":
            codes = self._along_inputs(f"{name}_packed", torch.uint8)
            exponents = self._cells(f"{name}_scale", (torch.uint8,), wide=size)
            return QuantizedValues("mxfp4", codes, size, exponents)
        codes = self._along_inputs(f"{name}_packed", torch.int32)
        zeros = None
        if self._scheme.has_zeros:
            zeros = self._along_outputs(f"{name}_zero_point", size, IN_ORDER, is_transposed=False)
        return self._integers(codes, self._scales(f"{name}_scale"), zeros, f"{name}_g_idx")

    def _awq_or_gptq(self) -> QuantizedValues:
        stem, size = self._projection.name.removesuffix("weight"), self._group_size
        if self._scheme.method == "awq":
            codes = self._along_outputs(f"{stem}qweight", 1, AWQ_ORDER)
            zeros = self._along_outputs(f"{stem}qzeros", size, AWQ_ORDER)
        else:
            codes = self._along_inputs(f"{stem}qweight", torch.int32, is_transposed=True)
            zeros = self._along_outputs(f"{stem}qzeros", size, IN_ORDER)
        if self._scheme.method == "gptq":  # its first version stores one less
            zeros = (zeros + 1) & 15
        scales = self._scales(f"{stem}scales", is_transposed=True)
        return self._integers(codes, scales, zeros, f"{stem}g_idx")

    def _integers(
        self, codes: Tensor, scales: Tensor, zeros: Tensor | None, g_idx: str
    ) -> QuantizedValues:
        """With activation order, `g_idx` scatters each group's inputs. Sorting gathers them."""
        order = None
        if g_idx in self._checkpoint:
            stored = self._checkpoint.stored(g_idx, (self._inputs,), (torch.int32, torch.int64))
            groups, places = stored.long().sort(stable=True)
            if not torch.equal(groups, torch.arange(self._inputs) // self._group_size):
                raise StartupError(f"tensor {g_idx} does not make groups of {self._group_size}")
            if not torch.equal(groups, stored.long()):
                if codes.shape[1] < self._inputs:
                    raise StartupError(
                        f"tensor {g_idx} scatters each group over all inputs (activation order), "
                        "so --tensor-parallel-size must be 1"
                    )
                order = places.to(codes.device)
                codes = codes[:, order]
        return QuantizedValues(self._scheme.format, codes, self._group_size, scales, zeros, order)

    def _scales(self, name: str, *, is_transposed: bool = False) -> Tensor:
        tall = self._scheme.group_outputs or self._outputs
        cells = self._cells(name, SCALE_DTYPES, tall, self._group_size, is_transposed).float()
        return _trim(cells.repeat_interleave(tall, 0), 0, self._projection.rows, tall)

    def _along_inputs(self, name: str, dtype: torch.dtype, is_transposed: bool = False) -> Tensor:
        count = 2 * dtype.itemsize
        words = self._cells(name, (dtype,), 1, count, is_transposed)
        return _trim(_nibbles(words).flatten(1), 1, self._projection.columns, count)

    def _along_outputs(
        self, name: str, wide: int, order: tuple[int, ...], is_transposed: bool = True
    ) -> Tensor:
        words = self._cells(name, (torch.int32,), len(order), wide, is_transposed)
        nibbles = _nibbles(words)[..., list(order)].transpose(1, 2).flatten(0, 1)
        return _trim(nibbles, 0, self._projection.rows, len(order))

    def _cells(
        self,
        name: str,
        dtypes: tuple[torch.dtype, ...],
        tall: int = 1,
        wide: int = 1,
        is_transposed: bool = False,
    ) -> Tensor:
        """Reads the projection's part of a tensor whose cells each cover `tall` by `wide`."""
        projection = self._projection
        shape = -(-self._outputs // tall), -(-self._inputs // wide)
        stored_shape = projection.shape[:-2] + (shape[::-1] if is_transposed else shape)
        tensor = self._checkpoint.stored(name, stored_shape, dtypes)
        tensor = tensor if projection.expert is None else tensor[projection.expert]
        tensor = tensor.T if is_transposed else tensor
        part = covering(projection.rows, tall), covering(projection.columns, wide)
        return tensor[part].to(self._checkpoint.device)


def _stored_format(checkpoint: Checkpoint, projection: Projection) -> str | None:
    name = projection.name
    if (tensor := checkpoint.peek(name)) is not None:
        return {torch.float8_e4m3fn: "fp8", torch.int8: "int8", torch.uint8: "nvfp4"}.get(
            tensor.dtype
        )
    if (tensor := checkpoint.peek(f"{name}_packed")) is None:
        return None
    if tensor.dtype == torch.uint8:
        return "nvfp4" if f"{name}_global_scale" in checkpoint else "mxfp4"
    return "int8" if 4 * tensor.shape[-1] >= projection.shape[-1] else "int4"


def _nibbles(words: Tensor) -> Tensor:
    """Returns each word's nibbles, lowest first, along a new last dimension."""
    octets = words.contiguous().flatten().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=1).view(*words.shape, 2 * words.itemsize)


def _trim(tensor: Tensor, dim: int, part: slice, size: int) -> Tensor:
    """Cuts the runs of `size` that cover `part` down to `part`."""
    return tensor.narrow(dim, part.start % size, part.stop - part.start)
