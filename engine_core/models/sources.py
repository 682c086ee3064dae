"""Opens the weight source of a checkpoint, whichever container it is in."""

from engine_core.models.checkpoint import Checkpoint
from engine_core.models.quantized.source import open_quantized
from engine_core.models.tensor_sources import WeightSource, list_tensors


def open_source(checkpoint: Checkpoint) -> WeightSource:
    if recipe := checkpoint.read_recipe():
        return open_quantized(checkpoint, recipe)
    files = tuple(checkpoint.folder / name for name in checkpoint.weight_files())
    return WeightSource({**list_tensors(checkpoint)}, files)
