"""Reading a struct of options, such as `EngineConfig`: describing its fields, and checking values.

Each field is annotated with a `Meta` that has its description and its bounds.
"""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from engine_core.proto.errors import ConfigError

S = TypeVar("S", bound=msgspec.Struct)


def fields_of(struct: type[msgspec.Struct]) -> tuple[inspect.Field, ...]:
    described = inspect.type_info(struct)
    assert isinstance(described, inspect.StructType)
    return described.fields


def field_type(field: inspect.Field) -> inspect.Metadata:
    """An option's type and description, without its `| None`."""
    annotated = field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
    assert isinstance(annotated, inspect.Metadata)
    return annotated


@functools.cache
def choices_of(struct: type[msgspec.Struct]) -> dict[str, tuple[Any, ...]]:
    """The values that each option may have, if it has only a few."""
    kinds = {field.name: field_type(field).type for field in fields_of(struct)}
    return {name: k.values for name, k in kinds.items() if isinstance(k, inspect.LiteralType)}


def unknown_choices(
    options: Mapping[str, Any],
    choices: Mapping[str, tuple[Any, ...]],
    spell: Callable[[str], str] = str,
) -> list[str]:
    """A sentence for each option whose value is not one of its `choices`."""
    return [
        f"{spell(name)} {value!r} is not supported. Choose from {', '.join(choices[name])}."
        for name, value in options.items()
        if name in choices and isinstance(value, str) and value not in choices[name]
    ]


def checked(kind: type[S], options: dict[str, Any]) -> S:
    """The struct, or a `ConfigError`. msgspec checks bounds only when converting."""
    options = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    if unknown := unknown_choices(options, choices_of(kind)):
        raise ConfigError(f"Bad engine option: {' '.join(unknown)}")
    try:
        config = msgspec.convert(options, kind)
        msgspec.json.encode(config)
        return config
    except UnicodeEncodeError as error:
        raise ConfigError(f"Bad engine option: {error.object!r} is not valid Unicode.") from None
    except (msgspec.ValidationError, TypeError) as error:  # the latter for what JSON cannot hold
        raise ConfigError(f"Bad engine option: {error}".replace("$.", "")) from None
