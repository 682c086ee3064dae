"""A backend's tensors, and the arrays and types that they are filled from."""

from typing import Any, Literal, Protocol, Self, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"]


class Sliceable(Protocol):
    def __getitem__(self, part: slice | tuple[slice, slice], /) -> Self:
        """A view of some rows, or of some columns too. Any operation on rows takes either."""


Tensor = TypeVar("Tensor", bound=Sliceable)
Operand = TypeVar("Operand", bound=Sliceable, contravariant=True)
Held = TypeVar("Held", bound=Sliceable, covariant=True)
