"""The core's options. Each is declared here once; its flag and its keyword come from the field."""

import os
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from engine_core.proto.errors import ConfigError

S = TypeVar("S", bound=msgspec.Struct)

SECRET_FILE_HELP = "a file with the shared secret for tcp (default: $ENGINE_CORE_SECRET)"


def _count(description: str) -> Meta:
    return Meta(ge=1, le=2**60, description=description)


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(min_length=1, description="a Hugging Face model name or a folder")]
    revision: Annotated[str, Meta(description="the model's branch, tag or commit")] | None = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"],
        Meta(description="'dummy' makes random weights and needs only config.json"),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Meta(description="how weights are held; 'auto' keeps the checkpoint's type"),
    ] = "auto"
    quantization: (
        Annotated[Literal["int8", "int4"], Meta(description="quantize the weights as they load")]
        | None
    ) = None
    kv_cache_dtype: Annotated[
        Literal["auto", "float16", "float32"],
        Meta(description="how keys and values are held; 'auto' is float16"),
    ] = "auto"
    backend: Annotated[
        Literal["auto", "cpu", "reference"],
        Meta(description="whose kernels run the model; 'auto' is cpu, 'reference' is plain torch"),
    ] = "auto"
    threads: (
        Annotated[
            int, Meta(ge=1, le=1024, description="compute threads (default: the usable CPU cores)")
        ]
        | None
    ) = None
    max_model_len: (
        Annotated[int, _count("the most tokens in a prompt and its output (default: the model's)")]
        | None
    ) = None
    max_num_seqs: Annotated[int, _count("the most sequences that run at once")] = 64
    max_num_batched_tokens: Annotated[int, _count("the most tokens computed in one step")] = 512
    kv_cache_memory_bytes: (
        Annotated[int, _count("the size of the KV pool (default: fits the free memory)")] | None
    ) = None
    enable_prefix_caching: Annotated[
        bool, Meta(description="reuse the keys and values of a prefix seen before")
    ] = True
    scheduling_policy: Annotated[
        Literal["fifo", "slai"], Meta(description="when prompts are read, and in what order")
    ] = "fifo"
    tbt_deadline_ms: (
        Annotated[
            float,
            Meta(
                gt=0, le=1e9, description="the gap between tokens that slai guards (default: 100)"
            ),
        ]
        | None
    ) = None
    num_speculative_tokens: Annotated[
        int, Meta(ge=0, le=64, description="the most tokens guessed ahead in a step; 0 for none")
    ] = 11
    draft_model: (
        Annotated[str, Meta(min_length=1, description="guess with this model, and not by n-grams")]
        | None
    ) = None
    max_logprobs: Annotated[
        int, Meta(ge=0, le=1000, description="the most alternatives reported for one token")
    ] = 20
    max_client_backlog_bytes: Annotated[
        int, _count("a client that leaves this much output unread is disconnected")
    ] = 256 * 2**20
    step_timeout: Annotated[
        float, Meta(gt=0, le=1e6, description="a core exits if one step takes this many seconds")
    ] = 600.0


class PoolConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A frontend's options for the cores that it uses."""

    data_parallel_size: Annotated[
        int, Meta(ge=1, le=1024, description="how many cores to launch")
    ] = 1
    recovery_timeout: (
        Annotated[
            float,
            Meta(
                ge=0,
                le=1e6,
                description="for how many seconds requests wait when no core is left "
                "(default: 10, plus three times what a launch took)",
            ),
        ]
        | None
    ) = None
    secret_file: Annotated[str, Meta(min_length=1, description=SECRET_FILE_HELP)] | None = None


def make_config(**options: Any) -> EngineConfig:
    return _checked(EngineConfig, options)


def make_pool_config(**options: Any) -> PoolConfig:
    return _checked(PoolConfig, options)


def split_options(**options: Any) -> tuple[EngineConfig, PoolConfig]:
    """A launching frontend's options, as those for its cores and its own."""
    own = {name: options.pop(name) for name in PoolConfig.__struct_fields__ if name in options}
    return make_config(**options), make_pool_config(**own)


def _checked(kind: type[S], options: dict[str, Any]) -> S:
    """msgspec checks constraints only when converting."""
    options = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
    try:
        config = msgspec.convert(options, kind)
        msgspec.json.encode(config)
        return config
    except UnicodeEncodeError as error:
        raise ConfigError(f"Bad engine option: {error.object!r} is not valid Unicode.") from None
    except msgspec.ValidationError as error:
        raise ConfigError(f"Bad engine option: {error}".replace("$.", "")) from None
