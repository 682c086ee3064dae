"""The saved results of races against other engines, and their Markdown table.

An *entrant* is an engine with its weights in one format. A *round* runs entrants back to back on
one model and workload. Rounds may come from separate runs, so only entrants of one round are
compared.
"""

import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from engine_core.proto.errors import ConfigError
from engine_core.tools.bench.tables import number
from engine_core.tools.bench.workloads import WORKLOADS
from scripts.peers.roofline import Bits, Machine, Shape, speed_limits
from scripts.rounds import median_ratio

OURS = "engine-core"


class Weights(NamedTuple):
    """One of our formats, and the peers' formats of the nearest size."""

    name: str
    options: dict[str, Any]  # of the engine
    bits: Bits
    gguf_type: str
    openvino_type: str | None = None
    same_file: bool = False  # whether engine-core runs that GGUF file too


WEIGHTS = {
    each.name: each
    for each in (
        Weights("default", {}, Bits(layers=12.25, head=12.25), "F16", "fp16"),
        Weights("16-bit", {"dtype": "bfloat16"}, Bits(layers=16, head=16), "F16", "fp16"),
        Weights("int8", {"quantization": "int8"}, Bits(layers=8.25, head=8.25), "Q8_0", "int8"),
        Weights("int4", {"quantization": "int4"}, Bits(layers=4.5, head=8.25), "Q4_0", "int4"),
        Weights("gguf", {}, Bits(layers=4.82, head=6.5625), "Q4_K_M", same_file=True),
    )
}


class Entrant(NamedTuple):
    engine: str
    format: str

    def __str__(self) -> str:
        return f"{self.engine} {self.format}"


EXACT = Entrant(OURS, "16-bit")


class Run(msgspec.Struct, frozen=True):
    entrant: Entrant
    rival_of: list[str]  # the weights of ours that it stands against
    figures: dict[str, float]


class Round(msgspec.Struct, frozen=True):
    model: str
    workload: str
    runs: list[Run]

    def figures_of(self, entrant: Entrant) -> dict[str, float]:
        return next((run.figures for run in self.runs if run.entrant == entrant), {})

    def best_rival(self, weights: str, figure: str) -> Run | None:
        rivals = [run for run in self.runs if weights in run.rival_of]
        best = min if _is_time(figure) else max
        return best(rivals, key=lambda run: run.figures[figure], default=None)


class Distance(msgspec.Struct, frozen=True):
    model: str
    entrant: Entrant
    kl: float


class Row(msgspec.Struct, frozen=True, kw_only=True):
    """One figure of ours against another entrant's: the medians over the rounds that had both."""

    model: str
    weights: str
    workload: str
    figure: str
    against: str  # our exact weights, or each peer that was the best in some round
    ours: float
    theirs: float
    ratio: float  # above 1 where we are better, for times as for rates
    ratios: list[float]  # of each round
    share_of_limit: float | None


class Comparison(msgspec.Struct, kw_only=True):
    machine: Machine
    shapes: dict[str, Shape] = {}  # by model
    rounds: list[Round] = []
    distances: list[Distance] = []

    def note_machine(self, measured: Machine) -> None:
        """Keep the best reading of each limit: a low one would flatter every share."""
        known = self.machine
        if (known.instruction_set, known.threads) != (measured.instruction_set, measured.threads):
            raise ConfigError(
                f"The earlier results are from {known.threads} threads of {known.instruction_set}, "
                f"and these would be from {measured.threads} of {measured.instruction_set}. "
                "Write them to another file."
            )
        self.machine = msgspec.structs.replace(
            known,
            read_gb_per_s=max(known.read_gb_per_s, measured.read_gb_per_s),
            fma_gflop_per_s=max(known.fma_gflop_per_s, measured.fma_gflop_per_s),
        )

    def note_distance(self, new: Distance) -> None:
        kept = [d for d in self.distances if (d.model, d.entrant) != (new.model, new.entrant)]
        self.distances = [*kept, new]

    def rounds_of(self, model: str, workload: str, weights: Iterable[str]) -> list[Round]:
        """Those in which any of these weights of ours ran."""
        ours = [Entrant(OURS, name) for name in weights]
        return [
            each
            for each in self.rounds
            if (each.model, each.workload) == (model, workload) and any(map(each.figures_of, ours))
        ]

    def forget(self, rounds: list[Round]) -> None:
        self.rounds = [each for each in self.rounds if each not in rounds]

    def rate(self, model: str, workload: str, entrant: Entrant) -> float | None:
        """An entrant's median tokens a second."""
        rounds = self.rounds_of(model, workload, WEIGHTS)
        rates = [figures["tok_s"] for each in rounds if (figures := each.figures_of(entrant))]
        return statistics.median(rates) if rates else None

    def rows(self) -> list[Row]:
        return [
            row
            for model in self.shapes
            for weights in WEIGHTS
            for workload in WORKLOADS
            for row in self._rows_of(model, weights, workload)
        ]

    def to_json(self) -> bytes:
        """The rows are included for other programs. Loading computes them again."""
        content = msgspec.structs.asdict(self) | {"rows": self.rows()}
        return msgspec.json.format(msgspec.json.encode(content)) + b"\n"

    def to_markdown(self) -> str:
        machine, rows = self.machine, self.rows()
        lines = [
            f"{machine.threads} threads of {machine.instruction_set}, which read "
            f"{machine.read_gb_per_s} GB/s and reach {machine.fma_gflop_per_s} GFLOP/s."
        ]
        for model in dict.fromkeys(row.model for row in rows):
            lines += ["", f"**{model}**", "", _HEADINGS, "|---" * 4 + "|--:" * 5 + "|"]
            lines += [_markdown_line(row) for row in rows if row.model == model]
        if self.distances:
            lines += ["", "| model | entrant | KL divergence from float32 |", "|---|---|--:|"]
            lines += [f"| {d.model} | {d.entrant} | {d.kl:.2g} |" for d in self.distances]
        return "\n".join(lines)

    def _rows_of(self, model: str, weights: str, workload: str) -> Iterator[Row]:
        rounds, us = self.rounds_of(model, workload, [weights]), Entrant(OURS, weights)
        shape, bits = self.shapes[model], WEIGHTS[weights].bits
        limits = speed_limits(WORKLOADS[workload], shape, bits, self.machine)
        for figure in rounds[0].figures_of(us) if rounds else ():
            peers = [(r, best.entrant) for r in rounds if (best := r.best_rival(weights, figure))]
            exact = [(r, EXACT) for r in rounds if weights == "default" and r.figures_of(EXACT)]
            for pairs in filter(None, (peers, exact)):
                ours = [each.figures_of(us)[figure] for each, _ in pairs]
                theirs = [each.figures_of(them)[figure] for each, them in pairs]
                ratio, ratios = median_ratio(*(ours, theirs)[:: -1 if _is_time(figure) else 1])
                limit = limits.get(figure)
                yield Row(
                    model=model,
                    weights=weights,
                    workload=workload,
                    figure=figure,
                    against=", ".join(dict.fromkeys(str(them) for _, them in pairs)),
                    ours=statistics.median(ours),
                    theirs=statistics.median(theirs),
                    ratio=ratio,
                    ratios=ratios,
                    share_of_limit=limit and statistics.median(ours) / limit,
                )


def _is_time(figure: str) -> bool:
    return figure.endswith("_ms")


_HEADINGS = (
    "| weights | workload | figure | against | ours | theirs | ratio | in each round "
    "| our share of the limit |"
)


def _markdown_line(row: Row) -> str:
    cells = [
        row.weights,
        row.workload,
        row.figure,
        row.against,
        number(row.ours),
        number(row.theirs),
        f"**{row.ratio:.2f}**",
        ", ".join(f"{ratio:.2f}" for ratio in row.ratios),
        "-" if row.share_of_limit is None else f"{row.share_of_limit:.0%}",
    ]
    return f"| {' | '.join(cells)} |"
