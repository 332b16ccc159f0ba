"""Writes and compiles each new grammar in a disposable process, since one can crash llguidance."""

import asyncio
import socket
import subprocess
import sys
from collections import OrderedDict, defaultdict
from dataclasses import dataclass

import msgspec

from kvrelay.files import temporary_file
from kvrelay.tokenizer import TokenizerInfo
from kvrelay_gateway.errors import ApiError, bad_field
from kvrelay_gateway.input.structured.sources import GrammarSource
from kvrelay_gateway.input.structured.validation import (
    TIME_LIMIT_SECONDS,
    ValidationResult,
)
from kvrelay_gateway.limits import MAX_GRAMMAR_CHARS, MAX_SCHEMA_REFS

CACHED_RESULTS = 256
CHECKS_OF_A_TENANT = 4  # at once
CHECKS_OF_ALL = 8


@dataclass
class _Check:
    task: asyncio.Task[ValidationResult]
    waiters: int = 0


class GrammarChecker:
    """Its helper holds the tokenizer, forks for each check, and exits when the gateway does."""

    def __init__(self, tokenizer: TokenizerInfo) -> None:
        self._tokenizer = temporary_file(msgspec.json.encode(tokenizer))
        # Both are by tenant too, or a quick answer would tell that another had sent the grammar.
        self._results: OrderedDict[tuple[str, GrammarSource], ValidationResult] = OrderedDict()
        self._running: dict[tuple[str, GrammarSource], _Check] = {}
        self._slots = asyncio.Semaphore(CHECKS_OF_ALL)
        self._own_slots = defaultdict[str, asyncio.Semaphore](
            lambda: asyncio.Semaphore(CHECKS_OF_A_TENANT)
        )
        self._helper, self._channel = self._start_helper()

    async def check(self, source: GrammarSource, tenant: str = "") -> tuple[str, str | None]:
        """Returns the grammar as workers take it, and its trigger if it is lazy."""
        # Tools that are not strict must not fail a request, not even by their size or their cost.
        if _excess(source) and (excess := _excess(source := source.loosened())):
            raise bad_field(source.field, excess)
        key = tenant, source
        try:
            result = self._results.pop(key, None) or await self._join_check(*key)
            if result.grammar is None and (loosened := source.loosened()) != source:
                result = await self._join_check(tenant, loosened)
        except OSError as error:
            raise ApiError(503, f"the grammar could not be checked just now: {error}") from error
        if result.grammar is None and not result.error:  # a busy host may be to blame
            limit = f"too deep or complex to compile; the limit is {TIME_LIMIT_SECONDS} s"
            raise bad_field(source.field, limit)
        self._results[key] = result
        if len(self._results) > CACHED_RESULTS:
            self._results.popitem(last=False)
        if result.grammar is None:
            raise bad_field(result.field or source.field, result.error)
        return result.grammar, result.trigger

    async def _join_check(self, tenant: str, request: GrammarSource) -> ValidationResult:
        """Requests with the same grammar share a check, which ends if they all leave."""
        if not (check := self._running.get((tenant, request))):
            task = asyncio.create_task(self._try(tenant, request))
            check = self._running[tenant, request] = _Check(task)
        check.waiters += 1
        try:
            return await asyncio.shield(check.task)
        finally:
            check.waiters -= 1
            if not check.waiters:
                self._running.pop((tenant, request)).task.cancel()

    async def _try(self, tenant: str, request: GrammarSource) -> ValidationResult:
        async with self._own_slots[tenant], self._slots:
            if self._helper.poll() is not None:
                self._channel.close()
                self._helper, self._channel = self._start_helper()
            loop, (ours, theirs) = asyncio.get_running_loop(), socket.socketpair()
            with ours:  # closing it ends the check's process
                with theirs:
                    socket.send_fds(self._channel, [b"."], [theirs.fileno()])
                ours.setblocking(False)
                answer = bytearray()
                try:
                    await loop.sock_sendall(ours, msgspec.json.encode(request) + b"\n")
                    while piece := await loop.sock_recv(ours, 2**16):
                        answer += piece
                    return msgspec.json.decode(answer, type=ValidationResult)
                except (ConnectionError, msgspec.DecodeError):  # it died without an answer
                    return ValidationResult()

    def _start_helper(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        channel, theirs = socket.socketpair()
        self._tokenizer.seek(0)
        with theirs:
            helper = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "kvrelay_gateway.input.structured.validation",
                    str(theirs.fileno()),
                ],
                stdin=self._tokenizer,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # or Ctrl-C would end it before the drain does
            )
        return helper, channel


def _excess(source: GrammarSource) -> str | None:
    if sum(map(len, source.texts)) > MAX_GRAMMAR_CHARS:
        return f"may have at most {MAX_GRAMMAR_CHARS} characters"
    if sum(each.count('"$ref"') for each in source.texts) > MAX_SCHEMA_REFS:
        return f"may have at most {MAX_SCHEMA_REFS} uses of $ref"
    return None
