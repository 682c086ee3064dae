"""Procedures that give every core new weights, or a LoRA adapter.

An update has four phases: all cores check the tensors, all write them, all compare digests, and all
take the new version. If any core fails before the last phase, none takes the version.
"""

import math
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from engine_core.client.control.fan_out import FanOutCall, Procedure, Targets
from engine_core.proto import checks
from engine_core.proto.errors import ControlError, EngineDeadError, InvalidRequestError
from engine_core.proto.messages import AdapterRef, TensorSpec

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
Weights = str | os.PathLike[str] | NamedTensors

PIECE_BYTES = 4 * 2**20
PIECES_IN_FLIGHT = 8
ADAPTER_ATTEMPTS = 3
"""After that many losses of every core, the adapter may be their cause."""

_ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_WANTED = "a checkpoint's folder, or pairs of a name and a torch or numpy tensor"


def load_adapter(
    await_targets: Callable[[], Procedure[Targets]], path: str
) -> Procedure[AdapterRef]:
    """The adapter that the cores read from `path`, provided that all found the same there."""
    for attempts_left in reversed(range(ADAPTER_ATTEMPTS)):
        targets = yield from await_targets()
        try:
            digests = set((yield targets.call("load_adapter", path)).values())
            break
        except ControlError as error:  # to its caller, it is the request that is at fault
            raise next(e for e in error.results.values() if isinstance(e, Exception)) from None
        except EngineDeadError:
            if not attempts_left:
                raise
    if len(digests) > 1:
        message = f"The cores found different adapters at {path}. Give each the same files."
        raise InvalidRequestError(message, "lora_path")
    return AdapterRef(path, digests.pop())


def send_weights(
    targets: Targets, weights: Weights | None, version: int | None
) -> Procedure[dict[int, Any]]:
    """With None the cores read the checkpoint that they read last. It gives their states."""
    if version is not None:
        version = checks.integer("version", version, targets.newest_version + 1)
    tensors: dict[str, Any] = {}
    source: list[TensorSpec] | str | None = None
    if isinstance(weights, str | os.PathLike):
        source = checks.text("weights", os.fspath(weights))
        source = os.path.abspath(source) if os.path.exists(source) else source
    elif weights is not None:
        tensors = _by_name(weights)
        source = [_describe(name, tensor) for name, tensor in tensors.items()]

    update = uuid.uuid4().hex
    try:
        held = yield targets.call(
            "begin_update", update, source, targets.newest_version, targets.timeout
        )
        newest = max(targets.newest_version, *held.values())
        version = newest + 1 if version is None else checks.integer("version", version, newest + 1)
        if isinstance(source, list):
            yield from _write(targets, update, source, tensors)
        else:
            yield targets.call("read_weights", update)
        digests = yield targets.call("check_update", update)
        if len(set(digests.values()) - {None}) > 1:
            message = "The cores ended with different weights. Give each the same files."
            raise ControlError(message, digests)
        return (yield targets.call("finish_update", update, version))
    except BaseException:
        targets.call("cancel_update", update)
        raise


def _write(
    targets: Targets, update: str, specs: list[TensorSpec], tensors: dict[str, Any]
) -> Procedure[None]:
    in_flight: deque[FanOutCall] = deque()
    for spec in specs:
        for first_row, content in _pieces(spec, tensors[spec.name]):
            in_flight.append(targets.call("write_weights", update, spec.name, first_row, content))
            if len(in_flight) == PIECES_IN_FLIGHT:
                yield in_flight.popleft()
    while in_flight:
        yield in_flight.popleft()


def _by_name(weights: Any) -> dict[str, Any]:
    if not isinstance(weights, Iterable):
        checks.refuse("weights", _WANTED, weights)
    tensors: dict[str, Any] = {}
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and hasattr(pair[1], "dtype")):
            checks.refuse("weights", _WANTED, pair)
        if checks.phrase("A weight's name", pair[0]) in tensors:
            checks.refuse("weights", "tensors with different names", pair[0])
        tensors[pair[0]] = pair[1]
    if not tensors:
        checks.refuse("weights", "at least one tensor", weights)
    return tensors


def _describe(name: str, tensor: Any) -> TensorSpec:
    dtype: Any = str(tensor.dtype).removeprefix("torch.").replace("float64", "float32")
    if dtype not in _ITEM_BYTES:
        checks.refuse(name, f"of type {', '.join(_ITEM_BYTES)} or float64", dtype)
    if getattr(tensor, "is_meta", False) or hasattr(tensor, "full_tensor"):
        checks.refuse(name, "a whole tensor that holds its values: gather it first", type(tensor))
    return TensorSpec(name, dtype, tuple(tensor.shape))


def _pieces(spec: TensorSpec, tensor: Any) -> Iterator[tuple[int, memoryview]]:
    """Runs of rows, so that only a little of a tensor is ever copied to the host."""
    if 0 in spec.shape:
        return
    width = math.prod(spec.row_shape)
    is_torch = hasattr(tensor, "detach")
    rows = (tensor.detach() if is_torch else tensor).reshape(-1, width)
    step = max(1, PIECE_BYTES // (width * _ITEM_BYTES[spec.dtype]))
    for first in range(0, len(rows), step):
        piece = rows[first : first + step]
        if is_torch:
            import torch  # the caller has imported it

            flat = piece.to("cpu", getattr(torch, spec.dtype)).contiguous().view(-1)
            yield first, flat.view(torch.uint8).numpy().data
        else:
            yield first, piece.astype(spec.dtype, copy=False).ravel().view("u1").data
