"""API speculation: one paid call runs past its stop string, and later calls use up the surplus.

A surplus only ever stands in for a call that would have seen the same text with the same settings,
and only if it holds that call's whole answer. Anything else is a miss, and costs a fresh call.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate

from kvrelay.lang.backends.base import Backend, Completion, Usage
from kvrelay.lang.settings import Chosen
from kvrelay.lang.transcript import Transcript

# With any other setting, a token depends on where its call began.
_NEUTRAL = {"max_tokens", "stop", "temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos"}


def can_speculate(settings: Chosen) -> bool:
    return all(
        name in _NEUTRAL or not value or (name, value) == ("n", 1)
        for name, value in settings.items()
    )


@dataclass(frozen=True)
class Surplus:
    origin: Transcript  # that the call went on from
    sampling: Chosen
    completion: Completion
    ends: list[int]  # of each piece of the text, as it was streamed

    @classmethod
    async def fetch(
        cls, backend: Backend, transcript: Transcript, settings: Chosen, num_tokens: int
    ) -> "Surplus":
        origin = await backend.nearest_prompt(transcript)
        pieces: list[str] = []
        limit = {"max_tokens": max(num_tokens, settings["max_tokens"])}
        completion = await backend.generate(origin, _sampling(settings) | limit, pieces.append)
        return cls(origin, _sampling(settings), completion, list(accumulate(map(len, pieces))))

    def take(self, transcript: Transcript, settings: Chosen) -> tuple[str, Usage] | None:
        """Returns what a call would return now, and about what it would be billed."""
        origin, text = self.origin, self.completion.texts[0]
        if (
            _sampling(settings) != self.sampling
            or (transcript.messages, transcript.role) != (origin.messages, origin.role)
            or transcript.pictures != origin.pictures
            or not (origin.content + text).startswith(transcript.content)
        ):
            return None
        start = len(transcript.content) - len(origin.content)
        stops = [
            (at, at + len(stop))
            for stop in settings.get("stop", ())
            if (at := text.find(stop, start)) >= 0
        ]
        usage, first = self.completion.usage, bisect_right(self.ends, start)
        # Servers mostly stream a token to a piece. Where one does not, lengths are estimates.
        tokens_per_piece = max(1, usage.completion_tokens / max(1, len(self.ends)))
        limit = first + int(settings["max_tokens"] / tokens_per_piece)

        if stops and bisect_left(self.ends, min(stops)[1]) < limit:
            end = min(stops)[0]
        elif not stops and self.completion.has_ended and len(self.ends) <= limit:
            end = len(text)
        elif first < limit <= len(self.ends) and tokens_per_piece == 1:
            end = self.ends[limit - 1]
        else:
            return None
        prompt_tokens = usage.prompt_tokens + round(first * tokens_per_piece)
        return text[start:end], Usage(saved_calls=1, saved_prompt_tokens=prompt_tokens)


def _sampling(settings: Chosen) -> Chosen:
    return {name: value for name, value in settings.items() if name not in ("max_tokens", "stop")}
