"""Keys and values, their rotation, and attention over them."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Attention, HeadNorm, Rotation
from engine_core.backends.pages import KvPlace
from engine_core.backends.reference.rows import rms_normed
from engine_core.backends.torch_memory import kv_blocks

BLOCK_SIZE = 16


class ReferenceKvCache:
    def __init__(
        self, place: KvPlace, kv_heads: int, head_dim: int, latent: int, dtype: str
    ) -> None:
        self._kv_heads, self._head_dim, self._latent = kv_heads, head_dim, latent
        self._table = place.table
        shape = (1 if latent else 2, BLOCK_SIZE, kv_heads, head_dim)
        blocks = kv_blocks(place, shape, getattr(torch, dtype))
        self.keys, self.values = blocks[:, 0], blocks[:, -1, ..., : latent or head_dim]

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
            keys.copy_(rms_normed(keys, norm.key_gain, norm.epsilon))
            if norm.values:
                values.copy_(rms_normed(values, torch.ones(()), norm.epsilon))
        if rotation is not None:
            self._rotate(batch, keys, rotation)
        for rows, positions, (blocks, slots) in sequences(batch, self._table):
            for pool, new in ((self.keys, keys), (self.values, values)):
                pool[blocks[positions], slots[positions]] = narrowed(new[rows], pool.dtype)

    def rope_queries(
        self,
        batch: Batch,
        queries: Tensor,
        rotation: Rotation[Tensor] | None,
        norm: HeadNorm[Tensor] | None = None,
    ) -> None:
        heads = self._heads(queries[: len(batch.positions)])
        if norm is not None:
            heads.copy_(rms_normed(heads, norm.query_gain, norm.epsilon))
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
        count = out.shape[1] // self.values.shape[-1]
        by_kv_head = (self._kv_heads, count // self._kv_heads)
        queries = self._heads(qkv)[:, :count].view(len(qkv), *by_kv_head, -1)
        sinks = torch.full((count,), -math.inf) if sinks is None else sinks
        for rows, positions, (blocks, slots) in sequences(batch, self._table):
            keys, values = self.keys[blocks, slots].float(), self.values[blocks, slots].float()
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


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    rounded = x.to(dtype)
    return rounded.masked_fill(rounded.isinf(), torch.nan)


def _angles(batch: Batch, rotation: Rotation[Tensor]) -> Tensor:
    """Each row's cosines, then its sines."""
    if rotation.axes is None or batch.rope_positions is None:
        return rotation.table[torch.tensor(batch.positions)]
    positions = batch.rope_positions[:, np.tile(rotation.axes, 2)]
    return rotation.table.gather(0, torch.tensor(positions, dtype=torch.int64))


def sequences(batch: Batch, table: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each sequence's rows, their positions, and the blocks and slots of its whole context."""
    for index, start in enumerate(batch.table_starts(table)):
        rows = slice(batch.row_starts[index], batch.row_starts[index + 1])
        context = np.arange(batch.positions[rows][-1] + 1)
        slots = np.stack([batch.block_ids[start + context // BLOCK_SIZE], context % BLOCK_SIZE])
        yield rows, torch.tensor(batch.positions[rows]), torch.tensor(slots)
