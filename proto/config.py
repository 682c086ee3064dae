"""The engine's options. Each is declared here once, and gives both a flag and a keyword."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine_core.proto.errors import ConfigError
from engine_core.proto.limits import MAX_DEADLINE_MS
from engine_core.proto.options import checked

SECRET_FILE_HELP = "a file with the shared secret for tcp (default: $ENGINE_CORE_SECRET)"
WEIGHT_CACHE_VARIABLE = "ENGINE_CORE_WEIGHT_CACHE"
STORE_PASSWORD_VARIABLE = "ENGINE_CORE_KV_STORE_PASSWORD"

SEVERAL = {"action": "extend", "nargs": "+"}
"""As a field's `Meta.extra`, it lets one flag take several values."""


def _name(description: str) -> Meta:
    return Meta(min_length=1, description=description)


def _count(description: str) -> Meta:
    return Meta(ge=1, le=2**60, description=description)


def _deadline(description: str) -> Meta:
    return Meta(gt=0, le=MAX_DEADLINE_MS, description=description)


class EngineConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, _name("a Hugging Face model, a folder, a GGUF file or owner/repo:Q4_K_M")]
    revision: Annotated[str, Meta(description="the model's branch, tag or commit")] | None = None
    tokenizer: (
        Annotated[str, _name("take the tokenizer and chat template from this model or folder")]
        | None
    ) = None
    tokenizer_revision: Annotated[str, _name("the tokenizer's branch, tag or commit")] | None = None
    download_dir: (
        Annotated[str, _name("where models are downloaded to (default: Hugging Face's cache)")]
        | None
    ) = None
    hf_overrides: (
        Annotated[dict[str, Any], Meta(description="changes to the model's config.json")] | None
    ) = None
    generation_config: Annotated[
        str,
        _name("sampling defaults: 'auto' for the model's, 'vllm' for none, or a folder"),
    ] = "auto"
    override_generation_config: (
        Annotated[dict[str, Any], Meta(description="changes to those sampling defaults")] | None
    ) = None
    load_format: Annotated[
        Literal["auto", "safetensors", "gguf", "dummy"],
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
    language_model_only: Annotated[
        bool, Meta(description="run a vision model without its tower, so with no images")
    ] = False
    trust_remote_code: Annotated[
        bool, Meta(description="let transformers run code from the model's repository")
    ] = False
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Meta(
            description="how unquantized weights are held; 'auto' keeps the checkpoint's type, "
            "but on a CPU rounds 16 bits to 12, which is faster"
        ),
    ] = "auto"
    quantization: (
        Annotated[
            Literal[
                "int8",
                "int4",
                "awq",
                "compressed-tensors",
                "fp8",
                "gguf",
                "gptq",
                "modelopt",
                "mxfp4",
            ],
            Meta(
                description="int8 and int4 quantize the weights as they load; the others only "
                "confirm what the checkpoint is"
            ),
        ]
        | None
    ) = None
    weight_cache_dir: (
        Annotated[
            str,
            _name(
                f"where rounded weights are kept once packed (default: ${WEIGHT_CACHE_VARIABLE}, "
                "or ~/.cache/engine-core/weights)"
            ),
        ]
        | None
    ) = None
    weight_cache_bytes: Annotated[
        int, Meta(ge=0, le=2**60, description="the most that this folder holds; 0 turns it off")
    ] = 64 * 2**30
    kv_cache_dtype: Annotated[
        Literal["auto", "float16", "float32", "int8", "fp8"],
        Meta(
            description="how keys and values are held; 'auto' is float16, float32 also keeps the "
            "weights exact, and int8 on a CPU or fp8 on a GPU halves the cache at some cost in "
            "accuracy"
        ),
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
        Annotated[bool, Meta(description="keep two steps in flight (default: on a GPU)")] | None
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
    kv_store: (  # it may hold a password
        Annotated[str, _name("also keep cached blocks in this folder, or at this redis:// URL")]
        | None
    ) = None
    kv_store_bytes: Annotated[int, _count("the most that the store's folder holds")] = 32 * 2**30
    kv_store_loads: Annotated[
        Literal["faster", "always"],
        Meta(description="load stored blocks only where that is faster than computing, or always"),
    ] = "faster"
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
            _count(
                "the most that one step spends on encoding images, in prompt tokens that take "
                "as much arithmetic (default: max_num_batched_tokens)"
            ),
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
    speculative_method: Annotated[
        Literal["auto", "mtp", "ngram"],
        Meta(description="how to guess; 'auto' uses the checkpoint's MTP head if it has one"),
    ] = "auto"
    draft_model: Annotated[str, _name("guess with this smaller model instead")] | None = None
    max_logprobs: Annotated[
        int, Meta(ge=0, le=1000, description="the most alternatives reported for one token")
    ] = 20
    logprobs_mode: Annotated[
        Literal["raw_logprobs", "processed_logprobs"],
        Meta(description="report logprobs before or after penalties, temperature and filters"),
    ] = "raw_logprobs"
    worker_extension_cls: (
        Annotated[str, _name("the module.Class that collective_rpc calls")] | None
    ) = None
    profile_dir: Annotated[str, _name("allow profiling, and write traces here")] | None = None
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
        "async_scheduling": gpu,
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
    secret_file: Annotated[str, _name(SECRET_FILE_HELP)] | None = None
    otlp_traces_endpoint: (
        Annotated[str, Meta(description="send a span for each request to this OTLP collector")]
        | None
    ) = None


class ModalityLimit(msgspec.Struct, frozen=True):
    """The long form of a limit. vLLM's other keys only size the inputs that it profiles with."""

    count: Annotated[int, Meta(ge=0)] | None = None


class RequestConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a frontend fills in, and what it allows, in each request."""

    seed: (
        Annotated[
            int,
            Meta(ge=0, le=2**63 - 1, description="make requests that have no seed repeatable"),
        ]
        | None
    ) = None
    chat_template: (
        Annotated[str, Meta(description="a Jinja file or text that replaces the chat template")]
        | None
    ) = None
    default_chat_template_kwargs: (
        Annotated[dict[str, Any], Meta(description="defaults for the chat template's variables")]
        | None
    ) = None
    limit_mm_per_prompt: (
        Annotated[
            dict[Literal["image", "video", "audio"], Annotated[int, Meta(ge=0)] | ModalityLimit],
            Meta(description="""the most images in a prompt, as {"image": 4}"""),
        ]
        | None
    ) = None
    mm_processor_kwargs: (
        Annotated[dict[str, Any], Meta(description="defaults for how images are resized")] | None
    ) = None
    allowed_media_domains: (
        Annotated[
            list[Annotated[str, Meta(min_length=1)]],
            Meta(
                description="hosts from which images may be fetched (default: none)",
                extra=SEVERAL | {"metavar": "HOST"},
            ),
        ]
        | None
    ) = None

    @property
    def max_images(self) -> int | None:
        limit = (self.limit_mm_per_prompt or {}).get("image")
        return limit.count if isinstance(limit, ModalityLimit) else limit

    def read_chat_template(self) -> str | None:
        """The template's text. The option is that text if it has Jinja's braces and is no file."""
        given = self.chat_template
        if given is None or ("{" in given and not os.path.exists(given)):
            return given
        try:
            return Path(given).read_text("utf-8-sig")
        except OSError as error:
            problem = f"cannot be read: {error.strerror}"
        except UnicodeDecodeError as error:
            problem = f"is not UTF-8 (see byte {error.start}). Save it as UTF-8"
        raise ConfigError(f"--chat-template {given} {problem}.")


def make_config(**options: Any) -> EngineConfig:
    return checked(EngineConfig, options)


def make_pool_config(**options: Any) -> PoolConfig:
    return checked(PoolConfig, options)


def make_request_config(**options: Any) -> RequestConfig:
    return checked(RequestConfig, options)
