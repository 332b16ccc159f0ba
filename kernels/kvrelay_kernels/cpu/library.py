"""The compiled library's functions and structs, as the C sources declare them."""

import ctypes
from collections.abc import Sequence
from contextvars import ContextVar
from ctypes import c_bool, c_char_p, c_float, c_int, c_void_p
from functools import cache
from typing import Any

import torch

from kvrelay_kernels.cpu import build

# The values of `Format` in formats.h, by a tensor's dtype or a matrix's format.
FORMATS: dict[torch.dtype | str, int] = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float8_e4m3fn: 3,
    "fp8": 3,
    "int4": 4,
    "mxfp4": 5,
    "nvfp4": 5,
    "int8": 6,
}


def _fields(ints: str, pointers: str) -> list[tuple[str, type]]:
    return [(name, c_int) for name in ints.split()] + [(n, c_void_p) for n in pointers.split()]


class MatrixStruct(ctypes.Structure):
    _fields_ = _fields(
        "format scale_format experts outputs inputs group_size", "words scales zeros bases factors"
    )


class StepStruct(ctypes.Structure):
    _fields_ = _fields(
        "dtype kv_format tokens heads kv_heads head_dim pool_pages page_size is_by_head halves",
        "positions slots page_starts pages",
    )


class ActivationStruct(ctypes.Structure):
    _fields_ = tuple((name, c_float) for name in ("slope", "cubic", "limit", "shift"))


class MixtureStruct(ctypes.Structure):
    _fields_ = (
        *_fields("top_k normalize groups top_groups", "choice_bias scales gate_up_bias down_bias"),
        ("activation", ActivationStruct),
    )


class LoraStruct(ctypes.Structure):
    _fields_ = _fields("dtype parts inputs outputs max_rank", "down up ranks bounds")


class DeltaStruct(ctypes.Structure):
    _fields_ = (
        *_fields(
            "dtype spans key_heads group key_dim value_dim num_taps",
            "starts sources stops targets taps rates step_bias norm",
        ),
        ("eps", c_float),
    )


class _Argument(ctypes.Union):
    _fields_ = ("i", c_int), ("f", c_float), ("p", c_void_p)


class CallStruct(ctypes.Structure):
    _fields_ = ("op", c_int), ("arguments", _Argument * 9)


_MATRIX, _STEP = ctypes.POINTER(MatrixStruct), ctypes.POINTER(StepStruct)
_ACTIVATION, _MIXTURE = ctypes.POINTER(ActivationStruct), ctypes.POINTER(MixtureStruct)
# The ops of a forward pass come first, in the order of `Op` in replay.c.
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "embed": (c_bool, [c_int, _MATRIX, c_int, c_int, c_void_p, c_void_p]),
    "linear": (None, [c_int, _MATRIX, c_int, c_int, *[c_void_p] * 3]),
    "batched_linear": (None, [c_int, _MATRIX, c_int, c_int, c_void_p, c_void_p]),
    "mix_experts": (None, [c_int, _MATRIX, _MATRIX, c_int, c_int, _MIXTURE, *[c_void_p] * 3]),
    "add_rms_norm": (None, [*[c_int] * 4, c_float, *[c_void_p] * 5]),
    "activate": (None, [*[c_int] * 4, _ACTIVATION, c_void_p, c_void_p]),
    "rope_and_store": (None, [c_int, _STEP, c_float, c_int, c_int, *[c_void_p] * 5]),
    "paged_attention": (None, [c_int, _STEP, c_int, c_int, c_float, *[c_void_p] * 4]),
    "add_lora": (None, [c_int, ctypes.POINTER(LoraStruct), c_int, *[c_void_p] * 3]),
    "replay": (c_bool, [c_int, c_int, ctypes.POINTER(CallStruct)]),
    "gated_delta": (None, [c_int, ctypes.POINTER(DeltaStruct), *[c_void_p] * 4]),
    "copy_pages": (c_bool, [c_int, c_bool, *[c_int] * 6, *[c_void_p] * 3]),
    "sample": (None, [*[c_int] * 3, *[c_void_p] * 5]),
    "instructions": (c_char_p, []),
}
_OPS = list(_SIGNATURES)[: list(_SIGNATURES).index("replay")]

# While a forward pass is being recorded, this takes the calls in place of the library.
recorder: ContextVar[Any] = ContextVar("recorder", default=None)


def encode_call(op: str, arguments: Sequence[Any]) -> CallStruct:
    """`arguments` are those after the number of threads. The result only points to any struct."""
    call = CallStruct(_OPS.index(op))
    for slot, kind, value in zip(call.arguments, _SIGNATURES[op][1][1:], arguments, strict=False):
        if isinstance(value, ctypes.Structure):
            slot.p = ctypes.addressof(value)
        else:
            setattr(slot, "p" if kind is c_void_p else "f" if kind is c_float else "i", value)
    return call


def load(flags: Sequence[str]) -> ctypes.CDLL:
    """Raises BuildError."""
    library = build.load_library(flags)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def native() -> ctypes.CDLL:
    """Returns the library for this processor. Raises BuildError."""
    return recorder.get() or _built()


@cache
def _built() -> ctypes.CDLL:
    return load(build.native_flags())
