"""The radix tree as it is drawn: trails merged where they agree, and cut where nobody holds them.

The work goes with the number of trails and of nodes drawn, and not with the size of the cache.
"""

import heapq
import secrets
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Sequence
from hashlib import blake2b
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from kvrelay.kvcache.hashing import count_held
from kvrelay.protocol.messages import Role
from kvrelay_gateway.dashboard.trails import Trail
from kvrelay_gateway.scheduling.workers import WorkerView

MAX_LEAVES = 14
MAX_DEPTH = 8
MAX_CHILDREN = 6  # so that one wide fan leaves room for the other prefixes
MAX_HOLDERS = 4  # listed for each role
# A page's hash would let its reader test guesses at the prompt, so the feed has only stand-ins.
_ID_KEY = secrets.token_bytes(16)


class Holder(Struct):
    id: str
    role: Role
    tokens: int  # from the node's start


class Node(Struct, kw_only=True):
    """A run of pages with no branch inside it."""

    id: str
    tokens: int = 0
    requests: int = 0  # that went through it
    running: int = 0
    holders: list[Holder] = []
    num_holders: int = 0
    children: "list[Node]" = []
    hidden_children: int = 0


class _Path(NamedTuple):
    """A trail, as far as it is held."""

    age: int  # lower is older
    end: int
    trail: Trail


class _Branch(NamedTuple):
    """This branch may be drawn. The way to the newest trail goes first, and then the most used."""

    rank: tuple[bool, int, int, int]
    parent: Node
    start: int
    depth: int
    paths: list[_Path]
    holders: Sequence[WorkerView]  # of all that is before `start`


def draw_tree(
    trails: list[Trail], held: Container[bytes], workers: Sequence[WorkerView], page_size: int
) -> Node:
    """Returns the root, which has no tokens."""
    ends = (_held_pages(trail.names, held) for trail in trails)
    paths = [_Path(age, end, trails[age]) for age, end in enumerate(ends) if end]
    root = Node(id="root", requests=sum(path.trail.requests for path in paths))
    frontier: list[_Branch] = []

    def fork(
        parent: Node, start: int, depth: int, through: list[_Path], holders: Sequence[WorkerView]
    ) -> None:
        groups = _by_page(through, start)
        parent.hidden_children = len(groups)
        for group in groups if depth < MAX_DEPTH else ():
            requests = sum(path.trail.requests for path in group)
            rank = (group[-1] is not paths[-1], -requests, -group[-1].age, depth)
            heapq.heappush(frontier, _Branch(rank, parent, start, depth, group, holders))

    fork(root, 0, 0, paths, workers)
    leaves = 1
    while frontier:
        _, parent, start, depth, through, holders = heapq.heappop(frontier)
        if parent.children:  # an only child takes no row of the picture
            if leaves == MAX_LEAVES or (depth and len(parent.children) == MAX_CHILDREN):
                continue
            leaves += 1
        run = _common_run(through, start)
        holders = [each for each in holders if run[0] in each.cached]
        node = _node(run, through, holders, page_size)
        parent.children.append(node)
        parent.hidden_children -= 1
        fork(node, start + len(run), depth + 1, through, holders)
    return root


def _held_pages(names: list[bytes], held: Container[bytes]) -> int:
    if not names or names[0] not in held:
        return 0
    return len(names) if names[-1] in held else count_held(names, held)


def _by_page(paths: list[_Path], page: int) -> list[list[_Path]]:
    """Groups the paths that go on to that page by its name."""
    groups = defaultdict(list)
    for path in paths:
        if path.end > page:
            groups[path.trail.names[page]].append(path)
    return list(groups.values())


def _common_run(paths: list[_Path], start: int) -> list[bytes]:
    """The names up to the first fork. Two trails that agree on a page agree on all before it."""
    longest = max(paths, key=attrgetter("end"))
    ours, end = longest.trail.names, longest.end
    for path in paths:
        theirs, both = path.trail.names, min(end, path.end)
        if theirs[both - 1] != ours[both - 1]:
            end = _fork(ours, theirs, start, both)
    return ours[start:end]


def _fork(ours: list[bytes], theirs: list[bytes], start: int, end: int) -> int:
    return bisect_left(range(end), True, start, key=lambda page: ours[page] != theirs[page])


def _node(run: list[bytes], paths: list[_Path], workers: list[WorkerView], page_size: int) -> Node:
    by_role: dict[Role, list[Holder]] = {"prefill": [], "decode": []}
    for worker in workers:
        info, tokens = worker.info, page_size * _held_pages(run, worker.cached)
        by_role[info.role].append(Holder(info.id, info.role, tokens))
    return Node(
        id=blake2b(run[0], key=_ID_KEY, digest_size=8).hexdigest(),
        tokens=page_size * len(run),
        requests=sum(path.trail.requests for path in paths),
        running=sum(path.trail.is_running for path in paths),
        holders=[
            holder
            for holders in by_role.values()
            for holder in heapq.nlargest(MAX_HOLDERS, holders, key=attrgetter("tokens"))
        ],
        num_holders=len(workers),
    )
