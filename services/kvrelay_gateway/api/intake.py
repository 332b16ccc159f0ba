"""From a request body to the jobs that will answer it.

All of it takes time in proportion to the body, so it must be safe on any thread.
"""

import dataclasses
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from kvrelay.grammar import Lexicon
from kvrelay.models.config import ModelConfig
from kvrelay.models.tokenizer import end_tokens
from kvrelay.options import GatewayOptions
from kvrelay.protocol.messages import Sampling
from kvrelay.radix.names import page_names, root_name, token_array
from kvrelay_gateway.api import schema
from kvrelay_gateway.api.prompts import TOO_LONG, Prompt, PromptReader, check_token_ids
from kvrelay_gateway.api.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from kvrelay_gateway.api.settings import processor_calls, sampling_of_each_choice, text_rules
from kvrelay_gateway.api.tools import plan_tools
from kvrelay_gateway.choice import Choice, TextRules
from kvrelay_gateway.cluster import ServedModel
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.images.reader import ImageReader, place_pictures
from kvrelay_gateway.scheduling.job import Job
from kvrelay_gateway.structured.sources import GrammarSource, frame_reply, read_constraint
from kvrelay_gateway.text.reasoning import Thinking
from kvrelay_gateway.text.tokenizer import ModelTokenizer

MAX_INLINE_BYTES = 48 * 2**20  # of a body's image files together, unless one may be larger
# A field that carries images, or an escaped letter, which could spell one.
_IMAGE_FIELD = re.compile(rb'image_(?:url|data)"(?!\s*:\s*null)')
_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")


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
    id: str = ""
    grammar: GrammarSource | None = None  # its jobs get it once it has been checked
    with_token_origins: bool = False

    @property
    def may_be_refused(self) -> bool:
        """By a worker, which alone can check a processor's arguments."""
        return bool(self.choices[0].job.sampling.processors)

    def constrain(self, grammar: str) -> None:
        for choice in self.choices:
            choice.job.sampling = replace(choice.job.sampling, grammar=grammar)


def new_request_id(*, is_chat: bool) -> str:
    return ("chatcmpl-" if is_chat else "cmpl-") + secrets.token_hex(12)


class Intake:
    def __init__(
        self, name: str, config: ModelConfig, tokenizer: ModelTokenizer, options: GatewayOptions
    ) -> None:
        self.name, self.config, self.tokenizer = name, config, tokenizer
        self.options = options
        self.prompts = PromptReader(config, tokenizer)
        self.images = ImageReader(tokenizer.processor, options)
        self.max_body_bytes = schema.MAX_BODY_BYTES
        if tokenizer.processor:
            largest = options.max_image_bytes
            files = max(largest, min(largest * options.max_images, MAX_INLINE_BYTES))
            self.max_body_bytes += files * 4 // 3
        self._eos = end_tokens(config, tokenizer.eos_token)

    def lexicon(self) -> Lexicon:
        return Lexicon(self.tokenizer.to_json(), self.config.vocab_size, sorted(self._eos))

    def may_hold_images(self, raw: bytes) -> bool:
        """If so, reading it may take seconds, however short it is."""
        if not self.tokenizer.processor:
            return False
        is_large = len(raw) > schema.MAX_BODY_BYTES
        return bool(is_large or _IMAGE_FIELD.search(raw) or _ESCAPED_LETTER.search(raw))

    def tenant(self, caller: Caller, cache_salt: str | None) -> tuple[str | None, ...] | None:
        """Equal for requests that may share what is cached, and None if nothing may be."""
        key = None if self.options.share_cache_between_keys else caller.api_key
        return (key, cache_salt) if self.options.enable_prefix_caching else None

    def chat(self, raw: bytes, caller: Caller) -> Order:
        return self.order(self._parse(raw, ChatBody), caller)

    def completion(self, raw: bytes, caller: Caller) -> Order:
        return self.order(self._parse(raw, CompletionBody), caller)

    def tokenize(self, raw: bytes) -> dict[str, Any]:
        body = self._parse(raw, TokenizeBody)
        if (body.prompt is None) == (body.messages is None):
            raise bad_field("prompt", "give either prompt or messages")
        if body.prompt is None:
            tokens = self.prompts.render(body)
            if pictures := self.images.read("messages", body.image_urls()):
                tokens, _ = place_pictures("messages", tokens, self.config.image_token, pictures)
        else:
            tokens = self.tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self.config.context_length}

    def detokenize(self, raw: bytes) -> dict[str, Any]:
        tokens = self._parse(raw, DetokenizeBody).tokens
        check_token_ids("tokens", tokens, self.config.vocab_size)
        return {"prompt": self.tokenizer.decode(tokens)}

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            message = f"model: {name!r:.200} is not served here; {self.name!r} is"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _parse(self, raw: bytes, kind: type[schema.B]) -> schema.B:
        body = schema.parse_body(raw, kind)
        self.check_model(body.model)
        return body

    def order(
        self, body: ChatBody | CompletionBody, caller: Caller, prompts: list[Prompt] | None = None
    ) -> Order:
        """`prompts` stand in for a completion's own."""
        if body.priority and self.options.scheduling_policy == "fcfs":
            raise bad_field("priority", "this server takes requests in order of arrival")
        samplings, rules = sampling_of_each_choice(body, self.config, self._eos), text_rules(body)
        processors = processor_calls(body, caller.served.processors)
        samplings = [replace(each, processors=processors) for each in samplings]
        grammar = read_constraint(body)
        if isinstance(body, ChatBody):
            prompt, tenant = self.prompts.chat(body), self.tenant(caller, body.cache_salt)
            pictures = self.images.read("messages", body.image_urls(), tenant)
            prompts = [self.prompts.with_pictures("messages", prompt, pictures)]
            grammar, rules = self._structure_chat(body, prompts[0], grammar, rules)
        else:
            prompts = prompts or self.prompts.completion(body)
        _check_total_size(body, prompts)

        id = new_request_id(is_chat=isinstance(body, ChatBody))
        choices: list[Choice] = []
        for prompt in prompts:
            for job in self._jobs(body, caller, prompt, samplings):
                job.request_id = id
                choice = Choice(len(choices), job, self.tokenizer.vocabulary, rules, prompt.echo)
                choices.append(choice)
        return Order(
            choices,
            choices_per_prompt=body.n,
            is_chat=isinstance(body, ChatBody),
            stream=body.stream,
            include_usage=bool(body.stream_options and body.stream_options.include_usage),
            with_logprobs=samplings[0].top_logprobs is not None,
            with_token_ids=body.return_token_ids,
            id=id,
            grammar=grammar,
            with_token_origins=body.return_token_origins,
        )

    def _structure_chat(
        self, body: ChatBody, prompt: Prompt, constraint: GrammarSource | None, rules: TextRules
    ) -> tuple[GrammarSource | None, TextRules]:
        conversations = self.prompts.conversations
        thinking = conversations.thinking(prompt.tokens)
        if thinking is Thinking.MAY and body.continue_final_message:
            thinking = Thinking.NO
        tools = plan_tools(body, conversations.call_format, constraint)
        grammar = frame_reply(constraint, thinking, tools.enforced)
        starts_text = rules.starts_text and not grammar  # to a grammar, a first space counts
        return grammar, dataclasses.replace(
            rules, starts_text=starts_text, thinking=thinking, calls=tools.parsed
        )

    def _jobs(
        self,
        body: ChatBody | CompletionBody,
        caller: Caller,
        prompt: Prompt,
        samplings: list[Sampling],
    ) -> Iterator[Job]:
        limit, what = min(
            (self.config.context_length, "the context"),
            (caller.served.pool_tokens, "a worker's KV pool (--max-total-tokens) or context"),
        )
        room, wanted = limit - len(prompt.tokens), samplings[0].max_tokens
        if room < min(wanted, 1):
            problem = f"{len(prompt.tokens)} tokens and a reply do not fit {what} of {limit} tokens"
            raise bad_field(body.prompt_field, problem, TOO_LONG)

        fingerprint = caller.served.fingerprint
        # With caching off, a random root shares nothing, and all else works as ever.
        tenant = self.tenant(caller, body.cache_salt)
        unshared = None if tenant else secrets.token_bytes(16)
        root = root_name(fingerprint, *(tenant or ()), unshared)
        tokens = prompt.packed or token_array(prompt.tokens)
        names = page_names(root, tokens, fingerprint.page_size, prompt.images)
        for sampling in samplings:
            yield Job(
                prompt=tokens,
                root=root,
                names=names,
                page_size=fingerprint.page_size,
                sampling=replace(sampling, max_tokens=min(wanted, room)),
                score_from=prompt.score_from,
                priority=body.priority,
                images=prompt.images,
            )


def _check_total_size(body: ChatBody | CompletionBody, prompts: list[Prompt]) -> None:
    tokens = sum(len(prompt.tokens) for prompt in prompts) * body.n
    if tokens > (limit := schema.MAX_TOTAL_PROMPT_TOKENS):
        raise bad_field(body.prompt_field, f"prompt tokens times n may be at most {limit}")
    if isinstance(body, CompletionBody) and body.logprobs is not None:
        scored = sum(len(each.tokens) - each.score_from + 1 for each in prompts if each.score_from)
        entries = scored * body.n * (body.logprobs + 1)
        if entries > (limit := schema.MAX_PROMPT_LOGPROBS):
            raise bad_field(
                "echo" if body.echo else "return_logprob",
                f"asks for {entries} prompt logprobs; the limit is {limit}",
            )
