"""Runs the same steps eagerly and as replays of CUDA graphs."""

import random
from collections.abc import Iterator

from msgspec.structs import replace
from torch import Tensor

from kvrelay.engine.graphs import cuda_capture
from kvrelay.engine.runner import ModelRunner
from kvrelay.worker.startup import start_runner
from kvrelay_cli.commands.check.compare import TOLERANCES, judge, relative_error
from kvrelay_cli.commands.check.model import VOCAB_SIZE
from kvrelay_cli.commands.check.results import Finding, Job, NotApplicableError
from kvrelay_kernels.batch import Span

# Each step gives three sequences this many new tokens. None fills its graph, and the decodes
# replay one graph twice, which shows an input that was fixed at capture.
STEPS = {
    "prompts": (40, 17, 2),
    "decodes": (1, 1, 1),
    "more decodes": (1, 1, 1),
    "a chunk beside decodes": (1, 30, 1),
}
MOST_TOKENS = sum(map(max, STEPS.values()))  # that a sequence can reach
ROUNDINGS = 3  # errors add up over the model's layers


def compare_with_eager(job: Job) -> Iterator[Finding]:
    spec = job.read_spec()
    if (spec.options.device, spec.options.kernels) != ("cuda", "triton"):
        raise NotApplicableError("only Triton kernels on a GPU run in graphs")
    # Start-up would only warn of a failed capture, so this stage makes its own.
    runner = start_runner(replace(spec, options=replace(spec.options, cuda_graphs=False)))
    eager = _run_steps(runner)
    runner.capture_graphs(cuda_capture())
    replayed = _run_steps(runner)
    tolerance = ROUNDINGS * TOLERANCES[runner.model.dtype]
    for name, actual, expected in zip([*STEPS, "the KV pool"], replayed, eager, strict=True):
        yield judge(name, [relative_error(actual, expected)], tolerance)


def _run_steps(runner: ModelRunner) -> list[Tensor]:
    """Returns each step's hidden states, and then the pool with a row for each token."""
    runner.pool.zero_()
    rng, pages = random.Random(0), -(-MOST_TOKENS // runner.page_size)
    lengths, results = [0, 0, 0], []
    for counts in STEPS.values():
        spans = []
        for index, count in enumerate(counts):
            tokens = rng.choices(range(VOCAB_SIZE), k=count)
            spans.append(Span(tokens, lengths[index], range(index * pages, (index + 1) * pages)))
            lengths[index] += count
        results.append(runner.run(spans).clone())
    return [*results, runner.pool.flatten(-2).clone()]
