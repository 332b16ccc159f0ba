"""Turns a finished step into each generation's news."""

from dataclasses import dataclass, field

from kvrelay.engine.device import Fence
from kvrelay.grammar import GrammarError
from kvrelay.protocol.messages import Logprob, Update
from kvrelay_decode.faults import RequestFault
from kvrelay_decode.generation import Generation
from kvrelay_decode.logprobs import PendingLogprobs
from kvrelay_decode.proposals import Plan
from kvrelay_decode.sampler import PendingSamples

# A generation's tokens as one update, and then an error if it has failed.
News = dict[Generation, list[Update]]


@dataclass
class Step:
    """A launched step, whose results are still on their way."""

    plan: Plan
    fence: Fence
    samples: PendingSamples | None = None
    scores: list[tuple[Generation, PendingLogprobs]] = field(default_factory=list)
    prompts_only: list[Generation] = field(default_factory=list)  # done, and wanting no token


def commit_step(step: Step, longest_jump: int) -> News:
    """Waits for the device. A generation that has news and `is_finished` has just ended."""
    step.fence.wait()
    for chunk in step.plan.chunks:
        chunk.sequence.steps += 1
    for generation, scores in step.scores:
        assert generation.prompt_logprobs is not None
        generation.prompt_logprobs += scores.wait()

    news: News = {}
    for row, (generation, token, logprob) in enumerate(step.samples.wait() if step.samples else []):
        # With no proposal or placeholder left, the row follows a draft that was rejected.
        if not generation.is_finished and generation.num_committed < len(generation.tokens):
            assert step.samples is not None
            if fault := step.samples.faults.get(row):
                _fail(news, generation, fault)
            else:
                _commit(news, generation, token, logprob)
    for generation, updates in news.items():
        updates[0].drafted = step.plan.drafted.get(generation, 0)
        if generation.forced and not generation.needs_every_logit:
            _jump(news, generation, longest_jump)
    for generation in step.prompts_only:
        if not generation.is_finished:
            news[generation] = [generation.update([], None, "length")]
    return news


def _jump(news: News, generation: Generation, longest: int) -> None:
    """The run is sent now. The next step computes its KV along with the token before it."""
    for _ in range(longest):
        if generation.is_finished or not generation.forced:
            return
        _commit(news, generation, generation.forced[0], None)


def _commit(news: News, generation: Generation, token: int, logprob: Logprob | None) -> None:
    try:
        update = generation.commit(token, logprob)
    except GrammarError as error:
        _fail(news, generation, RequestFault(str(error), "grammar"))
        return
    if (first := news.setdefault(generation, [update])[0]) is not update:
        first.tokens += update.tokens
        first.origins += update.origins
        if first.logprobs and update.logprobs:
            first.logprobs += update.logprobs
        first.finish_reason = update.finish_reason


def _fail(news: News, generation: Generation, fault: RequestFault) -> None:
    generation.is_finished = True
    news.setdefault(generation, []).append(fault.update(generation.id))
