"""A loaded model's weights by name, so that they can be written again."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from engine_core.backends.interface import Encoding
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
    quantized: Mapping[str, SourceTensor]  # those of the launch's tensors that were, by slot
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
        # Tensors that are sent are written as they arrive, so none can wait to be joined to others.
        naming = self.naming if whole else replace(self.naming, interleaved={})
        named = naming.apply(each for each in stored if not each.name.startswith(prefixes))
        named |= {each.name: each for each in stored if each.name.startswith(prefixes)}
        placed = [
            (slot, each) for name, each in named.items() if (slot := self.aliases.get(name, name))
        ]
        placed = [(slot, t) for slot, t in placed if slot in self.slots or not t.is_filler()]
        faults = {
            "unknown": {each.name for slot, each in placed if slot not in self.slots},
            "misshapen": misshapen(self.slots, placed),
            "missing": self.slots.keys() - dict(placed) if whole else set(),
        }
        if found := describe_faults(faults):
            raise ConfigError(f"The weights do not fit the model: {found}.")
        if unlike := {fault for each in placed if (fault := self._unlike(*each))}:
            raise ConfigError(
                f"{len(unlike)} of the weights are not quantized as the model's are "
                f"({some_of(unlike)}). Update from a checkpoint that was quantized in the same "
                "way, or start a core with the new one."
            )
        taken = [(slot, as_taken(self.slots[slot], each)) for slot, each in placed]
        return [*taken, *(self.optional.place(stored) if self.optional else ())]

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

    def _unlike(self, slot: str, tensor: SourceTensor) -> str | None:
        """A matrix's format was chosen for the tensor that it was launched with."""
        encoding = tensor.encoding  # it refuses a type that cannot be read
        launched = self.quantized.get(slot)
        if self.slots[slot].format is None:
            return None
        if (launched and launched.encoding) == (encoding if tensor.quantized else None):
            return None
        if launched and launched.stored_type == tensor.stored_type:
            return f"{tensor.name} is {tensor.stored_type} with other settings"
        wanted = launched.stored_type if launched else "floats"
        return f"{tensor.name} is {tensor.stored_type}, not {wanted}"


def as_taken(slot: Slot, tensor: Source) -> Source:
    """Only a slot that keeps quantized rows packed is given them."""
    if isinstance(tensor, DummyTensor) or isinstance(slot.format, Encoding):
        return tensor
    return tensor.as_floats()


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
