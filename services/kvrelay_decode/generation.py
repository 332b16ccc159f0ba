"""One choice of one request, and the one function through which its tokens are committed."""

from kvrelay.engine.sequence import Sequence, Source
from kvrelay.protocol.messages import FinishReason, Generate, Logprob, Peer, PromptReport, Update
from kvrelay.radix.names import reusable_pages


class Generation(Sequence):
    def __init__(self, gateway: Peer, request: Generate, page_size: int) -> None:
        super().__init__(request.root, request.tokens, page_size)
        self.gateway = gateway
        self.id = request.id
        self.sampling = request.sampling
        self.prompt_len = request.prompt_len
        self.max_length = request.prompt_len + request.sampling.max_tokens
        self.request_id = request.request_id
        if request.holder:
            self.sources.append(Source(request.holder.endpoint, request.holder.pages))
        for prefill in filter(None, (request.prefill, request.spare_prefill)):
            self.sources.append(Source(prefill, computes=True, holder=request.prefill_holder))
        self.steps = 0
        self.is_finished = False
        # The first prompt position whose logprob has not been launched yet.
        self.next_scored = request.score_from or request.prompt_len
        self.prompt_logprobs: list[Logprob] | None = [] if request.score_from else None
        self._has_reported = False

    @property
    def gap(self) -> int:
        # The last allowed token predicts nothing, so it is not run, unless it is the prompt's.
        end = len(self.tokens) if self.is_growing else max(self.max_length - 1, self.prompt_len)
        return end - self.num_computed

    @property
    def is_growing(self) -> bool:
        return len(self.tokens) < self.max_length

    @property
    def reusable_names(self) -> list[bytes]:
        is_scoring = self.next_scored < self.prompt_len
        first_predicted = self.next_scored if is_scoring else self.num_committed
        return self.names[: reusable_pages(first_predicted, self.page_size)]

    def commit(self, token: int, logprob: Logprob | None) -> Update:
        """Makes the oldest placeholder a real token, and applies the stop rules."""
        self.tokens[self.num_committed] = token
        self.num_committed += 1
        reason: FinishReason | None = None
        if token in self.sampling.stop_tokens:
            reason = "stop"
        elif self.num_committed == self.max_length:
            reason = "length"
        return self.update([token], [logprob] if logprob else None, reason)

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
