"""How a model is offered to API clients. The server and batch files share these options."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from engine_core.frontend.chat.formats import REASONING_PARSERS, TOOL_CALL_PARSERS
from engine_core.proto import checks
from engine_core.proto.config import SEVERAL, EngineConfig, PoolConfig, RequestConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.messages import AdapterRef

Text = Annotated[str, Meta(min_length=1)]

if TYPE_CHECKING:
    _ToolCallParser = str
    _ReasoningParser = str
else:
    _ToolCallParser, _ReasoningParser = Literal[*TOOL_CALL_PARSERS], Literal[*REASONING_PARSERS]

_NAME = {"metavar": "NAME"}


class ModelOptions(RequestConfig, frozen=True, kw_only=True):
    served_model_name: (
        Annotated[
            list[Text],
            Meta(description="what requests call the model (default: its own name)", extra=SEVERAL),
        ]
        | None
    ) = None
    allow_control_tokens: Annotated[
        bool, Meta(description="let a control token in a message, such as <|im_end|>, be one")
    ] = False
    tool_call_parser: (
        Annotated[
            _ToolCallParser,
            Meta(description="vLLM's name for a format of calls (default: learned)", extra=_NAME),
        ]
        | None
    ) = None
    reasoning_parser: (
        Annotated[
            _ReasoningParser,
            Meta(description="the same for thoughts, or none (default: learned)", extra=_NAME),
        ]
        | None
    ) = None
    lora_modules: (
        Annotated[
            list[Text],
            Meta(
                description="LoRA adapters that requests choose by model name",
                extra=SEVERAL | {"metavar": "NAME=PATH"},
            ),
        ]
        | None
    ) = None
    max_answer_bytes: Annotated[
        int, Meta(ge=1, description="the memory that one answer may take; all may take 4 times it")
    ] = 512 * 2**20

    def adapter_paths(self) -> dict[str, str]:
        paths: dict[str, str] = {}
        for entry in self.lora_modules or ():
            name, path = _name_and_path(entry)
            if not name or not path:
                raise ConfigError(
                    f"--lora-modules takes NAME=PATH, or JSON with both, but got {entry!r}."
                )
            if name in paths:
                raise ConfigError(f"--lora-modules has the name {name!r} twice.")
            paths[name] = path
        return paths

    def names(self, own_name: str) -> list[str]:
        return self.served_model_name or [own_name]


def _name_and_path(entry: str) -> tuple[str, str]:
    """From NAME=PATH, or vLLM's other form: a JSON object with `name` and `path`."""
    if not entry.lstrip().startswith("{"):
        name, _, path = entry.partition("=")
        return name, path
    try:
        fields = msgspec.json.decode(entry, type=dict[str, str | None])
    except msgspec.DecodeError:
        return "", ""
    return fields.get("name") or "", fields.get("path") or ""


class ServingConfig(msgspec.Struct, frozen=True):
    """The options, with the files that they name read. That is done once, so that server processes
    agree even if one starts after a file has changed."""

    options: ModelOptions
    template: str | None = None  # replaces the model's chat template
    adapters: dict[str, AdapterRef] = {}  # by name


class MemoryOptions(msgspec.Struct, frozen=True, kw_only=True):
    model_memory_bytes: (
        Annotated[
            int,
            Meta(
                ge=1,
                le=2**60,
                description="the most of the host's memory that launched models take together; "
                "those that do not fit take turns (default: nine tenths of what is free)",
            ),
        ]
        | None
    ) = None


class ModelPlan(NamedTuple):
    """One model as the operator listed it."""

    options: ModelOptions
    pool: PoolConfig
    engine: EngineConfig | None = None  # of the cores to launch
    addresses: Sequence[str] = ()  # or else of those to attach to; none means the default

    @property
    def known_names(self) -> list[str]:
        """Running cores have yet to say what their model is called."""
        if self.engine:
            return self.options.names(self.engine.model)
        return self.options.served_model_name or []


def check_adapter_name(name: str, model_names: list[str]) -> None:
    # The metrics list names with commas between them.
    if checks.phrase("lora_name", name) in model_names or "," in name:
        checks.refuse("lora_name", "unlike any model's own names, and free of commas", name)
