"""The saved results of a comparison with llama.cpp, and their Markdown table.

A *case* is one model, weight format and workload. Cases may be measured in separate runs.
"""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from engine_core.proto.errors import ConfigError
from engine_core.tools.bench.tables import number
from engine_core.tools.bench.workloads import WORKLOADS
from scripts.peers.roofline import Bits, Machine, Shape, speed_limits
from scripts.rounds import median_ratio


class Weights(NamedTuple):
    flags: str  # engine-core's
    gguf_type: str  # llama.cpp's format of the nearest size
    bits: Bits
    same_file: bool = False  # whether engine-core runs that GGUF file too


WEIGHTS = {
    "default": Weights("", "F16", Bits(layers=12.25, head=12.25)),
    "16-bit": Weights("--dtype bfloat16", "F16", Bits(layers=16, head=16)),
    "int8": Weights("--quantization int8", "Q8_0", Bits(layers=8.25, head=8.25)),
    "int4": Weights("--quantization int4", "Q4_0", Bits(layers=4.5, head=8.25)),
    "gguf": Weights("", "Q4_K_M", Bits(layers=4.82, head=6.5625), same_file=True),
}


class Case(msgspec.Struct, frozen=True):
    model: str
    weights: str
    workload: str


class Round(msgspec.Struct, frozen=True, kw_only=True):
    """Every engine on one case, back to back."""

    case: Case
    ours: dict[str, float]
    peers: dict[str, dict[str, float]]  # by each one's name, version and flags

    def best_peer(self, figure: str) -> float:
        best = min if _is_time(figure) else max
        return best(figures[figure] for figures in self.peers.values())


class Row(msgspec.Struct, frozen=True, kw_only=True):
    """One figure of a case: the median over its rounds."""

    case: Case
    figure: str
    ours: float
    peer: float  # the best peer of each round
    ratio: float  # above 1 where we are better, for times as for rates
    ratios: list[float]  # of each round
    limit: float | None
    our_share: float | None
    peer_share: float | None


class Comparison(msgspec.Struct, kw_only=True):
    machine: Machine
    shapes: dict[str, Shape] = {}  # by model
    rounds: list[Round] = []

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

    @property
    def peer(self) -> str:
        """What the peer's figures are of."""
        names = {setup.partition(";")[0] for each in self.rounds for setup in each.peers}
        return ("the faster of " if len(names) > 1 else "") + " and ".join(sorted(names)[::-1])

    def rounds_of(self, case: Case) -> list[Round]:
        return [each for each in self.rounds if each.case == case]

    def forget(self, case: Case) -> None:
        self.rounds = [each for each in self.rounds if each.case != case]

    def rows(self) -> list[Row]:
        return [
            row
            for model in self.shapes
            for weights in WEIGHTS
            for workload in WORKLOADS
            for row in self._rows_of(Case(model, weights, workload))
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
        for model in dict.fromkeys(row.case.model for row in rows):
            lines += [
                "",
                f"**{model}**",
                "",
                _HEADINGS.format(self.peer),
                "|---|---|---|" + "--:|" * 7,
            ]
            lines += [_markdown_line(row) for row in rows if row.case.model == model]
        return "\n".join(lines)

    def _rows_of(self, case: Case) -> Iterator[Row]:
        rounds = self.rounds_of(case)
        shape, bits = self.shapes[case.model], WEIGHTS[case.weights].bits
        limits = speed_limits(WORKLOADS[case.workload], shape, bits, self.machine)
        for figure in rounds[0].ours if rounds else ():
            sides = [r.ours[figure] for r in rounds], [r.best_peer(figure) for r in rounds]
            ours, peer = map(statistics.median, sides)
            ratio, ratios = median_ratio(*sides[:: -1 if _is_time(figure) else 1])
            limit = limits.get(figure)
            yield Row(
                case=case,
                figure=figure,
                ours=ours,
                peer=peer,
                ratio=ratio,
                ratios=ratios,
                limit=limit,
                our_share=limit and ours / limit,
                peer_share=limit and peer / limit,
            )


def _is_time(figure: str) -> bool:
    return figure.endswith("_ms")


_HEADINGS = (
    "| weights | workload | figure | engine-core | {} | ratio | in each round | limit "
    "| engine-core's share | the peer's share |"
)


def _markdown_line(row: Row) -> str:
    cells = [
        f"{row.case.weights}, {WEIGHTS[row.case.weights].gguf_type}",
        row.case.workload,
        row.figure,
        number(row.ours),
        number(row.peer),
        f"**{row.ratio:.2f}**",
        ", ".join(f"{ratio:.2f}" for ratio in row.ratios),
        number(row.limit),
        *("-" if share is None else f"{share:.0%}" for share in (row.our_share, row.peer_share)),
    ]
    return f"| {' | '.join(cells)} |"
