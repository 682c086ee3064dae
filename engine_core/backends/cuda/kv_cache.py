"""One layer's keys and values, for the kernels that store them and attend to them."""

from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.cuda.attention import attend
from engine_core.backends.cuda.blocks import Blocks
from engine_core.backends.cuda.device import dtype_name
from engine_core.backends.cuda.rope import place_table, rope
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.trials import AttentionTrial, RopeTrial, Trial
from engine_core.backends.interface import Attention, HeadNorm, Rotation


class CudaKvCache:
    def __init__(self, staging: Staging, blocks: Blocks, table: int, trials: set[Trial]) -> None:
        self._staging, self._blocks, self._table, self._trials = staging, blocks, table, trials
        _, self._kv_heads, _, self._head_dim = blocks.keys.shape

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Tensor,
        rotation: Rotation[Tensor] | None,
        norm: HeadNorm[Tensor] | None = None,
    ) -> None:
        self._rope(batch, qkv, rotation, norm, self._blocks)

    def rope_queries(
        self,
        batch: Batch,
        queries: Tensor,
        rotation: Rotation[Tensor] | None,
        norm: HeadNorm[Tensor] | None = None,
    ) -> None:
        self._rope(batch, queries, rotation, norm, None)

    def attend(
        self,
        batch: Batch,
        qkv: Tensor,
        attention: Attention,
        out: Tensor,
        sinks: Tensor | None = None,
        position_bias: Tensor | None = None,
    ) -> None:
        blocks, distances = self._blocks, 0 if position_bias is None else position_bias.shape[1]
        heads = out.shape[1] // (blocks.latent or self._head_dim)
        shape = heads, self._kv_heads, self._head_dim, blocks.latent
        self._trials.add(
            AttentionTrial(*shape, attention, sinks is not None, distances, dtype_name(qkv))
        )
        attend(self._staging, batch, self._table, qkv, blocks, attention, out, sinks, position_bias)

    def _rope(
        self,
        batch: Batch,
        qkv: Tensor,
        rotation: Rotation[Tensor] | None,
        norm: HeadNorm[Tensor] | None,
        blocks: Blocks | None,
    ) -> None:
        dim, latent = self._head_dim, self._blocks.latent
        self._trials.add(RopeTrial.of(dim, latent, rotation, norm, bool(blocks), dtype_name(qkv)))
        places = self._staging.table(place_table, batch, self._table)
        rope(self._staging, places, qkv, dim, rotation, norm, latent, blocks)
