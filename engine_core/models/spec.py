"""The description of a model that the one decoder runs. A family makes it from a config."""

from collections.abc import Mapping
from dataclasses import dataclass

from engine_core.models.rope import Rope


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """Where a checkpoint keeps each of the decoder's modules, without `.weight` or `.bias`."""

    embedding: str
    final_norm: str
    head: str
    layer: str  # the prefix of a layer's modules, with {} for its number
    modules: Mapping[str, str]  # within a layer
    ignored_suffixes: tuple[str, ...] = ()  # of tensors that are stored but are not weights


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    max_model_len: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_epsilon: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    declared_dtype: str | None  # what the config says; the weights themselves may differ
    names: WeightNames

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_dim
