"""The description of a model that the one encoder runs. A family makes it from a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from engine_core.backends.interface import Activation, Feature
from engine_core.models.layers.interface import needed
from engine_core.models.naming import Naming
from engine_core.models.pooling import Classifier
from engine_core.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class EncoderNames(Naming):
    """Where a checkpoint keeps each of the encoder's modules, without `.weight` or `.bias`."""

    words: str = "embeddings.word_embeddings"
    token_types: str = "embeddings.token_type_embeddings"
    positions: str = "embeddings.position_embeddings"
    embedding_norm: str = "embeddings.LayerNorm"
    position_bias: str = "encoder.relative_attention_bias"
    final_norm: str = "final_norm"
    layer: str = "encoder.layer.{}."  # the prefix of a layer's modules
    modules: Mapping[str, str]  # within a layer; those of one matrix may share a name
    head: tuple[str, ...] = ()  # patterns for what a classifier needs and an embedder may also hold

    def headless(self) -> "EncoderNames":
        return replace(self, ignored=(*self.ignored, *self.head), head=())


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """Its `repr` is part of the model's digest, so it shows all that decides a result."""

    vocab_size: int
    max_model_len: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    activation: Activation
    norm_epsilon: float

    # One for each layer.
    ropes: tuple[Rope | None, ...]
    windows: tuple[int | None, ...]  # a token sees itself and the window - 1 on each side

    num_token_types: int = 0
    num_positions: int = 0  # in the learned table, if it has one
    first_position: int = 0  # if not 0, one more than the id of the padding, which is not counted
    position_bias: bool = False  # learned, for each head and each distance between two tokens
    pre_norm: bool = False  # attention and the MLP norm their input, and not the sum after them
    gated_mlp: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True
    norm_bias: bool = True

    classifier: Classifier = field(repr=False)  # the head, if the checkpoint has one
    names: EncoderNames = field(repr=False)

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def features(self) -> set[Feature]:
        """What a backend must have to run it."""
        needs = {
            Feature.GATES: self.activation in ("relu", "relu2"),
            Feature.POSITION_BIAS: self.position_bias,
            Feature.TWO_SIDED_WINDOWS: any(self.windows),
        }
        return needed(needs)

    @property
    def layer_weights(self) -> int:
        inner = (3 if self.gated_mlp else 2) * self.intermediate_size
        return self.num_layers * self.hidden_size * (4 * self.hidden_size + inner)
