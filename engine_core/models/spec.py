"""The description of a model that the one decoder runs. A family makes it from a config."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from engine_core.backends.interface import Feature
from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.embeddings import EmbeddingTableSpec
from engine_core.models.layers.interface import needed
from engine_core.models.layers.latent_attention import LatentAttentionSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import ExpertsSpec
from engine_core.models.layers.streams import StreamsSpec
from engine_core.models.naming import Naming
from engine_core.models.rope import Rope

Attending = AttentionSpec | LatentAttentionSpec


@dataclass(frozen=True, kw_only=True)
class WeightNames(Naming):
    """Where a checkpoint keeps each of the decoder's modules, without `.weight` or `.bias`."""

    embedding: str
    final_norm: str
    head: str
    layer: str  # the prefix of a layer's modules, with {} for its number
    # By role, within a layer. Those of one matrix may share a name, and an expert's have {} for its
    # number. The roles of an `EmbeddingTable`, which is in no layer, have whole names.
    modules: Mapping[str, str]

    def having(self, **modules: str) -> "WeightNames":
        return replace(self, modules={**self.modules, **modules})

    def ignoring(self, *patterns: str) -> "WeightNames":
        return replace(self, ignored=(*self.ignored, *patterns))

    def with_experts(self, block: str, *modules: str) -> "WeightNames":
        """Given an expert's gate, if it has one, and its up and down.

        The hub mostly holds a tensor for each expert, and transformers 5 can save them in stacks.
        """
        *ups, down = (f"{block}.{{}}.{module}" for module in modules)
        roles = dict(zip(("expert_up", "expert_gate"), reversed(ups), strict=False))
        stack = r"(?<=\d\.)(\w+\.)?experts\."  # whatever its block is called there
        stacks = {
            f"{stack}(gate_)?up_proj$": tuple(f"{name}.weight" for name in ups),
            f"{stack}down_proj$": (f"{down}.weight",),
        }
        return replace(self.having(**roles, expert_down=down), stacks=stacks)


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    """A head that guesses further tokens, and the whole names of its modules."""

    layer: LayerSpec  # it attends
    layer_prefix: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    stored: str  # a pattern that is found in the stored names of its tensors
    ignored: tuple[str, ...] = ()  # among those

    def has(self, stored_name: str) -> bool:
        return bool(re.search(self.stored, stored_name))

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        return self.layer.num_weights(hidden_size, every_expert=every_expert) + 2 * hidden_size**2


@dataclass(frozen=True, kw_only=True)
class StreamMtpSpec(MtpSpec):
    """The head of a model with several streams, whose `projection` takes each of those alone."""

    embedding_projection: str


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Its `repr` is part of the model's digest, so it shows all that decides a result."""

    vocab_size: int
    max_model_len: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_epsilon: float
    tied_embeddings: bool

    norm_offset: float = 0.0  # added to every stored gain
    embedding_scale: float = 1.0
    embedding_table: EmbeddingTableSpec | None = None  # of embeddings by layer
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    rope_axes: tuple[int, ...] | None = None  # of multimodal rope

    declared_dtype: str | None = field(repr=False)  # the weights themselves may differ
    names: WeightNames = field(repr=False)
    mtp: MtpSpec | None = field(default=None, repr=False)  # a checkpoint may still lack it

    def ignoring(self, *patterns: str) -> "ModelSpec":
        """For a checkpoint that also holds tensors with such names, as a tower's are."""
        return replace(self, names=self.names.ignoring(*patterns))

    def with_attention(self, change: Callable[[Attending], Attending]) -> "ModelSpec":
        """The same model, with a change to each mixer that attends."""
        layers = (
            replace(layer, mixer=change(layer.mixer))
            if isinstance(layer.mixer, Attending)
            else layer
            for layer in self.layers
        )
        return replace(self, layers=tuple(layers))

    def for_context(self, asked: int | None) -> "ModelSpec":
        """Settle longrope's factors, which hold for every request. The long ones are worse on
        short texts, so they apply only if `asked`, the engine's `max_model_len`, needs them."""
        if not (shorts := [rope.short_context for rope in self.ropes if rope.short_context]):
            return self
        if asked is None or asked <= min(shorts):
            return replace(self, max_model_len=min(*shorts, self.max_model_len))
        return self.with_attention(
            lambda old: replace(old, rope=replace(old.rope, long_factors=True)) if old.rope else old
        )

    @property
    def streams(self) -> StreamsSpec | None:
        """All of its layers have the same."""
        return self.layers[0].streams

    @property
    def ropes(self) -> list[Rope]:
        mixers = (layer.mixer for layer in self.layers)
        return [mixer.rope for mixer in mixers if isinstance(mixer, Attending) and mixer.rope]

    @property
    def features(self) -> set[Feature]:
        """What it needs of a backend."""
        own = needed({Feature.GATES: self.logit_scale != 1})
        return own.union(*(layer.features for layer in self.layers))

    @property
    def routed_weights(self) -> int:
        """How many of those that a token is multiplied by are in experts that it has chosen."""
        shapes = (layer.mlp.shape for layer in self.layers if isinstance(layer.mlp, ExpertsSpec))
        return sum((2 + each.gated) * each.chosen * each.hidden * each.inner for each in shapes)

    def layer_weights(self, *, every_expert: bool) -> int:
        """How many the layers hold, or how many of them one token is multiplied by."""
        hidden, table = self.hidden_size, self.embedding_table
        count = sum(layer.num_weights(hidden, every_expert=every_expert) for layer in self.layers)
        return count + (table.num_weights(hidden, looked_up=every_expert) if table else 0)
