"""`kvrelay batch`: indexes the input, finds what is done already, and sends the rest."""

import asyncio
import logging
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace
from tqdm import tqdm

from kvrelay.errors import StartupError
from kvrelay.options import flag
from kvrelay_cli.commands.batch.index import Index
from kvrelay_cli.commands.batch.lines import read_lines
from kvrelay_cli.commands.batch.local_server import local_server
from kvrelay_cli.commands.batch.output import Output, open_output
from kvrelay_cli.commands.batch.progress import Progress
from kvrelay_cli.commands.batch.sender import Sender
from kvrelay_cli.launcher.process import allow_many_connections
from kvrelay_cli.remote import RemoteError, RemoteOptions, base_url

logger = logging.getLogger(__name__)

RESUME = "the same command resumes the run"


class BatchOptions(Struct, frozen=True, kw_only=True):
    """Batch"""

    output: Annotated[str | None, flag("the file of results; a run resumes from its rows")] = None
    model: Annotated[
        str | None, flag("replaces each line's model; with no --url, a server is started for it")
    ] = None
    concurrency: Annotated[
        Annotated[int, Meta(ge=1, le=16_384)], flag("most requests in flight")
    ] = 512


def batch(
    source: Path,
    options: BatchOptions,
    server: RemoteOptions,
    serve_flags: list[str],
    *,
    has_url: bool,
) -> int:
    """Returns how many of the output's rows are errors, those of earlier runs included."""
    to_serve = None if has_url else options.model
    if not options.output:
        raise StartupError("name the file of results with --output")
    if serve_flags and not to_serve:
        raise StartupError("flags after -- are for a started server: give --model, and no --url")
    server = replace(server, url=base_url(server.url), model=options.model)
    try:
        with ExitStack() as stack:
            index, output = _open(stack, source, Path(options.output), options.model)
            if to_serve and output.rows < index.count:
                server = stack.enter_context(local_server(server, to_serve, serve_flags))
            with closing(Progress(output, index.count)) as progress:
                if output.rows < index.count:
                    allow_many_connections()
                    sender = Sender(server, output, progress)
                    asyncio.run(sender.run(index.undone(bad=False), options.concurrency))
            return output.failed
    except KeyboardInterrupt:
        logger.info("interrupted; %s", RESUME)
        raise
    except RemoteError as error:
        raise StartupError(f"{error}. Unanswered lines have no row, so {RESUME}") from error
    except OSError as error:
        raise StartupError(f"{error.filename or options.output}: {error.strerror}") from error
    except sqlite3.OperationalError as error:
        raise StartupError(f"cannot sort {source}: {error}; free space, or set TMPDIR") from error


def _open(stack: ExitStack, source: Path, target: Path, model: str | None) -> tuple[Index, Output]:
    """Afterwards every bad line has its row, so that only requests are undone."""
    with source.open("rb") as file:
        results = stack.enter_context(open_output(target, source))
        logger.info("reading %s", source)
        with tqdm(read_lines(file, model), unit="line", leave=False, disable=None) as lines:
            index = stack.enter_context(closing(Index(lines)))
    output = Output(results, index)
    if output.rows:
        logger.info("resuming: %s has %s rows", target, f"{output.rows:,}")
    for line in index.undone(bad=True):
        output.write(line, None, "invalid_line", line.problem)
    return index, output
