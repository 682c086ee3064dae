"""Refuses at load a model whose logits on our kernels differ from eager transformers'.

Two sequences share each batch and are cut into chunks. So a model fails if it carries anything from
token to token outside attention, or finds a token's position by other means than being told.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack
from transformers import PreTrainedModel

from engine_core.backends.batch import Batch, Ints
from engine_core.models.pool import plain_places
from engine_core.models.torch_bridge import Bridge
from engine_core.models.transformers_impl.attention import UnsupportedError
from engine_core.models.transformers_impl.model import TransformersModel

_SEQUENCES = 2
_CHUNK_EDGES = (0, 7, 8, 19, 20)


class Trial:
    def __init__(self, model: PreTrainedModel, bridge: Bridge, max_model_len: int) -> None:
        """Runs the model as it is now, with eager attention, for the logits to expect."""
        self._bridge = bridge
        self._edges = sorted({min(edge, max_model_len) for edge in _CHUNK_EDGES})
        vocab_size = model.config.get_text_config().vocab_size
        shape = _SEQUENCES, self._edges[-1]
        self._token_ids = np.random.default_rng(0).integers(vocab_size, size=shape, dtype=np.int32)
        token_ids = torch.tensor(self._token_ids, dtype=torch.int64, device=bridge.device)
        self._expected: Tensor = model(token_ids, use_cache=False).logits

    def judge(self, model: TransformersModel) -> None:
        backend = self._bridge.backend
        blocks = -(-self._edges[-1] // backend.block_size)
        model.reserve(plain_places(backend, model.caches, _SEQUENCES * blocks), self._edges[-1])
        chunks = []
        for start, end in pairwise(self._edges):
            batch = self._batch(start, end, blocks)
            logits = model.logits(model.forward(batch), range(len(batch.token_ids)))
            chunks.append(from_dlpack(logits).reshape(_SEQUENCES, end - start, -1))
        ours = torch.cat(chunks, 1)
        overflows = ours.isnan().any() and self._expected.isfinite().all()
        if overflows and backend.kv_cache_dtype == "float16":
            raise UnsupportedError(
                "its keys or values are too large for a float16 KV cache. "
                "Use --kv-cache-dtype float32"
            )
        # Logprobs ignore what all of a row's logits have in common.
        actual, expected = (each - each.mean(-1, keepdim=True) for each in (ours, self._expected))
        # The median row, since rounding may send one token to another expert.
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        error = max(float(errors.median()), float(errors[:, self._edges[1:-1]].median()))
        if not error <= (limit := self._limit()):
            raise UnsupportedError(
                f"in chunks and batches its logits differ from eager transformers' by {error:.1%}, "
                f"where rounding explains {limit:.0%}. It may keep state outside attention, or "
                "ignore the positions that it is given"
            )

    def _limit(self) -> float:
        """The relative error that rounding explains. A GPU also rounds inputs to 16 bits."""
        if self._bridge.backend.kv_cache_dtype == "fp8":
            return 0.25
        return 0.02 if self._bridge.device.type == "cpu" else 0.1

    def _batch(self, start: int, end: int, blocks: int) -> Batch:
        def multiples(count: int, step: int = 1) -> Ints:
            return np.arange(0, count * step, step, dtype=np.int32)

        return Batch(
            token_ids=self._token_ids[:, start:end].flatten(),
            positions=np.tile(start + multiples(end - start), _SEQUENCES),
            row_starts=multiples(_SEQUENCES + 1, end - start),
            block_ids=multiples(_SEQUENCES * blocks),
            block_starts=multiples(_SEQUENCES, blocks),
        )
