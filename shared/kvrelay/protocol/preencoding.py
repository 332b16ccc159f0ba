"""A prompt's tokens as MessagePack, made without a Python integer for each."""

from collections.abc import Sequence
from typing import cast

import msgspec
import numpy as np

_ARRAY_32, _UINT_32 = b"\xdd", 0xCE
_ITEM = np.dtype([("format", "u1"), ("value", ">u4")])


def preencoded(tokens: Sequence[int]) -> list[int]:
    """Stands for the list in a message that is only encoded. The receiver gets the list."""
    items = np.empty(len(tokens), _ITEM)
    items["format"], items["value"] = _UINT_32, np.asarray(tokens)
    return cast(list[int], msgspec.Raw(_ARRAY_32 + len(tokens).to_bytes(4) + items.tobytes()))
