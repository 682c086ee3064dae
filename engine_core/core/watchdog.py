"""Ends a core whose step never returns. libzmq would go on answering heartbeats for it.

faulthandler's timer is a C thread, so it fires even if the stuck code holds the GIL, and it
prints where every thread stood.
"""

import faulthandler
import time


class Watchdog:
    def __init__(self, step_timeout: float) -> None:
        self._timeout = step_timeout
        self._slack = min(1.0, step_timeout / 4)
        self._armed_at: float | None = None

    def feed(self) -> None:
        """Call before each step. Arming starts a thread, so it is done only now and then."""
        now = time.monotonic()
        if self._armed_at is None or now - self._armed_at > self._slack:
            faulthandler.dump_traceback_later(self._timeout + self._slack, exit=True)
            self._armed_at = now

    def rest(self) -> None:
        if self._armed_at is not None:
            faulthandler.cancel_dump_traceback_later()
            self._armed_at = None
