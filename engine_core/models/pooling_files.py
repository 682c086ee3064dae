"""sentence-transformers' files, and the embedding that they describe.

A step that we do not run is refused, since leaving it out would give plausible, wrong vectors.
"""

from pathlib import PurePosixPath
from typing import Literal

import msgspec

from engine_core.models.checkpoint import MODULE_LIST, WEIGHTS_FILE, Checkpoint, read_json
from engine_core.models.pooling import MODES, PoolingSpec, Projection
from engine_core.models.settings import Size
from engine_core.proto.errors import ConfigError

_TEXT_CONFIG = "sentence_bert_config.json"
_OLDER_TEXT_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_MODEL_CONFIG = "config_sentence_transformers.json"
_ADAPTER_CONFIG = "adapter_config.json"

# For each use of a model: what the library calls it, and which of the model's outputs it takes.
_TASKS = {
    "embed": ("feature-extraction", "last_hidden_state"),
    "classify": ("sequence-classification", "logits"),
    "predict": ("text-generation", "logits"),
}

# The library hands these on to transformers, and most of what they can hold changes a result.
_PASSED_ON = ["model_args", "tokenizer_args", "config_args", "tokenizer_name_or_path"]
_PASSED_ON += ["model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"]
_HARMLESS = {"trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "padding_side"}
_NOT_TEMPLATE_VARIABLES = {"chat_template", "max_length", "restore_suffix", "truncation"}

# Older files have a flag for each mode.
_MODE_FLAGS = {"cls": "cls_token", "max": "max_tokens", "mean": "mean_tokens"}
_MODE_FLAGS |= {"weightedmean": "weightedmean_tokens"}


class Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """A class of another library keeps its whole name."""
        ours = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if ours else self.type

    @property
    def config(self) -> str:
        return f"{self.path}/config.json"


class _OnVector(msgspec.Struct, kw_only=True):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_OnVector):
    out_features: Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _Modes(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True


class _Modality(msgspec.Struct):
    method: Literal["forward"]
    method_output_name: str


class _Message(_Modality):
    format: Literal["flat", "structured"]


class _Modalities(msgspec.Struct):
    text: _Modality | None = None
    message: _Message | None = None


class TextConfig(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool | None = None
    transformer_task: str | None = None
    modality_config: _Modalities | None = None


class ModelConfig(msgspec.Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None
    activation_fn: str | None = None


def read_embedding(checkpoint: Checkpoint, default_mode: str) -> PoolingSpec:
    """A model without the files is pooled in the default mode, and normalized."""
    modules = read_modules(checkpoint)
    if not modules:
        return PoolingSpec(task="embed", modes=(default_mode,), activation=True)
    kinds = [module.kind for module in modules]
    normalizes = kinds[-1] == "Normalize"
    dense = modules[2 : len(modules) - normalizes]
    with checkpoint.blaming(MODULE_LIST):
        if kinds[:2] != ["Transformer", "Pooling"] or any(m.kind != "Dense" for m in dense):
            raise ConfigError(
                f"the modules are {', '.join(kinds)}. An embedding model may have Transformer, "
                "Pooling, any number of Dense, and Normalize, in that order."
            )
    files = [modules[1].config, *(module.config for module in dense)]
    files += (f"{module.path}/{WEIGHTS_FILE}" for module in dense)
    checkpoint.fetch(files, optional=[modules[-1].config])
    if normalizes:
        raw = checkpoint.read_json(modules[-1].config)
        with checkpoint.blaming(modules[-1].config):
            msgspec.convert(raw, _OnVector)
    text, saved = read_text_config(checkpoint, "embed"), read_model_config(checkpoint)
    modes, pools_prompt = _read_modes(checkpoint, modules[1])
    return PoolingSpec(
        task="embed",
        modes=modes,
        projections=tuple(_read_dense(checkpoint, module) for module in dense),
        activation=normalizes,
        max_seq_length=text.max_seq_length or tokenizer_length(checkpoint),
        dimensions=saved.truncate_dim,
        pools_prompt=pools_prompt,
    )


def read_modules(checkpoint: Checkpoint) -> list[Module]:
    """Without any Dropout, which acts only in training."""
    checkpoint.fetch([MODULE_LIST], optional=[_ADAPTER_CONFIG])
    raw = read_json(checkpoint.folder / MODULE_LIST, []) if checkpoint.has(MODULE_LIST) else []
    with checkpoint.blaming(MODULE_LIST):
        modules = msgspec.convert(raw, list[Module])
        if modules and (modules[0].kind != "Transformer" or modules[0].path):
            raise ConfigError("the first module must be a Transformer in the model's own folder.")
        for path in (module.path for module in modules[1:]):
            if PurePosixPath(path).name != path or path in ("", ".."):
                raise ConfigError(f"the path {path!r} must name a folder beside it.")
    if modules:
        checkpoint.fetch([_TEXT_CONFIG, _MODEL_CONFIG], optional=_OLDER_TEXT_CONFIGS)
        if checkpoint.has(_ADAPTER_CONFIG):
            raise ConfigError(
                f"Cannot run {checkpoint.name!r}: sentence-transformers would apply the adapter "
                f"that its {_ADAPTER_CONFIG} describes. Merge the adapter into the weights."
            )
    return [module for module in modules if module.kind != "Dropout"]


def _read_modes(checkpoint: Checkpoint, module: Module) -> tuple[tuple[str, ...], bool]:
    """And whether the tokens of a prompt are pooled with those of the text."""
    raw = checkpoint.read_json(module.config)
    with checkpoint.blaming(module.config):
        if not raw:
            raise ConfigError(f"{MODULE_LIST} names this file, and it is missing or empty.")
        config = msgspec.convert(raw, _Modes)
        named = config.pooling_mode
        flagged = [mode for mode in MODES if raw.get(f"pooling_mode_{_MODE_FLAGS.get(mode, mode)}")]
        modes = (named,) if isinstance(named, str) else tuple(named or flagged or ["mean"])
        if unknown := set(modes) - MODES.keys():
            raise ConfigError(
                f"pooling_mode is {min(unknown)!r}; the supported ones are {', '.join(MODES)}."
            )
    return modes, config.include_prompt


def _read_dense(checkpoint: Checkpoint, module: Module) -> Projection:
    raw = checkpoint.read_json(module.config)
    with checkpoint.blaming(module.config):
        dense = msgspec.convert(raw, _Dense)
        if dense.use_residual:
            raise ConfigError("use_residual is not supported.")
        tanh = is_activation(dense.activation_function, "Tanh")
    if checkpoint.with_weights and not (checkpoint.folder / module.path / WEIGHTS_FILE).exists():
        raise ConfigError(
            f"The model {checkpoint.name!r} has no {module.path}/{WEIGHTS_FILE}. Pickled weights "
            "are not read, since that can run code: save the model again, as safetensors."
        )
    activation: Literal["tanh"] | None = "tanh" if tanh else None
    return Projection(
        f"{module.path}.linear", dense.out_features, dense.bias, activation, own_folder=module.path
    )


def read_text_config(checkpoint: Checkpoint, task: str) -> TextConfig:
    """The Transformer module's settings. A frontend acts on those that change a text."""
    names = (name for name in (_TEXT_CONFIG, *_OLDER_TEXT_CONFIGS) if checkpoint.read_json(name))
    name = next(names, _TEXT_CONFIG)
    raw, (own_task, own_output) = checkpoint.read_json(name), _TASKS[task]
    with checkpoint.blaming(name):
        text = msgspec.convert(raw, TextConfig)
        if text.do_lower_case and name != _TEXT_CONFIG:
            raise ConfigError(f"do_lower_case is set. Rename the file to {_TEXT_CONFIG}.")
        if text.transformer_task not in (None, own_task):
            raise ConfigError(f"transformer_task is {text.transformer_task!r}, not {own_task!r}.")
        if modalities := text.modality_config:
            used = modalities.message or modalities.text
            if (output := used and used.method_output_name) != own_output:
                raise ConfigError(f"modality_config takes {output!r} for text, not {own_output!r}.")
        for key in _PASSED_ON:
            if changed := _changed_settings(raw.get(key)):
                raise ConfigError(f"{key} sets {changed[0]}, which is not supported.")
    return text


def _changed_settings(settings: object) -> list[str]:
    """Those that would change a result, but for a chat template's variables, which we pass on."""
    if not isinstance(settings, dict):
        return [repr(settings)] if settings else []
    changed = settings.keys() - _HARMLESS
    if isinstance(variables := settings.get("chat_template"), dict):
        changed = changed - {"chat_template"} | variables.keys() & _NOT_TEMPLATE_VARIABLES
    return sorted(changed)


def read_model_config(checkpoint: Checkpoint) -> ModelConfig:
    raw = checkpoint.read_json(_MODEL_CONFIG)
    with checkpoint.blaming(_MODEL_CONFIG):
        saved = msgspec.convert(raw, ModelConfig)
        # The library knows two names that a file need not list.
        if saved.default_prompt_name not in (None, "query", "document", *(saved.prompts or ())):
            raise ConfigError(
                f"default_prompt_name {saved.default_prompt_name!r} is not in prompts."
            )
    return saved


def tokenizer_length(checkpoint: Checkpoint) -> int | None:
    """Newer versions of the library leave the length to the tokenizer's config."""
    limit = checkpoint.read_json("tokenizer_config.json").get("model_max_length")
    return limit if isinstance(limit, int) and limit > 0 else None


def is_activation(activation: str, name: str) -> bool:
    """Whether torch's class of that name is meant. The only other choice is none."""
    if not activation.startswith("torch.") or activation.split(".")[-1] not in (name, "Identity"):
        raise ConfigError(
            f"the activation is {activation!r}; it must be torch's {name} or Identity."
        )
    return activation.endswith(name)
