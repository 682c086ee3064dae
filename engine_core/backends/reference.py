"""Every operation in plain torch: the readable definition that the other backends must match.

torch picks its kernels by shape, so this backend promises a tolerance, and not equal bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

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
    ExpertsShape,
    Forward,
    HeadNorm,
    HostArray,
    LowRank,
    MatrixShape,
    Rotation,
)
from engine_core.backends.noise import gumbel_noise
from engine_core.backends.pages import KvPlace
from engine_core.backends.torch_memory import TorchMemory, kv_blocks
from engine_core.proto.errors import ConfigError

BLOCK_SIZE = 16

# Weights are widened this many at a time, so that no float32 copy of a whole matrix exists.
_WIDENED_WEIGHTS = 2**20

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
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
        activate = _ACTIVATIONS[self._shape.activation]
        if self._shape.gated:
            gate, up = y.chunk(2, dim=1)
            _deliver(activate(gate) * up, out, accumulate)
        else:
            _deliver(activate(y), out, accumulate)


class ReferenceExperts:
    def __init__(
        self, shape: ExpertsShape, new_matrix: Callable[[MatrixShape], ReferenceMatrix]
    ) -> None:
        self._shape = shape
        self.gate_and_up = [new_matrix(shape.gate_and_up) for _ in range(shape.count)]
        self.down = [new_matrix(shape.down) for _ in range(shape.count)]

    def mix(self, x: Tensor, router_logits: Tensor, out: Tensor) -> None:
        shape = self._shape
        chosen = router_logits.argsort(dim=1, descending=True, stable=True)[:, : shape.chosen]
        weights = router_logits.softmax(dim=1).gather(1, chosen)
        if shape.normalize:
            weights /= weights.sum(dim=1, keepdim=True)
        mixed = torch.zeros_like(out)
        for expert, (gate_and_up, down) in enumerate(zip(self.gate_and_up, self.down, strict=True)):
            rows, places = torch.where(chosen == expert)
            inner, y = torch.empty(len(rows), shape.inner), torch.empty(len(rows), shape.hidden)
            gate_and_up.linear(x[rows], inner)
            down.linear(inner, y)
            mixed[rows] += y * weights[rows, places, None]
        out += mixed


class ReferenceKvCache:
    def __init__(self, place: KvPlace, kv_heads: int, head_dim: int, dtype: str) -> None:
        self._kv_heads, self._head_dim, self._table = kv_heads, head_dim, place.table
        shape = (2, BLOCK_SIZE, kv_heads, head_dim)
        self._keys, self._values = kv_blocks(place, shape, getattr(torch, dtype)).unbind(1)

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Tensor,
        rotation: Rotation[Tensor] | None,
        norm: HeadNorm[Tensor] | None = None,
    ) -> None:
        queries, keys, values = self._heads(qkv[: len(batch.positions)])
        if norm is not None:
            queries.copy_(_rms_norm(queries, norm.query_gain, norm.epsilon))
            keys.copy_(_rms_norm(keys, norm.key_gain, norm.epsilon))
        if rotation is not None:
            cos, sin = _angles(batch, rotation)[:, None].chunk(2, dim=-1)
            for heads in (queries, keys):
                turning = heads[..., : rotation.table.shape[1]]
                low, high = turning.chunk(2, dim=-1)
                turning.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        for rows, positions, (blocks, slots) in _sequences(batch, self._table):
            for pool, new in ((self._keys, keys), (self._values, values)):
                rounded = new[rows].to(pool.dtype, copy=True)
                rounded[rounded.isinf()] = torch.nan
                pool[blocks[positions], slots[positions]] = rounded

    def attend(self, batch: Batch, qkv: Tensor, attention: Attention, out: Tensor) -> None:
        # [rows, KV heads, the queries of each, head_dim]
        queries = self._heads(qkv)[0].unflatten(1, (self._kv_heads, -1))  # type: ignore[no-untyped-call]
        for rows, positions, (blocks, slots) in _sequences(batch, self._table):
            keys, values = self._keys[blocks, slots].float(), self._values[blocks, slots].float()
            distance = positions[:, None] - torch.arange(len(slots))
            visible = distance < (attention.window or len(slots))
            if attention.causal:
                visible &= distance >= 0
            scores = torch.einsum("rhgd,khd->hgrk", queries[rows], keys) * attention.scale
            if attention.softcap is not None:
                scores = attention.softcap * torch.tanh(scores / attention.softcap)
            weights = scores.masked_fill(~visible, -math.inf).softmax(dim=-1)
            # A weight of 0 does not hide NaN, so a broken token would spoil the rows before it too.
            out[rows] = torch.einsum("hgrk,khd->rhgd", weights, values.nan_to_num()).flatten(1)
            out[rows][(visible & values.isnan().flatten(1).any(1)).any(1)] = torch.nan

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        heads = qkv.unflatten(1, (-1, self._head_dim))  # type: ignore[no-untyped-call]
        return torch.tensor_split(heads, [-2 * self._kv_heads, -self._kv_heads], dim=1)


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

    def new_experts(self, shape: ExpertsShape, format: str) -> ReferenceExperts:
        return ReferenceExperts(shape, partial(self.new_matrix, format=format))

    def kv_block_bytes(self, kv_heads: int, head_dim: int) -> int:
        return 2 * BLOCK_SIZE * kv_heads * head_dim * DTYPES[self.kv_cache_dtype].itemsize

    def new_pages(self, count: int, page_bytes: int) -> Tensor:
        return torch.empty(count, page_bytes, dtype=torch.uint8)

    def new_kv_cache(self, place: KvPlace | int, kv_heads: int, head_dim: int) -> ReferenceKvCache:
        if isinstance(place, int):
            place = KvPlace(self.new_pages(place, self.kv_block_bytes(kv_heads, head_dim)))
        return ReferenceKvCache(place, kv_heads, head_dim, self.kv_cache_dtype)

    def rms_norm(
        self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, *, accumulate: bool = False
    ) -> None:
        _deliver(_rms_norm(x, gain, epsilon), out, accumulate)

    def layer_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        out.copy_(functional.layer_norm(x, gain.shape, gain, bias, epsilon))

    def softcap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * torch.tanh(x / cap))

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
