"""The `kvrelay serve` that a run starts for itself."""

import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from kvrelay.errors import StartupError
from kvrelay_cli.remote import RemoteOptions

logger = logging.getLogger(__name__)


@contextmanager
def local_server(server: RemoteOptions, model: str, flags: list[str]) -> Iterator[RemoteOptions]:
    """The server stops when its standard input closes, which the end of this process also does."""
    logger.info("starting a server for %s", model)
    # These are variables so that the user's flags win over them, and keys stay out of `ps`.
    environment = {"KVRELAY_LOG_LEVEL": "warning", **os.environ, "KVRELAY_PORT": "0"}
    environment |= {"KVRELAY_API_KEY": ",".join(server.api_key), "KVRELAY_MODEL_ALIAS": model}
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "kvrelay_cli.exit_with_parent", "serve", *flags, "--", model],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
        start_new_session=True,  # on Ctrl-C the requests must end before the server does
    ) as process:
        try:
            for line in process.stdout or ():
                if banner := re.search(r"Serving .* at (\S+)", line):
                    yield replace(server, url=banner[1])
                    return
            raise StartupError(f"the server for {model} did not start")
        finally:
            process.communicate()
