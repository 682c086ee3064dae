"""Turns each quantized module's several stored tensors into one logical `weight`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from engine_core.models.checkpoint import Checkpoint
from engine_core.models.quantized.input_major import take_awq, take_gptq
from engine_core.models.quantized.output_major import (
    take_fp8_shards,
    take_fp8_stack,
    take_matrix,
    take_mxfp4_stack,
)
from engine_core.models.quantized.recipe import SETTINGS_FILES, Recipe
from engine_core.models.quantized.stored import FLOATS, Module, QuantizedTensor
from engine_core.models.tensor_sources import SourceTensor, StoredTensor, WeightSource, list_tensors
from engine_core.proto.errors import ConfigError

# These say how to round activations, keys and values, all of which stay more precise here.
_UNNEEDED = re.compile(
    r"\.(input|output|act|q|k|v|kv|prob)_(scale|global_scale|zero_point)$"
    r"|[._]activation_scale$|_proj\.[kv]_bias$"
)


@dataclass(frozen=True)
class _PackedBias(StoredTensor):
    """AutoGPTQ gives every module a bias, which is zero if the model has none."""

    def is_filler(self) -> bool:
        return not self.read().any()


def open_quantized(checkpoint: Checkpoint, recipe: Recipe) -> WeightSource:
    stored = list_tensors(checkpoint)
    left = {name: tensor for name, tensor in stored.items() if not _UNNEEDED.search(name)}
    tensors: dict[str, SourceTensor] = {}
    try:
        joined = [each for name in list(left) if name in left for each in _take(name, left, recipe)]
        for tensor in (*_order_experts_alike(joined), *left.values()):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ConfigError(f"{tensor.name} is stored both quantized and not.")
    except ConfigError as error:
        raise ConfigError(f"Cannot run {checkpoint.name!r}. {error}") from None
    names = (*checkpoint.weight_files(), *SETTINGS_FILES)
    files = tuple(path for name in names if (path := checkpoint.folder / name).exists())
    # A copy that was converted to 16 bits often keeps its old config.
    return WeightSource(tensors, files, recipe.method if joined else None)


def _take(name: str, left: dict[str, StoredTensor], recipe: Recipe) -> Iterator[SourceTensor]:
    """If the named tensor holds codes: what it stands for, with the others that go with it."""
    tensor, suffix = left[name], name.rpartition(".")[2]
    module = Module(name.removesuffix(suffix), left, recipe)
    is_plain = tensor.stored_dtype in FLOATS
    table = Module(name.rpartition("shard_")[0], left, recipe)
    if table.prefix and suffix == "weight" and not is_plain and "weight_scale" in table:
        yield from take_fp8_shards(table)
    elif recipe.packing != "rows":
        if suffix in ("qweight", "qzeros"):
            yield take_awq(module) if recipe.packing == "awq" else take_gptq(module)
            if "bias" in module:
                yield _PackedBias(**vars(module.take("bias", FLOATS)))
    elif suffix == "weight_packed" or (suffix == "weight" and not is_plain):
        yield take_matrix(module, suffix)
    elif suffix == "weight" and ("weight_scale" in module or "weight_scale_inv" in module):
        module.refuse(f"{name} has scales, but its type is {tensor.stored_dtype}")
    elif suffix.endswith("_proj") and not is_plain:
        yield take_fp8_stack(Module(name, left, recipe))
    elif suffix.endswith("_proj_blocks"):
        yield from take_mxfp4_stack(Module(name.removesuffix("_blocks"), left, recipe))


def _order_experts_alike(tensors: list[SourceTensor]) -> list[SourceTensor]:
    """A layer's experts share a format, and one that saw no calibration data has no order."""

    def role(tensor: SourceTensor) -> str:
        return re.sub(r"(?<=experts\.)\d+", "", tensor.name)

    ordered = {role(each) for each in tensors if isinstance(each, QuantizedTensor) and each.groups}
    return [
        replace(each, format=replace(each.format, ordered=True))
        if ordered and isinstance(each, QuantizedTensor) and role(each) in ordered
        else each
        for each in tensors
    ]
