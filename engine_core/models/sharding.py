"""One rank's share of a decoder: a narrower spec, and weights that keep only their part.

A rank takes some heads and a run of each MLP's inner values. The matrices that widen lose rows,
those that narrow lose columns, and the ranks add up what the narrowing ones give. Norms and routers
are whole on every rank, and the vocabulary is on rank 0 alone. Slots and adapter targets keep the
whole model's names and shapes, so that whoever writes to them need not know of ranks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Batch
from engine_core.backends.interface import (
    Backend,
    Encoding,
    Experts,
    ExpertsShape,
    Feature,
    HostArray,
    LowRank,
    Matrix,
    QuantizedRows,
    Tensor,
    Writable,
)
from engine_core.models.formats import Formats
from engine_core.models.interface import Ranks
from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.interface import PartSpec
from engine_core.models.layers.latent_attention import LatentAttentionSpec
from engine_core.models.layers.mlps import DenseSpec, ExpertsSpec
from engine_core.models.layers.recurrent import GatedDeltaSpec, Mamba2Spec, ShortConvolutionSpec
from engine_core.models.spec import ModelSpec
from engine_core.models.weights import Linear, Modules, Slot, Target, Vocabulary, Weights
from engine_core.proto.errors import ConfigError

_QUANTIZATION_GROUP = 64
"""An MLP is divided between groups where it can be, so its weights round as they do when whole."""

_Rows = TypeVar("_Rows", HostArray, QuantizedRows)


class _Cut(NamedTuple):
    """What a rank keeps of a tensor's rows, or of its columns."""

    whole: int
    kept: NDArray[np.intp]  # ascending
    columns: bool = False

    def of(self, first: int, rows: _Rows) -> tuple[int, _Rows]:
        """What is kept of a run of the whole tensor's rows, and where that starts in the share."""
        if self.columns and isinstance(rows, QuantizedRows):
            return first, rows.columns(int(self.kept[0]), int(self.kept[-1]) + 1)
        if self.columns and isinstance(rows, np.ndarray):
            return first, rows.take(self.kept, axis=1)
        start, end = self.kept.searchsorted([first, first + len(rows)])
        return int(start), rows[self.kept[start:end] - first]


def _end_to_end(cuts: Sequence[_Cut]) -> _Cut:
    starts = np.cumsum([0, *(cut.whole for cut in cuts)])
    kept = np.concatenate([start + cut.kept for start, cut in zip(starts, cuts, strict=False)])
    return _Cut(int(starts[-1]), kept, cuts[0].columns)


def check_divisible(spec: ModelSpec, size: int) -> None:
    for part in (part for layer in spec.layers for part in layer.parts if size > 1):
        if what := _indivisible(part):
            raise ConfigError(
                f"tensor_parallel_size is {size}, but the model has {what}, which cannot be "
                "divided among ranks. Use data_parallel_size to run it on several devices."
            )
        for count, what in _units(part):
            if count < size:
                raise ConfigError(
                    f"tensor_parallel_size is {size}, but the model has {count} {what}, and each "
                    "rank needs one. Lower it, and raise data_parallel_size to use more devices."
                )


def _indivisible(part: PartSpec) -> str | None:
    match part:
        case GatedDeltaSpec():
            return "gated delta layers"
        case Mamba2Spec():
            return "Mamba-2 layers"
        case ShortConvolutionSpec():
            return "short convolutions"
        case LatentAttentionSpec():
            return "latent attention"
        case AttentionSpec():
            return ", ".join(sorted(part.features - {Feature.QUERY_SCALES})) or None
        case (
            DenseSpec() | ExpertsSpec(bias=False, transposed=False, latent=False, shared_gate=False)
        ):
            return None
    return "MLPs of a kind of its own"


def _units(part: PartSpec | None) -> list[tuple[int, str]]:
    """What is shared out."""
    match part:
        case AttentionSpec():
            return [(part.heads, "attention heads")]
        case DenseSpec():
            return [(part.inner, "inner values in an MLP")]
        case ExpertsSpec():
            return [(part.shape.inner, "inner values in an MLP"), *_units(part.shared)]
    return []


class Shard(Generic[Tensor]):
    """`spec` is the narrower one, and `cuts` holds each divided module, by its name."""

    def __init__(self, whole: ModelSpec, ranks: Ranks[Tensor], formats: Formats) -> None:
        self.ranks, self._names, self._formats = ranks, whole.names, formats
        self.cuts: dict[str, _Cut] = {}
        layers = (
            replace(layer, mixer=self._share(i, layer.mixer), mlp=self._share(i, layer.mlp))
            for i, layer in enumerate(whole.layers)
        )
        self.spec = replace(whole, layers=tuple(layers))

    def _share(self, layer: int, part: PartSpec | None, kind: str = "") -> Any:
        """The narrower part. It notes the cuts of its modules."""
        match part:
            case AttentionSpec():
                heads, kv_heads = _heads(part, self.ranks.rank, self.ranks.size)
                queries = _of_heads(heads, part.heads, part.head_dim)
                keys = _of_heads(kv_heads, part.kv_heads, part.head_dim)
                cuts = {"query": queries, "key": keys, "value": keys, "output": _columns(queries)}
                self._note(layer, cuts)
                return replace(part, heads=len(heads), kv_heads=len(kv_heads))
            case DenseSpec():
                return replace(part, inner=self._share_mlp(layer, kind, part.inner, part.gated))
            case ExpertsSpec(shape=shape):
                inner = self._share_mlp(layer, "expert_", shape.inner, shape.gated, shape.count)
                shared = self._share(layer, part.shared, "shared_")
                return replace(part, shape=shape._replace(inner=inner), shared=shared)
        return part

    def _share_mlp(self, layer: int, kind: str, inner: int, gated: bool, count: int = 1) -> int:
        down = self._formats.of(self._module(layer, f"{kind}down").format(0), "layer")
        run = _indivisible_inputs(down)
        units = math.lcm(run, _QUANTIZATION_GROUP), run, 1
        unit = next(each for each in units if inner >= each * self.ranks.size)
        cut = _Cut(inner, _part(inner, self.ranks.rank, self.ranks.size, unit))
        gate = {f"{kind}gate": cut} if gated else {}
        self._note(layer, gate | {f"{kind}up": cut, f"{kind}down": _columns(cut)}, count)
        return len(cut.kept)

    def _note(self, layer: int, cuts: dict[str, _Cut], experts: int = 1) -> None:
        for role, cut in cuts.items():
            for name in map(self._module(layer, role).format, range(experts)):
                # Modules of one name are stored as one tensor.
                self.cuts[name] = _end_to_end([self.cuts[name], cut]) if name in self.cuts else cut
                if cut.columns:
                    self._check_columns(name, cut)

    def _module(self, layer: int, role: str) -> str:
        return self._names.layer.format(layer) + self._names.modules[role]

    def _check_columns(self, module: str, cut: _Cut) -> None:
        if not isinstance(format := self._formats.of(module, "layer"), Encoding):
            return
        run, edges = _indivisible_inputs(format), {int(cut.kept[0]), int(cut.kept[-1]) + 1}
        if format.ordered:
            cause = "whose inputs are in activation order"
        elif within := [edge for edge in edges - {cut.whole} if edge % run]:
            cause = f"in runs of {run} inputs, and a rank's share would end at input {min(within)}"
        else:
            return
        raise ConfigError(
            f"tensor_parallel_size is {self.ranks.size}, but {module} cannot be divided so: it is "
            f"{format}, {cause}. Use data_parallel_size to run it on several devices."
        )

    def weights(self, backend: Backend[Tensor], formats: Formats) -> Weights[Tensor]:
        return _ShardedWeights(self, backend, formats)


def _indivisible_inputs(format: str | Encoding) -> int:
    """How many adjacent ones share a scale. One that a whole row shares is simply repeated."""
    return (format.block or format.run or 1) if isinstance(format, Encoding) else 1


def _columns(cut: _Cut) -> _Cut:
    return cut._replace(columns=True)


def _of_heads(heads: NDArray[np.intp], count: int, head_dim: int) -> _Cut:
    return _Cut(count * head_dim, (heads[:, None] * head_dim + np.arange(head_dim)).ravel())


def _part(count: int, index: int, parts: int, unit: int = 1) -> NDArray[np.intp]:
    """Units that are left over go to later parts, since rank 0 has other work."""
    start, end = (-(-count // unit) * edge // parts * unit for edge in (index, index + 1))
    return np.arange(start, min(end, count))


def _heads(spec: AttentionSpec, rank: int, size: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """A rank's query heads and KV heads: whole groups, or a part of one group's queries."""
    group = spec.heads // spec.kv_heads
    if size <= spec.kv_heads:
        kv_heads = _part(spec.kv_heads, rank, size)
        return np.arange(kv_heads[0] * group, (kv_heads[-1] + 1) * group), kv_heads
    kv_head_of = np.arange(size) * spec.kv_heads // size
    sharing = np.flatnonzero(kv_head_of == kv_head_of[rank])
    own = _part(group, rank - int(sharing[0]), len(sharing))
    return kv_head_of[rank] * group + own, kv_head_of[rank : rank + 1]


class _ShardedWeights(Weights[Tensor]):
    """They are asked for the sizes of the shard's spec."""

    def __init__(self, shard: Shard[Tensor], backend: Backend[Tensor], formats: Formats) -> None:
        super().__init__(backend, formats)
        self.recorded_rows = ()  # no backend records an exchange among ranks
        self._cuts, self._ranks = shard.cuts, shard.ranks
        self.share = shard.ranks.rank, shard.ranks.size

    def linear(
        self, modules: Modules, inputs: int, *, bias: bool = False, **options: Any
    ) -> Linear[Tensor]:
        own = super().linear(modules, inputs, bias=bias, **options)
        names = list(dict(modules))
        cut = _end_to_end([self._cuts[name] for name in names])
        matrix, first = _CutUpdates(own.matrix, cut), 0
        for name in names:
            self._widen(f"{name}.weight", self._cuts[name])
            if bias and not cut.columns:
                self._widen(f"{name}.bias", self._cuts[name])
            outputs, whole_inputs = self.slots[f"{name}.weight"].shape
            self.targets[name] = Target(matrix, first, outputs, whole_inputs)
            first += outputs
        if not cut.columns:
            return own
        # The sum must hold the bias once.
        return _SummedLinear(own.matrix, None if self._ranks.rank else own.bias, self._ranks)

    def vocabulary(self, module: str, tokens: int, width: int) -> Vocabulary[Tensor]:
        if self._ranks.rank == 0:
            return _Vocabulary(super().vocabulary(module, tokens, width), self._ranks)
        format = self.formats.of(module, "vocabulary")
        self.slots[f"{module}.weight"] = Slot((tokens, width), lambda first, rows: None, format)
        return _Vocabulary(None, self._ranks)

    def experts(self, shape: ExpertsShape, ups: Sequence[str], down: str) -> Experts[Tensor]:
        own = super().experts(shape, ups, down)
        for name in {each.format(n) for each in (*ups, down) for n in range(shape.count)}:
            self._widen(f"{name}.weight", self._cuts[name])
        return _SummedExperts(own.gate_and_up, own.down, own, self._ranks)

    def _widen(self, name: str, cut: _Cut) -> None:
        own = self.slots[name]

        def write(first: int, rows: Any) -> None:
            start, kept = cut.of(first, rows)
            if len(kept):
                own.write(start, kept)

        shape = (own.shape[0], cut.whole) if cut.columns else (cut.whole, *own.shape[1:])
        self.slots[name] = Slot(shape, write, own.format)


@dataclass(frozen=True)
class _CutUpdates:
    own: Matrix[Any]
    cut: _Cut

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        self.own.adapt(slot, [self._share(update) for update in updates])

    def _share(self, update: LowRank) -> LowRank:
        if self.cut.columns:
            return update._replace(down=self.cut.of(0, update.down)[1])
        first, up = self.cut.of(update.first_output, update.up)
        return update._replace(first_output=first, up=up)


@dataclass(frozen=True)
class _SummedLinear(Linear[Tensor]):
    ranks: Ranks[Tensor]

    def __call__(
        self, x: Tensor, out: Tensor, adapted: Batch | None = None, *, accumulate: bool = False
    ) -> None:
        multiply = partial(self.matrix.linear, x, bias=self.bias, adapted=adapted)
        self.ranks.add_up(multiply, out, accumulate=accumulate)


@dataclass(frozen=True)
class _SummedExperts(Generic[Tensor]):
    """Every rank holds a part of every expert. Having the same logits, they choose alike."""

    gate_and_up: Sequence[Writable]
    down: Sequence[Writable]
    own: Experts[Tensor]
    ranks: Ranks[Tensor]

    def mix(
        self, x: Tensor, router_logits: Tensor, out: Tensor, *, accumulate: bool = True, **rest: Any
    ) -> None:
        add = partial(self.own.mix, x, router_logits, **rest)
        self.ranks.add_up(add, out, accumulate=accumulate)


@dataclass(frozen=True)
class _Vocabulary(Generic[Tensor]):
    """Rank 0 embeds for all, since it alone knows the tokens that were just picked."""

    own: Vocabulary[Tensor] | None
    ranks: Ranks[Tensor]

    def embed(
        self, batch: Batch, out: Tensor, *, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        embed = partial(self.own.embed, batch, scale=scale) if self.own else None
        self.ranks.add_up(embed, out, accumulate=accumulate)

    def linear(self, x: Tensor, out: Tensor, *, adapted: Batch | None = None) -> None:
        assert self.own, "only rank 0 computes logits"
        self.own.linear(x, out, adapted=adapted)

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        if self.own:
            self.own.adapt(slot, updates)
