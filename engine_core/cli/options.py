"""Flags made from a struct's fields, so that an option is declared only once."""

import argparse
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from engine_core.client.core_client import CoreClient
from engine_core.frontend.base import Frontend
from engine_core.frontend.telemetry.tracing import check_tracing
from engine_core.proto.config import EngineConfig, PoolConfig, make_config
from engine_core.proto.errors import ConfigError

F = TypeVar("F", bound=Frontend)
S = TypeVar("S", bound=msgspec.Struct)

_PARSERS: dict[type, type] = {inspect.IntType: int, inspect.FloatType: float, inspect.StrType: str}


def add_flags(parser: argparse.ArgumentParser, struct: type[msgspec.Struct], title: str) -> None:
    """A flag that is not given stays out of the namespace, so the struct's default applies. A
    field's `Meta.extra` goes to argparse."""
    group = parser.add_argument_group(title)
    described = inspect.type_info(struct)
    assert isinstance(described, inspect.StructType)
    for field in described.fields:
        annotated = field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
        assert isinstance(annotated, inspect.Metadata) and annotated.extra_json_schema
        description = annotated.extra_json_schema["description"]
        if field.default not in (None, msgspec.NODEFAULT):
            description += f" (default: {field.default})"
        group.add_argument(
            _flag(field.name),
            default=argparse.SUPPRESS,
            help=description,
            **_parsing(annotated.type) | (annotated.extra or {}),
        )


def given_flags(args: argparse.Namespace, struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in struct.__struct_fields__ if name in args}


def read_flags(args: argparse.Namespace, struct: type[S]) -> S:
    """The given flags as their struct, checked against its bounds."""
    try:
        return msgspec.convert(given_flags(args, struct), struct)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        raise ConfigError(f"Bad {_flag(name.rstrip('`'))}: {problem}.") from None
    except UnicodeEncodeError as error:
        raise ConfigError(f"Bad option: {error.object!r} is not valid Unicode.") from None


def list_flags(fields: Iterable[str]) -> str:
    """As a user types them, for a message."""
    return ", ".join(map(_flag, fields))


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _parsing(kind: inspect.Type) -> dict[str, Any]:
    if isinstance(kind, inspect.BoolType):
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(kind, inspect.LiteralType):
        return {"choices": kind.values}
    if isinstance(kind, inspect.ListType):
        return {"action": "append", **_parsing(kind.item_type)}
    parse = _PARSERS[type(kind)]
    return {"type": parse, "metavar": "TEXT" if parse is str else "N"}


def add_core_choice(parser: argparse.ArgumentParser) -> None:
    """The flags of a frontend, which either launches a core or attaches to one."""
    parser.add_argument(
        "--connect",
        metavar="ADDRESS",
        action="append",
        help="use a running core, or all of dns://NAME:PORT; repeatable (without this or --model: "
        "the default address)",
    )
    add_flags(parser, PoolConfig, "the cores")
    add_flags(parser, EngineConfig, "launching a core")


def open_frontend(kind: type[F], args: argparse.Namespace, **keywords: Any) -> F:
    keywords |= given_flags(args, PoolConfig)
    if options := _launch_options(args):
        return kind(**options | keywords)
    return kind.connect(*args.connect or (), **keywords)


def open_core(args: argparse.Namespace) -> CoreClient:
    pool = read_flags(args, PoolConfig)
    check_tracing(pool.otlp_traces_endpoint)
    if options := _launch_options(args):
        return CoreClient.launch(make_config(**options), pool)
    return CoreClient.connect(args.connect or (), None, pool)


def _launch_options(args: argparse.Namespace) -> dict[str, Any]:
    """Empty if the flags ask for running cores."""
    options = given_flags(args, EngineConfig)
    launching = [*options, *({"data_parallel_size", "data_parallel_backend"} & vars(args).keys())]
    if launching and (args.connect or "model" not in options):
        flags = list_flags(launching)
        raise ConfigError(f"Only a launched core takes {flags}: use --model, and not --connect.")
    return options
