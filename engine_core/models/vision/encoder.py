"""What differs between towers: their modules, how they read pixels, and where their tokens lie.

Every tower is a transformer over an image's patches, in which a square of `merge` by `merge`
patches becomes one token. An encoder holds transformers' modules, under the names that transformers
gives them, and runs them a few patches at a time. Attention is left to `encoding.py`, since it is
the one part that needs all of the patches.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from engine_core.backends.interface import HostArray

Layouts = dict[str, tuple[str, tuple[int, ...]]]  # each array's dtype and shape
Patches = dict[str, Tensor]  # each has a row for each patch


class Encoder(nn.Module, ABC):
    settings: Any  # transformers' vision config
    merge: int

    default_mean = default_std = (0.5, 0.5, 0.5)
    multimodal_rope = False
    breaks_lines = False  # whether a token of text follows each line of an image's tokens
    size_option: str | None = None  # of mm_processor_kwargs, if an image's size has no bound
    attention_scale: float | None = None  # by default, the usual one
    taps: Sequence[int] = ()  # the layers whose results also give an output, for the early layers

    @property
    def token_side(self) -> int:
        """The pixels that one token covers, each way."""
        return int(self.settings.patch_size * self.merge)

    @property
    def pixel_rule(self) -> str:
        return f"a multiple of {self.token_side} pixels each way"

    def takes(self, height: int, width: int) -> bool:
        return all(edge > 0 and edge % self.token_side == 0 for edge in (height, width))

    def size_value(self, tokens: int) -> int:
        """The value of `size_option` under which no image has more tokens."""
        return tokens * self.token_side**2

    def processed_size(self, arrays: Mapping[str, HostArray]) -> tuple[int, int]:
        """The height and width of an image that comes as the arrays of transformers' processor."""
        return 0, 0

    def processed_layouts(self, height: int, width: int) -> Layouts:
        """Those arrays, if the encoder takes them."""
        return {}

    def arrange(self, pixels: Tensor) -> Tensor:
        """From [height, width, 3] to what `patches` takes: the processor's `pixel_values`."""
        return pixels.permute(2, 0, 1).contiguous()

    def cells(self, rows: int, columns: int) -> Tensor:
        """[tokens, merge * merge]: the patches of each token, in a grid of so many patches."""
        grid = torch.arange(rows * columns).view(-1, self.merge, columns // self.merge, self.merge)
        return grid.transpose(1, 2).reshape(-1, self.merge**2)

    @property
    @abstractmethod
    def blocks(self) -> Sequence[Any]:
        """Its layers."""

    @abstractmethod
    def patches(self, values: Tensor, rows: int, columns: int) -> Patches:
        """What `embed` and `project` need to know of each patch. This must be quick."""

    @abstractmethod
    def embed(self, patches: Patches) -> Tensor:
        """The first layer's input."""

    @abstractmethod
    def project(self, block: Any, x: Tensor, patches: Patches) -> Sequence[Tensor]:
        """The queries, keys and values, each [patches, heads, head_dim]."""

    @abstractmethod
    def finish(self, block: Any, x: Tensor, attended: Tensor) -> Tensor:
        """The rest of a layer, after attention."""

    @abstractmethod
    def output(self, cells: Tensor, tap: int | None) -> Tensor:
        """From [tokens, merge * merge, width] to the decoder's rows. `tap` indexes `taps`."""


def rotate(x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    """Rope, in which value i of the last dimension pairs with i plus half its width."""
    first, second = x.chunk(2, dim=-1)
    return x * cosines + torch.cat((-second, first), dim=-1) * sines


def raster(rows: int, columns: int, device: torch.device) -> Tensor:
    """[patches, 2]: each patch's row and column, line by line."""
    return torch.cartesian_prod(*(torch.arange(n, device=device) for n in (rows, columns)))
