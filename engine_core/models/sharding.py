"""One rank's share of a decoder: a narrower spec, and weights that keep only their part.

A rank takes some heads and a run of each MLP's inner values. The matrices that widen lose rows,
those that narrow lose columns, and the ranks add up what the narrowing ones give. Norms and routers
are whole on every rank, and the vocabulary is on rank 0 alone. Slots and adapter targets keep the
whole model's names and shapes, so that whoever writes to them need not know of ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Batch
from engine_core.backends.interface import (
    Activation,
    Backend,
    Experts,
    ExpertsShape,
    HostArray,
    LowRank,
    Matrix,
    Tensor,
    Writable,
)
from engine_core.models.interface import Ranks
from engine_core.models.spec import ModelSpec
from engine_core.models.weights import Linear, Modules, Slot, Target, Vocabulary, Weights
from engine_core.proto.errors import ConfigError

_QUANTIZATION_GROUP = 64
"""An MLP is divided between groups where it can be, so its weights round as they do when whole."""


class _Cut(NamedTuple):
    """What a rank keeps of a tensor's rows, or of its columns."""

    whole: int
    kept: NDArray[np.intp]  # ascending
    columns: bool = False

    def of(self, first: int, rows: HostArray) -> tuple[int, HostArray]:
        """What is kept of a run of the whole tensor's rows, and where that starts in the share."""
        if self.columns:
            return first, rows.take(self.kept, axis=1)
        start, end = self.kept.searchsorted([first, first + len(rows)])
        return int(start), rows[self.kept[start:end] - first]


def _end_to_end(cuts: Sequence[_Cut]) -> _Cut:
    starts = np.cumsum([0, *(cut.whole for cut in cuts)])
    kept = np.concatenate([start + cut.kept for start, cut in zip(starts, cuts, strict=False)])
    return _Cut(int(starts[-1]), kept, cuts[0].columns)


def check_divisible(spec: ModelSpec, size: int) -> None:
    inner = min(shape.inner if shape else spec.intermediate_size for shape in spec.experts)
    for count, what in ((spec.num_heads, "attention heads"), (inner, "inner values in an MLP")):
        if count < size:
            raise ConfigError(
                f"tensor_parallel_size is {size}, but the model has {count} {what}, and each rank "
                "needs one. Lower it, and raise data_parallel_size to use more devices."
            )


class Shard(Generic[Tensor]):
    """`spec` is the narrower one, and `cuts` holds each divided module, by its name."""

    def __init__(self, whole: ModelSpec, ranks: Ranks[Tensor]) -> None:
        self.ranks, rank, size = ranks, ranks.rank, ranks.size

        def inner(width: int) -> _Cut:
            unit = _QUANTIZATION_GROUP if width >= _QUANTIZATION_GROUP * size else 1
            return _Cut(width, _part(width, rank, size, unit))

        def values(heads: NDArray[np.intp], count: int) -> _Cut:
            each = whole.head_dim
            return _Cut(count * each, (heads[:, None] * each + np.arange(each)).ravel())

        heads, kv_heads = _heads(whole, rank, size)
        queries, keys = values(heads, whole.num_heads), values(kv_heads, whole.num_kv_heads)
        dense = inner(whole.intermediate_size)
        self.spec = replace(
            whole,
            num_heads=len(heads),
            num_kv_heads=len(kv_heads),
            intermediate_size=len(dense.kept),
            experts=tuple(e and e._replace(inner=len(inner(e.inner).kept)) for e in whole.experts),
        )
        attention = {"query": queries, "key": keys, "value": keys, "output": _columns(queries)}
        self.cuts: dict[str, _Cut] = {}
        for layer, experts in enumerate(whole.experts):
            kind, mlp = ("expert_", inner(experts.inner)) if experts else ("", dense)
            roles = {f"{kind}gate": mlp, f"{kind}up": mlp, f"{kind}down": _columns(mlp)}
            for role, cut in (attention | roles).items():
                module = whole.names.layer.format(layer) + whole.names.modules[role]
                for name in {module.format(n) for n in range(experts.count if experts else 1)}:
                    # Modules of one name are stored as one tensor.
                    fused = name in self.cuts
                    self.cuts[name] = _end_to_end([self.cuts[name], cut]) if fused else cut

    def weights(
        self, backend: Backend[Tensor], dtype: str, quantization: str | None
    ) -> Weights[Tensor]:
        return _ShardedWeights(self, backend, dtype, quantization)


def _columns(cut: _Cut) -> _Cut:
    return cut._replace(columns=True)


def _part(count: int, index: int, parts: int, unit: int = 1) -> NDArray[np.intp]:
    """Units that are left over go to later parts, since rank 0 has other work."""
    start, end = (-(-count // unit) * edge // parts * unit for edge in (index, index + 1))
    return np.arange(start, min(end, count))


def _heads(spec: ModelSpec, rank: int, size: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """A rank's query heads and KV heads: whole groups, or a part of one group's queries."""
    group = spec.num_heads // spec.num_kv_heads
    if size <= spec.num_kv_heads:
        kv_heads = _part(spec.num_kv_heads, rank, size)
        return np.arange(kv_heads[0] * group, (kv_heads[-1] + 1) * group), kv_heads
    kv_head_of = np.arange(size) * spec.num_kv_heads // size
    sharing = np.flatnonzero(kv_head_of == kv_head_of[rank])
    own = _part(group, rank - int(sharing[0]), len(sharing))
    return kv_head_of[rank] * group + own, kv_head_of[rank : rank + 1]


class _ShardedWeights(Weights[Tensor]):
    """They are asked for the sizes of the shard's spec."""

    def __init__(
        self, shard: Shard[Tensor], backend: Backend[Tensor], dtype: str, quantization: str | None
    ) -> None:
        super().__init__(backend, dtype, quantization)
        self.recorded_rows = ()  # no backend records an exchange among ranks
        self._cuts, self._ranks = shard.cuts, shard.ranks

    def linear(
        self,
        modules: Modules,
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        activation: Activation | None = None,
    ) -> Linear[Tensor]:
        own = super().linear(modules, inputs, bias=bias, gated=gated, activation=activation)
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
        self.slots[f"{module}.weight"] = Slot((tokens, width), lambda first, rows: None)
        return _Vocabulary(None, self._ranks)

    def experts(self, shape: ExpertsShape, gate: str, up: str, down: str) -> Experts[Tensor]:
        own = super().experts(shape, gate, up, down)
        for name in {each.format(n) for each in (gate, up, down) for n in range(shape.count)}:
            self._widen(f"{name}.weight", self._cuts[name])
        return _SummedExperts(own.gate_and_up, own.down, own, self._ranks)

    def _widen(self, name: str, cut: _Cut) -> None:
        own = self.slots[name]

        def write(first: int, rows: HostArray) -> None:
            start, kept = cut.of(first, rows)
            if len(kept):
                own.write(start, kept)

        shape = (own.shape[0], cut.whole) if cut.columns else (cut.whole, *own.shape[1:])
        self.slots[name] = Slot(shape, write)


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

    def mix(self, x: Tensor, router_logits: Tensor, out: Tensor) -> None:
        self.ranks.add_up(partial(self.own.mix, x, router_logits), out, accumulate=True)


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
