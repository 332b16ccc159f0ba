"""Log probabilities under the model itself, before penalties, temperature and filters."""

from torch import Tensor

from kvrelay.device import AsyncHostCopy
from kvrelay.protocol.messages import Logprob

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
FLOOR = -9999.0


class PendingLogprobs:
    """It scores `[rows]` of tokens by `[rows, vocabulary]` of logits, with `counts` others."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: list[int | None]) -> None:
        self._counts = counts
        logprobs = logits.log_softmax(dim=1).clamp_(min=FLOOR)
        top = logprobs.topk(min(max(count or 0 for count in counts), logits.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None]).squeeze(1)
        self._download = AsyncHostCopy(chosen, top.indices, top.values)

    def wait(self) -> list[Logprob]:
        return [
            Logprob(value, list(zip(tokens, values, strict=True))[: count or 0])
            for count, value, tokens, values in zip(
                self._counts, *self._download.wait(), strict=True
            )
        ]
