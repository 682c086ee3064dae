"""Attention over the groups of tokens that an index chooses, a row at a time."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.interface import DTYPES, HeadNorm, IndexedShape, Rotation
from engine_core.backends.pages import KvPlace
from engine_core.backends.reference.attention import (
    BLOCK_SIZE,
    ReferenceKvCache,
    narrowed,
    sequences,
)
from engine_core.backends.torch_memory import kv_blocks


def part_bytes(shape: IndexedShape, dtype: str) -> tuple[int, int, int]:
    """Of a block's keys and values, its index keys, and its rope positions."""
    pair = 2 * BLOCK_SIZE * DTYPES[dtype].itemsize
    return pair * shape.kv_heads * shape.head_dim, pair * shape.index_dim, BLOCK_SIZE * 3 * 4


class ReferenceIndexedCache:
    """Its index is a cache of one head. The value of a group's last token is the group's key."""

    def __init__(self, place: KvPlace, shape: IndexedShape, dtype: str) -> None:
        self._shape, self._table = shape, place.table
        starts = np.cumsum([place.offset or 0, *part_bytes(shape, dtype)[:2]]).tolist()
        own, index, rope = (place._replace(offset=start) for start in starts)
        self._kv = ReferenceKvCache(own, shape.kv_heads, shape.head_dim, 0, dtype)
        self._index = ReferenceKvCache(index, 1, shape.index_dim, 0, dtype)
        self._token_keys, self._group_keys = self._index.keys[:, :, 0], self._index.values[:, :, 0]
        self._rope_positions = kv_blocks(rope, (BLOCK_SIZE, 3), torch.int32)

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Tensor,
        index: Tensor,
        rotation: Rotation[Tensor],
        norm: HeadNorm[Tensor],
        index_norm: HeadNorm[Tensor],
    ) -> None:
        dim, group, dtype = self._shape.index_dim, self._shape.group, self._token_keys.dtype
        self._kv.rope_and_store(batch, qkv, rotation, norm)
        self._index.rope_queries(batch, index[:, :-dim], rotation, index_norm)
        rope = batch.positions[:, None] if batch.rope_positions is None else batch.rope_positions
        of_keys = replace(index_norm, query_gain=index_norm.key_gain)
        for rows, positions, (blocks, slots) in sequences(batch, self._table):
            new = blocks[positions], slots[positions]
            self._token_keys[new] = narrowed(index[rows, -dim:], dtype)
            self._rope_positions[new] = torch.tensor(rope[rows])
            if not len(lasts := positions[(positions + 1) % group == 0]):
                continue
            members = lasts[:, None] + torch.arange(1 - group, 1)
            means = self._token_keys[blocks[members], slots[members]].float().mean(dim=1)
            firsts = members[:, 0]
            origins = self._rope_positions[blocks[firsts], slots[firsts]].numpy()
            at_firsts = replace(batch, positions=firsts.numpy(), rope_positions=origins)
            self._index.rope_queries(at_firsts, means, rotation, of_keys)
            self._group_keys[blocks[lasts], slots[lasts]] = narrowed(means, dtype)

    def attend(self, batch: Batch, qkv: Tensor, index: Tensor, scale: float, out: Tensor) -> None:
        kv_heads, head_dim, dim, group, chosen = self._shape
        for rows, positions, (blocks, slots) in sequences(batch, self._table):
            keys, values = self._kv.keys[blocks, slots], self._kv.values[blocks, slots]
            group_keys = self._group_keys[blocks, slots][group - 1 :: group].float()
            for row, position in enumerate(positions.tolist(), rows.start):
                complete = (position + 1) // group
                products = group_keys[:complete, None] * index[row, :-dim].view(-1, dim)
                scores = products.sum(dim=2).relu().sum(dim=1)
                best = scores.argsort(descending=True, stable=True)[:chosen]
                members = (best[:, None] * group + torch.arange(group)).flatten()
                seen = torch.cat([members, torch.arange(complete * group, position + 1)])
                queries = qkv[row, : out.shape[1]].view(kv_heads, -1, head_dim)
                weights = (queries @ keys[seen].float().permute(1, 2, 0) * scale).softmax(dim=-1)
                out[row] = (weights @ values[seen].float().transpose(0, 1)).flatten()
                if complete > chosen and scores.isnan().any():
                    out[row] = torch.nan
