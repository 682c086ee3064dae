"""Opens the weight source of a checkpoint, whichever container it is in."""

from engine_core.models.checkpoint import Checkpoint
from engine_core.models.tensor_sources import WeightSource, list_tensors


def open_source(checkpoint: Checkpoint) -> WeightSource:
    if checkpoint.container == "gguf":  # only then, since importing the gguf package takes 0.1 s
        from engine_core.models.gguf.checkpoint import GgufCheckpoint
        from engine_core.models.gguf.source import open_gguf_source

        assert isinstance(checkpoint, GgufCheckpoint)
        return open_gguf_source(checkpoint.file)
    if recipe := checkpoint.read_recipe():
        from engine_core.models.quantized.source import open_quantized

        return open_quantized(checkpoint, recipe)
    files = tuple(checkpoint.folder / name for name in checkpoint.weight_files())
    return WeightSource({**list_tensors(checkpoint)}, files)
