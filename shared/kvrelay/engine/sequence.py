"""A sequence is its tokens, and how many of them have KV."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from kvrelay.kvcache.hashing import page_hashes, token_array
from kvrelay.kvcache.radix import Lease
from kvrelay.protocol.images import Images, Tile, tiles_of, with_pixels
from kvrelay.protocol.messages import Adapter, HitSource, Holder, Peer


class Source(NamedTuple):
    """A worker to ask for pages: those that it holds, or with `computes`, all that are lacking."""

    peer: Peer
    end_page: int | None = None  # None: every page that can be reused
    computes: bool = False
    holder: Holder | None = None  # whom it should ask in turn


class Sequence:
    """Steps close the gap between `num_computed` and the end of `tokens`.

    Both count work that has been launched, finished or not. A token that the device is still
    sampling stands in `tokens` as a negative placeholder, after the `num_committed` real ones.
    """

    def __init__(
        self, root: bytes, tokens: Iterable[int], page_size: int, images: Images = ()
    ) -> None:
        self.root = root
        self.page_size = page_size
        self.tokens = token_array(tokens)
        self.images, self.tiles = images, list(tiles_of(images))
        self.num_committed = len(self.tokens)
        self.num_computed = 0
        self.lease: Lease | None = None  # while it is admitted
        self.request_id = ""  # for logs
        self.tenant = ""  # tenants share each step and the pool fairly
        self.adapter: Adapter | None = None
        self.sources: list[Source] = []  # to ask in this order; one that fails is struck off
        self.source: Peer | None = None  # the prefill worker that pages came from
        self.is_fetching = False
        self.fetch_end = 0  # in pages, while it is fetching
        self.branches: set[int] = set()  # lengths in pages, after which others may part from it
        self.cached_pages: int | None = None  # that no worker computed for this sequence
        self.hit_pages: Counter[HitSource] = Counter()  # the same, by where they were found
        self.fetched_pages = 0
        self.preemptions = 0
        self._names: list[bytes] = []

    @property
    def gap(self) -> int:
        """Tokens that the next steps must run."""
        return len(self.tokens) - self.num_computed

    @property
    def num_certain(self) -> int:
        """Counts the tokens that will neither be taken back nor have to be run again."""
        return self.num_committed

    @property
    def is_growing(self) -> bool:
        """Says whether more tokens will be appended."""
        return False

    @property
    def is_streaming(self) -> bool:
        """Says whether a client is waiting for its next token, and not for its first."""
        return False

    @property
    def names(self) -> list[bytes]:
        """Names of the full pages of committed tokens."""
        named = len(self._names) * self.page_size
        if self.num_committed - named >= self.page_size:
            parent = self._names[-1] if self._names else self.root
            unnamed = self.tokens[named : self.num_committed]
            self._names += page_hashes(parent, unnamed, self.page_size, self.images, named)
        return self._names

    @property
    def reusable_names(self) -> list[bytes]:
        """The pages that need not be computed here, if anyone has them."""
        return self.names

    def tiles_within(self, start: int, end: int) -> list[Tile]:
        """Returns those that have a token from `start` to `end`."""
        if not self.tiles or self.tiles[-1].end <= start:
            return []
        return [tile for tile in self.tiles if start < tile.end and tile.start < end]

    def images_to_compute(self, start: int, end: int) -> Images:
        """Returns enough to hash the tokens before `end`, and to run them from `start` on."""
        needed = {tile.start for tile in self.tiles_within(start, end)}
        begun = (image for image in self.images if image[0].start < end)
        return with_pixels(begun, lambda tile: tile.pixels if tile.start in needed else b"")
