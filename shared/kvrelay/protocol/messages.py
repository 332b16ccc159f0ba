"""Every message between services.

worker  -> directory   Announce, again and again
gateway -> worker      Hello, once a connection; Booked or Refuse; Generate; Cancel; Flush
worker  -> gateway     Status, as a heartbeat; CacheChanges, unless Redis has them; Updates; Flush
gateway <-> worker     LoadAdapter, answered by AdapterLoaded; DropAdapter
worker <-> worker      Lane, on each connection
receiver -> sender     Fetch; SlotFreed; Ack; Busy; EndFetch
sender -> receiver     Pages, within Stripe or FrameReady; TileRows; Computing; Busy; FetchFailed
"""

from enum import IntEnum
from functools import cached_property
from hashlib import sha256
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.protocol.images import Images

# Change it whenever a message changes: peers of different versions then ignore each other.
VERSION = b"kvrelay/6\n"
MAX_FRAME_BYTES = 256 * 2**20

Role = Literal["prefill", "decode"]
WorkerState = Literal["starting", "ready", "draining"]
FinishReason = Literal["stop", "length"]
Pooling = Literal["lasttoken", "mean", "weightedmean"]  # as sentence-transformers names them
# Where a decode worker found a page: its pool, its host memory, its prefill worker, or a holder.
HitSource = Literal["local", "host", "prefill", "peer"]
Route = Literal["frames", "outbox"]  # by which KV travels: ZeroMQ, or shared memory
Index = Annotated[int, Meta(ge=0, le=2**31 - 1)]

# A routing id for a peer that dialled us; an endpoint for one that we dial.
Peer = bytes | str


class Fingerprint(Struct, frozen=True, dict=True):
    """A fingerprint is all that must be equal for two workers' pages to be interchangeable."""

    weights: str
    dtype: str
    page_size: int
    config: str = ""
    kv_dtype: str = "auto"
    version: str = ""  # the operator's label for the weights
    mtp: bool = False  # its pages hold the MTP layer's KV too

    @cached_property
    def name(self) -> str:
        """It is what replies call `system_fingerprint`."""
        return f"{self.version or 'fp'}-{sha256(_encoder.encode(self)).hexdigest()[:12]}"

    def differences(self, other: "Fingerprint") -> str:
        return ", ".join(
            f"{name} {getattr(self, name) or 'none'} against {getattr(other, name) or 'none'}"
            for name in self.__struct_fields__
            if getattr(self, name) != getattr(other, name)
        )


class Capacity(Struct, frozen=True):
    """It says what a worker can take on."""

    pages: int
    sequences: int
    step_tokens: int
    local_prefill_tokens: int
    host_pages: int = 0
    context_length: int = 2**31 - 1


class Load(Struct, frozen=True, array_like=True):
    """It is what gateways have booked on a worker."""

    sequences: int = 0
    pages: int = 0
    stream_pages: int = 0  # that a step reads, so a shared page counts once for each sequence
    backlog_tokens: int = 0


class Holder(Struct, frozen=True):
    """A worker that is thought to have a prompt's leading pages."""

    endpoint: str
    pages: Index


class Adapter(Struct, frozen=True):
    """A worker finds it under its own --lora-dir, or else by name among its --lora-modules."""

    name: str
    digest: str  # of its files
    path: str | None = None


class PageCounts(Struct, frozen=True):
    total: int = 0
    free: int = 0
    cached: int = 0
    pinned: int = 0


class ProcessorCall(Struct, frozen=True):
    name: str
    args_json: bytes = b"{}"


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It says how one choice is generated. Lengths count output tokens."""

    max_tokens: Index
    min_tokens: Index = 0
    seed: Annotated[int, Meta(ge=0)] = 0
    temperature: float = 0.0
    top_k: Index = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[Index, float] = {}
    stop_tokens: frozenset[Index] = frozenset()
    top_logprobs: Index | None = None  # None: no logprobs; 0: the chosen token's alone
    grammar: str | None = None  # in llguidance's form, and checked by the gateway
    grammar_trigger: str | None = None  # a regex; the grammar then holds only what follows a match
    processors: tuple[ProcessorCall, ...] = ()


class Logprob(Struct, frozen=True, array_like=True):
    """A token's log probability, and the likeliest (token, logprob) pairs in its place."""

    value: float
    top: list[tuple[int, float]]


class PromptReport(Struct, frozen=True):
    """It says where a prompt's KV came from."""

    cached_tokens: int
    transferred_tokens: int
    logprobs: list[Logprob] | None  # for positions `Generate.score_from` onward
    hit_tokens: dict[HitSource, int] = {}
    prefill: str | None = None  # endpoint of the prefill worker that pages came from
    embedding: bytes | None = None  # float32


class StagingAddress(Struct, frozen=True):
    place: str  # workers with the same one can map each other's staging buffers
    name: str
    nbytes: int


class Slot(Struct, frozen=True, array_like=True):
    """A slot is a frame's place in a staging buffer."""

    offset: Annotated[int, Meta(ge=0)]
    nbytes: Annotated[int, Meta(ge=0)]
    stamp: int


class Origin(IntEnum):
    SAMPLED = 0
    FORCED = 1
    DRAFTED = 2


class Update(Struct, array_like=True):
    """News of one sequence. The first carries `prompt`; the last has a reason or an error."""

    id: int
    tokens: list[int] = []
    steps: int = 0  # on this worker so far, like `preemptions`
    preemptions: int = 0
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    prompt: PromptReport | None = None
    error: str | None = None
    error_field: str | None = None  # of the request, if the error is the client's
    origins: list[Origin] = []  # of each token
    drafted: int = 0  # tokens in this step, accepted or not


class HubOrigin(Struct, frozen=True):
    """It says what a worker asked the hub for, and which commit that was at the time."""

    model: str
    revision: str | None
    version: str | None
    commit: str


class _Message(Struct, frozen=True, tag=True):
    pass


class Announce(_Message, frozen=True):
    id: str
    role: Role
    host: str
    pid: int
    endpoint: str
    metrics_url: str | None = None
    started_at: float = 0.0  # by its own wall clock
    origin: HubOrigin | None = None


class Hello(_Message, frozen=True):
    """Subscribes to a worker's status, and to its cache from a full listing onward."""


class Booked(_Message, frozen=True):
    """This gateway's part of the worker's load, which the worker passes on to the others."""

    load: Load


class Refuse(_Message, frozen=True):
    """This gateway will send the worker nothing."""

    reason: str


class Status(_Message, frozen=True):
    """A starting worker has no fingerprint or capacity yet."""

    state: WorkerState = "starting"
    running: int = 0
    pages: PageCounts = PageCounts()
    fingerprint: Fingerprint | None = None
    capacity: Capacity | None = None
    others: Load = Load()  # booked by gateways other than the one that is told
    busy_others: int = 0  # how many of those have booked anything
    processors: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()  # the digests of those on its device


class CacheChanges(_Message, frozen=True):
    """A listing replaces all that was known. Versions rise, so a late copy can be ignored."""

    stored: list[bytes]
    evicted: list[bytes]
    version: int = 0
    is_listing: bool = False


class Generate(_Message, frozen=True):
    """Starts one choice, or resumes it if `tokens` goes on past the prompt."""

    id: int
    root: bytes
    tokens: list[Index]
    prompt_len: Annotated[int, Meta(ge=1)]
    sampling: Sampling
    prefill: str | None = None  # endpoint of a worker that will compute what this one lacks
    score_from: Annotated[int, Meta(ge=1)] | None = None  # first prompt position to get a logprob
    holder: Holder | None = None  # is asked first
    prefill_holder: Holder | None = None  # whom the prefill worker should ask
    spare_prefill: str | None = None  # takes over if `prefill` fails
    request_id: str = ""
    images: Images = ()
    tenant: str = ""
    traceparent: str = ""  # in W3C's format
    branches: tuple[Index, ...] = ()  # lengths in pages, after which other prompts may part from it
    adapter: Adapter | None = None
    pooling: Pooling | None = None  # asks for the prompt's embedding


class Cancel(_Message, frozen=True):
    id: int


class Flush(_Message, frozen=True):
    """Asks a worker to forget every page that is not in use. It is sent back once that is done."""


class LoadAdapter(_Message, frozen=True):
    """Asks a worker to read an adapter now, as it otherwise would for the first request."""

    id: int
    adapter: Adapter


class AdapterLoaded(_Message, frozen=True):
    id: int
    error: str | None = None


class DropAdapter(_Message, frozen=True):
    adapter: Adapter


class Updates(_Message, frozen=True):
    updates: list[Update]


class Prompt(Struct, frozen=True):
    root: bytes
    tokens: list[Index]
    holder: Holder | None = None
    request_id: str = ""
    images: Images = ()  # with the pixels of those tiles whose pages are asked for
    tenant: str = ""
    traceparent: str = ""
    branches: tuple[Index, ...] = ()
    adapter: Adapter | None = None


class Fetch(_Message, frozen=True):
    """Asks for the pages `names[first_page:]`. The asker holds those before them.

    With `compute`, a prefill worker computes whichever of them it lacks. Without, the holder
    sends those that it has, and then `FetchFailed` if that was not all.
    """

    id: int
    fingerprint: Fingerprint
    names: list[bytes]
    first_page: Index
    compute: Prompt | None = None


class Pages(_Message, frozen=True):
    id: int
    first_page: int
    count: Annotated[int, Meta(ge=1)]
    cached_pages: int  # how many of the fetch's names nobody had to compute
    group: int = 0  # the cache group


class Lane(_Message, frozen=True):
    """This connection is one of a session's between two workers."""

    session: bytes
    index: int
    outbox: StagingAddress | None = None  # of the sender's staging buffer


class Stripe(_Message, frozen=True):
    """Part of a session's numbered frame. Its bytes follow, as a second ZeroMQ frame."""

    frame: int
    pages: Pages
    index: int
    count: int


class FrameReady(_Message, frozen=True):
    """A session's numbered frame waits in the sender's staging buffer."""

    frame: int
    pages: Pages
    berth: Slot


class SlotFreed(_Message, frozen=True):
    """The receiver has copied a frame out, so the sender may reuse its slot."""

    berth: Slot


class TileRows(_Message, frozen=True):
    """It holds what the vision tower made of a tile. It comes ahead of a fetch's last pages."""

    root: bytes
    digest: bytes
    rows: bytes


class Ack(_Message, frozen=True):
    """The receiver has written every page before `end_page`, so the holder may send more.

    The pages of a second cache group count on from the last of the others.
    """

    id: int
    end_page: int


class EndFetch(_Message, frozen=True):
    """The receiver has all its pages, or no longer wants them."""

    id: int


class Computing(_Message, frozen=True):
    """These fetches are not forgotten."""

    ids: list[int]


class Busy(_Message, frozen=True):
    """The sender is in a long step that is making progress, so its silence is no fault."""


class FetchFailed(_Message, frozen=True):
    id: int
    reason: str


class PeerGone(Struct, frozen=True):
    """It is never sent: the socket layer reports with it that a connection has ended."""


Message = (
    Announce
    | Hello
    | Booked
    | Refuse
    | Status
    | CacheChanges
    | Generate
    | Cancel
    | Flush
    | LoadAdapter
    | AdapterLoaded
    | DropAdapter
    | Updates
    | Fetch
    | Pages
    | Lane
    | Stripe
    | FrameReady
    | SlotFreed
    | TileRows
    | Ack
    | EndFetch
    | Computing
    | Busy
    | FetchFailed
)

_encoder = msgspec.msgpack.Encoder()
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def encode(message: Message) -> bytes:
    return VERSION + _encoder.encode(message)


def decode(frame: memoryview) -> Message:
    """Raises ValueError for anything but a well-typed message of this version."""
    if frame[: len(VERSION)] != VERSION:
        raise ValueError("not a message of this protocol version")
    try:
        return _decoder.decode(frame[len(VERSION) :])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error
