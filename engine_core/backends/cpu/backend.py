"""Binds the backend's operations to the C++ kernels of one instruction set."""

import math
import struct
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from engine_core.backends import host
from engine_core.backends.batch import (
    Draw,
    Floats,
    Scores,
    apply_edit,
    noise_key,
    resolve_picked,
)
from engine_core.backends.cpu.board import join_board
from engine_core.backends.cpu.caches import (
    CpuIndexedCache,
    CpuKvCache,
    CpuNgramCache,
    CpuStateCache,
)
from engine_core.backends.cpu.fitting import fit
from engine_core.backends.cpu.instruction_sets import (
    UNFUSED,
    best_instruction_set,
    kernel_module,
    new_kernels,
)
from engine_core.backends.cpu.launcher import Launcher
from engine_core.backends.cpu.layouts import layout_of
from engine_core.backends.cpu.matrices import (
    ACTIVATIONS,
    FORMATS,
    Arenas,
    CpuExperts,
    CpuHeadMatrices,
    CpuMatrix,
)
from engine_core.backends.cpu.memory import reserve
from engine_core.backends.cpu.pages import CpuPages, PoolMemory
from engine_core.backends.interface import (
    Activation,
    Encoding,
    ExpertsShape,
    Feature,
    Format,
    Forward,
    IndexedShape,
    MatrixShape,
    NgramHashing,
    QuantizedRows,
    StateShape,
)
from engine_core.backends.pages import KvPlace, PageCopier, Place, StatePlace, memories_of
from engine_core.proto.launch import Board

# It names the arithmetic, which every instruction set shares. With any change that alters a bit of
# a result or the meaning of a page's bytes, raise it and run `python -m tests.golden --renew`.
KERNEL_REVISION = 5

_DRAW = struct.Struct("Qfiff")  # `Draw` in kernels.h
_LARGEST_FLOAT = float(np.finfo(np.float32).max)


class CpuBackend:
    name = "cpu"
    asynchronous = large_steps = dedicated_memory = compiles_kernels = False
    fast_format: str | None = "int12"
    packed_dtype = "float32"
    recorded_rows = range(1, 33)  # longer passes dwarf their Python
    features = frozenset(Feature)
    batch_invariant = True
    pages: PageCopier | None = None

    def __init__(
        self, threads: int, kv_cache_dtype: str, instruction_set: str | None = None
    ) -> None:
        instruction_set = instruction_set or best_instruction_set()
        rounding = ", unfused" if instruction_set == UNFUSED else ""
        self.kernel_version = f"{KERNEL_REVISION}{rounding}"
        self.kv_cache_dtype = kv_cache_dtype
        self.threads = threads
        self.block_size: int = kernel_module(instruction_set).BLOCK_SIZE
        self._kernels = new_kernels(instruction_set, threads)
        self._launcher = Launcher(self._kernels)
        self._memory = Arenas(instruction_set)
        self.weight_memory = self._memory.matrices
        self._shelves: dict[int, tuple[int, int]] = {}  # by a memory's id: its heads and their size

    def share_processors(self, board: Board) -> None:
        join_board(self._kernels, board)

    def free_memory(self) -> int:
        return max(host.free_memory() - self.weight_memory.mapped_bytes, 0)

    def check_kernels(self, dtype: str) -> None:
        pass

    def empty(self, *shape: int, at_least: str = "float32") -> Floats:
        return reserve(4 * math.prod(shape)).view(np.float32).reshape(shape)

    def write(self, tensor: Floats, values: Floats) -> None:
        tensor[...] = values

    def read(self, tensor: Floats) -> Floats:
        return tensor.copy()

    def take_rows(self, x: Floats, rows: Sequence[int], out: Floats) -> None:
        x.take(rows, axis=0, out=out)

    def put_rows(
        self, x: Floats, rows: Sequence[int], out: Floats, *, accumulate: bool = False
    ) -> None:
        chosen = np.asarray(rows, np.intp)
        out[chosen] = out[chosen] + x if accumulate else x

    def packs(self, encoding: Encoding) -> bool:
        return layout_of(encoding) is not None

    def new_matrix(self, shape: MatrixShape, format: Format) -> CpuMatrix:
        return CpuMatrix(self._launcher, self._memory, shape, format)

    def quantize(self, weights: Floats, encoding: Encoding, column_scales: Floats) -> QuantizedRows:
        return fit(self._launcher, weights, encoding, column_scales)

    def new_head_matrices(self, count: int, shape: MatrixShape, format: Format) -> CpuHeadMatrices:
        matrices = [self.new_matrix(shape, format) for _ in range(count)]
        return CpuHeadMatrices(self._launcher, shape, matrices)

    def new_experts(
        self, shape: ExpertsShape, format: Format, down_format: Format | None = None
    ) -> CpuExperts:
        gate_and_up = [self.new_matrix(shape.gate_and_up, format) for _ in range(shape.count)]
        down = [self.new_matrix(shape.down, down_format or format) for _ in range(shape.count)]
        return CpuExperts(self._launcher, shape, gate_and_up, down)

    def kv_block_bytes(self, kv_heads: int, head_dim: int, latent: int = 0) -> int:
        format = FORMATS[self.kv_cache_dtype]
        return self._kernels.kv_block_bytes(format, kv_heads, head_dim, latent)

    def new_pages(self, count: int, page_bytes: int) -> NDArray[np.uint8]:
        memory = reserve(count * page_bytes).reshape(count, page_bytes)
        self._shelves.pop(id(memory), None)
        return memory

    def attach_pool(self, places: Sequence[Place]) -> None:
        self.pages = CpuPages(
            [PoolMemory(each, *self._shelves.get(id(each), ())) for each in memories_of(places)]
        )

    def new_kv_cache(
        self, place: KvPlace | int, kv_heads: int, head_dim: int, latent: int = 0
    ) -> CpuKvCache:
        block_bytes = self.kv_block_bytes(kv_heads, head_dim, latent)
        if isinstance(place, int):
            place = KvPlace(self.new_pages(place, block_bytes))
        if place.offset is None:
            self._shelves[id(place.memory)] = kv_heads, block_bytes // kv_heads
        return CpuKvCache(self._launcher, place, kv_heads, head_dim, latent, self.kv_cache_dtype)

    def new_state_cache(self, places: Sequence[StatePlace], shape: StateShape) -> CpuStateCache:
        return CpuStateCache(self._launcher, places, shape)

    def indexed_block_bytes(self, shape: IndexedShape) -> int:
        return self._kernels.indexed_block_bytes(FORMATS[self.kv_cache_dtype], shape)

    def new_indexed_cache(self, place: KvPlace, shape: IndexedShape) -> CpuIndexedCache:
        return CpuIndexedCache(self._launcher, place, shape, self.kv_cache_dtype)

    def new_ngram_cache(self, place: StatePlace, hashing: NgramHashing) -> CpuNgramCache:
        return CpuNgramCache(self._launcher, place, hashing)

    def rms_norm(
        self, x: Floats, gain: Floats, epsilon: float, out: Floats, *, accumulate: bool = False
    ) -> None:
        self._launcher.launch(self._kernels.rms_norm(x, gain, epsilon, accumulate, out))

    def grouped_norm(
        self,
        x: Floats,
        gain: Floats,
        epsilon: float,
        out: Floats,
        *,
        groups: int,
        gate: Floats | None = None,
        gate_first: bool = False,
    ) -> None:
        operation = self._kernels.grouped_norm(x, gain, epsilon, groups, gate, gate_first, out)
        self._launcher.launch(operation)

    def layer_norm(
        self, x: Floats, gain: Floats, bias: Floats, epsilon: float, out: Floats
    ) -> None:
        self._launcher.launch(self._kernels.layer_norm(x, gain, bias, epsilon, out))

    def softcap(self, x: Floats, cap: float) -> None:
        self._launcher.launch(self._kernels.softcap(x, cap))

    def multiply(
        self,
        x: Floats,
        factor: Floats | float,
        out: Floats,
        *,
        activation: Activation | None = None,
        accumulate: bool = False,
    ) -> None:
        factors = np.atleast_2d(np.asarray(factor, np.float32))
        number = ACTIVATIONS[activation]
        self._launcher.launch(self._kernels.multiply(x, factors, number, accumulate, out))

    def root_scores(self, queries: Floats, keys: Floats, out: Floats) -> None:
        self._launcher.launch(self._kernels.root_scores(queries, keys, out))

    def record(self, forward: Forward) -> Forward:
        return self._launcher.record(forward)

    def sample(
        self, logits: Floats, draws: Sequence[Draw], keep: int = 0
    ) -> Callable[[], list[int]]:
        if any(draw.edits for draw in draws):
            logits = logits.copy()
            # An edit may overflow, and its row then gets NO_TOKEN.
            with np.errstate(all="ignore"):
                for row, draw in zip(logits, draws, strict=True):
                    for edit in draw.edits:
                        apply_edit(edit, row)
        vocab_size = logits.shape[1]
        packed = [
            _DRAW.pack(
                noise_key(draw) if draw.temperature else 0,
                draw.temperature if draw.temperature < _LARGEST_FLOAT else _LARGEST_FLOAT,
                draw.top_k if draw.top_k < vocab_size else vocab_size,
                draw.top_p,
                draw.min_p,
            )
            for draw in draws
        ]
        settings = np.frombuffer(b"".join(packed), f"V{_DRAW.size}")
        token_ids = np.empty(len(draws), np.int32)
        self._launcher.launch(self._kernels.sample(logits, settings, token_ids))
        earlier = self._launcher.picks
        self._launcher.picks = np.concatenate([earlier[:keep], token_ids]) if keep else token_ids
        return token_ids.tolist

    def score(self, logits: Floats, token_ids: Sequence[int], top: int) -> Callable[[], Scores]:
        rows = len(token_ids)
        scores = Scores(
            logprobs=np.empty(rows, np.float32),
            ranks=np.empty(rows, np.int32),
            top_token_ids=np.empty((rows, top), np.int32),
            top_logprobs=np.empty((rows, top), np.float32),
        )
        chosen = resolve_picked(np.array(token_ids, np.int32), self._launcher.picks)
        self._launcher.launch(self._kernels.score(logits, chosen, scores))
        return lambda: scores
