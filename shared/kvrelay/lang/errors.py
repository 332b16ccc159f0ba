"""What a program can raise besides Python's own errors."""


class BackendError(RuntimeError):
    """A call failed. `status` is its HTTP status, if it got that far."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class UnsupportedError(BackendError):
    """The back end cannot do what the program asks."""
