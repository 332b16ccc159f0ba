"""The body of a forked process that runs one `kvrelay` command, perhaps with a fault built in."""

import os
import resource
import signal
import sys
import threading
import time

MARK = [7, 7, 7, 7]  # a prompt that holds these tokens sets a worker's fault off


def run(arguments, log, fault, environment):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    sys.argv = ["kvrelay", *arguments]
    if fault:
        globals()[fault]()

    from kvrelay_cli.main import main

    main()


def _on_mark(action):
    from kvrelay.engine.runner import ModelRunner

    run_step = ModelRunner.run
    written = {}  # by page and position, since a full step may end in the middle of the mark

    def ends_mark(span, page_size):
        positions = range(max(span.start - len(MARK) + 1, 0), span.start + len(span.tokens))
        slots = [(span.pages[position // page_size], position) for position in positions]
        written.update(zip(slots[-len(span.tokens) :], span.tokens, strict=True))
        tokens = [written.get(slot) for slot in slots]
        return any(tokens[at : at + len(MARK)] == MARK for at in range(len(tokens)))

    def run_marked(runner, spans, *more):
        if any(ends_mark(span, runner.page_size) for span in spans):
            action(runner)
        return run_step(runner, spans, *more)

    ModelRunner.run = run_marked


def crashes():
    _on_mark(lambda _: os.kill(os.getpid(), signal.SIGKILL))


def stops():
    _on_mark(lambda _: os.kill(os.getpid(), signal.SIGSTOP))


def hangs():
    _on_mark(lambda _: time.sleep(3600))


def crawls():
    """The step takes three seconds, as that of a model with ten slow layers would."""

    def ten_layers(runner):
        for _ in range(10):
            runner.model.layers_run += 1
            time.sleep(0.3)

    _on_mark(ten_layers)


def dawdles():
    """Every step takes 5 ms more, so that a stream lasts long enough to be disturbed."""
    from kvrelay.engine.runner import ModelRunner

    run_step = ModelRunner.run
    ModelRunner.run = lambda *arguments: (time.sleep(0.005), run_step(*arguments))[1]


def withholds():
    """Frames of KV wait on their way out, until SIGUSR1."""
    from kvrelay.transfer.copier import Copier

    to_frame, released = Copier.to_frame, threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: released.set())

    def delay(then):
        return lambda frame: (print("withheld a frame", flush=True), released.wait(), then(frame))

    Copier.to_frame = lambda copier, data, then, fail: to_frame(copier, data, delay(then), fail)


def panics():
    """A Rust library's panic is a BaseException."""

    def panic(_):
        raise type("PanicException", (BaseException,), {})

    _on_mark(panic)


def has_small_limits():
    """A gateway's limits are small enough to be reached in a moment."""
    from kvrelay_gateway import limits

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    limits.HEADER_SECONDS, limits.STALLED_READER_SECONDS = 2, 8
    limits.MAX_PROMPT_BYTES, limits.MAX_REPLY_BYTES, limits.MAX_BACKLOG_BYTES = 2**20, 2**22, 2**20


def has_full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def rereads_hub():
    """The hub's client read its variables when the parent of this process imported it."""
    from huggingface_hub import constants

    constants.ENDPOINT, constants.HF_HUB_CACHE = os.environ["HF_ENDPOINT"], os.environ["HF_HOME"]
    constants.HUGGINGFACE_CO_URL_TEMPLATE = (
        constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"
    )


def computes_prompts_slowly():
    """A token takes 3 ms, as it does for a real model on CPU."""
    from kvrelay.engine.runner import ModelRunner

    run_step = ModelRunner.run

    def run_slowly(runner, spans, *more):
        time.sleep(0.003 * sum(len(span.tokens) for span in spans))
        return run_step(runner, spans, *more)

    ModelRunner.run = run_slowly
