"""The cuda backend: the backend interface over the kernels of this package."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from engine_core.backends.batch import Draw, Floats, Scores
from engine_core.backends.cuda import gates, sampling, self_check
from engine_core.backends.cuda import rows as row_kernels
from engine_core.backends.cuda.adapters import AdapterLimits
from engine_core.backends.cuda.blocks import BLOCK_SIZE, block_bytes, blocks_at
from engine_core.backends.cuda.device import Device, dtype_name, empty
from engine_core.backends.cuda.experts import CudaExperts
from engine_core.backends.cuda.fitting import fit
from engine_core.backends.cuda.head_matrices import CudaHeadMatrices
from engine_core.backends.cuda.indexed_attention import CudaIndexedCache, part_bytes
from engine_core.backends.cuda.kv_cache import CudaKvCache
from engine_core.backends.cuda.layouts import packs
from engine_core.backends.cuda.linear import CudaMatrix, LinearLayers
from engine_core.backends.cuda.ngrams import CudaNgramCache
from engine_core.backends.cuda.pages import CudaPages
from engine_core.backends.cuda.recurrences import CudaStateCache
from engine_core.backends.cuda.staging import Recording, Staging
from engine_core.backends.cuda.trials import GateTrial, GroupedNormTrial, RootScoresTrial, Trial
from engine_core.backends.interface import (
    DTYPES,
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
from engine_core.backends.torch_memory import TorchMemory

KERNEL_REVISION = 3
"""Raise it with any change that may alter a bit of a result."""

GRAPH_ROWS = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))
"""A larger pass keeps the GPU busy for longer than Python takes to launch it."""


class CudaBackend:
    name = "cuda"
    block_size = BLOCK_SIZE
    asynchronous = large_steps = dedicated_memory = compiles_kernels = True
    fast_format: str | None = None
    features = frozenset(Feature)
    threads = 1
    pages: PageCopier | None = None

    def __init__(
        self,
        device: Device,
        kv_cache_dtype: str,
        adapter_limits: AdapterLimits,
        *,
        packed_dtype: str = "float32",
        batch_invariant: bool = True,
        recorded_rows: Sequence[int] = GRAPH_ROWS,
    ) -> None:
        self.device, self.kv_cache_dtype = device, kv_cache_dtype
        self.batch_invariant, self.recorded_rows = batch_invariant, recorded_rows
        self.kernel_version = f"{KERNEL_REVISION}, Triton {triton.__version__}, {device.name}"
        if not batch_invariant:
            self.kernel_version += ", cuBLAS"
        self.weight_memory = TorchMemory(partial(empty, device), on_host=False)
        self._staging = Staging(device)
        self.packed_dtype, self.adapter_limits = packed_dtype, adapter_limits
        self.layers = LinearLayers(
            self._staging,
            self.weight_memory,
            batch_invariant,
            adapter_limits,
            _torch_dtype(packed_dtype),
        )
        # What the models have asked for, which is what the self-check tries.
        self.trials: set[Trial] = set()

    def free_memory(self) -> int:
        return self.device.free_memory()

    def check_kernels(self, dtype: str) -> None:
        self_check.check_kernels(self, dtype)

    def empty(self, *shape: int, at_least: str = "float32") -> Tensor:
        return empty(self.device, shape, _torch_dtype(at_least))

    def write(self, tensor: Tensor, values: Floats) -> None:
        self.device.upload(values, tensor)

    def read(self, tensor: Tensor) -> Floats:
        return self.device.download(tensor)().astype(np.float32, copy=False)

    def take_rows(self, x: Tensor, rows: Sequence[int], out: Tensor) -> None:
        row_kernels.copy_rows(self.device, x, out, sources=rows)

    def put_rows(
        self, x: Tensor, rows: Sequence[int], out: Tensor, *, accumulate: bool = False
    ) -> None:
        row_kernels.copy_rows(self.device, x, out, targets=rows, accumulate=accumulate)

    def packs(self, encoding: Encoding) -> bool:
        return packs(encoding)

    def new_matrix(self, shape: MatrixShape, format: Format) -> CudaMatrix:
        return CudaMatrix(self.layers, shape, format)

    def quantize(self, weights: Floats, encoding: Encoding, column_scales: Floats) -> QuantizedRows:
        return fit(self.device, weights, encoding, column_scales)

    def new_experts(
        self, shape: ExpertsShape, format: Format, down_format: Format | None = None
    ) -> CudaExperts:
        return CudaExperts(self.layers, shape, format, down_format or format)

    def new_head_matrices(self, count: int, shape: MatrixShape, format: Format) -> CudaHeadMatrices:
        """They are small, so quantized ones are widened to float16."""
        dtype = _torch_dtype(str(format) if format in DTYPES else "float16")
        weights = self.weight_memory.new((count, *shape[:2]), dtype)
        return CudaHeadMatrices(self._staging, weights, self.adapter_limits, self.trials)

    def kv_block_bytes(self, kv_heads: int, head_dim: int, latent: int = 0) -> int:
        return block_bytes(kv_heads, head_dim, latent, self.kv_cache_dtype)

    def new_pages(self, count: int, page_bytes: int) -> Tensor:
        return self.device.allocate((count, page_bytes // 4), torch.float32).view(torch.uint8)

    def attach_pool(self, places: Sequence[Place]) -> None:
        self.pages = CudaPages(self.device, memories_of(places))

    def new_kv_cache(
        self, place: KvPlace | int, kv_heads: int, head_dim: int, latent: int = 0
    ) -> CudaKvCache:
        if isinstance(place, int):
            place = KvPlace(self.new_pages(place, self.kv_block_bytes(kv_heads, head_dim, latent)))
        blocks = blocks_at(place, kv_heads, head_dim, latent, self.kv_cache_dtype)
        return CudaKvCache(self._staging, blocks, place.table, self.trials)

    def new_state_cache(self, places: Sequence[StatePlace], shape: StateShape) -> CudaStateCache:
        return CudaStateCache(self._staging, places, shape, self.trials)

    def indexed_block_bytes(self, shape: IndexedShape) -> int:
        return sum(part_bytes(shape, self.kv_cache_dtype))

    def new_indexed_cache(self, place: KvPlace, shape: IndexedShape) -> CudaIndexedCache:
        return CudaIndexedCache(self._staging, place, shape, self.kv_cache_dtype, self.trials)

    def new_ngram_cache(self, place: StatePlace, hashing: NgramHashing) -> CudaNgramCache:
        return CudaNgramCache(self._staging, place, hashing, self.trials)

    def rms_norm(
        self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, *, accumulate: bool = False
    ) -> None:
        row_kernels.norm(self.device, x, gain, None, epsilon, out, accumulate)

    def grouped_norm(
        self,
        x: Tensor,
        gain: Tensor,
        epsilon: float,
        out: Tensor,
        *,
        groups: int,
        gate: Tensor | None = None,
        gate_first: bool = False,
    ) -> None:
        order = None if gate is None else gate_first
        self.trials.add(GroupedNormTrial(x.shape[1], groups, len(gain), order, dtype_name(x)))
        gates.grouped_norm(self.device, x, gain, epsilon, out, groups, gate, gate_first)

    def layer_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        row_kernels.norm(self.device, x, gain, bias, epsilon, out, False)

    def softcap(self, x: Tensor, cap: float) -> None:
        row_kernels.softcap(self.device, x, cap)

    def multiply(
        self,
        x: Tensor,
        factor: Tensor | float,
        out: Tensor,
        *,
        activation: Activation | None = None,
        accumulate: bool = False,
    ) -> None:
        self.trials.add(GateTrial(activation, accumulate, dtype_name(x)))
        gates.multiply(self.device, x, factor, out, activation, accumulate)

    def root_scores(self, queries: Tensor, keys: Tensor, out: Tensor) -> None:
        self.trials.add(RootScoresTrial(keys.shape[1], out.shape[1], dtype_name(keys)))
        gates.root_scores(self.device, queries, keys, out)

    def record(self, forward: Forward) -> Forward:
        return Recording(self._staging, forward) if self.recorded_rows else forward

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], keep: int = 0
    ) -> Callable[[], list[int]]:
        return sampling.sample(self._staging, logits, draws, keep)

    def score(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Callable[[], Scores]:
        return sampling.score(self._staging, logits, token_ids, top)


def _torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
