"""A report for a terminal. Text from a core or a server is never read as markup."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from engine_core.frontend.telemetry.status import CoreReport, Load, ModelReport, Report
from engine_core.frontend.telemetry.terminal import printable

SILENT_SECONDS = 2.0
"""Figures older than this are pointed out."""

_COLOURS = {"ready": "green", "down": "red", "refused": "red", "stale": "red", "unloaded": "dim"}
_FIGURES = ("running", "waiting", "KV use", "hit rate", "tok/s")


def render(report: Report) -> Group:
    """A table for each model."""
    if len(report.models) < 2:
        return _render(ModelReport(report.model, report.waiting), report.cores)
    parts: list[Group | str] = []
    for model in report.models:
        parts += [_render(model, [core for core in report.cores if core.model == model.name]), ""]
    return Group(*parts[:-1])


def _render(model: ModelReport, cores: list[CoreReport]) -> Group:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    table.add_column("core", justify="right", no_wrap=True)
    table.add_column("state", no_wrap=True)
    for name in _FIGURES:
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("address", overflow="fold")
    for core in cores:
        name = core.state if core.activity in (None, "serving") else str(core.activity)
        state = Text(name, _COLOURS.get(name, "yellow"))
        table.add_row(str(core.rank), state, *_figures(core.load), plain(core.address))
    title = [plain(model.name, "bold")] if model.name else []
    notes = [plain(f"Core {core.rank}: {note}.") for core in cores if (note := _note(core))]
    if stored := sum(core.load.kv_store_hits for core in cores if core.load):
        notes.append(plain(f"Tokens loaded from the block store: {stored:,}."))
    if model.waiting:
        notes.append(plain(f"Requests that the server holds for a core: {model.waiting}."))
    return Group(*title, table, *notes)


def plain(text: str, style: str = "") -> Text:
    """rich would read markup in a `str`, and a terminal would obey escape codes."""
    return Text(printable(text), style)


def _figures(load: Load | None) -> list[str]:
    if load is None:
        return ["-"] * len(_FIGURES)
    hits, speed = load.prefix_cache_hit_rate, load.tokens_per_second
    return [
        str(load.running),
        str(load.waiting),
        f"{load.kv_cache_usage:.1%}",
        "-" if hits is None else f"{hits:.1%}",
        "-" if speed is None else f"{speed:,.0f}",
    ]


def _note(core: CoreReport) -> str | None:
    if core.state != "ready" or core.reason:
        return core.reason
    if core.load is None:
        return "it is in a step, and has not reported yet"
    if core.load.age_seconds > SILENT_SECONDS:
        return f"it is in a step, so its figures are {core.load.age_seconds:.0f} s old"
    return None
