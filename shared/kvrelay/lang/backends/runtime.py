"""`kvrelay serve`, started from Python."""

import os
import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import msgspec

from kvrelay.lang.backends.endpoint import RuntimeEndpoint
from kvrelay.lang.errors import BackendError
from kvrelay.options import ClusterOptions, DecodeOptions, EngineOptions, GatewayOptions

_ON_BY_DEFAULT = {
    field.name
    for options in (ClusterOptions, DecodeOptions, EngineOptions, GatewayOptions)
    for field in msgspec.structs.fields(options)
    if field.default is True
}


class Runtime(RuntimeEndpoint):
    """Returns once the server is ready. It stops at `shutdown`, or when this process ends."""

    def __init__(self, model_path: str | os.PathLike[str], **options: Any) -> None:
        """Options are `kvrelay serve`'s flags, as in `page_size=32`. The port is a free one."""
        keys = options.pop("api_key", None) or os.environ.get("KVRELAY_API_KEY", "")
        keys = keys.split(",") if isinstance(keys, str) else keys
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        flags = _flags({"port": 0} | options)
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "kvrelay_cli.exit_with_parent",
                "serve",
                *flags,
                "--",
                model_path,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"KVRELAY_API_KEY": ",".join(keys)},  # which keeps them out of `ps`
            text=True,
            start_new_session=True,  # Ctrl-C in a notebook or a shell is meant for the program
        )
        self.pid = process.pid
        self._stop = weakref.finalize(self, _stop, process)
        try:
            banners = (re.search(r"Serving .* at (\S+)", line) for line in process.stdout or ())
            if not (banner := next(filter(None, banners), None)):
                errors = [line for line in self.log.splitlines() if "error" in line]
                raise BackendError("the server did not start:\n" + ("\n".join(errors) or self.log))
            super().__init__(banner[1], keys[0].strip())
        except BaseException:
            self.shutdown()
            raise

    @property
    def endpoint(self) -> Self:
        return self

    @property
    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    def shutdown(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        flag = name.replace("_", "-")
        if value is True:
            yield f"--{flag}"
        elif value is False:
            yield from [f"--no-{flag}"] * (name in _ON_BY_DEFAULT)
        elif value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            yield from (f"--{flag}={each}" for each in values)


def _stop(process: subprocess.Popen[str]) -> None:
    process.communicate()  # which closes its input
