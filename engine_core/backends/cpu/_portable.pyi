"""The kernels' module. `_avx2`, `_avx512` and `_neon` are the same source, built otherwise."""

from typing import Any, NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Floats, Ints, Scores, StateMoves
from engine_core.backends.pages import KvPlace

Operation = NewType("Operation", object)
_Bytes: TypeAlias = NDArray[np.uint8]
# memory, format, outputs, inputs, gated, activation
_Matrix: TypeAlias = tuple[_Bytes, int, int, int, bool, int]
_Panels: TypeAlias = tuple[_Bytes, int, int, int]  # memory, format, count, depth
_Update: TypeAlias = tuple[int, _Panels, _Panels, float]  # first_panel, down, up, scale
_KvCache: TypeAlias = tuple[KvPlace, int, int, int]  # place, format, heads, head_dim
_Batch: TypeAlias = tuple[Ints, Ints, Ints, Ints, Ints, StateMoves | None, Ints | None, Ints | None]

BLOCK_SIZE: int

def runnable_instruction_sets() -> tuple[str, ...]:
    """The builds that this processor can run, the fastest first."""

class Kernels:
    """A pool of threads. An operation keeps its arrays alive, and can be run many times."""

    def __new__(cls, threads: int, /) -> Kernels: ...
    def run(self, operations: tuple[Operation, ...], batch: _Batch | None = None, /) -> None: ...
    def matrix_bytes(self, format: int, outputs: int, inputs: int, gated: bool, /) -> int: ...
    def kv_block_bytes(self, format: int, heads: int, head_dim: int, /) -> int: ...
    def pack(self, matrix: _Matrix, first_output: int, weights: _Bytes, /) -> Operation: ...
    def embed(
        self, matrix: _Matrix, scale: float, accumulate: bool, out: Floats, /
    ) -> Operation: ...
    def linear(
        self,
        matrix: _Matrix,
        x: Floats,
        bias: Floats | None,
        accumulate: bool,
        adapters: tuple[tuple[_Update, ...], ...],
        out: Floats,
        /,
    ) -> Operation: ...
    def mix(
        self,
        gate_and_up: tuple[_Matrix, ...],
        down: tuple[_Matrix, ...],
        chosen: int,
        normalize: bool,
        x: Floats,
        router_logits: Floats,
        out: Floats,
        /,
    ) -> Operation: ...
    def rms_norm(
        self, x: Floats, gain: Floats, epsilon: float, accumulate: bool, out: Floats, /
    ) -> Operation: ...
    def layer_norm(
        self, x: Floats, gain: Floats, bias: Floats, epsilon: float, out: Floats, /
    ) -> Operation: ...
    def softcap(self, x: Floats, cap: float, /) -> Operation: ...
    def rope_and_store(
        self,
        cache: _KvCache,
        rotation: tuple[Floats, Ints | None] | None,
        norm: tuple[Floats, Floats, float] | None,
        qkv: Floats,
        /,
    ) -> Operation: ...
    def attend(
        self,
        cache: _KvCache,
        qkv: Floats,
        attention: tuple[float, int, float, bool],
        out: Floats,
        /,
    ) -> Operation: ...
    def sample(self, logits: Floats, draws: NDArray[Any], token_ids: Ints, /) -> Operation: ...
    def score(self, logits: Floats, token_ids: Ints, scores: Scores, /) -> Operation: ...
