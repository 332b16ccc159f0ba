"""A job is one choice of one request, with all that the gateway knows of it.

That is enough to start it, or to resume it on another worker.
"""

import itertools
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from enum import Enum, auto

from kvrelay.kvcache.hashing import Tokens, count_held, page_hashes, reusable_pages, token_array
from kvrelay.protocol.images import Images, SentPixels
from kvrelay.protocol.messages import (
    Adapter,
    Fingerprint,
    Generate,
    Pooling,
    PromptReport,
    Sampling,
    Update,
)
from kvrelay.protocol.preencoding import preencoded
from kvrelay_gateway.errors import ApiError

# Room is booked this far ahead of a reply. Booking its whole limit would waste most of the pool,
# since replies mostly end long before; booking nothing would admit jobs only to preempt them.
LOOKAHEAD_TOKENS = 128

_ids = itertools.count()


def ignore_update(_: Update | ApiError) -> None:
    """It is the listener of a job that belongs to no reply."""


class JobState(Enum):
    """The dispatcher moves a job through these."""

    IDLE = auto()  # it has not been submitted, or has ended
    QUEUED = auto()
    INTERRUPTED = auto()  # it lost its worker or was preempted, and goes ahead of its queue
    STRANDED = auto()  # no decode worker with its version of the weights is ready
    PREFILLING = auto()  # it is on a decode worker, which has yet to report on its prompt
    DECODING = auto()


@dataclass(eq=False, slots=True)
class VersionPin:
    """A request's jobs share one, so that they all run on the same weights."""

    fingerprint: Fingerprint | None = None
    # It binds while this is not 0. It counts the jobs that run, or have given tokens.
    holders: int = 0


@dataclass(eq=False, slots=True, kw_only=True)
class Job:
    prompt: Tokens
    root: bytes
    names: list[bytes]  # the hashes of the prompt's full pages
    page_size: int
    sampling: Sampling
    score_from: int | None = None
    priority: int = 0
    tenant: str = ""
    can_wait: bool = False  # if so, later arrivals may overtake it for any length of time
    pin: VersionPin = field(default_factory=VersionPin)
    traceparent: str = ""
    images: Images = ()
    adapter: Adapter | None = None
    pooling: Pooling | None = None
    # For a model with recurrent layers, the lengths in pages after which others may part from it.
    branches: tuple[int, ...] | None = None
    id: int = field(default_factory=lambda: next(_ids))
    request_id: str = ""
    listener: Callable[[Update | ApiError], None] = ignore_update

    state: JobState = JobState.IDLE
    output: list[int] = field(default_factory=list)
    booked_private_pages: int = 0
    decode_worker: str | None = None
    prefill_worker: str | None = None
    report: PromptReport | None = None  # the first worker's
    last_updates: list[Update] = field(default_factory=list)  # from each worker that has run it
    drafted_tokens: int = 0

    preemptions: int = 0  # by the gateway; a worker counts its own
    resumes: int = 0
    fruitless_resumes: int = 0  # in a row, from workers that died before it got far
    output_at_dispatch: int = 0
    is_suspect: bool = False  # of killing its workers

    arrived_at: float = 0.0
    dispatched_at: float | None = None
    first_output_at: float = 0.0
    last_output_at: float | None = None

    num_reusable: int = field(init=False)  # the pages of `names` that a cache can spare this job
    _output_names: list[bytes] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._count_reusable()

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def max_length(self) -> int:
        return len(self.prompt) + self.sampling.max_tokens

    @property
    def private_pages(self) -> int:
        """Counts the pages beyond `names` that it has now, or soon will."""
        soon = min(self.length + LOOKAHEAD_TOKENS, self.max_length)
        return -(-soon // self.page_size) - len(self.names)

    def renew_id(self) -> None:
        """Updates that are on their way under the old id will then be ignored."""
        self.id = next(_ids)

    def end_scoring(self) -> None:
        """Its prompt's logprobs have come, so a worker that resumes it need not compute them."""
        self.score_from = None
        self._count_reusable()

    def pages_in(self, held: Container[bytes]) -> int:
        """Counts the pages that it would be spared by a cache that holds these hashes."""
        return min(count_held(self.names, held), self.num_reusable)

    def tokens_after(self, pages: int) -> int:
        return self.length - pages * self.page_size

    def output_names(self) -> list[bytes]:
        """Returns the hashes of the full pages that follow `names`."""
        known = self._output_names
        named = (len(self.names) + len(known)) * self.page_size
        if named + self.page_size > self.length:
            return known
        parent = (known or self.names or [self.root])[-1]
        unnamed = self.prompt[named:] + token_array(self.output[max(0, named - len(self.prompt)) :])
        known += page_hashes(parent, unnamed, self.page_size, self.images, named)
        return known

    def message(
        self, prefill: str | None, sent: SentPixels | None = None, *, is_preencoded: bool = False
    ) -> Generate:
        """With `sent`, which is its worker's, the message must then be sent.

        A pre-encoded one is quicker to make and to send, and its tokens cannot be read.
        """
        tokens = self.prompt + token_array(self.output)
        return Generate(
            self.id,
            self.root,
            preencoded(tokens) if is_preencoded else tokens.tolist(),
            len(self.prompt),
            self.sampling,
            prefill,
            self.score_from,
            request_id=self.request_id,
            images=sent.shorten(self.root, self.images) if sent else self.images,
            tenant=self.tenant,
            traceparent=self.traceparent,
            branches=self.branches or (),
            adapter=self.adapter,
            pooling=self.pooling,
        )

    def _count_reusable(self) -> None:
        pages = reusable_pages(self.score_from or len(self.prompt), self.page_size)
        self.num_reusable = pages if self.pooling in (None, "lasttoken") else 0
