"""Every operation in plain torch: the readable definition that the other backends must match.

torch picks its kernels by shape, so this backend promises a tolerance, and not equal bits.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine_core.backends import host
from engine_core.backends.batch import NO_TOKEN, Add, Allow, Batch, Draw, Floats, Scores, Shrink
from engine_core.backends.interface import DTYPES, Forward, HostArray, MatrixShape
from engine_core.backends.noise import gumbel_noise, noise_key
from engine_core.proto.errors import ConfigError

BLOCK_SIZE = 16

# Weights are widened this many at a time, so that no float32 copy of a whole matrix exists.
_WIDENED_WEIGHTS = 2**20


class ReferenceMatrix:
    def __init__(self, shape: MatrixShape, dtype: str) -> None:
        self._gated = shape.gated
        self._weights = torch.empty(shape.outputs, shape.inputs, dtype=getattr(torch, dtype))

    def write(self, first_output: int, weights: HostArray) -> None:
        rows = torch.from_numpy(weights.astype(np.float32))
        self._weights[first_output : first_output + len(rows)] = rows

    def embed(self, batch: Batch, out: Tensor) -> None:
        out.copy_(self._weights[torch.tensor(batch.token_ids)])

    def linear(
        self, x: Tensor, out: Tensor, *, bias: Tensor | None = None, accumulate: bool = False
    ) -> None:
        pieces = self._weights.split(math.ceil(_WIDENED_WEIGHTS / x.shape[1]))  # type: ignore[no-untyped-call]
        y = torch.cat([x @ piece.float().T for piece in pieces], dim=1)
        if bias is not None:
            y += bias
        if self._gated:
            gate, up = y.chunk(2, dim=1)
            y = functional.silu(gate) * up
        out.copy_(out + y if accumulate else y)


class ReferenceKvCache:
    def __init__(self, num_blocks: int, kv_heads: int, head_dim: int, dtype: str) -> None:
        self._kv_heads, self._head_dim = kv_heads, head_dim
        shape = (num_blocks * BLOCK_SIZE, kv_heads, head_dim)
        self._keys = torch.empty(shape, dtype=getattr(torch, dtype))
        self._values = torch.empty_like(self._keys)

    def rope_and_store(self, batch: Batch, qkv: Tensor, rope: Tensor) -> None:
        queries, keys, values = self._heads(qkv)
        cos, sin = rope[torch.tensor(batch.positions), None].chunk(2, dim=-1)
        for heads in (queries, keys):
            low, high = heads.chunk(2, dim=-1)
            heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        largest = torch.finfo(self._keys.dtype).max
        for rows, positions, slots in _sequences(batch):
            for pool, new in ((self._keys, keys), (self._values, values)):
                pool[slots[positions]] = new[rows].clamp(-largest, largest).to(pool.dtype)

    def attend(self, batch: Batch, qkv: Tensor, scale: float, out: Tensor) -> None:
        queries = self._heads(qkv)[0]
        for rows, positions, slots in _sequences(batch):
            keys, values = self._keys[slots].float(), self._values[slots].float()
            visible = torch.arange(len(slots)) <= positions[:, None]
            # A mask does not hide NaN, so a broken token would spoil the rows before it too.
            broken = (keys + values).isnan().flatten(1).any(1)
            attended = functional.scaled_dot_product_attention(
                queries[None, rows].transpose(1, 2),
                keys[None].nan_to_num().transpose(1, 2),
                values[None].nan_to_num().transpose(1, 2),
                attn_mask=visible,
                scale=scale,
                enable_gqa=True,
            )
            out[rows] = attended[0].transpose(0, 1).flatten(1)
            out[rows][(visible & broken).any(1)] = torch.nan

    def _heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        heads = qkv.unflatten(1, (-1, self._head_dim))  # type: ignore[no-untyped-call]
        return torch.tensor_split(heads, [-2 * self._kv_heads, -self._kv_heads], dim=1)


def _sequences(batch: Batch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each sequence's rows, their positions, and the slot of every position in its context."""
    for index, table in enumerate(batch.block_starts):
        rows = slice(batch.row_starts[index], batch.row_starts[index + 1])
        context = np.arange(batch.positions[rows][-1] + 1)
        slots = batch.block_ids[table + context // BLOCK_SIZE] * BLOCK_SIZE + context % BLOCK_SIZE
        yield rows, torch.tensor(batch.positions[rows]), torch.tensor(slots)


class ReferenceBackend:
    name = "reference"
    kernel_version = f"torch-{torch.__version__}"
    block_size = BLOCK_SIZE

    def __init__(self, threads: int, kv_cache_dtype: str) -> None:
        self.threads = threads
        self.kv_cache_dtype = kv_cache_dtype
        torch.set_num_threads(threads)

    def free_memory(self) -> int:
        return host.free_memory()

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32)

    def write(self, tensor: Tensor, values: Floats) -> None:
        tensor.copy_(torch.tensor(values))

    def read(self, tensor: Tensor) -> Floats:
        return tensor.numpy().copy()

    def take_rows(self, x: Tensor, rows: Sequence[int], out: Tensor) -> None:
        out.copy_(x[list(rows)])

    def new_matrix(self, shape: MatrixShape, format: str) -> ReferenceMatrix:
        if format not in DTYPES:
            raise ConfigError("The reference backend does not quantize. Use --backend cpu.")
        return ReferenceMatrix(shape, format)

    def kv_block_bytes(self, kv_heads: int, head_dim: int) -> int:
        return 2 * BLOCK_SIZE * kv_heads * head_dim * DTYPES[self.kv_cache_dtype].itemsize

    def new_kv_cache(self, num_blocks: int, kv_heads: int, head_dim: int) -> ReferenceKvCache:
        return ReferenceKvCache(num_blocks, kv_heads, head_dim, self.kv_cache_dtype)

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor) -> None:
        out.copy_(x * torch.rsqrt(x.square().mean(dim=1, keepdim=True) + epsilon) * gain)

    def record(self, forward: Forward) -> Forward:
        return forward

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_pick(_edited(row, draw), draw) for row, draw in zip(logits, draws, strict=True)]

    def score(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Scores:
        chosen = torch.tensor(token_ids, dtype=torch.int64)[:, None]
        logprobs = logits.log_softmax(dim=1)
        likeliest = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
        return Scores(
            logprobs=logprobs.gather(1, chosen)[:, 0].numpy(),
            ranks=(1 + (logits > logits.gather(1, chosen)).sum(dim=1)).int().numpy(),
            top_token_ids=likeliest.int().numpy(),
            top_logprobs=logprobs.gather(1, likeliest).numpy(),
        )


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
