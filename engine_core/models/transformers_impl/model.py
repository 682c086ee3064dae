"""A transformers causal language model as a `Model`.

A batch's rows go through it as one long sequence with their own positions. Only attention looks
across rows, and that is ours; loading checks that this holds.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from engine_core.backends.batch import Batch
from engine_core.backends.interface import MatrixShape
from engine_core.backends.pages import Place
from engine_core.models.interface import Extras, Model
from engine_core.models.torch_bridge import Bridge
from engine_core.models.transformers_impl.attention import PagedAttention

_ID_WIDTH = 16


class TransformersModel(Model[Any]):
    def __init__(
        self, model: PreTrainedModel, bridge: Bridge, max_model_len: int, dtype: str, digest: str
    ) -> None:
        self.dtype, self.weights_digest = dtype, digest
        self._model, self._bridge = model, bridge

        # The model's forward pass is a body and then a head, which may scale or cap the logits.
        # The body is the last of its inner models to finish, here during the survey.
        finished: list[tuple[Any, Any]] = []
        hooks = [
            module.register_forward_hook(lambda body, _, output: finished.append((body, output)))
            for module in model.modules()
            if isinstance(module, PreTrainedModel) and module is not model
        ]
        self._attention = PagedAttention(model, bridge, max_model_len)
        for hook in hooks:
            hook.remove()
        self.caches = self._attention.specs
        # From now on the body is called directly, and the model alone is the head.
        body, output = finished[-1]
        self._body, self._body_output = body.forward, copy.copy(output)
        body.forward = lambda *_, **__: self._body_output

        # Only a backend knows what a `picked` token is. Embedding in this table makes it say.
        vocab_size = model.config.get_text_config().vocab_size
        self._ids = bridge.backend.new_matrix(MatrixShape(vocab_size, _ID_WIDTH), "float32")
        ids = np.arange(vocab_size, dtype=np.float32)
        self._ids.write(0, ids.repeat(_ID_WIDTH).reshape(-1, _ID_WIDTH))

    def reserve(self, places: Sequence[Place], max_model_len: int) -> None:
        self._attention.reserve(places)

    def forward(self, batch: Batch, extras: Extras[Any] | None = None) -> Tensor:
        bridge = self._bridge
        with bridge.running(between_kernels=True), self._attention.over(batch):
            ids = bridge.empty(len(batch.token_ids), _ID_WIDTH)
            self._ids.embed(batch, bridge.lend(ids))
            output = self._body(
                input_ids=ids[None, :, 0].long(),
                position_ids=self._indices(batch.positions)[None],
                use_cache=False,
            )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Any:
        with self._bridge.running(between_kernels=True):
            indices = self._indices(rows)[None]
            self._body_output.last_hidden_state = hidden[indices]
            logits = self._model(torch.zeros_like(indices), use_cache=False).logits
            return self._bridge.lend(logits[0])

    def _indices(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int64).to(self._bridge.device, non_blocking=True)
