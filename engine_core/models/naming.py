"""From the names that checkpoints give their tensors to the one set that a family knows.

The same weights are saved bare, inside a model with a head or a tower, and by older libraries.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, chain, count, takewhile

from engine_core.models.tensor_sources import Interleaved, SourceTensor, StoredTensor
from engine_core.proto.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Naming:
    """Unless noted, names are given as regular expressions, which may match anywhere."""

    renames: Mapping[str, str] = field(default_factory=dict)  # applied in order
    ignored: tuple[str, ...] = ()  # stored names of what the model does not use
    # A stack of matrices, and the names of the equal parts of each, with {} for its number.
    stacks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # A matrix, and the vectors that may be stored in its place, whose values take turns in row {}.
    # These are the literal ends of names.
    interleaved: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    precise: tuple[str, ...] = ()  # small matrices that are held in float32, whatever the rest are
    # These two have whole names for keys. A matrix that is known by its shards, and their rows:
    shards: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    # Ignored integers that follow from the config. If they are stored, they must agree with it.
    constants: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def rename(self, name: str) -> str:
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def ignores(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self.ignored)

    def is_stack(self, name: str) -> bool:
        return any(re.search(pattern, self.rename(name)) for pattern in self.stacks)

    def sets_dtype(self, name: str, tensor: SourceTensor) -> bool:
        """Whether it is among the matrices, whose type is the model's."""
        return len(tensor.shape) == 2 and not any(re.search(each, name) for each in self.precise)

    def apply(self, stored: Iterable[SourceTensor]) -> dict[str, SourceTensor]:
        tensors: dict[str, SourceTensor] = {}
        for whole in stored:
            if self.ignores(whole.name):
                self._check_constant(whole)
                continue
            for name, tensor in self._unstack(self.rename(whole.name), whole):
                if (other := tensors.setdefault(name, tensor)) is not tensor:
                    raise ConfigError(f"Both {other.name} and {tensor.name} are the weight {name}.")
        for end, parts in self.interleaved.items():
            first = parts[0].format(0)
            for prefix in [name.removesuffix(first) for name in tensors if name.endswith(first)]:
                _interleave(tensors, prefix + end, [prefix + part for part in parts])
        return tensors

    def _check_constant(self, tensor: SourceTensor) -> None:
        if not (isinstance(tensor, StoredTensor) and tensor.stored_type == "I64"):
            return
        if (own := self.constants.get(self.rename(tensor.name))) and (
            tensor.shape != (len(own),)
            or tuple(tensor.file.read(tensor.offset, tensor.shape, "<i8")) != own
        ):
            raise ConfigError(f"{tensor.name} differs from the {list(own)} that config.json gives.")

    def _unstack(self, name: str, tensor: SourceTensor) -> Iterator[tuple[str, SourceTensor]]:
        if (shards := self.shards.get(name)) and tensor.shape[:-1] == (sum(shards.values()),):
            for (shard, rows), end in zip(shards.items(), accumulate(shards.values()), strict=True):
                yield shard, tensor.part(end - rows, rows)
            return
        pattern = next((pattern for pattern in self.stacks if re.search(pattern, name)), "")
        parts = self.stacks.get(pattern, ())
        if not parts or len(tensor.shape) != 3 or 0 in tensor.shape or tensor.shape[1] % len(parts):
            yield name, tensor
            return
        height = tensor.shape[1] // len(parts)
        for matrix in range(tensor.shape[0]):
            for place, part in enumerate(parts):
                piece = tensor.part((matrix * len(parts) + place) * height, height)
                yield re.sub(pattern, part.format(matrix), name), piece


def _interleave(tensors: dict[str, SourceTensor], name: str, parts: list[str]) -> None:
    """Vectors that make no matrix are left as they are, for the loader to refuse by name."""
    numbered = ([part.replace("{}", str(row)) for part in parts] for row in count())
    names = list(takewhile(lambda row: all(each in tensors for each in row), numbered))
    match list({(tensors[each].shape, tensors[each].encoding) for each in chain(*names)}):
        case [([width], _)] if width and name not in tensors:
            rows = tuple(tuple(map(tensors.pop, row)) for row in names)
            tensors[name] = Interleaved(name, (len(rows), len(parts) * width), rows)
