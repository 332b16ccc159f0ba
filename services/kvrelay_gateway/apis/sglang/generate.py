"""`/generate`. Each event of its stream holds all of a choice so far."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from kvrelay_gateway import limits
from kvrelay_gateway.apis.base import Api, Encoder, Json, new_request_id, sse_event
from kvrelay_gateway.apis.body import convert_fields, parse_body, pick
from kvrelay_gateway.apis.fields import GenerationFields
from kvrelay_gateway.errors import bad_field, renaming_fields
from kvrelay_gateway.formats.vocabulary import Vocabulary
from kvrelay_gateway.input.messages import Conversation, ImageUrl, Messages, as_image_url, images_in
from kvrelay_gateway.input.prompts import split_prompts
from kvrelay_gateway.input.request import Request, TopLogprobs
from kvrelay_gateway.output.events import Event, Finish, Start, Token, joined
from kvrelay_gateway.output.reply import Reply

DEFAULT_MAX_TOKENS = 128
# An event repeats all before it, so a long one waits until it has a new token for this many bytes.
# Otherwise a stream would grow with the square of its length.
BYTES_PER_NEW_TOKEN = 2**13
RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
Texts = Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_SEQUENCES)]
ImageEntries = Annotated[
    list[str | ImageUrl | list[str | ImageUrl] | None], Meta(max_length=limits.MAX_SEQUENCES)
]


class GenerateBody(Struct, kw_only=True):
    model: str | None = None
    lora_path: str | None = None  # which is an adapter's name
    text: str | Texts | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: str | ImageUrl | ImageEntries | None = None
    sampling_params: dict[str, Any] = {}
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] | None = None
    top_logprobs_num: TopLogprobs = 0
    return_text_in_logprobs: bool = False
    return_input_ids: bool = False
    priority: int = 0
    cache_salt: str | None = None
    service_tier: str | None = None
    # This field is kvrelay's. `text` then follows the messages as the start of the reply.
    messages: Messages | None = None
    continue_final_message: bool = False
    # So is this. Each follows the prompt, and is scored from its first token that differs.
    continuations: Texts | None = None

    @property
    def is_batch(self) -> bool:
        first_ids = self.input_ids[0] if self.input_ids else None
        return isinstance(self.text, list) or isinstance(first_ids, list)

    def image_groups(self) -> list[list[ImageUrl]]:
        """Returns a list for each entry of `image_data`. A batch has an entry for each prompt."""
        entries = self.image_data if isinstance(self.image_data, list) else [self.image_data]
        groups = (each if isinstance(each, list) else [each] for each in entries)
        return [[as_image_url(x) for x in group if x is not None] for group in groups]

    def image_urls(self) -> list[ImageUrl]:
        return [*images_in(self.messages), *chain.from_iterable(self.image_groups())]


class Generate(Api):
    def parse(self, raw: bytes, api_key: str | None) -> tuple[Request, Encoder]:
        body = parse_body(raw, GenerateBody, GenerateBody.image_urls)
        names = {ours: theirs for theirs, ours in RENAMED.items() if ours != "seed"}
        names["prompt"] = "input_ids" if body.input_ids else "text"
        names |= {"images": "image_data", "score_from": "return_logprob"}
        given = {RENAMED.get(k, k): v for k, v in body.sampling_params.items() if v is not None}
        with renaming_fields(names):
            given |= {"priority": body.priority, "cache_salt": body.cache_salt}
            given["service_tier"] = body.service_tier
            fields = convert_fields(given, GenerationFields)
            sampling, prompts = fields.sampling(DEFAULT_MAX_TOKENS), _prompts(body)
        start = body.logprob_start_len
        if start is None:  # a request that generates nothing can only mean the prompt's logprobs
            start = 0 if fields.max_tokens == 0 else -1
        request = Request(
            id=new_request_id("cmpl"),
            model=body.lora_path or body.model,
            stream=body.stream,
            sampling=sampling,
            constraint=fields.constraint(),
            prompts=prompts,
            conversation=pick(Conversation, body) if body.messages and not body.input_ids else None,
            images=_images(body, len(prompts)),
            top_logprobs=body.top_logprobs_num if body.return_logprob else None,
            score_from=start if body.return_logprob and start >= 0 else None,
            continuations=body.continuations or (),
            field_names=names,
        )
        return request, GenerateEncoder(body, sampling.n)


def _prompts(body: GenerateBody) -> Sequence[str | list[int]]:
    if (body.input_ids is None) == (body.text is None and body.messages is None):
        raise bad_field("text", "give either text or input_ids")
    if body.continuations and (
        body.input_ids is not None or isinstance(body.text, list) or not body.return_logprob
    ):
        raise bad_field("continuations", "need return_logprob, and one text or messages to follow")
    if body.input_ids is not None:
        return split_prompts(body.input_ids)
    return body.text if isinstance(body.text, list) else [body.text or ""]


def _images(body: GenerateBody, prompts: int) -> list[list[ImageUrl]]:
    if not any(groups := body.image_groups()):
        return []
    if body.messages is not None:
        raise bad_field("image_data", "cannot go with messages, whose images are image_url parts")
    if not (body.is_batch and isinstance(body.image_data, list)):
        return [body.image_urls()]
    if len(groups) != prompts:
        raise bad_field("image_data", f"has {len(groups)} entries for {prompts} prompts")
    return groups


class _JsonList:
    """Each item is encoded once, however many events repeat it."""

    def __init__(self) -> None:
        self._items = bytearray()  # each after a comma

    def extend(self, items: Sequence[object]) -> None:
        if items:
            self._items += b"," + msgspec.json.encode(items)[1:-1]

    def raw(self) -> msgspec.Raw:
        return msgspec.Raw(b"[" + self._items[1:] + b"]")


@dataclass
class _ChoiceSoFar:
    text: str = ""
    num_tokens: int = 0
    next_event_at: int = 0  # in tokens
    ids: _JsonList = field(default_factory=_JsonList)
    logprobs: defaultdict[str, _JsonList] = field(default_factory=lambda: defaultdict(_JsonList))


class GenerateEncoder(Encoder):
    def __init__(self, body: GenerateBody, n: int) -> None:
        self._is_batch = body.is_batch or bool(body.continuations) or n > 1
        self._is_stream, self._with_input_ids = body.stream, body.return_input_ids
        self._with_logprobs, self._with_top = body.return_logprob, body.top_logprobs_num > 0
        self._with_token_text = body.return_text_in_logprobs
        self._so_far: defaultdict[int, _ChoiceSoFar] = defaultdict(_ChoiceSoFar)

    def chunk(self, reply: Reply, index: int, events: list[Event]) -> bytes:
        so_far = self._extend(index, events, reply.vocabulary)
        if so_far.num_tokens < so_far.next_event_at and not isinstance(events[-1], Finish):
            return b""
        event = sse_event(self._describe(reply, index, so_far, events[-1]))
        so_far.next_event_at = so_far.num_tokens + len(event) // BYTES_PER_NEW_TOKEN
        return event

    def choice(self, reply: Reply, index: int, events: list[Event]) -> Json:
        so_far = self._extend(index, events, reply.vocabulary)
        return self._describe(reply, index, so_far, events[-1])

    def body(self, reply: Reply, choices: list[msgspec.Raw]) -> object:
        return choices if self._is_batch else choices[0]

    def _extend(self, index: int, events: list[Event], vocabulary: Vocabulary) -> _ChoiceSoFar:
        so_far, tokens = self._so_far[index], [x for x in events if isinstance(x, Token)]
        so_far.text += joined(events)
        so_far.num_tokens += len(tokens)
        so_far.ids.extend([token.id for token in tokens])
        if self._with_logprobs:
            if isinstance(events[0], Start):
                self._add_logprobs(so_far, "input", events[0].scored_prompt, vocabulary)
            self._add_logprobs(so_far, "output", tokens, vocabulary)
        if isinstance(events[-1], Finish):
            del self._so_far[index]
        return so_far

    def _describe(self, reply: Reply, index: int, so_far: _ChoiceSoFar, last: Event) -> Json:
        job = reply.jobs[index]
        assert job.report is not None
        meta: Json = {
            "id": reply.id,
            "finish_reason": {"type": last.reason} if isinstance(last, Finish) else None,
            "prompt_tokens": len(job.prompt),
            "completion_tokens": so_far.num_tokens,
            "cached_tokens": job.report.cached_tokens,
            "system_fingerprint": reply.fingerprint,
            **{name: entries.raw() for name, entries in so_far.logprobs.items()},
        }
        if reply.is_finished if self._is_stream else index == 0:
            meta["stats"] = reply.stats()
        choice: Json = {"text": so_far.text, "output_ids": so_far.ids.raw(), "meta_info": meta}
        if self._is_batch:
            choice["index"] = index
        if self._with_input_ids and isinstance(last, Finish):
            choice["input_ids"] = job.prompt.tolist()
        return choice

    def _add_logprobs(
        self, so_far: _ChoiceSoFar, side: str, tokens: list[Token], vocabulary: Vocabulary
    ) -> None:
        def entry(id: int, value: float | None) -> list[object]:
            return [value, id, vocabulary.label(id) if self._with_token_text else None]

        chosen = [entry(each.id, each.logprob.value if each.logprob else None) for each in tokens]
        so_far.logprobs[f"{side}_token_logprobs"].extend(chosen)
        if self._with_top:
            top = [x.logprob and [entry(*each) for each in x.logprob.top] for x in tokens]
            so_far.logprobs[f"{side}_top_logprobs"].extend(top)
