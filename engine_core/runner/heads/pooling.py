"""A vector, a score or the odds of the labels for each prompt, from the chunk that ends it."""

from typing import Any

import numpy as np

from engine_core.backends.batch import Batch
from engine_core.models.interface import Pooled, Pooler
from engine_core.proto.messages import EngineCoreRequest
from engine_core.runner.batching import batch_of, rests_of
from engine_core.runner.heads.interface import NOT_FINITE, PendingResults
from engine_core.scheduling.plan import ChunkResult, Plan, SequenceKey


class PoolingHead:
    def __init__(self, pooler: Pooler[Any]) -> None:
        self._pooler = pooler

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> None:
        pass

    def forget(self, key: SequenceKey) -> None:
        pass

    def lay_out(self, plan: Plan) -> Batch:
        chunks = plan.chunks
        firsts = [c.token_ids[c.start] for c in chunks]
        return batch_of(chunks, firsts, rests_of(chunks), [c.start for c in chunks])

    def read(self, plan: Plan, batch: Batch, hidden: Any) -> PendingResults:
        starts = batch.row_starts.tolist()
        ending = {
            index: Pooled(
                range(*starts[index : index + 2]),
                asked.dimensions,
                asked.use_activation,
                asked.skip_tokens,
            )
            for index, chunk in enumerate(plan.chunks)
            if (asked := chunk.request.pooling_params) and chunk.end == len(chunk.token_ids)
        }
        vectors = self._pooler.pool(hidden, list(ending.values())) if ending else []
        results = [ChunkResult([]) for _ in plan.chunks]
        for index, vector in zip(ending, vectors, strict=True):
            if np.isfinite(vector).all():
                results[index].pooled = vector.astype("<f4").tobytes()
            else:
                results[index].failure = NOT_FINITE
        return lambda: results

    def can_overlap(self) -> bool:
        return True
