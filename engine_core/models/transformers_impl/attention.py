"""Our paged attention, where a transformers model would call its own.

A survey pass first learns what each attention call asks for. It reads the window from the mask
that eager attention would apply, since some models tell their attention function nothing of it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Attention, KvCache
from engine_core.backends.pages import KvPlace, Place
from engine_core.kv_cache.layout import CacheSpec, KvSpec
from engine_core.models.torch_bridge import Bridge

_SURVEY, _PAGED = "engine_core_survey", "engine_core_paged"
_HARMLESS_TENSORS = ("position_ids", "cache_position")


class UnsupportedError(Exception):
    """Its text completes "The model cannot be run:"."""


class _Mask(NamedTuple):
    """Stands in for a mask during the survey."""

    allows: Callable[..., Tensor]  # of batch, head, query and key indices


class _Layer(NamedTuple):
    kv_heads: int
    head_dim: int
    attention: Attention


def _dispatch(module: Any, *arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return module.engine_core_attention(module, *arguments, **options), None


AttentionInterface.register(_SURVEY, _dispatch)
AttentionInterface.register(_PAGED, _dispatch)  # with no mask function, no mask is built
AttentionMaskInterface.register(_SURVEY, lambda mask_function, **_: _Mask(mask_function))


def _install(model: PreTrainedModel, name: str, attention: Callable[..., Tensor]) -> None:
    for module in model.modules():
        vars(module)["engine_core_attention"] = attention
    model.set_attn_implementation(name)


class PagedAttention:
    """Gives the nth attention call of every pass the nth cache."""

    def __init__(self, model: PreTrainedModel, bridge: Bridge, max_model_len: int) -> None:
        self._bridge, self._max_model_len = bridge, max_model_len
        self._layers: list[_Layer] = []
        self._caches: list[KvCache[Any]] = []
        _install(model, _SURVEY, self._survey)
        try:
            model(torch.zeros(1, 2, dtype=torch.int64, device=bridge.device), use_cache=False)
        except AttributeError as error:
            if isinstance(error.obj, _Mask):
                raise UnsupportedError("it adds to its attention mask, as ALiBi does") from None
            raise
        if not self._layers:
            raise UnsupportedError("it never calls transformers' attention interface")
        _install(model, _PAGED, self._attend)
        self.specs: Sequence[CacheSpec] = [
            KvSpec(bridge.backend.kv_block_bytes(kv_heads, head_dim), kv_heads, attention.window)
            for kv_heads, head_dim, attention in self._layers
        ]

    def reserve(self, places: Sequence[Place]) -> None:
        self._caches.clear()
        for place, layer in zip(places, self._layers, strict=True):
            assert isinstance(place, KvPlace)
            self._caches.append(self._bridge.backend.new_kv_cache(place, *layer[:2]))

    @contextmanager
    def over(self, batch: Batch) -> Iterator[None]:
        """Within this the model runs once, on the batch's rows as one sequence."""
        self._batch, self._calls = batch, 0
        yield
        if self._calls != len(self._layers):
            raise UnsupportedError("it skips layers for some inputs")

    def _attend(self, _: nn.Module, *heads: Tensor, **__: Any) -> Tensor:
        layer, cache = self._layers[self._calls], self._caches[self._calls]
        self._calls += 1
        query, key, value = (each[0].transpose(0, 1) for each in heads[:3])  # [rows, heads, dim]
        value_dim = value.shape[2]
        if value_dim < layer.head_dim:  # a cache has one width, and zeros change nothing
            value = functional.pad(value, (0, layer.head_dim - value_dim))
        qkv = self._bridge.lend(torch.cat((query, key, value), dim=1).flatten(1))
        out = self._bridge.empty(*query.shape)
        cache.rope_and_store(self._batch, qkv, None)  # the model has rotated them
        cache.attend(self._batch, qkv, layer.attention, self._bridge.lend(out.flatten(1)))
        return out[None, :, :, :value_dim].contiguous()

    def _survey(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> Tensor:
        extras = {name for name, option in options.items() if isinstance(option, Tensor)}
        if "s_aux" in extras:
            raise UnsupportedError("its attention has sinks, which ours lacks")
        if unknown := extras.difference(_HARMLESS_TENSORS):
            raise UnsupportedError(f"its attention takes {min(unknown)}, which ours does not")
        if not isinstance(attention_mask, _Mask):
            raise UnsupportedError("it makes its own attention mask, or has none")
        _, heads, rows, head_dim = query.shape
        if key.shape[2] != rows or value.shape[3] > head_dim:
            raise UnsupportedError("its keys and values do not match its queries in shape")
        scale = options.get("scaling") or head_dim**-0.5
        attention = Attention(scale, self._window(attention_mask), options.get("softcap"))
        self._layers.append(_Layer(key.shape[1], head_dim, attention))
        return query.new_zeros(1, rows, heads, value.shape[3])

    def _window(self, mask: _Mask) -> int | None:
        keys = torch.arange(self._max_model_len, device=self._bridge.device)
        queries, first = keys[[0, len(keys) // 2, -2, -1], None], keys[0]
        seen = mask.allows(first, first, queries, keys).expand(len(queries), -1)
        window = int(seen[-1].sum())
        if (seen & (keys > queries)).any():
            raise UnsupportedError("its tokens attend to later ones, so it is no decoder")
        if not seen.equal((keys <= queries) & (keys > queries - window)):
            raise UnsupportedError("its attention mask is neither causal nor a sliding window")
        return window if window < len(keys) else None
