"""Drafts from a small model, which has a pool of its own and computes prompts for itself.

It samples with the target's settings and noise, so where the two agree on the odds, they mostly
draw the same token at any temperature.
"""

import math

import numpy as np

from kvrelay.config.model import ModelInfo
from kvrelay.device import upload
from kvrelay.engine.runner import ModelRunner, spans_of
from kvrelay.engine.scheduler import Chunk, Scheduler
from kvrelay.engine.sequence import Sequence
from kvrelay.kvcache.hashing import common_length, reusable_pages
from kvrelay.kvcache.radix import RadixCache
from kvrelay_decode.generation import Generation
from kvrelay_decode.sampling.sampler import describe_rows
from kvrelay_decode.speculation.speculator import MIN_MODEL_COST


def relative_cost(draft: ModelInfo, target: ModelInfo) -> float:
    return max(MIN_MODEL_COST, draft.active_parameters / target.active_parameters)


class _Shadow(Sequence):
    """A shadow is the draft model's copy of a generation. Its uncommitted tokens are drafts."""

    def __init__(self, generation: Generation, page_size: int) -> None:
        super().__init__(generation.root, [], page_size)
        self.generation = generation

    @property
    def reusable_names(self) -> list[bytes]:
        return self.names[: reusable_pages(self.num_committed, self.page_size)]

    def catch_up(self, vocab_size: int) -> None:
        """Keeps the KV of the drafts that were accepted."""
        start = self.num_committed
        news = self.generation.tokens[start : self.generation.num_committed]
        accepted = common_length(self.tokens[start:], news)
        del self.tokens[start:]
        # The target's logits may have more columns, which no tokenizer produces.
        self.tokens.extend(min(token, vocab_size - 1) for token in news)
        self.num_committed = len(self.tokens)
        self.num_computed = min(self.num_computed, start + accepted, len(self.tokens) - 1)


class ModelDrafter:
    def __init__(self, runner: ModelRunner, target: ModelRunner) -> None:
        self.cost = relative_cost(runner.config, target.config)
        self._runner = runner
        self._vocab_size = target.config.vocab_size
        self._scheduler: Scheduler[_Shadow] = Scheduler(
            RadixCache(runner.capacity.pages),
            step_tokens=runner.capacity.step_tokens,
            max_running=runner.capacity.sequences,
            on_admit=lambda _: None,
            on_preempt=lambda _: None,
            sparse=runner.new_sparse_cache(),
        )
        self._shadows: dict[Generation, _Shadow] = {}

    def may_draft(self, generation: Generation) -> bool:
        return generation.num_committed < self._runner.max_length

    def draft(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        """One whose prompt takes several steps gets no draft until it is through."""
        lacking = {}
        for generation, count in wanted.items():
            if generation not in self._shadows:
                self._shadows[generation] = _Shadow(generation, self._runner.page_size)
                self._scheduler.add(self._shadows[generation])
            (shadow := self._shadows[generation]).catch_up(self._runner.config.vocab_size)
            lacking[shadow] = min(count, self._runner.max_length - len(shadow.tokens))
        self._make_way_for(lacking)

        drafts: dict[Generation, list[int]] = {generation: [] for generation in wanted}
        while lacking and (sampled := self._step(self._scheduler.plan(), lacking)):
            for shadow, token in sampled:
                drafts[shadow.generation].append(token)
                lacking[shadow] -= 1
                if lacking[shadow]:
                    shadow.tokens.append(token)
                else:
                    del lacking[shadow]
        return drafts

    def forget(self, generation: Generation) -> None:
        if shadow := self._shadows.pop(generation, None):
            self._scheduler.remove(shadow)

    def _make_way_for(self, active: dict[_Shadow, int]) -> None:
        """Shadows that rest must not keep out those that work. Their pages stay cached a while."""
        if self._scheduler.waiting:
            for shadow in [each for each in self._shadows.values() if each not in active]:
                self.forget(shadow.generation)

    def _step(
        self, chunks: list[Chunk[_Shadow]], lacking: dict[_Shadow, int]
    ) -> list[tuple[_Shadow, int]]:
        if not chunks:
            return []
        hidden = self._runner.run(spans_of(chunks), tables=self._scheduler.reserve(chunks))
        ready, rows, end_row = [], [], 0
        for shadow, start, end in chunks:
            self._scheduler.advance(shadow, end)
            end_row += end - start
            if shadow in lacking and not shadow.gap:
                ready.append(shadow)
                rows.append(end_row - 1)
        if not ready:
            return []
        model = self._runner.model
        logits = model.logits(hidden[upload(rows, np.int64, hidden.device)])
        logits[:, self._vocab_size :] = -math.inf
        settings = [each.generation.sampling for each in ready]
        batch = describe_rows(settings, [len(each.tokens) for each in ready], logits)
        return list(zip(ready, model.kernels.sample(logits, batch).tolist(), strict=True))
