"""Keeps a failing store from costing more than a log line, by leaving it alone for a while."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)

FIRST_REST_SECONDS = 2.0
LONGEST_REST_SECONDS = 60.0
QUIET_SECONDS = 10.0
"""After a line about a damaged entry, others with the same cause are only counted for this long."""


class Health:
    """Of one use of a store, since a full disk can still be read. Any thread may call it."""

    def __init__(self, label: str, use: str) -> None:
        """`use` completes "The block store cannot"."""
        self._label, self._use = label, use
        self.num_errors = 0
        self.rests_until = -math.inf
        self._next_rest = FIRST_REST_SECONDS
        self._attempts: dict[object, tuple[float, float]] = {}  # each one's start and patience
        # For each cause: when it was last logged, and how often it has been met since.
        self._damage: dict[str, tuple[float, int]] = {}
        self._lock = threading.Lock()

    def check(self) -> bool:
        """Whether to use the store. A call that hangs cannot be ended, but nobody waits for it."""
        now = time.monotonic()
        for started, patience in self._attempts.copy().values():
            if now - started > patience:
                self._fail(f"it has not answered for {now - started:.0f} s")
        return now >= self.rests_until

    @contextmanager
    def attempt(self, patience: float) -> Iterator[None]:
        """Whatever goes wrong inside ends the block, and goes no further."""
        self._attempts[token := object()] = time.monotonic(), patience
        try:
            yield
        except OSError as error:
            self._fail(error.strerror or str(error))
        except Exception as error:
            self._fail(f"{error!r:.300}")
        finally:
            del self._attempts[token]

    def damaged(self, cause: str) -> None:
        now = time.monotonic()
        with self._lock:
            self.num_errors += 1
            logged_at, unlogged = self._damage.get(cause, (-math.inf, 0))
            quiet = now - logged_at < QUIET_SECONDS
            self._damage[cause] = (logged_at, unlogged + 1) if quiet else (now, 0)
        if not quiet:
            logger.warning(
                "An entry in the block store %s was not used, since %s. It will be replaced.%s",
                self._label,
                cause,
                f" So were {unlogged} more since the last such line." if unlogged else "",
            )

    def _fail(self, cause: str) -> None:
        now = time.monotonic()
        with self._lock:
            if now < self.rests_until:
                return
            if now - self.rests_until > LONGEST_REST_SECONDS:
                self._next_rest = FIRST_REST_SECONDS
            rest, self._next_rest = self._next_rest, min(2 * self._next_rest, LONGEST_REST_SECONDS)
            self.rests_until = now + rest
            self.num_errors += 1
        logger.warning(
            "The block store %s cannot %s: %s. The next try is in %g s.",
            self._label,
            self._use,
            cause,
            rest,
        )
