"""Fills a decoder from a checkpoint, a few rows at a time, after checking every name and shape."""

import dataclasses
from collections.abc import Collection, Mapping

import xxhash

from engine_core.backends.interface import DTYPES, Backend, Tensor
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.decoder import Decoder
from engine_core.models.spec import ModelSpec
from engine_core.models.tensor_sources import DummyTensor, StoredTensor, list_tensors
from engine_core.models.weights import Slot, Weights
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError


def load_decoder(
    checkpoint: Checkpoint, spec: ModelSpec, backend: Backend[Tensor], config: EngineConfig
) -> Decoder[Tensor]:
    def empty_weights(spec: ModelSpec, own_dtype: str) -> Weights[Tensor]:
        dtype = own_dtype if config.dtype == "auto" else config.dtype
        free = backend.free_memory()
        weights = Weights(spec, backend, dtype, config.quantization)
        if weights.matrix_bytes > free:
            raise ConfigError(
                f"The weights of {checkpoint.name!r} need {weights.matrix_bytes / 1e6:,.0f} MB, "
                f"and {free / 1e6:,.0f} MB are free. Try --quantization or a smaller model."
            )
        return weights

    if config.load_format == "dummy":
        dtype = spec.declared_dtype if spec.declared_dtype in DTYPES else "float32"
        weights = empty_weights(spec, dtype)
        dummies = {
            name: DummyTensor(name, slot.shape, dtype) for name, slot in weights.slots.items()
        }
        return Decoder(spec, backend, weights, _fill(weights.slots, dummies))

    tensors = {
        name: tensor
        for name, tensor in list_tensors(checkpoint).items()
        if not name.endswith(spec.names.ignored_suffixes)
    }
    spec = _settle_tie(spec, tensors)
    dtypes = {tensor.dtype for tensor in tensors.values() if len(tensor.shape) > 1}
    weights = empty_weights(spec, dtypes.pop() if len(dtypes) == 1 else "float32")
    _check(checkpoint, weights.slots, tensors)
    return Decoder(spec, backend, weights, _fill(weights.slots, tensors))


def _settle_tie(spec: ModelSpec, tensors: dict[str, StoredTensor]) -> ModelSpec:
    """A tied matrix may be stored under either name, or both. Two that differ are not tied."""
    embedding, head = f"{spec.names.embedding}.weight", f"{spec.names.head}.weight"
    if not spec.tied_embeddings or head not in tensors:
        return spec
    if embedding in tensors and _digest(tensors[embedding]) != _digest(tensors[head]):
        return dataclasses.replace(spec, tied_embeddings=False)
    tensors[embedding] = tensors.pop(head)
    return spec


def _digest(tensor: StoredTensor) -> bytes:
    digest = xxhash.xxh3_128()
    for _, rows in tensor.runs():
        digest.update(rows.view("u1").data)
    return digest.digest()


def _check(
    checkpoint: Checkpoint, slots: Mapping[str, Slot], tensors: Mapping[str, StoredTensor]
) -> None:
    misshapen = [
        f"{name} is {list(tensors[name].shape)}, not {list(slot.shape)}"
        for name, slot in slots.items()
        if name in tensors and tensors[name].shape != slot.shape
    ]
    faults = {
        "missing": slots.keys() - tensors.keys(),
        "unused": tensors.keys() - slots.keys(),
        "misshapen": misshapen,
    }
    found = [f"{len(names)} {kind} ({_some(names)})" for kind, names in faults.items() if names]
    if found:
        raise ConfigError(
            f"The weights of {checkpoint.name!r} do not match its config.json: {'; '.join(found)}."
        )


def _some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")


def _fill(slots: Mapping[str, Slot], tensors: Mapping[str, StoredTensor | DummyTensor]) -> str:
    """Returns a digest of the contents, which does not depend on how files divide them."""
    digest = xxhash.xxh3_128()
    for name, slot in slots.items():
        tensor = tensors[name]
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        for first, rows in tensor.runs():
            digest.update(rows.view("u1").data)
            slot.write(first, rows)
    return digest.hexdigest()
