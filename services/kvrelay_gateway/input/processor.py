"""Turns a request into the jobs that will answer it.

All of it takes time in proportion to the request, so it must be safe on any thread.
"""

import random
import secrets
from collections.abc import Collection, Iterator
from hashlib import sha256

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvrelay.config.model import ModelInfo
from kvrelay.kvcache.hashing import page_hashes, root_hash
from kvrelay.options import GatewayOptions
from kvrelay.protocol.messages import Adapter, ProcessorCall, Sampling
from kvrelay.tokenizer import end_tokens
from kvrelay_gateway import limits
from kvrelay_gateway.cluster.jobs import ServedModel
from kvrelay_gateway.errors import ApiError, bad_field, renaming_fields, too_long
from kvrelay_gateway.formats.calls.parser import CallRules
from kvrelay_gateway.formats.conversation import ChatFormat
from kvrelay_gateway.formats.reasoning import THINK, ReasoningFormat, Thinking
from kvrelay_gateway.formats.tokenizer import ModelTokenizer
from kvrelay_gateway.input.images.reader import ImageReader
from kvrelay_gateway.input.messages import Conversation
from kvrelay_gateway.input.prompts import Prompt, PromptReader, check_token_ids
from kvrelay_gateway.input.request import Request, SamplingParams
from kvrelay_gateway.input.structured.sources import GrammarSource, frame_reply
from kvrelay_gateway.input.templating import template_variables, text_of, thinking_budget
from kvrelay_gateway.input.tools import plan_tools
from kvrelay_gateway.scheduling.job import Job, VersionPin

# Requests may share what is cached if their scopes are equal. None shares nothing.
CacheScope = tuple[str | None, ...] | None

# Roughly the memory that Python takes for a prompt's token with its part of a page's hash, and
# for one entry of a dict or of a list of logprobs.
TOKEN_BYTES = 10
ENTRY_BYTES = 120


class Caller(Struct, frozen=True):
    served: ServedModel
    api_key: str | None
    tenant: str = ""
    traceparent: str = ""


class TextRules(Struct, frozen=True, kw_only=True):
    """They say how a choice's tokens become its text."""

    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    skip_special: bool = True
    starts_text: bool = False  # a chat reply does; a completion continues its prompt
    thinking: Thinking | None = None  # None: reasoning is not looked for
    reasoning: ReasoningFormat = THINK
    shows_reasoning: bool = True
    framing: tuple[str, ...] = ()
    markers: frozenset[int] = frozenset()  # control tokens that the parsers must see
    calls: CallRules | None = None
    echo: str | None = None  # the text to send back before the reply
    score_from: int | None = None  # the first position of the prompt to report with its logprob


class ProcessedRequest(Struct, frozen=True):
    """It is an accepted request, without the bulk of its body."""

    id: str
    stream: bool
    jobs: list[Job]  # the choices of each prompt in turn
    choices_per_prompt: int
    rules: list[TextRules]  # for each prompt
    grammar: GrammarSource | None  # its jobs get it once it has been checked
    encoder_bytes: int = 0

    @property
    def may_be_refused(self) -> bool:
        """A worker alone can check a logits processor's arguments."""
        return bool(self.jobs[0].sampling.processors)

    @property
    def held_bytes(self) -> int:
        """Estimates what it holds until its end, images and replies aside."""
        prompts, sampling = self.jobs[:: self.choices_per_prompt], self.jobs[0].sampling
        scored = sum(len(job.prompt) - job.score_from for job in self.jobs if job.score_from)
        entries = scored * ((sampling.top_logprobs or 0) + 1)
        entries += len(sampling.logit_bias) + len(sampling.stop_tokens)
        texts = [*(each.echo for each in self.rules), *self.rules[0].stop]
        texts += self.grammar.texts * 2 if self.grammar else []
        total = TOKEN_BYTES * sum(len(job.prompt) for job in prompts) + ENTRY_BYTES * entries
        arguments = sum(len(call.args_json) for call in sampling.processors)
        return total + self.encoder_bytes + arguments + sum(map(len, filter(None, texts)))

    def constrain(self, grammar: str, trigger: str | None) -> None:
        for job in self.jobs:
            job.sampling = replace(job.sampling, grammar=grammar, grammar_trigger=trigger)


class InputProcessor:
    def __init__(
        self, name: str, config: ModelInfo, tokenizer: ModelTokenizer, options: GatewayOptions
    ) -> None:
        self.name, self.config, self.tokenizer, self.options = name, config, tokenizer, options
        self.images = ImageReader(tokenizer.processor, options)
        chat_format = ChatFormat(tokenizer, options.tool_call_parser, options.reasoning_parser)
        self.prompts = PromptReader(config, tokenizer, self.images, chat_format)
        self._eos = end_tokens(config, tokenizer.eos_token)
        self.adapters: dict[str, Adapter] = {}  # by name

    @property
    def model_names(self) -> list[str]:
        return [self.name, *self.options.model_alias, *self.adapters]

    def check_model(self, name: str | None) -> Adapter | None:
        """Returns the adapter of that name, if it is not the base model's."""
        adapter = self.adapters.get(name or "")
        if not adapter and name not in (None, self.name, *self.options.model_alias):
            message = f"model: {name!r:.200} is not served here; {self.name!r} is"
            raise ApiError(404, message, param="model", code="model_not_found")
        return adapter

    def process(self, request: Request, caller: Caller) -> ProcessedRequest:
        adapter = self.check_model(request.model)
        if self.config.embedding and not request.pooling:
            raise ApiError(400, "this is an embedding model, and answers only /v1/embeddings")
        with renaming_fields(request.field_names):
            return self._process(request, caller, adapter)

    def _process(
        self, request: Request, caller: Caller, adapter: Adapter | None
    ) -> ProcessedRequest:
        params, options = request.sampling, self.options
        if params.priority and options.scheduling_policy == "fcfs":
            raise bad_field("priority", "this server takes requests in order of arrival")
        sampling = self._sampling(request, caller.served.processors)
        key = None if options.share_cache_between_keys else caller.api_key
        scope = (key, params.cache_salt) if options.enable_prefix_caching else None
        prompts = self.prompts.read(request, scope)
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
            sampling = self._with_thinking_budget(sampling, request.conversation, rules)
        pin = VersionPin()
        return ProcessedRequest(
            request.id,
            request.stream,
            [
                job
                for each in prompts
                for job in self._jobs(request, each, sampling, caller, scope, pin, adapter)
            ],
            params.n,
            [replace(rules, echo=x.echo, score_from=x.score_from) for x in prompts],
            grammar,
            request.encoder_bytes,
        )

    def _sampling(self, request: Request, offered: Collection[str]) -> Sampling:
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
        return Sampling(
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
            processors=(*_processor_calls(params, offered), *self._token_filters(params)),
        )

    def _token_filters(self, params: SamplingParams) -> Iterator[ProcessorCall]:
        """Built-in processors carry these fields out."""
        if params.allowed_token_ids:
            check_token_ids("allowed_token_ids", params.allowed_token_ids, self.config.vocab_size)
            yield _built_in("allowed_tokens", tokens=params.allowed_token_ids)
        if words := [word.lstrip() for word in params.bad_words if word.strip()]:
            spellings = (space + word for word in words for space in ("", " "))
            runs = [self.tokenizer.encode(each, add_special_tokens=False) for each in spellings]
            yield _built_in("banned_runs", runs=list(filter(None, runs)))

    def _with_thinking_budget(
        self, sampling: Sampling, chat: Conversation, rules: TextRules
    ) -> Sampling:
        budget = thinking_budget(chat, template_takes_effort=self.prompts.chat_format.takes_effort)
        if budget is None or budget >= sampling.max_tokens or rules.thinking is Thinking.NO:
            return sampling
        call = _built_in(
            "thinking_budget",
            budget=budget,
            is_begun=rules.thinking is Thinking.BEGUN,
            opener=rules.reasoning.opener,
            closer=rules.reasoning.closer,
        )
        return replace(sampling, processors=(*sampling.processors, call))

    def _structure_chat(
        self, chat: Conversation, prompt: Prompt, constraint: GrammarSource | None, rules: TextRules
    ) -> tuple[GrammarSource | None, TextRules]:
        format = self.prompts.chat_format
        continued = text_of(chat.messages[-1]) if chat.continue_final_message else None
        thinking = format.thinking(prompt.tokens, continued)
        tools = plan_tools(chat, format.calls, constraint)
        grammar = frame_reply(constraint, thinking, format.reasoning, tools.enforced)
        # To a grammar, a first space counts.
        starts_text = not chat.continue_final_message and (not grammar or grammar.is_lazy)
        is_asked = template_variables(chat).get("thinking")
        is_framed = is_asked or not format.reasoning.is_framed_on_request
        return grammar, replace(
            rules,
            starts_text=starts_text,
            thinking=thinking,
            reasoning=format.reasoning,
            shows_reasoning=chat.include_reasoning,
            framing=format.reasoning.framing if is_framed else (),
            markers=format.markers,
            calls=tools.parsed,
        )

    def _jobs(
        self,
        request: Request,
        prompt: Prompt,
        sampling: Sampling,
        caller: Caller,
        scope: CacheScope,
        pin: VersionPin,
        adapter: Adapter | None,
    ) -> Iterator[Job]:
        limit, what = min(
            (self.config.context_length, "the context"),
            (caller.served.pool_tokens, "a worker's KV pool (--max-total-tokens) or context"),
        )
        room, wanted = limit - len(prompt.tokens), sampling.max_tokens
        if room < min(wanted, 1):
            raise too_long("prompt", f"a reply and {len(prompt.tokens)}", limit, what)

        # The weights are chosen when the job starts, so its hashes leave them out. Versions still
        # share no page, since a worker gives its pages only to one with the same fingerprint.
        fingerprint = replace(caller.served.fingerprint, weights="", version="")
        # With caching off, a random root shares nothing, and all else works as ever.
        unshared = None if scope else secrets.token_bytes(16)
        root = root_hash(fingerprint, *(scope or ()), unshared)
        root = root_hash(fingerprint, root, adapter.digest) if adapter else root
        hashes = page_hashes(root, prompt.packed, fingerprint.page_size, prompt.images)
        branches = self._branches(prompt, fingerprint.page_size)
        for seed in _seeds(request.sampling):
            yield Job(
                prompt=prompt.packed,
                root=root,
                names=hashes,
                page_size=fingerprint.page_size,
                sampling=replace(sampling, max_tokens=min(wanted, room), seed=seed),
                score_from=None if prompt.score_from is None else max(1, prompt.score_from),
                priority=request.sampling.priority,
                tenant=caller.tenant,
                can_wait=request.sampling.service_tier == "flex",
                pin=pin,
                traceparent=caller.traceparent,
                images=prompt.images,
                adapter=adapter,
                pooling=request.pooling,
                branches=branches,
                request_id=request.id,
            )

    def _branches(self, prompt: Prompt, page_size: int) -> tuple[int, ...] | None:
        """Other conversations share the first message, which holds the system prompt and tools.

        The next turn shares all the messages, but its template may rewrite what follows the last.
        """
        if not self.config.recurrent_group:
            return None
        ends = np.flatnonzero(np.isin(prompt.packed, list(self._eos))).tolist()
        return tuple((at + 1) // page_size for at in ends[:1] + ends[-1:])


def _seeds(params: SamplingParams) -> Iterator[int]:
    """Yields one for each choice of a prompt. Every job has one, so that it can be resumed."""
    for choice in range(params.n):
        if params.seed is None:
            yield random.getrandbits(64)
        else:
            yield int.from_bytes(sha256(f"{params.seed}/{choice}".encode()).digest()[:8])


def _built_in(name: str, **arguments: object) -> ProcessorCall:
    return ProcessorCall(name, msgspec.json.encode(arguments))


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
