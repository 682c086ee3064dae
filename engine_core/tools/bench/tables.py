"""A report as tables for a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from engine_core.frontend.telemetry.terminal import printable
from engine_core.tools.bench.driver import History, Report, Result
from engine_core.tools.bench.summary import Percentiles

CLUMPED = 1.1
"""Above this many tokens a delivery, the target itself is sending tokens in clumps."""

_HISTORIES: dict[History, str] = {
    "token_ids": "answers went back as token ids",
    "text": "answers went back as text, since the server gives no token ids",
    "stand_ins": "random tokens stood in for answers, since the server could not take its own back",
}


def print_report(report: Report, console: Console) -> None:
    console.print(printable(report.model), style="bold")
    console.print(_throughput_table(report.results))
    console.print(_latency_table(report.results))
    for result in report.results:
        if (clump := result.summary.tokens_per_delivery) > CLUMPED:
            console.print(
                f"In {result.workload}, tokens came {clump:.1f} at a time. If that is speculation, "
                "random prompts flatter it."
            )
        if None in result.figures.values():
            console.print(f"In {result.workload}, answers came whole, so no gap could be timed.")
        if result.history:
            console.print(_describe_history(result, result.history))


def _describe_history(result: Result, history: History) -> str:
    said = f"In {result.workload}, {_HISTORIES[history]}."
    if (cached := result.summary.cached_tokens) is None:
        return said
    return f"{said} {cached:,} of {result.summary.prompt_tokens:,} prompt tokens were cached."


def number(value: float | None) -> str:
    """About three significant digits, and never an exponent."""
    if value is None:
        return "-"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _throughput_table(results: list[Result]) -> Table:
    table = new_table("workload", ["figures", "output\ntok/s", "requests\na second"])
    if limited := results[0].summary.good_requests is not None:
        table.add_column("goodput\na second", justify="right")
        table.add_column("within\nlimits", justify="right")
    for result in results:
        summary = result.summary
        cells = [
            "\n".join(f"{name} {number(value)}" for name, value in result.figures.items()),
            number(summary.output_tok_s),
            number(summary.requests_per_s),
        ]
        if limited:
            cells += [number(summary.goodput_per_s), f"{summary.good_requests}/{summary.requests}"]
        table.add_row(result.workload, *cells)
    return table


def _latency_table(results: list[Result]) -> Table:
    ranks = Percentiles.__struct_fields__
    headings = [f"{kind}\n{rank}" for kind in ("TTFT ms", "gap ms") for rank in ranks]
    table = new_table("workload", [*headings, "gap ms\nworst"])
    for result in results:
        summary = result.summary
        both = (summary.ttft_ms, summary.token_gap_ms)
        values = [getattr(percentiles, rank, None) for percentiles in both for rank in ranks]
        table.add_row(result.workload, *map(number, [*values, summary.worst_gap_ms]))
    return table


def new_table(label: str, headings: Iterable[str]) -> Table:
    """A column of labels, and then columns of figures."""
    table = Table(label, box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")  # never cut a number short
    return table
