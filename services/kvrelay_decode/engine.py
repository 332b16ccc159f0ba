"""A request's life on a decode worker.

1. `Generate` queues it. It is admitted with room for all its tokens, reusing cached pages.
2. If more than a short remainder is missing, the full pages are fetched: from a worker that holds
   them, or from a prefill worker, or from a spare one if that fails.
3. Steps compute the rest, the prompt's tail at least, and then sample a token each.
4. Tokens are committed and sent to the gateway, until a stop token, the limit or `Cancel`.

On a GPU, a step is launched before the previous one's tokens have reached the host: it takes them
from the device, through placeholders. A sequence that turns out to have stopped wastes one row.
"""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from kvrelay.engine.core import Engine
from kvrelay.engine.device import Fence, upload
from kvrelay.engine.memory import SCORED_ROWS
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.scheduler import Chunk
from kvrelay.protocol.messages import (
    Cancel,
    Generate,
    Message,
    Peer,
    PeerGone,
    Sampling,
    Update,
    Updates,
)
from kvrelay.transfer.link import Link
from kvrelay_decode.generation import Generation
from kvrelay_decode.logprobs import PendingLogprobs
from kvrelay_decode.sampler import PendingSamples


@dataclass
class _Step:
    """A launched step, whose results are still on their way."""

    generations: list[Generation]
    fence: Fence
    samples: PendingSamples | None = None
    scores: list[tuple[Generation, PendingLogprobs]] = field(default_factory=list)
    prompts_only: list[Generation] = field(default_factory=list)  # done, and wanting no token


class DecodeEngine(Engine[Generation]):
    def __init__(self, runner: ModelRunner, link: Link, transfer_timeout: float) -> None:
        super().__init__(runner, link, transfer_timeout)
        # On CPU a launch is the work itself, so stepping ahead would only delay tokens.
        self.steps_ahead = runner.device.type == "cuda"
        self._generations: dict[tuple[Peer, int], Generation] = {}
        self._in_flight: _Step | None = None
        self._warm_up_sampler()

    def handle(self, peer: Peer, message: Message | PeerGone, data: Tensor | None = None) -> None:
        match message:
            case Generate():
                if fault := self._add(peer, message):
                    self.link.send(peer, Updates([Update(message.id, error=fault)]))
            case Cancel():
                if generation := self._generations.get((peer, message.id)):
                    self._finish(generation)
            case PeerGone():
                for generation in list(self._generations.values()):
                    if generation.gateway == peer:
                        self._finish(generation)
                super().handle(peer, message)
            case _:
                super().handle(peer, message, data)

    def _add(self, gateway: Peer, request: Generate) -> str | None:
        generation = Generation(gateway, request, self.runner.page_size)
        sampling = request.sampling
        tokens = [*request.tokens, *sampling.logit_bias, *sampling.stop_tokens]
        if fault := self._find_fault(tokens, generation.max_length):
            return fault
        if not request.prompt_len <= len(request.tokens) <= generation.gap:
            return "the tokens do not fit the prompt's length and the limit"
        if (gateway, request.id) in self._generations:
            return "its id is in use"
        self._generations[gateway, request.id] = generation
        self.scheduler.add(generation)
        return None

    def _finish(self, generation: Generation) -> None:
        generation.is_finished = True
        del self._generations[generation.gateway, generation.id]
        self._remove(generation)

    def _on_admit(self, sequence: Generation) -> None:
        self.importer.fetch_next(sequence)

    def _run(self, chunks: list[Chunk[Generation]]) -> bool:
        launched = self._launch_step(chunks) if chunks else None
        due = launched
        if self.steps_ahead:
            due, self._in_flight = self._in_flight, launched
        if due:
            self._commit_step(due)
        return bool(launched or due)

    def _launch_step(self, chunks: list[Chunk[Generation]]) -> _Step:
        previous = self._in_flight and self._in_flight.samples
        sampled = previous.tokens if previous else None
        hidden = self._launch(chunks, sampled)
        step = _Step([chunk.sequence for chunk in chunks], Fence(hidden.device))

        to_sample, last_rows, end_row = [], [], 0
        for generation, start, end in chunks:
            end_row += end - start
            if generation.next_scored < generation.prompt_len:
                self._score(step, generation, hidden[end_row - (end - start) : end_row], start)
            if end == len(generation.tokens):
                if generation.is_growing:
                    to_sample.append(generation)
                    last_rows.append(end_row - 1)
                else:
                    step.prompts_only.append(generation)
        if to_sample:
            if len(to_sample) < len(hidden):
                hidden = hidden[upload(last_rows, np.int64, hidden.device)]
            step.samples = PendingSamples(self.runner.model, hidden, to_sample, sampled)
            for row, generation in enumerate(to_sample):
                generation.tokens.append(~row)
        return step

    def _score(self, step: _Step, generation: Generation, hidden: Tensor, start: int) -> None:
        """Launches logprobs of the prompt tokens that follow `hidden`'s, which begin at `start`."""
        end = min(start + len(hidden) + 1, generation.prompt_len)
        while (first := generation.next_scored) < end:
            last = generation.next_scored = min(first + SCORED_ROWS, end)
            logits = self.runner.model.logits(hidden[first - 1 - start : last - 1 - start])
            tokens = upload(generation.tokens[first:last], np.int64, hidden.device)
            counts = [generation.sampling.top_logprobs] * len(tokens)
            step.scores.append((generation, PendingLogprobs(logits, tokens, counts)))

    def _commit_step(self, step: _Step) -> None:
        step.fence.wait()
        for generation in step.generations:
            generation.steps += 1
        for generation, scores in step.scores:
            assert generation.prompt_logprobs is not None
            generation.prompt_logprobs += scores.wait()
        news = [
            (generation, generation.commit(token, logprob))
            for generation, token, logprob in (step.samples.wait() if step.samples else [])
            if not generation.is_finished
        ]
        news += [
            (generation, generation.update([], None, "length"))
            for generation in step.prompts_only
            if not generation.is_finished
        ]
        by_gateway: dict[Peer, list[Update]] = {}
        for generation, update in news:
            by_gateway.setdefault(generation.gateway, []).append(update)
            if update.finish_reason:
                self._finish(generation)
        # First, so that a gateway never sees a request end before it knows of its pages.
        self._report_cache_changes()
        for gateway, updates in by_gateway.items():
            self.link.send(gateway, Updates(updates))

    def _warm_up_sampler(self) -> None:
        hidden = self.runner.pool.new_zeros(1, self.runner.config.hidden_size)
        elaborate = Sampling(
            max_tokens=1, temperature=1, top_p=0.5, repetition_penalty=2, top_logprobs=1
        )
        for sampling in (Sampling(max_tokens=1), elaborate):
            row = Generation(b"", Generate(0, b"", [0], 1, sampling), self.runner.page_size)
            PendingSamples(self.runner.model, hidden, [row], None).wait()
