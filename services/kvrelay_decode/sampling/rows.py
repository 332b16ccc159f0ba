"""The rows of a step's logits, and the edits that grammars and processors make to them."""

import logging
import traceback
from concurrent.futures import Executor
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kvrelay.grammar import GrammarError
from kvrelay_decode.faults import RequestFault
from kvrelay_decode.generation import Generation
from kvrelay_decode.grammar import Masks

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    """Predicts the token after the first `length` of a generation's, proposals included."""

    generation: Generation
    length: int


# A fault belongs to a row, since a row after a rejected draft is never used and must harm nobody.
Faults = dict[int, RequestFault]


class PendingMasks:
    """The grammars' masks, which a thread computes while the model runs."""

    def __init__(self, rows: list[Row], vocab_size: int, thread: Executor) -> None:
        self.rows = [index for index, row in enumerate(rows) if row.generation.constraint]
        self._masks: Masks = np.zeros((len(self.rows), -(-vocab_size // 32)), np.int32)
        self._faults = thread.submit(self._fill, [rows[index] for index in self.rows])

    def wait(self) -> tuple[Masks, Faults]:
        return self._masks, self._faults.result()

    def _fill(self, rows: list[Row]) -> Faults:
        faults, start = {}, 0
        for generation, group in groupby(rows, key=lambda row: row.generation):
            masks = self._masks[start : start + len(list(group))]
            try:
                generation.fill_masks(masks)
            except GrammarError as error:
                unfilled = start + int(masks.any(axis=1).argmin())
                faults[self.rows[unfilled]] = RequestFault(str(error), "grammar")
            start += len(masks)
        return faults


def run_processors(logits: Tensor, rows: list[Row]) -> Faults:
    faults = {}
    for index, (generation, length) in enumerate(rows):
        for name, processor in generation.processors:
            try:
                processor.apply(logits[index], generation.context(length))
            except Exception as error:
                # Not its message, which may quote the prompt.
                place = traceback.extract_tb(error.__traceback__)[-1]
                what = f"logits processor {name} raised {type(error).__name__}"
                logger.error(
                    "%s: %s at %s:%s", generation.request_id, what, place.filename, place.lineno
                )
                faults[index] = RequestFault(what)
                break
    return faults
