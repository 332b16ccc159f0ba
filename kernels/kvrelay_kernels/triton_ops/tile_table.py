"""How the attention kernel is built for each GPU. `kvrelay bench kernels --sweep` prints rows."""

from functools import cache
from typing import NamedTuple

from triton.language.target_info import current_target


class Tuning(NamedTuple):
    keys: int  # taken at a time: a power of two from 16 to 128
    warps: int
    stages: int  # the depth of the pipeline of loads
    parts: int = 1  # This many programs divide a tile's rows, if one has no room for them all.


class Tunings(NamedTuple):
    short: Tuning
    long: Tuning


# These rows are for any other GPU from sm_80 on, so they fit the least shared memory, 99 KiB.
OTHER = 0

# By compute capability, bytes in an element of the queries, and the largest head size.
TABLE = {
    (90, 2, 64): Tunings(Tuning(64, 4, 4), Tuning(64, 8, 4)),
    (90, 2, 128): Tunings(Tuning(64, 4, 3), Tuning(64, 8, 3)),
    (90, 2, 256): Tunings(Tuning(32, 4, 3), Tuning(32, 8, 3)),
    (80, 2, 64): Tunings(Tuning(64, 4, 3), Tuning(64, 8, 3)),
    (80, 2, 128): Tunings(Tuning(64, 4, 3), Tuning(64, 8, 3)),
    (OTHER, 2, 64): Tunings(Tuning(64, 4, 3), Tuning(64, 8, 3)),
    (OTHER, 2, 128): Tunings(Tuning(64, 4, 2), Tuning(32, 8, 3)),
    (OTHER, 2, 256): Tunings(Tuning(32, 4, 2), Tuning(16, 8, 2)),
    (OTHER, 2, 512): Tunings(Tuning(16, 4, 2), Tuning(16, 8, 2, parts=4)),
    (OTHER, 4, 64): Tunings(Tuning(32, 4, 3), Tuning(32, 8, 2)),
    (OTHER, 4, 128): Tunings(Tuning(32, 4, 2), Tuning(16, 8, 2)),
    (OTHER, 4, 256): Tunings(Tuning(16, 4, 2), Tuning(16, 4, 1, parts=4)),
    (OTHER, 4, 512): Tunings(Tuning(16, 4, 1), Tuning(16, 4, 1, parts=8)),
}


def table_key(element_bytes: int, head_dim: int) -> tuple[int, int, int]:
    target = current_target()  # None in the interpreter
    size = next((size for size in (64, 128, 256) if head_dim <= size), 512)
    return target.arch if target else OTHER, element_bytes, size


def has_tensor_memory() -> bool:
    """On sm_100 and its family, the tensor cores keep their sums in a memory of their own.

    There Triton 3.6 rounds a float32 product to TF32 if an operand was loaded from a narrower type,
    even when asked for IEEE. It does so only with 64 rows or more, and with 4 or 8 warps.
    """
    target = current_target()
    return target is not None and target.arch // 10 in (10, 11)


@cache
def tunings_for(element_bytes: int, head_dim: int) -> Tunings:
    key = table_key(element_bytes, head_dim)
    tunings = TABLE.get(key) or TABLE[OTHER, *key[1:]]
    if element_bytes == 4 and has_tensor_memory():  # Programs of 32 rows keep all of float32.
        long = tunings.long._replace(warps=4, parts=max(4, tunings.long.parts))
        return tunings._replace(long=long)
    return tunings
