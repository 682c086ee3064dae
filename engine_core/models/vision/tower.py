"""Checks features and runs an encoder on them, one at a time, so that no batch can change a result.

The arithmetic is torch's, on the backend's device: float32 on a CPU, the checkpoint's on a GPU.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from transformers.initialization import no_init_weights

from engine_core.backends.batch import Ints
from engine_core.backends.host import processor_name
from engine_core.backends.interface import Backend, HostArray
from engine_core.backends.torch_memory import TorchMemory
from engine_core.models import loader
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import EncodedImage
from engine_core.models.sources import open_source
from engine_core.models.tensor_sources import DummyTensor
from engine_core.models.torch_bridge import Bridge
from engine_core.models.vision.encoder import Encoder
from engine_core.models.vision.encoding import Pass, Slice, slices_of
from engine_core.models.weights import Slot
from engine_core.proto import checks
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError, InvalidRequestError
from engine_core.proto.multimodal import MultiModalFeature, image_settings

# Well below what one core of a CPU does, so that an image which passes ends within step_timeout.
_FLOPS_PER_THREAD = 15e9
# The most patches in a slice. With fewer, a CPU spends much of its time fetching weights.
_CPU_SLICE_ROWS, _GPU_SLICE_ROWS = 256, 16_384
_LARGEST_PIXEL_VALUE = 1000


class Tower:
    def __init__(
        self,
        kind: Callable[[dict[str, Any]], Encoder],
        prefixes: tuple[str, ...],
        checkpoint: Checkpoint,
        config: EngineConfig,
        backend: Backend[Any],
    ) -> None:
        self._bridge = Bridge(backend)
        self.prefixes, device = prefixes, self._bridge.device
        on_cpu = device.type == "cpu"
        # torch's libraries divide their sums by the processor's caches and the number of threads.
        machine = f", {processor_name()}, {backend.threads} threads" if on_cpu else ""
        self.arithmetic = self._bridge.arithmetic + machine
        self.weight_memory = TorchMemory(
            lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device),
            on_host=on_cpu,
        )
        declared = checkpoint.read_json("config.json")
        try:
            with no_init_weights():
                self._encoder = kind(declared).eval()
            levels = _pixel_levels(checkpoint, self._encoder)
        except ConfigError:
            raise
        except Exception as error:  # transformers' checks raise types of their own
            message = f"Cannot build the vision tower of {checkpoint.name!r}: {error}"
            raise ConfigError(message) from None
        self._dtype = self._load(checkpoint, config)
        settings = json.dumps(declared["vision_config"], sort_keys=True)
        self.weights_digest = f"{self.digests} {levels[[0, -1]].tolist()} {settings}"
        self._levels = torch.from_numpy(levels).to(device)
        self._slice_rows = _CPU_SLICE_ROWS if on_cpu else _GPU_SLICE_ROWS
        self._work = lru_cache(64)(self._count_work)
        flops = _FLOPS_PER_THREAD * backend.threads * config.step_timeout
        bounded = on_cpu and self._encoder.size_option
        self._most_tokens = _tokens_within(self._encoder, flops) if bounded else None

    def check(self, feature: MultiModalFeature) -> None:
        encoder, arrays = self._encoder, _arrays(feature)
        height, width = self._size(feature)
        layouts = {name: (array.dtype, array.shape) for name, array in feature.data.items()}
        known = (
            {"pixels": ("uint8", (height, width, 3))},
            encoder.processed_layouts(height, width),
        )
        if layouts not in known or not encoder.takes(height, width):
            others = f" or one image's {' and '.join(known[1])} from transformers' processor,"
            raise InvalidRequestError(
                f"The data of mm_features must be 'pixels', uint8 [height, width, 3] and "
                f"{encoder.pixel_rule},{others if known[1] else ''} but got {str(layouts)[:300]}.",
                "mm_features",
            )
        if feature.length != (length := self.runs(feature)[-1].stop):
            wanted = f"of length {length} for {width} by {height} pixels"
            checks.refuse("mm_features", wanted, feature.length)
        if "pixel_values" in arrays:
            largest = float(np.abs(arrays["pixel_values"]).max())
            if not largest <= _LARGEST_PIXEL_VALUE:  # which NaN fails too
                checks.refuse("mm_features", "normalized pixel_values", largest)
        if (most := self._most_tokens) is not None and math.prod(self._grid(feature)) > most:
            raise InvalidRequestError(
                f"Encoding an image of {length} tokens could outlast step_timeout on this CPU, "
                f"which allows {most}. Set {encoder.size_option} in mm_processor_kwargs to "
                f"{encoder.size_value(most)} or less, or raise step_timeout.",
                "mm_features",
            )

    def runs(self, feature: MultiModalFeature) -> list[range]:
        rows, columns = self._grid(feature)
        if not self._encoder.breaks_lines:
            return [range(rows * columns)]
        return [range(at, at + columns) for at in range(0, rows * (columns + 1), columns + 1)]

    def work(self, feature: MultiModalFeature) -> Sequence[float]:
        return self._work(math.prod(self._grid(feature)))

    def encode(self, feature: MultiModalFeature) -> Iterator[EncodedImage[Any] | None]:
        bridge, (rows, columns), merge = self._bridge, self._grid(feature), self._encoder.merge
        running = partial(bridge.running, between_kernels=False)  # never held across a yield
        with running():
            image = Pass(self._encoder, self._values(feature), rows * merge, columns * merge)
        for each in self._slices(rows * columns):
            with running():
                image.run(each.stage, each.rows)
                outputs = [bridge.lend(output) for output in image.outputs]
            yield EncodedImage(outputs[0], outputs[1:]) if outputs else None

    def rope_positions(self, num_tokens: int, features: Sequence[MultiModalFeature]) -> Ints | None:
        """An image's tokens share a time, and count rows and columns from it. The text after the
        image goes on from the highest of those."""
        if not features or not self._encoder.multimodal_rope:
            return None
        positions = np.arange(num_tokens, dtype=np.int32).repeat(3).reshape(-1, 3)
        for feature in features:
            grid, start, end = self._grid(feature), feature.offset, feature.offset + feature.length
            cells = np.indices((1, *grid), np.int32).reshape(3, -1).T
            positions[start:end] = positions[start] + cells
            positions[end:] -= feature.length - max(grid)
        return positions

    def _slices(self, tokens: int) -> list[Slice]:
        return slices_of(self._encoder, tokens * self._encoder.merge**2, self._slice_rows)

    def _count_work(self, tokens: int) -> list[float]:
        return list(accumulate((each.flops for each in self._slices(tokens)), initial=0.0))

    def _values(self, feature: MultiModalFeature) -> torch.Tensor:
        arrays, device = _arrays(feature), self._bridge.device
        if "pixels" not in arrays:
            return torch.tensor(arrays["pixel_values"], device=device).to(self._dtype)
        pixels = torch.tensor(arrays["pixels"], device=device)
        levels = self._levels[pixels.int(), torch.arange(3, device=device)]
        return self._encoder.arrange(levels).to(self._dtype)

    def _size(self, feature: MultiModalFeature) -> tuple[int, int]:
        if "pixels" not in feature.data:
            return self._encoder.processed_size(_arrays(feature))
        height, width, *_ = *feature.data["pixels"].shape, 0, 0
        return height, width

    def _grid(self, feature: MultiModalFeature) -> tuple[int, int]:
        height, width = self._size(feature)
        return height // self._encoder.token_side, width // self._encoder.token_side

    def _load(self, checkpoint: Checkpoint, config: EngineConfig) -> torch.dtype:
        weights = self._encoder.state_dict(prefix="model.", keep_vars=True)
        slots = {name: Slot(tuple(w.shape), partial(_write, w)) for name, w in weights.items()}
        self.slots = slots
        self.dummies = {name: DummyTensor(name, slots[name].shape, "bfloat16") for name in slots}
        self.aliases = {other: name for name in slots for other in _other_spellings(name)}
        tensors: dict[str, Any] = self.dummies
        if config.load_format != "dummy":
            tensors = {
                self.aliases.get(name, name): tensor
                for name, tensor in open_source(checkpoint).tensors.items()
                if name.startswith(self.prefixes)
            }
            loader.check(checkpoint, slots, tensors)
        device, stored_dtypes = self._bridge.device, {each.encoding for each in tensors.values()}
        dtype = torch.float32
        if device.type != "cpu" and len(stored_dtypes) == 1:
            dtype = getattr(torch, stored_dtypes.pop() if config.dtype == "auto" else config.dtype)
        for weight in weights.values():  # what is not stored, such as rope's, stays float32
            weight.data = torch.empty(weight.shape, dtype=dtype, device=device)
            self.weight_memory.adopt(weight)
        self._encoder.to(device)
        with self._bridge.running(between_kernels=True):
            self.digests = loader.fill(slots, tensors)
        return dtype


def _other_spellings(name: str) -> set[str]:
    """The hub's Gemma 3 and Mistral 3 have the names of an older transformers."""
    longer = name.replace("vision_tower.", "vision_tower.vision_model.")
    return {longer, longer.removeprefix("model."), name.removeprefix("model.")} - {name}


def _write(weight: torch.Tensor, first: int, rows: HostArray) -> None:
    values = torch.from_numpy(rows.astype(np.float32))
    whole = weight.data if weight.dim() else weight.data[None]
    whole[first : first + len(rows)] = values


def _arrays(feature: MultiModalFeature) -> dict[str, HostArray]:
    return {
        name: np.frombuffer(array.content, array.dtype).reshape(array.shape)
        for name, array in feature.data.items()
    }


def _pixel_levels(checkpoint: Checkpoint, encoder: Encoder) -> HostArray:
    """[256, 3]: what each byte of each channel becomes, rounded as transformers' processors do."""
    paths = (checkpoint.folder / f"{name}_config.json" for name in ("preprocessor", "processor"))
    settings = image_settings({path.name: path.read_bytes() for path in paths if path.exists()})
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    levels: HostArray = (np.arange(256.0).repeat(3).reshape(256, 3) * scale).astype(np.float32)
    if settings.get("do_normalize", True):
        levels -= np.array(settings.get("image_mean", encoder.default_mean), np.float32)
        levels /= np.array(settings.get("image_std", encoder.default_std), np.float32)
    return levels


def _tokens_within(encoder: Encoder, flops: float) -> int:
    """The largest image that takes no more. Attention grows with the square of its patches."""
    linear = 2 * sum(weight.numel() for weight in encoder.parameters())
    square = 4 * encoder.settings.num_hidden_layers * encoder.settings.hidden_size
    patches = (math.sqrt(linear**2 + 4 * square * flops) - linear) / (2 * square)
    return int(patches) // encoder.merge**2
