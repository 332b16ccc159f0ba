"""Shows how far a run has come: as a bar on a terminal, and elsewhere as lines of the log."""

import logging
import time
from contextlib import suppress

import msgspec
from tqdm import tqdm

from kvrelay_cli.commands.batch.output import Output

logger = logging.getLogger(__name__)

LOG_SECONDS = 10


class _Details(msgspec.Struct):
    cached_tokens: int


class _Usage(msgspec.Struct):
    """The Responses API has its own names for the two counts."""

    prompt_tokens: int = 0
    input_tokens: int = 0
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None


class _Reply(msgspec.Struct):
    usage: _Usage


class Progress:
    def __init__(self, output: Output, total: int) -> None:
        self._output, self._total = output, total
        self._prompt_tokens = self._cached_tokens = 0
        self._logged_at = time.monotonic()
        # With `disable=None` there is a bar only on a terminal.
        self._bar = tqdm(total=total, initial=output.rows, unit="row", leave=False, disable=None)

    def update(self, reply: object) -> None:
        with suppress(msgspec.ValidationError):
            usage = msgspec.convert(reply, _Reply).usage
            if details := usage.prompt_tokens_details or usage.input_tokens_details:
                self._prompt_tokens += usage.prompt_tokens or usage.input_tokens
                self._cached_tokens += details.cached_tokens
        self._bar.set_postfix_str(self._facts(), refresh=False)
        self._bar.update()
        if self._bar.disable and time.monotonic() - self._logged_at > LOG_SECONDS:
            self._log()

    def close(self) -> None:
        self._bar.close()
        self._log()

    def _facts(self) -> str:
        failed = f"{self._output.failed:,} failed"
        if not self._prompt_tokens:
            return failed
        return f"{failed}, {self._cached_tokens / self._prompt_tokens:.1%} of prompt tokens cached"

    def _log(self) -> None:
        self._logged_at = time.monotonic()
        logger.info("%s", f"{self._output.rows:,} of {self._total:,} rows done, {self._facts()}")
