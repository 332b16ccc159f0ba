"""From the body of `/generate` to an order."""

from dataclasses import dataclass
from itertools import chain, islice
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import replace

from kvrelay.radix.names import common_length
from kvrelay_gateway.api import schema
from kvrelay_gateway.api.intake import Caller, Intake, Order
from kvrelay_gateway.api.prompts import Prompt
from kvrelay_gateway.api.schema import (
    Body,
    CompletionBody,
    ImageUrl,
    Messages,
    TokenizeBody,
    TopLogprobs,
)
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.images.reader import Picture

DEFAULT_MAX_TOKENS = 128
RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
Texts = Annotated[list[str], Meta(min_length=1, max_length=schema.MAX_SEQUENCES)]
ImageEntries = Annotated[
    list[str | ImageUrl | list[str | ImageUrl] | None], Meta(max_length=schema.MAX_SEQUENCES)
]


class GenerateBody(Body, kw_only=True):
    text: str | Texts | None = None
    input_ids: list[int | list[int]] | None = None
    image_data: str | ImageUrl | ImageEntries | None = None
    sampling_params: dict[str, Any] = field(default_factory=dict)
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] | None = None
    top_logprobs_num: TopLogprobs = 0
    return_text_in_logprobs: bool = False
    return_input_ids: bool = False
    priority: int = 0
    cache_salt: str | None = None
    # Ours. `text` then follows the messages as the start of the reply.
    messages: Messages | None = None
    continue_final_message: bool = False
    # Ours. Each is added to the prompt, and scored from its first token that is not the prompt's.
    continuations: Texts | None = None

    @property
    def is_batch(self) -> bool:
        first_ids = self.input_ids[0] if self.input_ids else None
        return isinstance(self.text, list) or isinstance(first_ids, list)

    def image_groups(self) -> list[list[ImageUrl]]:
        """One for each entry of `image_data`, of which a batch has one for each prompt."""
        entries = self.image_data if isinstance(self.image_data, list) else [self.image_data]
        groups = (each if isinstance(each, list) else [each] for each in entries)
        return [[schema.as_image_url(x) for x in group if x is not None] for group in groups]

    def image_urls(self) -> list[ImageUrl]:
        return [*schema.images_in(self.messages), *chain.from_iterable(self.image_groups())]


@dataclass(frozen=True)
class GenerateOrder:
    order: Order
    is_batch: bool
    scored_from: list[int | None]  # of each choice's prompt
    with_top_logprobs: bool
    with_token_text: bool
    with_input_ids: bool


def take_generate(intake: Intake, raw: bytes, caller: Caller) -> GenerateOrder:
    body = schema.parse_body(raw, GenerateBody)
    intake.check_model(body.model)
    try:
        return _take(intake, body, caller)
    except ApiError as error:  # in the client's own names
        names = {ours: theirs for theirs, ours in RENAMED.items() if ours != "seed"}
        names["prompt"] = "input_ids" if body.input_ids else "text"
        if error.param not in names:
            raise
        problem = str(error).removeprefix(f"{error.param}: ")
        raise bad_field(names[error.param], problem, error.code) from error


def _take(intake: Intake, body: GenerateBody, caller: Caller) -> GenerateOrder:
    fields: dict[str, Any] = {"max_tokens": DEFAULT_MAX_TOKENS}
    fields |= {
        RENAMED.get(name, name): value
        for name, value in body.sampling_params.items()
        if value is not None
    }
    completion = schema.convert_fields(
        fields
        | {
            "prompt": "",
            "echo": False,
            "stream": body.stream,
            "logprobs": body.top_logprobs_num if body.return_logprob else None,
            "priority": body.priority,
            "cache_salt": body.cache_salt,
        },
        CompletionBody,
    )
    prompts, starts = _read_prompts(intake, body, completion, caller)
    scored = [
        prompt._replace(score_from=None if start is None else max(1, start))
        for prompt, start in zip(prompts, starts, strict=True)
    ]
    return GenerateOrder(
        intake.order(completion, caller, scored),
        is_batch=body.is_batch or bool(body.continuations) or completion.n > 1,
        scored_from=[start for start in starts for _ in range(completion.n)],
        with_top_logprobs=body.top_logprobs_num > 0,
        with_token_text=body.return_text_in_logprobs,
        with_input_ids=body.return_input_ids,
    )


def _read_prompts(
    intake: Intake, body: GenerateBody, completion: CompletionBody, caller: Caller
) -> tuple[list[Prompt], list[int | None]]:
    """Also returns the first position of each whose logprob is wanted."""
    if (body.input_ids is None) == (body.text is None and body.messages is None):
        raise bad_field("text", "give either text or input_ids")
    if body.continuations and (
        body.input_ids or isinstance(body.text, list) or not body.return_logprob
    ):
        raise bad_field("continuations", "need return_logprob, and one text or messages to follow")

    reader, own = intake.prompts, None
    if body.input_ids is not None:
        prompts = reader.completion(replace(completion, prompt=[*body.input_ids]))
    else:
        texts = body.text if isinstance(body.text, list) else [body.text or ""]
        chat = None
        if body.messages is not None:
            chat = TokenizeBody(
                messages=body.messages, continue_final_message=body.continue_final_message
            )
        if not body.continuations:
            prompts = reader.texts(texts, chat, completion.n)
        else:
            own = reader.tokenize(texts[0], chat)
            prompts = reader.texts(
                (texts[0] + each for each in body.continuations), chat, completion.n
            )

    bare = prompts
    prompts = _with_images(intake, body, bare, caller)
    if own is not None:  # counted from the end, since images have lengthened what comes before
        added = (len(each.tokens) - _first_difference(own, each.tokens) for each in bare)
        return prompts, [len(each.tokens) - n for each, n in zip(prompts, added, strict=True)]

    start = body.logprob_start_len
    if start is None:  # a request that generates nothing can only mean the prompt's logprobs
        start = 0 if completion.max_tokens == 0 else -1
    wants = body.return_logprob and start >= 0
    return prompts, [start if wants and start < len(each.tokens) else None for each in prompts]


def _with_images(
    intake: Intake, body: GenerateBody, prompts: list[Prompt], caller: Caller
) -> list[Prompt]:
    if not (urls := body.image_urls()):
        return prompts
    field, groups = "image_data" if body.messages is None else "messages", body.image_groups()
    if body.messages is not None and any(groups):
        raise bad_field("image_data", "cannot go with messages, whose images are image_url parts")
    is_shared = not (body.is_batch and isinstance(body.image_data, list) and any(groups))
    if not is_shared and len(groups) != len(prompts):
        raise bad_field(field, f"has {len(groups)} entries for {len(prompts)} prompts")
    pictures = intake.images.read(field, urls, intake.tenant(caller, body.cache_salt))
    in_turn = iter(pictures)
    shares: list[list[Picture]] = (
        [pictures] * len(prompts) if is_shared else [[*islice(in_turn, len(x))] for x in groups]
    )
    return [
        intake.prompts.with_pictures(field, *each) for each in zip(prompts, shares, strict=True)
    ]


def _first_difference(own: list[int], longer: list[int]) -> int:
    return min(common_length(own, longer), len(longer) - 1)
