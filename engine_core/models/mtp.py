"""Finds a checkpoint's multi-token prediction (MTP) head, and loads it beside its model."""

import logging
from dataclasses import replace
from typing import Any

import msgspec

from engine_core.backends.interface import Backend, Tensor
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.decoder import Decoder
from engine_core.models.formats import fast_format
from engine_core.models.interface import LoadMtp, Model, MtpModel
from engine_core.models.loader import Loader
from engine_core.models.mtp_heads import MtpHead, StreamMtpHead
from engine_core.models.spec import ModelSpec, MtpSpec
from engine_core.models.tensor_sources import WeightSource
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError

logger = logging.getLogger(__name__)


def open_mtp(
    checkpoint: Checkpoint, source: WeightSource | None, config: EngineConfig, spec: ModelSpec
) -> LoadMtp | None:
    """None if there is no head, as in most checkpoints that transformers has saved."""
    if not (own := spec.mtp):
        return None
    if source and not any(map(own.has, source.tensors)):
        return None

    def load(backend: Backend[Any], decoder: Model[Any]) -> MtpModel[Any] | None:
        assert isinstance(decoder, Decoder)
        try:
            return _load(checkpoint, source, config, spec, own, backend, decoder)
        except ConfigError as error:
            if config.speculative_method == "mtp":
                raise ConfigError(f"Cannot load the MTP head. {error}") from None
            logger.warning("Guessing by n-grams, since the MTP head cannot be loaded. %s", error)
            return None

    return load


def _load(
    checkpoint: Checkpoint,
    source: WeightSource | None,
    config: EngineConfig,
    spec: ModelSpec,
    own: MtpSpec,
    backend: Backend[Tensor],
    decoder: Decoder[Tensor],
) -> MtpModel[Tensor]:
    naming = replace(spec.names, ignored=(f"^(?!.*(?:{own.stored}))", *own.ignored))
    fast = fast_format(config, backend)
    config = msgspec.structs.replace(config, dtype=decoder.dtype)
    loader = Loader(checkpoint, source, config, naming, spec.declared_dtype, fast=fast)
    weights = loader.empty_weights(backend, own.num_weights(spec.hidden_size, every_expert=True))
    head: MtpModel[Tensor] = (StreamMtpHead if spec.streams else MtpHead)(spec, decoder, weights)
    loader.fill(weights)
    head.weights = loader.table(weights)
    decoder.weights = decoder.weights and replace(decoder.weights, optional=head.weights)
    return head
