"""Draws each entrant's speed against its distance from float32, from the results of race.py.

It needs the `plot` extra.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from engine_core.proto.errors import ConfigError
from scripts.harness import new_parser
from scripts.peers.comparison import OURS, WEIGHTS, Comparison, Entrant
from scripts.peers.race import load

INK, FAINT_INK, GRID = "#1f2328", "#59636e", "#e6e9ed"
LOOKS = {
    OURS: ("#1f6feb", "o"),
    "llama.cpp": ("#d1690e", "s"),
    "ik_llama.cpp": ("#b08800", "D"),
    "OpenVINO": ("#8250df", "^"),
    "vLLM": ("#1a7f37", "v"),
}
SIDES = [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (1, -1), (-1, -1), (-1, 1)]
TITLES = {
    "decode": "Writing, one stream",
    "prefill": "Reading a prompt of 512 tokens",
    "deep": "Writing, after 2,048 tokens",
    "batch": "16 streams",
    "prefix": "8 streams with a shared prefix",
    "agent": "An agent's ten turns",
}


class Point(NamedTuple):
    kl: float
    rate: float
    entrant: Entrant


def points_of(comparison: Comparison, model: str, workload: str) -> list[Point]:
    return sorted(
        Point(each.kl, rate, each.entrant)
        for each in comparison.distances
        if each.model == model and (rate := comparison.rate(model, workload, each.entrant))
    )


def label_of(entrant: Entrant) -> str:
    weights = WEIGHTS[entrant.format] if entrant.engine == OURS else None
    return weights.gguf_type if weights and weights.same_file else entrant.format


def draw_panel(axes: Axes, title: str, points: list[Point]) -> None:
    for engine, (colour, marker) in LOOKS.items():
        own = [point for point in points if point.entrant.engine == engine]
        if not own:
            continue
        ours = engine == OURS
        kls, rates, _ = zip(*own, strict=True)
        size = 56 if ours else 30
        axes.scatter(kls, rates, size, colour, marker=marker, label=engine, zorder=3)
        for kl, rate, entrant in own:
            axes.annotate(
                label_of(entrant),
                (kl, rate),
                xytext=(0, 0),
                textcoords="offset points",
                color=colour,
                fontsize=9 if ours else 7,
                fontweight="bold" if ours else "normal",
            )
    axes.set_title(title, loc="left", color=INK)
    axes.set_xscale("log")
    axes.set_xlabel("KL divergence from float32 (left is closer)", color=FAINT_INK)
    axes.set_ylabel("Tokens a second", color=FAINT_INK)
    axes.margins(x=0.12)
    axes.set_ylim(0, 1.12 * max(point.rate for point in points))
    axes.minorticks_off()
    axes.grid(color=GRID)
    axes.tick_params(length=0, labelcolor=FAINT_INK)
    axes.spines[:].set_visible(False)


def part_labels(axes: Axes) -> None:
    """Moves each label to the first side of its point where it covers least."""
    labels = [each for each in axes.texts if isinstance(each, Annotation)]
    radius = 3.5 * axes.figure.dpi / 72
    centres = axes.transData.transform([each.xy for each in labels])
    taken = [Bbox([centre - radius, centre + radius]) for centre in centres]

    def put(label: Annotation, side: tuple[int, int]) -> Bbox:
        x, y = side
        label.set_position((6 * x, 5 * y))
        label.set(ha=("center", "left", "right")[x], va=("center", "bottom", "top")[y])
        return label.get_window_extent()

    for label in labels:
        taken.append(put(label, min(SIDES, key=lambda s: put(label, s).count_overlaps(taken))))


def draw(comparison: Comparison, model: str, workloads: list[str]) -> Figure:
    figure, machine = Figure(figsize=(5.2 * len(workloads), 4.8)), comparison.machine
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
    [panels] = figure.subplots(1, len(workloads), squeeze=False)
    for axes, workload in zip(panels, workloads, strict=True):
        if not (points := points_of(comparison, model, workload)):
            raise ConfigError(
                f"The results have no entrant of {model!r} with both a {workload} speed and a "
                "distance. Run `make bench` on it, with TEXT."
            )
        draw_panel(axes, TITLES[workload], points)
    title = f"{Path(model).name} on {machine.threads} CPU threads"
    figure.suptitle(title, x=0.01, ha="left", color=INK, fontweight="bold")
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower left", ncols=len(LOOKS), frameon=False)
    figure.draw_without_rendering()
    for axes in panels:
        part_labels(axes)
    return figure


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or a .png file")
    parser.add_argument("--model", help="(default: the first in the results)")
    parser.add_argument("--workloads", nargs="+", choices=TITLES, default=["decode", "prefill"])
    args = parser.parse_args()
    matplotlib.rcParams["svg.hashsalt"] = "engine-core"  # the same figures give the same file
    try:
        comparison = load(args.results)
        figure = draw(comparison, args.model or next(iter(comparison.shapes), ""), args.workloads)
        figure.savefig(args.chart, dpi=120, metadata={"Date": None})
    except (ConfigError, OSError, ValueError) as error:
        sys.exit(f"plot: {error}")


if __name__ == "__main__":
    main()
