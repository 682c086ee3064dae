"""LoRA adapters as PEFT saves them: read, checked against one model, and put in its slots.

Whatever PEFT would do beyond adding low-rank products to linear layers is refused. A tensor is left
out only if it can change no result: it is for a part that never runs, it makes an update of zero,
or it is a copy of one of the model's own weights, as PEFT saves of the embeddings and the head.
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

from engine_core.backends.interface import DTYPES, LowRank, widened
from engine_core.models import hub
from engine_core.models.checkpoint import read_json
from engine_core.models.interface import Adapter
from engine_core.models.tensor_sources import StoredTensor, list_file
from engine_core.models.weight_table import WeightTable
from engine_core.models.weights import Target
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError, InvalidRequestError

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_FACTOR_NAME = re.compile(
    r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))"
)
_MERGE = "Merge it into its model with PEFT's merge_and_unload, and run that model."

_UNSUPPORTED = {
    "use_dora": "DoRA",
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
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")

_Rank = Annotated[int, msgspec.Meta(ge=1)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_Factors = dict[str, StoredTensor]  # under "A" and "B"
_Copies = list[tuple[str, StoredTensor]]  # each with the name of the model's own weight


class _Config(msgspec.Struct):
    peft_type: str = "LORA"
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, _Alpha] | None = None
    init_lora_weights: bool | str | None = True


class LoraAdapters:
    def __init__(
        self,
        targets: Mapping[str, Target],
        table: WeightTable,
        max_rank: int,
        optional: tuple[str, ...] = (),
        download_dir: str | None = None,
    ) -> None:
        """`optional` are the prefixes of a tower without which the model is still of use."""
        self._targets, self._table, self._max_rank = targets, table, max_rank
        self._optional = optional
        self._download_dir = download_dir

    def read(self, path: str) -> Adapter:
        try:
            folder = find_adapter(path, self._download_dir)
            config, tensors = _read_config(folder), list_file(folder / _WEIGHTS)
            of_tower = [each for each in tensors if self._is_optional(each)]
            text_only = self._changes_tower(of_tower)
            factors, copies = self._sort([each for each in tensors if not self._is_optional(each)])
            updates = self._read_updates(config, factors)
            _check_unchanged(self._table, copies)
            if not updates:
                which = " for any part of the model that runs" if tensors else ""
                raise ConfigError(f"It holds no weights{which}.")
        except ConfigError as error:
            message = f"Cannot load the adapter {path!r}. {error}"
            raise InvalidRequestError(message, "lora_path") from None
        digest = hashlib.sha256()
        for module, (_, down, up, scale) in sorted(updates.items()):
            digest.update(f"{module} {scale} {down.dtype} {down.shape} {up.dtype}".encode())
            digest.update(down.view("u1").data)
            digest.update(up.view("u1").data)
        return Adapter(digest.hexdigest(), updates, text_only)

    def install(self, slot: int, adapter: Adapter) -> None:
        each: dict[int, list[LowRank]] = defaultdict(list)
        for module, target in self._targets.items():
            if update := adapter.updates.get(module):
                each[id(target.matrix)].append(update)
        for target in self._targets.values():
            if target.first_output == 0:  # once for each matrix, so that the old adapter goes
                target.matrix.adapt(slot, each[id(target.matrix)])

    def _is_optional(self, tensor: StoredTensor) -> bool:
        return tensor.name.removeprefix(_PREFIX).startswith(self._optional)

    def _changes_tower(self, tensors: list[StoredTensor]) -> bool:
        factors, copies = self._sort(tensors)
        try:
            for module, pair in factors.items():
                self._check_untrained(module, pair)
            _check_unchanged(self._table, copies)
        except ConfigError:
            return True
        return False

    def _sort(self, tensors: list[StoredTensor]) -> tuple[dict[str, _Factors], _Copies]:
        """Each module's factors, and the rest. It drops what is for a part that never runs."""
        factors: dict[str, _Factors] = defaultdict(dict)
        copies: _Copies = []
        for tensor in tensors:
            name = tensor.name.removeprefix(_PREFIX)
            if match := _FACTOR_NAME.fullmatch(name):
                if self._table.slot_name(f"{match['module']}.weight"):
                    factors[match["module"]][match["linear"] or match["embedding"]] = tensor
            elif slot := self._table.slot_name(name.replace(".base_layer.", ".")):
                copies.append((slot, tensor))
        return factors, copies

    def _read_updates(self, config: _Config, factors: dict[str, _Factors]) -> dict[str, LowRank]:
        ranks, alphas = _Patterns(config.rank_pattern), _Patterns(config.alpha_pattern)
        updates = {}
        for stored, pair in factors.items():
            module, rank = self._table.naming.rename(stored), int(ranks.get(stored, config.r))
            if (target := self._targets.get(module)) is None:
                self._check_untrained(stored, pair)
                continue
            self._check(stored, target, pair, rank)
            down, up = pair["A"].read(), pair["B"].read()
            if not (np.isfinite(down).all() and np.isfinite(up).all()):
                raise ConfigError(f"Its weights for {stored} hold NaN or infinity.")
            alpha = alphas.get(stored, config.lora_alpha)
            scale = alpha / (math.sqrt(rank) if config.use_rslora else rank)
            updates[module] = LowRank(target.first_output, down, up, scale)
        return updates

    def _check_untrained(self, module: str, pair: _Factors) -> None:
        """One factor starts at zero. A tower's stays so when training shows it no image."""
        matrices = (each for each in pair.values() if len(each.shape) == 2 and all(each.shape))
        if any(not each.read().any() for each in matrices):
            return
        if module.startswith(self._table.own_prefixes):
            cause = "which is in the vision tower, and only the text model can be adapted"
        elif any(".lora_embedding_" in each.name for each in pair.values()):
            cause = "and embeddings cannot be adapted"
        else:
            cause = (
                "which is not among the linear layers of this model's mixers, dense MLPs and head. "
                "It is for another model, or it adapts experts, a router or a classifier"
            )
        raise ConfigError(f"It changes {module}, {cause}. {_MERGE}")

    def _check(self, module: str, target: Target, pair: _Factors, rank: int) -> None:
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


def open_adapters(
    config: EngineConfig,
    targets: Mapping[str, Target],
    table: WeightTable,
    optional: tuple[str, ...] = (),
) -> LoraAdapters | None:
    if not config.enable_lora:
        return None
    return LoraAdapters(targets, table, config.max_lora_rank, optional, config.download_dir)


def _check_unchanged(table: WeightTable, copies: _Copies) -> None:
    """Against the launched checkpoint, since a backend's own weights may be quantized."""
    originals = dict(table.place_checkpoint(table.origin)) if copies else {}
    for slot, copy in copies:
        if (original := originals.get(slot)) is None:
            raise ConfigError(
                f"It holds {copy.name}, which is no linear layer's LoRA "
                "and no weight of this model."
            )
        if copy.shape != original.shape:
            raise ConfigError(
                f"Its {copy.name} is {list(copy.shape)}, and the model's is "
                f"{list(original.shape)}. It is for another model, or tokens were added or "
                f"removed for it. {_MERGE}"
            )
        if launched := table.quantized.get(slot):
            raise ConfigError(
                f"It holds {copy.name}, which cannot be compared with the model's, since that is "
                f"{launched.stored_type}. If it was not trained, save the adapter again with "
                "save_embedding_layers=False."
            )
        dtype = DTYPES[copy.encoding]  # first, since it refuses a type that cannot be read
        for (_, ours), (_, theirs) in zip(copy.runs(), original.runs(), strict=True):
            rows, own = widened(ours), widened(theirs)
            # A trainer may have loaded the model in any type, and then widened it.
            with np.errstate(over="ignore"):
                roundings = (own.astype(each).astype(dtype) for each in (dtype, *DTYPES.values()))
                if not any(np.array_equal(rows, rounded) for rounded in roundings):
                    raise ConfigError(
                        f"Its {copy.name} differs from the model's, and an adapter cannot replace "
                        f"a weight. It is for another model, or that weight was trained. {_MERGE}"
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


def find_adapter(path: str, cache_dir: str | None = None) -> Path:
    def check(folder: Path) -> Path:
        if not (folder / _CONFIG).is_file() and (inner := sorted(folder.glob(f"*/{_CONFIG}"))):
            raise ConfigError(
                f"It has no {_CONFIG}. PEFT saves a named adapter in a folder of its own: "
                f"give one such as {inner[0].parent}."
            )
        for name in (_CONFIG, _WEIGHTS):
            if not (folder / name).is_file():
                raise ConfigError(
                    f"It has no {name}. It must be saved by PEFT, with its weights as safetensors."
                )
        return folder

    if folder := hub.local_folder("adapter", path):
        return check(folder)
    return hub.gather(
        "adapter", path, None, lambda download: check(download([_CONFIG, _WEIGHTS])), cache_dir
    )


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
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise ConfigError(
            f"Its init_lora_weights is {config.init_lora_weights!r}, which changes the base "
            "model's weights. Have PEFT convert it to plain LoRA when it saves."
        )
    return config
