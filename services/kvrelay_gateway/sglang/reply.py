"""The reply of `/generate`. Each event of a stream holds all of a choice so far."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec

from kvrelay.protocol.messages import Logprob
from kvrelay_gateway.choice import Delta
from kvrelay_gateway.reply import Reply
from kvrelay_gateway.sglang.request import GenerateOrder
from kvrelay_gateway.text.vocabulary import Vocabulary

Json = dict[str, Any]


class GenerateShaper:
    def __init__(self, generate: GenerateOrder, reply: Reply, vocabulary: Vocabulary) -> None:
        self._generate, self._reply, self._vocabulary = generate, reply, vocabulary
        self._so_far: dict[int, Delta] = {}

    async def events(self) -> AsyncIterator[Json]:
        async for delta, is_last in self._reply.deltas():
            yield self._shape(self._add(delta), with_stats=is_last)

    async def whole(self) -> object:
        async for delta, _ in self._reply.deltas():
            self._add(delta)
        shaped = []
        for index in sorted(self._so_far):
            choice = self._shape(self._so_far[index], with_stats=index == 0)
            shaped.append(msgspec.Raw(msgspec.json.encode(choice)))
            await asyncio.sleep(0)  # a large batch with logprobs must not stall other streams
        return shaped if self._generate.is_batch else shaped[0]

    def _add(self, delta: Delta) -> Delta:
        if (joined := self._so_far.setdefault(delta.index, delta)) is not delta:
            joined.extend(delta)
        return joined

    def _shape(self, joined: Delta, *, with_stats: bool) -> Json:
        order = self._generate.order
        choice = order.choices[joined.index]
        assert choice.report is not None
        joined.texts = ["".join(joined.texts)]
        meta: Json = {
            "id": order.id,
            "finish_reason": joined.finish_reason and {"type": joined.finish_reason},
            "prompt_tokens": len(choice.job.prompt),
            "completion_tokens": len(joined.tokens),
            "cached_tokens": choice.report.cached_tokens,
        }
        if order.with_logprobs:
            start = self._generate.scored_from[joined.index]
            tokens = [] if start is None else choice.job.prompt[start:]
            logprobs = [None] * (start == 0) + (choice.report.logprobs or [])
            meta |= self._logprobs("input", zip(tokens, logprobs, strict=True))
            meta |= self._logprobs("output", ((each.token, each.logprob) for each in joined.scored))
        if with_stats:
            meta["stats"] = self._reply.stats()
        shaped: Json = {"text": joined.texts[0], "output_ids": joined.tokens, "meta_info": meta}
        if self._generate.is_batch:
            shaped["index"] = joined.index
        if self._generate.with_input_ids and joined.finish_reason:
            shaped["input_ids"] = choice.job.prompt.tolist()
        return shaped

    def _logprobs(self, side: str, scored: Iterable[tuple[int, Logprob | None]]) -> Json:
        def entry(token: int, value: float | None) -> list[object]:
            return [
                value,
                token,
                self._vocabulary.label(token) if self._generate.with_token_text else None,
            ]

        chosen, tops = [], []
        for token, logprob in scored:
            chosen.append(entry(token, logprob.value if logprob else None))
            tops.append([entry(*each) for each in logprob.top] if logprob else None)
        top = {f"{side}_top_logprobs": tops} if self._generate.with_top_logprobs else {}
        return {f"{side}_token_logprobs": chosen, **top}
