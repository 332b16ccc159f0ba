"""Finds what the sequences of a step share. A shared prefix shows as equal leading page ids.

Page ids come as the bytes of int32 arrays, since Python compares those fastest.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

PAGE_ID_BYTES = 4


class Run(NamedTuple):
    """Pages `begin` to `end` of each of `members`, which are the same pages for all of them."""

    members: list[int]
    begin: int
    end: int


def common_pages(ours: bytes, theirs: bytes) -> int:
    """Returns how many leading page ids are equal."""
    size = min(len(ours), len(theirs))
    difference = int.from_bytes(ours[:size]) ^ int.from_bytes(theirs[:size])
    return (8 * size - difference.bit_length()) // (8 * PAGE_ID_BYTES)


def shared_runs(
    pages: Mapping[int, bytes], min_pages: int, is_worthwhile: Callable[[Run], bool]
) -> list[Run]:
    """Returns the edges of the tree that `pages` form, each before those below it.

    An edge that is shorter than `min_pages`, or not worthwhile, becomes part of those below it.
    So the runs of any one member follow each other with no gap, from its first page on.
    """
    runs = []
    pending = [(list(pages), 0, min_pages)]  # members that may agree as far as `end`
    while pending:
        members, begin, end = pending.pop()
        last_page = slice((end - 1) * PAGE_ID_BYTES, end * PAGE_ID_BYTES)
        branches = defaultdict(list)
        for member in members:
            branches[pages[member][last_page]].append(member)
        for page, branch in branches.items():
            if len(branch) == 1 or not page:
                continue
            # What the first and last in sorted order have in common, all have.
            paths = [pages[member] for member in branch]
            run = Run(branch, begin, common_pages(min(paths), max(paths)))
            if run.end < end:
                continue  # one page with two different pasts: no radix tree gave these
            if is_worthwhile(run):
                runs.append(run)
                pending.append((branch, run.end, run.end + min_pages))
            else:
                pending.append((branch, begin, run.end + 1))
    return runs
