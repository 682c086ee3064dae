"""The encoder families: for each `model_type`, a function from its config.json to a spec.

The defaults are those of transformers' config classes, and a test holds them to that.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec

from engine_core.models.encoder_spec import EncoderNames, EncoderSpec
from engine_core.models.pooling import Classifier, Norm, Projection
from engine_core.models.rope import Rope, read_rope
from engine_core.models.settings import Config, Count, Epsilon, Size, read_activation
from engine_core.proto.errors import ConfigError

LayerType = Literal["full_attention", "sliding_attention"]

_MLP = {"up": "intermediate.dense", "down": "output.dense", "mlp_norm": "output.LayerNorm"}

BERT_NAMES = EncoderNames(
    modules={role: f"attention.self.{role}" for role in ("query", "key", "value")}
    | {"output": "attention.output.dense", "attention_norm": "attention.output.LayerNorm"}
    | _MLP,
    renames={
        r"^(bert|roberta|mpnet|distilbert)\.": "",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
    },
    ignored=(r"^(cls|lm_head)\.", r"embeddings\.(position_ids|token_type_ids)$"),
    head=(r"\bpooler\.",),
)
ROBERTA_NAMES = BERT_NAMES.headless()
MPNET_NAMES = replace(
    ROBERTA_NAMES,
    modules={role: f"attention.attn.{role[0]}" for role in ("query", "key", "value", "output")}
    | {"attention_norm": "attention.LayerNorm"}
    | _MLP,
)
DISTILBERT_NAMES = replace(
    BERT_NAMES,
    layer="transformer.layer.{}.",
    modules={role: f"attention.{role[0]}_lin" for role in ("query", "key", "value")}
    | {"output": "attention.out_lin", "attention_norm": "sa_layer_norm"}
    | {"up": "ffn.lin1", "down": "ffn.lin2", "mlp_norm": "output_layer_norm"},
    ignored=(r"^vocab_(transform|layer_norm|projector)\.", r"embeddings\.position_ids$"),
    head=(),
)
MODERNBERT_NAMES = EncoderNames(
    words="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    layer="layers.{}.",
    modules=dict.fromkeys(("query", "key", "value"), "attn.Wqkv")
    | {"output": "attn.Wo", "attention_norm": "attn_norm"}
    | {"up": "mlp.Wi", "down": "mlp.Wo", "mlp_norm": "mlp_norm"},
    renames={r"^model\.": ""},
    ignored=(r"^decoder\.",),
    head=(r"^head\.",),
)


class _Bert(msgspec.Struct):
    vocab_size: Size = 30522
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    hidden_act: str = "gelu"
    max_position_embeddings: Size = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Epsilon = 1e-12
    pad_token_id: Annotated[int, msgspec.Meta(ge=0)] | None = 1  # only RoBERTa's positions use it
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False

    def spec(self, names: EncoderNames, classifier: Classifier, **own: Any) -> EncoderSpec:
        if self.is_decoder:
            raise ConfigError("is_decoder is set, and this family runs only as an encoder.")
        _check_heads(self.hidden_size, self.num_attention_heads)
        if (length := self.max_position_embeddings - own.get("first_position", 0)) < 1:
            raise ConfigError("max_position_embeddings leaves no position after pad_token_id.")
        return EncoderSpec(
            vocab_size=self.vocab_size,
            max_model_len=length,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_layers=self.num_hidden_layers,
            num_heads=self.num_attention_heads,
            activation=read_activation(self.hidden_act),
            norm_epsilon=self.layer_norm_eps,
            ropes=(None,) * self.num_hidden_layers,
            windows=(None,) * self.num_hidden_layers,
            num_positions=self.max_position_embeddings,
            classifier=classifier,
            names=names,
            **own,
        )

    def roberta_head(self) -> Classifier:
        dense = Projection("classifier.dense", self.hidden_size, activation="tanh")
        return Classifier("cls", "classifier.out_proj", hidden=(dense,))


class _MpNet(_Bert):
    vocab_size: Size = 30527
    relative_attention_num_buckets: Literal[32] = 32  # transformers fills no other number


_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_act": "activation",
    "layer_norm_eps": "",  # it has no such setting
}


class _DistilBert(_Bert, rename=_DISTILBERT_KEYS):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Count = 6
    num_attention_heads: Count = 12
    hidden_act: str = "gelu"
    layer_norm_eps: Epsilon = 1e-12


class _ModernBert(msgspec.Struct):
    vocab_size: Size = 50368
    hidden_size: Size = 768
    intermediate_size: Size = 1152
    num_hidden_layers: Count = 22
    num_attention_heads: Count = 12
    hidden_activation: str = "gelu"
    max_position_embeddings: Size = 8192
    norm_eps: Epsilon = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    layer_types: list[LayerType] | None = None
    global_attn_every_n_layers: Count = 3
    local_attention: Size = 128  # both sides together
    sliding_window: Size | None = None  # one side, in its place
    rope_parameters: dict[LayerType, Config | None] | None = None
    rope_scaling: Config | None = None
    global_rope_theta: float = 160000.0
    local_rope_theta: float | None = 10000.0

    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: str = "gelu"

    def sliding(self) -> list[bool]:
        count, period = self.num_hidden_layers, self.global_attn_every_n_layers
        if self.layer_types is None:
            return [layer % period != 0 for layer in range(count)]
        if len(self.layer_types) != count:
            raise ConfigError(
                f"layer_types has {len(self.layer_types)} entries, "
                f"and num_hidden_layers is {count}."
            )
        return [kind == "sliding_attention" for kind in self.layer_types]

    def rope(self, slides: bool) -> Rope:
        theta = (slides and self.local_rope_theta) or self.global_rope_theta
        own = (self.rope_parameters or {}).get("sliding_attention" if slides else "full_attention")
        config = {"rope_theta": theta, "rope_parameters": (own or {}) | (self.rope_scaling or {})}
        head_dim = self.hidden_size // self.num_attention_heads
        return read_rope(config, head_dim, self.max_position_embeddings)


def bert(raw: Config) -> EncoderSpec:
    config = msgspec.convert(raw, _Bert)
    dense = Projection("pooler.dense", config.hidden_size, activation="tanh")
    head = Classifier("cls", "classifier", hidden=(dense,))
    return config.spec(BERT_NAMES, head, num_token_types=config.type_vocab_size)


def xlm_roberta(raw: Config) -> EncoderSpec:
    config = msgspec.convert(raw, _Bert)
    return config.spec(
        ROBERTA_NAMES,
        config.roberta_head(),
        num_token_types=config.type_vocab_size,
        first_position=(config.pad_token_id or 0) + 1,
    )


def roberta(raw: Config) -> EncoderSpec:
    return xlm_roberta({"vocab_size": 50265} | raw)


def mpnet(raw: Config) -> EncoderSpec:
    """Its positions take 1 for the padding's id, whatever the config says."""
    config = msgspec.convert(raw, _MpNet)
    return config.spec(MPNET_NAMES, config.roberta_head(), first_position=2, position_bias=True)


def distilbert(raw: Config) -> EncoderSpec:
    """Positions that began as sinusoids are stored like learned ones."""
    config = msgspec.convert(raw, _DistilBert)
    dense = Projection("pre_classifier", config.hidden_size, activation="relu")
    return config.spec(DISTILBERT_NAMES, Classifier("cls", "classifier", hidden=(dense,)))


def modernbert(raw: Config) -> EncoderSpec:
    config = msgspec.convert(raw, _ModernBert)
    _check_heads(config.hidden_size, config.num_attention_heads)
    sliding, window = config.sliding(), (config.sliding_window or config.local_attention // 2) + 1
    ropes = {slides: config.rope(slides) for slides in set(sliding)}
    dense = Projection(
        "head.dense",
        config.hidden_size,
        config.classifier_bias,
        read_activation(config.classifier_activation),
        Norm("head.norm", config.norm_eps, config.norm_bias),
    )
    return EncoderSpec(
        vocab_size=config.vocab_size,
        max_model_len=min(rope.short_context or rope.max_positions for rope in ropes.values()),
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        activation=read_activation(config.hidden_activation),
        norm_epsilon=config.norm_eps,
        ropes=tuple(ropes[slides] for slides in sliding),
        windows=tuple(window if slides else None for slides in sliding),
        pre_norm=True,
        gated_mlp=True,
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        norm_bias=config.norm_bias,
        classifier=Classifier(config.classifier_pooling, "classifier", hidden=(dense,)),
        names=MODERNBERT_NAMES,
    )


def _check_heads(hidden_size: int, heads: int) -> None:
    if hidden_size % heads:
        raise ConfigError(
            f"hidden_size ({hidden_size}) is not a multiple of num_attention_heads ({heads})."
        )


ENCODERS: dict[str, Callable[[Config], EncoderSpec]] = {
    family.__name__.replace("_", "-"): family
    for family in (bert, roberta, xlm_roberta, mpnet, distilbert, modernbert)
}
