"""Writes rows of quantized weights into their layout. The GPU does it: numpy would be slow."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from engine_core.backends.cuda.device import Device, uploaded
from engine_core.backends.cuda.layouts import INT8, Field, PartLayout, Plane
from engine_core.backends.interface import Encoding, HostArray, QuantizedRows

_OF_BLOCKS = ("scales", "offsets")
_OF_RUNS = ("factors", "offset_factors", "zero_points")


def write_rows(
    device: Device, words: Tensor, part: PartLayout, outputs: slice, rows: QuantizedRows
) -> None:
    """Those `outputs` of a part take the rows, which are in the part's encoding."""
    packing, encoding = part.packing, rows.encoding
    assert packing
    codes = np.ascontiguousarray(rows.codes)
    if part.stride > part.inputs:
        codes = np.pad(codes, [(0, 0), (0, part.stride - part.inputs)])
    held = uploaded(device, codes.view(np.int32)).view(torch.uint8)
    if packing.levels == "e4m3":
        held = held * (held & 0x7F != 0x7F)  # the encoding counts its NaN as 0
    for plane in packing.planes:
        _write_plane(words, part, plane, outputs, held)
    for name in _OF_BLOCKS + _OF_RUNS:
        if field := getattr(packing, name):
            items = _bits(getattr(rows, name), packing.factor_zero if name == "factors" else 0)
            of_item = _inputs_of_item(encoding, name)
            _write_field(words, part, field, outputs, uploaded(device, items), of_item)
    for start, values, size, own in (
        (packing.row_scales, rows.row_scales, part.outputs, outputs),
        (packing.order, rows.order, part.inputs, slice(None)),
        (packing.column_scales, rows.column_scales, part.inputs, slice(None)),
    ):
        if values is not None:
            device.upload(values.view(np.int32), words[start:][:size][own])


def write_int8(
    device: Device, words: Tensor, part: PartLayout, outputs: slice, rows: HostArray
) -> None:
    """A run's step is the least bfloat16 with which its largest weight fits in a byte."""
    packing, weights = part.packing, uploaded(device, rows, torch.float32)
    assert packing
    runs = pad(weights, (0, part.stride - part.inputs)).reshape(len(rows), -1, INT8.run)
    scales = (runs.abs().amax(2) / 127).view(torch.int32) + 0xFFFF >> 16
    steps = (scales.clamp(min=1) << 16).view(torch.float32)
    codes = (runs / steps[..., None]).round_().add_(INT8.zero).to(torch.uint8)
    _write_plane(words, part, packing.planes[0], outputs, codes.flatten(1))
    _write_field(words, part, packing.scales, outputs, scales, INT8.run)


def _inputs_of_item(encoding: Encoding, name: str) -> int:
    return (encoding.block if name in _OF_BLOCKS else 0) or encoding.run


def _bits(values: HostArray, added: int) -> HostArray:
    if values.dtype.kind in "iu":
        return values.astype(np.int32) + added
    return values.view(f"u{values.itemsize}").astype(np.uint32).view(np.int32)


def _write_plane(
    words: Tensor, part: PartLayout, plane: Plane, outputs: slice, codes: Tensor
) -> None:
    groups, bits = part.stride // plane.group, codes >> plane.place & (1 << plane.bits) - 1
    # From [output, group, word, eight, thread, half] to [group, output, thread, word, half, eight].
    bits = bits.view(len(codes), groups, plane.words, -1, 4, 2).permute(1, 0, 4, 2, 5, 3)
    places = words[plane.start :][: groups * part.height * 4 * plane.words]
    own = places.view(groups, part.height, 4, plane.words)[:, outputs]
    own.copy_(_as_words(bits.flatten(4), plane.bits))


def _write_field(
    words: Tensor, part: PartLayout, field: Field, outputs: slice, items: Tensor, of_item: int
) -> None:
    if of_item > field.span:
        items = items[..., None].expand(-1, -1, of_item // field.span).flatten(1)
    items = pad(items, (0, field.words * 32 // field.bits - items.shape[1]))
    places = words[field.start :][: field.words * part.height].view(field.words, part.height)
    places[:, outputs] = _as_words(items.reshape(len(items), field.words, -1), field.bits).T


def _as_words(items: Tensor, bits: int) -> Tensor:
    """The last dimension fills one word, from its low end."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=items.device)
    return (items.to(torch.int32) << shifts).sum(-1, dtype=torch.int32)
