"""The kernels' module. `_sse2`, `_avx2`, `_avx512` and `_neon` are other builds of it."""

from typing import Any, NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Floats, Ints, Scores, StateMoves
from engine_core.backends.cpu.layouts import Layout
from engine_core.backends.interface import IndexedShape, NgramHashing
from engine_core.backends.pages import KvPlace, StatePlace

Operation = NewType("Operation", object)
_Bytes: TypeAlias = NDArray[np.uint8]
_Parts: TypeAlias = tuple[tuple[int, int | Layout], ...]  # each one's outputs and format
# memory, parts, inputs, gated, activation, clamp
_Matrix: TypeAlias = tuple[_Bytes, _Parts, int, bool, int, tuple[float, float]]
_Maybe: TypeAlias = Floats | None
_Experts: TypeAlias = tuple[tuple[_Matrix, ...], tuple[_Matrix, ...], _Maybe, _Maybe]  # and biases
# chosen, normalize, sigmoid, groups, chosen_groups, epsilon, scale, bias, expert_scales
_Routing: TypeAlias = tuple[int, bool, bool, int, int, float, float, _Maybe, _Maybe]
_Panels: TypeAlias = tuple[_Bytes, int, int, int]  # memory, format, count, depth
_Update: TypeAlias = tuple[int, _Panels, _Panels, float]  # first_panel, down, up, scale
_KvCache: TypeAlias = tuple[KvPlace, int, int, int, int]  # place, format, heads, head_dim, latent
_IndexedCache: TypeAlias = tuple[_KvCache, IndexedShape]
_Rotation: TypeAlias = tuple[Floats, Ints | None, bool, _Maybe]  # its fields
_HeadNorm: TypeAlias = tuple[Floats, Floats, float, bool]  # its fields
# place, key_dim, log_rate, step_bias, step_limits
_Recurrence: TypeAlias = tuple[StatePlace, int, Floats, Floats, tuple[float, float]]
_Batch: TypeAlias = tuple[
    Ints, Ints, Ints, Ints, Ints, StateMoves | None, Ints | None, Ints | None, Ints | None
]

BLOCK_SIZE: int

def runnable_instruction_sets() -> list[str]:
    """The builds that this processor can run, the fastest first."""

class Kernels:
    """A pool of threads. An operation keeps its arrays alive, and can be run many times."""

    def __new__(cls, threads: int, extensions: tuple[object, ...] = (), /) -> Kernels:
        """`extensions` are the EXTENSION of such modules as `_avx_vnni`, the plainest first."""

    def run(self, operations: tuple[Operation, ...], batch: _Batch | None = None, /) -> None: ...
    def join_board(self, slots: NDArray[np.uint64], own: int, processors: int, /) -> None:
        """Before any `run`. The pool then shares `processors` with the others on that board."""
    def allowed_threads(self) -> int:
        """How many threads the board allowed the latest job."""
    def matrix_bytes(self, parts: _Parts, inputs: int, gated: bool, /) -> int: ...
    def kv_block_bytes(self, format: int, heads: int, head_dim: int, latent: int, /) -> int: ...
    def pack(
        self,
        matrix: _Matrix,
        part: int,
        first_output: int,
        source: tuple[_Bytes | None, ...],
        floats: int,
        /,
    ) -> Operation: ...
    def fit(
        self,
        weights: Floats,
        bits: int,
        rotation: int,
        column_scales: Floats,
        out: tuple[NDArray[Any], ...],
        /,
    ) -> Operation: ...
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
    def linear_by_head(
        self, matrices: tuple[_Matrix, ...], x: Floats, out: Floats, /
    ) -> Operation: ...
    def mix(
        self,
        experts: _Experts,
        routing: _Routing,
        x: Floats,
        router_logits: Floats,
        accumulate: bool,
        out: Floats,
        /,
    ) -> Operation: ...
    def rms_norm(
        self, x: Floats, gain: Floats, epsilon: float, accumulate: bool, out: Floats, /
    ) -> Operation: ...
    def grouped_norm(
        self,
        x: Floats,
        gain: Floats,
        epsilon: float,
        groups: int,
        gate: _Maybe,
        gate_first: bool,
        out: Floats,
        /,
    ) -> Operation: ...
    def layer_norm(
        self, x: Floats, gain: Floats, bias: Floats, epsilon: float, out: Floats, /
    ) -> Operation: ...
    def softcap(self, x: Floats, cap: float, /) -> Operation: ...
    def multiply(
        self, x: Floats, factors: Floats, activation: int, accumulate: bool, out: Floats, /
    ) -> Operation: ...
    def rope_and_store(
        self, cache: _KvCache, rotation: _Rotation | None, norm: _HeadNorm | None, qkv: Floats, /
    ) -> Operation: ...
    def rope_queries(
        self, cache: _KvCache, rotation: _Rotation | None, norm: _HeadNorm | None, x: Floats, /
    ) -> Operation: ...
    def attend(
        self,
        cache: _KvCache,
        qkv: Floats,
        attention: tuple[float, int, float, bool, bool],
        sinks: _Maybe,
        position_bias: _Maybe,
        out: Floats,
        /,
    ) -> Operation: ...
    def indexed_block_bytes(self, format: int, shape: IndexedShape, /) -> int: ...
    def store_indexed(
        self,
        cache: _IndexedCache,
        rotation: _Rotation | None,
        norm: _HeadNorm | None,
        index_norm: _HeadNorm | None,
        qkv: Floats,
        index: Floats,
        /,
    ) -> Operation: ...
    def attend_indexed(
        self, cache: _IndexedCache, qkv: Floats, index: Floats, scale: float, out: Floats, /
    ) -> Operation: ...
    def embed_ngrams(
        self, histories: StatePlace, hashing: NgramHashing, table: _Matrix, out: Floats, /
    ) -> Operation: ...
    def root_scores(self, queries: Floats, keys: Floats, out: Floats, /) -> Operation: ...
    def convolve(
        self,
        tails: StatePlace,
        x: Floats,
        weights: Floats,
        bias: _Maybe,
        activation: int,
        out: Floats,
        /,
    ) -> Operation: ...
    def delta_rule(
        self, recurrence: _Recurrence, qkv: Floats, steps: Floats, strengths: Floats, out: Floats, /
    ) -> Operation: ...
    def mamba2(
        self, recurrence: _Recurrence, xbc: Floats, steps: Floats, skip: Floats, out: Floats, /
    ) -> Operation: ...
    def sample(self, logits: Floats, draws: NDArray[Any], token_ids: Ints, /) -> Operation: ...
    def score(self, logits: Floats, token_ids: Ints, scores: Scores, /) -> Operation: ...
