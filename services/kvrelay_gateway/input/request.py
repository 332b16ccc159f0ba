"""A request in no API's dialect. Each API parses its bodies into this."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from kvrelay.protocol.messages import Pooling
from kvrelay_gateway.input.messages import Conversation, ImageUrl
from kvrelay_gateway.input.structured.sources import GrammarSource

NonNegative = Annotated[int, Meta(ge=0)]
TokenLimit = Annotated[int, Meta(ge=-1)]  # -1 is none
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
StopString = Annotated[str, Meta(max_length=256)]


class ProcessorRequest(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=256)]
    args: dict[str, Any] | None = None


class SamplingParams(Struct, kw_only=True):
    """These apply to every choice. An API's body can inherit them, and so their limits."""

    max_tokens: TokenLimit | None = None  # None: as many as the context has room for
    min_tokens: NonNegative = 0
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Fraction = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Fraction = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[
        dict[str, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)
    ] = {}
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=32)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    allowed_token_ids: Annotated[tuple[int, ...], Meta(min_length=1, max_length=8192)] | None = None
    bad_words: Annotated[tuple[StopString, ...], Meta(max_length=256)] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31)] = 0
    service_tier: str | None = None  # of OpenAI's values, only "flex" changes anything
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None
    logits_processors: Annotated[tuple[ProcessorRequest, ...], Meta(max_length=8)] = ()


class Request(Struct, frozen=True, kw_only=True):
    id: str
    model: str | None
    stream: bool
    sampling: SamplingParams
    constraint: GrammarSource | None = None
    # Each is text or token ids, and gets `n` choices. After a conversation, it begins the reply.
    prompts: Sequence[str | list[int]] = ("",)
    conversation: Conversation | None = None
    is_chat: bool = False  # the reply is a turn of its own, and may hold reasoning and tool calls
    add_special_tokens: bool = True
    # Without a conversation, these are one list for all the prompts, or a list for each.
    images: Sequence[list[ImageUrl]] = ()
    echo: bool = False  # a choice's text begins with its prompt
    top_logprobs: int | None = None  # None: no logprobs; 0: the chosen token's alone
    score_from: int | None = None  # the first position of a prompt to report with its logprob
    # Each makes a prompt by following the only one, and is scored from where it differs from that.
    continuations: Sequence[str] = ()
    pooling: Pooling | None = None  # asks for each prompt's embedding, in place of a reply
    # The client's own names for the fields that an error may blame, where they are not these.
    field_names: Mapping[str, str] = {}
    encoder_bytes: int = 0  # that its encoder keeps of the body
