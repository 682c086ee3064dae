"""How one layer's block of keys and values lies in its page, and the numbers of an FP8 block.

    | keys [KV heads][slots][head_dim] | values, the same | FP8 only: scales [KV heads][2][slots] |

A latent cache has no values. In FP8, each head of each token has a scale for its key and one for
its value; or, if it is latent, one for the rest of its key and one for the latent.

A stored value is always finite, since attention multiplies those that a row may not see by zero.
A token that is broken, or too large, stores NaN where only its score reads it, and a mask hides it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.pages import KvPlace
from engine_core.backends.torch_memory import kv_blocks

BLOCK_SIZE = 64
"""A tile of keys lies within one block, so it is one contiguous read."""

_STORED = {"float16": torch.float16, "float32": torch.float32, "fp8": torch.int8}

_LARGEST_CODE = tl.constexpr(448 / 256)
"""A code stands for its value in e4m3 over 256, which has the same bits as a float16."""


class Blocks(NamedTuple):
    keys: Tensor  # [blocks, KV heads, slots, head_dim]
    values: Tensor | None
    scales: Tensor | None
    latent: int


def block_bytes(kv_heads: int, head_dim: int, latent: int, dtype: str) -> int:
    numbers = (1 if latent else 2) * head_dim * _STORED[dtype].itemsize
    return BLOCK_SIZE * kv_heads * (numbers + (8 if dtype == "fp8" else 0))


def blocks_at(place: KvPlace, kv_heads: int, head_dim: int, latent: int, dtype: str) -> Blocks:
    if latent >= head_dim:
        raise ValueError(f"A latent of {latent} leaves nothing of a key of {head_dim}.")
    shape = 1 if latent else 2, kv_heads, BLOCK_SIZE, head_dim
    both, scales = kv_blocks(place, shape, _STORED[dtype]), None
    if dtype == "fp8":
        after = place._replace(offset=(place.offset or 0) + both.shape[1:].numel())
        scales = kv_blocks(after, (kv_heads, 2, BLOCK_SIZE), torch.float32)
    return Blocks(both[:, 0], None if latent else both[:, 1], scales, latent)


@triton.jit
def to_codes(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row of finite numbers as the nearest codes, and the scale that they are multiplied by.

    GPUs before sm_89 have no instruction for e4m3.
    """
    scales = tl.maximum(tl.max(tl.abs(x), axis=1), 1e-30)[:, None] / _LARGEST_CODE
    size = tl.abs(x) / scales
    # Adding 2**20 times a number's power of two leaves it three bits, rounded to even.
    power = tl.maximum(size, 2.0**-14).to(tl.int32, bitcast=True) & 0x7F800000
    large = (power + (20 << 23)).to(tl.float32, bitcast=True)
    bits = (size + large - large).to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    return (bits >> 7 | tl.where(x < 0, 128, 0)).to(tl.int8), scales


@triton.jit
def load_tile(
    places: tl.tensor, written: tl.tensor, HAS_FP8: tl.constexpr, AGAIN: tl.constexpr = False
) -> tl.tensor:
    """Keys or values, as they are multiplied. Both ways of widening a code are exact.

    A tile that is loaded `AGAIN` has a modifier, or the compiler would make one load of the two.
    """
    stored = tl.load(places, mask=written, other=0, cache_modifier=".cg" if AGAIN else "")
    if stored.dtype == tl.int8:
        if HAS_FP8:
            stored = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16) * (1 / 256)
        else:
            stored = (stored.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
    return stored
