"""How a command gets its cores: it launches them with --model, or attaches with --connect."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from engine_core.cli.options import add_flags, given_flags, list_flags, read_flags
from engine_core.cli.parser import Parser
from engine_core.client.core_client import CoreClient
from engine_core.frontend.telemetry.tracing import check_tracing
from engine_core.proto.config import EngineConfig, PoolConfig, make_config
from engine_core.proto.errors import ConfigError

if TYPE_CHECKING:  # `serve` launches its cores before it imports all that
    from engine_core.frontend.base import Frontend

F = TypeVar("F", bound="Frontend")


def add_core_choice(parser: Parser) -> None:
    """The last flags of a frontend, which either launches a core or attaches to one."""
    parser.add_argument(
        "--connect",
        metavar="ADDRESS",
        action="append",
        help="use a running core, or all of dns://NAME:PORT; repeatable (without this or --model: "
        "the default address)",
    )
    add_flags(parser, PoolConfig, "the cores")
    add_flags(parser, EngineConfig, "launching a core")
    parser.add_vllm_flags()


def open_frontend(kind: type[F], args: argparse.Namespace, **keywords: Any) -> F:
    keywords |= given_flags(args, PoolConfig)
    if options := _launch_options(args):
        return kind(**options | keywords)
    return kind.connect(*args.connect or (), **keywords)


def open_core(
    args: argparse.Namespace, meanwhile: Callable[[], object] = lambda: None
) -> CoreClient:
    """`meanwhile` is called only if there are launched cores to wait for."""
    pool = read_flags(args, PoolConfig)
    check_tracing(pool.otlp_traces_endpoint)
    if options := _launch_options(args):
        return CoreClient.launch(make_config(**options), pool, meanwhile)
    return CoreClient.connect(args.connect or (), None, pool)


def _launch_options(args: argparse.Namespace) -> dict[str, Any]:
    """Empty if the flags ask for running cores."""
    options = given_flags(args, EngineConfig)
    launching = [*options, *({"data_parallel_size", "data_parallel_backend"} & vars(args).keys())]
    if launching and (args.connect or "model" not in options):
        flags = list_flags(launching)
        raise ConfigError(f"Only a launched core takes {flags}: use --model, and not --connect.")
    return options
