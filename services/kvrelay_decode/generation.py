"""One choice of one request, and the one function through which its tokens are committed.

During a step, `tokens` may go on past the committed ones: with proposals, which are forced or
drafted tokens that the step also runs, and then with a placeholder for the last token it samples.
"""

from collections.abc import Collection

from tokenizers import Tokenizer
from torch import Tensor

from kvrelay.engine.sequence import Sequence, Source
from kvrelay.kvcache.hashing import reusable_pages
from kvrelay.processors import Context, LogitsProcessor
from kvrelay.protocol.messages import (
    FinishReason,
    Generate,
    Logprob,
    Origin,
    Peer,
    PromptReport,
    Update,
)
from kvrelay_decode.grammar import Constraint, Guide, Masks


class Generation(Sequence):
    def __init__(self, gateway: Peer, request: Generate, page_size: int) -> None:
        super().__init__(request.root, request.tokens, page_size, request.images)
        self.gateway = gateway
        self.id = request.id
        self.sampling = request.sampling
        self.prompt_len = request.prompt_len
        self.max_length = request.prompt_len + request.sampling.max_tokens
        self.request_id, self.tenant = request.request_id, request.tenant
        self.adapter, self.pooling = request.adapter, request.pooling
        self.pooled: Tensor | None = None  # of the tokens that have been run so far
        self.branches.update(request.branches)
        if request.holder:
            self.sources.append(Source(request.holder.endpoint, request.holder.pages))
        for prefill in filter(None, (request.prefill, request.spare_prefill)):
            self.sources.append(Source(prefill, computes=True, holder=request.prefill_holder))
        self.steps = 0
        self.is_finished = False
        # The first prompt position whose logprob has not been launched yet.
        self.next_scored = request.score_from or request.prompt_len
        self.prompt_logprobs: list[Logprob] | None = [] if request.score_from else None
        self.guide: Guide | None = None
        self.jumps = False  # over runs that its constraint forces
        self.processors: list[tuple[str, LogitsProcessor]] = []
        self.tokenizer: Tokenizer | None = None  # for the processors
        self._has_reported = False
        self._preemptions_at_last_sample: int | None = None

    @property
    def gap(self) -> int:
        # The last allowed token predicts nothing, so it is not run, unless it is the prompt's.
        end = len(self.tokens) if self.is_growing else max(self.max_length - 1, self.prompt_len)
        return end - self.num_computed

    @property
    def num_certain(self) -> int:
        """A placeholder is certain too, unless a lazy grammar may take hold at its token."""
        at = self.num_committed
        return at + (at < len(self.tokens) and self.tokens[at] < 0 and not self.guide)

    @property
    def is_growing(self) -> bool:
        return len(self.tokens) < self.max_length

    @property
    def is_streaming(self) -> bool:
        """Streaming begins when a sample is launched, and pauses from a preemption to the next."""
        return self._preemptions_at_last_sample == self.preemptions

    @property
    def constraint(self) -> Constraint | None:
        return self.guide.constraint if self.guide else None

    @property
    def is_guided(self) -> bool:
        """Says whether the host must see each token before the next can be sampled."""
        return bool(self.constraint or self.processors)

    @property
    def forced(self) -> list[int]:
        """The run that it can jump over now."""
        return self.constraint.forced if self.constraint and self.jumps else []

    @property
    def needs_every_logit(self) -> bool:
        """If it does, forced tokens wait for their logits, as drafts do."""
        return self.sampling.top_logprobs is not None or bool(self.processors)

    @property
    def reusable_names(self) -> list[bytes]:
        if self.pooling not in (None, "lasttoken"):  # a mean needs every token's hidden state
            return []
        is_scoring = self.next_scored < self.prompt_len
        first_predicted = self.next_scored if is_scoring else self.num_committed
        return self.names[: reusable_pages(first_predicted, self.page_size)]

    def mark_sampling(self) -> None:
        """Records that a step which samples its next token has been launched."""
        self._preemptions_at_last_sample = self.preemptions

    def context(self, length: int) -> Context:
        assert self.tokenizer is not None
        tokens = self.tokens
        return Context(tokens[: self.prompt_len], tokens[self.prompt_len : length], self.tokenizer)

    def fill_masks(self, masks: Masks) -> None:
        """Fills a row for the next token, and one after each proposal."""
        assert self.constraint is not None
        stops, start = self.sampling.stop_tokens, self.num_committed
        ignored_ends = self.constraint.eos_tokens - stops

        def avoided(row: int) -> Collection[int]:
            is_early = start + row - self.prompt_len < self.sampling.min_tokens
            return ignored_ends | stops if is_early else ignored_ends

        self.constraint.fill_masks(masks, self.tokens[start : start + len(masks) - 1], avoided)

    def commit(self, token: int, logprob: Logprob | None) -> Update:
        """Makes `token` the next real one, and applies the stop rules. May raise GrammarError.

        If another was proposed in its place, that proposal and all after it are dropped. So are
        those after a token at which a lazy grammar takes hold or lets go: their masks were wrong.
        """
        at, origin = self.num_committed, Origin.FORCED if self.forced else Origin.SAMPLED
        constraint = self.constraint
        if self.guide:
            self.guide.consume(token)
        is_void = self.constraint is not constraint
        if at == len(self.tokens):
            self.tokens.append(token)
        elif self.tokens[at] == token:
            origin = origin or Origin.DRAFTED
        elif self.tokens[at] >= 0:
            is_void = True
        if is_void:
            del self.tokens[at + 1 :]
            self.num_computed = min(self.num_computed, at)
        self.tokens[at] = token
        self.num_committed += 1

        reason: FinishReason | None = None
        if token in self.sampling.stop_tokens or (self.guide and self.guide.is_complete):
            reason = "stop"
        elif self.num_committed == self.max_length:
            reason = "length"
        update = self.update([token], [logprob] if logprob else None, reason)
        update.origins = [origin]
        return update

    def update(
        self, tokens: list[int], logprobs: list[Logprob] | None, reason: FinishReason | None
    ) -> Update:
        self.is_finished = reason is not None
        update = Update(self.id, tokens, self.steps, self.preemptions, logprobs, reason)
        if not self._has_reported:
            self._has_reported = True
            update.prompt = PromptReport(
                cached_tokens=(self.cached_pages or 0) * self.page_size,
                transferred_tokens=self.fetched_pages * self.page_size,
                logprobs=self.prompt_logprobs,
                hit_tokens={kind: n * self.page_size for kind, n in self.hit_pages.items() if n},
                prefill=self.source if isinstance(self.source, str) else None,
            )
        return update
