"""Every operation in plain torch: the readable definition that the other backends must match.

torch picks its kernels by shape, so this backend promises a tolerance, and not equal bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine_core.backends import host
from engine_core.backends.batch import (
    NO_TOKEN,
    Add,
    Allow,
    Batch,
    Draw,
    Floats,
    Ints,
    Scores,
    Shrink,
    noise_key,
    resolve_picked,
)
from engine_core.backends.interface import (
    DTYPES,
    Activation,
    Attention,
    Clamp,
    Decay,
    ExpertsShape,
    Feature,
    Forward,
    HeadNorm,
    HostArray,
    LowRank,
    MatrixShape,
    Rotation,
    Routing,
    StateShape,
)
from engine_core.backends.noise import gumbel_noise
from engine_core.backends.pages import KvPlace, StatePlace
from engine_core.backends.torch_memory import TorchMemory, kv_blocks, read_state, write_state
from engine_core.proto.errors import ConfigError

BLOCK_SIZE = 16

# Weights are widened this many at a time, so that no float32 copy of a whole matrix exists.
_WIDENED_WEIGHTS = 2**20

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
}


@dataclass
class _Picks:
    """What the latest `sample` picked."""

    token_ids: Ints = field(default_factory=lambda: np.empty(0, np.int32))

    def resolve(self, token_ids: Ints) -> Tensor:
        return torch.tensor(resolve_picked(token_ids, self.token_ids), dtype=torch.int64)


class ReferenceMatrix:
    def __init__(self, shape: MatrixShape, weights: Tensor, picks: _Picks) -> None:
        self._shape, self._weights, self._picks = shape, weights, picks
        self._updates: dict[int, list[tuple[int, Tensor, Tensor]]] = {}

    def write(self, first_output: int, weights: HostArray) -> None:
        self._weights[first_output : first_output + len(weights)] = _widened(weights)

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        self._updates[slot] = [
            (first, _widened(down), _widened(up) * scale) for first, down, up, scale in updates
        ]

    def embed(
        self, batch: Batch, out: Tensor, *, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        rows = self._weights[self._picks.resolve(batch.token_ids)].float() * scale
        _deliver(rows, out[: len(rows)], accumulate)

    def linear(
        self,
        x: Tensor,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        accumulate: bool = False,
        adapted: Batch | None = None,
    ) -> None:
        pieces = self._weights.split(math.ceil(_WIDENED_WEIGHTS / x.shape[1]))  # type: ignore[no-untyped-call]
        y = torch.cat([x @ piece.float().T for piece in pieces], dim=1)
        if adapted is not None and adapted.adapter_slots is not None:
            for index, slot in enumerate(adapted.adapter_slots.tolist()):
                rows = slice(*adapted.row_starts[index : index + 2])
                for first, down, up in self._updates.get(slot, ()):
                    y[rows, first : first + len(up)] += x[rows] @ down.T @ up.T
        if bias is not None:
            y += bias
        _deliver(self._activated(y), out, accumulate)

    def _activated(self, y: Tensor) -> Tensor:
        activation = self._shape.activation
        if isinstance(activation, Clamp):
            (gate, up), (limit, alpha) = y.chunk(2, dim=1), activation
            gate = gate.clamp(max=limit)
            return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
        if self._shape.gated:
            gate, up = y.chunk(2, dim=1)
            return _ACTIVATIONS[activation](gate) * up
        return _ACTIVATIONS[activation](y)


class ReferenceHeadMatrices:
    def __init__(self, shape: MatrixShape, matrices: Sequence[ReferenceMatrix]) -> None:
        self._shape, self.matrices = shape, matrices

    def linear(self, x: Tensor, out: Tensor, *, adapted: Batch | None = None) -> None:
        outputs, inputs = self._shape[:2]
        heads = (tensor.chunk(len(self.matrices), dim=1) for tensor in (x, out))
        for matrix, head, result in zip(self.matrices, *heads, strict=True):
            matrix.linear(head[:, :inputs], result[:, :outputs], adapted=adapted)
            result[:, outputs:] = head[:, inputs:]


class ReferenceExperts:
    def __init__(
        self, shape: ExpertsShape, new_matrix: Callable[[MatrixShape], ReferenceMatrix]
    ) -> None:
        self._shape = shape
        self.gate_and_up = [new_matrix(shape.gate_and_up) for _ in range(shape.count)]
        self.down = [new_matrix(shape.down) for _ in range(shape.count)]

    def mix(
        self,
        x: Tensor,
        router_logits: Tensor,
        out: Tensor,
        *,
        routing: Routing[Tensor] | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        accumulate: bool = True,
    ) -> None:
        def own(bias: Tensor | None, expert: int) -> Tensor | None:
            return None if bias is None else bias.view(shape.count, -1)[expert]

        shape = self._shape
        chosen, weights = _route(router_logits, shape, routing or Routing())
        mixed = torch.zeros_like(out)
        for expert, (gate_and_up, down) in enumerate(zip(self.gate_and_up, self.down, strict=True)):
            rows, places = torch.where(chosen == expert)
            inner, y = torch.empty(len(rows), shape.inner), torch.empty(len(rows), shape.hidden)
            gate_and_up.linear(x[rows], inner, bias=own(up_bias, expert))
            down.linear(inner, y, bias=own(down_bias, expert))
            mixed[rows] += y * weights[rows, places, None]
        _deliver(mixed, out, accumulate)


def _route(logits: Tensor, shape: ExpertsShape, routing: Routing[Tensor]) -> tuple[Tensor, Tensor]:
    """Each row's chosen experts, and their weights."""

    def ranked(values: Tensor) -> Tensor:
        return values.argsort(dim=1, descending=True, stable=True)

    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(dim=1)
    merits = scores.clone() if routing.bias is None else scores + routing.bias
    if routing.chosen_groups < routing.groups:
        groups = merits.view(len(merits), routing.groups, -1)
        passed_over = ranked(groups.topk(2).values.sum(dim=2))[:, routing.chosen_groups :]
        groups[torch.arange(len(merits))[:, None], passed_over] = -math.inf
    elif routing.bias is None:
        merits = logits  # which rounding has not made equal
    chosen = ranked(merits)[:, : shape.chosen]
    weights = scores.gather(1, chosen)
    if shape.normalize:
        weights /= weights.sum(dim=1, keepdim=True) + routing.epsilon
    if routing.expert_scales is not None:
        weights *= routing.expert_scales[chosen]
    return chosen, weights * routing.scale


class ReferenceKvCache:
    def __init__(
        self, place: KvPlace, kv_heads: int, head_dim: int, latent: int, dtype: str
    ) -> None:
        self._kv_heads, self._head_dim, self._latent = kv_heads, head_dim, latent
        self._table = place.table
        shape = (1 if latent else 2, BLOCK_SIZE, kv_heads, head_dim)
        blocks = kv_blocks(place, shape, getattr(torch, dtype))
        self._keys, self._values = blocks[:, 0], blocks[:, -1, ..., : latent or head_dim]

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Tensor,
        rotation: Rotation[Tensor] | None,
        norm: HeadNorm[Tensor] | None = None,
    ) -> None:
        heads, count = self._heads(qkv[: len(batch.positions)]), self._kv_heads
        if self._latent:
            queries, keys = heads[:, :-count], heads[:, -count:]
            values = keys[..., : self._latent]
        else:
            queries, keys, values = torch.tensor_split(heads, [-2 * count, -count], dim=1)
        self.rope_queries(batch, queries.flatten(1), rotation, norm)
        if norm is not None:
            keys.copy_(_rms_norm(keys, norm.key_gain, norm.epsilon))
            if norm.values:
                values.copy_(_rms_norm(values, torch.ones(()), norm.epsilon))
        if rotation is not None:
            self._rotate(batch, keys, rotation)
        for rows, positions, (blocks, slots) in _sequences(batch, self._table):
            for pool, new in ((self._keys, keys), (self._values, values)):
                rounded = new[rows].to(pool.dtype, copy=True)
                rounded[rounded.isinf()] = torch.nan
                pool[blocks[positions], slots[positions]] = rounded

    def rope_queries(
        self,
        batch: Batch,
        queries: Tensor,
        rotation: Rotation[Tensor] | None,
        norm: HeadNorm[Tensor] | None = None,
    ) -> None:
        heads = self._heads(queries[: len(batch.positions)])
        if norm is not None:
            heads.copy_(_rms_norm(heads, norm.query_gain, norm.epsilon))
        if rotation is not None:
            self._rotate(batch, heads, rotation)
            if rotation.query_scales is not None:
                heads *= rotation.query_scales[torch.tensor(batch.positions), None, None]

    def attend(
        self,
        batch: Batch,
        qkv: Tensor,
        attention: Attention,
        out: Tensor,
        sinks: Tensor | None = None,
        position_bias: Tensor | None = None,
    ) -> None:
        count = out.shape[1] // self._values.shape[-1]
        by_kv_head = (self._kv_heads, count // self._kv_heads)
        queries = self._heads(qkv)[:, :count].view(len(qkv), *by_kv_head, -1)
        sinks = torch.full((count,), -math.inf) if sinks is None else sinks
        for rows, positions, (blocks, slots) in _sequences(batch, self._table):
            keys, values = self._keys[blocks, slots].float(), self._values[blocks, slots].float()
            distance = positions[:, None] - torch.arange(len(slots))
            reach = attention.window or len(slots)
            last = positions if attention.causal else positions + reach - 1
            if attention.causal and attention.sees_ahead and batch.last_seen is not None:
                last = torch.tensor(batch.last_seen[rows])
            visible = (distance < reach) & (torch.arange(len(slots)) <= last[:, None])
            scores = torch.einsum("rhgd,khd->hgrk", queries[rows], keys) * attention.scale
            if attention.softcap is not None:
                scores = attention.softcap * torch.tanh(scores / attention.softcap)
            if position_bias is not None:
                edge = position_bias.shape[1] // 2
                scores += position_bias[:, edge - distance.clamp(-edge, edge)].view(scores.shape)
            sunk = sinks.view(*by_kv_head, 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores.masked_fill(~visible, -math.inf), sunk], dim=-1)
            weights = scores.softmax(dim=-1)[..., :-1]
            # A weight of 0 does not hide NaN, so a broken token would spoil the rows before it too.
            out[rows] = torch.einsum("hgrk,khd->rhgd", weights, values.nan_to_num()).flatten(1)
            out[rows][(visible & values.isnan().flatten(1).any(1)).any(1)] = torch.nan

    def _heads(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), -1, self._head_dim)

    def _rotate(self, batch: Batch, heads: Tensor, rotation: Rotation[Tensor]) -> None:
        width = rotation.table.shape[1]
        turning = heads[..., -width:] if self._latent else heads[..., :width]
        cos, sin = _angles(batch, rotation)[:, None].chunk(2, dim=-1)
        if rotation.interleaved:
            low, high = turning[..., 0::2], turning[..., 1::2]
        else:
            low, high = turning.chunk(2, dim=-1)
        low[:], high[:] = low * cos - high * sin, high * cos + low * sin


class ReferenceStateCache:
    def __init__(self, places: Sequence[StatePlace], shape: StateShape) -> None:
        self._tails, self._matrices, self._shape = places[0], places[-1], shape

    def convolve(
        self,
        batch: Batch,
        x: Tensor,
        weights: Tensor,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        activation: Activation | None = None,
    ) -> None:
        def advance(tail: Tensor, row: int) -> Tensor:
            latest = torch.cat([tail, x[row, None]])
            total = (latest * weights).sum(dim=0) + (0 if bias is None else bias)
            out[row] = _ACTIVATIONS[activation](total)
            return latest[1:]

        _scan(batch, self._tails, (-1, self._shape.channels), advance)

    def delta_rule(
        self,
        batch: Batch,
        qkv: Tensor,
        steps: Tensor,
        strengths: Tensor,
        decay: Decay[Tensor],
        out: Tensor,
    ) -> None:
        queries, keys = (
            each * torch.rsqrt(each.square().sum(dim=-1, keepdim=True) + 1e-6)
            for each in self._for_each_head(qkv[:, : -out.shape[1]])
        )
        values, (_, kept) = self._values(qkv[:, -out.shape[1] :]), _steps(steps, decay)

        def advance(state: Tensor, row: int) -> Tensor:
            state = state * kept[row]
            change = (values[row] - keys[row] @ state) * strengths[row, :, None, None].sigmoid()
            state = state + keys[row].mT * change
            out[row] = (queries[row] @ state).flatten() / math.sqrt(self._shape.key_dim)
            return state

        _scan(batch, self._matrices, self._shape[2:], advance)

    def mamba2(
        self,
        batch: Batch,
        xbc: Tensor,
        steps: Tensor,
        decay: Decay[Tensor],
        skip: Tensor,
        out: Tensor,
    ) -> None:
        b, c = self._for_each_head(xbc[:, out.shape[1] :])
        x, (sizes, kept) = self._values(xbc[:, : out.shape[1]]), _steps(steps, decay)

        def advance(state: Tensor, row: int) -> Tensor:
            state = state * kept[row] + b[row].mT * (sizes[row] * x[row])
            out[row] = (c[row] @ state + skip[:, None, None] * x[row]).flatten()
            return state

        _scan(batch, self._matrices, self._shape[2:], advance)

    def _values(self, x: Tensor) -> Tensor:
        return x.view(len(x), self._shape.heads, 1, -1)

    def _for_each_head(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each half of `x`, as [rows, heads, 1, key_dim]."""
        groups = x.view(len(x), 2, -1, 1, self._shape.key_dim)
        return groups.repeat_interleave(self._shape.heads // groups.shape[2], dim=2).unbind(1)


def _steps(steps: Tensor, decay: Decay[Tensor]) -> tuple[Tensor, Tensor]:
    """Each step's size and the part of the state that it keeps, as [rows, heads, 1, 1]."""
    sizes = functional.softplus(steps + decay.step_bias).clamp(*decay.step_limits)
    return sizes[..., None, None], torch.exp(-decay.log_rate.exp() * sizes)[..., None, None]


def _scan(
    batch: Batch, place: StatePlace, shape: Sequence[int], advance: Callable[[Tensor, int], Tensor]
) -> None:
    for sequence, (first, end) in enumerate(pairwise(batch.row_starts.tolist())):
        state = read_state(place, batch, sequence).view(*shape)
        for row in range(first, end):
            state = advance(state, row)
            write_state(place, batch, row, state)


def _widened(weights: HostArray) -> Tensor:
    return torch.from_numpy(weights.astype(np.float32))


def _deliver(result: Tensor, out: Tensor, accumulate: bool) -> None:
    out.copy_(out + result if accumulate else result)


def _rms_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon) * gain


def _angles(batch: Batch, rotation: Rotation[Tensor]) -> Tensor:
    """Each row's cosines, then its sines."""
    if rotation.axes is None or batch.rope_positions is None:
        return rotation.table[torch.tensor(batch.positions)]
    positions = batch.rope_positions[:, np.tile(rotation.axes, 2)]
    return rotation.table.gather(0, torch.tensor(positions, dtype=torch.int64))


def _sequences(batch: Batch, table: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each sequence's rows, their positions, and the blocks and slots of its whole context."""
    for index, start in enumerate(batch.table_starts(table)):
        rows = slice(batch.row_starts[index], batch.row_starts[index + 1])
        context = np.arange(batch.positions[rows][-1] + 1)
        slots = np.stack([batch.block_ids[start + context // BLOCK_SIZE], context % BLOCK_SIZE])
        yield rows, torch.tensor(batch.positions[rows]), torch.tensor(slots)


class ReferenceBackend:
    name = "reference"
    kernel_version = f"torch-{torch.__version__}"
    block_size = BLOCK_SIZE
    asynchronous = large_steps = dedicated_memory = compiles_kernels = False
    # Recording gains nothing here. The gaps make a model meet spare rows, as it does on a GPU.
    recorded_rows = (1, 2, 4, 8)
    features = frozenset(Feature)

    def __init__(self, threads: int, kv_cache_dtype: str) -> None:
        self.threads = threads
        self.kv_cache_dtype = kv_cache_dtype
        self._picks = _Picks()
        self.weight_memory = TorchMemory(
            lambda shape, dtype: torch.empty(shape, dtype=dtype), on_host=True
        )
        torch.set_num_threads(threads)

    def free_memory(self) -> int:
        return host.free_memory()

    def check_kernels(self, dtype: str) -> None:
        pass

    def empty(self, *shape: int, at_least: str = "float32") -> Tensor:
        return torch.empty(shape, dtype=torch.float32)

    def write(self, tensor: Tensor, values: Floats) -> None:
        tensor.copy_(torch.tensor(values))

    def read(self, tensor: Tensor) -> Floats:
        return tensor.numpy().copy()

    def take_rows(self, x: Tensor, rows: Sequence[int], out: Tensor) -> None:
        out.copy_(x[list(rows)])

    def put_rows(
        self, x: Tensor, rows: Sequence[int], out: Tensor, *, accumulate: bool = False
    ) -> None:
        out[list(rows)] = out[list(rows)] + x if accumulate else x

    def new_matrix(self, shape: MatrixShape, format: str) -> ReferenceMatrix:
        if format not in DTYPES:
            raise ConfigError("The reference backend does not quantize. Use --backend cpu.")
        weights = self.weight_memory.new(shape[:2], getattr(torch, format))
        return ReferenceMatrix(shape, weights, self._picks)

    def new_head_matrices(
        self, count: int, shape: MatrixShape, format: str
    ) -> ReferenceHeadMatrices:
        return ReferenceHeadMatrices(shape, [self.new_matrix(shape, format) for _ in range(count)])

    def new_experts(self, shape: ExpertsShape, format: str) -> ReferenceExperts:
        return ReferenceExperts(shape, partial(self.new_matrix, format=format))

    def kv_block_bytes(self, kv_heads: int, head_dim: int, latent: int = 0) -> int:
        keys = BLOCK_SIZE * kv_heads * head_dim * DTYPES[self.kv_cache_dtype].itemsize
        return keys if latent else 2 * keys

    def new_pages(self, count: int, page_bytes: int) -> Tensor:
        return torch.empty(count, page_bytes, dtype=torch.uint8)

    def new_kv_cache(
        self, place: KvPlace | int, kv_heads: int, head_dim: int, latent: int = 0
    ) -> ReferenceKvCache:
        if isinstance(place, int):
            place = KvPlace(self.new_pages(place, self.kv_block_bytes(kv_heads, head_dim, latent)))
        return ReferenceKvCache(place, kv_heads, head_dim, latent, self.kv_cache_dtype)

    def new_state_cache(
        self, places: Sequence[StatePlace], shape: StateShape
    ) -> ReferenceStateCache:
        return ReferenceStateCache(places, shape)

    def rms_norm(
        self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, *, accumulate: bool = False
    ) -> None:
        _deliver(_rms_norm(x, gain, epsilon), out, accumulate)

    def grouped_norm(
        self,
        x: Tensor,
        gain: Tensor,
        epsilon: float,
        out: Tensor,
        *,
        groups: int,
        gate: Tensor | None = None,
        gate_first: bool = False,
    ) -> None:
        opening = 1 if gate is None else functional.silu(gate)
        before, after = (opening, 1) if gate_first else (1, opening)
        runs = (x * before).view(len(x), groups, -1)
        out.copy_(_rms_norm(runs, gain.view(-1, runs.shape[2]), epsilon).flatten(1) * after)

    def layer_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        out.copy_(functional.layer_norm(x, gain.shape, gain, bias, epsilon))

    def softcap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * torch.tanh(x / cap))

    def multiply(
        self,
        x: Tensor,
        factor: Tensor | float,
        out: Tensor,
        *,
        activation: Activation | None = None,
        accumulate: bool = False,
    ) -> None:
        _deliver(x * _ACTIVATIONS[activation](torch.as_tensor(factor)), out, accumulate)

    def record(self, forward: Forward) -> Forward:
        return forward

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Callable[[], list[int]]:
        picks = [_pick(_edited(row, draw), draw) for row, draw in zip(logits, draws, strict=True)]
        self._picks.token_ids = np.array(picks, np.int32)
        return self._picks.token_ids.tolist

    def score(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Callable[[], Scores]:
        chosen = self._picks.resolve(np.array(token_ids, np.int32))[:, None]
        logprobs = logits.log_softmax(dim=1)
        likeliest = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
        scores = Scores(
            logprobs=logprobs.gather(1, chosen)[:, 0].numpy(),
            ranks=(1 + (logits > logits.gather(1, chosen)).sum(dim=1)).int().numpy(),
            top_token_ids=likeliest.int().numpy(),
            top_logprobs=logprobs.gather(1, likeliest).numpy(),
        )
        return lambda: scores


def _edited(logits: Tensor, draw: Draw) -> Tensor:
    logits = logits.clone()
    for edit in draw.edits:
        match edit:
            case Add(token_ids, amounts):
                logits[torch.tensor(token_ids)] += torch.tensor(amounts)
            case Shrink(token_ids, factor):
                old = logits[torch.tensor(token_ids)]
                logits[torch.tensor(token_ids)] = torch.where(old > 0, old / factor, old * factor)
            case Allow(bitmask):
                ids = torch.arange(len(logits))
                logits[(torch.tensor(bitmask)[ids // 32] >> ids % 32) & 1 == 0] = -math.inf
    return logits


def _pick(logits: Tensor, draw: Draw) -> int:
    if not logits.max().isfinite():
        return NO_TOKEN
    if draw.temperature == 0:
        return int(logits.argmax())
    ranked, token_ids = logits.double().sort(descending=True, stable=True)
    scaled = (ranked - ranked[0]) / draw.temperature
    scaled = scaled[scaled.exp() >= draw.min_p][: draw.top_k or None]
    if draw.top_p < 1:
        reached = scaled.softmax(dim=0).cumsum(dim=0)
        scaled = scaled[: 1 + int((reached < draw.top_p).sum())]
    noise = torch.from_numpy(gumbel_noise(noise_key(draw), len(logits)))
    return int(token_ids[(scaled + noise[token_ids[: len(scaled)]]).argmax()])
