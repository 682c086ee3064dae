"""Latency against load, with a line for each policy. It needs the `plot` extra."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import nan
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from engine_core.tools.simulation.outcome import Outcome

STYLES = {"fifo": ("#59636e", "s"), "slai": ("#d4760a", "^"), "deadline": ("#1f6feb", "o")}
DASHES = ("-", "--", ":", "-.")
LIMIT_COLOR = "#cf222e"
PANEL_INCHES = (4.2, 2.7)


class _Panel(NamedTuple):
    title: str
    value: Callable[[Outcome], float]
    limit: float | None


def plot(outcomes: Sequence[Outcome], max_median_ttft_ms: float | None, path: Path) -> None:
    """The load is the request rate, or where all runs have the same one, the number of cores."""
    by_cores = len({each.request_rate for each in outcomes}) == 1
    panels = _panels(outcomes[0], max_median_ttft_ms)
    columns = 3 if len(panels) == 3 else 2
    rows = -(-len(panels) // columns)
    # Text stays text, which keeps an SVG small, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "engine-core"}):
        size = (columns * PANEL_INCHES[0], rows * PANEL_INCHES[1] + 0.4)
        figure = Figure(figsize=size, layout="constrained")
        for number, panel in enumerate(panels, 1):
            _draw(figure.add_subplot(rows, columns, number), panel, outcomes, by_cores)
        handles, labels = figure.axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
        figure.savefig(path, dpi=120, metadata={"Date": None})


def _panels(sample: Outcome, max_median_ttft_ms: float | None) -> list[_Panel]:
    ttft_deadlines = {group.deadlines.ttft_deadline_ms for group in sample.classes}
    common = ttft_deadlines.pop() if len(ttft_deadlines) == 1 else None
    panels = [
        _Panel("First token, median (ms)", lambda each: each.ttft_ms.p50, max_median_ttft_ms),
        _Panel("First token, p99 (ms)", lambda each: each.ttft_ms.p99, common),
    ]
    for index, group in enumerate(sample.classes):
        deadline = group.deadlines.tbt_deadline_ms
        title = "Token gap, p99 (ms)" + (f", {deadline:g} ms class" if deadline else "")
        panels.append(_Panel(title, partial(_tail_gap, index), deadline))
    return panels


def _tail_gap(index: int, outcome: Outcome) -> float:
    gap = outcome.classes[index].gap
    return gap.ms.p99 if gap else nan


def _draw(axes: Axes, panel: _Panel, outcomes: Sequence[Outcome], by_cores: bool) -> None:
    sizes = [0] if by_cores else sorted({each.cores for each in outcomes})
    lines = defaultdict(list)
    for each in outcomes:
        load, cores = (each.cores, 0) if by_cores else (each.request_rate, each.cores)
        lines[each.policy, cores].append((load, panel.value(each)))
    for (policy, cores), points in lines.items():
        color, marker = STYLES[policy]
        label = f"{policy} on {cores}" if len(sizes) > 1 else policy
        dash = DASHES[sizes.index(cores) % len(DASHES)]
        loads, values = zip(*sorted(points), strict=True)
        axes.plot(loads, values, ls=dash, color=color, marker=marker, ms=4, label=label)
    if panel.limit:
        axes.axhline(panel.limit, color=LIMIT_COLOR, linewidth=0.8, linestyle="--")

    low, high = axes.dataLim.intervaly
    if high > 20 * low > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=by_cores, steps=[1, 2, 5, 10]))
    axes.set_title(panel.title, loc="left", fontsize=10)
    axes.set_xlabel("cores" if by_cores else "requests a second")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", linewidth=0.4, alpha=0.5)
