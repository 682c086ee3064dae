"""The one decoder. It is driven by a spec, and knows nothing of the device that it runs on."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Generic

import numpy as np

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.interface import Forward, KvCache, Rotation, Tensor
from engine_core.backends.pages import KvPlace, Place
from engine_core.kv_cache.layout import CacheSpec, KvSpec
from engine_core.models.buffer import Buffer
from engine_core.models.interface import Adapters, EncodedImage, Extras, Pooler, VisionTower
from engine_core.models.layer import Activations, Layer
from engine_core.models.rope import Rope
from engine_core.models.spec import ModelSpec
from engine_core.models.weight_table import WeightTable
from engine_core.models.weights import Target, Weights

_ROPE_ROWS_AT_ONCE = 4096


class Decoder(Generic[Tensor]):
    """One that does not generate has no head, and its hidden states come normed, for a pooler."""

    weights_digest = ""
    weights: WeightTable | None = None
    pooler: Pooler[Tensor] | None = None
    adapters: Adapters | None = None
    tower: VisionTower[Tensor] | None = None

    def __init__(self, spec: ModelSpec, weights: Weights[Tensor], *, generates: bool) -> None:
        backend, names, hidden = weights.backend, spec.names, spec.hidden_size
        self.dtype = weights.dtype
        layer_bytes = backend.kv_block_bytes(spec.num_kv_heads, spec.head_dim)
        self.caches: Sequence[CacheSpec] = [
            KvSpec(layer_bytes, spec.num_kv_heads, window) for window in spec.windows
        ]
        self._spec, self._backend, self._generates = spec, backend, generates

        self._head = self._embedding = weights.vocabulary(names.embedding, spec.vocab_size, hidden)
        self._layers = [Layer(spec, index, weights) for index in range(spec.num_layers)]
        self._final_norm = weights.vector(f"{names.final_norm}.weight", hidden, spec.norm_offset)
        if generates and not spec.tied_embeddings:
            self._head = weights.vocabulary(names.head, spec.vocab_size, hidden)
        if generates:  # an adapter changes the logits, and never a tied embedding
            weights.targets[names.head] = Target(self._head, 0, spec.vocab_size, hidden)

        self._batch: Batch | None = None  # the latest, whose rows `logits` is asked about
        self._caches: list[KvCache[Tensor]] = []
        self._rotations: list[Rotation[Tensor]] = []
        self._recorded_rows = weights.recorded_rows
        self._recorded: dict[int, tuple[Forward, Activations[Tensor]]] = {}
        buffer = partial(Buffer, backend, rows=max(self._recorded_rows, default=1))
        # What a model has no use for is one value wide.
        self._buffers = {
            "hidden": buffer(hidden),
            "normed": buffer(hidden, self.dtype),
            "qkv": buffer(spec.query_width + 2 * spec.kv_width, self.dtype),
            "attended": buffer(spec.query_width, self.dtype),
            "inner": buffer(1 if all(spec.experts) else spec.intermediate_size, self.dtype),
            "router_logits": buffer(max(shape.count if shape else 1 for shape in spec.experts)),
            "update": buffer(hidden if spec.output_norms else 1),
        }
        self._taken, self._logits = Buffer(backend, hidden), Buffer(backend, spec.vocab_size)

    def reserve(self, places: Sequence[Place], max_model_len: int) -> None:
        spec = self._spec
        self._recorded, self._caches, self._rotations = {}, [], []  # freed before more is taken
        self._caches = [
            self._backend.new_kv_cache(place, spec.num_kv_heads, spec.head_dim)
            for place in places
            if isinstance(place, KvPlace)
        ]
        rotations = {rope: self._rotation(rope, max_model_len) for rope in set(spec.ropes)}
        self._rotations = [rotations[rope] for rope in spec.ropes]

    def forward(self, batch: Batch, extras: Extras[Tensor] | None = None) -> Tensor:
        self._batch = batch
        rows, sizes = len(batch.token_ids), self._recorded_rows
        images = extras.images if extras else ()
        if images or (place := bisect_left(sizes, rows)) == len(sizes):
            x = self._activations(rows)
            few_are_read = batch.read_rows is not None and 2 * len(batch.read_rows) < rows
            self._run(x, images, batch, batch.read_rows if few_are_read else None)
            return x.hidden
        if (size := sizes[place]) not in self._recorded:
            x = self._activations(size)
            self._recorded[size] = self._backend.record(partial(self._run, x, ())), x
        replay, x = self._recorded[size]
        replay(batch)
        return x.hidden

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        backend, spec = self._backend, self._spec
        taken, normed = self._taken.first(len(rows)), self._buffers["normed"].first(len(rows))
        logits = self._logits.first(len(rows))
        backend.take_rows(hidden, rows, taken)
        backend.rms_norm(taken, self._final_norm, spec.norm_epsilon, normed)
        adapted = self._batch.for_head(rows) if self.adapters and self._batch else None
        self._head.linear(normed, logits, adapted=adapted)
        if spec.logit_softcap:
            backend.softcap(logits, spec.logit_softcap)
        return logits

    def _run(
        self,
        x: Activations[Tensor],
        images: Sequence[tuple[range, EncodedImage[Tensor]]],
        batch: Batch,
        read_rows: Ints | None = None,
    ) -> None:
        backend, spec, adapted = self._backend, self._spec, batch if self.adapters else None
        self._embedding.embed(batch, out=x.hidden, scale=spec.embedding_scale)
        for rows, image in images:
            backend.put_rows(image.embeddings, rows, x.hidden)
        for index, layer in enumerate(self._layers):
            if read_rows is not None and layer is self._layers[-1]:
                self._run_last_layer(batch, read_rows, x)
            else:
                layer.run(batch, adapted, self._caches[index], self._rotations[index], x)
            for rows, image in images:
                if index < len(image.deepstack):
                    backend.put_rows(image.deepstack[index], rows, x.hidden, accumulate=True)
        if not self._generates:
            backend.rms_norm(x.hidden, self._final_norm, spec.norm_epsilon, x.hidden)

    def _run_last_layer(self, batch: Batch, read_rows: Ints, x: Activations[Tensor]) -> None:
        """For a row that is not read, it owes only the keys and values."""
        backend, layer = self._backend, self._layers[-1]
        cache, rotation = self._caches[-1], self._rotations[-1]
        layer.store(batch, batch if self.adapters else None, cache, rotation, x)
        rows, tails = read_rows.tolist(), batch.tails(read_rows)
        few = replace(self._activations(len(rows)), hidden=self._taken.first(len(rows)))
        backend.take_rows(x.hidden, rows, few.hidden)
        layer.run(tails, tails if self.adapters else None, cache, rotation, few)
        backend.put_rows(few.hidden, rows, x.hidden)

    def _activations(self, rows: int) -> Activations[Tensor]:
        return Activations(**{name: buffer.first(rows) for name, buffer in self._buffers.items()})

    def _rotation(self, rope: Rope, max_model_len: int) -> Rotation[Tensor]:
        table = self._backend.empty(max_model_len, rope.width)
        for first in range(0, max_model_len, _ROPE_ROWS_AT_ONCE):
            end = min(first + _ROPE_ROWS_AT_ONCE, max_model_len)
            self._backend.write(table[first:end], rope.table(first, end))
        axes = self._spec.rope_axes
        return Rotation(table, None if axes is None else np.array(axes, np.int32))
