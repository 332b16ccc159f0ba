"""Log probabilities under the model itself, before penalties, temperature and filters."""

from torch import Tensor

from kvrelay.engine.device import Download
from kvrelay.protocol.messages import Logprob

# OpenAI's stand-in for minus infinity, which JSON cannot hold.
FLOOR = -9999.0


class PendingLogprobs:
    """The logprob of `tokens[row]` in each row of `logits`, and `counts[row]` alternatives."""

    def __init__(self, logits: Tensor, tokens: Tensor, counts: list[int | None]) -> None:
        self._counts = counts
        logprobs = logits.log_softmax(dim=1).clamp_(min=FLOOR)
        top = logprobs.topk(min(max(count or 0 for count in counts), logits.shape[1]))
        chosen = logprobs.gather(1, tokens[:, None]).squeeze(1)
        self._download = Download(chosen, top.indices, top.values)

    def wait(self) -> list[Logprob]:
        return [
            Logprob(value, list(zip(tokens, values, strict=True))[: count or 0])
            for count, value, tokens, values in zip(
                self._counts, *self._download.wait(), strict=True
            )
        ]
