"""Errors that reach a client."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def kind(self) -> str:
        fallback = "server_error" if self.status >= 500 else "invalid_request_error"
        return _TYPES.get(self.status, fallback)

    def body(self) -> dict[str, Any]:
        """Returns OpenAI's error object."""
        error = {"message": str(self), "type": self.kind, "param": self.param, "code": self.code}
        return {"error": error}


def internal_error() -> ApiError:
    return ApiError(500, "internal error; the gateway's log has the cause")


def bad_field(param: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{param}: {problem}", param=param, code=code)


def too_long(field: str, tokens: int | str, limit: int, of: str = "the context") -> ApiError:
    """LiteLLM knows this error by the words "this model's maximum context length is"."""
    problem = (
        f"{tokens} tokens do not fit {of}: this model's maximum context length is {limit} tokens"
    )
    return bad_field(field, problem, "context_length_exceeded")


@contextmanager
def renaming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error from `bad_field` blame the field by the name that the client knows."""
    try:
        yield
    except ApiError as error:
        if error.param is None or error.param not in names:
            raise
        problem = str(error).removeprefix(f"{error.param}: ")
        raise bad_field(names[error.param], problem, error.code) from error
