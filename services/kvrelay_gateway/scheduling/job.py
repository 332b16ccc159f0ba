"""One choice of one request: all that is needed to start it, or to resume it elsewhere."""

import itertools
from collections.abc import Container
from dataclasses import dataclass, field

from kvrelay.protocol.images import Images, SentPixels
from kvrelay.protocol.messages import Generate, Sampling
from kvrelay.protocol.sealing import sealed
from kvrelay.radix.names import Tokens, count_held, page_names, reusable_pages, token_array

# Room is booked this far ahead of a reply. Booking its whole limit would waste most of the pool,
# since replies mostly end long before; booking nothing would admit jobs only to preempt them.
LOOKAHEAD_TOKENS = 128

_ids = itertools.count()


@dataclass(eq=False, slots=True, kw_only=True)
class Job:
    prompt: Tokens
    root: bytes
    names: list[bytes]  # of the prompt's full pages
    page_size: int
    sampling: Sampling
    score_from: int | None = None
    priority: int = 0
    arrived_at: float = 0.0
    output: list[int] = field(default_factory=list)
    id: int = field(default_factory=lambda: next(_ids))
    request_id: str = ""
    is_suspect: bool = False  # of killing its workers
    images: Images = ()
    _output_names: list[bytes] = field(default_factory=list, init=False)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens

    @property
    def num_reusable(self) -> int:
        """How many of `names` a cache can spare this job."""
        return reusable_pages(self.score_from or len(self.prompt), self.page_size)

    @property
    def private_pages(self) -> int:
        """Pages beyond `names` that it has now, or soon will."""
        soon = min(self.length + LOOKAHEAD_TOKENS, self.max_length)
        return -(-soon // self.page_size) - len(self.names)

    def pages_in(self, held: Container[bytes]) -> int:
        """How many pages it would be spared by a cache that holds these names."""
        return min(count_held(self.names, held), self.num_reusable)

    def tokens_after(self, pages: int) -> int:
        return self.length - pages * self.page_size

    def output_names(self) -> list[bytes]:
        """Of the full pages that follow `names`."""
        known = self._output_names
        named = (len(self.names) + len(known)) * self.page_size
        parent = (known or self.names or [self.root])[-1]
        unnamed = self.prompt[named:] + token_array(self.output[max(0, named - len(self.prompt)) :])
        known += page_names(parent, unnamed, self.page_size, self.images, named)
        return known

    def message(
        self, prefill: str | None, sent: SentPixels | None = None, *, is_sealed: bool = False
    ) -> Generate:
        """With `sent`, which is its worker's, the message must then be sent.

        A sealed one is quicker to make and to send, and its tokens cannot be read.
        """
        tokens = self.prompt + token_array(self.output)
        return Generate(
            self.id,
            self.root,
            sealed(tokens) if is_sealed else tokens.tolist(),
            len(self.prompt),
            self.sampling,
            prefill,
            self.score_from,
            request_id=self.request_id,
            images=sent.shorten(self.root, self.images) if sent else self.images,
        )
