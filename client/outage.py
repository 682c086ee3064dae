"""Whether a client is left with no core, why, and for how long its requests should wait for one."""

import time
from typing import NoReturn

from engine_core.client.pool import Pool
from engine_core.client.roster import Roster
from engine_core.proto.errors import EngineDeadError

RECOVERY_SECONDS = 10.0
RECOVERY_LAUNCHES = 3
"""By default, requests wait for a core that long, plus this many times what a launch took."""


class Outage:
    def __init__(self, pool: Pool, roster: Roster, recovery_timeout: float | None) -> None:
        self._pool, self._roster, self._timeout = pool, roster, recovery_timeout
        self._began_at: float | None = None

    def begin(self) -> None:
        """Start the clock afresh, unless some core is ready."""
        if not self._pool.ready():
            self._began_at = time.monotonic()

    def end(self) -> None:
        self._began_at = None

    @property
    def patience(self) -> float:
        if self._timeout is not None:
            return self._timeout
        launches = [
            member.supervisor.started.result()
            for member in self._pool.members.values()
            if member.supervisor and member.joined.done()
        ]
        return RECOVERY_SECONDS + RECOVERY_LAUNCHES * max(launches, default=0)

    def next_timer(self, now: float) -> float | None:
        return None if self._began_at is None else max(self._began_at + self.patience - now, 0.001)

    def check_over(self) -> None:
        if self._began_at is not None:
            self.fail("No core is ready.")

    def check_bearable(self) -> None:
        if self._began_at is not None and time.monotonic() >= self._began_at + self.patience:
            self.fail(f"No core came back within {self.patience:.0f} s (recovery_timeout).")

    def fail(self, opening: str) -> NoReturn:
        raise EngineDeadError(f"{opening} {self.reasons()}")

    def reasons(self) -> str:
        cores = (member.status() for member in self._pool.members.values())
        reasons = (f"Core {c.rank} on {c.address}: {c.reason or c.state}." for c in cores)
        return " ".join([*self._roster.troubles(), *reasons])
