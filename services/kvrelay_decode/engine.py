"""A request's life on a decode worker.

1. `Generate` queues it, once a thread has compiled its grammar, if it has one. It is admitted with
   room for all its tokens, reusing cached pages.
2. If more than a short remainder is missing, the full pages are fetched: from a worker that holds
   them, or from a prefill worker, or from a spare one if that fails.
3. Steps compute the rest, the prompt's tail at least, and then sample a token each, and one more
   after each proposed token.
4. Tokens are committed, with any run that the grammar then forces, and sent to the gateway, until
   a stop token, the grammar's end, the limit or `Cancel`.

On a GPU, a step is launched before the previous one's tokens have reached the host: it takes them
from the device, through placeholders. A sequence that turns out to have stopped wastes one row.
Grammars, processors and drafts need the tokens themselves, so their steps are read at once.
"""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kvrelay.engine.core import Engine
from kvrelay.engine.device import Fence, upload
from kvrelay.engine.memory import SCORED_ROWS, max_sampled_rows
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.scheduler import Chunk
from kvrelay.engine.spec import WorkerSpec
from kvrelay.grammar import GrammarError
from kvrelay.protocol.images import ReceivedPixels
from kvrelay.protocol.messages import (
    Cancel,
    Generate,
    Message,
    Origin,
    Peer,
    PeerGone,
    Sampling,
    Status,
    Update,
    Updates,
)
from kvrelay.transfer.link import Link
from kvrelay_decode.constraint import Constraint
from kvrelay_decode.faults import RequestFault
from kvrelay_decode.generation import Generation
from kvrelay_decode.logprobs import PendingLogprobs
from kvrelay_decode.pacing import Pacer, make_pacer
from kvrelay_decode.processors import make_processor
from kvrelay_decode.proposals import Plan, propose
from kvrelay_decode.results import Step, commit_step
from kvrelay_decode.rows import PendingMasks
from kvrelay_decode.sampler import PendingSamples
from kvrelay_decode.toolkit import Toolkit, load_toolkit

COMPILE_THREADS = 2  # so that one slow grammar holds up no other


class DecodeEngine(Engine[Generation]):
    def __init__(
        self,
        runner: ModelRunner,
        link: Link,
        transfer_timeout: float,
        toolkit: Toolkit | None = None,
    ) -> None:
        super().__init__(runner, link, transfer_timeout)
        # On CPU a launch is the work itself, so stepping ahead would only delay tokens.
        self.steps_ahead = runner.device.type == "cuda"
        self.pacer = Pacer(0)
        self.compiling: dict[Generation, Future[Constraint]] = {}
        self._toolkit = toolkit or Toolkit()
        self._compile_threads = ThreadPoolExecutor(COMPILE_THREADS, thread_name_prefix="grammar")
        self._mask_thread = ThreadPoolExecutor(1, thread_name_prefix="masks")
        self._generations: dict[tuple[Peer, int], Generation] = {}
        self._pixels_from: dict[Peer, ReceivedPixels] = defaultdict(ReceivedPixels)
        self._in_flight: Step | None = None
        self._warm_up_sampler()

    @classmethod
    def equipped(cls, spec: WorkerSpec, runner: ModelRunner, link: Link, timeout: float) -> Self:
        engine = cls(runner, link, timeout, load_toolkit(spec, runner))
        engine.pacer = make_pacer(spec, runner.device.type)
        return engine

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self.compiling

    def status(self) -> Status:
        return replace(super().status(), processors=tuple(self._toolkit.processors))

    def handle(self, peer: Peer, message: Message | PeerGone, data: Tensor | None = None) -> None:
        match message:
            case Generate():
                images = self._pixels_from[peer].restore(message.images)
                try:
                    self._add(peer, replace(message, images=images))
                except RequestFault as fault:
                    self.link.send(peer, Updates([fault.update(message.id)]))
            case Cancel():
                if generation := self._generations.get((peer, message.id)):
                    self._finish(generation)
            case PeerGone():
                for generation in list(self._generations.values()):
                    if generation.gateway == peer:
                        self._finish(generation)
                self._pixels_from.pop(peer, None)
                super().handle(peer, message)
            case _:
                super().handle(peer, message, data)

    def _add(self, gateway: Peer, request: Generate) -> None:
        generation = Generation(gateway, request, self.runner.page_size)
        sampling, toolkit = request.sampling, self._toolkit
        tokens = [*request.tokens, *sampling.logit_bias, *sampling.stop_tokens]
        if fault := self._find_fault(tokens, generation.max_length):
            raise RequestFault(fault)
        if not request.prompt_len <= len(request.tokens) <= generation.gap:
            raise RequestFault("the tokens do not fit the prompt's length and the limit")
        if fault := self._find_image_fault(generation):
            raise RequestFault(fault)
        if generation.tiles and generation.tiles[-1].end > request.prompt_len:
            raise RequestFault("an image goes on past the prompt")
        if (gateway, request.id) in self._generations:
            raise RequestFault("its id is in use")
        generation.tokenizer, generation.jumps = toolkit.tokenizer, toolkit.jumps_forward
        for call in sampling.processors:
            generation.processors.append((call.name, make_processor(toolkit.processors, call)))

        if sampling.grammar is None:
            self.scheduler.add(generation)
        elif toolkit.grammars:
            output = request.tokens[request.prompt_len :]
            future = self._compile_threads.submit(toolkit.grammars.start, sampling.grammar, output)
            future.add_done_callback(lambda _: self.wake())
            self.compiling[generation] = future
        else:
            raise RequestFault("this engine has no tokenizer for grammars")
        self._generations[gateway, request.id] = generation

    def _prepare(self) -> None:
        for generation in [each for each, future in self.compiling.items() if future.done()]:
            try:
                generation.constraint = self.compiling[generation].result()
            except GrammarError as error:
                self._fail(generation, str(error), "grammar")
            else:
                del self.compiling[generation]
                self.scheduler.add(generation)

    def _fail(self, sequence: Generation, fault: str, field: str | None = None) -> None:
        self._finish(sequence)
        self.link.send(sequence.gateway, Updates([RequestFault(fault, field).update(sequence.id)]))

    def _finish(self, generation: Generation) -> None:
        generation.is_finished = True
        del self._generations[generation.gateway, generation.id]
        if compiling := self.compiling.pop(generation, None):
            compiling.cancel()
        else:
            self._remove(generation)
        if self._toolkit.speculator:
            self._toolkit.speculator.forget(generation)

    def _on_admit(self, sequence: Generation) -> None:
        self.importer.fetch_next(sequence)

    def _hold(self, chunks: list[Chunk[Generation]], now: float) -> float:
        importer = self.importer
        return self.pacer.hold(chunks, now, importer.awaits_computing, importer.num_computing > 1)

    def _run(self, chunks: list[Chunk[Generation]]) -> bool:
        launched = self._launch_step(self._propose(chunks)) if chunks else None
        due = [self._in_flight] if self._in_flight else []
        self._in_flight = launched
        if launched and (launched.plan.is_urgent or not self.steps_ahead):
            due.append(launched)
            self._in_flight = None
        for step in due:
            self._commit_step(step)
        return bool(launched or due)

    def _propose(self, chunks: list[Chunk[Generation]]) -> Plan:
        capacity, speculator = self.runner.capacity, self._toolkit.speculator
        rows = max_sampled_rows(capacity.sequences)
        return propose(chunks, self.scheduler, speculator, capacity.step_tokens, rows)

    def _launch_step(self, plan: Plan) -> Step:
        masks = None
        if any(row.generation.constraint for row in plan.rows):
            masks = PendingMasks(plan.rows, self.runner.config.vocab_size, self._mask_thread)
        previous = self._in_flight and self._in_flight.samples
        sampled = previous.tokens if previous else None
        hidden = self._launch(plan.chunks, sampled)
        step = Step(plan, Fence(hidden.device))

        end_row = 0
        for generation, start, end in plan.chunks:
            end_row += end - start
            if generation.next_scored < generation.prompt_len:
                self._score(step, generation, hidden[end_row - (end - start) : end_row], start)
            if end == len(generation.tokens) and not generation.is_growing:
                step.prompts_only.append(generation)
        if plan.rows:
            if len(plan.rows) < len(hidden):
                hidden = hidden[upload(plan.hidden_rows, np.int64, hidden.device)]
            generations, lengths = map(list, zip(*plan.rows, strict=True))
            model = self.runner.model
            step.samples = PendingSamples(model, hidden, generations, sampled, lengths, masks)
            for row, (generation, length) in enumerate(plan.rows):
                generation.mark_sampling()
                if length == len(generation.tokens):
                    generation.tokens.append(~row)
        return step

    def _score(self, step: Step, generation: Generation, hidden: Tensor, start: int) -> None:
        """Launches logprobs of the prompt tokens that follow `hidden`'s, which begin at `start`."""
        end = min(start + len(hidden) + 1, generation.prompt_len)
        while (first := generation.next_scored) < end:
            last = generation.next_scored = min(first + SCORED_ROWS, end)
            logits = self.runner.model.logits(hidden[first - 1 - start : last - 1 - start])
            tokens = upload(generation.tokens[first:last], np.int64, hidden.device)
            counts = [generation.sampling.top_logprobs] * len(tokens)
            step.scores.append((generation, PendingLogprobs(logits, tokens, counts)))

    def _commit_step(self, step: Step) -> None:
        by_gateway: dict[Peer, list[Update]] = {}
        for generation, updates in commit_step(step, self.runner.capacity.step_tokens).items():
            if (drafted := updates[0].drafted) and self._toolkit.speculator:
                accepted = updates[0].origins.count(Origin.DRAFTED)
                self._toolkit.speculator.record(generation, drafted, accepted)
            by_gateway.setdefault(generation.gateway, []).extend(updates)
            if generation.is_finished:
                self._finish(generation)
        # First, so that a gateway never sees a request end before it knows of its pages.
        self._report_cache_changes()
        for gateway, updates in by_gateway.items():
            self.link.send(gateway, Updates(updates))

    def _warm_up_sampler(self) -> None:
        model = self.runner.model
        hidden = torch.zeros(1, model.config.hidden_size, dtype=model.dtype, device=model.device)
        elaborate = Sampling(
            max_tokens=1, temperature=1, top_p=0.5, repetition_penalty=2, top_logprobs=1
        )
        for sampling in (Sampling(max_tokens=1), elaborate):
            row = Generation(b"", Generate(0, b"", [0], 1, sampling), self.runner.page_size)
            PendingSamples(model, hidden, [row], None).wait()
        mask = np.ones((1, -(-self.runner.config.vocab_size // 32)))
        arguments = (upload(each, np.int32, hidden.device) for each in ([0], mask))
        model.kernels.apply_masks(model.logits(hidden), *arguments)
