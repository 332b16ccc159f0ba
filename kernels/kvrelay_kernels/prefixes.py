"""Finds what the sequences of a step share. A shared prefix shows as equal leading page ids."""

from bisect import bisect_left

PAGE_ID_BYTES = 4


def common_pages(ours: bytes, theirs: bytes) -> int:
    """How many leading int32 page ids are equal. They come as bytes, which compare fastest."""
    most = min(len(ours), len(theirs)) // PAGE_ID_BYTES
    ends = range(PAGE_ID_BYTES, (most + 1) * PAGE_ID_BYTES, PAGE_ID_BYTES)
    return bisect_left(ends, True, key=lambda end: ours[:end] != theirs[:end])
