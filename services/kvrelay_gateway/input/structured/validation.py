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
from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark
from msgspec import Struct

from kvrelay.grammar import GrammarError, grammar_tokenizer, new_matcher, raise_if_failed
from kvrelay.tokenizer import TokenizerInfo

TIME_LIMIT_SECONDS = 3
# Less than any worker's thread has, so that a grammar which passes here cannot overflow there.
STACK_BYTES = 3 * 2**19
MEMORY_BYTES = 2**31


class ValidationRequest(Struct, frozen=True):
    frame: str | None
    body: str | None


class ValidationResult(Struct, frozen=True):
    grammar: str | None = None
    error: str = ""


def validate(request: ValidationRequest, tokenizer: LLTokenizer) -> ValidationResult:
    grammars = [{"lark_grammar": request.frame}] if request.frame else []
    if request.body is not None:
        try:
            grammars.append({"name": "body", "lark_grammar": any_to_lark(request.body)})
        except Exception as error:  # the converter raises plain ones
            return ValidationResult(
                error=f"it is neither Lark, with a start rule, nor GBNF: {error}"[:500]
            )
    grammar = msgspec.json.encode({"grammars": grammars}).decode()
    try:
        matcher = new_matcher(tokenizer, grammar)
        matcher.compute_bitmask()  # some grammars compile, and then allow nothing
        raise_if_failed(matcher)
    except GrammarError as error:
        return ValidationResult(error=str(error))
    return ValidationResult(grammar)


def _answer(channel: socket.socket, tokenizer: LLTokenizer) -> None:
    signal.alarm(TIME_LIMIT_SECONDS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash may quote the grammar
    threading.stack_size(STACK_BYTES)
    request = msgspec.json.decode(channel.makefile("rb").readline(), type=ValidationRequest)
    # The gateway sends nothing more, so SIGIO means that it has hung up, and ends this process.
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([channel], [], [], 0)[0]:
        return
    result = ThreadPoolExecutor(1).submit(validate, request, tokenizer).result()
    fcntl.fcntl(channel, fcntl.F_SETFL, 0)
    channel.sendall(msgspec.json.encode(result))


def main() -> None:
    tokenizer = grammar_tokenizer(msgspec.json.decode(sys.stdin.buffer.read(), type=TokenizerInfo))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombie is left
    gateway = socket.socket(fileno=int(sys.argv[1]))
    while descriptors := socket.recv_fds(gateway, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as channel:
            if os.fork() == 0:
                try:
                    _answer(channel, tokenizer)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
