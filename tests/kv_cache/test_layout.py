"""How the layers of real models are packed, and how much of the pool their sequences hold."""

import random
from itertools import pairwise

import pytest

from engine_core import EngineCoreRequest, SamplingParams
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.kv_cache.layout import CacheGroup, KvSpec, StateSpec, plan_layout
from engine_core.proto.config import make_config
from engine_core.scheduling.plan import ChunkResult
from tests.fake_core import fake_scheduler

# Layers, KV heads, head size and window. Every sixth layer has no window.
GEMMA_3 = {
    "1B": (26, 1, 256, 512),
    "4B": (34, 4, 256, 1024),
    "12B": (48, 8, 256, 1024),
    "27B": (62, 16, 128, 1024),
}


def kv(heads, head_dim, window=None):
    return KvSpec(CpuBackend(1, "float16").kv_block_bytes(heads, head_dim), heads, window)


@pytest.mark.parametrize("size", GEMMA_3)
def test_32000_tokens_of_gemma_3_never_hold_a_quarter_of_every_layers_kv(size):
    layers, heads, head_dim, window = GEMMA_3[size]
    full, sliding = kv(heads, head_dim), kv(heads, head_dim, window)
    layout = plan_layout([sliding if (i + 1) % 6 else full for i in range(layers)], 16, 32768)
    quarter = 32_000 // 16 * layers * full.block_bytes // 4
    config = make_config(model="fake", max_model_len=32_000, scheduling_policy="deadline")
    scheduler = fake_scheduler(config, quarter // layout.page_bytes, 16, 0, layout.groups)
    params = SamplingParams(max_tokens=100, ignore_eos=True)
    scheduler.add((b"", 0), EngineCoreRequest("r", [7] * 31_900, params), 0)
    while scheduler.has_work:
        plan = scheduler.schedule(0)
        scheduler.commit(plan, [ChunkResult([7] * plan.chunks[0].samples)], 0)
    stats = scheduler.stats()
    assert (stats.num_generation_tokens, stats.num_preemptions) == (100, 0)


def test_a_dense_model_and_its_draft_have_one_table_and_waste_nothing():
    specs = [kv(8, 128)] * 32 + [kv(3, 64, window=8192)] * 30
    layout = plan_layout(specs, 16, 8192)
    assert (layout.groups, layout.regular) == ((CacheGroup("full"),), True)
    assert layout.page_bytes == sum(spec.block_bytes for spec in specs)


def test_a_large_state_wastes_little_and_leaves_the_blocks_small():
    delta = [StateSpec(1, 3 * 10240), StateSpec(48, 128 * 128)]  # Qwen3.5-27B
    layout = plan_layout((delta * 3 + [kv(4, 256)]) * 16, 16, 2**18)
    full, state = layout.groups
    assert full.pages * layout.page_bytes == 16 * kv(4, 256).block_bytes
    assert state.pages * layout.page_bytes < 1.03 * 48 * 4 * (3 * 10240 + 48 * 128 * 128)


@pytest.mark.parametrize("seed", range(20))
def test_no_two_layers_of_a_block_overlap(seed):
    rng = random.Random(seed)
    shapes = [KvSpec(32 * rng.randint(1, 9), 1, rng.choice([None, 20, 70])) for _ in range(3)]
    shapes += [StateSpec(rng.randint(1, 4), rng.randint(1, 99)) for _ in range(seed % 3)]
    specs = rng.choices(shapes, k=12)
    layout, runs = plan_layout(specs, 16, 64), []
    for spec, spots in zip(specs, layout.spots, strict=True):
        is_kv = isinstance(spec, KvSpec)
        size = spec.block_bytes if is_kv else 4 * spec.floats
        assert len(spots) == (1 if is_kv else spec.pieces)
        runs += [((is_kv, page), offset, offset + size) for page, offset in spots]
    assert max(end for _, _, end in runs) <= layout.page_bytes
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(sorted(runs)))
    assert len({page for page, _, _ in runs}) == sum(group.pages for group in layout.groups)
