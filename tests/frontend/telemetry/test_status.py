"""Speeds from running totals, on a clock of our own."""

from types import SimpleNamespace

from engine_core import CoreStatus, SchedulerStats
from engine_core.frontend.telemetry.status import Reporter


def speeds(*readings):
    """Each reading is a boot id, a total, when it was reported, and perhaps when it is read."""
    reporter, found = Reporter(), []
    for boot_id, tokens, reported_at, *read_at in readings:
        stats, info = SchedulerStats(num_generation_tokens=tokens), SimpleNamespace(boot_id=boot_id)
        core = CoreStatus(0, "ipc://a", "ready", None, stats, None, info, reported_at)
        [row] = reporter.report("model", [core], max([reported_at, *read_at]))
        found.append(row.load.tokens_per_second)
    return found


def test_speed_is_over_the_last_two_seconds():
    totals = [500, 600, 700, 700, 700]
    assert speeds(*(("a", n, at) for at, n in enumerate(totals))) == [None, 100, 100, 50, 0]


def test_no_speed_spans_a_restart_a_long_gap_or_an_instant():
    assert speeds(("a", 900, 0), ("b", 10, 1), ("b", 30, 2)) == [None, None, 20]
    assert speeds(("a", 0, 0), ("a", 9000, 600), ("a", 9001, 600.01)) == [None, None, None]


def test_long_steps_have_a_speed_and_a_stuck_one_has_none_to_show():
    assert speeds(("a", 0, 0), ("a", 10, 5), ("a", 10, 5, 9), ("a", 10, 5, 11)) == [None, 2, 2, 0]
