"""Flags made from a struct's fields, so that an option is declared only once."""

import argparse
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from engine_core.cli.parser import Parser, flag_of
from engine_core.proto.errors import ConfigError
from engine_core.proto.options import choices_of, field_type, fields_of
from engine_core.proto.vllm_options import parse_size

S = TypeVar("S", bound=msgspec.Struct)


def add_flags(parser: Parser, struct: type[msgspec.Struct], title: str) -> None:
    """A flag that is not given stays out of the namespace, so the struct's default applies. A
    field's `Meta.extra` goes to argparse."""
    group = parser.add_argument_group(title)
    for field in fields_of(struct):
        annotated = field_type(field)
        assert annotated.extra_json_schema
        description = annotated.extra_json_schema["description"]
        if field.default not in (None, msgspec.NODEFAULT):
            description += f" (default: {field.default})"
        parsing = _parsing(annotated.type) | (annotated.extra or {})
        if field.name == "max_model_len":
            parsing["type"] = _integer_or_auto
        if field.name == "model" and parser.model_options:
            parsing["action"] = "append"
            description += "; repeatable"
        group.add_argument(
            flag_of(field.name), default=argparse.SUPPRESS, help=description, **parsing
        )
    parser.choices |= choices_of(struct)


def some_fields(struct: type[msgspec.Struct], names: str) -> type[msgspec.Struct]:
    """A struct of only these, for a command that has no use for the rest."""
    fields = [each for each in msgspec.structs.fields(struct) if each.name in names.split()]
    described = [(each.name, each.type, each.default) for each in fields]
    return msgspec.defstruct(struct.__name__, described, kw_only=True)


def given_flags(args: argparse.Namespace, struct: type[msgspec.Struct]) -> dict[str, Any]:
    return {name: getattr(args, name) for name in struct.__struct_fields__ if name in args}


def read_flags(args: argparse.Namespace, struct: type[S]) -> S:
    """The given flags as their struct, checked against its bounds."""
    try:
        return msgspec.convert(given_flags(args, struct), struct)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).replace("`key` in ", "").partition(" - at `$.")
        raise ConfigError(f"Bad {flag_of(name.rstrip('`'))}: {problem}.") from None
    except UnicodeEncodeError as error:
        raise ConfigError(f"Bad option: {error.object!r} is not valid Unicode.") from None


def list_flags(fields: Iterable[str]) -> str:
    """As a user types them, for a message."""
    return ", ".join(map(flag_of, fields))


def _parsing(kind: inspect.Type) -> dict[str, Any]:
    if isinstance(kind, inspect.BoolType):
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(kind, inspect.LiteralType):
        return {"metavar": "{" + ",".join(map(str, kind.values)) + "}"}
    if isinstance(kind, inspect.DictType):
        return {"action": "json", "metavar": "JSON"}
    if isinstance(kind, inspect.ListType):
        return {"action": "append", **_parsing(kind.item_type)}
    if isinstance(kind, inspect.StrType):
        return {"metavar": "TEXT"}
    return {"type": _integer if isinstance(kind, inspect.IntType) else float, "metavar": "N"}


def _integer(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        wanted = "a whole number, or a size such as 32k (32,000), 32K (32,768) or 1.5g"
        raise argparse.ArgumentTypeError(f"takes {wanted}, but got {text!r}.") from None


def _integer_or_auto(text: str) -> int:
    return -1 if text.lower() == "auto" else _integer(text)
