"""Prompts as clients give them (text, token ids or messages), as checked token ids."""

from array import array
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from kvrelay.models.config import ModelConfig
from kvrelay.protocol.images import Images
from kvrelay.radix.names import Tokens
from kvrelay_gateway.api import schema
from kvrelay_gateway.api.schema import (
    ChatBody,
    ChatMessage,
    CompletionBody,
    ContentPart,
    TokenizeBody,
)
from kvrelay_gateway.api.tools import past_call, shown_tools
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.images.reader import Picture, place_pictures
from kvrelay_gateway.text.conversation import Conversations
from kvrelay_gateway.text.tokenizer import IMAGE_MARK, ModelTokenizer

TOO_LONG = "context_length_exceeded"
MIXED = "mixes token ids with whole prompts"


class Prompt(NamedTuple):
    tokens: list[int]
    echo: str | None = None  # the text to send back before the reply
    score_from: int | None = None  # the first position to get a logprob
    images: Images = ()
    packed: "Tokens | None" = None  # `tokens` again, since checking them has made this anyway


def check_token_ids(field: str, tokens: Collection[int], vocab_size: int) -> None:
    if tokens:
        _pack_checked(field, tokens, vocab_size)


def _pack_checked(field: str, tokens: Collection[int], vocab_size: int) -> Tokens:
    with suppress(OverflowError):  # from an id that is negative, or huge
        if np.asarray(unsigned := array("I", tokens)).max() < vocab_size:
            return array("i", unsigned.tobytes())
    token = min(tokens) if min(tokens) < 0 else max(tokens)
    raise bad_field(field, f"token id {token} is not in 0 to {vocab_size - 1}")


class PromptReader:
    def __init__(self, config: ModelConfig, tokenizer: ModelTokenizer) -> None:
        self._config, self._tokenizer = config, tokenizer
        self.conversations = Conversations(tokenizer)

    def completion(self, body: CompletionBody) -> list[Prompt]:
        batch = _as_batch(body.prompt)
        if len(batch) * body.n > schema.MAX_SEQUENCES:
            raise bad_field("prompt", f"prompts times n may be at most {schema.MAX_SEQUENCES}")
        prompts = []
        for given in batch:
            if isinstance(given, str):
                self._check_chars("prompt", len(given))
                tokens = self._tokenizer.encode(given, add_special_tokens=body.add_special_tokens)
            else:
                tokens = given
            try:
                prompt = self._checked("prompt", tokens)
            except TypeError as error:
                raise bad_field("prompt", MIXED) from error
            echo = None
            if body.echo:
                echo = given if isinstance(given, str) else self._tokenizer.decode(given)
            is_scored = body.echo and body.logprobs is not None
            prompts.append(prompt._replace(echo=echo, score_from=1 if is_scored else None))
        return prompts

    def chat(self, body: ChatBody) -> Prompt:
        self._check_chars("messages", sum(len(_text_of(each)) for each in body.messages))
        return self._checked("messages", self.render(body))

    def with_pictures(self, field: str, prompt: Prompt, pictures: Sequence[Picture]) -> Prompt:
        """Without any, image tokens are tokens like all others."""
        if not pictures:
            return prompt
        tokens, images = place_pictures(field, prompt.tokens, self._config.image_token, pictures)
        packed = self._checked(field, tokens).packed
        return prompt._replace(tokens=tokens, images=images, packed=packed)

    def texts(self, texts: Iterable[str], chat: TokenizeBody | None, n: int) -> list[Prompt]:
        """Raw prompts, or with `chat`, starts of the reply to it."""
        prompts, total = [], 0
        for text in texts:
            prompts.append(self._checked("prompt", tokens := self.tokenize(text, chat)))
            # Checked as it goes, since each may repeat a long prompt that the body holds once.
            total += len(tokens) * n
            if len(prompts) * n > schema.MAX_SEQUENCES or total > schema.MAX_TOTAL_PROMPT_TOKENS:
                limits = f"{schema.MAX_SEQUENCES}, with {schema.MAX_TOTAL_PROMPT_TOKENS} tokens"
                raise bad_field("prompt", f"prompts times n may be at most {limits}")
        return prompts

    def tokenize(self, text: str, chat: TokenizeBody | None) -> list[int]:
        messages = chat.messages if chat else None
        self._check_chars("prompt", len(text) + sum(len(_text_of(each)) for each in messages or ()))
        return self.render(chat, text) if chat else self._tokenizer.encode(text)

    def render(self, body: ChatBody | TokenizeBody, reply_start: str = "") -> list[int]:
        """The messages through the model's template, whether or not they fit the context."""
        variables = body.chat_template_kwargs
        schema.check_depth("chat_template_kwargs", variables, schema.MAX_TEMPLATE_KWARGS_DEPTH)
        messages = [_for_template(message) for message in body.messages or ()]
        messages, tools = self.conversations.adapt(messages, shown_tools(body))
        opens_reply = body.add_generation_prompt
        if opens_reply is None:
            opens_reply = not body.continue_final_message
        return self._tokenizer.encode_chat(
            messages,
            variables,
            tools=tools,
            reply_start=reply_start,
            add_generation_prompt=opens_reply,
            continue_final_message=body.continue_final_message,
        )

    def _check_chars(self, field: str, count: int) -> None:
        """Refuses, without tokenizing it, text that no tokenization could fit."""
        if count > (context := self._config.context_length) * self._tokenizer.max_token_chars:
            problem = f"{count} characters cannot fit the context of {context} tokens"
            raise bad_field(field, problem, TOO_LONG)

    def _checked(self, field: str, tokens: list[int]) -> Prompt:
        if not tokens:
            raise bad_field(field, "must hold at least one token")
        if len(tokens) > (context := self._config.context_length):
            problem = f"{len(tokens)} tokens do not fit the context of {context} tokens"
            raise bad_field(field, problem, TOO_LONG)
        return Prompt(tokens, packed=_pack_checked(field, tokens, self._config.vocab_size))


def _as_batch(prompt: str | list[Any]) -> list[str | list[int]]:
    """A list that starts with a token id is taken for one prompt, and checked as one."""
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    if int in map(type, prompt):
        raise bad_field("prompt", MIXED)
    return prompt


def _for_template(message: ChatMessage) -> dict[str, Any]:
    role = "system" if message.role == "developer" else message.role
    optional = {
        "name": message.name,
        "tool_calls": [past_call(call) for call in message.tool_calls or ()],
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": role, "content": _text_of(message), **given}


def _text_of(message: ChatMessage) -> str:
    if message.content is None and message.role != "assistant":
        raise bad_field("messages", f"a {message.role} message needs content")
    if not isinstance(message.content, list):
        return message.content or ""
    return "".join(map(_text_of_part, message.content))


def _text_of_part(part: ContentPart) -> str:
    if part.type == "text" and part.text is not None:
        return part.text
    if part.type == "image_url" and part.image_url is not None:
        return IMAGE_MARK
    if part.type in ("text", "image_url"):
        raise bad_field("messages", f"a part of type {part.type} needs the field {part.type}")
    raise bad_field(
        "messages", f"only text and image_url parts are read, and not {part.type!r:.50}"
    )
