"""The formats that store a matrix as [outputs, inputs], beside a grid of scales.

They are compressed-tensors, FP8, ModelOpt's and gpt-oss's MXFP4. Codes of under 8 bits are packed
along a row, and a stack of experts has one more axis in front.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.interface import Encoding, HostArray, QuantizedRows
from engine_core.backends.interface.encodings import MXFP4_A16, fp8, integers, nvfp4
from engine_core.models.quantized.recipe import Block
from engine_core.models.quantized.stored import (
    FLOATS,
    SCALE_NAMES,
    Module,
    QuantizedTensor,
    read,
    read_lines,
    unpack,
    words,
)
from engine_core.models.tensor_sources import SourceTensor, StoredTensor

_POWERS = ("F8_E8M0", "U8")


@dataclass(frozen=True)
class _OutputMajor(QuantizedTensor):
    block_outputs: int = 1  # as in a `Block`
    tensor_scale: StoredTensor | None = None

    def read_rows(self, first: int, end: int) -> QuantizedRows:
        height, others = self.block_outputs or self.shape[-2], dict[str, Any]()
        matrices, outputs = np.divmod(np.arange(first, end), self.shape[-2])
        lines = matrices * -(-self.shape[-2] // height) + outputs // height  # of the grid
        if self.zero_points:
            others["zero_points"] = self._read_zeros(self.zero_points, lines)
        if self.tensor_scale:
            others["row_scales"] = np.full(end - first, self._read_number(self.tensor_scale))
        return self._rows(
            self._read_codes(first, end), self._read_grid(self.scales, lines), **others
        )

    def _read_codes(self, first: int, end: int) -> NDArray[np.uint8]:
        width = math.prod(self.codes.shape) // math.prod(self.shape[:-1])
        stored = read_lines(self.codes, first, end, width)
        if self.codes.stored_dtype == "I8":
            return self._unsigned(stored, self.codes)
        codes = unpack(stored, self.format.bits, self.shape[-1])
        if self.codes.stored_dtype == "F8_E4M3" and (codes | 0x80).max() == 0xFF:
            self._refuse("it holds NaN")
        return codes

    def _read_grid(self, grid: StoredTensor, lines: NDArray[np.intp]) -> HostArray:
        width = self.format.runs(self.shape[-1])
        spanned = read_lines(grid, int(lines[0]), int(lines[-1]) + 1, width)
        return spanned.take(lines - int(lines[0]), axis=0)

    def _read_zeros(self, zeros: StoredTensor, lines: NDArray[np.intp]) -> NDArray[np.uint8]:
        if zeros.stored_dtype == "I8":
            return self._unsigned(self._read_grid(zeros, lines), zeros)
        # They are packed down each column, and 32 of them always fill whole words.
        bits, skipped = self.format.bits, int(lines[0]) // 32 * 32
        end = int(lines[-1]) + 1
        packed = read_lines(zeros, words(skipped, bits), words(end, bits), zeros.shape[1])
        return unpack(packed.T, bits, end - skipped).T[lines - skipped]

    def _read_number(self, tensor: StoredTensor) -> np.float32:
        number = np.float32(read(tensor).astype(np.float32).item())
        unusable = 0 if self.format.row_scales == "divide" else math.inf
        if np.isnan(number) or abs(number) == unusable:
            self._refuse(f"{tensor.name} is {number}")
        return number

    def _unsigned(self, signed: HostArray, origin: StoredTensor) -> NDArray[np.uint8]:
        bits = self.format.bits
        codes: NDArray[np.uint8] = signed.view(np.uint8) + np.uint8(2 ** (bits - 1))
        if bits < 8 and codes.max() >> bits:
            self._refuse(
                f"{origin.name} holds a value that needs more than the config's {bits} bits"
            )
        return codes


def take_matrix(module: Module, suffix: str) -> QuantizedTensor:
    """Of a module whose codes are in its `weight` or `weight_packed`."""
    types = {"I32": "int", "I8": "int", "U8": "float", "F8_E4M3": "float"}
    declared = {scheme.type for scheme in module.recipe.schemes}
    allowed = [stored for stored, kind in types.items() if kind in declared]
    codes = module.take(suffix, allowed or FLOATS, 2)
    if types.get(codes.stored_dtype) == "int":
        return _take_integers(module, codes)
    # Floats are symmetric, though older libraries saved their zeros.
    module.left.pop(f"{module.prefix}weight_zero_point", None)
    if codes.stored_dtype == "U8":
        return _take_fp4(module, codes)
    # The "inverse" is of the number that made the codes, so both of these multiply.
    name = "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"
    scales = module.take(name, (*FLOATS, *_POWERS))
    block = module.block(scales, _grid(scales), codes.shape)
    format = fp8(block.inputs, SCALE_NAMES[scales.stored_dtype])
    return _matrix(module, codes.shape, format, codes, scales, block)


def _take_integers(module: Module, codes: StoredTensor) -> QuantizedTensor:
    schemes = [scheme for scheme in module.recipe.schemes if scheme.type == "int"]
    shape, bits = codes.shape, max(scheme.bits for scheme in schemes)
    if codes.stored_dtype == "I32":
        module.expect(stored_shape := module.take("weight_shape", ("I64", "I32")), 2)
        shape = tuple(read(stored_shape).tolist())
        if shape[0] != codes.shape[0]:
            module.refuse(f"{codes.name} has {codes.shape[0]} rows, and weight_shape {shape[0]}")
        bits = module.bits(codes, shape[1])
    scales, zeros = module.take("weight_scale", FLOATS), None
    block = module.block(scales, grid := _grid(scales), shape)
    may_be_symmetric = any(scheme.symmetric for scheme in schemes if scheme.bits == bits)
    if "weight_zero_point" in module or not may_be_symmetric:
        zeros = module.take("weight_zero_point", ("I32", "I8"))
        packed = (words(grid[0], bits), *grid[1:])
        module.expect(zeros, *(packed if zeros.stored_dtype == "I32" else scales.shape))
    groups = module.take_groups("weight_g_idx", shape[1], block.inputs)
    scale_type = SCALE_NAMES[scales.stored_dtype]
    format = integers(bits, block.inputs, scale_type, zero_points=bool(zeros), ordered=bool(groups))
    matrix = _matrix(module, shape, format, codes, scales, block)
    return replace(matrix, zero_points=zeros, groups=groups)


def _take_fp4(module: Module, codes: StoredTensor) -> QuantizedTensor:
    shape = (codes.shape[0], 2 * codes.shape[1])
    scales, format, own = module.take("weight_scale", ("F8_E4M3", *_POWERS)), MXFP4_A16, None
    if scales.stored_dtype == "F8_E4M3":
        multiplies = module.recipe.method == "modelopt"
        format = nvfp4("multiply" if multiplies else "divide")
        own = module.take("weight_scale_2" if multiplies else "weight_global_scale", FLOATS)
        module.expect(own, *[1] * len(own.shape))
    module.expect(scales, shape[0], format.runs(shape[1]))
    return replace(
        _matrix(module, shape, format, codes, scales, Block(1, format.run)), tensor_scale=own
    )


def _matrix(
    module: Module,
    shape: tuple[int, ...],
    format: Encoding,
    codes: StoredTensor,
    scales: StoredTensor,
    block: Block,
) -> _OutputMajor:
    name = f"{module.prefix}weight"
    return _OutputMajor(name, shape, format, codes, scales, None, None, block.outputs)


def _grid(scales: StoredTensor) -> tuple[int, ...]:
    """One scale for a tensor or for each row may be stored with fewer axes."""
    return (*scales.shape, 1, 1)[: max(2, len(scales.shape))]


def take_fp8_shards(module: Module) -> Iterator[QuantizedTensor]:
    """Qwen4's table of n-grams, whose many tensors share one scale."""
    scale = module.take("weight_scale", FLOATS)
    module.expect(scale, *[1] * len(scale.shape))
    format = fp8(0, SCALE_NAMES[scale.stored_dtype])
    for suffix in takewhile(module.__contains__, map("shard_{}.weight".format, count())):
        codes = module.take(suffix, ["F8_E4M3"], 2)
        yield _OutputMajor(codes.name, codes.shape, format, codes, scale, None, None, 0)


def take_fp8_stack(module: Module) -> QuantizedTensor:
    """Experts as transformers 5 can save them, with `_scale_inv` after the stack's name."""
    codes = module.take("", ["F8_E4M3"], 3)
    scales = module.take("_scale_inv", (*FLOATS, *_POWERS), 3)
    experts, outputs, _ = codes.shape
    module.expect(scales, experts, *scales.shape[1:])
    if scales.shape[1:] == (2, 1) and outputs % 2 == 0 and Block(0, 0) in module.blocks:
        block = Block(outputs // 2, 0)  # one scale for the gate, and one for the up
    else:
        block = module.block(scales, scales.shape[1:], codes.shape[1:])
    if outputs % (block.outputs or 1) and "gate_up" in codes.name:
        module.refuse(f"its gate and up together are not whole blocks of {block.outputs} outputs")
    format = fp8(block.inputs, SCALE_NAMES[scales.stored_dtype])
    return _OutputMajor(codes.name, codes.shape, format, codes, scales, None, None, block.outputs)


@dataclass(frozen=True)
class _EveryOther(SourceTensor):
    """The even or the odd rows of one matrix in a stack."""

    stack: _OutputMajor
    first_row: int

    @property
    def encoding(self) -> Encoding:
        return self.stack.encoding

    @property
    def stored_type(self) -> str:
        return self.stack.stored_type

    def read_rows(self, first: int, end: int) -> QuantizedRows:
        return self.stack.read_rows(self.first_row + 2 * first, self.first_row + 2 * end - 1)[::2]


def take_mxfp4_stack(module: Module) -> Iterator[SourceTensor]:
    """gpt-oss's experts, one by one. Its gates and ups take turns in one matrix."""
    codes, scales = module.take("_blocks", ["U8"], 4), module.take("_scales", _POWERS, 3)
    module.expect(codes, *scales.shape, 16)
    _, outputs, inputs = shape = (*scales.shape[:2], 32 * scales.shape[2])
    stack = _OutputMajor(module.prefix, shape, MXFP4_A16, codes, scales, None, None)
    experts, _, own_name = module.prefix.rpartition(".")
    if (by_turns := own_name == "gate_up_proj") and outputs % 2:
        module.refuse(f"it has {outputs} outputs, which cannot be gates and ups by turns")
    for expert in range(shape[0]):
        if not by_turns:
            yield stack.part(expert * outputs, outputs, f"{experts}.{expert}.{own_name}.weight")
            continue
        for turn, half in enumerate(("gate_proj", "up_proj")):
            name = f"{experts}.{expert}.{half}.weight"
            yield _EveryOther(name, (outputs // 2, inputs), stack, expert * outputs + turn)
