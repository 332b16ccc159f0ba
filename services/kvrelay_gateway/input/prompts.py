"""Prompts as clients give them (text, token ids or messages), as checked token ids."""

from array import array
from collections.abc import Collection, Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Any

import numpy as np

from kvrelay.config.model import ModelInfo
from kvrelay.kvcache.hashing import Tokens, common_length
from kvrelay.protocol.images import Images
from kvrelay_gateway import limits
from kvrelay_gateway.errors import bad_field, too_long
from kvrelay_gateway.formats.conversation import ChatFormat
from kvrelay_gateway.formats.tokenizer import ModelTokenizer
from kvrelay_gateway.input.images.reader import ImageReader, place_pictures
from kvrelay_gateway.input.messages import Conversation, images_in
from kvrelay_gateway.input.request import Request
from kvrelay_gateway.input.templating import template_messages, template_variables, text_of
from kvrelay_gateway.input.tools import shown_tools

MIXED = "mixes token ids with whole prompts"


@dataclass
class Prompt:
    tokens: list[int]
    packed: Tokens  # the same again, since checking them makes this anyway
    images: Images = ()
    echo: str | None = None  # the text to send back before the reply
    score_from: int | None = None  # the first position to report with its logprob


def split_prompts(given: str | list[Any], field: str = "prompt") -> list[str | list[int]]:
    """A list that starts with a token id is taken for one prompt, and later checked as one."""
    if isinstance(given, str) or not given or isinstance(given[0], int):
        return [given]
    if int in map(type, given):
        raise bad_field(field, MIXED)
    return given


def check_token_ids(field: str, tokens: Collection[int], vocab_size: int) -> None:
    if tokens:
        _pack_checked(field, list(tokens), vocab_size)


def _pack_checked(field: str, tokens: list[int], vocab_size: int) -> Tokens:
    """Raises TypeError if some are not numbers."""
    with suppress(OverflowError):  # from an id that is negative, or huge
        # `fromlist` is faster than the constructor, and `argmax` than `max`.
        unsigned = array("I")
        unsigned.fromlist(tokens)
        if unsigned[np.asarray(unsigned).argmax()] < vocab_size:
            return array("i", unsigned.tobytes())
    token = min(tokens) if min(tokens) < 0 else max(tokens)
    raise bad_field(field, f"token id {token} is not in 0 to {vocab_size - 1}")


class PromptReader:
    def __init__(
        self,
        config: ModelInfo,
        tokenizer: ModelTokenizer,
        images: ImageReader,
        chat_format: ChatFormat,
    ) -> None:
        self._config, self._tokenizer, self._images = config, tokenizer, images
        self.chat_format = chat_format

    def read(self, request: Request, scope: Hashable) -> list[Prompt]:
        """`scope` is equal for requests that may share decoded images."""
        given: Iterable[str | list[int]] = request.prompts
        stem = None
        if (
            len(request.continuations or request.prompts) * request.sampling.n
            > limits.MAX_SEQUENCES
        ):
            raise bad_field("prompt", f"prompts times n may be at most {limits.MAX_SEQUENCES}")
        if request.continuations:
            (text,) = request.prompts
            assert isinstance(text, str)
            _check_repeated_text(text, request)
            stem = self._tokenize(text, request)
            given = (text + each for each in request.continuations)

        bare, total = [], 0
        for each in given:
            tokens = self._tokenize(each, request) if isinstance(each, str) else each
            bare.append(prompt := self._checked("prompt", tokens))
            if request.echo:
                prompt.echo = each if isinstance(each, str) else self._tokenizer.decode(each)
            # It is checked as it grows, since each may repeat a long text that the body holds once.
            total += len(tokens)
            _check_total(total, request)
        prompts = self._with_images(bare, request, scope)
        _check_total(sum(len(each.tokens) for each in prompts), request)

        for prompt, without_images in zip(prompts, bare, strict=True):
            if stem is not None:  # counted from the end, since images lengthen what comes before
                length = len(without_images.tokens)
                added = max(1, length - common_length(stem, without_images.tokens))
                prompt.score_from = len(prompt.tokens) - added
            elif request.score_from is not None and request.score_from < len(prompt.tokens):
                prompt.score_from = request.score_from
        return prompts

    def render(self, conversation: Conversation, limit: int, reply_start: str = "") -> list[int]:
        """Puts the messages through the model's template. They may come to more than `limit`."""
        messages, variables = template_messages(conversation), template_variables(conversation)
        messages, tools = self.chat_format.adapt(messages, shown_tools(conversation))
        opens_reply = conversation.add_generation_prompt
        if opens_reply is None:
            opens_reply = not conversation.continue_final_message
        return self._tokenizer.encode_chat(
            messages,
            variables,
            tools=tools,
            reply_start=reply_start,
            add_generation_prompt=opens_reply,
            continue_final_message=conversation.continue_final_message,
            limit=limit,
        )

    def _tokenize(self, text: str, request: Request) -> list[int]:
        limit, with_special = self._config.context_length, request.add_special_tokens
        if request.conversation:
            return self.render(request.conversation, limit, text)
        return self._tokenizer.encode(text, add_special_tokens=with_special, limit=limit)

    def _with_images(
        self, prompts: list[Prompt], request: Request, scope: Hashable
    ) -> list[Prompt]:
        """Without any images, image tokens are tokens like all others."""
        field, groups = "images", request.images
        if request.conversation:
            field, groups = "messages", [images_in(request.conversation.messages)]
        if not any(groups):
            return prompts
        pictures = iter(self._images.read(field, [*chain.from_iterable(groups)], scope))
        shares = [[*islice(pictures, len(group))] for group in groups]
        placed = []
        for prompt, share in zip(prompts, cycle(shares)):
            if share:
                tokens, images = place_pictures(
                    field, prompt.tokens, self._config.image_token, share
                )
                prompt = replace(self._checked(field, tokens), images=images, echo=prompt.echo)
            placed.append(prompt)
        return placed

    def _checked(self, field: str, tokens: list[int]) -> Prompt:
        if not tokens:
            raise bad_field(field, "must hold at least one token")
        if len(tokens) > self._config.context_length:
            raise too_long(field, len(tokens), self._config.context_length)
        try:
            return Prompt(tokens, _pack_checked(field, tokens, self._config.vocab_size))
        except TypeError as error:
            raise bad_field(field, MIXED) from error


def _check_repeated_text(text: str, request: Request) -> None:
    messages = request.conversation.messages if request.conversation else []
    chars = len(text) + sum(len(text_of(each)) for each in messages)
    if chars * len(request.continuations) > (limit := limits.MAX_TOTAL_PROMPT_CHARS):
        raise bad_field("continuations", f"times the prompt's characters may be at most {limit}")


def _check_total(prompt_tokens: int, request: Request) -> None:
    if prompt_tokens * request.sampling.n > (limit := limits.MAX_TOTAL_PROMPT_TOKENS):
        raise bad_field("prompt", f"prompt tokens times n may be at most {limit}")
