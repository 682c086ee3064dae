"""One image's pass through a tower, cut into slices that may run in different steps.

    stage 0            embed some patches, and make their queries, keys and values for layer 0
    stage 1 to depth   attend and finish layer `stage - 1` for some patches, and likewise make
                       their queries, keys and values for the next layer
    stage depth + 1    turn the patches of some tokens into the decoder's rows

The slices depend only on the image's size, so the bits do not depend on how steps group them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from engine_core.models.vision.encoder import Encoder


class Slice(NamedTuple):
    stage: int
    rows: slice  # of patches, or in the last stage of tokens
    flops: float  # about


def slices_of(encoder: Encoder, patches: int, most_rows: int) -> list[Slice]:
    depth, width = len(encoder.blocks), encoder.settings.hidden_size
    projection, attention = 6 * width**2, 4 * width * patches
    layer = 2 * sum(weight.numel() for weight in encoder.blocks[0].parameters())
    embedding = 6 * encoder.settings.patch_size**2 * width
    merger = 2 * encoder.merge**2 * width**2 * (1 + len(encoder.taps))
    stages = [  # how many rows each has, and what one costs
        (patches, embedding + projection),
        *[(patches, attention + layer)] * (depth - 1),
        (patches, attention + layer - projection),
        (patches // encoder.merge**2, merger),
    ]
    return [
        Slice(stage, rows, (rows.stop - rows.start) * flops)
        for stage, (count, flops) in enumerate(stages)
        for rows in _even_parts(count, most_rows)
    ]


def _even_parts(count: int, most: int) -> Iterator[slice]:
    parts = -(-count // most)
    return (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))


class Pass:
    """Holds the activations between slices, which must be run in order."""

    def __init__(self, encoder: Encoder, values: Tensor, rows: int, columns: int) -> None:
        self._encoder, self._blocks = encoder, encoder.blocks
        self._patches = encoder.patches(values, rows, columns)
        self._cells = encoder.cells(rows, columns).to(values.device)
        self._parts: list[Sequence[Tensor]] = []  # of the stage that is under way
        self._x = torch.empty(0)  # a layer's input, or the last one's output
        self._qkv: list[Tensor] = []  # that layer's, each [1, heads, patches, head_dim]
        self._tapped: list[Tensor] = []
        self.outputs: list[Tensor] = []  # the embeddings, then what each early layer gets

    def run(self, stage: int, rows: slice) -> None:
        if stage > len(self._blocks):
            self._output(rows)
            return
        encoder, patches = self._encoder, {name: t[rows] for name, t in self._patches.items()}
        if stage == 0:
            x = encoder.embed(patches)
        else:
            x = encoder.finish(self._blocks[stage - 1], self._x[rows], self._attend(rows))
        qkv = encoder.project(self._blocks[stage], x, patches) if stage < len(self._blocks) else ()
        self._parts.append((x, *qkv))
        if rows.stop == self._cells.numel():
            self._x, *qkv = self._joined()
            self._qkv = [each.transpose(0, 1)[None] for each in qkv]
            if stage - 1 in encoder.taps:
                self._tapped.append(self._x)

    def _attend(self, rows: slice) -> Tensor:
        queries, keys, values = self._qkv
        attended = scaled_dot_product_attention(
            queries[:, :, rows],
            keys,
            values,
            scale=self._encoder.attention_scale,
            enable_gqa=queries.shape[1] != keys.shape[1],
        )
        return attended[0].transpose(0, 1).flatten(1)

    def _output(self, tokens: slice) -> None:
        cells, sources = self._cells[tokens], [(None, self._x), *enumerate(self._tapped)]
        self._parts.append([self._encoder.output(x[cells], tap) for tap, x in sources])
        if tokens.stop == len(self._cells):
            self.outputs = self._joined()

    def _joined(self) -> list[Tensor]:
        parts, self._parts, self._qkv = self._parts, [], []
        return [torch.cat(each) for each in zip(*parts, strict=True)]
