"""One pool of pages, shared by running sequences and by the radix tree of cached prefixes.

A page is always in exactly one place: the free list, the tree, or the private tail of one lease.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from kvrelay.kvcache.states import StateLease
from kvrelay.kvcache.windows import WindowLease
from kvrelay.protocol.messages import CacheChanges, PageCounts


@dataclass(eq=False, slots=True)
class _Node:
    """An edge of the tree: a run of pages with no branch inside it."""

    parent: "_Node | None"
    names: list[bytes]
    pages: list[int]
    pins: int = 0  # leases whose path includes this node
    children: "dict[bytes, _Node]" = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Lease:
    """A lease is a hold on pages: first a pinned path in the tree, then private pages."""

    _tip: _Node
    num_published: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    window: WindowLease | None = None  # its hold on the sliding layers' pages
    state: StateLease | None = None  # its hold on the recurrent layers' states


class RadixCache:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        # A stack. Runs go on it backwards, since attention on CPU need not copy pages in a row.
        self._free = list(reversed(range(num_pages)))
        self._root = _Node(None, [], [])
        # Least recently used first. A path is unpinned from its tip upward, so a node always
        # comes after its descendants, and the first node here is always a leaf.
        self._unpinned: OrderedDict[_Node, None] = OrderedDict()
        self._num_unpinned = 0
        self._changes: dict[bytes, bool] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + self._num_unpinned

    def counts(self) -> PageCounts:
        pinned = self.num_pages - self.num_available
        return PageCounts(self.num_pages, len(self._free), self._num_unpinned, pinned)

    def match(self, names: Sequence[bytes]) -> int:
        """Returns how many of the leading names are cached."""
        return sum(length for _, length in self._walk(self._root, names, 0))

    def reach(self, names: Sequence[bytes]) -> int:
        """Does the same, counting a lower tier if there is one."""
        return self.match(names)

    def acquire(self, names: Sequence[bytes]) -> Lease:
        """Pins the longest cached prefix of `names`."""
        lease = Lease(self._root)
        self.follow(lease, names)
        return lease

    def follow(self, lease: Lease, names: Sequence[bytes]) -> None:
        """Pins whatever more of `names` is cached by now, in place of any private copies."""
        for node, length in list(self._walk(lease._tip, names, lease.num_published)):
            if length < len(node.names):
                node = self._split(node, length)
            if node.pins == 0:
                self._unpinned.pop(node, None)  # a part just split off was never listed
                self._num_unpinned -= length
            node.pins += 1
            span = slice(lease.num_published, lease.num_published + length)
            self._free += reversed(lease.pages[span])
            lease.pages[span] = array("i", node.pages)
            lease._tip, lease.num_published = node, span.stop

    def grow(self, lease: Lease, count: int) -> None:
        """Adds private pages, evicting as needed. `count` must not exceed `num_available`."""
        while len(self._free) < count:
            self._evict(count - len(self._free))
        lease.pages.extend(self._free.pop() for _ in range(count))

    @contextmanager
    def sparing(self, names: Sequence[bytes]) -> Iterator[None]:
        """Keeps these pages in a lower tier, if there is one, whatever is evicted meanwhile."""
        yield

    def restore(self, lease: Lease, names: Sequence[bytes]) -> int:
        """Fills private pages from a lower tier, if there is one. Returns how many."""
        return 0

    def publish(self, lease: Lease, names: Sequence[bytes]) -> None:
        """Shares the lease's leading pages under `names`. An earlier copy of a page wins."""
        self.follow(lease, names)
        new = slice(lease.num_published, len(names))
        if new.start >= new.stop:
            return
        tip = lease._tip
        if tip is self._root or tip.pins > 1 or tip.children:
            lease._tip = tip.children[names[new.start]] = _Node(tip, [], [], pins=1)
        lease._tip.names += names[new]
        lease._tip.pages += lease.pages[new]
        lease.num_published = new.stop
        self._changes.update(dict.fromkeys(names[new], True))

    def release(self, lease: Lease) -> None:
        """Frees the private pages and unpins the rest. The lease is left empty."""
        self._free += reversed(lease.pages[lease.num_published :])
        node = lease._tip
        while node.parent is not None:
            node.pins -= 1
            if node.pins == 0:
                self._unpinned[node] = None
                self._num_unpinned += len(node.pages)
            node = node.parent
        lease._tip, lease.num_published = self._root, 0
        del lease.pages[:]

    def flush(self) -> None:
        """Evicts all that is not pinned."""
        while self._unpinned:
            self._evict(self.num_pages)

    def take_changes(self) -> CacheChanges | None:
        """The net change in cached names since the last call."""
        changes, self._changes = self._changes, {}
        if not changes:
            return None
        return CacheChanges(
            stored=[name for name, is_cached in changes.items() if is_cached],
            evicted=[name for name, is_cached in changes.items() if not is_cached],
        )

    def cached_names(self) -> list[bytes]:
        return list(self.cached_pages())

    def cached_pages(self) -> dict[bytes, int]:
        """Every name in the pool, with its page."""
        pages: dict[bytes, int] = {}
        nodes = [self._root]
        while nodes:
            node = nodes.pop()
            pages.update(zip(node.names, node.pages, strict=True))
            nodes += node.children.values()
        return pages

    @staticmethod
    def _walk(node: _Node, names: Sequence[bytes], depth: int) -> Iterator[tuple[_Node, int]]:
        """Yields each node below `node` on the way along `names`, and how much of it matches."""
        while depth < len(names) and (child := node.children.get(names[depth])):
            length = _common_length(child.names, names[depth : depth + len(child.names)])
            yield child, length
            if length < len(child.names):
                return
            node, depth = child, depth + length

    @staticmethod
    def _split(node: _Node, length: int) -> _Node:
        """Cuts a node in two and returns the new upper part; leases keep their tips."""
        assert node.parent is not None
        upper = _Node(node.parent, node.names[:length], node.pages[:length], node.pins)
        node.parent.children[upper.names[0]] = upper
        del node.names[:length], node.pages[:length]
        upper.children[node.names[0]] = node
        node.parent = upper
        return upper

    def _evict(self, wanted: int) -> None:
        """Frees up to `wanted` pages from the end of the least recently used leaf."""
        leaf = next(iter(self._unpinned))
        assert leaf.parent is not None
        keep = max(0, len(leaf.names) - wanted)
        if keep == 0:
            del self._unpinned[leaf], leaf.parent.children[leaf.names[0]]
        self._on_evict(leaf.names[keep:], leaf.pages[keep:])
        self._free += reversed(leaf.pages[keep:])
        self._num_unpinned -= len(leaf.pages) - keep
        del leaf.names[keep:], leaf.pages[keep:]

    def _on_evict(self, names: list[bytes], pages: list[int]) -> None:
        self._changes.update(dict.fromkeys(names, False))


def _common_length(ours: Sequence[bytes], theirs: Sequence[bytes]) -> int:
    # Names are chained: once two paths differ they differ ever after, so bisection finds where.
    return bisect_left(range(len(theirs)), True, key=lambda index: ours[index] != theirs[index])
