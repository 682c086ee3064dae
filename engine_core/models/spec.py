"""The description of a model that the one decoder runs. A family makes it from a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from engine_core.backends.interface import Activation, ExpertsShape
from engine_core.models.naming import Naming
from engine_core.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class WeightNames(Naming):
    """Where a checkpoint keeps each of the decoder's modules, without `.weight` or `.bias`."""

    embedding: str
    final_norm: str
    head: str
    layer: str  # the prefix of a layer's modules, with {} for its number
    # Within a layer. Those of one matrix may share a name, and an expert's have {} for its number.
    modules: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Its `repr` is part of the model's digest, so it shows all that decides a result."""

    vocab_size: int
    max_model_len: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    activation: Activation
    norm_epsilon: float
    attention_scale: float
    tied_embeddings: bool

    # One for each layer.
    ropes: tuple[Rope, ...]
    windows: tuple[int | None, ...]
    experts: tuple[ExpertsShape | None, ...]  # in place of the dense MLP

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # of each head of the queries and keys
    output_norms: bool = False  # of what attention and the MLP add to the hidden state
    norm_offset: float = 0.0  # added to every stored gain
    embedding_scale: float = 1.0
    attention_softcap: float | None = None
    logit_softcap: float | None = None
    rope_axes: tuple[int, ...] | None = None  # of multimodal rope

    declared_dtype: str | None = field(repr=False)  # the weights themselves may differ
    names: WeightNames = field(repr=False)

    def ignoring(self, *patterns: str) -> "ModelSpec":
        """For a checkpoint that also holds tensors with such names, as a tower's are."""
        return replace(self, names=replace(self.names, ignored=(*self.names.ignored, *patterns)))

    def for_context(self, asked: int | None) -> "ModelSpec":
        """Settle longrope's factors, which hold for every request. The long ones are worse on
        short texts, so they apply only if `asked`, the engine's `max_model_len`, needs them."""
        if (short := self.ropes[0].short_context) is None:
            return self
        if asked is None or asked <= short:
            return replace(self, max_model_len=min(short, self.max_model_len))
        return replace(self, ropes=tuple(replace(rope, long_factors=True) for rope in self.ropes))

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_dim

    def layer_weights(self, *, every_expert: bool) -> int:
        """How many the layers hold, or how many of them one token is multiplied by."""
        attention = 2 * (self.query_width + self.kv_width) * self.num_layers
        inner = sum(
            (e.count if every_expert else e.chosen) * e.inner if e else self.intermediate_size
            for e in self.experts
        )
        return self.hidden_size * (attention + 3 * inner)
