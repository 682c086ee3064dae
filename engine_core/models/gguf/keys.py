"""An architecture's own metadata, read with its types checked.

Every key that is read is noted. Whatever is left at the end is unknown and might change results,
so the file is refused.
"""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import numpy as np

from engine_core.models.gguf.file import GgufFile
from engine_core.proto.errors import ConfigError

Config = dict[str, Any]

Size = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Divisor = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Layers = Annotated[int, msgspec.Meta(ge=0, le=4096)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]

_REQUIRED: Any = object()
_LONGEST_VECTOR = 4096


class Keys:
    """Keys are named without the architecture's prefix."""

    def __init__(self, file: GgufFile) -> None:
        self._file, self._prefix = file, f"{file.architecture}."
        # Those of prism describe a rotation of the weights.
        self._unread = {key for key in file.metadata if key.startswith((self._prefix, "prism."))}
        self.blocks: int = self.get("block_count", Layers)
        self.mtp_layers: int = self.get("nextn_predict_layers", Layers, 0)
        self.layers = range(self.blocks - self.mtp_layers)
        if not self.layers:
            raise ConfigError(f"{self._prefix}block_count leaves the model no layers.")
        if not any(name.startswith("blk.0.") for name in file.tensors):
            raise ConfigError(
                "it has no tensors of blk.0, so it is not a whole model. It may hold only a "
                "vocabulary or an MTP head."
            )

    def get(self, key: str, kind: Any = Size, default: Any = _REQUIRED) -> Any:
        self._unread.discard(key := self._prefix + key)
        if key not in self._file.metadata:
            if default is _REQUIRED:
                raise ConfigError(f"it has no {key}.")
            return default
        try:
            return msgspec.convert(value := self._file.metadata[key], kind)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{key} is {value!r:.80}. {error}.") from None

    def by_layer(self, key: str, kind: Any = Size, default: Any = _REQUIRED) -> list[Any]:
        """The key holds either a list or one value for all layers."""
        value = self.get(key, kind | list[kind], default)
        if not isinstance(value, list):
            return [value for _ in self.layers]
        if len(value) not in (len(self.layers), self.blocks):
            raise ConfigError(
                f"{self._prefix}{key} has {len(value)} entries, for {self.blocks} layers."
            )
        return value[: len(self.layers)]

    def size(self, key: str, default: Any = _REQUIRED, among: list[bool] | None = None) -> Any:
        """One size for all layers, or for those chosen. A layer without that part has 0."""
        chosen = zip(self.by_layer(key, Size, default), among or [True] * self.blocks, strict=False)
        if len(sizes := {size for size, counts in chosen if counts and size}) > 1:
            raise ConfigError(
                f"{self._prefix}{key} differs among layers ({min(sizes)} to {max(sizes)}), which "
                "is not supported."
            )
        if not sizes and default is _REQUIRED:
            raise ConfigError(f"{self._prefix}{key} is 0.")
        return sizes.pop() if sizes else default

    def sizes(self, **keys: str) -> Config:
        return {name: self.size(key) for name, key in keys.items()}

    def expect(self, key: str, *values: object) -> None:
        """For a key that may be absent, and otherwise must say what the family does anyway."""
        if (given := self.get(key, Any, values[0])) not in values:
            raise ConfigError(
                f"{self._prefix}{key} is {given!r:.80}, and only {values[0]!r} is supported."
            )

    def pass_over(self, key: str, *values: object) -> None:
        """For a key that means nothing if it has one of these values."""
        if self._file.metadata.get(self._prefix + key) in values:
            self._unread.discard(self._prefix + key)

    def ignore(self, *starts: str) -> None:
        """The keys that start so decide no result."""
        ignored = tuple(self._prefix + start for start in starts)
        self._unread = {key for key in self._unread if not key.startswith(ignored)}

    def refuse_unread(self) -> None:
        if names := [f"{key:.100}" for key in sorted(self._unread)]:
            raise ConfigError(
                f"it sets {', '.join(names[:5])}{', ...' if names[5:] else ''}, which may change "
                "the model's results and is not supported."
            )

    def has(self, tensor: str) -> bool:
        return tensor in self._file.tensors

    def layers_with(self, *tensors: str) -> list[bool]:
        """Whether each layer has any of these tensors."""
        return [any(self.has(f"blk.{i}.{name}") for name in tensors) for i in self.layers]

    def any_layer_has(self, *tensors: str) -> bool:
        return any(self.layers_with(*tensors))

    def rows(self, tensor: str) -> int:
        if not self.has(tensor):
            raise ConfigError(f"it has no tensor {tensor}, so it is not a whole model.")
        return self._file.tensors[tensor].shape[0]

    def vector(self, tensor: str) -> list[float]:
        """A short one that holds settings. Empty if there is none."""
        if not (entry := self._file.tensors.get(tensor)):
            return []
        if entry.type.name != "F32" or entry.size > 4 * _LONGEST_VECTOR:
            raise ConfigError(f"the tensor {tensor} must be at most {_LONGEST_VECTOR} F32 values.")
        try:
            values = np.fromfile(entry.path, "<f4", entry.size // 4, offset=entry.offset)
        except (OSError, ValueError) as error:
            raise ConfigError(f"the tensor {tensor} cannot be read: {error}") from None
        if values.nbytes < entry.size:  # only a file that is opened without its weights ends early
            return [1.0] * (entry.size // 4)
        return [float(each) for each in values]


Architecture = Callable[[Keys], Config]
