"""The one decoder. It is driven by a spec, and knows nothing of the device that it runs on."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Generic

import numpy as np

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.interface import Forward, Rotation, Tensor
from engine_core.backends.pages import Place
from engine_core.kv_cache.layout import CacheSpec
from engine_core.models.buffer import Buffer
from engine_core.models.interface import EncodedImage, Extras, Model
from engine_core.models.layers.embeddings import EmbeddingTable
from engine_core.models.layers.interface import BufferKey, Buffers, Pass, Rotations, Scope, Tensors
from engine_core.models.layers.layer import Layer
from engine_core.models.layers.streams import StreamMixer, each_stream
from engine_core.models.rope import Rope
from engine_core.models.spec import ModelSpec
from engine_core.models.weights import Target, Weights

_ROPE_ROWS_AT_ONCE = 4096


class _FinalNorm(Generic[Tensor]):
    """It is called as a `StreamMixer` is."""

    def __init__(self, scope: Scope[Tensor], module: str) -> None:
        self._backend, self._epsilon = scope.backend, scope.norm_epsilon
        self._gain = scope.weights.vector(f"{module}.weight", scope.hidden_size, scope.norm_offset)

    def __call__(
        self, x: Tensor, out: Tensor, spare: Tensors[Tensor], adapted: Batch | None = None
    ) -> None:
        self._backend.rms_norm(x, self._gain, self._epsilon, out)


class Decoder(Model[Tensor]):
    """One that does not generate has no head, and its hidden states come normed, for a pooler."""

    rotations: Rotations[Tensor]  # once it has its places

    def __init__(self, spec: ModelSpec, weights: Weights[Tensor], *, generates: bool) -> None:
        backend, names, hidden = weights.backend, spec.names, spec.hidden_size
        self.dtype = weights.dtype
        self._spec, self._backend, self._generates = spec, backend, generates
        self._buffers = Buffers(weights, hidden, spec.streams.count if spec.streams else 1)
        # A row before the first layer and after the final norm. With one stream, it is `hidden`.
        self._single = self._buffers.add("hidden", hidden, precise=True)
        self._result = self._buffers.hidden if generates else self._single
        scope = Scope(
            weights=weights,
            buffers=self._buffers,
            prefix="",
            modules=names.modules,
            hidden_size=hidden,
            norm_epsilon=spec.norm_epsilon,
            norm_offset=spec.norm_offset,
        )

        self.head = self.embedding = weights.vocabulary(names.embedding, spec.vocab_size, hidden)
        self._table = spec.embedding_table and EmbeddingTable(spec.embedding_table, scope)
        self._layers: list[Layer[Tensor]] = []
        for index, layer in enumerate(spec.layers):
            earlier = [each.mixer for each in self._layers]
            own = replace(scope, prefix=names.layer.format(index), earlier=earlier)
            self._layers.append(Layer(layer, own))
        self.final_norm = (
            StreamMixer(spec.streams, scope, names.final_norm)
            if spec.streams
            else _FinalNorm(scope, names.final_norm)
        )
        if generates and not spec.tied_embeddings:
            self.head = weights.vocabulary(names.head, spec.vocab_size, hidden)
        if generates:  # an adapter changes the logits, and never a tied embedding
            weights.targets[names.head] = Target(self.head, 0, spec.vocab_size, hidden)

        self._mixers = [mixer for layer in self._layers for mixer in layer.mixers]
        self.caches: Sequence[CacheSpec] = [each for m in self._mixers for each in m.caches]
        self._last_caching = max(
            index for index, layer in enumerate(self._layers) if layer.mixer and layer.mixer.caches
        )
        self._batch: Batch | None = None  # the latest, whose rows `logits` is asked about
        self._recorded_rows = weights.recorded_rows
        self._recorded: dict[int, tuple[Forward, Tensor]] = {}
        # For some rows of each buffer that lasts from layer to layer.
        lasting = [self._buffers.hidden, *([self._table.buffer] if self._table else [])]
        self._taken = {key: Buffer(backend, key.width) for key in lasting}
        self._logits = Buffer(backend, spec.vocab_size)

    def reserve(self, places: Sequence[Place], max_model_len: int) -> None:
        self._recorded = {}
        rest, self.rotations = iter(places), cache(partial(self._rotation, max_model_len))
        for mixer in self._mixers:
            mixer.reserve(list(islice(rest, len(mixer.caches))), self.rotations)

    def forward(self, batch: Batch, extras: Extras[Tensor] | None = None) -> Tensor:
        self._batch = batch
        rows, sizes = len(batch.token_ids), self._recorded_rows
        images = extras.images if extras else ()
        if images or (place := bisect_left(sizes, rows)) == len(sizes):
            tensors = self._buffers.first(rows)
            few_are_read = batch.read_rows is not None and 2 * len(batch.read_rows) < rows
            self._run(tensors, images, batch, batch.read_rows if few_are_read else None)
            return tensors[self._result]
        if (size := sizes[place]) not in self._recorded:
            tensors = self._buffers.first(size)
            recorded = self._backend.record(partial(self._run, tensors, ()))
            self._recorded[size] = recorded, tensors[self._result]
        replay, hidden = self._recorded[size]
        replay(batch)
        return hidden

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        backend, spec, buffers = self._backend, self._spec, self._buffers
        taken = self._taken[buffers.hidden].first(len(rows))
        spare, logits = buffers.spare(len(rows)), self._logits.first(len(rows))
        backend.take_rows(hidden, rows, taken)
        adapted = self._batch.for_head(rows) if self.adapters and self._batch else None
        self.final_norm(taken, normed := spare[buffers.normed], spare, adapted)
        self.head.linear(normed, logits, adapted=adapted)
        if spec.logit_scale != 1:
            backend.multiply(logits, spec.logit_scale, logits)
        if spec.logit_softcap:
            backend.softcap(logits, spec.logit_softcap)
        return logits

    def _run(
        self,
        tensors: dict[BufferKey, Tensor],
        images: Sequence[tuple[range, EncodedImage[Tensor]]],
        batch: Batch,
        read_rows: Ints | None = None,
    ) -> None:
        backend, spec = self._backend, self._spec
        step, hidden = self._pass(batch, tensors), tensors[self._buffers.hidden]
        self.embedding.embed(batch, out=(single := step[self._single]), scale=spec.embedding_scale)
        for rows, image in images:
            backend.put_rows(image.embeddings, rows, single)
        if self._table:
            self._table.look_up(step, single)
        if spec.streams:
            for stream in each_stream(hidden, spec.streams.count, spec.hidden_size):
                backend.multiply(single, 1.0, stream)
        if any(len(image.deepstack) > self._last_caching for _, image in images):
            read_rows = None
        for index, layer in enumerate(self._layers):
            if read_rows is not None and index == self._last_caching:
                self._run_last_layers(step, read_rows)
                break
            layer.run(step)
            for rows, image in images:
                if index < len(image.deepstack):
                    backend.put_rows(image.deepstack[index], rows, hidden, accumulate=True)
        if not self._generates:
            self.final_norm(hidden, single, step, step.adapted)

    def _run_last_layers(self, step: Pass[Tensor], read_rows: Ints) -> None:
        """From the last that caches anything. A row that is not read owes them only that."""
        first, *later = self._layers[self._last_caching :]
        first_part, rows = first.store(step), read_rows.tolist()
        taken = {key: buffer.first(len(rows)) for key, buffer in self._taken.items()}
        for key, tensor in taken.items():
            self._backend.take_rows(step[key], rows, tensor)
        few = self._pass(step.batch.tails(read_rows), self._buffers.first(len(rows)) | taken)
        first.run(few, first_part)
        for layer in later:
            layer.run(few)
        self._backend.put_rows(few[self._buffers.hidden], rows, step[self._buffers.hidden])

    def _pass(self, batch: Batch, tensors: dict[BufferKey, Tensor]) -> Pass[Tensor]:
        return Pass(batch, batch if self.adapters else None, tensors)

    def _rotation(self, max_model_len: int, rope: Rope) -> Rotation[Tensor]:
        backend, axes = self._backend, self._spec.rope_axes
        table, scales = backend.empty(max_model_len, rope.width), None
        for first in range(0, max_model_len, _ROPE_ROWS_AT_ONCE):
            end = min(first + _ROPE_ROWS_AT_ONCE, max_model_len)
            backend.write(table[first:end], rope.table(first, end))
        if rope.query_growth:
            backend.write(scales := backend.empty(max_model_len), rope.query_scales(max_model_len))
        columns = None if axes is None else np.array(axes, np.int32)
        return Rotation(table, columns, rope.interleaved, scales)
