"""The settings that decoders' config.json files share, checked, and the spec that they imply.

Configs are read directly, because transformers' own classes take seconds to import. The defaults
here and in each family are theirs, and a test holds them to that.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Annotated, Any, Self, TypeVar

import msgspec

from engine_core.backends.interface import Activation, Attention, ExpertsShape
from engine_core.models.checkpoint import NotNativeError
from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import DenseSpec
from engine_core.models.rope import Rope, read_rope
from engine_core.models.spec import ModelSpec, WeightNames
from engine_core.proto.errors import ConfigError

Config = dict[str, Any]
Entry = TypeVar("Entry")

Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]
Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Taps = Annotated[int, msgspec.Meta(ge=2, le=16)]
Epsilon = Annotated[float, msgspec.Meta(ge=0, le=1)]

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def read_activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise NotNativeError(
            f"the activation is {name!r}; the supported ones are {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


class Settings(msgspec.Struct, dict=True):
    """The defaults are Llama's. A family heeds the later groups only where its code does, and
    adds settings of its own in a subclass."""

    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: bool | None = False
    is_causal: bool = True
    use_bidirectional_attention: bool | str | None = None
    dtype: str | None = None
    torch_dtype: str | None = None

    attention_bias: bool = False
    mlp_bias: bool = False

    sliding_window: Annotated[int, msgspec.Meta(ge=0, le=2**30)] | None = None
    layer_types: list[str] | None = None
    use_sliding_window: bool = False

    num_experts: Count = 8
    num_local_experts: Count | None = None  # the same thing
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Size = 768
    norm_topk_prob: bool = False

    @classmethod
    def read(cls, raw: Config, **defaults: Any) -> Self:
        settings = msgspec.convert(defaults | raw, cls)
        settings.__dict__["given"] = defaults | raw
        return settings

    @property
    def raw(self) -> Config:
        given: Config = self.__dict__["given"]
        return given

    @property
    def layers(self) -> range:
        return range(self.num_hidden_layers)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def activation(self) -> Activation:
        return read_activation(self.hidden_act)

    @property
    def expert_count(self) -> int:
        return self.num_local_experts or self.num_experts

    def expect(self, name: str, *values: object) -> None:
        """For a setting of the model's original code, which transformers would pass over."""
        if (given := self.raw.get(name)) is not None and given not in values:
            raise ConfigError(f"{name} is {given!r}, and only {values[0]!r} is supported.")

    def by_layer(self, name: str, entries: list[Entry]) -> list[Entry]:
        if len(entries) != len(self.layers):
            raise ConfigError(
                f"{name} has {len(entries)} entries, and num_hidden_layers is {len(self.layers)}."
            )
        return entries

    def of_type(self, kind: str, by_default: Callable[[int], object]) -> list[bool]:
        """Whether each layer is of this kind rather than full attention: as `layer_types` says,
        or else by the family's rule."""
        if self.layer_types is None:
            return [bool(by_default(layer)) for layer in self.layers]
        if others := set(self.by_layer("layer_types", self.layer_types)) - {"full_attention", kind}:
            raise NotNativeError(f"layer_types holds {min(others)!r}, which is not supported.")
        return [each == kind for each in self.layer_types]

    def sliding(self, by_default: Callable[[int], object]) -> list[bool]:
        return self.of_type("sliding_attention", by_default)

    def rope(self, *, partial: bool = False, width: int = 0, **overrides: Any) -> Rope:
        config, longest = self.raw | overrides, self.max_position_embeddings
        return read_rope(config, width or self.head_size, longest, partial=partial)

    def attention(
        self,
        *,
        slides: bool = False,
        bias: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        **own: Any,
    ) -> AttentionSpec:
        """Llama's, but for what is given. `own` holds fields of the spec."""
        check_multiple(self, "num_attention_heads", "num_key_value_heads")
        if slides and self.sliding_window == 0:
            raise ConfigError("sliding_window is 0; it must be at least 1, or null for none.")
        rope = own.pop("rope") if "rope" in own else self.rope()
        if not self.head_size:
            raise ConfigError("head_dim is 0, since there are more heads than hidden_size.")
        window = self.sliding_window if slides else None
        return AttentionSpec(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_size,
            attention=Attention(scale or 1 / math.sqrt(self.head_size), window, softcap),
            rope=rope,
            **{"qkv_bias": bias, "output_bias": bias} | own,
        )

    def mlp(self, bias: bool = False) -> DenseSpec:
        return DenseSpec(self.intermediate_size, self.activation, bias)

    def experts(self, inner: int, *, normalize: bool) -> ExpertsShape:
        count, chosen = self.expert_count, self.num_experts_per_tok
        if chosen > count:
            raise ConfigError(f"num_experts_per_tok is {chosen}, and there are {count} experts.")
        return ExpertsShape(count, self.hidden_size, inner, chosen, normalize, self.activation)

    def spec(self, names: WeightNames, layers: Iterable[LayerSpec], **own: Any) -> ModelSpec:
        """`own` holds fields of the spec."""
        # With "vision", only the tokens of an image see ahead.
        if self.use_bidirectional_attention not in (None, False, "vision") or not self.is_causal:
            raise ConfigError("a decoder with bidirectional attention is not supported.")
        plain: dict[str, Any] = {
            "max_model_len": self.max_position_embeddings,
            "norm_epsilon": self.rms_norm_eps,
            "tied_embeddings": bool(self.tie_word_embeddings),
        }
        spec = ModelSpec(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            layers=tuple(layers),
            declared_dtype=self.dtype or self.torch_dtype,
            names=names,
            **plain | own,
        )
        if not any(layer.mixer for layer in spec.layers):
            raise ConfigError("none of its layers looks at earlier tokens.")
        if "max_model_len" in own or not spec.ropes:
            return spec
        return replace(spec, max_model_len=spec.ropes[0].max_positions)


def check_multiple(settings: Settings, whole: str, part: str) -> None:
    """The two are the names of settings, and the second may be null."""
    if (count := getattr(settings, whole)) % (divisor := getattr(settings, part) or 1):
        raise ConfigError(f"{whole} ({count}) is not a multiple of {part} ({divisor}).")


def read_object(raw: Config, key: str) -> Config:
    """A copy of a setting that is an object, or null for an empty one."""
    if not isinstance(value := raw.get(key) or {}, dict):
        raise ConfigError(f"{key} must be an object, not {value!r}.")
    return dict(value)


def text_half(raw: Config, *, tied: bool) -> Config:
    """The config of a multimodal model's decoder. `tied` is the whole model's default."""
    text = read_object(raw, "text_config")
    text |= {key: raw[key] for key in ("dtype", "torch_dtype") if raw.get(key)}
    # Either may say so. A head that is stored, and differs, is used all the same.
    key = "tie_word_embeddings"
    return text | {key: raw.get(key, tied) or text.get(key, False)}
