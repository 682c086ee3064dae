"""Slow work for a request, done off the loop. Whatever goes wrong there refuses that request."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from engine_core.proto.errors import InvalidRequestError

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Worker:
    """A thread for the work that one field of requests needs."""

    def __init__(self, field: str) -> None:
        self._field = field
        self._thread = ThreadPoolExecutor(1, field)

    def submit(self, work: Callable[..., T], *arguments: Any) -> Future[T]:
        """The future fails only with `InvalidRequestError`."""
        return self._thread.submit(self._guarded, work, arguments)

    def _guarded(self, work: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        try:
            return work(*arguments)
        except InvalidRequestError:
            raise
        except Exception as error:
            raise unreadable(self._field, error) from error


def unreadable(field: str, error: Exception) -> InvalidRequestError:
    """Logs a failure that was not foreseen, and makes it the cause of a refusal."""
    logger.error("Could not read a request's %s.", field, exc_info=error)
    refusal = InvalidRequestError(f"{field} could not be read: {error!r:.500}", field)
    refusal.__cause__ = error
    return refusal


def all_of(futures: Iterable[Future[Any] | None]) -> Future[None] | None:
    """Done when all are, or fails as the first of them does. None if there is nothing to await."""
    awaited = [each for each in futures if each and (not each.done() or each.exception())]
    if not awaited:
        return None
    whole: Future[None] = Future()

    def go_on(done: Future[Any]) -> None:
        if error := done.exception():
            whole.set_exception(error)
        elif awaited:
            awaited.pop().add_done_callback(go_on)
        else:
            whole.set_result(None)

    awaited.pop().add_done_callback(go_on)
    return whole
