"""The entry point of a stage's process. It writes each finding as a line of JSON at once."""

import faulthandler
import os
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence

import msgspec

from kvrelay.errors import StartupError
from kvrelay_cli.commands.check.results import Ending, Finding, Job, NotApplicableError


def _run(
    function: str, job: Job, arguments: Sequence[str], report: Callable[[Finding], None]
) -> Ending:
    verdicts = []
    try:
        for finding in pkgutil.resolve_name(function)(job, *arguments):
            report(finding)
            verdicts.append(finding.passed)
    except NotApplicableError as error:
        return Ending("skipped", str(error))
    except StartupError as error:
        return Ending("failed", str(error))
    except Exception as error:
        traceback.print_exc()
        return Ending("failed", f"{type(error).__name__}: {error}".partition("\n")[0])
    if all(verdicts):
        return Ending("passed")
    return Ending("failed", f"{verdicts.count(False)} of its {len(verdicts)} checks failed")


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    descriptor, job, function, *arguments = sys.argv[1:]
    faulthandler.enable()  # so that a crash in a kernel prints the Python call that led to it
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def report(message: Finding | Ending) -> None:
        os.write(int(descriptor), msgspec.json.encode(message) + b"\n")

    report(_run(function, msgspec.json.decode(job, type=Job), arguments, report))
    os._exit(0)  # an ordinary exit could wait for ever on a device that has failed


if __name__ == "__main__":
    main()
