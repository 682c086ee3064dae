"""How a command gets its cores: it launches them with --model, or attaches with --connect."""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from engine_core.cli.options import add_flags, given_flags, list_flags, read_flags
from engine_core.cli.parser import Parser
from engine_core.frontend.api.config import MemoryOptions, ModelOptions, ModelPlan
from engine_core.frontend.api.opening import OpenedModel, open_models
from engine_core.frontend.telemetry.tracing import check_tracing
from engine_core.proto.config import EngineConfig, PoolConfig, make_config
from engine_core.proto.errors import ConfigError

if TYPE_CHECKING:  # `serve` launches its cores before it imports all that
    from engine_core.frontend.base import Frontend

F = TypeVar("F", bound="Frontend")

_LAUNCH_OPTIONS = (*EngineConfig.__struct_fields__, "data_parallel_size", "data_parallel_backend")


def add_models(parser: Parser) -> None:
    """The last flags of a frontend that takes several models."""
    parser.model_options = {
        *ModelOptions.__struct_fields__,
        *PoolConfig.__struct_fields__,
        "connect",
    }
    parser.launch_options = _LAUNCH_OPTIONS
    add_flags(parser, MemoryOptions, "all of the models")
    add_flags(parser, ModelOptions, "each model, as requests see it")
    add_core_choice(parser)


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


def models_opener(
    args: argparse.Namespace, meanwhile: Callable[[], object] = lambda: None
) -> Callable[[], AbstractContextManager[list[OpenedModel]]]:
    """Check the flags of `add_models`. What it returns launches the cores, or attaches to them."""
    plans = [_plan(each) for each in vars(args).get("models", [args])]
    memory_bytes = read_flags(args, MemoryOptions).model_memory_bytes
    if memory_bytes and not any(plan.engine for plan in plans):
        raise ConfigError(
            "--model-memory-bytes is for launched models: use --model, and not --connect."
        )
    return partial(open_models, plans, meanwhile, memory_bytes)


def given_launch_flags(args: argparse.Namespace) -> str:
    """Those that only a launched core takes, listed for a message."""
    return list_flags(name for name in _LAUNCH_OPTIONS if name in args)


def _plan(args: argparse.Namespace) -> ModelPlan:
    try:
        options, pool = read_flags(args, ModelOptions), read_flags(args, PoolConfig)
        check_tracing(pool.otlp_traces_endpoint)
        launch = _launch_options(args)
        return ModelPlan(
            options, pool, make_config(**launch) if launch else None, args.connect or ()
        )
    except ConfigError as error:
        if "place" not in args:
            raise
        raise ConfigError(f"{args.place}: {error}") from None


def _launch_options(args: argparse.Namespace) -> dict[str, Any]:
    """Empty if the flags ask for running cores."""
    options = given_flags(args, EngineConfig)
    if (flags := given_launch_flags(args)) and (args.connect or "model" not in options):
        raise ConfigError(f"Only a launched core takes {flags}: use --model, and not --connect.")
    return options
