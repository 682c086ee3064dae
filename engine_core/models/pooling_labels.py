"""How a checkpoint says that it scores or classifies: by a head of its own, or by a few logits."""

from dataclasses import replace
from typing import Annotated, Any, Literal, cast

import msgspec
from tokenizers import Tokenizer

from engine_core.models.checkpoint import MODULE_LIST, Checkpoint
from engine_core.models.pooling import Classifier, Finish, PoolingSpec, Projection, TokenLogit
from engine_core.models.pooling_files import (
    ModelConfig,
    Module,
    TextConfig,
    is_activation,
    read_embedding,
    read_model_config,
    read_modules,
    read_text_config,
    tokenizer_length,
)
from engine_core.proto.errors import ConfigError

# By problem_type, for a classifier with several labels.
_PROBLEMS: dict[str | None, Finish] = {
    None: "softmax",
    "single_label_classification": "softmax",
    "multi_label_classification": "sigmoid",
    "regression": "identity",
}


class _LogitScore(msgspec.Struct):
    true_token_id: Annotated[int, msgspec.Meta(ge=0)]
    false_token_id: Annotated[int, msgspec.Meta(ge=0)] | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


class _Classifier(msgspec.Struct):
    id2label: Annotated[dict[str, Any], msgspec.Meta(min_length=1)] | None = None
    num_labels: Annotated[int, msgspec.Meta(ge=1, le=2**20)] = 2
    problem_type: str | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        names = self.id2label or {}
        count = len(names) or self.num_labels
        return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))


class _FromTokens(msgspec.Struct):
    """How vLLM is told to make a classifier of a language model."""

    classifier_from_token: Annotated[list[str], msgspec.Meta(min_length=1)]
    method: Literal["from_2_way_softmax", "no_post_processing"] | None = None
    is_original_qwen3_reranker: bool = False


def read_decoder_pooling(checkpoint: Checkpoint, vocab_size: int, classifies: bool) -> PoolingSpec:
    """`classifies` says that its class is one for sequence classification."""
    raw = checkpoint.read_json("config.json")
    if raw.get("classifier_from_token") is not None:
        spec = _read_from_tokens(checkpoint, raw)
    elif classifies:
        spec = read_classifier(checkpoint, Classifier("lasttoken", "score", bias=False))
        # transformers classifies the last token that is not padding, which is often also EOS.
        text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else raw
        padding = text.get("pad_token_id")
        spec = replace(spec, pad_token_id=padding if isinstance(padding, int) else None)
    elif len(modules := read_modules(checkpoint)) == 2 and modules[1].kind == "LogitScore":
        spec = _read_logit_score(checkpoint, modules[1])
    else:
        spec = read_embedding(checkpoint, "lasttoken")
    if (last := max((each or 0 for pair in spec.logits for each in pair), default=0)) >= vocab_size:
        raise ConfigError(
            f"Cannot run {checkpoint.name!r}: it is scored by the token {last}, and its "
            f"vocab_size is {vocab_size}."
        )
    return spec


def read_classifier(checkpoint: Checkpoint, head: Classifier) -> PoolingSpec:
    modules = read_modules(checkpoint)
    with checkpoint.blaming(MODULE_LIST):
        if len(modules) > 1:
            raise ConfigError(f"a classifier cannot be followed by {modules[1].kind}.")
    text, saved = read_text_config(checkpoint, "classify"), read_model_config(checkpoint)
    spec = _labelled(checkpoint, text, saved)
    last = Projection(head.module, len(spec.labels), head.bias)
    return replace(spec, modes=(head.mode,), projections=(*head.hidden, last))


def _read_logit_score(checkpoint: Checkpoint, module: Module) -> PoolingSpec:
    checkpoint.fetch([module.config])
    raw = checkpoint.read_json(module.config)
    with checkpoint.blaming(module.config):
        config = msgspec.convert(raw, _LogitScore)
    text, saved = read_text_config(checkpoint, "predict"), read_model_config(checkpoint)
    spec = _labelled(checkpoint, text, saved, ("LABEL_0",))
    return replace(spec, logits=(TokenLogit(config.true_token_id, config.false_token_id),))


def _read_from_tokens(checkpoint: Checkpoint, raw: dict[str, Any]) -> PoolingSpec:
    """As vLLM runs it, so sentence-transformers' files have no say."""
    files = checkpoint.text_files()
    with checkpoint.blaming("config.json"):
        config = msgspec.convert(raw, _FromTokens)
        tokens = config.classifier_from_token
        contrasts = config.is_original_qwen3_reranker or config.method == "from_2_way_softmax"
        if not contrasts and not config.method:
            raise ConfigError(
                "classifier_from_token needs a method: 'from_2_way_softmax' to score the second "
                "token against the first, or 'no_post_processing' to make each a label."
            )
        if contrasts and len(tokens) != 2:
            raise ConfigError(f'classifier_from_token is {tokens}; give two, as in ["no", "yes"].')
        ids = _token_ids(files, tokens)
    logits = (TokenLogit(ids[1], ids[0]),) if contrasts else tuple(map(TokenLogit, ids))
    spec = _labelled(checkpoint, TextConfig(), ModelConfig(), tuple(tokens[-len(logits) :]))
    return replace(spec, logits=logits)


def _token_ids(files: dict[str, bytes], tokens: list[str]) -> list[int]:
    if "tokenizer.json" not in files:
        raise ConfigError("classifier_from_token is set, and the model has no tokenizer.")
    try:
        ids = list(map(Tokenizer.from_buffer(files["tokenizer.json"]).token_to_id, tokens))
    except ValueError as error:
        raise ConfigError(f"classifier_from_token cannot be looked up: {error}") from None
    if None in ids:
        raise ConfigError(
            f"classifier_from_token has {tokens[ids.index(None)]!r}, which is not a token of "
            "the model's vocabulary."
        )
    return cast(list[int], ids)


def _labelled(
    checkpoint: Checkpoint, text: TextConfig, saved: ModelConfig, labels: tuple[str, ...] = ()
) -> PoolingSpec:
    """A spec with labels and no head yet. One label is a score, as sentence-transformers gives it.
    Several become probabilities, as in transformers' pipeline."""
    raw = checkpoint.read_json("config.json")
    with checkpoint.blaming("config.json"):
        config = msgspec.convert(raw, _Classifier)
        labels = labels or config.labels
        if scores := len(labels) == 1:
            named = (
                saved.activation_fn
                or config.sentence_transformers.get("activation_fn")
                or config.sbert_ce_default_activation_function
            )
            finish: Finish = "sigmoid"
            activation = is_activation(str(named or "torch.nn.Sigmoid"), "Sigmoid")
        elif config.problem_type in _PROBLEMS:
            finish, activation = _PROBLEMS[config.problem_type], True
        else:
            known = ", ".join(filter(None, _PROBLEMS))
            raise ConfigError(f"problem_type is {config.problem_type!r}, and not one of {known}.")
    return PoolingSpec(
        task="score" if scores else "classify",
        modes=("lasttoken",),
        finish=finish,
        activation=activation,
        labels=labels,
        max_seq_length=text.max_seq_length or tokenizer_length(checkpoint),
    )
