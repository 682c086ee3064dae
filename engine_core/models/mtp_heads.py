"""Multi-token prediction (MTP) heads: one more layer, which guesses the token after the next.

A head's row at a position is made from the model's hidden state there and the next token, so a
batch's tokens are those that follow its positions. The model's own head gives the logits. For a
further guess the row stands in for the next hidden state. No result depends on any of this, so a
head is in no digest.
"""

from abc import abstractmethod
from collections.abc import Sequence

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Tensor
from engine_core.backends.pages import Place
from engine_core.models.buffer import Buffer
from engine_core.models.decoder import Decoder
from engine_core.models.interface import Extras, MtpModel
from engine_core.models.layers.interface import Buffers, Pass, Scope, Tensors
from engine_core.models.layers.layer import Layer
from engine_core.models.layers.streams import StreamMixer, each_stream
from engine_core.models.spec import ModelSpec, StreamMtpSpec
from engine_core.models.weights import Weights


class _Head(MtpModel[Tensor]):
    def __init__(self, spec: ModelSpec, decoder: Decoder[Tensor], weights: Weights[Tensor]) -> None:
        own, hidden, offset = spec.mtp, spec.hidden_size, spec.norm_offset
        assert own
        self.dtype = weights.dtype
        self.num_weights = own.num_weights(hidden, every_expert=False) + spec.vocab_size * hidden
        self._decoder, self._backend, self._epsilon = decoder, weights.backend, spec.norm_epsilon
        self._count, self._width = spec.streams.count if spec.streams else 1, hidden
        whole = self._count * hidden
        self._embedding_gain = weights.vector(f"{own.embedding_norm}.weight", hidden, offset)
        self._hidden_gain = weights.vector(f"{own.hidden_norm}.weight", whole, offset)
        self._buffers = Buffers(weights, hidden, self._count)
        self._scope = Scope(
            weights=weights,
            buffers=self._buffers,
            prefix=own.layer_prefix,
            modules=spec.names.modules,
            hidden_size=hidden,
            norm_epsilon=spec.norm_epsilon,
            norm_offset=offset,
        )
        self._layer = Layer(own.layer, self._scope)
        [self._mixer] = self._layer.mixers
        self.caches = self._mixer.caches
        self._states = Buffer(self._backend, whole)
        self._logits = Buffer(self._backend, spec.vocab_size)

    def reserve(self, places: Sequence[Place], max_model_len: int) -> None:
        self._mixer.reserve(places, self._decoder.rotations)

    def states(self, rows: int) -> Tensor:
        return self._states.first(rows)

    def store(self, batch: Batch) -> None:
        self._layer.store(self._begin(batch))

    def forward(self, batch: Batch, extras: Extras[Tensor] | None = None) -> Tensor:
        self._layer.run(step := self._begin(batch))
        return step[self._buffers.hidden]

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        spare, logits = self._buffers.spare(len(rows)), self._logits.first(len(rows))
        self._take_for_head(hidden, rows, spare)
        self._decoder.head.linear(spare[self._buffers.normed], logits)
        return logits

    def _begin(self, batch: Batch) -> Pass[Tensor]:
        self._join(step := Pass(batch, None, self._buffers.first(len(batch.token_ids))))
        return step

    @abstractmethod
    def _join(self, step: Pass[Tensor]) -> None:
        """Fills the `hidden` buffer with the layer's input, from the states and the next tokens."""

    @abstractmethod
    def _take_for_head(self, hidden: Tensor, rows: Sequence[int], spare: Tensors[Tensor]) -> None:
        """Fills the `normed` buffer with what the model's head reads of those rows."""


class MtpHead(_Head[Tensor]):
    """row = norm(layer(projection([norm(the next embedding) | norm(the normed hidden state)])))"""

    def __init__(self, spec: ModelSpec, decoder: Decoder[Tensor], weights: Weights[Tensor]) -> None:
        super().__init__(spec, decoder, weights)
        own, hidden = spec.mtp, spec.hidden_size
        assert own
        self._pair = self._buffers.add("pair", 2 * hidden)
        self._final_gain = weights.vector(f"{own.final_norm}.weight", hidden, spec.norm_offset)
        self._project = weights.exact(own.projection, hidden, 2 * hidden, use="projection")

    def follow(self, hidden: Tensor, rows: int) -> Tensor:
        states = self.states(rows)
        self._decoder.final_norm(hidden[:rows], states, self._buffers.spare(rows))
        return states

    def forward(self, batch: Batch, extras: Extras[Tensor] | None = None) -> Tensor:
        hidden = super().forward(batch)
        self._backend.rms_norm(hidden, self._final_gain, self._epsilon, hidden)
        return hidden

    def _join(self, step: Pass[Tensor]) -> None:
        backend, states, width = self._backend, self.states(len(step.batch.token_ids)), self._width
        hidden, pair = step[self._buffers.hidden], step[self._pair]
        self._decoder.embedding.embed(step.batch, hidden)
        backend.rms_norm(hidden, self._embedding_gain, self._epsilon, pair[:, :width])
        backend.rms_norm(states, self._hidden_gain, self._epsilon, pair[:, width:])
        self._project(pair, hidden)

    def _take_for_head(self, hidden: Tensor, rows: Sequence[int], spare: Tensors[Tensor]) -> None:
        self._backend.take_rows(hidden, rows, spare[self._buffers.normed])


class StreamMtpHead(_Head[Tensor]):
    """For a model with several residual streams. It reads them as they are, unmixed:

        stream = projection(norm(the model's stream)) + its own projection(norm(the next embedding))

    The streams go through the layer, and are mixed only for the logits.
    """

    def __init__(self, spec: ModelSpec, decoder: Decoder[Tensor], weights: Weights[Tensor]) -> None:
        super().__init__(spec, decoder, weights)
        own, hidden, whole = spec.mtp, self._width, self._count * self._width
        assert isinstance(own, StreamMtpSpec) and spec.streams
        self._project_embedding = weights.exact(
            own.embedding_projection, hidden, hidden, use="projection"
        )
        self._project = weights.exact(own.projection, hidden, hidden, use="projection")
        self._embedded = self._buffers.add("update", hidden, precise=True)
        self._streams = self._buffers.add("stream_gates", whole)
        self._mix = StreamMixer(spec.streams, self._scope, own.final_norm)
        self._taken = Buffer(self._backend, whole)

    def follow(self, hidden: Tensor, rows: int) -> Tensor:
        self._backend.multiply(hidden[:rows], 1.0, states := self.states(rows))
        return states

    def _join(self, step: Pass[Tensor]) -> None:
        backend, states, count = self._backend, self.states(len(step.batch.token_ids)), self._count
        embedded, normed = step[self._embedded], step[self._buffers.normed]
        self._decoder.embedding.embed(step.batch, embedded)
        backend.rms_norm(embedded, self._embedding_gain, self._epsilon, normed)
        self._project_embedding(normed, embedded)
        old, new = step[self._streams], step[self._buffers.hidden]
        backend.grouped_norm(states, self._hidden_gain, self._epsilon, old, groups=count)
        streams = (each_stream(each, count, self._width) for each in (old, new))
        for before, after in zip(*streams, strict=True):
            self._project(before, after)
            backend.multiply(embedded, 1.0, after, accumulate=True)

    def _take_for_head(self, hidden: Tensor, rows: Sequence[int], spare: Tensors[Tensor]) -> None:
        self._backend.take_rows(hidden, rows, taken := self._taken.first(len(rows)))
        self._mix(taken, spare[self._buffers.normed], spare)
