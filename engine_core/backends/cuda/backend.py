"""The cuda backend: the backend interface over the kernels of this package."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from engine_core.backends.batch import Draw, Floats, Scores
from engine_core.backends.cuda import rows as row_kernels
from engine_core.backends.cuda import sampling, self_check
from engine_core.backends.cuda.adapters import AdapterLimits
from engine_core.backends.cuda.device import Device, empty
from engine_core.backends.cuda.experts import CudaExperts
from engine_core.backends.cuda.fitting import fit
from engine_core.backends.cuda.kv_cache import BLOCK_SIZE, AttentionUse, CudaKvCache
from engine_core.backends.cuda.lacking import LackingOperations, refuse
from engine_core.backends.cuda.layouts import packs
from engine_core.backends.cuda.linear import CudaMatrix, LinearLayers
from engine_core.backends.cuda.pages import CudaPages
from engine_core.backends.cuda.staging import Recording, Staging
from engine_core.backends.interface import (
    DTYPES,
    Encoding,
    ExpertsShape,
    Feature,
    Format,
    Forward,
    MatrixShape,
    QuantizedRows,
)
from engine_core.backends.pages import KvPlace, PageCopier, Place, memories_of
from engine_core.backends.torch_memory import TorchMemory

KERNEL_REVISION = 2
"""Raise it with any change that may alter a bit of a result."""

GRAPH_ROWS = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))
"""A larger pass keeps the GPU busy for longer than Python takes to launch it."""


class CudaBackend(LackingOperations):
    name = "cuda"
    block_size = BLOCK_SIZE
    asynchronous = large_steps = dedicated_memory = compiles_kernels = True
    fast_format: str | None = None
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
        self.attention_uses: set[AttentionUse] = set()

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

    def kv_block_bytes(self, kv_heads: int, head_dim: int, latent: int = 0) -> int:
        if latent:
            refuse(Feature.LATENT_ATTENTION)
        return 2 * BLOCK_SIZE * kv_heads * head_dim * DTYPES[self.kv_cache_dtype].itemsize

    def new_pages(self, count: int, page_bytes: int) -> Tensor:
        dtype = _torch_dtype(self.kv_cache_dtype)
        return self.device.allocate((count, page_bytes // dtype.itemsize), dtype).view(torch.uint8)

    def attach_pool(self, places: Sequence[Place]) -> None:
        self.pages = CudaPages(self.device, memories_of(places))

    def new_kv_cache(
        self, place: KvPlace | int, kv_heads: int, head_dim: int, latent: int = 0
    ) -> CudaKvCache:
        block_bytes = self.kv_block_bytes(kv_heads, head_dim, latent)
        if isinstance(place, int):
            place = KvPlace(self.new_pages(place, block_bytes))
        dtype = _torch_dtype(self.kv_cache_dtype)
        return CudaKvCache(self._staging, place, kv_heads, head_dim, dtype, self.attention_uses)

    def rms_norm(
        self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, *, accumulate: bool = False
    ) -> None:
        row_kernels.norm(self.device, x, gain, None, epsilon, out, accumulate)

    def layer_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        row_kernels.norm(self.device, x, gain, bias, epsilon, out, False)

    def softcap(self, x: Tensor, cap: float) -> None:
        row_kernels.softcap(self.device, x, cap)

    def record(self, forward: Forward) -> Forward:
        return Recording(self._staging, forward) if self.recorded_rows else forward

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Callable[[], list[int]]:
        return sampling.sample(self._staging, logits, draws)

    def score(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Callable[[], Scores]:
        return sampling.score(self._staging, logits, token_ids, top)


def _torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
