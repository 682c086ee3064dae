"""LoRA adapters as PEFT saves them: read, checked against one model, and put in its slots.

Whatever PEFT would do beyond adding low-rank products to linear layers is refused.
"""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from engine_core.backends.interface import LowRank
from engine_core.models import hub
from engine_core.models.checkpoint import read_json
from engine_core.models.interface import Adapter
from engine_core.models.naming import Naming
from engine_core.models.tensor_sources import StoredTensor, list_file
from engine_core.models.weight_table import WeightTable
from engine_core.models.weights import Target
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError, InvalidRequestError

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")

_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "training embeddings",
    "target_parameters": "adapting experts or other bare parameters",
    "lora_bias": "a bias on the update",
    "layer_replication": "repeating layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "routing among adapters",
    "kasa_config": "KaSA",
}

# The other ways to initialize one also change the base model's weights.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")

_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]


class _Config(msgspec.Struct):
    peft_type: str = "LORA"
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    bias: str = "none"
    init_lora_weights: bool | str | None = True


def open_adapters(
    config: EngineConfig, targets: Mapping[str, Target], table: WeightTable
) -> "LoraAdapters | None":
    return LoraAdapters(targets, table.naming, config.max_lora_rank) if config.enable_lora else None


class LoraAdapters:
    def __init__(self, targets: Mapping[str, Target], naming: Naming, max_rank: int) -> None:
        self._targets, self._naming, self._max_rank = targets, naming, max_rank

    def read(self, path: str) -> Adapter:
        try:
            folder = find_adapter(path)
            updates = self._read_updates(_read_config(folder), list_file(folder / _WEIGHTS))
        except ConfigError as error:
            message = f"Cannot load the adapter {path!r}. {error}"
            raise InvalidRequestError(message, "lora_path") from None
        digest = hashlib.sha256()
        for module, (_, down, up, scale) in sorted(updates.items()):
            digest.update(f"{module} {scale} {down.dtype} {down.shape} {up.dtype}".encode())
            digest.update(down.view("u1").data)
            digest.update(up.view("u1").data)
        return Adapter(digest.hexdigest(), updates)

    def install(self, slot: int, adapter: Adapter) -> None:
        each: dict[int, list[LowRank]] = defaultdict(list)
        for module, target in self._targets.items():
            if update := adapter.updates.get(module):
                each[id(target.matrix)].append(update)
        for target in self._targets.values():
            if target.first_output == 0:  # once for each matrix, so that the old adapter goes
                target.matrix.adapt(slot, each[id(target.matrix)])

    def _read_updates(self, config: _Config, tensors: list[StoredTensor]) -> dict[str, LowRank]:
        halves: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for tensor in tensors:
            if not (match := _TENSOR_NAME.fullmatch(tensor.name)):
                raise ConfigError(f"It holds {tensor.name}, which is no linear layer's LoRA.")
            halves[match[1]][match[2]] = tensor
        if not halves:
            raise ConfigError("It holds no weights.")
        ranks, alphas = _Patterns(config.rank_pattern), _Patterns(config.alpha_pattern)
        updates = {}
        for stored, pair in halves.items():
            module, rank = self._naming.rename(stored), int(ranks.get(stored, config.r))
            self._check(stored, self._targets.get(module), pair, rank)
            down, up = pair["A"].read(), pair["B"].read()
            if not (np.isfinite(down).all() and np.isfinite(up).all()):
                raise ConfigError(f"Its weights for {stored} hold NaN or infinity.")
            alpha = alphas.get(stored, config.lora_alpha)
            scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
            updates[module] = LowRank(self._targets[module].first_output, down, up, scale)
        return updates

    def _check(
        self, module: str, target: Target | None, pair: dict[str, StoredTensor], rank: int
    ) -> None:
        if target is None:
            raise ConfigError(
                f"It changes {module}, which is not among this model's attention and dense MLP "
                "layers. It is for another model, or it adapts the head, a tower or experts."
            )
        if rank > self._max_rank:
            raise ConfigError(
                f"Its rank for {module} is {rank}, and max_lora_rank is {self._max_rank}. "
                "Raise --max-lora-rank."
            )
        for half, shape in (("A", (rank, target.inputs)), ("B", (target.outputs, rank))):
            if half not in pair:
                raise ConfigError(f"It lacks lora_{half} for {module}.")
            if pair[half].shape != shape:
                raise ConfigError(
                    f"Its lora_{half} for {module} is {list(pair[half].shape)}, where this model "
                    f"and rank {rank} need {list(shape)}. Is it for another base model?"
                )


class _Patterns:
    """PEFT's overrides: the first regular expression that matches the end of a module's name."""

    def __init__(self, values: Mapping[str, float] | None) -> None:
        try:
            self._values = [(re.compile(rf"(.*\.)?({k})$"), v) for k, v in (values or {}).items()]
        except (re.error, RecursionError, OverflowError) as error:
            raise ConfigError(f"A key of rank_pattern or alpha_pattern is bad: {error}.") from None

    def get(self, module: str, default: float) -> float:
        return next((value for key, value in self._values if key.match(module)), default)


def find_adapter(path: str) -> Path:
    def check(folder: Path) -> Path:
        for name in (_CONFIG, _WEIGHTS):
            if not (folder / name).is_file():
                raise ConfigError(
                    f"It has no {name}. It must be saved by PEFT, with its weights as safetensors."
                )
        return folder

    if folder := hub.local_folder("adapter", path):
        return check(folder)
    return hub.gather("adapter", path, None, lambda download: check(download([_CONFIG, _WEIGHTS])))


def _read_config(folder: Path) -> _Config:
    raw: dict[str, Any] = read_json(folder / _CONFIG, {})
    try:
        config = msgspec.convert(raw, _Config)
    except msgspec.ValidationError as error:
        raise ConfigError(f"In its {_CONFIG}: {error}".replace("$.", "")) from None
    if config.peft_type != "LORA":
        raise ConfigError(f"Its peft_type is {config.peft_type!r}, and only 'LORA' is supported.")
    for setting, meaning in _UNSUPPORTED.items():
        if raw.get(setting):
            raise ConfigError(f"It sets {setting}, and {meaning} is not supported.")
    if config.bias != "none":
        raise ConfigError(f"Its bias is {config.bias!r}, and trained biases are not supported.")
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise ConfigError(
            f"Its init_lora_weights is {config.init_lora_weights!r}, which changes the base "
            "model's weights. Have PEFT convert it to plain LoRA when it saves."
        )
    return config
