"""From a request body to its choices: checked, templated, tokenized and named.

All of it takes time in proportion to the body, so it runs off the event loop.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvrelay.models.config import ModelConfig
from kvrelay.options import GatewayOptions
from kvrelay.protocol.messages import Sampling
from kvrelay.radix.names import page_names, root_name, token_array
from kvrelay_gateway.api import schema
from kvrelay_gateway.api.schema import (
    ChatBody,
    ChatMessage,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
)
from kvrelay_gateway.choice import Choice, TextRules
from kvrelay_gateway.cluster import ServedModel
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.text.tokenizer import ModelTokenizer

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
TOO_LONG = "context_length_exceeded"


@dataclass(frozen=True)
class Caller:
    served: ServedModel
    api_key: str | None


@dataclass(frozen=True)
class Order:
    """An accepted request, without the bulk of its body."""

    choices: list[Choice]
    choices_per_prompt: int
    is_chat: bool
    stream: bool
    include_usage: bool
    with_logprobs: bool
    with_token_ids: bool


class _Prompt(NamedTuple):
    tokens: list[int]
    echo: str | None = None


class Intake:
    def __init__(
        self, name: str, config: ModelConfig, tokenizer: ModelTokenizer, options: GatewayOptions
    ) -> None:
        self.name, self.tokenizer = name, tokenizer
        self.context_length = config.context_length
        self._vocab_size = config.vocab_size
        self._options = options
        # A chat model's end of turn is sometimes known only to its tokenizer.
        eos = {*config.eos_tokens, tokenizer.eos_token}
        self._eos = frozenset(id for id in eos if id is not None and id < config.vocab_size)

    def chat(self, raw: bytes, caller: Caller) -> Order:
        body = self._parse(raw, ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        top_logprobs = body.top_logprobs if body.logprobs else None
        return self._order(body, caller, [_Prompt(self._encode_chat(body))], top_logprobs)

    def completion(self, raw: bytes, caller: Caller) -> Order:
        body = self._parse(raw, CompletionBody)
        given = _split_prompts(body.prompt)
        if len(given) * body.n > schema.MAX_SEQUENCES:
            raise bad_field("prompt", f"prompts times n may be at most {schema.MAX_SEQUENCES}")
        prompts = [self._completion_prompt(body, each) for each in given]
        if body.echo and body.logprobs is not None:
            entries = sum(len(each.tokens) for each in prompts) * body.n * (body.logprobs + 1)
            if entries > (limit := schema.MAX_PROMPT_LOGPROBS):
                raise bad_field("echo", f"asks for {entries} prompt logprobs; the limit is {limit}")
        return self._order(body, caller, prompts, body.logprobs)

    def tokenize(self, raw: bytes) -> dict[str, Any]:
        body = self._parse(raw, TokenizeBody)
        if (body.prompt is None) == (body.messages is None):
            raise bad_field("prompt", "give either prompt or messages")
        if body.prompt is None:
            tokens = self._encode_chat(body)
        else:
            tokens = self.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self.context_length}

    def detokenize(self, raw: bytes) -> dict[str, Any]:
        tokens = self._parse(raw, DetokenizeBody).tokens
        self._check_tokens("tokens", tokens)
        return {"prompt": self.tokenizer.decode(tokens)}

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"model: {name!r:.200} is not served here; {self.name!r} is"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _parse(self, raw: bytes, kind: type[schema.B]) -> schema.B:
        body = schema.parse_body(raw, kind)
        self.check_model(body.model)
        return body

    def _completion_prompt(self, body: CompletionBody, given: str | list[int]) -> _Prompt:
        if isinstance(given, str):
            self._check_chars("prompt", len(given))
            tokens = self.tokenizer.encode(given, add_special_tokens=body.add_special_tokens)
            return _Prompt(tokens, given if body.echo else None)
        self._check_tokens("prompt", given)
        return _Prompt(given, self.tokenizer.decode(given) if body.echo else None)

    def _encode_chat(self, body: ChatBody | TokenizeBody) -> list[int]:
        messages = [_plain_message(message) for message in body.messages or ()]
        if isinstance(body, ChatBody):
            self._check_chars("messages", sum(len(message["content"]) for message in messages))
        if _is_deeper_than(limit := schema.MAX_TEMPLATE_KWARGS_DEPTH, body.chat_template_kwargs):
            raise bad_field("chat_template_kwargs", f"may nest at most {limit} deep")
        opens_reply = body.add_generation_prompt
        if opens_reply is None:
            opens_reply = not body.continue_final_message
        return self.tokenizer.encode_chat(
            messages,
            body.chat_template_kwargs,
            add_generation_prompt=opens_reply,
            continue_final_message=body.continue_final_message,
        )

    def _check_chars(self, field: str, count: int) -> None:
        """Refuses, without tokenizing it, text that no tokenization could fit."""
        if count > self.context_length * self.tokenizer.max_token_chars:
            problem = f"{count} characters cannot fit the context of {self.context_length} tokens"
            raise bad_field(field, problem, TOO_LONG)

    def _check_tokens(self, field: str, tokens: Collection[int]) -> None:
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < self._vocab_size:
                raise bad_field(field, f"token id {token} is not in 0 to {self._vocab_size - 1}")

    def _order(
        self,
        body: ChatBody | CompletionBody,
        caller: Caller,
        prompts: list[_Prompt],
        top_logprobs: int | None,
    ) -> Order:
        is_chat = isinstance(body, ChatBody)
        field = "messages" if is_chat else "prompt"
        if sum(len(each.tokens) for each in prompts) * body.n > schema.MAX_TOTAL_PROMPT_TOKENS:
            limit = schema.MAX_TOTAL_PROMPT_TOKENS
            raise bad_field(field, f"prompt tokens times n may be at most {limit}")
        if body.priority and self._options.scheduling_policy == "fcfs":
            raise bad_field("priority", "this server takes requests in order of arrival")
        sampling = self._sampling(body, top_logprobs)
        seed = secrets.randbits(64) if body.seed is None else body.seed
        rules = TextRules(
            stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
            keep_stop=body.include_stop_str_in_output,
            skip_special=body.skip_special_tokens,
            starts_text=is_chat and not getattr(body, "continue_final_message", False),
        )
        fingerprint = caller.served.fingerprint

        choices: list[Choice] = []
        for prompt in prompts:
            room = self._room_after(field, prompt.tokens, sampling, caller.served)
            # With caching off, a random root shares nothing, and all else works as ever.
            unshared = None if self._options.enable_prefix_caching else secrets.token_bytes(16)
            root = root_name(fingerprint, caller.api_key, body.cache_salt, unshared)
            tokens = token_array(prompt.tokens)
            names = page_names(root, tokens, fingerprint.page_size)
            for choice in range(body.n):
                job = Job(
                    prompt=tokens,
                    root=root,
                    names=names,
                    page_size=fingerprint.page_size,
                    sampling=replace(sampling, max_tokens=room, seed=_choice_seed(seed, choice)),
                    score_from=1 if prompt.echo is not None and top_logprobs is not None else None,
                    priority=body.priority,
                )
                choices.append(
                    Choice(len(choices), job, self.tokenizer.vocabulary, rules, prompt.echo)
                )
        return Order(
            choices,
            choices_per_prompt=body.n,
            is_chat=is_chat,
            stream=body.stream,
            include_usage=bool(body.stream_options and body.stream_options.include_usage),
            with_logprobs=top_logprobs is not None,
            with_token_ids=body.return_token_ids,
        )

    def _sampling(self, body: GenerationBody, top_logprobs: int | None) -> Sampling:
        if body.best_of not in (None, body.n):
            raise bad_field("best_of", "not supported, unless it equals n")
        limit = (
            body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        )
        if limit is None:
            default = (
                self.context_length if isinstance(body, ChatBody) else DEFAULT_COMPLETION_TOKENS
            )
            limit = max(default, body.min_tokens)
        if body.min_tokens > limit:
            raise bad_field("min_tokens", f"may not be more than max_tokens, which is {limit}")
        try:
            logit_bias = {int(token): bias for token, bias in body.logit_bias.items()}
        except ValueError as error:
            raise bad_field("logit_bias", "its keys must be token ids") from error
        self._check_tokens("logit_bias", logit_bias)
        self._check_tokens("stop_token_ids", body.stop_token_ids)
        return Sampling(
            max_tokens=min(limit, self.context_length),
            min_tokens=min(body.min_tokens, self.context_length),
            temperature=body.temperature,
            top_k=body.top_k if 0 < body.top_k < self._vocab_size else 0,
            top_p=body.top_p,
            min_p=body.min_p,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=body.repetition_penalty,
            logit_bias=logit_bias,
            stop_tokens=frozenset(body.stop_token_ids) | (set() if body.ignore_eos else self._eos),
            top_logprobs=top_logprobs,
        )

    def _room_after(
        self, field: str, prompt: list[int], sampling: Sampling, served: ServedModel
    ) -> int:
        """How many tokens may follow the prompt."""
        if not prompt:
            raise bad_field(field, "must hold at least one token")
        self._check_tokens(field, prompt)
        limit, what = min(
            (self.context_length, "the context"),
            (served.pool_tokens, "the KV pool (--max-total-tokens)"),
        )
        if len(prompt) + min(sampling.max_tokens, 1) > limit:
            problem = f"{len(prompt)} tokens and a reply do not fit {what} of {limit} tokens"
            raise bad_field(field, problem, TOO_LONG)
        return min(sampling.max_tokens, limit - len(prompt))


def _choice_seed(seed: int, choice: int) -> int:
    return int.from_bytes(sha256(f"{seed}/{choice}".encode()).digest()[:8])


def _is_deeper_than(depth: int, value: object) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper_than(depth - 1, item) for item in items)


def _split_prompts(prompt: str | list[Any]) -> list[str | list[int]]:
    kinds = {int} if isinstance(prompt, str) else set(map(type, prompt))
    if kinds <= {int}:
        return [prompt]
    if int in kinds:
        raise bad_field("prompt", "mixes token ids with whole prompts")
    return list(prompt)


def _plain_message(message: ChatMessage) -> dict[str, str]:
    if message.role == "tool" or message.tool_calls:
        raise bad_field("messages", "tool calls and their results are not supported by this server")
    content = message.content
    if content is None and message.role != "assistant":
        raise bad_field("messages", f"a {message.role} message needs content")
    if isinstance(content, list):
        for part in content:
            if part.type != "text" or part.text is None:
                raise bad_field("messages", f"a {part.type!r:.50} part has no text to read")
        content = "".join(part.text or "" for part in content)
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": content or ""} | (
        {"name": message.name} if message.name else {}
    )
