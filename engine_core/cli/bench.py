"""`engine-core bench`: measure a core, or any server with OpenAI's completions API."""

import argparse
import os
from dataclasses import replace
from typing import Annotated

import msgspec
import uvloop
from msgspec import Meta

from engine_core.cli.core_choice import add_core_choice, given_launch_flags, open_frontend
from engine_core.cli.options import add_flags, given_flags, list_flags, read_flags
from engine_core.cli.parser import Parser
from engine_core.cli.reports import STDOUT, check_writable, open_console, write_json
from engine_core.frontend.api.config import Text
from engine_core.proto.errors import ConfigError
from engine_core.proto.extras import missing
from engine_core.tools.bench.core_target import CoreTarget
from engine_core.tools.bench.driver import Report, measure
from engine_core.tools.bench.summary import LatencyLimits
from engine_core.tools.bench.target import Deadlines
from engine_core.tools.bench.workloads import (
    DEFAULT_NAMES,
    WORKLOADS,
    PoissonOptions,
    Workload,
    poisson,
)

# Not the server's own variable: that key would go to whichever URL is being measured.
API_KEY_VARIABLE = "ENGINE_CORE_BENCH_API_KEY"

NAMES = ", ".join([*WORKLOADS, "poisson"])

_SPECULATION_OPTIONS = ("num_speculative_tokens", "speculative_method", "draft_model")


class UrlFlags(msgspec.Struct):
    url: Annotated[Text, Meta(description="measure this server; --model then names its model")]
    api_key: Annotated[Text, Meta(description=f"(default: ${API_KEY_VARIABLE})")] | None = None
    vocab_size: (
        Annotated[int, Meta(ge=2, description="needed for a model of under 30,000 tokens")] | None
    ) = None


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"{NAMES} (default: all but the last two)"
    )
    parser.add_argument("--json", metavar="FILE", help="also write the report here; - for stdout")
    add_flags(parser, PoissonOptions, "the poisson workload, which any of these selects")
    add_flags(parser, LatencyLimits, "goodput counts the requests that keep within these")
    add_flags(parser, Deadlines, "deadlines to send with every request")
    add_flags(parser, UrlFlags, "a server in place of a core")
    add_core_choice(parser)
    parser.epilog = (
        "A core that this launches does not speculate, because random prompts would flatter it, "
        f"unless one of these is given: {list_flags(_SPECULATION_OPTIONS)}."
    )


def run(args: argparse.Namespace) -> None:
    from engine_core.tools.bench.tables import print_report  # slow, and --help does not need it

    workloads, limits = _choose_workloads(args), read_flags(args, LatencyLimits)
    check_writable("--json", args.json)
    report = (_measure_url if "url" in args else _measure_core)(args, workloads, limits)
    print_report(report, open_console(stderr=args.json == STDOUT))
    if args.json is not None:
        write_json(report, "--json", args.json)


def _choose_workloads(args: argparse.Namespace) -> list[Workload]:
    known = WORKLOADS | {"poisson": poisson(read_flags(args, PoissonOptions))}
    names = list(args.workloads)
    if given_flags(args, PoissonOptions) and "poisson" not in names:
        if names:
            raise ConfigError(f"Only the poisson workload takes {_given(args, PoissonOptions)}.")
        names = ["poisson"]
    for name in names:
        if name not in known:
            raise ConfigError(f"There is no workload {name!r}. Choose from {NAMES}.")
    deadlines = read_flags(args, Deadlines)
    return [replace(known[name], deadlines=deadlines) for name in names or DEFAULT_NAMES]


def _measure_core(
    args: argparse.Namespace, workloads: list[Workload], limits: LatencyLimits
) -> Report:
    if flags := _given(args, UrlFlags):
        raise ConfigError(f"Only a server takes {flags}: give its --url.")
    if "model" in args and not any(name in args for name in _SPECULATION_OPTIONS):
        args.num_speculative_tokens = 0
    with open_frontend(CoreTarget, args) as target:
        return uvloop.run(measure(target, workloads, limits))


def _measure_url(
    args: argparse.Namespace, workloads: list[Workload], limits: LatencyLimits
) -> Report:
    if obstacle := missing("aiohttp", "bench"):
        raise ConfigError(f"--url cannot be measured, since {obstacle}")

    from engine_core.tools.bench.http_target import HttpTarget  # slow, like rich

    model = vars(args).pop("model", None)
    if flags := "--connect" if args.connect else given_launch_flags(args):
        raise ConfigError(f"--url measures a server as it runs, so it does not go with {flags}.")
    server = read_flags(args, UrlFlags)
    api_key = server.api_key or os.environ.get(API_KEY_VARIABLE)
    target = HttpTarget(server.url, model=model, api_key=api_key, vocab_size=server.vocab_size)

    async def connected() -> Report:
        async with target:
            return await measure(target, workloads, limits)

    return uvloop.run(connected())


def _given(args: argparse.Namespace, struct: type[msgspec.Struct]) -> str:
    return list_flags(given_flags(args, struct))
