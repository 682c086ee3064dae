"""The stored tensors of a quantized module: checking their shapes, and reading their raw values."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.interface import Encoding, HostArray, QuantizedRows
from engine_core.backends.interface.encodings import SCALE_TYPES
from engine_core.models.quantized.recipe import Block, Recipe
from engine_core.models.tensor_sources import STORED_DTYPES, SourceTensor, StoredTensor
from engine_core.proto.errors import ConfigError

T = TypeVar("T")

FLOATS = tuple(STORED_DTYPES)
# Scales that are stored as plain bytes are powers of two.
SCALE_NAMES = STORED_DTYPES | {"F8_E4M3": "float8_e4m3fn"}
SCALE_NAMES |= dict.fromkeys(("F8_E8M0", "U8"), "float8_e8m0fnu")

_RAW_TYPES: dict[str, np.dtype[Any]] = {
    **{code: SCALE_TYPES[name] for code, name in SCALE_NAMES.items()},
    "I8": np.dtype("i1"),
    "I32": np.dtype("<i4"),
    "I64": np.dtype("<i8"),
}


@dataclass(frozen=True)
class Module:
    """Takes one weight's tensors out of those that a checkpoint has left."""

    prefix: str  # of their names
    left: dict[str, StoredTensor]
    recipe: Recipe

    @property
    def blocks(self) -> list[Block]:
        return sorted({scheme.block for scheme in self.recipe.schemes})

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self.left

    def take(self, suffix: str, types: Sequence[str], axes: int | None = None) -> StoredTensor:
        if (tensor := self.left.pop(self.prefix + suffix, None)) is None:
            self.refuse(f"it has no {self.prefix}{suffix}")
        if tensor.stored_dtype not in types:
            self.refuse(f"{tensor.name} has type {tensor.stored_dtype}, not {' or '.join(types)}")
        if 0 in tensor.shape or axes not in (None, len(tensor.shape)):
            self.refuse(f"{tensor.name} has the shape {list(tensor.shape)}")
        return tensor

    def take_groups(self, suffix: str, inputs: int, run: int) -> StoredTensor | None:
        """Each input's group. None if the groups are simply one run of inputs after another."""
        if suffix not in self:
            return None
        self.expect(tensor := self.take(suffix, ("I32", "I64")), inputs)
        groups, in_runs = read(tensor), np.arange(inputs) // (run or inputs)
        if (groups == in_runs).all() or (groups == -1).all():  # -1 is for an order never set
            return None
        if (np.sort(groups) != in_runs).any():
            self.refuse(f"{tensor.name} does not put {run or inputs} inputs in each group")
        return tensor

    def expect(self, tensor: StoredTensor, *shape: int) -> None:
        if tensor.shape != shape:
            self.refuse(f"{tensor.name} is {list(tensor.shape)}, not {list(shape)}")

    def only(self, found: Iterable[T], tensor: StoredTensor, what: str) -> T:
        """The one setting, among those in the config, that explains a tensor's shape."""
        if len(choices := set(found)) != 1:
            amount = "more than one" if choices else "no"
            self.refuse(f"{tensor.name} is {list(tensor.shape)}, which fits {amount} {what}")
        return choices.pop()

    def bits(self, tensor: StoredTensor, codes: int) -> int:
        """Of the integers in a tensor that packs so many along its last axis."""
        widths = sorted({each.bits for each in self.recipe.schemes if each.type == "int"})
        fitting = (bits for bits in widths if words(codes, bits) == tensor.shape[-1])
        return self.only(fitting, tensor, f"width of {widths} bits for {codes} codes a row")

    def block(self, scales: StoredTensor, grid: Sequence[int], shape: Sequence[int]) -> Block:
        """The weights that share each of a `grid` of scales, in a matrix of that shape."""

        def fitting(block: Block) -> Iterator[Block]:
            sizes = [(size or whole, whole) for size, whole in zip(block, shape, strict=True)]
            if [-(-whole // size) for size, whole in sizes] == list(grid):
                yield Block(*(size if size < whole else 0 for size, whole in sizes))

        declared = self.blocks
        found = chain(*map(fitting, (Block(0, 0), Block(1, 0), *declared)))
        named = " or ".join(
            f"{each.outputs or 'all'} by {each.inputs or 'all'}" for each in declared
        )
        return self.only(found, scales, f"division of {list(shape)} weights into groups of {named}")

    def refuse(self, cause: str) -> NoReturn:
        raise ConfigError(
            f"The {self.recipe.method} weights of {self.prefix.rstrip('._')} do not agree with "
            f"each other or with the config: {cause}."
        )


@dataclass(frozen=True)
class QuantizedTensor(SourceTensor):
    format: Encoding
    codes: StoredTensor
    scales: StoredTensor
    zero_points: StoredTensor | None
    groups: StoredTensor | None  # each input's, with activation order

    @property
    def encoding(self) -> Encoding:
        return self.format

    @property
    def stored_type(self) -> str:
        return self.format.name

    @abstractmethod
    def read_rows(self, first: int, end: int) -> QuantizedRows: ...

    def _rows(self, codes: NDArray[np.uint8], scales: HostArray, **others: Any) -> QuantizedRows:
        """From codes that are in the model's own order of inputs."""
        # Integer arithmetic would hide a NaN.
        if not np.isfinite(scales.astype(np.float32, copy=False)).all():
            self._refuse(f"{self.scales.name} holds NaN or infinity")
        if not self.format.ordered:
            return QuantizedRows(self.format, codes, scales, **others)
        groups = read(self.groups) if self.groups else np.arange(self.shape[-1])
        order = groups.argsort(kind="stable").astype(np.int32)
        return QuantizedRows(self.format, codes.take(order, 1), scales, order=order, **others)

    def _refuse(self, cause: str) -> NoReturn:
        raise ConfigError(f"Cannot read {self.name} from {self.codes.file.path}: {cause}.")


def read(tensor: StoredTensor) -> HostArray:
    return tensor.file.read(tensor.offset, tensor.shape, _RAW_TYPES[tensor.stored_dtype])


def read_lines(tensor: StoredTensor, first: int, end: int, width: int) -> HostArray:
    """Of the tensor's values, cut into lines of that width."""
    dtype = _RAW_TYPES[tensor.stored_dtype]
    offset = tensor.offset + first * width * dtype.itemsize
    return tensor.file.read(offset, (end - first, width), dtype)


def words(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / 32)


def unpack(packed: HostArray, bits: int, count: int) -> NDArray[np.uint8]:
    """Each row is a stream of `count` codes, which starts at its first byte's lowest bit."""
    stream = np.ascontiguousarray(packed).view(np.uint8)
    if bits == 8:
        return stream[:, :count]
    if bits == 4:
        pairs = stream.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)[:, :count]
    # Any eight codes fill whole bytes.
    rows, eights = len(stream), -(-stream.shape[1] // bits)
    stream = np.pad(stream, ((0, 0), (0, eights * bits - stream.shape[1])))
    wide = np.pad(stream.reshape(rows, eights, bits), ((0, 0), (0, 0), (0, 8 - bits))).view("<u8")
    codes = np.concatenate([(wide >> at).astype(np.uint8) for at in range(0, 8 * bits, bits)], 2)
    masked: NDArray[np.uint8] = codes.reshape(rows, -1) & np.uint8(2**bits - 1)
    return masked[:, :count]
