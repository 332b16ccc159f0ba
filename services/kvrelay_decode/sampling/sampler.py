"""Launches the sampling of a step's rows, without waiting for the device.

The logits are edited by penalties and bias, then by processors, and last by the grammar's mask.
"""

import math

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.device import AsyncHostCopy, upload
from kvrelay.models.base import Model
from kvrelay.protocol.messages import Logprob, Sampling
from kvrelay_decode.faults import NOT_FINITE, RequestFault
from kvrelay_decode.generation import Generation
from kvrelay_decode.sampling.logprobs import PendingLogprobs
from kvrelay_decode.sampling.penalties import TokenCounts, edit_logits
from kvrelay_decode.sampling.rows import Faults, PendingMasks, Row, run_processors
from kvrelay_kernels.batch import SamplingBatch

NO_FILTERS = (0, 1.0, 0.0)
MIN_TEMPERATURE = 1e-5


class PendingSamples:
    """It samples the next token of each of `rows`. `previous` resolves their placeholders.

    With `lengths`, a row predicts the token after that many, so a generation can have several.
    """

    def __init__(
        self,
        model: Model,
        hidden: Tensor,
        rows: list[Generation],
        previous: Tensor | None,
        token_counts: TokenCounts,
        lengths: list[int] | None = None,
        masks: PendingMasks | None = None,
    ) -> None:
        self.rows = rows
        self.faults: Faults = {}  # complete after `wait`
        lengths = lengths or [len(row.tokens) for row in rows]
        logits = model.logits(hidden)
        counts = [row.sampling.top_logprobs for row in rows]
        has_logprobs = any(count is not None for count in counts)
        has_processors = any(row.processors for row in rows)

        # A NaN anywhere in a row makes its peak NaN.
        self._model_peaks = AsyncHostCopy(logits.amax(dim=1))
        views = list(map(Row, rows, lengths))
        edited = edit_logits(logits, views, previous, token_counts)
        if edited is logits and has_logprobs and (masks or has_processors):
            edited = logits.clone()
        if has_processors:
            self.faults |= run_processors(edited, views)
        if masks:
            bits, faults = masks.wait()
            self.faults |= faults
            masked = upload(masks.rows, np.int32, logits.device)
            model.kernels.apply_masks(edited, masked, upload(bits, np.int32, logits.device))
        self._peaks = AsyncHostCopy(edited.amax(dim=1)) if has_processors else None

        batch = describe_rows([row.sampling for row in rows], lengths, logits)
        self.tokens = model.kernels.sample(edited, batch)
        self._download = AsyncHostCopy(self.tokens)
        self._logprobs = PendingLogprobs(logits, self.tokens, counts) if has_logprobs else None

    def wait(self) -> list[tuple[Generation, int, Logprob | None]]:
        (tokens,) = self._download.wait()
        logprobs = self._logprobs.wait() if self._logprobs else []
        for row, peak in enumerate(self._model_peaks.wait()[0]):
            if not math.isfinite(peak):
                self.faults[row] = RequestFault(NOT_FINITE)
        for row, peak in enumerate(self._peaks.wait()[0] if self._peaks else ()):
            if self.rows[row].processors and not peak > -math.inf:
                fault = RequestFault("they left no token to choose", "logits_processors")
                self.faults.setdefault(row, fault)
        return [
            (each, tokens[row], None if each.sampling.top_logprobs is None else logprobs[row])
            for row, each in enumerate(self.rows)
        ]


def describe_rows(settings: list[Sampling], positions: list[int], logits: Tensor) -> SamplingBatch:
    vocab_size, device = logits.shape[1], logits.device
    temperatures = [0.0 if _is_greedy(each, vocab_size) else each.temperature for each in settings]
    filters = [(each.top_k, each.top_p, each.min_p) for each in settings]
    is_filtered = any(t and f != NO_FILTERS for t, f in zip(temperatures, filters, strict=True))
    keys = _noise_keys([each.seed for each in settings], positions)
    return SamplingBatch(
        upload(temperatures, np.float32, device),
        upload(keys, np.int64, device),
        upload(filters, np.float32, device) if is_filtered else None,
    )


def _is_greedy(sampling: Sampling, vocab_size: int) -> bool:
    """These leave only the best token. Greedy also breaks its ties the same way every time."""
    return (
        sampling.temperature < MIN_TEMPERATURE
        or sampling.top_k == 1
        or sampling.top_p <= 1 / vocab_size
    )


def _noise_keys(seeds: list[int], positions: list[int]) -> NDArray[np.int64]:
    """Output number `position` of SplitMix64 from `seed`: no draw depends on an earlier one."""
    keys = np.array(seeds, np.uint64) + np.array(positions, np.uint64) * 0x9E3779B97F4A7C15
    keys = (keys ^ (keys >> 30)) * 0xBF58476D1CE4E5B9
    keys = (keys ^ (keys >> 27)) * 0x94D049BB133111EB
    return (keys ^ (keys >> 31)).view(np.int64)
