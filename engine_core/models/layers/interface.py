"""What a layer asks of its parts, and what it gives them to be built from and to run on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Backend, Feature, Held, Rotation, Tensor
from engine_core.backends.pages import Place
from engine_core.kv_cache.layout import CacheSpec
from engine_core.models.buffer import Buffer
from engine_core.models.rope import Rope
from engine_core.models.weights import Linear, Weights


class BufferKey(NamedTuple):
    """Parts that ask for equal keys share a buffer, so none may expect another's to last."""

    name: str
    width: int
    at_least: str


class Tensors(Protocol[Held]):
    """As many rows of each buffer."""

    def __getitem__(self, key: BufferKey) -> Held: ...


class Buffers(Generic[Tensor]):
    """The activations that a model's parts have asked for."""

    def __init__(self, weights: Weights[Tensor], hidden_size: int, streams: int = 1) -> None:
        self._backend, self._dtype = weights.backend, weights.dtype
        self._rows = max(weights.recorded_rows, default=1)
        self._buffers: dict[BufferKey, Buffer[Tensor]] = {}
        self.hidden = self.add("hidden", streams * hidden_size, precise=True)
        self.normed = self.add("normed", hidden_size)

    def add(self, name: str, width: int, *, precise: bool = False) -> BufferKey:
        """Unless it is `precise`, a backend may hold it in the type of the weights."""
        key = BufferKey(name, width, "float32" if precise else self._dtype)
        if key not in self._buffers:
            self._buffers[key] = Buffer(self._backend, width, key.at_least, self._rows)
        return key

    def __getitem__(self, key: BufferKey) -> Buffer[Tensor]:
        return self._buffers[key]

    def first(self, rows: int) -> dict[BufferKey, Tensor]:
        return {key: buffer.first(rows) for key, buffer in self._buffers.items()}

    def spare(self, rows: int) -> Tensors[Tensor]:
        """As `first`, for work outside a pass, which uses few of the buffers."""
        return _FirstRows(self, rows)


@dataclass(slots=True)
class _FirstRows(Generic[Tensor]):
    buffers: Buffers[Tensor]
    rows: int

    def __getitem__(self, key: BufferKey) -> Tensor:
        return self.buffers[key].first(self.rows)


@dataclass(frozen=True)
class Pass(Generic[Tensor]):
    """One forward pass: its batch, and as many rows of every buffer."""

    batch: Batch
    adapted: Batch | None  # the batch again, if the model takes adapters
    tensors: Mapping[BufferKey, Tensor]

    def __getitem__(self, key: BufferKey) -> Tensor:
        return self.tensors[key]


@dataclass(frozen=True, kw_only=True)
class Scope(Generic[Tensor]):
    """Makes one layer's weights. A part names a module by its role, such as "query"."""

    weights: Weights[Tensor]
    buffers: Buffers[Tensor]
    prefix: str  # of the layer's modules
    modules: Mapping[str, str]  # the name of each role, after the prefix
    hidden_size: int
    norm_epsilon: float
    norm_offset: float  # added to every stored gain
    earlier: Sequence["Mixer[Tensor] | None"] = ()  # the mixers of the layers before this one

    @property
    def backend(self) -> Backend[Tensor]:
        return self.weights.backend

    def name(self, role: str) -> str:
        return self.prefix + self.modules[role]

    def linear(self, outputs: Mapping[str, int], inputs: int, **options: Any) -> Linear[Tensor]:
        """One matrix for the given roles, with the options of `Weights.linear`."""
        modules = [(self.name(role), size) for role, size in outputs.items()]
        return self.weights.linear(modules, inputs, roles=list(outputs), **options)

    def gain(self, role: str, size: int | None = None) -> Tensor:
        name = f"{self.name(role)}.weight"
        return self.weights.vector(name, size or self.hidden_size, self.norm_offset)

    def parameter(self, role: str, size: int) -> Tensor:
        """A vector that is no module's weight or bias."""
        return self.weights.vector(self.name(role), size)


class Part(Protocol[Tensor]):
    def run(self, step: Pass[Tensor], x: Tensor, out: Tensor, *, accumulate: bool) -> None:
        """Sets `out` to what it makes of `x`, or adds that to it."""


Rotations = Callable[[Rope], Rotation[Tensor]]


class Mixer(Part[Tensor], Protocol[Tensor]):
    @property
    def caches(self) -> Sequence[CacheSpec]:
        """What it keeps of a sequence's earlier tokens."""

    def reserve(self, places: Sequence[Place], rotations: Rotations[Tensor]) -> None:
        """Takes a place for each of its `caches`."""

    def store(self, step: Pass[Tensor], x: Tensor) -> bool:
        """Does only what later tokens need of `run`, after which any of the rows may be run.

        A recurrence cannot see a row twice, so it does nothing and returns False.
        """


class PartSpec(Protocol):
    """A frozen dataclass. Its `repr` goes into the model's digest."""

    @property
    def features(self) -> set[Feature]:
        """What it needs of a backend."""

    def num_weights(self, hidden_size: int, *, every_expert: bool) -> int:
        """How many its large matrices hold, or how many of those a token is multiplied by."""

    def build(self, scope: Scope[Tensor]) -> Part[Tensor]: ...


class MixerSpec(PartSpec, Protocol):
    def build(self, scope: Scope[Tensor]) -> Mixer[Tensor]: ...


def needed(uses: Mapping[Feature, object]) -> set[Feature]:
    return {feature for feature, used in uses.items() if used}
