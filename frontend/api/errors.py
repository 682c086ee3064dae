"""Each error's HTTP status and code. A dialect only has to spell them."""

import contextlib
from collections.abc import Collection, Iterator

from engine_core.proto.errors import (
    ConfigError,
    ContextLengthError,
    ControlError,
    ControlTimeoutError,
    EngineDeadError,
    EngineError,
    EngineUnavailableError,
    InvalidRequestError,
)


class StatusError(EngineError):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        # The message may quote the caller's text, and has to encode whatever that holds.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status = status
        self.code = code
        self.param = param


@contextlib.contextmanager
def blaming(field: str, own_names: Collection[str]) -> Iterator[None]:
    """Make errors name the request body's `field`, where they name one of `own_names`, which are
    the Python API's names for the same thing."""
    try:
        yield
    except InvalidRequestError as error:
        error.param = field if error.param in own_names else error.param
        raise


def with_status(error: EngineError) -> StatusError:
    match error:
        case StatusError():
            return error
        case ContextLengthError():
            return StatusError(400, "context_length_exceeded", str(error), error.param)
        case InvalidRequestError():
            return StatusError(400, "invalid_value", str(error), error.param)
        case ControlTimeoutError():
            return StatusError(504, "timeout", str(error))
        case ControlError():
            return StatusError(500, "control_failed", str(error))
        case ConfigError():
            return StatusError(400, "invalid_value", str(error))
        case EngineDeadError() | EngineUnavailableError():
            return StatusError(503, "engine_unavailable", str(error))
    return StatusError(500, "generation_failed", str(error))
