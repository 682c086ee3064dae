"""Makes the pool's memory, and gives each layer its place in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine_core.backends.interface import Backend
from engine_core.backends.pages import KvPlace, Place, StatePlace
from engine_core.kv_cache.layout import CacheLayout, CacheSpec, KvSpec, plan_layout


def new_places(
    backend: Backend[Any], specs: Sequence[CacheSpec], layout: CacheLayout, num_pages: int
) -> list[Place]:
    """One for each of the specs that the layout was planned for."""
    pairs = list(zip(specs, layout.spots, strict=True))
    if layout.regular:
        widths = {spot.offset: spec[0] for spec, [spot] in pairs}
        planes = {offset: backend.new_pages(num_pages, width) for offset, width in widths.items()}
        return [KvPlace(planes[spot.offset], spot.page) for _, [spot] in pairs]
    memory = backend.new_pages(num_pages, layout.page_bytes)
    return [
        KvPlace(memory, *spots[0])
        if isinstance(spec, KvSpec)
        else StatePlace(memory, np.array(spots, np.int32), spec.floats)
        for spec, spots in pairs
    ]


def plain_places(backend: Backend[Any], specs: Sequence[CacheSpec], num_blocks: int) -> list[Place]:
    """For a model without state that runs outside a core: one block table, and no window frees."""
    return new_places(backend, specs, plan_layout(specs, backend.block_size, 1), num_blocks)
