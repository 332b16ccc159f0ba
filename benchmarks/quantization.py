"""Each weight format against the plain checkpoint. Prints a Markdown table.

python -m benchmarks.quantization HuggingFaceTB/SmolLM2-135M-Instruct
python -m benchmarks.quantization FOLDER --dummy --formats plain int4

It runs one decode worker's model in this process, on a GPU if there is one. A step is the forward
pass and the logits, in CUDA graphs where a worker would use them. The KV pool takes what the
weights leave of a GPU, and has a fixed size on CPU.
"""

import argparse
import gc
import math
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

from kvrelay.config.worker import WorkerSpec
from kvrelay.engine.runner import ModelRunner
from kvrelay.options import EngineOptions, Quantization
from kvrelay.worker.startup import start_runner
from kvrelay_cli.launcher.models import prepare_model
from kvrelay_kernels.batch import Span

FORMATS: dict[str, tuple[Quantization | None, bool]] = {
    "plain": (None, False),
    "fp8": ("fp8", False),
    "int4": ("int4", False),
    "mxfp4": ("mxfp4", False),
    "mxfp4-packed": ("mxfp4", True),
}
STREAMS = (1, 4, 8)
WINDOW = 512  # tokens that are scored together
CONTEXT = 128  # of each stream, before it decodes
REPEATS = 5


def pages(runner: ModelRunner, stream: int) -> list[int]:
    count = WINDOW // runner.page_size
    return list(range(stream * count, (stream + 1) * count))


def perplexity(runner: ModelRunner, tokens: list[int]) -> float:
    losses = []
    for start in range(0, len(tokens) - WINDOW + 1, WINDOW):
        window = tokens[start : start + WINDOW]
        logits = runner.model.logits(runner.run([Span(window[:-1], 0, pages(runner, 0))]))
        losses.append(
            F.cross_entropy(logits, torch.tensor(window[1:], device=runner.device)).item()
        )
    return math.exp(statistics.mean(losses))


def tokens_per_second(runner: ModelRunner, tokens: list[int], streams: int, steps: int) -> float:
    """The median of several runs. Each stream reads its own text, and so has its own experts."""
    texts = [tokens[stream * WINDOW : (stream + 1) * WINDOW] for stream in range(streams)]
    tables = [pages(runner, stream) for stream in range(streams)]
    for text, table in zip(texts, tables, strict=True):
        runner.run([Span(text[:CONTEXT], 0, table)])

    def decode() -> float:
        started = time.perf_counter()
        for at in range(CONTEXT, CONTEXT + steps):
            spans = [Span([text[at]], at, table) for text, table in zip(texts, tables, strict=True)]
            logits = runner.model.logits(runner.run(spans))
        logits[0, 0].item()  # waits for the device
        return streams * steps / (time.perf_counter() - started)

    decode()
    return statistics.median(decode() for _ in range(REPEATS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--dummy", action="store_true", help="random weights, and no perplexity")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--text", type=Path, help="by default, the reference in Python's help()")
    parser.add_argument("--tokens", type=int, default=4096, help="of the text, for perplexity")
    parser.add_argument(
        "--steps", type=int, help="in a timed run: 128 on a GPU, 8 on CPU, 0 for none"
    )
    args = parser.parse_args()
    steps = (128 if torch.cuda.is_available() else 8) if args.steps is None else args.steps
    if not 0 <= steps <= WINDOW - CONTEXT or args.tokens < WINDOW:
        parser.error(f"--steps is at most {WINDOW - CONTEXT}, and --tokens at least {WINDOW}")

    folder, config = prepare_model(args.model, None, with_weights=not args.dummy)
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(folder).encode(text, verbose=False)
    if len(tokens) < (needed := max(STREAMS) * WINDOW):
        parser.error(f"the text has {len(tokens)} tokens, and {needed} are needed")

    speed_names = [f"Tokens/s at {streams}" for streams in STREAMS]
    print(
        "| "
        + " | ".join(["Format", "Weights, MiB", "KV tokens", "Perplexity", *speed_names])
        + " |"
    )
    print("|---" * (4 + len(STREAMS)) + "|")
    first: list[float] = []
    for name in args.formats:
        quantization, packed_scales = FORMATS[name]
        options = EngineOptions(
            quantization=quantization,
            packed_scales=packed_scales,
            dtype=args.dtype,
            load_format="dummy" if args.dummy else "auto",
        )
        runner = start_runner(
            WorkerSpec(role="decode", folder=folder, model=config, options=options)
        )
        figures = [
            runner.model.weight_bytes / 2**20,
            runner.capacity.pages * runner.page_size,
            math.nan if args.dummy else perplexity(runner, tokens[: args.tokens]),
            *(tokens_per_second(runner, tokens, n, steps) if steps else math.nan for n in STREAMS),
        ]
        first = first or figures
        cells = [
            "" if math.isnan(ours) else f"{ours:,.{digits}f} ({ours / theirs:.3f}x)"
            for ours, theirs, digits in zip(figures, first, (1, 0, 2, 1, 1, 1), strict=True)
        ]
        print("| " + " | ".join([name, *cells]) + " |", flush=True)
        del runner  # the next pool is sized from the memory that is left
        gc.collect()


if __name__ == "__main__":
    main()
