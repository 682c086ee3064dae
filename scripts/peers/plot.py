"""Draws one model's speeds from the results of llama_server.py. It needs the `plot` extra."""

import sys
from pathlib import Path

import matplotlib
import msgspec
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from engine_core.tools.bench.tables import number
from engine_core.tools.bench.workloads import WORKLOADS
from scripts.harness import new_parser
from scripts.peers.comparison import WEIGHTS, Comparison, Row

OURS, PEER, INK, FAINT_INK = "#1f6feb", "#b6bec8", "#1f2328", "#59636e"
BAR = 0.36  # as a share of the distance between workloads

CAPTIONS = {
    "decode": "decode\none stream",
    "prefill": "prefill\n512 tokens",
    "deep": "decode\nafter 2,048 tokens",
    "batch": "batch\n16 streams",
    "prefix": "shared prefix\n8 streams",
    "agent": "agent\n10 turns",
}


def draw_panel(axes: Axes, rows: list[Row], workloads: list[str]) -> None:
    """Workloads differ tenfold in speed, so each pair of bars has a scale of its own."""
    for row in rows:
        y = workloads.index(row.case.workload)
        longer = max(row.ours, row.peer)
        ours = axes.barh(y - BAR / 2, row.ours / longer, BAR * 0.94, color=OURS)
        peer = axes.barh(y + BAR / 2, row.peer / longer, BAR * 0.94, color=PEER)
        label = f"{number(row.ours)}  ({row.ratio:.1f}\N{MULTIPLICATION SIGN})"
        axes.bar_label(ours, [label], padding=4, color=INK, fontweight="bold")
        axes.bar_label(peer, [number(row.peer)], padding=4, color=FAINT_INK)
    weights = WEIGHTS[name := rows[0].case.weights]
    pairing = "The same file," if weights.same_file else f"{name} against"
    axes.set_title(f"{pairing} {weights.gguf_type}", loc="left", color=INK)
    axes.set_xlim(0, 1.65)  # room for the labels
    axes.set_ylim(len(workloads) - 0.5, -0.5)
    axes.set_xticks([])
    axes.set_yticks(range(len(workloads)), [CAPTIONS.get(name, name) for name in workloads])
    axes.tick_params(length=0, labelcolor=INK)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(FAINT_INK)


def draw(rows: list[Row], title: str, peer: str) -> Figure:
    workloads = [name for name in WORKLOADS if any(row.case.workload == name for row in rows)]
    kinds = list(dict.fromkeys(row.case.weights for row in rows))
    figure = Figure(figsize=(10, 1.4 + 0.6 * len(workloads)))
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
    [panels] = figure.subplots(1, len(kinds), sharey=True, squeeze=False)
    for axes, weights in zip(panels, kinds, strict=True):
        draw_panel(axes, [row for row in rows if row.case.weights == weights], workloads)
    figure.suptitle(title, x=0.01, ha="left", color=INK, fontweight="bold")
    engines = [Patch(color=OURS, label="engine-core"), Patch(color=PEER, label=peer)]
    figure.legend(handles=engines, loc="outside lower left", ncols=2, frameon=False)
    note = "Each pair of bars has its own scale."
    figure.text(0.99, 0.025, note, ha="right", va="bottom", color=FAINT_INK)
    return figure


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or a .png file")
    parser.add_argument("--model", help="(default: the first in the results)")
    args = parser.parse_args()
    try:
        comparison = msgspec.json.decode(args.results.read_bytes(), type=Comparison)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {args.results}: {error}")
    model = args.model or next(iter(comparison.shapes), "")
    rows = [row for row in comparison.rows() if (row.case.model, row.figure) == (model, "tok_s")]
    if not rows:
        sys.exit(f"{args.results} has no speeds of {model!r} to draw. Run `make bench` on it.")
    machine = comparison.machine
    title = (
        f"Tokens a second: {Path(model).name} on {machine.threads} CPU threads "
        f"({machine.instruction_set.upper()})"
    )
    matplotlib.rcParams["svg.hashsalt"] = "engine-core"  # the same figures give the same file
    try:
        draw(rows, title, comparison.peer).savefig(args.chart, dpi=120, metadata={"Date": None})
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot write {args.chart}: {error}")


if __name__ == "__main__":
    main()
