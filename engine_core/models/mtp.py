"""A multi-token prediction (MTP) head: one more layer, which guesses the token after the next.

Its row at a position is made from the model's normed hidden state there and the next token:

    row = layer(projection([norm(embedding of the next token) | norm(hidden state)]))

The row is normed, and the model's own head gives its logits. For a further guess the normed row
stands in for the next hidden state. No result depends on any of this, so the head is in no digest.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic

import msgspec

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Backend, Tensor
from engine_core.backends.pages import Place
from engine_core.kv_cache.layout import CacheSpec
from engine_core.models.buffer import Buffer
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.decoder import Decoder
from engine_core.models.formats import fast_format
from engine_core.models.interface import (
    Adapters,
    Extras,
    LoadMtp,
    Model,
    MtpModel,
    Pooler,
    VisionTower,
)
from engine_core.models.layers.interface import Buffers, Pass, Scope
from engine_core.models.layers.layer import Layer
from engine_core.models.loader import Loader
from engine_core.models.mtp_streams import StreamMtpHead
from engine_core.models.spec import ModelSpec, MtpSpec
from engine_core.models.tensor_sources import WeightSource
from engine_core.models.weight_table import WeightTable
from engine_core.models.weights import Weights
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError

logger = logging.getLogger(__name__)


class MtpHead(Generic[Tensor]):
    """A batch's tokens are those that follow its positions."""

    weights_digest = ""
    weights: WeightTable | None = None
    pooler: Pooler[Tensor] | None = None
    adapters: Adapters | None = None
    tower: VisionTower[Tensor] | None = None

    def __init__(self, spec: ModelSpec, decoder: Decoder[Tensor], weights: Weights[Tensor]) -> None:
        own, hidden = spec.mtp, spec.hidden_size
        assert own
        self.dtype = weights.dtype
        self.num_weights = own.num_weights(hidden, every_expert=False) + spec.vocab_size * hidden
        self._decoder, self._backend = decoder, weights.backend
        self._width, self._epsilon = hidden, spec.norm_epsilon
        self._buffers = Buffers(weights, hidden)
        self._pair = self._buffers.add("pair", 2 * hidden)
        self._embedding_gain, self._hidden_gain, self._final_gain = (
            weights.vector(f"{name}.weight", hidden, spec.norm_offset)
            for name in (own.embedding_norm, own.hidden_norm, own.final_norm)
        )
        self._project = weights.exact(own.projection, hidden, 2 * hidden, use="projection")
        scope = Scope(
            weights=weights,
            buffers=self._buffers,
            prefix=own.layer_prefix,
            modules=spec.names.modules,
            hidden_size=hidden,
            norm_epsilon=spec.norm_epsilon,
            norm_offset=spec.norm_offset,
        )
        self._layer = Layer(own.layer, scope)
        assert self._layer.mixer
        self._mixer = self._layer.mixer
        self.caches: Sequence[CacheSpec] = self._mixer.caches
        self._states = Buffer(self._backend, hidden)
        self._logits = Buffer(self._backend, spec.vocab_size)

    def reserve(self, places: Sequence[Place], max_model_len: int) -> None:
        self._mixer.reserve(places, self._decoder.rotations)

    def states(self, rows: int) -> Tensor:
        return self._states.first(rows)

    def follow(self, hidden: Tensor, rows: int) -> Tensor:
        states = self.states(rows)
        self._decoder.final_norm(hidden[:rows], states, self._buffers.spare(rows))
        return states

    def store(self, batch: Batch) -> None:
        self._layer.store(self._begin(batch))

    def forward(self, batch: Batch, extras: Extras[Tensor] | None = None) -> Tensor:
        self._layer.run(step := self._begin(batch))
        hidden = step[self._buffers.hidden]
        self._backend.rms_norm(hidden, self._final_gain, self._epsilon, hidden)
        return hidden

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        taken = self._buffers[self._buffers.normed].first(len(rows))
        self._backend.take_rows(hidden, rows, taken)
        self._decoder.head.linear(taken, logits := self._logits.first(len(rows)))
        return logits

    def _begin(self, batch: Batch) -> Pass[Tensor]:
        """A pass whose hidden buffer holds the layer's input."""
        backend, rows, width = self._backend, len(batch.token_ids), self._width
        step = Pass(batch, None, self._buffers.first(rows))
        hidden, pair = step[self._buffers.hidden], step[self._pair]
        self._decoder.embedding.embed(batch, hidden)
        backend.rms_norm(hidden, self._embedding_gain, self._epsilon, pair[:, :width])
        backend.rms_norm(self.states(rows), self._hidden_gain, self._epsilon, pair[:, width:])
        self._project(pair, hidden)
        return step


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
