"""Turns a request into the jobs that will answer it.

All of it takes time in proportion to the request, so it must be safe on any thread.
"""

import dataclasses
import secrets
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from hashlib import sha256

import msgspec
from msgspec.structs import replace

from kvrelay.config.model import ModelInfo
from kvrelay.kvcache.hashing import page_hashes, root_hash
from kvrelay.options import GatewayOptions
from kvrelay.protocol.messages import ProcessorCall, Sampling
from kvrelay.tokenizer import end_tokens
from kvrelay_gateway import limits
from kvrelay_gateway.cluster.jobs import ServedModel
from kvrelay_gateway.errors import ApiError, bad_field, renaming_fields
from kvrelay_gateway.formats.reasoning import Thinking
from kvrelay_gateway.formats.tokenizer import ModelTokenizer
from kvrelay_gateway.formats.tool_calls import CallRules
from kvrelay_gateway.input.images.reader import ImageReader
from kvrelay_gateway.input.messages import Conversation
from kvrelay_gateway.input.prompts import TOO_LONG, Prompt, PromptReader, check_token_ids
from kvrelay_gateway.input.request import Request, SamplingParams
from kvrelay_gateway.input.structured.sources import GrammarSource, frame_reply
from kvrelay_gateway.input.tools import plan_tools
from kvrelay_gateway.scheduling.job import Job

# Requests may share what is cached if their tenants are equal. None shares nothing.
Tenant = tuple[str | None, ...] | None


@dataclass(frozen=True)
class Caller:
    served: ServedModel
    api_key: str | None


@dataclass(frozen=True, kw_only=True)
class TextRules:
    """They say how a choice's tokens become its text."""

    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special: bool = True
    starts_text: bool = False  # a chat reply does; a completion continues its prompt
    thinking: Thinking | None = None  # None: reasoning is not looked for
    calls: CallRules | None = None
    echo: str | None = None  # the text to send back before the reply
    score_from: int | None = None  # the first position of the prompt to report with its logprob


@dataclass(frozen=True)
class ProcessedRequest:
    """It is an accepted request, without the bulk of its body."""

    id: str
    stream: bool
    jobs: list[Job]  # the choices of each prompt in turn
    choices_per_prompt: int
    rules: list[TextRules]  # for each prompt
    grammar: GrammarSource | None  # its jobs get it once it has been checked

    @property
    def may_be_refused(self) -> bool:
        """A worker alone can check a logits processor's arguments."""
        return bool(self.jobs[0].sampling.processors)

    def constrain(self, grammar: str) -> None:
        for job in self.jobs:
            job.sampling = replace(job.sampling, grammar=grammar)


class InputProcessor:
    def __init__(
        self, name: str, config: ModelInfo, tokenizer: ModelTokenizer, options: GatewayOptions
    ) -> None:
        self.name, self.config, self.tokenizer, self.options = name, config, tokenizer, options
        self.images = ImageReader(tokenizer.processor, options)
        self.prompts = PromptReader(config, tokenizer, self.images)
        self._eos = end_tokens(config, tokenizer.eos_token)

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"model: {name!r:.200} is not served here; {self.name!r} is"
            raise ApiError(404, message, param="model", code="model_not_found")

    def process(self, request: Request, caller: Caller) -> ProcessedRequest:
        self.check_model(request.model)
        with renaming_fields(request.field_names):
            return self._process(request, caller)

    def _process(self, request: Request, caller: Caller) -> ProcessedRequest:
        params, options = request.sampling, self.options
        if params.priority and options.scheduling_policy == "fcfs":
            raise bad_field("priority", "this server takes requests in order of arrival")
        samplings = self._sampling_of_each_choice(request, caller.served.processors)
        key = None if options.share_cache_between_keys else caller.api_key
        tenant = (key, params.cache_salt) if options.enable_prefix_caching else None
        prompts = self.prompts.read(request, tenant)
        _check_prompt_logprobs(request, prompts)

        grammar = request.constraint
        rules = TextRules(
            stop=tuple(
                filter(None, [params.stop] if isinstance(params.stop, str) else params.stop)
            ),
            keep_stop=params.include_stop_str_in_output,
            skip_special=params.skip_special_tokens,
        )
        if request.is_chat and request.conversation:
            grammar, rules = self._structure_chat(request.conversation, prompts[0], grammar, rules)
        return ProcessedRequest(
            request.id,
            request.stream,
            [
                job
                for each in prompts
                for job in self._jobs(request, each, samplings, caller, tenant)
            ],
            params.n,
            [dataclasses.replace(rules, echo=x.echo, score_from=x.score_from) for x in prompts],
            grammar,
        )

    def _sampling_of_each_choice(
        self, request: Request, offered: Collection[str]
    ) -> list[Sampling]:
        """They differ only in seed. One is drawn if none was given, so that a stream can resume."""
        params, vocab_size, context = (
            request.sampling,
            self.config.vocab_size,
            self.config.context_length,
        )
        try:
            logit_bias = {int(token): bias for token, bias in params.logit_bias.items()}
        except ValueError as error:
            raise bad_field("logit_bias", "its keys must be token ids") from error
        check_token_ids("logit_bias", logit_bias, vocab_size)
        check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
        sampling = Sampling(
            max_tokens=context if params.max_tokens is None else min(params.max_tokens, context),
            min_tokens=min(params.min_tokens, context),
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=logit_bias,
            stop_tokens=frozenset(params.stop_token_ids).union(
                () if params.ignore_eos else self._eos
            ),
            top_logprobs=request.top_logprobs,
            processors=_processor_calls(params, offered),
        )
        seed = secrets.randbits(64) if params.seed is None else params.seed
        digests = (sha256(f"{seed}/{choice}".encode()).digest() for choice in range(params.n))
        return [replace(sampling, seed=int.from_bytes(digest[:8])) for digest in digests]

    def _structure_chat(
        self, chat: Conversation, prompt: Prompt, constraint: GrammarSource | None, rules: TextRules
    ) -> tuple[GrammarSource | None, TextRules]:
        format = self.prompts.chat_format
        thinking = format.thinking(prompt.tokens)
        if thinking is Thinking.MAY and chat.continue_final_message:
            thinking = Thinking.NO
        tools = plan_tools(chat, format.call_format, constraint)
        grammar = frame_reply(constraint, thinking, tools.enforced)
        # To a grammar, a first space counts.
        starts_text = not chat.continue_final_message and not grammar
        return grammar, dataclasses.replace(
            rules, starts_text=starts_text, thinking=thinking, calls=tools.parsed
        )

    def _jobs(
        self,
        request: Request,
        prompt: Prompt,
        samplings: list[Sampling],
        caller: Caller,
        tenant: Tenant,
    ) -> Iterator[Job]:
        limit, what = min(
            (self.config.context_length, "the context"),
            (caller.served.pool_tokens, "a worker's KV pool (--max-total-tokens) or context"),
        )
        room, wanted = limit - len(prompt.tokens), samplings[0].max_tokens
        if room < min(wanted, 1):
            problem = f"{len(prompt.tokens)} tokens and a reply do not fit {what} of {limit} tokens"
            raise bad_field("prompt", problem, TOO_LONG)

        fingerprint = caller.served.fingerprint
        # With caching off, a random root shares nothing, and all else works as ever.
        unshared = None if tenant else secrets.token_bytes(16)
        root = root_hash(fingerprint, *(tenant or ()), unshared)
        hashes = page_hashes(root, prompt.packed, fingerprint.page_size, prompt.images)
        for sampling in samplings:
            yield Job(
                prompt=prompt.packed,
                root=root,
                names=hashes,
                page_size=fingerprint.page_size,
                sampling=replace(sampling, max_tokens=min(wanted, room)),
                score_from=None if prompt.score_from is None else max(1, prompt.score_from),
                priority=request.sampling.priority,
                images=prompt.images,
                request_id=request.id,
            )


def _processor_calls(params: SamplingParams, offered: Collection[str]) -> tuple[ProcessorCall, ...]:
    """Only a worker has the classes, so it is the one to check the arguments."""
    name, calls = "logits_processors", []
    for asked in params.logits_processors:
        if asked.name not in offered:
            names = ", ".join(sorted(offered))
            raise bad_field(name, f"{asked.name!r} is not registered; these are: {names}")
        limits.check_depth(name, asked.args, limits.MAX_TEMPLATE_KWARGS_DEPTH)
        calls.append(ProcessorCall(asked.name, msgspec.json.encode(asked.args or {})))
    if sum(len(call.args_json) for call in calls) > (limit := limits.MAX_PROCESSOR_ARGS_BYTES):
        raise bad_field(name, f"their args may have at most {limit} bytes")
    return tuple(calls)


def _check_prompt_logprobs(request: Request, prompts: list[Prompt]) -> None:
    scored = sum(
        len(x.tokens) - max(0, x.score_from - 1) for x in prompts if x.score_from is not None
    )
    entries = scored * request.sampling.n * ((request.top_logprobs or 0) + 1)
    if entries > (limit := limits.MAX_PROMPT_LOGPROBS):
        raise bad_field("score_from", f"asks for {entries} prompt logprobs; the limit is {limit}")
