"""What a model may ask of a backend.

A backend owns the layout of weights and of the KV cache. Activations are its own `Tensor` type, one
row a token. Operations write into tensors that the caller made beforehand, so that a forward pass
can be recorded once and replayed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Batch, Draw, Floats, Scores

HostArray = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}

Forward = Callable[[Batch], None]


class Sliceable(Protocol):
    def __getitem__(self, rows: slice, /) -> Self: ...


Tensor = TypeVar("Tensor", bound=Sliceable)
Operand = TypeVar("Operand", bound=Sliceable, contravariant=True)


class MatrixShape(NamedTuple):
    outputs: int
    inputs: int
    gated: bool = False  # the result is silu(the first half of the outputs) times the second half


class Matrix(Protocol[Operand]):
    """The weights of a linear layer or an embedding, [outputs, inputs], in their packed form."""

    def write(self, first_output: int, weights: HostArray) -> None:
        """Pack some rows, rounding them to the format. They may be written again at any time."""

    def embed(self, batch: Batch, out: Operand) -> None:
        """Copy out the row of each of the batch's tokens."""

    def linear(
        self, x: Operand, out: Operand, *, bias: Operand | None = None, accumulate: bool = False
    ) -> None:
        """Multiply, add the bias and apply the gate; then set `out` to that, or add that to it."""


class KvCache(Protocol[Operand]):
    """One layer's pool of blocks. A row of `qkv` is a token's queries, then keys, then values."""

    def rope_and_store(self, batch: Batch, qkv: Operand, rope: Operand) -> None:
        """Rotate the queries and keys in place, and write the keys and values to their slots.

        Row p of `rope` holds the cosines for position p, then the sines.
        """

    def attend(self, batch: Batch, qkv: Operand, scale: float, out: Operand) -> None:
        """Causal attention over stored keys and values alone, the batch's own among them."""


class Backend(Protocol[Tensor]):
    name: str
    kernel_version: str  # differs wherever the bits may
    kv_cache_dtype: str
    threads: int
    block_size: int

    def free_memory(self) -> int:
        """The bytes that weights and the KV pool could still take."""

    def empty(self, *shape: int) -> Tensor: ...

    def write(self, tensor: Tensor, values: Floats) -> None: ...

    def read(self, tensor: Tensor) -> Floats: ...

    def take_rows(self, x: Tensor, rows: Sequence[int], out: Tensor) -> None: ...

    def new_matrix(self, shape: MatrixShape, format: str) -> Matrix[Tensor]:
        """`format` is one of DTYPES, or "int8" or "int4" to quantize the weights as they come."""

    def kv_block_bytes(self, kv_heads: int, head_dim: int) -> int:
        """The size of one block of one layer."""

    def new_kv_cache(self, num_blocks: int, kv_heads: int, head_dim: int) -> KvCache[Tensor]: ...

    def rms_norm(self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor) -> None: ...

    def record(self, forward: Forward) -> Forward:
        """A faster equivalent of `forward`, for batches that all have one number of rows.

        `forward` may call only `rms_norm` and the operations of matrices and caches, the same
        ones on the same tensors every time, and may do nothing with the batch but pass it on.
        """

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """One token for each row, or NO_TOKEN. The logits are left as they were."""

    def score(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Scores:
        """The logprobs of one token a row and of its `top` likeliest; NaN for a broken row."""
