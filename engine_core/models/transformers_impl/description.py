"""Opens and loads any causal language model that transformers has, or says why it cannot be run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import torch
import transformers
import xxhash
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging

from engine_core.backends.interface import DTYPES, Backend
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.formats import Formats
from engine_core.models.interface import ModelDescription
from engine_core.models.tensor_sources import list_tensors
from engine_core.models.torch_bridge import Bridge
from engine_core.models.transformers_impl import linears
from engine_core.models.transformers_impl.attention import UnsupportedError
from engine_core.models.transformers_impl.context import Context, settle_context
from engine_core.models.transformers_impl.model import TransformersModel
from engine_core.models.transformers_impl.trial import Trial
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError

_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "attention")


def open_transformers_model(checkpoint: Checkpoint, config: EngineConfig) -> ModelDescription:
    with _refusing(checkpoint):
        settings = _read_settings(checkpoint, config.trust_remote_code)
        context = settle_context(settings.get_text_config(), config.max_model_len)
        with torch.device("meta"):
            skeleton = _from_settings(settings, config, torch.float32)
        _check_structure(skeleton)
        text = skeleton.config.get_text_config()
        return ModelDescription(
            vocab_size=text.vocab_size,
            hidden_size=text.hidden_size,
            max_model_len=context.max_model_len,
            supported_tasks=("generate",),
            num_weights=skeleton.num_parameters(),
            load=partial(_load, checkpoint, config, settings, context),
            implementation="transformers",
        )


def _read_settings(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    declared = checkpoint.read_json("config.json")
    if trust_remote_code:
        checkpoint.fetch(["*.py"])
    elif str(declared.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            "it needs code from its repository. If you trust that code, pass trust_remote_code"
            if "auto_map" in declared
            else f"transformers {transformers.__version__} does not know that model_type"
        )
    own_class = trust_remote_code and "AutoConfig" in declared.get("auto_map", ())
    if own_class or not checkpoint.hf_overrides:
        settings = AutoConfig.from_pretrained(
            checkpoint.for_transformers(), trust_remote_code=trust_remote_code
        )
    if checkpoint.hf_overrides:  # from the start, since a config derives some settings from others
        kind = type(settings) if own_class else transformers.CONFIG_MAPPING[declared["model_type"]]
        settings = kind.from_dict(declared)
        settings.name_or_path = checkpoint.folder
    if settings.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder, and only decoders generate here")
    remote = trust_remote_code and "AutoModelForCausalLM" in declared.get("auto_map", ())
    if not remote and type(settings) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError("it is not a causal language model")
    return settings


def _from_settings(settings: Any, config: EngineConfig, dtype: torch.dtype) -> PreTrainedModel:
    model: PreTrainedModel = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
        settings,
        dtype=dtype,
        attn_implementation="eager",
        trust_remote_code=config.trust_remote_code,
    )
    model.train(False)
    return model


def _check_structure(model: PreTrainedModel) -> None:
    """What can be seen before any weight is read. The survey and the trial find the rest."""
    text = model.config.get_text_config()
    if getattr(text, "num_kv_shared_layers", 0):
        raise UnsupportedError("some of its layers attend to another layer's keys and values")
    kinds = getattr(text, "layer_types", None) or ()
    if others := sorted(set(kinds).difference(_ATTENTION_LAYERS)):
        raise UnsupportedError(
            f"its {others[0]} layers keep state outside attention, or attend in a way of their own"
        )
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        raise UnsupportedError("it keeps state outside attention")
    if not model._can_set_attn_implementation():
        raise UnsupportedError(
            "its attention cannot be replaced by ours. That is usual in old models, "
            "and in those with ALiBi"
        )


def _load(
    checkpoint: Checkpoint,
    config: EngineConfig,
    settings: Any,
    context: Context,
    backend: Backend[Any],
) -> TransformersModel:
    bridge = Bridge(backend)
    with _refusing(checkpoint), bridge.running(between_kernels=False):
        if config.load_format != "dummy":
            _check_room(checkpoint, backend)
        model, stored_dtype = _read_weights(checkpoint, config, settings)
        dtype = stored_dtype if config.dtype == "auto" else config.dtype
        digest = _digest(model, context, checkpoint)
        linears.widen(model, bridge)
        trial = Trial(model, bridge, context.max_model_len)
        pack = partial(linears.pack, model, bridge, Formats(dtype, config.quantization))
        # Quantized layers magnify the slightest difference in their inputs past any useful limit.
        # So weights are rounded after the trial, and packed before it only if that is exact.
        exact = config.quantization is None and dtype in (stored_dtype, "float32")
        with bridge.running(between_kernels=True):
            if exact:
                pack()
            wrapped = TransformersModel(model, bridge, context.max_model_len, dtype, digest)
            trial.judge(wrapped)
            if not exact:
                pack()
    return wrapped


def _check_room(checkpoint: Checkpoint, backend: Backend[Any]) -> None:
    needed = sum((checkpoint.folder / name).stat().st_size for name in checkpoint.weight_files())
    if needed > (free := backend.free_memory()):
        raise UnsupportedError(
            f"its weights need {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free"
        )


def _read_weights(
    checkpoint: Checkpoint, config: EngineConfig, settings: Any
) -> tuple[PreTrainedModel, str]:
    if config.load_format == "dummy":
        declared = str(checkpoint.read_json("config.json").get("dtype"))
        dtype = declared if declared in DTYPES else "float32"
        with torch.random.fork_rng(devices=()):
            torch.default_generator.manual_seed(0)
            return _from_settings(settings, config, getattr(torch, dtype)), dtype

    tensors = list_tensors(checkpoint)
    dtypes = {tensors[name].encoding for name in tensors if name.endswith(".weight")}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.for_transformers(),
        config=settings,
        dtype=getattr(torch, dtype),
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=config.trust_remote_code,
        ignore_mismatched_sizes=True,  # so that they are reported below
        output_loading_info=True,
    )
    model, report = loaded
    faults = {
        "missing": report["missing_keys"],
        "misshapen": [name for name, *_ in report["mismatched_keys"]],
        # Old checkpoints also hold masks and other buffers, which do no harm.
        "unused": [name for name in report["unexpected_keys"] if name.endswith(".weight")],
    }
    for kind, names in faults.items():
        if names:
            raise UnsupportedError(f"{len(names)} of its weights are {kind}, such as {min(names)}")
    return model, dtype


def _digest(model: PreTrainedModel, context: Context, checkpoint: Checkpoint) -> str:
    """Its state has stored buffers beside the parameters, such as a router's biases."""
    digest = xxhash.xxh3_128(f"transformers {transformers.__version__}".encode())
    digest.update(b"long rope" if context.long_rope else b"")
    digest.update(msgspec.json.encode(checkpoint.read_json("config.json"), order="sorted"))
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextmanager
def _refusing(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns any failure into the reason for a refusal, and keeps transformers quiet meanwhile."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # a model's code may raise anything
        kind = checkpoint.read_json("config.json").get("model_type")
        cause = str(error).strip().rstrip(".")[:500]
        if not isinstance(error, UnsupportedError):
            cause = f"in transformers' modules it raised {type(error).__name__}: {cause}"
        message = f"The model {checkpoint.name!r}, of type {kind!r}, cannot be run: {cause}."
        raise ConfigError(message) from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]
