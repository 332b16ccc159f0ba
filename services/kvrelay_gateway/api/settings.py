"""A request's settings, divided into the worker's (sampling) and the gateway's (text)."""

import secrets
from collections.abc import Collection
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from kvrelay.models.config import ModelConfig
from kvrelay.protocol.messages import ProcessorCall, Sampling
from kvrelay_gateway.api.prompts import check_token_ids
from kvrelay_gateway.api.schema import (
    MAX_PROCESSOR_ARGS_BYTES,
    MAX_TEMPLATE_KWARGS_DEPTH,
    ChatBody,
    CompletionBody,
    check_depth,
)
from kvrelay_gateway.choice import TextRules
from kvrelay_gateway.errors import bad_field

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's


def sampling_of_each_choice(
    body: ChatBody | CompletionBody, config: ModelConfig, eos_tokens: frozenset[int]
) -> list[Sampling]:
    """They differ only in seed. One is drawn if none was given, so that a stream can resume."""
    if body.best_of not in (None, body.n):
        raise bad_field("best_of", "not supported, unless it equals n")
    try:
        logit_bias = {int(token): bias for token, bias in body.logit_bias.items()}
    except ValueError as error:
        raise bad_field("logit_bias", "its keys must be token ids") from error
    check_token_ids("logit_bias", logit_bias, config.vocab_size)
    check_token_ids("stop_token_ids", body.stop_token_ids, config.vocab_size)
    sampling = Sampling(
        max_tokens=min(_max_tokens(body, config.context_length), config.context_length),
        min_tokens=min(body.min_tokens, config.context_length),
        temperature=body.temperature,
        top_k=body.top_k if 0 < body.top_k < config.vocab_size else 0,
        top_p=body.top_p,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=logit_bias,
        stop_tokens=frozenset(body.stop_token_ids).union(() if body.ignore_eos else eos_tokens),
        top_logprobs=_top_logprobs(body),
    )
    seed = secrets.randbits(64) if body.seed is None else body.seed
    digests = (sha256(f"{seed}/{choice}".encode()).digest() for choice in range(body.n))
    return [replace(sampling, seed=int.from_bytes(digest[:8])) for digest in digests]


def processor_calls(
    body: ChatBody | CompletionBody, offered: Collection[str]
) -> tuple[ProcessorCall, ...]:
    """Only a worker has the classes, so it is the one to check the arguments."""
    field, calls = "logits_processors", []
    for asked in body.logits_processors:
        if asked.name not in offered:
            names = ", ".join(sorted(offered))
            raise bad_field(field, f"{asked.name!r} is not registered; these are: {names}")
        check_depth(field, asked.args, MAX_TEMPLATE_KWARGS_DEPTH)
        calls.append(ProcessorCall(asked.name, msgspec.json.encode(asked.args or {})))
    if sum(len(call.args_json) for call in calls) > MAX_PROCESSOR_ARGS_BYTES:
        raise bad_field(field, f"their args may have at most {MAX_PROCESSOR_ARGS_BYTES} bytes")
    return tuple(calls)


def text_rules(body: ChatBody | CompletionBody) -> TextRules:
    return TextRules(
        stop=tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop)),
        keep_stop=body.include_stop_str_in_output,
        skip_special=body.skip_special_tokens,
        starts_text=isinstance(body, ChatBody) and not body.continue_final_message,
    )


def _max_tokens(body: ChatBody | CompletionBody, context_length: int) -> int:
    for limit in (body.max_completion_tokens, body.max_tokens):
        if limit is not None:
            if body.min_tokens > limit:
                raise bad_field("min_tokens", f"may not be more than max_tokens, which is {limit}")
            return limit
    if isinstance(body, ChatBody):
        return context_length
    return max(DEFAULT_COMPLETION_TOKENS, body.min_tokens)


def _top_logprobs(body: ChatBody | CompletionBody) -> int | None:
    if isinstance(body, CompletionBody):
        return body.logprobs
    if body.top_logprobs and not body.logprobs:
        raise bad_field("top_logprobs", "needs logprobs to be true")
    return body.top_logprobs if body.logprobs else None
