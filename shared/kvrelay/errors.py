"""Errors that are shown to the operator as they are, with no traceback."""

STARTUP_FAILED = 2  # a process that exits with this has already said why


class StartupError(Exception):
    """A service cannot start. The message names the cause and, where there is one, the remedy."""


class WorkerHungError(RuntimeError):
    """A worker's step has stopped making progress. Only a new process can help."""


class RankLostError(RuntimeError):
    """One of a worker's processes has ended, so the others must too."""


def cause_of(error: Exception) -> str:
    """Leaves out any remedy or advice that follows the cause."""
    return str(error).partition("\n")[0].partition("; ")[0] or type(error).__name__
