"""The checker's helper process. It forks for each socket that it is passed, and answers on it."""

import fcntl
import os
import resource
import select
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
from msgspec import Struct

from kvrelay.grammar import GrammarError
from kvrelay.tokenizer import TokenizerInfo
from kvrelay_gateway.input.structured.sources import GrammarSource
from kvrelay_gateway.input.structured.writer import GrammarWriter, ToolError

TIME_LIMIT_SECONDS = 3
# Less than any worker's thread has, so that a grammar which passes here cannot overflow there.
STACK_BYTES = 3 * 2**19
MEMORY_BYTES = 2**31


class ValidationResult(Struct, frozen=True):
    grammar: str | None = None
    trigger: str | None = None
    error: str = ""
    field: str | None = None  # to blame, if it is not the source's own


def validate(source: GrammarSource, writer: GrammarWriter) -> ValidationResult:
    try:
        return ValidationResult(*writer.write(source))
    except ToolError as error:
        return ValidationResult(error=str(error), field="tools")
    except GrammarError as error:
        return ValidationResult(error=str(error))


def _answer(channel: socket.socket, writer: GrammarWriter) -> None:
    signal.alarm(TIME_LIMIT_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash may quote the grammar
    threading.stack_size(STACK_BYTES)
    request = msgspec.json.decode(channel.makefile("rb").readline(), type=GrammarSource)
    # The gateway sends nothing more, so SIGIO means that it has hung up, and ends this process.
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([channel], [], [], 0)[0]:
        return
    result = ThreadPoolExecutor(1).submit(validate, request, writer).result()
    fcntl.fcntl(channel, fcntl.F_SETFL, 0)
    channel.sendall(msgspec.json.encode(result))


def main() -> None:
    writer = GrammarWriter(msgspec.json.decode(sys.stdin.buffer.read(), type=TokenizerInfo))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombie is left
    gateway = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(gateway, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as channel:
            if os.fork() == 0:
                try:
                    _answer(channel, writer)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
