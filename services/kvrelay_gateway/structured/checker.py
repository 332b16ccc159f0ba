"""Compiles each new grammar once in a disposable process, since a grammar can crash llguidance."""

import asyncio
import socket
import subprocess
import sys
import tempfile
from collections import OrderedDict

import msgspec

from kvrelay.grammar import Lexicon
from kvrelay_gateway.api.schema import MAX_GRAMMAR_CHARS, MAX_SCHEMA_REFS
from kvrelay_gateway.errors import bad_field
from kvrelay_gateway.structured.sources import GrammarSource
from kvrelay_gateway.structured.trial import TIME_LIMIT_SECONDS, Trial, Verdict

CACHED_VERDICTS = 256
CONCURRENT_TRIALS = 4


class GrammarChecker:
    """Its helper holds the tokenizer, forks for each trial, and exits when the gateway does."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._verdicts: OrderedDict[Trial, asyncio.Task[Verdict]] = OrderedDict()
        self._slots = asyncio.Semaphore(CONCURRENT_TRIALS)
        self._helper, self._door = self._start_helper()

    async def check(self, source: GrammarSource) -> str:
        """Returns the grammar as workers take it."""
        texts = [each for each in (source.frame, source.body) if each]
        if sum(map(len, texts)) > MAX_GRAMMAR_CHARS:
            raise bad_field(source.field, f"may have at most {MAX_GRAMMAR_CHARS} characters")
        if sum(each.count('"$ref"') for each in texts) > MAX_SCHEMA_REFS:
            raise bad_field(source.field, f"may have at most {MAX_SCHEMA_REFS} uses of $ref")

        trial = Trial(source.frame, source.body)
        task = self._verdicts.pop(trial, None) or asyncio.create_task(self._try(trial))
        self._verdicts[trial] = task
        if len(self._verdicts) > CACHED_VERDICTS:
            self._verdicts.popitem(last=False)
        verdict = await asyncio.shield(task)  # other requests may be waiting for it too
        if verdict.grammar is not None:
            return verdict.grammar
        if not verdict.error:  # a busy host may be to blame, so it gets another try next time
            self._verdicts.pop(trial, None)
        limit = f"too deep or complex to compile; the limit is {TIME_LIMIT_SECONDS} s"
        raise bad_field(source.field, verdict.error or limit)

    async def _try(self, trial: Trial) -> Verdict:
        async with self._slots:
            if self._helper.poll() is not None:
                self._door.close()
                self._helper, self._door = self._start_helper()
            ours, theirs = socket.socketpair()
            reader, writer = await asyncio.open_connection(sock=ours)
            try:
                with theirs:
                    socket.send_fds(self._door, [b"."], [theirs.fileno()])
                writer.write(msgspec.json.encode(trial))
                writer.write_eof()
                return msgspec.json.decode(await reader.read(), type=Verdict)
            except (OSError, msgspec.DecodeError):  # it died without an answer
                return Verdict()
            finally:
                writer.close()

    def _start_helper(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        door, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as lexicon:
            lexicon.write(msgspec.json.encode(self._lexicon))
            lexicon.seek(0)
            helper = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "kvrelay_gateway.structured.trial",
                    str(theirs.fileno()),
                ],
                stdin=lexicon,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # or Ctrl-C would end it before the drain does
            )
        return helper, door
