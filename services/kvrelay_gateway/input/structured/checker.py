"""Compiles each new grammar once in a disposable process, since a grammar can crash llguidance."""

import asyncio
import socket
import subprocess
import sys
import tempfile
from collections import OrderedDict

import msgspec

from kvrelay.tokenizer import TokenizerInfo
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.input.structured.sources import GrammarSource
from kvrelay_gateway.input.structured.validation import (
    TIME_LIMIT_SECONDS,
    ValidationRequest,
    ValidationResult,
)
from kvrelay_gateway.limits import MAX_GRAMMAR_CHARS, MAX_SCHEMA_REFS

CACHED_RESULTS = 256
CONCURRENT_CHECKS = 4


class GrammarChecker:
    """Its helper holds the tokenizer, forks for each check, and exits when the gateway does."""

    def __init__(self, tokenizer: TokenizerInfo) -> None:
        self._tokenizer = tokenizer
        self._results: OrderedDict[ValidationRequest, asyncio.Task[ValidationResult]] = (
            OrderedDict()
        )
        self._slots = asyncio.Semaphore(CONCURRENT_CHECKS)
        self._helper, self._channel = self._start_helper()

    async def check(self, source: GrammarSource) -> str:
        """Returns the grammar as workers take it."""
        texts = [each for each in (source.frame, source.body) if each]
        if sum(map(len, texts)) > MAX_GRAMMAR_CHARS:
            raise bad_field(source.field, f"may have at most {MAX_GRAMMAR_CHARS} characters")
        if sum(each.count('"$ref"') for each in texts) > MAX_SCHEMA_REFS:
            raise bad_field(source.field, f"may have at most {MAX_SCHEMA_REFS} uses of $ref")

        request = ValidationRequest(source.frame, source.body)
        task = self._results.pop(request, None) or asyncio.create_task(self._try(request))
        self._results[request] = task
        if len(self._results) > CACHED_RESULTS:
            self._results.popitem(last=False)
        result = await asyncio.shield(task)  # other requests may be waiting for it too
        if result.grammar is not None:
            return result.grammar
        if not result.error:  # a busy host may be to blame, so it gets another try next time
            self._results.pop(request, None)
        limit = f"too deep or complex to compile; the limit is {TIME_LIMIT_SECONDS} s"
        raise bad_field(source.field, result.error or limit)

    async def _try(self, request: ValidationRequest) -> ValidationResult:
        async with self._slots:
            if self._helper.poll() is not None:
                self._channel.close()
                self._helper, self._channel = self._start_helper()
            ours, theirs = socket.socketpair()
            reader, writer = await asyncio.open_connection(sock=ours)
            try:
                with theirs:
                    socket.send_fds(self._channel, [b"."], [theirs.fileno()])
                writer.write(msgspec.json.encode(request))
                writer.write_eof()
                return msgspec.json.decode(await reader.read(), type=ValidationResult)
            except (OSError, msgspec.DecodeError):  # it died without an answer
                return ValidationResult()
            finally:
                writer.close()

    def _start_helper(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        channel, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as tokenizer:
            tokenizer.write(msgspec.json.encode(self._tokenizer))
            tokenizer.seek(0)
            helper = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "kvrelay_gateway.input.structured.validation",
                    str(theirs.fileno()),
                ],
                stdin=tokenizer,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # or Ctrl-C would end it before the drain does
            )
        return helper, channel
