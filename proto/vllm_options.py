"""vLLM's options that this engine does not have under the same name, and what becomes of each.

Flags and Python keywords both pass through `translate`. An option is rewritten as ours, or ignored
if no result depends on it, or refused with the reason. A name that is in no table is left alone,
so that a misspelt one stays an error. docs/vllm.md lists these tables, and a test compares the two.
"""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

logger = logging.getLogger(__name__)

# In these tables `name` is a switch, and `name=` takes a value.

IGNORED = {
    "this engine always does that": """
        enable_auto_tool_choice enable_chunked_prefill enable_sleep_mode
        enable_prompt_tokens_details disable_fastapi_docs disable_uvicorn_access_log
        disable_log_requests disable_cascade_attn""",
    "it chooses among vLLM's kernels": """
        attention_backend= attention_config= compilation_config= optimization_level= kernel_config=
        moe_backend= linear_backend= mamba_backend= gdn_prefill_backend= mm_encoder_attn_backend=
        enable_flashinfer_autotune cudagraph_capture_sizes= cuda_graph_sizes=
        max_cudagraph_capture_size= max_seq_len_to_capture= performance_mode=
        guided_decoding_backend= lora_dtype= fully_sharded_loras""",
    "it tunes vLLM's caches and scheduler": """
        block_size= swap_space= num_gpu_blocks_override= prefix_caching_hash_algo=
        disable_hybrid_kv_cache_manager kv_offloading_size= kv_offloading_backend=
        mamba_cache_mode= mamba_cache_dtype= mamba_ssm_cache_dtype= mamba_block_size=
        mm_processor_cache_gb= mm_processor_cache_type= mm_shm_cache_max_object_size_mb=
        disable_mm_preprocessor_cache disable_chunked_mm_input skip_mm_profiling max_cpu_loras=
        long_prefill_token_threshold= max_num_partial_prefills= max_long_partial_prefills=
        num_scheduler_steps= stream_interval=""",
    "it tunes how vLLM divides and loads a model": """
        enable_expert_parallel enable_eplb eplb_config= expert_placement_strategy= all2all_backend=
        enable_ep_weight_filter enable_dbo disable_custom_all_reduce mm_encoder_tp_mode=
        decode_context_parallel_size= prefill_context_parallel_size= distributed_timeout_seconds=
        max_parallel_loading_workers= safetensors_load_strategy= model_loader_extra_config=
        use_tqdm_on_load disable_frontend_multiprocessing renderer_num_workers=""",
    "it tunes vLLM's logs and metrics": """
        disable_log_stats enable_log_requests enable_log_outputs max_log_len= log_error_stack
        log_level= uvicorn_log_level= disable_access_log_for_endpoints= aggregate_engine_logging
        collect_detailed_traces= show_hidden_metrics_for_version= enable_server_load_tracking""",
    "only a server or a batch names its model": "served_model_name=",
}
"""By the reason why each changes no result."""

REFUSED = {
    "a model is divided only by --tensor-parallel-size, on one machine": """
        pipeline_parallel_size=1 nnodes=1 node_rank=0 master_addr= master_port=
        distributed_executor_backend=mp|uni""",
    "cores on other machines are joined with --connect or --data-parallel-backend ray": """
        headless data_parallel_address= data_parallel_rpc_port= data_parallel_rank=
        data_parallel_start_rank= data_parallel_size_local= data_parallel_hybrid_lb
        data_parallel_external_lb""",
    "cores share keys and values only through --kv-store": "kv_transfer_config= kv_events_config=",
    "all weights stay on the device": "cpu_offload_gb=0",
    "only transformers' config and tokenizer files are read": """
        tokenizer_mode=auto|hf|slow config_format=auto|hf""",
    "the model's own files are used, with --hf-overrides on top": """
        hf_config_path= code_revision= pooler_config= override_pooler_config=
        disable_sliding_window quantization_config=""",
    "the core always loads the model's tokenizer, if it has one": "skip_tokenizer_init",
    "the token is read from $HF_TOKEN, or from `hf auth login`": "hf_token=",
    "vLLM's plugins cannot run here": """
        logits_processors= reasoning_parser_plugin= tool_parser_plugin= io_processor_plugin=
        middleware= worker_cls= scheduler_cls= additional_config=""",
    "the server runs no tools itself": "tool_server=",
    "a request may not name a file on the server, or bring a template": """
        allowed_local_media_path= trust_request_chat_template""",
    "a prompt is text, token ids and images": """
        enable_prompt_embeds enable_mm_embeds media_io_kwargs= video_pruning_rate=0""",
    "a message's content is given in the form that its template takes": """
        chat_template_content_format=auto|string""",
    "the reasoning format is chosen by --reasoning-parser alone": "reasoning_config=",
    "each request has its own settings for that": """
        structured_outputs_config= return_tokens_as_token_ids enable_force_include_usage""",
    "answers have a fixed form": """
        response_role=assistant enable_request_id_headers enable_return_routed_experts""",
    "the server listens on a TCP port": "uds=",
    "a page from --allowed-origins may use any method and header, and no cookies": """
        allow_credentials allowed_methods=['*'] allowed_headers=['*']""",
    "certificates are read once, at start-up": "enable_ssl_refresh",
    "profiling is turned on by --profile-dir": "profiler_config=",
    "it belongs to vLLM-Omni, and this engine makes no images, audio or video": """
        omni num_gpus= usp= ring= ulysses_degree= cfg_parallel_size= use_hsdp hsdp_shard_size=
        vae_use_tiling vae_parallel_mode= vae_patch_parallel_size= text_encoder_tp_size= task_type=
        diffusion_attention_backend= deploy_config= init_timeout= stage_init_timeout=
        enable_cpu_offload""",
}
"""By the reason. Values after `=` ask for nothing that we lack, and are ignored. So is a switch
that is off."""

REWRITTEN = """
    speculative_config= spec_method= spec_model= spec_tokens= rope_scaling= rope_theta= task=
    convert= device_memory_utilization="""
"""These become options of ours."""

RENAMED_VALUES = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"half": "float16", "fp8_e4m3": "fp8"},
    "model_impl": {"vllm": "native"},
    "scheduling_policy": {"fcfs": "fifo", "priority": "fifo"},  # every policy heeds priorities
    "load_format": dict.fromkeys(("hf", "fastsafetensors", "runai_streamer"), "auto"),
    # These name one of vLLM's kernels, or a variant that the checkpoint tells apart.
    "quantization": {"awq_marlin": "awq", "gptq_marlin": "gptq", "modelopt_fp4": "modelopt"},
}

SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-dp": "data_parallel_size",
    "-dpb": "data_parallel_backend",
    "-asc": "api_server_count",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-pp": "pipeline_parallel_size",
    "-ep": "enable_expert_parallel",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpr": "data_parallel_start_rank",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-O": "optimization_level",
}

_RUNNERS = {
    "task": {"auto": None, "generate": "generate"}
    | dict.fromkeys(("embed", "embedding", "score", "classify"), "pooling"),
    "convert": {"auto": None, "none": None, "embed": "pooling", "classify": "pooling"},
}

# Guessing never changes a result, and the core chooses these for itself.
_SPECULATION_TUNING = (
    *("prompt_lookup_max", "prompt_lookup_min", "draft_tensor_parallel_size", "max_model_len"),
    *("disable_by_batch_size", "disable_padded_drafter_batch", "enforce_eager"),
)

_SIZE = re.compile(r"(\d+)([KMGT])|(\d+(?:\.\d+)?)([kmgt])")
_SIZED = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", "kv_store_bytes")


class Option(NamedTuple):
    is_switch: bool
    reason: str
    harmless_values: tuple[str, ...]


def _read_table(table: Mapping[str, str]) -> dict[str, Option]:
    options = {}
    for reason, entries in table.items():
        for name, equals, values in (entry.partition("=") for entry in entries.split()):
            harmless = tuple(filter(None, values.split("|"))) if equals else ("False",)
            options[name] = Option(not equals, reason, harmless)
    return options


IGNORED_OPTIONS, REFUSED_OPTIONS = _read_table(IGNORED), _read_table(REFUSED)
OPTIONS = IGNORED_OPTIONS | REFUSED_OPTIONS | _read_table({"": REWRITTEN})


@dataclass
class Translation:
    spell: Callable[[str], str]  # an option's name, as its user typed it
    options: dict[str, Any] = field(default_factory=dict)  # ours
    ignored: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # a sentence each

    def refuse(self, what: str, reason: str) -> None:
        self.refusals.append(f"{what} is not supported: {reason}.")

    def set(self, name: str, value: Any, source: str) -> None:
        """Give one of our options the value that vLLM's option `source` stands for."""
        if self.options.get(name) not in (None, value):
            both = f"{self.spell(source)} and {self.spell(name)}"
            self.refusals.append(f"{both} disagree. Leave one out.")
        self.options[name] = value

    def set_key(self, name: str, key: str, value: Any) -> None:
        """The same, for one key of an option that is a JSON object."""
        if isinstance(given := self.options.get(name) or {}, dict):
            self.options[name] = given | {key: value}

    def log_ignored(self) -> None:
        if self.ignored:
            names = ", ".join(map(self.spell, self.ignored))
            logger.warning("Ignoring vLLM options that change no result here: %s.", names)


def translate(
    given: Mapping[str, Any], own: Collection[str], spell: Callable[[str], str] = str
) -> Translation:
    """`own` are the names that the caller implements, which no table applies to."""
    result, foreign = Translation(spell), {}
    for name, value in given.items():
        if name == "max_model_len" and str(value).lower() in ("auto", "-1"):
            continue  # by default it is the most that fits
        if name in own or name not in OPTIONS:
            result.options[name] = _our_value(name, value)
        elif value is not None:
            foreign[name] = value
    for name, value in foreign.items():
        if name in IGNORED_OPTIONS:
            result.ignored.append(name)
        elif name in REFUSED_OPTIONS:
            _refuse_unless_harmless(result, name, value)
        else:
            _rewrite(result, name, value)
    if "speculative_config" in result.options:
        _rewrite_speculation(result, result.options.pop("speculative_config"))
    return result


def parse_size(text: str) -> int:
    """A whole number, or a size: 32k is 32,000 and 32K is 32,768. It raises ValueError."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return int(text)
    base, power = 1024 if match[1] else 1000, "kmgt".index((match[2] or match[4]).lower()) + 1
    return int(Decimal(match[1] or match[3]) * base**power)


def _our_value(name: str, value: Any) -> Any:
    if name == "dtype" and type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    if isinstance(value, str) and name in _SIZED and _SIZE.fullmatch(value):
        return parse_size(value)
    return RENAMED_VALUES.get(name, {}).get(value, value) if isinstance(value, str) else value


def _refuse_unless_harmless(result: Translation, name: str, value: Any) -> None:
    option = REFUSED_OPTIONS[name]
    text = str(value).removesuffix(".0")
    if text in option.harmless_values or value in ("", [], {}):
        result.ignored.append(name)
    elif option.harmless_values and not option.is_switch:
        result.refuse(f"{result.spell(name)} {text!r}", option.reason)
    else:  # the value may be a secret
        result.refuse(result.spell(name), option.reason)


def _rewrite(result: Translation, name: str, value: Any) -> None:
    match name:
        case "speculative_config" if isinstance(value, Mapping):
            for key, each in value.items():
                result.set_key(name, key, each)
        case "speculative_config":
            result.refusals.append(f"{result.spell(name)} must be an object, but got {value!r}.")
        case "spec_method" | "spec_model":
            result.set_key("speculative_config", name.removeprefix("spec_"), value)
        case "spec_tokens":
            result.set_key("speculative_config", "num_speculative_tokens", value)
        case "rope_scaling" | "rope_theta":
            result.set_key("hf_overrides", name, value)
        case "device_memory_utilization":
            result.set("gpu_memory_utilization", value, name)
        case "task" | "convert" if str(value) not in _RUNNERS[name]:
            result.refuse(f"{result.spell(name)} {value!r}", "a model generates, embeds or scores")
        case "task" | "convert" if runner := _RUNNERS[name][value]:
            result.set("runner", runner, name)


def _rewrite_speculation(result: Translation, given: dict[str, Any]) -> None:
    source = "speculative_config"
    settings = {key: value for key, value in given.items() if value is not None}
    model = settings.pop("model", None)
    model = None if model in ("ngram", "[ngram]") else model
    method = settings.pop("method", "draft_model" if model else "ngram")
    method = "mtp" if str(method).endswith("_mtp") else method  # as in qwen3_next_mtp
    if method not in ("ngram", "mtp", "draft_model"):
        reason = (
            "the methods are 'ngram', 'mtp' and 'draft_model', and the first two need no option"
        )
        return result.refuse(f"{result.spell(source)} with the method {method!r}", reason)
    if (method == "draft_model") != bool(model):
        needs = "takes no" if model else "needs a"
        result.refusals.append(f"In {result.spell(source)}, the method {method!r} {needs} model.")
    if model:
        result.set("draft_model", model, source)
    elif method != "draft_model" and (given.get("method") or given.get("model")):
        result.set("speculative_method", method, source)
    if "num_speculative_tokens" in settings:
        result.set("num_speculative_tokens", settings.pop("num_speculative_tokens"), source)
    for key in settings:
        if key in _SPECULATION_TUNING:
            result.ignored.append(f"{source}.{key}")
        else:
            reason = "it takes method, model and num_speculative_tokens"
            result.refuse(f"{result.spell(source)} with {key!r}", reason)
