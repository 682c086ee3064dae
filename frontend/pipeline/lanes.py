"""Where an asyncio frontend does the work of reading a request or wording an answer.

Small work is done on the loop. Larger work goes to a lane: a few threads for work of about one
size. So work never waits behind work that is much larger, and little large work runs at once.

A size is in bytes of text to tokenize, or as many as would take as long. A short body can ask for
much work, as when a query is paired with many documents. So work calls `charge` before it does
anything costly, and if that outgrows its lane it is started again in a larger one.
"""

import asyncio
import contextvars
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

MAX_INLINE_SIZE = 2**13

_THREADS = {2**16: 4, 2**19: 2, 2**22: 1, math.inf: 1}
"""By the largest size in the lane. Tokenizing takes about 150 times a text's size in memory."""

T = TypeVar("T")


@dataclass(slots=True)
class _Account:
    limit: float
    charged: int = 0


class _Outgrown(BaseException):
    """Not an Exception, so that nothing on its way out takes it for a failure."""

    def __init__(self, size: int) -> None:
        self.size = size


_account = contextvars.ContextVar[_Account | None]("account", default=None)


def charge(size: int) -> None:
    """Declare work that is about to be done. Outside of `Lanes.run` this does nothing."""
    if account := _account.get():
        account.charged += size
        if account.charged > account.limit:
            raise _Outgrown(account.charged)


class Lanes:
    def __init__(self, *, inline: bool = True) -> None:
        """Without `inline`, even the smallest work is kept off the loop."""
        self._lanes: dict[float, ThreadPoolExecutor | None] = {}
        if inline:
            self._lanes[MAX_INLINE_SIZE] = None
        for limit, threads in _THREADS.items():
            self._lanes[limit] = ThreadPoolExecutor(threads, "lane")

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is the least that `work` takes. Since it may be started again, it must change
        nothing before its last charge. Cancelling drops work that is still waiting."""
        while True:
            limit = next(limit for limit in self._lanes if size <= limit)
            context = contextvars.copy_context()
            context.run(_account.set, _Account(limit))
            try:
                if (threads := self._lanes[limit]) is None:
                    return context.run(work)
                return await asyncio.get_running_loop().run_in_executor(threads, context.run, work)
            except _Outgrown as outgrown:
                size = outgrown.size
