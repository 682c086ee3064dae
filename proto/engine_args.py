"""A launching frontend's keywords, which are those of the option structs and vLLM's.

`split_options` checks them. `EngineArgs` holds them unchecked in one object, for programs that pass
them around as vLLM's do.
"""

import argparse
import dataclasses
import json
from typing import Any, Self, TypeVar

from msgspec import inspect

from engine_core.proto import vllm_options
from engine_core.proto.config import EngineConfig, PoolConfig, RequestConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.options import checked, field_type, fields_of

P = TypeVar("P", bound=argparse.ArgumentParser)

_STRUCTS = EngineConfig, PoolConfig, RequestConfig
_OWN = [name for struct in _STRUCTS for name in struct.__struct_fields__]
_FOREIGN = [name for name in vllm_options.OPTIONS if name not in _OWN]

_Fields: Any = dataclasses.make_dataclass(
    "EngineArgs", [(name, Any, None) for name in (*_OWN, *_FOREIGN)], repr=False
)


def split_options(**keywords: Any) -> tuple[EngineConfig, PoolConfig, RequestConfig]:
    """The cores' options, and the frontend's own. None stands for an option's default."""
    translation = vllm_options.translate(keywords, own=())
    if translation.refusals:
        raise ConfigError(" ".join(translation.refusals))
    options = {k: v for k, v in translation.options.items() if v is not None or k not in _OWN}
    pool, requests = (
        {name: options.pop(name) for name in struct.__struct_fields__ if name in options}
        for struct in (PoolConfig, RequestConfig)
    )
    configs = (
        checked(EngineConfig, options),
        checked(PoolConfig, pool),
        checked(RequestConfig, requests),
    )
    translation.log_ignored()
    return configs


class EngineArgs(_Fields):  # type: ignore[misc]
    """A dataclass with a field for each keyword of `LLM`. None stands for the engine's default."""

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in vars(self).items() if value is not None)
        return f"{type(self).__name__}({', '.join(given)})"

    @staticmethod
    def add_cli_args(parser: P) -> P:
        """Give a program's own parser a flag for each field."""
        group = parser.add_argument_group("the engine")
        for struct in _STRUCTS:
            for field in fields_of(struct):
                option = field_type(field)
                description = (option.extra_json_schema or {})["description"]
                group.add_argument(*_flags(field.name), help=description, **_parsing(option.type))
        for name in _FOREIGN:
            parsing = _SWITCH if vllm_options.OPTIONS[name].is_switch else {"type": _json_or_text}
            group.add_argument(*_flags(name), help=argparse.SUPPRESS, **parsing)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The program's other flags are left out."""
        return cls(**{name: getattr(args, name, None) for name in (*_OWN, *_FOREIGN)})


class AsyncEngineArgs(EngineArgs):
    """The same, under the name that vLLM gives it for `AsyncLLM`."""


_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}


def _flags(name: str) -> list[str]:
    short = [flag for flag, option in vllm_options.SHORT_FLAGS.items() if option == name]
    return ["--" + name.replace("_", "-"), *short]


def _parsing(kind: inspect.Type) -> dict[str, Any]:
    if isinstance(kind, inspect.BoolType):
        return _SWITCH
    if isinstance(kind, inspect.ListType):
        return {"nargs": "+"}
    is_text = isinstance(kind, inspect.StrType | inspect.LiteralType)
    return {} if is_text else {"type": _json_or_text}


def _json_or_text(text: str) -> Any:
    """What is not JSON, such as the size 32k, is read with the other options."""
    try:
        return json.loads(text)
    except ValueError:
        return text
