"""Our linear layers, in place of a transformers model's.

The model arrives in its checkpoint's type and computes in float32. Its matrices are widened only
while they are used, and then packed and dropped one by one, so no second copy of it ever exists.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from engine_core.backends.interface import MatrixShape
from engine_core.models.formats import Formats
from engine_core.models.quantizer import encoding_of, row_writer
from engine_core.models.torch_bridge import Bridge, to_host

# A subclass may compute something else, so only these types themselves are replaced.
_LINEARS = (nn.Linear, Conv1D)
_RUN = 2**22  # weights that are widened or packed at once


class _WideningLinear(nn.Module):
    """torch's own product in float32, from weights that stay as they are stored."""

    def __init__(self, source: Any, bridge: Bridge) -> None:
        super().__init__()
        self._bridge, device = bridge, bridge.device
        self.rows = source.weight.data.T if isinstance(source, Conv1D) else source.weight.data
        self.bias = None if source.bias is None else _copy(source.bias, device, torch.float32)
        self.weight = torch.empty(0, device=device)  # some modules read its type or device

    def runs(self) -> list[Tensor]:
        return list(self.rows.split(64 * -(-_RUN // 64 // self.rows.shape[1])))

    def forward(self, x: Tensor) -> Tensor:
        with self._bridge.running(between_kernels=False):  # it is long enough to share out
            y = torch.cat([x @ run.to(x).T for run in self.runs()], dim=-1)
        return y if self.bias is None else y + self.bias


class _PackedLinear(nn.Module):
    def __init__(self, source: _WideningLinear, bridge: Bridge, format: str) -> None:
        super().__init__()
        self.weight, self.bias = source.weight, source.bias
        self._bridge, self._shape = bridge, MatrixShape(*source.rows.shape[:2])
        self._bias = None if source.bias is None else bridge.lend(source.bias)
        outputs, inputs = source.rows.shape
        self._matrix = bridge.backend.new_matrix(self._shape, encoding_of(format, inputs))
        first, write = 0, row_writer(bridge.backend, format, (outputs, inputs), self._matrix.write)
        for run in source.runs():
            write(first, to_host(run))
            first += len(run)

    def forward(self, x: Tensor) -> Tensor:
        rows, lend = x.reshape(-1, self._shape.inputs), self._bridge.lend
        out = self._bridge.empty(len(rows), self._shape.outputs)
        if len(rows):  # an expert may get none
            self._matrix.linear(lend(rows), lend(out), bias=self._bias)
        return out.view(*x.shape[:-1], self._shape.outputs)


def widen(model: PreTrainedModel, bridge: Bridge) -> None:
    """Makes the model compute in float32 on the device, still with torch's operations alone."""
    device = bridge.device
    for name in _names_of(model, _LINEARS):
        model.set_submodule(name, _WideningLinear(model.get_submodule(name), bridge))
    for module in model.modules():
        dtype: torch.dtype | None = torch.float32
        if type(module) is nn.Embedding:
            module.register_forward_hook(lambda _, __, rows: rows.float())
            dtype = None
        for weight in module.parameters(recurse=False):
            weight.data = _copy(weight, device, dtype)
    model.to(device)


def pack(model: PreTrainedModel, bridge: Bridge, formats: Formats) -> None:
    """Moves a widened model's matrices to the backend."""
    head = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    for name in _names_of(model, (_WideningLinear,)):
        source: Any = model.get_submodule(name)
        format = str(formats.of(name, "vocabulary" if source is head else "layer"))
        model.set_submodule(name, _PackedLinear(source, bridge, format))


def _copy(weight: Tensor, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """Always a copy, since one view of the checkpoint's file would keep all of it mapped."""
    return weight.data.to(device, dtype if weight.is_floating_point() else None, copy=True)


def _names_of(model: nn.Module, kinds: tuple[type, ...]) -> list[str]:
    """Names and not the modules, which would keep alive the weights that are being replaced."""
    return [name for name, module in model.named_modules() if type(module) in kinds]
