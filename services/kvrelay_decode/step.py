"""One decode step: its plan, its launch and its commit.

1. `plan_step` lengthens the scheduler's chunks with proposals, which are forced or drafted tokens.
   They take only what is left of the step's budget and of the pool, and live only for that step. So
   they never wait, split or preempt.
2. `Step.launch` queues the forward pass, prompt logprobs and sampling, without waiting for any.
3. `Step.commit` waits for the tokens, and appends them to their generations.
"""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from kvrelay.device import AsyncHostCopy, Event, upload
from kvrelay.engine.scheduler import Chunk, Scheduler
from kvrelay.grammar import GrammarError
from kvrelay.models.base import Model
from kvrelay.protocol.messages import Capacity, Logprob, Update
from kvrelay.worker.memory import SCORED_ROWS, max_sampled_rows
from kvrelay_decode.faults import NOT_FINITE, RequestFault
from kvrelay_decode.generation import Generation
from kvrelay_decode.pooling import pool
from kvrelay_decode.sampling.logprobs import PendingLogprobs
from kvrelay_decode.sampling.penalties import TokenCounts
from kvrelay_decode.sampling.rows import PendingMasks, Row
from kvrelay_decode.sampling.sampler import PendingSamples
from kvrelay_decode.speculation.speculator import Speculator

# For each generation, a step gives its tokens as one update, and then an error if it has failed.
StepOutput = dict[Generation, list[Update]]
# It takes the chunks and the previous step's tokens, and returns `[tokens, hidden]`.
Forward = Callable[[list[Chunk[Generation]], Tensor | None], Tensor]


def plan_step(
    chunks: list[Chunk[Generation]],
    scheduler: Scheduler[Generation],
    speculator: Speculator | None,
    capacity: Capacity,
) -> "Step":
    sampled = [each for each, _, end in chunks if end == len(each.tokens) and each.is_growing]
    step = Step(is_urgent=any(each.is_guided for each in sampled))
    forced = {each: each.forced for each in sampled if each.forced}
    spare_tokens = capacity.step_tokens - sum(end - start for _, start, end in chunks)
    spare = min(spare_tokens, max_sampled_rows(capacity.sequences) - len(sampled))

    drafts: dict[Generation, list[int]] = {}
    if speculator and spare > 0:
        wanted = {}
        for each in sampled:
            if each not in forced and (count := speculator.wanted(each, len(sampled))):
                step.is_urgent = True
                if each.num_committed == len(each.tokens) and (count := min(count, _room(each))):
                    wanted[each] = count
        drafts = speculator.drafter.draft(wanted) if wanted else {}

    added = {}
    for generation, tokens in (forced | drafts).items():
        added[generation] = scheduler.extend(generation, tokens[: min(spare, _room(generation))])
        spare -= added[generation]
    step.drafted = {each: added[each] for each in drafts if added[each]}

    is_sampled, end_row = set(sampled), 0
    for generation, start, planned_end in chunks:
        end = planned_end + added.get(generation, 0)
        step.chunks.append(Chunk(generation, start, end))
        end_row += end - start
        if generation in is_sampled:
            for length in range(planned_end, end + 1):
                step.rows.append(Row(generation, length))
                step.hidden_rows.append(end_row - 1 - (end - length))
    return step


@dataclass
class Step:
    chunks: list[Chunk[Generation]] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)  # to sample
    hidden_rows: list[int] = field(default_factory=list)  # where each is among the step's tokens
    drafted: dict[Generation, int] = field(default_factory=dict)
    is_urgent: bool = False  # the next step cannot be planned without this one's tokens
    # The launch fills these in.
    forward_done: Event | None = None
    samples: PendingSamples | None = None
    scores: list[tuple[Generation, PendingLogprobs]] = field(default_factory=list)
    prompts_only: list[Generation] = field(default_factory=list)  # done, and wanting no token
    embeddings: dict[Generation, AsyncHostCopy] = field(default_factory=dict)  # of some of those

    def launch(
        self,
        model: Model,
        forward: Forward,
        previous: "Step | None",
        mask_thread: Executor,
        token_counts: TokenCounts,
    ) -> None:
        """`previous` is a step that is not yet committed, whose tokens this one's may stand for."""
        masks = None
        if any(row.generation.constraint for row in self.rows):
            masks = PendingMasks(self.rows, model.config.vocab_size, mask_thread)
        sampled = previous.samples.tokens if previous and previous.samples else None
        hidden = forward(self.chunks, sampled)
        self.forward_done = Event(hidden.device)

        end_row = 0
        for generation, start, end in self.chunks:
            own = slice(end_row, end_row := end_row + end - start)
            if generation.next_scored < generation.prompt_len:
                self._score(model, generation, hidden[own], start)
            if generation.pooling:
                generation.pooled = pool(generation, hidden[own], start)
            if end == len(generation.tokens) and not generation.is_growing:
                self.prompts_only.append(generation)
                if generation.pooled is not None:
                    self.embeddings[generation] = AsyncHostCopy(generation.pooled)
        if not self.rows:
            return
        if len(self.rows) < len(hidden):
            hidden = hidden[upload(self.hidden_rows, np.int64, hidden.device)]
        generations, lengths = map(list, zip(*self.rows, strict=True))
        self.samples = PendingSamples(
            model, hidden, generations, sampled, token_counts, lengths, masks
        )
        for row, (generation, length) in enumerate(self.rows):
            generation.mark_sampling()
            if length == len(generation.tokens):
                generation.tokens.append(~row)

    def commit(self, longest_jump: int) -> StepOutput:
        """Waits for the device. A generation that has output and `is_finished` has just ended."""
        assert self.forward_done is not None
        self.forward_done.wait()
        for chunk in self.chunks:
            chunk.sequence.steps += 1
        output: StepOutput = {}
        for generation, scores in self.scores:
            assert generation.prompt_logprobs is not None
            generation.prompt_logprobs += (logprobs := scores.wait())
            if not generation.is_finished and any(math.isnan(each.value) for each in logprobs):
                _fail(output, generation, RequestFault(NOT_FINITE))

        output |= _commit_samples(self.samples) if self.samples else {}
        for generation, updates in output.items():
            updates[0].drafted = self.drafted.get(generation, 0)
            if generation.forced and not generation.needs_every_logit:
                _jump_forward(output, generation, longest_jump)
        for generation in self.prompts_only:
            if not generation.is_finished:
                output[generation] = [self._end_prompt(generation)]
        return output

    def _end_prompt(self, generation: Generation) -> Update:
        update = generation.update([], None, "length")
        if update.prompt and (pending := self.embeddings.get(generation)):
            vector = np.array(pending.wait()[0], "<f4")
            if not np.isfinite(vector).all():
                return RequestFault(NOT_FINITE).update(generation.id)
            update.prompt = replace(update.prompt, embedding=vector.tobytes())
        return update

    def _score(self, model: Model, generation: Generation, hidden: Tensor, start: int) -> None:
        """Launches prompt logprobs from `[tokens, hidden]`, whose first row is of token `start`."""
        end = min(start + len(hidden) + 1, generation.prompt_len)
        while (first := generation.next_scored) < end:
            last = generation.next_scored = min(first + SCORED_ROWS, end)
            logits = model.logits(hidden[first - 1 - start : last - 1 - start])
            tokens = upload(generation.tokens[first:last], np.int64, hidden.device)
            counts = [generation.sampling.top_logprobs] * len(tokens)
            self.scores.append((generation, PendingLogprobs(logits, tokens, counts)))


def _room(generation: Generation) -> int:
    """Returns how many proposals fit. The token after the last one must fit too."""
    return generation.max_length - len(generation.tokens) - 1


def _commit_samples(samples: PendingSamples) -> StepOutput:
    output: StepOutput = {}
    for row, (generation, token, logprob) in enumerate(samples.wait()):
        # With no proposal or placeholder left, the row follows a draft that was rejected.
        if generation.is_finished or generation.num_committed == len(generation.tokens):
            continue
        if fault := samples.faults.get(row):
            _fail(output, generation, fault)
        else:
            _commit_token(output, generation, token, logprob)
    return output


def _jump_forward(output: StepOutput, generation: Generation, longest: int) -> None:
    """Sends a forced run now. The next step computes its KV along with the token before it."""
    for _ in range(longest):
        if generation.is_finished or not generation.forced:
            return
        _commit_token(output, generation, generation.forced[0], None)


def _commit_token(
    output: StepOutput, generation: Generation, token: int, logprob: Logprob | None
) -> None:
    try:
        update = generation.commit(token, logprob)
    except GrammarError as error:
        _fail(output, generation, RequestFault(str(error), "grammar"))
        return
    if (first := output.setdefault(generation, [update])[0]) is not update:
        first.tokens += update.tokens
        first.origins += update.origins
        if first.logprobs and update.logprobs:
            first.logprobs += update.logprobs
        first.finish_reason = update.finish_reason


def _fail(output: StepOutput, generation: Generation, fault: RequestFault) -> None:
    generation.is_finished = True
    output.setdefault(generation, []).append(fault.update(generation.id))
