"""The format of every process's log: lines of text, or JSON objects."""

import json
import logging
import re
from datetime import datetime
from functools import lru_cache
from typing import Any

from kvrelay.options import LogFormat, LogLevel

_PACKAGES = "kvrelay", "kvrelay_cli", "kvrelay_decode", "kvrelay_gateway", "kvrelay_prefill"
_HANDLER = logging.StreamHandler()  # it is set up again once the flags have been read
_NUMBERS = int, float
_PLAIN_VALUE = re.compile(r"[\w./{}:@+-]+", re.ASCII)


def with_fields(**fields: object) -> dict[str, Any]:
    """Returns a log call's `extra`. In text they follow the message, and in JSON they are keys."""
    return {"fields": fields}


class Formatter(logging.Formatter):
    def __init__(self, service: str, format: LogFormat) -> None:
        super().__init__()
        self._service, self._format = service, format

    def format(self, record: logging.LogRecord) -> str:
        """A traceback aside, a record is one line, whatever text a client has put into it."""
        second, offset = _local_time(int(record.created))
        at = f"{second}.{int(record.msecs):03}{offset}"
        message, fields = record.getMessage(), getattr(record, "fields", {})
        traceback = self.formatException(record.exc_info) if record.exc_info else None
        if self._format == "json":
            head = {"time": at, "level": record.levelname, "service": self._service}
            tail = {"traceback": traceback} if traceback else {}
            return json.dumps(head | {"message": message} | fields | tail)
        pairs = [
            f"{name}={value if isinstance(value, _NUMBERS) else _quoted(value)}"
            for name, value in fields.items()
            if name != "request_id"
        ]
        line = " ".join(
            [at, f"{record.levelname:7}", f"{self._service:9}", _escaped(message), *pairs]
        )
        return f"{line}\n{traceback}" if traceback else line


def start_logging(service: str, level: LogLevel = "info", format: LogFormat = "text") -> None:
    """Other libraries are heard only from warnings up, since some log what they are sent."""
    threshold = logging.getLevelNamesMapping()[level.upper()]
    _HANDLER.setFormatter(Formatter(service, format))
    logging.basicConfig(handlers=[_HANDLER])
    logging.getLogger().setLevel(max(threshold, logging.WARNING))
    logging.captureWarnings(True)
    # No line shows its caller or thread. Python's logging HOWTO gives these to spare finding them.
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(threshold)


@lru_cache(1)
def _local_time(timestamp: int) -> tuple[str, str]:
    """Returns it in ISO 8601, as the parts before and after a fraction of a second."""
    text = datetime.fromtimestamp(timestamp).astimezone().isoformat()
    return text[:19], text[19:]


def _quoted(value: object) -> str:
    return text if _PLAIN_VALUE.fullmatch(text := str(value)) else json.dumps(text)


def _escaped(message: str) -> str:
    if message.isprintable():
        return message
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in message)
