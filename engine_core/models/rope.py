"""Rotary position embeddings: each kind of scaling, and the table of angles that it gives.

The table depends on the model's config and the engine's options. Neither a batch nor the size of
the KV pool changes it, so a position is rotated alike in every step and on every core.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from engine_core.backends import elementary
from engine_core.backends.batch import Floats
from engine_core.backends.elementary import Doubles
from engine_core.models.checkpoint import NotNativeError
from engine_core.proto.errors import ConfigError

Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

_WIDEST = 4096
_ANGLES_AT_ONCE = 8192  # so that the many passes over them stay in the cache


class RopeParameters(msgspec.Struct, frozen=True):
    rope_type: str
    rope_theta: Annotated[float, msgspec.Meta(gt=1, le=1e30)]
    original_max_position_embeddings: Annotated[int, msgspec.Meta(ge=1)]
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive | None = None  # llama3
    high_freq_factor: Positive | None = None
    beta_fast: Positive | None = None  # yarn
    beta_slow: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()  # longrope
    long_factor: tuple[Positive, ...] = ()
    llama_4_scaling_beta: Annotated[float, msgspec.Meta(ge=0, le=1e6)] | None = None


@dataclass(frozen=True)
class Rope:
    parameters: RopeParameters
    width: int  # how many of a head's values are rotated
    declared_positions: int  # the config's max_position_embeddings
    long_factors: bool = False  # longrope's, in place of its short ones
    interleaved: bool = False  # as in Rotation
    query_growth: float = 0.0  # how much queries lengthen past the original context

    @property
    def factor(self) -> float:
        original = self.parameters.original_max_position_embeddings
        return self.parameters.factor or self.declared_positions / original

    @property
    def max_positions(self) -> int:
        """Configs with linear or YaRN scaling often declare the length from before it."""
        if self.parameters.rope_type not in ("linear", "yarn"):
            return self.declared_positions
        stretched = int(self.parameters.original_max_position_embeddings * self.factor)
        return max(self.declared_positions, stretched)

    @property
    def short_context(self) -> int | None:
        """For longrope, the longest context that its short factors cover."""
        longrope = self.parameters.rope_type == "longrope"
        return self.parameters.original_max_position_embeddings if longrope else None

    def frequencies(self) -> tuple[Doubles, float]:
        """The radians by which each pair turns from one position to the next, and the amplitude."""
        exponents = np.arange(0, self.width, 2) / self.width
        plain = elementary.exp(exponents * -_log(self.parameters.rope_theta))
        return _SCALINGS[self.parameters.rope_type](self, plain)

    def table(self, first: int, end: int) -> Floats:
        """For each position in a range, its cosines and then its sines."""
        frequencies, amplitude = self.frequencies()
        # The angles are rounded to float32, as they were when the model was trained.
        angles = np.arange(first, end).astype(np.float32)[:, None] * frequencies.astype(np.float32)
        table = np.empty((end - first, self.width), np.float32)
        for at in range(0, len(table), step := _ANGLES_AT_ONCE // len(frequencies)):
            rows = angles[at : at + step].astype(np.float64)
            table[at : at + step] = amplitude * np.hstack(elementary.cos_and_sin(rows))
        return table

    def query_scales(self, positions: int) -> Floats:
        contexts = np.arange(positions) // self.parameters.original_max_position_embeddings
        scales: Doubles = 1 + self.query_growth * elementary.log(1 + contexts)
        return scales.astype(np.float32)


def read_rope(
    config: dict[str, Any], head_dim: int, declared_positions: int, *, partial: bool = False
) -> Rope:
    """Reads `rope_parameters`, or the older `rope_scaling` and `rope_theta`.

    Only some families' code heeds `partial_rotary_factor`.
    """
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ConfigError(f"the rope parameters must be an object, not {given!r}.")
    if any(isinstance(value, dict) for value in given.values()):
        raise NotNativeError("this family has no rope parameters for each type of layer.")
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": declared_positions,
    }
    overrides = {key: config[key] for key in ("original_max_position_embeddings",) if key in config}
    parameters = msgspec.convert(defaults | given | overrides, RopeParameters)
    if parameters.rope_type not in _SCALINGS:
        raise NotNativeError(
            f"rope_type is {parameters.rope_type!r}; the supported ones are {', '.join(_SCALINGS)}."
        )
    whole = parameters.rope_type == "proportional"  # some of its pairs stand still instead
    width = head_dim if whole else int(head_dim * (parameters.partial_rotary_factor or 1))
    if width != head_dim and not partial:
        raise NotNativeError("this family has no partial_rotary_factor other than 1.")
    if width % 2 or not 0 < width <= _WIDEST:
        raise ConfigError(
            f"head_dim is {head_dim}, of which rope would rotate {width} values; "
            f"it needs an even number, from 2 to {_WIDEST}."
        )
    rope = Rope(parameters, width, declared_positions)
    rope.frequencies()  # reports a missing parameter before any weight loads
    return rope


def interleaved_axes(pairs: int, shares: Sequence[int]) -> tuple[int, ...]:
    """Qwen's pairs take turns at time, height and width, until the last two have their share."""
    return tuple(pair % 3 if pair < 3 * shares[pair % 3] else 0 for pair in range(pairs))


def yarn_amplitude(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * _log(max(factor, 1))


def _log(x: float) -> float:
    return float(elementary.log(x))


def _unscaled(rope: Rope, plain: Doubles) -> tuple[Doubles, float]:
    return plain, 1.0


def _linear(rope: Rope, plain: Doubles) -> tuple[Doubles, float]:
    if not rope.parameters.factor:
        raise ConfigError("linear rope needs a factor.")
    return plain / rope.factor, 1.0


def _llama3(rope: Rope, plain: Doubles) -> tuple[Doubles, float]:
    low, high = rope.parameters.low_freq_factor, rope.parameters.high_freq_factor
    if not (rope.parameters.factor and low and high and low <= high):
        raise ConfigError("llama3 rope needs a factor, and low_freq_factor <= high_freq_factor.")
    turns = plain * rope.parameters.original_max_position_embeddings / (2 * math.pi)
    stretched = (high - turns) / (high - low) if low < high else 1.0 * (turns < low)
    return _blend(plain, rope.factor, np.clip(stretched, 0, 1)), 1.0


def _yarn(rope: Rope, plain: Doubles) -> tuple[Doubles, float]:
    given = rope.parameters

    def pair_that_turns(times: float) -> float:
        wavelength = given.original_max_position_embeddings / times
        return len(plain) * _log(wavelength / (2 * math.pi)) / _log(given.rope_theta)

    first, last = pair_that_turns(given.beta_fast or 32), pair_that_turns(given.beta_slow or 1)
    if given.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.width - 1)
    stretched = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
    amplitude = functools.partial(yarn_amplitude, rope.factor)
    default = amplitude(1)
    if given.mscale and given.mscale_all_dim:
        default = amplitude(given.mscale) / amplitude(given.mscale_all_dim)
    return _blend(plain, rope.factor, stretched), given.attention_factor or default


def _longrope(rope: Rope, plain: Doubles) -> tuple[Doubles, float]:
    given, original = rope.parameters, rope.parameters.original_max_position_embeddings
    if not len(given.short_factor) == len(given.long_factor) == len(plain):
        raise ConfigError(f"longrope needs {len(plain)} values in short_factor and long_factor.")
    divisors = given.long_factor if rope.long_factors else given.short_factor
    default = math.sqrt(1 + _log(max(rope.factor, 1)) / _log(max(original, 2)))
    return plain / np.array(divisors), given.attention_factor or default


def _proportional(rope: Rope, plain: Doubles) -> tuple[Doubles, float]:
    turning = (rope.parameters.partial_rotary_factor or 1) * rope.width // 2
    return np.where(np.arange(len(plain)) < turning, plain, 0) / (rope.parameters.factor or 1), 1.0


def _blend(plain: Doubles, factor: float, stretched: Doubles) -> Doubles:
    return plain * (1 - stretched) + plain / factor * stretched


_SCALINGS: dict[str, Callable[[Rope, Doubles], tuple[Doubles, float]]] = {
    "default": _unscaled,
    # Dynamic scaling begins past the declared length, and there it would depend on how a prompt
    # is chunked. So the context ends at that length.
    "dynamic": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
