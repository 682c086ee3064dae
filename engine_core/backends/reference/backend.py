"""The reference backend, and its operations on rows."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from engine_core.backends import host
from engine_core.backends.batch import Draw, Floats, Scores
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
    StateShape,
    parts_of,
)
from engine_core.backends.pages import KvPlace, PageCopier, Place, StatePlace
from engine_core.backends.reference.attention import BLOCK_SIZE, ReferenceKvCache
from engine_core.backends.reference.indexed_attention import ReferenceIndexedCache, part_bytes
from engine_core.backends.reference.matrices import (
    ReferenceExperts,
    ReferenceHeadMatrices,
    ReferenceMatrix,
)
from engine_core.backends.reference.recurrences import ReferenceNgramCache, ReferenceStateCache
from engine_core.backends.reference.rows import ACTIVATIONS, deliver, rms_normed
from engine_core.backends.reference.sampling import Picks, edited, pick
from engine_core.backends.torch_memory import TorchMemory
from engine_core.proto.errors import ConfigError

_NO_QUANTIZING = "The reference backend does not quantize. Use --backend cpu."


class ReferenceBackend:
    name = "reference"
    kernel_version = f"torch-{torch.__version__}"
    block_size = BLOCK_SIZE
    asynchronous = large_steps = dedicated_memory = compiles_kernels = False
    fast_format: str | None = None
    packed_dtype = "float32"
    # Recording gains nothing here. The gaps make a model meet spare rows, as it does on a GPU.
    recorded_rows = (1, 2, 4, 8)
    features = frozenset(Feature)
    batch_invariant = False
    pages: PageCopier | None = None

    def __init__(self, threads: int, kv_cache_dtype: str) -> None:
        self.threads = threads
        self.kv_cache_dtype = kv_cache_dtype
        self._picks = Picks()
        self.weight_memory = TorchMemory(
            lambda shape, dtype: torch.empty(shape, dtype=dtype), on_host=True
        )
        torch.set_num_threads(threads)

    def free_memory(self) -> int:
        return host.free_memory()

    def check_kernels(self, dtype: str) -> None:
        pass

    def empty(self, *shape: int, at_least: str = "float32") -> Tensor:
        return torch.empty(shape, dtype=torch.float32)

    def write(self, tensor: Tensor, values: Floats) -> None:
        tensor.copy_(torch.tensor(values))

    def read(self, tensor: Tensor) -> Floats:
        return tensor.numpy().copy()

    def take_rows(self, x: Tensor, rows: Sequence[int], out: Tensor) -> None:
        out.copy_(x[list(rows)])

    def put_rows(
        self, x: Tensor, rows: Sequence[int], out: Tensor, *, accumulate: bool = False
    ) -> None:
        out[list(rows)] = out[list(rows)] + x if accumulate else x

    def packs(self, encoding: Encoding) -> bool:
        return False

    def new_matrix(self, shape: MatrixShape, format: Format) -> ReferenceMatrix:
        held = {
            "float32" if isinstance(own, Encoding) else own
            for _, own in parts_of(format, shape.outputs)
        }
        if not held <= DTYPES.keys():
            raise ConfigError(_NO_QUANTIZING)
        dtype = held.pop() if len(held) == 1 else "float32"
        weights = self.weight_memory.new(shape[:2], getattr(torch, dtype))
        return ReferenceMatrix(shape, weights, self._picks)

    def quantize(self, *arguments: object, **options: object) -> NoReturn:
        raise ConfigError(_NO_QUANTIZING)

    def new_head_matrices(
        self, count: int, shape: MatrixShape, format: Format
    ) -> ReferenceHeadMatrices:
        return ReferenceHeadMatrices(shape, [self.new_matrix(shape, format) for _ in range(count)])

    def new_experts(
        self, shape: ExpertsShape, format: Format, down_format: Format | None = None
    ) -> ReferenceExperts:
        gate_and_up = [self.new_matrix(shape.gate_and_up, format) for _ in range(shape.count)]
        down = [self.new_matrix(shape.down, down_format or format) for _ in range(shape.count)]
        return ReferenceExperts(shape, gate_and_up, down)

    def kv_block_bytes(self, kv_heads: int, head_dim: int, latent: int = 0) -> int:
        keys = BLOCK_SIZE * kv_heads * head_dim * DTYPES[self.kv_cache_dtype].itemsize
        return keys if latent else 2 * keys

    def new_pages(self, count: int, page_bytes: int) -> Tensor:
        return torch.empty(count, page_bytes, dtype=torch.uint8)

    def attach_pool(self, places: Sequence[Place]) -> None:
        pass

    def new_kv_cache(
        self, place: KvPlace | int, kv_heads: int, head_dim: int, latent: int = 0
    ) -> ReferenceKvCache:
        if isinstance(place, int):
            place = KvPlace(self.new_pages(place, self.kv_block_bytes(kv_heads, head_dim, latent)))
        return ReferenceKvCache(place, kv_heads, head_dim, latent, self.kv_cache_dtype)

    def new_state_cache(
        self, places: Sequence[StatePlace], shape: StateShape
    ) -> ReferenceStateCache:
        return ReferenceStateCache(places, shape)

    def indexed_block_bytes(self, shape: IndexedShape) -> int:
        return sum(part_bytes(shape, self.kv_cache_dtype))

    def new_indexed_cache(self, place: KvPlace, shape: IndexedShape) -> ReferenceIndexedCache:
        return ReferenceIndexedCache(place, shape, self.kv_cache_dtype)

    def new_ngram_cache(self, place: StatePlace, hashing: NgramHashing) -> ReferenceNgramCache:
        return ReferenceNgramCache(place, hashing, self._picks)

    def rms_norm(
        self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, *, accumulate: bool = False
    ) -> None:
        deliver(rms_normed(x, gain, epsilon), out, accumulate)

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
        opening = 1 if gate is None else functional.silu(gate)
        before, after = (opening, 1) if gate_first else (1, opening)
        runs = (x * before).view(len(x), groups, -1)
        out.copy_(rms_normed(runs, gain.view(-1, runs.shape[2]), epsilon).flatten(1) * after)

    def layer_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None:
        out.copy_(functional.layer_norm(x, gain.shape, gain, bias, epsilon))

    def softcap(self, x: Tensor, cap: float) -> None:
        x.copy_(cap * torch.tanh(x / cap))

    def multiply(
        self,
        x: Tensor,
        factor: Tensor | float,
        out: Tensor,
        *,
        activation: Activation | None = None,
        accumulate: bool = False,
    ) -> None:
        deliver(x * ACTIVATIONS[activation](torch.as_tensor(factor)), out, accumulate)

    def root_scores(self, queries: Tensor, keys: Tensor, out: Tensor) -> None:
        products = (queries * keys).view(*out.shape, -1)
        scores = products.sum(dim=2) / products.shape[2] ** 0.5
        out.copy_(scores.sign() * scores.abs().clamp(min=1e-6).sqrt())

    def record(self, forward: Forward) -> Forward:
        return forward

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], keep: int = 0
    ) -> Callable[[], list[int]]:
        picks = [pick(edited(row, draw), draw) for row, draw in zip(logits, draws, strict=True)]
        self._picks.token_ids = np.array([*self._picks.token_ids[:keep], *picks], np.int32)
        return picks.copy

    def score(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Callable[[], Scores]:
        chosen = self._picks.resolve(np.array(token_ids, np.int32))[:, None]
        logprobs = logits.log_softmax(dim=1)
        likeliest = logits.argsort(dim=1, descending=True, stable=True)[:, :top]
        scores = Scores(
            logprobs=logprobs.gather(1, chosen)[:, 0].numpy(),
            ranks=(1 + (logits > logits.gather(1, chosen)).sum(dim=1)).int().numpy(),
            top_token_ids=likeliest.int().numpy(),
            top_logprobs=logprobs.gather(1, likeliest).numpy(),
        )
        return lambda: scores
