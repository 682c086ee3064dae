"""A backend's properties, what it makes, and its operations on rows."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, Protocol

from engine_core.backends.batch import Batch, Draw, Floats, Scores
from engine_core.backends.interface.caches import (
    IndexedCache,
    IndexedShape,
    KvCache,
    NgramCache,
    NgramHashing,
    StateCache,
    StateShape,
)
from engine_core.backends.interface.encodings import Encoding, Format
from engine_core.backends.interface.matrices import (
    Experts,
    ExpertsShape,
    HeadMatrices,
    Matrix,
    MatrixShape,
    WeightMemory,
)
from engine_core.backends.interface.quantized import QuantizedRows
from engine_core.backends.interface.tensors import Activation, Tensor
from engine_core.backends.pages import KvPlace, PageCopier, Place, StatePlace

Forward = Callable[[Batch], None]


class Feature(StrEnum):
    """Operations that a backend may lack. Each value completes "The backend has no"."""

    # Column views, `multiply`, `grouped_norm`, and the activations relu, relu2 and sigmoid.
    GATES = "elementwise gates, scales or ReLU"
    RECURRENCES = "recurrent or convolutional layers"  # StateCache
    # Caches with `latent`, HeadMatrices and Rotation.interleaved.
    LATENT_ATTENTION = "latent attention"
    INDEXED_ATTENTION = "attention over the tokens that an index selects"  # IndexedCache
    NGRAM_EMBEDDINGS = "n-gram embeddings"  # NgramCache, `root_scores` and StateShape.dilation
    SINKS = "attention sinks"
    SHARED_KV = "attention over another layer's cache"  # `rope_queries`
    VALUE_NORMS = "norms of attention's values"
    QUERY_SCALES = "scaling of queries by position"
    TWO_SIDED_WINDOWS = "windows in attention that is not causal"
    SEES_AHEAD = "attention in both directions within an image"
    POSITION_BIAS = "relative position biases"
    # The keyword arguments of `mix`, and ExpertsShape's `gated` and `clamp`.
    EXPERT_VARIANTS = "experts other than gated MLPs chosen by softmax"
    # Matrices that have an `Encoding`, or several formats.
    ENCODINGS = "kernels for GGUF files or quantized checkpoints"


class Backend(Protocol[Tensor]):
    name: str  # for people and fingerprints; code asks for the properties below
    kernel_version: str  # differs wherever the bits may
    kv_cache_dtype: str
    threads: int
    block_size: int
    asynchronous: bool  # whether operations return before they are done
    large_steps: bool  # whether it needs thousands of tokens a step to be busy; defaults follow it
    # Whether it has a device's memory to itself, up to gpu_memory_utilization. If not, it shares
    # the host's memory with the machine's other cores and ranks.
    dedicated_memory: bool
    # Whether the first run of a kernel or of a recorded pass compiles it, which is slow and takes
    # memory. A core then runs them all before it serves.
    compiles_kernels: bool
    # The format that 16-bit weights take by default, if any. It multiplies faster than they do, and
    # moves a model's results less than rounding the activations to bfloat16 would.
    fast_format: str | None
    # The type to which float32 rows may be rounded before quantized weights multiply them.
    packed_dtype: str
    features: frozenset[Feature]
    batch_invariant: bool  # whether a row's bits are the same in any batch, and on any such core
    pages: PageCopier | None  # of the pool that was attached last, if it can copy them

    @property
    def recorded_rows(self) -> Sequence[int]:
        """The sizes at which to record passes, ascending. A batch takes the first that holds it."""

    @property
    def weight_memory(self) -> WeightMemory:
        """Of every matrix and expert that it has made, but not of their adapters."""

    def free_memory(self) -> int:
        """The bytes that weights and the KV pool could still take."""

    def check_kernels(self, dtype: str) -> None:
        """Raise ConfigError if a kernel that was compiled for the passes so far computes wrongly.

        It may free their scratch space, so ask for `free_memory` first.
        """

    def empty(self, *shape: int, at_least: str = "float32") -> Tensor:
        """`at_least` is one of DTYPES: the least precise type in which the tensor may be held."""

    def write(self, tensor: Tensor, values: Floats) -> None: ...

    def read(self, tensor: Tensor) -> Floats: ...

    def take_rows(self, x: Tensor, rows: Sequence[int], out: Tensor) -> None: ...

    def put_rows(
        self, x: Tensor, rows: Sequence[int], out: Tensor, *, accumulate: bool = False
    ) -> None:
        """Set distinct rows of `out` to those of `x`, or add those to them."""

    def packs(self, encoding: Encoding) -> bool:
        """Whether it holds such weights at about their own size. If not, it holds float32."""

    def new_matrix(self, shape: MatrixShape, format: Format) -> Matrix[Tensor]:
        """Raise ConfigError for a format that it cannot hold."""

    def quantize(self, weights: Floats, encoding: Encoding, column_scales: Floats) -> QuantizedRows:
        """Round each row by itself to Q4_K or Q5_K. Raise ConfigError if it cannot quantize."""

    def new_head_matrices(
        self, count: int, shape: MatrixShape, format: Format
    ) -> HeadMatrices[Tensor]: ...

    def new_experts(
        self, shape: ExpertsShape, format: Format, down_format: Format | None = None
    ) -> Experts[Tensor]:
        """`format` is that of each gate and up, and by default of each down too."""

    def kv_block_bytes(self, kv_heads: int, head_dim: int, latent: int = 0) -> int:
        """The size of one block of one layer."""

    def new_pages(self, count: int, page_bytes: int) -> Any:
        """Memory for caches, as bytes of that shape. It holds rubbish."""

    def attach_pool(self, places: Sequence[Place]) -> None:
        """These are all of a pool's places, and their caches have been made."""

    def new_kv_cache(
        self, place: KvPlace | int, kv_heads: int, head_dim: int, latent: int = 0
    ) -> KvCache[Tensor]:
        """A number in place of a place gives it that many blocks of its own."""

    def new_state_cache(
        self, places: Sequence[StatePlace], shape: StateShape
    ) -> StateCache[Tensor]:
        """There is one place for each of `shape.sizes`."""

    def indexed_block_bytes(self, shape: IndexedShape) -> int: ...

    def new_indexed_cache(self, place: KvPlace, shape: IndexedShape) -> IndexedCache[Tensor]: ...

    def new_ngram_cache(self, place: StatePlace, hashing: NgramHashing) -> NgramCache[Tensor]: ...

    def rms_norm(
        self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, *, accumulate: bool = False
    ) -> None:
        """`out` may be `x`, here and in the other norms."""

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
        """An RMS norm of each of a row's equal runs. `gain` is as long as a run, or as the row.

        The SiLU of `gate` multiplies the result, or with `gate_first`, the input.
        """

    def layer_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None: ...

    def softcap(self, x: Tensor, cap: float) -> None:
        """In place: cap * tanh(x / cap)."""

    def multiply(
        self,
        x: Tensor,
        factor: Tensor | float,
        out: Tensor,
        *,
        activation: Activation | None = None,
        accumulate: bool = False,
    ) -> None:
        """Set `out`, which may be an input, to `x` times the activated factor, or add that to it.

        A factor has the shape of `x`, or is one column, or is a vector of one value.
        """

    def root_scores(self, queries: Tensor, keys: Tensor, out: Tensor) -> None:
        """For as many equal runs of a row as `out` has columns: sign(s) * sqrt(max(|s|, 1e-6)).

        Here s is the product of the run's query and key, over the root of their length.
        """

    def record(self, forward: Forward) -> Forward:
        """A faster equivalent of `forward`.

        `forward` may call only the norms, `softcap`, `multiply`, `root_scores`, `embed`, `linear`,
        `mix` and the operations of caches, the same ones on the same tensors every time, and may do
        nothing with the batch but pass it on.
        """

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], keep: int = 0
    ) -> Callable[[], list[int]]:
        """One token for each row, or NO_TOKEN. The logits are left as they were.

        `picked` can still name the first `keep` of the earlier picks, and these come after them.
        The work is queued at once, and calling the result waits for it. The result stays valid
        whatever is queued later.
        """

    def score(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Callable[[], Scores]:
        """The logprobs of one token a row and of its `top` likeliest; NaN for a broken row.

        It is queued as `sample` is, and its token ids may be `picked`.
        """
