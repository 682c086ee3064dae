"""Simulated runs as tables for a terminal, each narrow enough for 80 columns."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table

from engine_core.tools.bench.tables import new_table, number
from engine_core.tools.simulation.outcome import Outcome, Waits
from engine_core.tools.simulation.planning import Goal

RUN_HEADINGS = ("cores", "req/s")


def print_outcomes(outcomes: Sequence[Outcome], goal: Goal, console: Console) -> None:
    console.print(_load_table(outcomes, goal))
    console.print(_waits_table(outcomes, "First tokens", "ttft"))
    console.print(_waits_table(outcomes, "Token gaps", "gap"))


def _load_table(outcomes: Sequence[Outcome], goal: Goal) -> Table:
    headings = ["output\ntok/s", "busy", "backlog", "cache\nhits", "pre-\nempted", "TTFT\np50 ms"]
    table = new_table("policy", [*RUN_HEADINGS, *headings, "goal"])
    for each in outcomes:
        table.add_row(
            *_run_cells(each),
            number(each.output_tok_s),
            f"{each.busy:.0%}",
            f"{each.backlog:,}",
            f"{each.cache_hit_rate:.0%}",
            f"{each.preemptions:,}",
            number(each.ttft_ms.p50),
            "-" if not goal.applies_to(each) else "met" if goal.met_by(each) else "missed",
        )
    return table


def _waits_table(outcomes: Sequence[Outcome], title: str, kind: str) -> Table:
    headings = ["class", "deadline\nms", "p50\nms", "p99\nms", "worst\nms", "on\ntime"]
    table = new_table("policy", [*RUN_HEADINGS, *headings])
    table.title, table.title_justify = title, "left"
    for outcome in outcomes:
        for index, group in enumerate(outcome.classes):
            waits: Waits | None = getattr(group, kind)
            opening = [""] * 3 if index else _run_cells(outcome)
            table.add_row(*opening, str(index + 1), *(_waits_cells(waits) if waits else "-" * 5))
    return table


def _run_cells(outcome: Outcome) -> list[str]:
    rate = outcome.request_rate
    slow = rate is not None and rate < 0.1
    return [outcome.policy, str(outcome.cores), f"{rate:.2g}" if slow else number(rate)]


def _waits_cells(waits: Waits) -> list[str]:
    # Rounded down, so that a share which misses the goal never reads as one that meets it.
    on_time = "-" if waits.on_time is None else f"{int(waits.on_time * 1000) / 10:.1f}%"
    return [*map(number, (waits.deadline_ms, waits.ms.p50, waits.ms.p99, waits.worst_ms)), on_time]
