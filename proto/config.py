"""The core's options. Each is declared here once; its flag and its keyword come from the field."""

import os
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from engine_core.proto.errors import ConfigError
from engine_core.proto.limits import MAX_DEADLINE_MS

S = TypeVar("S", bound=msgspec.Struct)

SECRET_FILE_HELP = "a file with the shared secret for tcp (default: $ENGINE_CORE_SECRET)"


def _count(description: str) -> Meta:
    return Meta(ge=1, le=2**60, description=description)


def _deadline(description: str) -> Meta:
    return Meta(gt=0, le=MAX_DEADLINE_MS, description=description)


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, Meta(min_length=1, description="a Hugging Face model name or a folder")]
    revision: Annotated[str, Meta(description="the model's branch, tag or commit")] | None = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"],
        Meta(description="'dummy' makes random weights and needs only config.json"),
    ] = "auto"
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        Meta(description="whether the model generates or embeds; 'auto' follows its files"),
    ] = "auto"
    model_impl: Annotated[
        Literal["auto", "native", "transformers"],
        Meta(description="whose layers run the model; 'auto' is native where the family has them"),
    ] = "auto"
    trust_remote_code: Annotated[
        bool, Meta(description="let transformers run code from the model's repository")
    ] = False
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
        Literal["auto", "cpu", "cuda", "reference"],
        Meta(description="whose kernels run the model; 'auto' follows the device"),
    ] = "auto"
    device: Annotated[
        str,
        Meta(
            pattern=r"^(auto|cpu|cuda(:[0-9]{1,4})?)\Z",
            description="auto, cpu, cuda or cuda:N; 'auto' is a GPU if there is one",
        ),
    ] = "auto"
    tensor_parallel_size: Annotated[
        int, Meta(ge=1, le=64, description="how many processes, with a GPU each, share the model")
    ] = 1
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1, description="the share of a GPU's memory that the core may use")
    ] = 0.9
    enforce_eager: Annotated[bool, Meta(description="capture no CUDA graphs")] = False
    batch_invariant: Annotated[
        bool, Meta(description="on a GPU, give a request the same bits whatever runs beside it")
    ] = True
    async_scheduling: (
        Annotated[
            bool,
            Meta(description="keep two steps in flight, and do not speculate (default: on a GPU)"),
        ]
        | None
    ) = None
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
    max_num_seqs: (
        Annotated[int, _count("the most sequences that run at once (default: 64; 256 on a GPU)")]
        | None
    ) = None
    max_num_batched_tokens: (
        Annotated[
            int, _count("the most tokens in one step (default: 512; 2048 to embed; 8192 on a GPU)")
        ]
        | None
    ) = None
    kv_cache_memory_bytes: (
        Annotated[int, _count("the size of the KV pool (default: fits the free memory)")] | None
    ) = None
    enable_prefix_caching: Annotated[
        bool, Meta(description="reuse the keys and values of a prefix seen before")
    ] = True
    scheduling_policy: Annotated[
        Literal["deadline", "fifo", "slai"],
        Meta(description="when prompts are read, and in what order"),
    ] = "deadline"
    tbt_deadline_ms: (
        Annotated[float, _deadline("the gap between tokens, for requests that set none")] | None
    ) = None
    ttft_deadline_ms: (
        Annotated[float, _deadline("the wait for a first token, for requests that set none")] | None
    ) = None
    max_num_encoder_tokens: (
        Annotated[
            int,
            _count("the most image tokens encoded in one step (default: max_num_batched_tokens)"),
        ]
        | None
    ) = None
    encoder_cache_tokens: Annotated[
        int, _count("how many image tokens' encodings are kept for reuse")
    ] = 16_384
    enable_lora: Annotated[bool, Meta(description="accept LoRA adapters")] = False
    max_loras: Annotated[
        int, Meta(ge=1, le=256, description="the most different adapters that run at once")
    ] = 8
    max_lora_rank: Annotated[
        int, Meta(ge=1, le=1024, description="the highest rank that an adapter may have")
    ] = 64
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
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        Meta(description="report logprobs before or after penalties, temperature and filters"),
    ] = "raw_logprobs"
    worker_extension_cls: (
        Annotated[str, Meta(min_length=1, description="the module.Class that collective_rpc calls")]
        | None
    ) = None
    profile_dir: (
        Annotated[str, Meta(min_length=1, description="allow profiling, and write traces here")]
        | None
    ) = None
    max_client_backlog_bytes: Annotated[
        int, _count("a client that leaves this much output unread is disconnected")
    ] = 256 * 2**20
    step_timeout: Annotated[
        float, Meta(gt=0, le=1e6, description="a core exits if it is stuck for this many seconds")
    ] = 600.0


class ResolvedConfig(EngineConfig, frozen=True, kw_only=True):
    """The options of a core that knows its device, with the defaults that depend on it."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_num_encoder_tokens: int
    async_scheduling: bool


def resolve_defaults(config: EngineConfig, *, gpu: bool, pools: bool = False) -> ResolvedConfig:
    # Larger steps are faster, and a core that pools has no stream for them to hold up.
    step_tokens = config.max_num_batched_tokens or (8192 if gpu else 2048 if pools else 512)
    defaults: dict[str, Any] = {
        "max_num_seqs": 256 if gpu else 64,
        "max_num_batched_tokens": step_tokens,
        "max_num_encoder_tokens": step_tokens,
        "async_scheduling": gpu and config.draft_model is None,
    }
    given = {k: v for k, v in msgspec.structs.asdict(config).items() if v is not None}
    return ResolvedConfig(**defaults | given)


class PoolConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A frontend's options for the cores that it uses."""

    data_parallel_size: Annotated[
        int, Meta(ge=1, le=1024, description="how many cores to launch")
    ] = 1
    data_parallel_backend: Annotated[
        Literal["mp", "ray"],
        Meta(description="where to launch cores: 'mp' on this machine, 'ray' on a Ray cluster"),
    ] = "mp"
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
    otlp_traces_endpoint: (
        Annotated[str, Meta(description="send a span for each request to this OTLP collector")]
        | None
    ) = None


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
