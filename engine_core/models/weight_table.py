"""A loaded model's weights by name, so that they can be written again."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from engine_core.models.checkpoint import Checkpoint
from engine_core.models.naming import Naming
from engine_core.models.tensor_sources import DummyTensor, SourceTensor
from engine_core.models.weights import Slot
from engine_core.proto.errors import ConfigError

Source = SourceTensor | DummyTensor

Placement = list[tuple[str, Source]]
"""Tensors, each with the name of its slot. A tied slot may have two."""


@dataclass(frozen=True)
class WeightTable:
    slots: Mapping[str, Slot]
    naming: Naming
    aliases: Mapping[str, str | None]  # a slot's other names, and None for a head that is not used
    own_prefixes: tuple[str, ...]  # of a vision tower or a pooler, whose names are not changed
    list_tensors: Callable[[Checkpoint], Iterable[SourceTensor]]
    origin: Checkpoint  # what the model was launched with
    dummies: Placement  # what stood in for its weights, if they were made up
    launch_digests: Mapping[str, str]  # of what each slot was launched with
    model_digest: Callable[[Mapping[str, str]], str]  # its `weights_digest`, from such digests
    # An MTP head's. An update may bring any of its tensors or none, and they are in no digest.
    optional: "WeightTable | None" = None

    def slot(self, name: str) -> Slot:
        return (
            self.optional.slot(name)
            if self.optional and name not in self.slots
            else self.slots[name]
        )

    def place(self, tensors: Iterable[SourceTensor], *, whole: bool = False) -> Placement:
        """Raises ConfigError for a wrong name, shape or type, or if `whole` for any not given."""
        stored, prefixes = list(tensors), self.own_prefixes
        for stack in (each for each in stored if len(each.shape) == 3):
            # Before it is taken apart.
            if stack.shape[0] > len(self.slots) and self.naming.is_stack(stack.name):
                raise ConfigError(f"{stack.name[:200]} has more matrices than the model.")
        named = self.naming.apply(each for each in stored if not each.name.startswith(prefixes))
        named |= {each.name: each for each in stored if each.name.startswith(prefixes)}
        placed = [
            (slot, each) for name, each in named.items() if (slot := self.aliases.get(name, name))
        ]
        faults = {
            "unknown": {each.name for slot, each in placed if slot not in self.slots},
            "misshapen": misshapen(self.slots, placed),
            "missing": self.slots.keys() - dict(placed) if whole else set(),
        }
        if found := describe_faults(faults):
            raise ConfigError(f"The weights do not fit the model: {found}.")
        for _, tensor in placed:
            _ = tensor.encoding  # it refuses a type that cannot be read
        return [*placed, *(self.optional.place(stored) if self.optional else ())]

    def slot_name(self, stored: str) -> str | None:
        """None for a tensor of a part that never runs. The model may have no slot of that name."""
        if stored.startswith(self.own_prefixes):
            return self.aliases.get(stored, stored)
        name = self.naming.rename(stored)
        return None if self.naming.ignores(stored) else self.aliases.get(name, name)

    def place_checkpoint(self, checkpoint: Checkpoint) -> Placement:
        if checkpoint is self.origin and self.dummies:
            return self.dummies
        return self.place(self.list_tensors(checkpoint), whole=True)


def misshapen(slots: Mapping[str, Slot], placed: Iterable[tuple[str, SourceTensor]]) -> set[str]:
    return {
        f"{each.name} is {list(each.shape)}, not {list(slots[slot].shape)}"
        for slot, each in placed
        if slot in slots and each.shape != slots[slot].shape
    }


def describe_faults(faults: Mapping[str, Collection[str]]) -> str:
    return "; ".join(
        f"{len(names)} {kind} ({some_of(names)})" for kind, names in faults.items() if names
    )


def some_of(names: Collection[str]) -> str:
    return ", ".join(name[:200] for name in sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
