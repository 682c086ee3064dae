"""Chooses the format in which each matrix is held, from its tensor's encoding and the options.

Weights that a checkpoint has quantized keep their values: they stay packed, or are widened to
float32. Only weights that it holds as floats are ever rounded: as an option asks, or by default
from 16 bits to the backend's fast format, unless they have outliers.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from engine_core.backends.interface import Backend, Encoding, HostArray
from engine_core.models.tensor_sources import STORED_DTYPES, SourceTensor, WeightSource
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError


class _Rounding(NamedTuple):
    """A format to which floats can be rounded as they load."""

    bits: float  # of a weight, with its share of the scales
    largest: float | None = None  # that it can hold
    # If `--quantization` may name it, the format of the embedding and the head. An error in the
    # head goes straight into a logit, so it keeps at least 8 bits.
    vocabulary: str | None = None


ROUNDINGS = {
    "float32": _Rounding(32),
    "bfloat16": _Rounding(16),
    "float16": _Rounding(16, 65504.0),
    "int12": _Rounding(12.25),
    "int8": _Rounding(8.25, 1e30, vocabulary="int8"),
    "int5": _Rounding(5.5, 1e4),
    "int4": _Rounding(4.5, 1e4, vocabulary="int8"),
}

# For their size, errors in these and in the last layer cost most. `int4` gives them a fifth bit.
_SENSITIVE_ROLES = ("key", "value", "kv_down")

Use = Literal["layer", "vocabulary", "transposed", "projection", "small"]
"""What a matrix is for.

    use         16-bit floats  floats, with --quantization  quantized in the checkpoint
    layer       fast           quantized                    packed
    vocabulary  fast           8 bits                       packed
    transposed  fast           8 bits                       widened, since its runs cross its rows
    projection  exact          floats                       packed
    small       exact          floats                       widened, so its inputs are not rounded
"""


class Quantization(NamedTuple):
    """How a model's weights are quantized, whether by its checkpoint or as they load."""

    name: str  # as `--quantization` gives it
    bits: float  # of a weight, on average


@dataclass(frozen=True)
class Formats:
    dtype: str
    quantization: str | None = None  # of floats
    # The tensors of a checkpoint that mixes types, as GGUF and quantized ones do. Each keeps its
    # own type, except that `dtype` stands for the commonest type of floats, `replaced`.
    stored: Mapping[str, SourceTensor] = field(default_factory=dict)
    replaced: str = ""
    last_layer: str | None = None  # how the names of its modules begin
    packs: Callable[[Encoding], bool] = lambda _: True  # as the backend's
    fast: str | None = None  # for 16-bit floats, if they need not be exact
    outliers: Collection[str] = ()  # the tensors that it would serve badly

    @classmethod
    def mixed(
        cls, config: EngineConfig, tensors: Mapping[str, SourceTensor], backend: Backend[Any]
    ) -> Self:
        floats: Counter[str] = Counter()
        for each in tensors.values():
            if len(each.shape) == 2 and not each.quantized:
                floats[str(each.encoding)] += math.prod(each.shape)
        own = max(sorted(floats), key=floats.__getitem__, default="float32")
        dtype = own if config.dtype == "auto" or not floats else config.dtype
        return cls(dtype, own_quantization(config), tensors, own, packs=backend.packs)

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantization) or any(each.quantized for each in self.stored.values())

    def has(self, module: str) -> bool:
        """For a module that GGUF and quantized checkpoints may hold in a way of their own."""
        return f"{module}.weight" in self.stored

    def of(self, module: str, use: Use, role: str = "") -> str | Encoding:
        """`role` is the module's in its layer, such as "value", where that is known."""
        tensor = self.stored.get(f"{module}.weight")
        if tensor and tensor.quantized:
            own = tensor.encoding
            is_packed = isinstance(own, Encoding) and self.packs(own)
            return own if is_packed and use not in ("transposed", "small") else "float32"
        if self.quantization and use == "layer":
            is_last = self.last_layer and module.startswith(self.last_layer)
            is_sensitive = is_last or role in _SENSITIVE_ROLES
            return "int5" if self.quantization == "int4" and is_sensitive else self.quantization
        if self.quantization and use in ("vocabulary", "transposed"):
            return str(ROUNDINGS[self.quantization].vocabulary)
        exact = tensor.encoding if tensor and tensor.encoding != self.replaced else self.dtype
        stays = exact == "float32" or use in ("projection", "small")
        return exact if stays or f"{module}.weight" in self.outliers else self.fast or exact

    def size(self, count: int) -> float:
        """About how many bytes a model takes whose large matrices hold `count` weights."""
        if not any(each.quantized for each in self.stored.values()):
            return size_of((count,), self.of("", "layer"))
        return sum(
            size_of(each.shape, self.of(name.removesuffix(".weight"), "layer"))
            for name, each in self.stored.items()
        )


def own_quantization(config: EngineConfig) -> str | None:
    """The option's value, unless that only says what the checkpoint is."""
    return config.quantization if config.quantization in ROUNDINGS else None


def fast_format(config: EngineConfig, backend: Backend[Any]) -> str | None:
    """None if the options ask for exact weights, or for a format of their own."""
    is_default = config.dtype == "auto" and config.kv_cache_dtype != "float32"
    return backend.fast_format if is_default and not own_quantization(config) else None


def quantization_of(
    name: str, source: WeightSource | None, config: EngineConfig
) -> Quantization | None:
    """It refuses options that disagree with the checkpoint. Dummy weights have no source."""
    method, asked, own = source and source.method, config.quantization, own_quantization(config)
    quantized = [each for each in source.tensors.values() if each.quantized] if source else []
    if source and config.load_format not in ("auto", "gguf" if method == "gguf" else "safetensors"):
        kind = "a GGUF file" if method == "gguf" else "in safetensors files"
        raise ConfigError(
            f"load_format is {config.load_format!r}, but {name!r} is {kind}. Leave the option out."
        )
    if own and quantized:
        raise ConfigError(
            f"quantization is {own!r}, but {name!r} is already quantized ({types_of(quantized)}), "
            "and rounding it again would lose more. Leave the option out, or use a 16-bit "
            "checkpoint."
        )
    if own:
        return Quantization(own, ROUNDINGS[own].bits)
    if asked and not method:
        what = f"{name!r} is not quantized" if source else "dummy weights are not quantized"
        raise ConfigError(
            f"quantization is {asked!r}, which describes a checkpoint, but {what}. Leave the "
            "option out, or choose int8 or int4 to quantize the weights as they load."
        )
    if asked and asked != method:
        raise ConfigError(
            f"quantization is {asked!r}, but {name!r} is {method!r}. Leave the option out: the "
            "checkpoint says how it is quantized."
        )
    if not (source and method and quantized):
        return None
    floats = [each for each in source.tensors.values() if each.stored_type in STORED_DTYPES]
    matrices = [each for each in (*quantized, *floats) if len(each.shape) > 1]
    size = sum(size_of(each.shape, each.encoding) for each in matrices)
    return Quantization(method, 8 * size / max(sum(math.prod(e.shape) for e in matrices), 1))


def types_of(tensors: Collection[SourceTensor]) -> str:
    return ", ".join(sorted({each.stored_type for each in tensors}))


def convert(weights: HostArray, format: str) -> HostArray:
    """Rows that a matrix of that format can take, or an error if it would spoil them."""
    if format in (weights.dtype.name, "int12"):  # which takes any floats, and keeps a NaN
        return weights
    widened = weights.astype(np.float32, copy=False)
    # The comparison also fails for NaN, which an integer format would hide.
    limit = ROUNDINGS[format].largest
    if limit and not (-limit <= widened.min() and widened.max() <= limit):
        raise ConfigError(
            f"A weight is NaN or beyond the {limit:g} that {format} can hold. "
            "Run without --dtype and --quantization."
        )
    return widened


def size_of(shape: tuple[int, ...], format: str | Encoding) -> float:
    """In bytes."""
    if isinstance(format, Encoding):
        return math.prod(shape[:-1]) * format.row_bytes(shape[-1])
    return math.prod(shape) * ROUNDINGS[format].bits / 8
