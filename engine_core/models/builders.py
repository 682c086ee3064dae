"""Builds a native decoder or encoder on a backend, to load it or only to measure it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from engine_core.backends.interface import Backend, Tensor
from engine_core.models.adapters import open_adapters
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.decoder import Decoder
from engine_core.models.encoder import Encoder
from engine_core.models.encoder_spec import EncoderSpec
from engine_core.models.formats import fast_format
from engine_core.models.interface import Measure, Ranks
from engine_core.models.loader import Loader
from engine_core.models.pooling import HostPooler, LogitPooler, PoolingSpec
from engine_core.models.sharding import Shard
from engine_core.models.spec import ModelSpec
from engine_core.models.tensor_sources import WeightSource
from engine_core.models.vision.wrappers import VisionWrapper
from engine_core.models.weights import Weights
from engine_core.proto.config import EngineConfig


@dataclass(frozen=True)
class DecoderBuilder:
    checkpoint: Checkpoint
    source: WeightSource | None  # None if the weights are made up
    config: EngineConfig
    spec: ModelSpec
    pooling: PoolingSpec | None
    wrapper: VisionWrapper | None

    def load(self, backend: Backend[Tensor], ranks: Ranks[Tensor] | None = None) -> Decoder[Tensor]:
        pooling, wrapper = self.pooling, self.wrapper
        loader, weights, decoder, spec = self._build(backend, ranks)
        if pooling and pooling.logits:
            decoder.pooler = LogitPooler(pooling, backend, decoder.logits)
        elif pooling:
            decoder.pooler = _pooler(pooling, spec.hidden_size, loader, weights)
        if wrapper and not (ranks and ranks.rank):
            decoder.tower = wrapper.load_tower(backend)
        tower_digest = decoder.tower.weights_digest if decoder.tower else None
        decoder.weights_digest = loader.fill(weights, spec, pooling, tower_digest)
        decoder.weights = loader.table(weights, decoder.tower)
        optional = wrapper.prefixes if wrapper and wrapper.kind.is_family else ()
        decoder.adapters = open_adapters(self.config, weights.targets, decoder.weights, optional)
        return decoder

    def measure(self, backend: Backend[Any]) -> Measure:
        *_, decoder, spec = self._build(backend)
        size, prefixes = _built_bytes(backend), self.wrapper.prefixes if self.wrapper else ()
        tensors = self.source.tensors.values() if self.source else ()
        tower = sum(math.prod(each.shape) for each in tensors if each.name.startswith(prefixes))
        mtp = spec.mtp.num_weights(spec.hidden_size, every_expert=True) if spec.mtp else 0
        count = spec.layer_weights(every_expert=True) + spec.vocab_size * spec.hidden_size
        return Measure(size, decoder.caches, tower, mtp_bytes=size * mtp // count)

    def _build(
        self, backend: Backend[Tensor], ranks: Ranks[Tensor] | None = None
    ) -> tuple[Loader, Weights[Tensor], Decoder[Tensor], ModelSpec]:
        """On empty weights. The spec that it returns says whether the head proved to be tied."""
        spec, names, pooling = self.spec, self.spec.names, self.pooling
        loader = Loader(
            self.checkpoint,
            self.source,
            self.config,
            names,
            spec.declared_dtype,
            last_layer=names.layer.format(len(spec.layers) - 1),
            # Vectors are stored, and compared with those of other engines, so they stay exact.
            fast=None if pooling else fast_format(self.config, backend),
        )
        if spec.tied_embeddings:
            spec = replace(spec, tied_embeddings=loader.settle_tie(names.embedding, names.head))
        if not (generates := pooling is None or bool(pooling.logits)):
            loader.skip(names.head)
        tables = 2 if generates and not spec.tied_embeddings else 1
        shard = ranks and Shard(spec, ranks, loader.formats(backend))
        own = shard.spec if shard else spec
        held = own if backend.dedicated_memory else spec  # otherwise the ranks share one memory
        count = held.layer_weights(every_expert=True) + tables * spec.vocab_size * spec.hidden_size
        weights = loader.empty_weights(backend, count, shard.weights if shard else Weights)
        return loader, weights, Decoder(own, weights, generates=generates), spec


@dataclass(frozen=True)
class EncoderBuilder:
    checkpoint: Checkpoint
    source: WeightSource | None
    config: EngineConfig
    spec: EncoderSpec
    pooling: PoolingSpec

    def load(self, backend: Backend[Tensor]) -> Encoder[Tensor]:
        loader, weights, encoder = self._build(backend)
        encoder.pooler = _pooler(self.pooling, self.spec.hidden_size, loader, weights)
        encoder.weights_digest = loader.fill(weights, self.spec, self.pooling)
        encoder.weights = loader.table(weights)
        encoder.adapters = open_adapters(self.config, weights.targets, encoder.weights)
        return encoder

    def measure(self, backend: Backend[Any]) -> Measure:
        *_, encoder = self._build(backend)
        return Measure(_built_bytes(backend), encoder.caches)

    def _build(self, backend: Backend[Tensor]) -> tuple[Loader, Weights[Tensor], Encoder[Tensor]]:
        spec, raw = self.spec, self.checkpoint.read_json("config.json")
        declared = str(raw.get("dtype") or raw.get("torch_dtype"))
        loader = Loader(self.checkpoint, self.source, self.config, spec.names, declared)
        count = spec.layer_weights + spec.vocab_size * spec.hidden_size
        weights = loader.empty_weights(backend, count)
        return loader, weights, Encoder(spec, weights)


def _built_bytes(backend: Backend[Any]) -> int:
    region = backend.weight_memory.end_region()
    assert region, "the backend must say how large its matrices are"
    return region.size


def _pooler(
    spec: PoolingSpec, hidden_size: int, loader: Loader, weights: Weights[Tensor]
) -> HostPooler[Tensor]:
    for projection in spec.projections:
        if projection.own_folder:
            loader.add_folder(projection.own_folder)
    return HostPooler(spec, hidden_size, weights)
