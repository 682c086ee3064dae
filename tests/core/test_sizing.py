import pytest

from engine_core import ConfigError
from engine_core.core.sizing import DEFAULT_POOL_BYTES, size_pool, wanted_context
from engine_core.kv_cache.layout import DENSE, CacheGroup, Footprint
from engine_core.proto.config import make_config, resolve_defaults

MIB, GIB = 2**20, 2**30


def size(context, free, on_gpu=False, inherited=False, groups=DENSE, **options):
    config = resolve_defaults(make_config(model="m", **options), gpu=on_gpu)
    footprint = Footprint(groups, 16, config.max_num_batched_tokens)
    return size_pool(config, context, footprint, MIB, free, dedicated=on_gpu, inherited=inherited)


def test_the_default_pool_fits_the_load_and_the_machine():
    assert size(160, 100 * GIB, max_num_seqs=3) == (30, 160)
    assert size(8192, 100 * GIB) == (DEFAULT_POOL_BYTES // MIB, 8192)
    assert size(8192, 2 * GIB) == (1024, 8192)
    assert size(131072, 100 * GIB) == (8192, 131072)


def test_an_inherited_context_may_take_more_than_half_of_the_free_memory():
    first = size(131072, 10 * GIB)
    assert first == (5120, 81920)
    assert size(131072, 9 * GIB).max_model_len < first.max_model_len
    assert size(first.max_model_len, 9 * GIB, inherited=True) == first
    assert size(first.max_model_len, 4 * GIB, inherited=True) == (4096, 65536)


def test_on_a_gpu_the_pool_takes_all_that_is_left_unless_it_could_not_be_used():
    assert size(8192, 50 * GIB, on_gpu=True) == (50 * 1024, 8192)
    assert size(160, 50 * GIB, on_gpu=True, max_num_seqs=3) == (30, 160)
    with pytest.raises(ConfigError, match=r"1,000 bytes.*gpu_memory_utilization 0.9.*\(8192\)"):
        size(8192, 1000, on_gpu=True)


def test_a_small_pool_caps_the_context_and_says_so(caplog):
    assert size(8192, GIB, kv_cache_memory_bytes=10 * MIB + 5) == (10, 160)
    assert "from 8192 to 160" in caplog.text


def test_windows_let_a_pool_hold_a_longer_context():
    mixed, pool = (*DENSE, CacheGroup("window", 5, 1024)), {"kv_cache_memory_bytes": 1485 * MIB}
    # A window and a step of 512 tokens span 97 blocks, and the rest is for the full layers.
    assert size(131072, 9 * GIB, groups=mixed, **pool) == (1485, 16 * (1485 - 5 * 97))
    assert size(131072, 9 * GIB, groups=mixed[1:], **pool) == (1485, 131072)


def test_a_pool_has_room_for_two_states_beside_a_context_and_for_spare_ones_if_it_can():
    hybrid = (*DENSE, CacheGroup("state", 20))
    assert size(160, 100 * GIB, groups=hybrid, max_num_seqs=1) == (10 + (2 + 48) * 20, 160)
    assert size(8192, GIB, groups=hybrid, kv_cache_memory_bytes=45 * MIB) == (45, 80)
    with pytest.raises(ConfigError, match=f"block of {MIB:,} and two states of {20 * MIB:,}"):
        size(8192, GIB, groups=hybrid, kv_cache_memory_bytes=40 * MIB)


@pytest.mark.parametrize(("pool", "cause"), [(5, "one block"), (2 * GIB, "are free")])
def test_an_impossible_pool_is_refused(pool, cause):
    with pytest.raises(ConfigError, match=cause):
        size(8192, GIB, kv_cache_memory_bytes=pool)


def test_a_context_beyond_the_models_is_refused():
    with pytest.raises(ConfigError, match=r"9000.*8192"):
        wanted_context(make_config(model="m", max_model_len=9000), 8192)
