"""Chooses how a checkpoint is run, and refuses one that cannot be, before any weight is read."""

import logging
from dataclasses import replace
from typing import Any

from msgspec import structs

from engine_core.backends.interface import Backend, Feature
from engine_core.models.builders import DecoderBuilder, EncoderBuilder
from engine_core.models.checkpoint import MODULE_LIST, Checkpoint, NotNativeError
from engine_core.models.encoder_families import ENCODERS
from engine_core.models.families import FAMILIES, read_spec
from engine_core.models.formats import fast_format, own_quantization, quantization_of
from engine_core.models.interface import ModelDescription
from engine_core.models.loader import Loader
from engine_core.models.mtp import open_mtp
from engine_core.models.naming import Naming
from engine_core.models.pooling import PoolingSpec
from engine_core.models.pooling_files import read_embedding
from engine_core.models.pooling_labels import read_classifier, read_decoder_pooling
from engine_core.models.sharding import check_divisible
from engine_core.models.sources import open_source
from engine_core.models.tensor_sources import WeightSource
from engine_core.models.vision.wrappers import missing_tower, open_wrapper
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.extras import require_torch

logger = logging.getLogger(__name__)

_SCORES = "ForSequenceClassification"
_GENERATES = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_EMBEDS = ("Model", "ForMaskedLM", "ForPreTraining")
# Transformers' modules cannot stand in for these, since they get only our plain attention.
# Nor can they read quantized weights.
_ONLY_NATIVE = {Feature.ENCODINGS, Feature.RECURRENCES, Feature.SINKS, Feature.SHARED_KV}
_ONLY_FLOAT_CACHES = {Feature.LATENT_ATTENTION, Feature.INDEXED_ATTENTION}
_SURELY_LOADED = 0.75  # of a checkpoint's bytes. The rest may be a tower or a head that is not used


def open_model(
    checkpoint: Checkpoint, config: EngineConfig, backend: Backend[Any] | None = None
) -> ModelDescription:
    """For that backend, or else for one that has every operation."""
    return _describe(checkpoint, _source(checkpoint, config), config, backend)


def open_draft(
    checkpoint: Checkpoint, config: EngineConfig, backend: Backend[Any]
) -> ModelDescription:
    """`--quantization` describes only the main checkpoint, and spares a draft that is quantized."""
    source = _source(checkpoint, config)
    is_quantized = source and any(each.quantized for each in source.tensors.values())
    own = structs.replace(config, quantization=None if is_quantized else own_quantization(config))
    return _describe(checkpoint, source, own, backend)


def vet_weights(checkpoint: Checkpoint, config: EngineConfig, backend: Backend[Any]) -> None:
    """Before they are downloaded. Only a GGUF file's are listed by then."""
    if checkpoint.with_weights:
        source, fast = open_source(checkpoint), fast_format(config, backend)
        Loader(checkpoint, source, config, Naming(), None, fast=fast).check_room(backend)
    elif recipe := checkpoint.read_recipe():
        _require(backend, checkpoint, {Feature.ENCODINGS})
        # The method alone rules out transformers' modules, so a source needs no tensors for that.
        unlisted = WeightSource({}, (), recipe.method)
        _open(checkpoint, unlisted, structs.replace(config, load_format="dummy"), backend)
        if (size := checkpoint.download_bytes()) * _SURELY_LOADED > (free := backend.free_memory()):
            raise ConfigError(
                f"The weights of {checkpoint.name!r} take {size / 1e6:,.0f} MB, and "
                f"{free / 1e6:,.0f} MB are free. Try a smaller model, or one with fewer bits."
            )


def _source(checkpoint: Checkpoint, config: EngineConfig) -> WeightSource | None:
    return None if config.load_format == "dummy" else open_source(checkpoint)


def _describe(
    checkpoint: Checkpoint,
    source: WeightSource | None,
    config: EngineConfig,
    backend: Backend[Any] | None,
) -> ModelDescription:
    quantization = quantization_of(checkpoint.name, source, config)
    if backend and source and source.method:
        _require(backend, checkpoint, {Feature.ENCODINGS})
    return replace(_open(checkpoint, source, config, backend), quantization=quantization)


def _open(
    checkpoint: Checkpoint,
    source: WeightSource | None,
    config: EngineConfig,
    backend: Backend[Any] | None,
) -> ModelDescription:
    raw = checkpoint.read_json("config.json")
    with checkpoint.blaming("config.json"):
        architecture = _architecture(raw)
    scores, pools = architecture.endswith(_SCORES), _pools(checkpoint, config, architecture)
    if pools:
        with checkpoint.blaming("config.json"):
            _refuse_own_class(raw, f"AutoModel{_SCORES if scores else ''}")
    else:
        checkpoint.fetch(["generation_config.json"])
    if config.model_impl == "transformers":
        return _open_in_transformers(checkpoint, source, config, pools=pools)
    if str(raw.get("model_type")) in ENCODERS:
        _refuse_ranks(checkpoint, config, "is an encoder")
        return _open_encoder(checkpoint, source, config, backend, raw, scores=scores)
    try:
        return _open_decoder(checkpoint, source, config, backend, pools=pools, scores=scores)
    except NotNativeError as error:
        if config.model_impl == "native" or pools:
            raise
        logger.info("%s Trying transformers' modules.", reason := str(error))
    try:
        return _open_in_transformers(checkpoint, source, config, pools=pools)
    except ConfigError as error:
        if str(raw.get("model_type")) not in FAMILIES:
            raise
        raise ConfigError(f"{reason} Nor can transformers' modules stand in. {error}") from None


def _open_in_transformers(
    checkpoint: Checkpoint, source: WeightSource | None, config: EngineConfig, *, pools: bool
) -> ModelDescription:
    checkpoint.for_transformers()  # it refuses a container that transformers cannot load
    if source and source.method:
        raise ConfigError(
            f"{checkpoint.name!r} would run through transformers' modules, which cannot read "
            f"weights in {source.method}. Use a copy of the model in 16-bit safetensors."
        )
    if config.enable_lora or pools:
        raise ConfigError(
            f"{checkpoint.name!r} would run through transformers' modules, which only generate: "
            "they take no LoRA adapters, and do not embed or score."
        )
    _refuse_ranks(checkpoint, config, "would run through transformers' modules")
    require_torch(f"Running {checkpoint.name!r} through transformers' modules")
    from engine_core.models.transformers_impl import description  # it imports torch

    return description.open_transformers_model(checkpoint, config)


def _refuse_own_class(raw: dict[str, Any], loader: str) -> None:
    """Such a class often has a decoder's config and weights, and attends in both directions."""
    if isinstance(classes := raw.get("auto_map"), dict) and loader in classes:
        raise ConfigError(
            f"auto_map gives {loader} as {classes[loader]!r}, the checkpoint's own code, and "
            f"embeddings and scores cannot run through that. If the code computes just what "
            f"transformers' {raw.get('model_type')} does, take that entry out."
        )


def _require(backend: Backend[Any], checkpoint: Checkpoint, features: set[Feature]) -> None:
    if lacking := features - backend.features:
        raise (ConfigError if lacking & _ONLY_NATIVE else NotNativeError)(
            f"Cannot run {checkpoint.name!r}: the {backend.name} backend has no "
            f"{' and no '.join(sorted(lacking))} yet. Use --device cpu."
        )
    if backend.kv_cache_dtype == "int8" and (unfit := features & _ONLY_FLOAT_CACHES):
        raise ConfigError(
            f"kv_cache_dtype is 'int8', but {checkpoint.name!r} has {' and '.join(sorted(unfit))}, "
            "whose cache holds only floats. Use float16."
        )


def _refuse_ranks(checkpoint: Checkpoint, config: EngineConfig, reason: str) -> None:
    if (size := config.tensor_parallel_size) > 1:
        raise ConfigError(
            f"tensor_parallel_size is {size}, but {checkpoint.name!r} {reason}, and only native "
            "decoders can be divided. Use data_parallel_size to run it on several devices."
        )


def _architecture(raw: dict[str, Any]) -> str:
    """The class that saved the checkpoint, which tells what head it has. Empty if not given."""
    match raw.get("architectures"):
        case None | []:
            return ""
        case [str(name), *_] if name.endswith((_SCORES, *_GENERATES, *_EMBEDS)):
            return name
        case [str(name), *_] if "For" not in name:  # a class of the checkpoint's own
            return ""
        case other:
            raise ConfigError(
                f"architectures is {other!r}, and a model must generate, embed, score or classify."
            )


def _pools(checkpoint: Checkpoint, config: EngineConfig, architecture: str) -> bool:
    if config.runner != "auto":
        return config.runner == "pooling"
    headless = bool(architecture) and not architecture.endswith(_GENERATES)
    return headless or checkpoint.has(MODULE_LIST)


def _open_decoder(
    checkpoint: Checkpoint,
    source: WeightSource | None,
    config: EngineConfig,
    backend: Backend[Any] | None,
    *,
    pools: bool,
    scores: bool,
) -> ModelDescription:
    wrapper = open_wrapper(checkpoint, config)
    spec = read_spec(checkpoint, wrapper.text_config if wrapper else None)
    spec = spec.for_context(config.max_model_len)
    pooling = read_decoder_pooling(checkpoint, spec.vocab_size, scores) if pools else None
    if pooling and pooling.logits:  # a converted checkpoint also holds a copy of those rows
        spec = spec.ignoring(r"^score\.")
    if backend:
        _require(backend, checkpoint, spec.features)
    check_divisible(spec, config.tensor_parallel_size)
    spec = wrapper.text_half(spec) if wrapper else spec
    no_images_cause = wrapper.obstacle(backend) if wrapper else missing_tower(checkpoint)
    if no_images_cause:
        logger.info("%s runs as a text model, since %s.", checkpoint.name, no_images_cause)
        wrapper = None
    spec = wrapper.adapt(spec) if wrapper else spec
    builder = DecoderBuilder(checkpoint, source, config, spec, pooling, wrapper)
    head = 0 if pooling else spec.vocab_size * spec.hidden_size
    description = ModelDescription(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        max_model_len=spec.max_model_len,
        supported_tasks=("generate",),
        num_weights=spec.layer_weights(every_expert=False) + head,
        load=builder.load,
        routed_weights=spec.routed_weights,
        load_share=builder.load,
        measure=builder.measure,
        load_mtp=None if pooling else open_mtp(checkpoint, source, config, spec),
        whole_prompts=pooling is not None and pooling.modes != ("lasttoken",),
        image_tokens=wrapper.tokens if wrapper else None,
        no_images_cause=no_images_cause or "",
    )
    return _pooled(description, config, pooling) if pooling else description


def _open_encoder(
    checkpoint: Checkpoint,
    source: WeightSource | None,
    config: EngineConfig,
    backend: Backend[Any] | None,
    raw: dict[str, Any],
    *,
    scores: bool,
) -> ModelDescription:
    with checkpoint.blaming("config.json"):
        spec = ENCODERS[raw["model_type"]](raw)
    if config.runner == "generate":
        raise ConfigError(
            f"runner is 'generate', and {checkpoint.name!r} is an encoder, which cannot generate."
        )
    if backend:
        _require(backend, checkpoint, spec.features)
    if scores:
        pooling = read_classifier(checkpoint, spec.classifier)
    else:
        pooling = read_embedding(checkpoint, "mean")
        spec = replace(spec, names=spec.names.headless())
    builder = EncoderBuilder(checkpoint, source, config, spec, pooling)
    description = ModelDescription(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        max_model_len=spec.max_model_len,
        supported_tasks=(),
        num_weights=spec.layer_weights,
        load=builder.load,
        measure=builder.measure,
        whole_prompts=True,
        num_token_types=spec.num_token_types,
    )
    return _pooled(description, config, pooling)


def _pooled(model: ModelDescription, config: EngineConfig, spec: PoolingSpec) -> ModelDescription:
    """The length that a model was tuned for is only the default: max_model_len may pass it."""
    tuned = spec.max_seq_length if config.max_model_len is None else None
    return replace(
        model,
        supported_tasks=(spec.task,),
        max_model_len=min(model.max_model_len, tuned or model.max_model_len),
        embedding_size=spec.width(model.hidden_size) if spec.task == "embed" else 0,
        pools_prompt=spec.pools_prompt,
        labels=spec.labels,
        pad_token_id=spec.pad_token_id,
    )
