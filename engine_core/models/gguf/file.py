"""An opened GGUF file: its metadata, and where each tensor lies, over all parts of a split file.

Only headers are read, and nothing stays open or mapped. A file that opens is a model, has all of
its parts, and holds every byte of every tensor.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType

from engine_core.models.gguf.header import Header, Metadata, TensorEntry, read_header
from engine_core.models.gguf.names import part_names
from engine_core.proto.errors import ConfigError

# By general.type or general.architecture.
_IMAGES = "a projector (mmproj), which adds images or sound to a model"
_NOT_MODELS = {
    "mmproj": _IMAGES,
    "clip": _IMAGES,
    "adapter": "a LoRA adapter",
    "controlvector": "a control vector",
    "imatrix": "an importance matrix (imatrix), which is used to quantize a model",
}

_WITHDRAWN_TYPES = (4, 5, 31, 32, 33, 36, 37, 38)
_FIRST_IK_TYPE = 97


@dataclass(frozen=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]  # in numpy's order: (rows, columns), or (experts, rows, columns)
    type: GGMLQuantizationType
    path: Path  # of the part that holds it
    offset: int  # of its first byte in that part
    size: int  # in bytes


@dataclass(frozen=True)
class GgufFile:
    paths: tuple[Path, ...]
    metadata: Metadata
    tensors: Mapping[str, GgufTensor]

    @classmethod
    def open(cls, path: Path, *, with_weights: bool = True) -> "GgufFile":
        """`path` may be any part of a split file. Without weights, the file may end after its
        header."""
        headers = _read_parts(path)
        first_path, first = next(iter(headers.items()))
        _refuse_other_kinds(first_path, first.metadata)
        tensors: dict[str, GgufTensor] = {}
        for part, header in headers.items():
            placed = list(_place(part, header))
            if with_weights:
                _check_whole(part, header, placed)
            for tensor in placed:
                if tensors.setdefault(tensor.name, tensor) is not tensor:
                    raise ConfigError(f"Cannot read {part}: it repeats the tensor {tensor.name}.")
        declared = first.metadata.get("split.tensors.count", len(tensors))
        if len(headers) > 1 and declared != len(tensors):
            raise ConfigError(
                f"Cannot read {first_path}: it counts {declared} tensors, and its {len(headers)} "
                f"parts hold {len(tensors)}. They may come from different files."
            )
        return cls(tuple(headers), first.metadata, tensors)

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])


def _read_parts(path: Path) -> dict[Path, Header]:
    given = read_header(path)
    if (count := given.metadata.get("split.count", 0)) in (0, 1):  # merging leaves a count of 0
        return {path: given}
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count or path not in paths:
        raise ConfigError(
            f"Cannot read {path}: it is one of {count} parts, and to find the others its name "
            f"must end as in -00001-of-{count!s:0>5}.gguf."
        )
    if missing := [each.name for each in paths if not each.is_file()]:
        raise ConfigError(
            f"Cannot read {path}: it is one of {count} parts, and its folder lacks {len(missing)} "
            f"of them: {', '.join(missing[:3])}{', ...' if missing[3:] else '.'}"
        )
    headers = {each: given if each == path else read_header(each) for each in paths}
    for index, (each, header) in enumerate(headers.items()):
        if (stated := header.metadata.get("split.no")) != index:
            raise ConfigError(
                f"Cannot read {each}: its name makes split.no {index}, and it holds {stated}."
            )
    return headers


def _refuse_other_kinds(path: Path, metadata: Metadata) -> None:
    for key in ("general.type", "general.architecture"):
        if what := _NOT_MODELS.get(str(metadata.get(key))):
            raise ConfigError(f"{path} is not a model. It is {what}. Give the model's own file.")
    if not isinstance(metadata.get("general.architecture"), str):
        raise ConfigError(f"{path} is not a model, since it has no general.architecture.")


def _place(path: Path, header: Header) -> Iterator[GgufTensor]:
    alignment = header.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise ConfigError(
            f"Cannot read {path}: general.alignment is {alignment!r:.40}, and must be a power of 2."
        )
    start = header.size + -header.size % alignment
    for entry in header.tensors:
        kind = _type(path, entry)
        block, block_bytes = GGML_QUANT_SIZES[kind]
        if entry.shape[-1] % block:
            raise ConfigError(
                f"Cannot read {path}: the tensor {entry.name} has rows of {entry.shape[-1]}, and "
                f"its type {kind.name} needs a multiple of {block}."
            )
        size = math.prod(entry.shape) // block * block_bytes
        yield GgufTensor(entry.name, entry.shape, kind, path, start + entry.offset, size)


def _type(path: Path, entry: TensorEntry) -> GGMLQuantizationType:
    if (number := entry.type_number) in GGML_QUANT_SIZES:
        return GGMLQuantizationType(number)
    if number in _WITHDRAWN_TYPES:
        why = "which llama.cpp has withdrawn"
    elif number >= _FIRST_IK_TYPE:
        why = "which may belong to a fork of llama.cpp, such as ik_llama.cpp"
    else:
        why = f"and the installed gguf package knows types up to {max(GGML_QUANT_SIZES).value}"
    raise ConfigError(
        f"Cannot read {path}: the tensor {entry.name} has type {number}, {why}. Choose a file of "
        "another type, such as Q4_K_M."
    )


def _check_whole(path: Path, header: Header, tensors: list[GgufTensor]) -> None:
    needed = max((tensor.offset + tensor.size for tensor in tensors), default=0)
    if needed > header.file_size:
        raise ConfigError(
            f"Cannot read {path}: it is cut short. It has {header.file_size:,} bytes, and its "
            f"tensors need {needed:,}. Download it again."
        )
