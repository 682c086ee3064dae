"""Ends a core whose loop is stuck. libzmq would go on answering heartbeats for it.

It rests only while the loop waits for a message. So work that may rightly take longer than a step,
such as reading a checkpoint, must return to the loop piece by piece.

faulthandler's timer is a C thread, so it fires even if the stuck code holds the GIL, and it
prints where every thread stood.
"""

import contextlib
import faulthandler
import time
from collections.abc import Iterator


class Watchdog:
    def __init__(self, step_timeout: float) -> None:
        self._timeout = step_timeout
        self._slack = min(1.0, step_timeout / 4)
        self._armed_at: float | None = None

    def feed(self) -> None:
        """Call before each piece of work. Arming starts a thread, so it is done now and then."""
        now = time.monotonic()
        if self._armed_at is None or now - self._armed_at > self._slack:
            faulthandler.dump_traceback_later(self._timeout + self._slack, exit=True)
            self._armed_at = now

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        faulthandler.cancel_dump_traceback_later()
        self._armed_at = None
        yield
        self.feed()
