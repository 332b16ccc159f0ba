"""A request's life on a decode worker.

1. `Generate` queues it, once a thread has compiled its grammar, if it has one. It is admitted with
   room for all its tokens, reusing cached pages.
2. If more than a short remainder is missing, the full pages are fetched: from a worker that holds
   them, or from a prefill worker, or from a spare one if that fails.
3. Steps compute the rest, the prompt's tail at least, and then sample a token each, and one more
   after each proposed token.
4. Tokens are committed, with any run that the grammar then forces, and sent to the gateway, until
   a stop token, the grammar's end, the limit or `Cancel`.

On a GPU, scheduling overlaps: a step is launched before the previous one's tokens reach the host,
and takes them from the device, through placeholders. A sequence that has stopped wastes one row.
Grammars, processors and drafts need the tokens themselves, so their steps are read at once.
A lazy grammar costs nothing until it takes hold, and then wastes the one row that was in flight.
"""

from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kvrelay.config.worker import WorkerSpec
from kvrelay.device import upload
from kvrelay.engine.core import Engine
from kvrelay.engine.runner import ModelRunner
from kvrelay.engine.scheduler import Chunk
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
from kvrelay_decode.dependencies import DecodeDependencies, load_dependencies
from kvrelay_decode.faults import RequestFault
from kvrelay_decode.generation import Generation
from kvrelay_decode.grammar import Guide
from kvrelay_decode.pacing import Pacer, make_pacer
from kvrelay_decode.processors import make_processor
from kvrelay_decode.sampling.penalties import TokenCounts
from kvrelay_decode.sampling.sampler import PendingSamples
from kvrelay_decode.step import Step, plan_step

COMPILE_THREADS = 2  # for each tenant, so that one slow grammar holds up no other


class DecodeEngine(Engine[Generation]):
    def __init__(
        self,
        runner: ModelRunner,
        link: Link,
        transfer_timeout: float,
        dependencies: DecodeDependencies | None = None,
    ) -> None:
        super().__init__(runner, link, transfer_timeout)
        # On CPU a launch is the work itself, so overlap would only delay tokens.
        self.overlap_scheduling = runner.device.type == "cuda"
        self.pacer = Pacer(0)
        self.compiling: dict[Generation, Future[Guide]] = {}
        self._dependencies = dependencies or DecodeDependencies()
        self._compile_threads = defaultdict[str, ThreadPoolExecutor](
            lambda: ThreadPoolExecutor(COMPILE_THREADS, thread_name_prefix="grammar")
        )
        self._token_counts = TokenCounts(runner.capacity.sequences)
        self._mask_thread = ThreadPoolExecutor(1, thread_name_prefix="masks")
        self._generations: dict[tuple[Peer, int], Generation] = {}
        self._pixels_from: dict[Peer, ReceivedPixels] = defaultdict(ReceivedPixels)
        self._in_flight: Step | None = None
        self._warm_up_sampler()

    @classmethod
    def equipped(cls, spec: WorkerSpec, runner: ModelRunner, link: Link, timeout: float) -> Self:
        engine = cls(runner, link, timeout, load_dependencies(spec, runner))
        engine.pacer = make_pacer(spec, runner.device.type)
        return engine

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self.compiling

    def status(self) -> Status:
        return replace(super().status(), processors=tuple(self._dependencies.processors))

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
        sampling, dependencies = request.sampling, self._dependencies
        tokens = [*request.tokens, *sampling.logit_bias, *sampling.stop_tokens]
        if fault := self._find_fault(tokens, generation.max_length):
            raise RequestFault(fault)
        if not request.prompt_len <= len(request.tokens) <= generation.gap:
            raise RequestFault("the tokens do not fit the prompt's length and the limit")
        if request.pooling and sampling.max_tokens:
            raise RequestFault("a prompt that is pooled generates nothing")
        if fault := self._find_image_fault(generation):
            raise RequestFault(fault)
        if generation.tiles and generation.tiles[-1].end > request.prompt_len:
            raise RequestFault("an image goes on past the prompt")
        if (gateway, request.id) in self._generations:
            raise RequestFault("its id is in use")
        generation.tokenizer, generation.jumps = dependencies.tokenizer, dependencies.jumps_forward
        for call in sampling.processors:
            generation.processors.append((call.name, make_processor(dependencies.processors, call)))

        if sampling.grammar is None:
            self.scheduler.add(generation)
        elif dependencies.grammars:
            output = request.tokens[request.prompt_len :]
            future = self._compile_threads[request.tenant].submit(
                dependencies.grammars.start, sampling.grammar, output, sampling.grammar_trigger
            )
            future.add_done_callback(lambda _: self.wake())
            self.compiling[generation] = future
        else:
            raise RequestFault("this engine has no tokenizer for grammars")
        self._generations[gateway, request.id] = generation

    def _prepare(self) -> None:
        for generation in [each for each, future in self.compiling.items() if future.done()]:
            try:
                generation.guide = self.compiling[generation].result()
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
        self._token_counts.forget(generation)
        if self._dependencies.speculator:
            self._dependencies.speculator.forget(generation)

    def _on_admit(self, sequence: Generation) -> None:
        self.receiver.fetch_next(sequence)

    def _hold(self, chunks: list[Chunk[Generation]], now: float) -> float:
        receiver = self.receiver
        return self.pacer.hold(chunks, now, receiver.awaits_computing, receiver.num_computing > 1)

    def _run(self, chunks: list[Chunk[Generation]]) -> bool:
        previous, step = self._in_flight, None
        if chunks:
            speculator = self._dependencies.speculator
            step = plan_step(chunks, self.scheduler, speculator, self.runner.capacity)
            step.launch(
                self.runner.model, self._launch, previous, self._mask_thread, self._token_counts
            )
        self._in_flight = step if step and self.overlap_scheduling and not step.is_urgent else None
        if previous:
            self._commit(previous)
            # A lazy grammar may just have taken hold, and the next mask needs every token before.
            if step and any(row.generation.is_guided for row in step.rows):
                self._in_flight = None
        if step and not self._in_flight:
            self._commit(step)
        return bool(step or previous)

    def _commit(self, step: Step) -> None:
        by_gateway: dict[Peer, list[Update]] = {}
        for generation, updates in step.commit(self.runner.capacity.step_tokens).items():
            if (drafted := updates[0].drafted) and self._dependencies.speculator:
                accepted = updates[0].origins.count(Origin.DRAFTED)
                self._dependencies.speculator.record(generation, drafted, accepted)
            by_gateway.setdefault(generation.gateway, []).extend(updates)
            if generation.is_finished:
                self._finish(generation)
        # Cache changes go first, so that a gateway which gets them directly knows of a request's
        # pages before it sees the request end. Through Redis they may come later.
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
            PendingSamples(model, hidden, [row], None, TokenCounts(1)).wait()
        mask = np.ones((1, -(-self.runner.config.vocab_size // 32)))
        arguments = (upload(each, np.int32, hidden.device) for each in ([0], mask))
        model.kernels.apply_masks(model.logits(hidden), *arguments)
