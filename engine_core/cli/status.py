"""`engine-core status`: each core's state, load and speed.

It exits with 0 if every core is ready. A core that answers is ready, even while paused or asleep.
"""

import argparse
import contextlib
import json
import logging
import os
import time
from typing import Annotated

import msgspec
from msgspec import Meta
from rich.console import RenderableType
from rich.live import Live

from engine_core.cli.options import add_flags, read_flags
from engine_core.cli.parser import Parser
from engine_core.cli.reports import open_console
from engine_core.client.pool import AWAY
from engine_core.frontend.http.options import API_KEY_VARIABLE, API_KEY_VARIABLES
from engine_core.frontend.telemetry.status import CoreReport, Report
from engine_core.proto.config import SECRET_FILE_HELP, make_pool_config
from engine_core.proto.errors import ConfigError, EngineDeadError
from engine_core.tools.status.sources import CoreSource, ServerSource, Source
from engine_core.tools.status.table import plain, render

WATCH_SECONDS = 1.0


class StatusFlags(msgspec.Struct):
    url: Annotated[str, Meta(description="ask this running server about its cores")] | None = None
    api_key: (
        Annotated[str, Meta(description=f"the server's key (default: ${API_KEY_VARIABLE})")] | None
    ) = None
    secret_file: Annotated[str, Meta(description=SECRET_FILE_HELP)] | None = None
    timeout: Annotated[
        float, Meta(gt=0, le=1e6, description="seconds to wait for a silent core or server")
    ] = 2.0


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--connect",
        metavar="ADDRESS",
        action="append",
        help="ask a running core; repeatable (without this or --url: the default address)",
    )
    parser.add_argument("--watch", action="store_true", help="refresh each second until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print a report as one line of JSON")
    add_flags(parser, StatusFlags, "reaching the cores")


def run(args: argparse.Namespace) -> None:
    flags = read_flags(args, StatusFlags)
    logging.getLogger("engine_core").setLevel(logging.ERROR)  # the rows say the same
    with contextlib.closing(_open(args.connect or [], flags)) as source:
        if args.watch:
            _watch(source, args.json)
        else:
            _print_once(source, args.json, flags.timeout)


def _open(addresses: list[str], flags: StatusFlags) -> Source:
    if flags.url is None:
        return CoreSource(addresses, make_pool_config(secret_file=flags.secret_file))
    if addresses:
        raise ConfigError("Give either --url or --connect, and not both.")
    key = flags.api_key or next(filter(None, map(os.getenv, API_KEY_VARIABLES)), None)
    return ServerSource(flags.url, os.fsencode(key) if key else None, flags.timeout)


def _print_once(source: Source, as_json: bool, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    report = source.look()
    while not (report.cores and all(map(_is_known, report.cores))) and time.monotonic() < deadline:
        report = source.look()
    if as_json:
        _print_json(report)
    else:
        open_console(stderr=False).print(render(report))
    ready = sum(core.state in ("ready", *AWAY) for core in report.cores)
    if ready < max(len(report.cores), 1):
        raise EngineDeadError(f"Ready cores: {ready} of {len(report.cores)}.")


def _is_known(core: CoreReport) -> bool:
    """Whether another look could add nothing. One that is down may just not have answered yet."""
    has_speed = core.load is not None and core.load.tokens_per_second is not None
    return has_speed or core.state in ("refused", *AWAY)


def _watch(source: Source, as_json: bool) -> None:
    console = open_console(stderr=False)
    in_place = console.is_terminal and not as_json
    live = Live(console=console, auto_refresh=False)
    with live if in_place else contextlib.nullcontext():
        while True:
            seen = _look_for_a_while(source)
            if as_json:
                _print_json(seen if isinstance(seen, Report) else {"error": seen})
                continue
            shown: RenderableType = render(seen) if isinstance(seen, Report) else plain(seen, "red")
            if in_place:
                live.update(shown, refresh=True)
            else:
                console.print(shown, "")


def _look_for_a_while(source: Source) -> Report | str:
    """The last report, or why there was none."""
    deadline = time.monotonic() + WATCH_SECONDS
    while True:
        try:
            seen: Report | str = source.look()
        except EngineDeadError as error:
            seen = str(error)
        if time.monotonic() >= deadline:
            return seen


def _print_json(value: object) -> None:
    # The standard encoder escapes all but ASCII, so a terminal has no control code to obey.
    print(json.dumps(msgspec.to_builtins(value)), flush=True)
