"""Drafts from the checkpoint's own MTP layer, whose KV every step has filled in.

Each guess is fed to the next on the device, so the host waits once for a whole draft. Guesses are
sampled with the request's settings and noise, as a draft model's are.
"""

import torch

from kvrelay.engine.mtp import HiddenStates
from kvrelay.engine.runner import ModelRunner
from kvrelay_decode.generation import Generation
from kvrelay_decode.sampling.sampler import describe_rows
from kvrelay_decode.speculation.speculator import MIN_MODEL_COST
from kvrelay_kernels.batch import Span


class MtpDrafter:
    def __init__(self, runner: ModelRunner, states: HiddenStates) -> None:
        self._runner, self._states, config = runner, states, runner.config
        head = config.vocab_size * config.hidden_size / config.active_parameters
        self.cost = max(MIN_MODEL_COST, head + (1 - head) / config.num_layers)

    def may_draft(self, generation: Generation) -> bool:
        """Saying so stops the overlap, after which a generation's hidden states can be found."""
        return True

    def draft(self, wanted: dict[Generation, int]) -> dict[Generation, list[int]]:
        """One that has just ended its prompt, or jumped, has no hidden state to guess from yet."""
        size, model = self._runner.page_size, self._runner.model
        rows = {x: row for x in wanted if (row := self._states.row_before_last(x)) is not None}
        if not rows:
            return {}
        # The guesses' KV goes to the generation's own last page, so they end with that page.
        counts = {each: min(wanted[each], -each.num_committed % size + 1) for each in rows}
        order = sorted(counts, key=counts.__getitem__, reverse=True)  # so that each keeps its row
        hidden = self._states.rows([rows[each] for each in order])
        guesses: list[torch.Tensor] = []
        for depth in range(counts[order[0]]):
            active, spans = [each for each in order if counts[each] > depth], []
            for row, each in enumerate(active):
                assert each.lease is not None
                token = ~row if depth else each.tokens[-1]
                spans.append(Span([token], each.num_committed - 1 + depth, each.lease.pages))
            sampled = guesses[-1] if guesses else None
            hidden = self._runner.run_mtp(spans, hidden[: len(active)], sampled)
            logits, positions = model.logits(hidden), [span.start + 1 for span in spans]
            batch = describe_rows([each.sampling for each in active], positions, logits)
            guesses.append(model.kernels.sample(logits, batch))

        tokens = iter(torch.cat(guesses).tolist())
        drafts: dict[Generation, list[int]] = {each: [] for each in order}
        for guess in guesses:
            for each in order[: len(guess)]:
                drafts[each].append(next(tokens))
        return drafts

    def forget(self, generation: Generation) -> None:
        """The runner lets go of a sequence's hidden states by itself."""
