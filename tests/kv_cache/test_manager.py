from engine_core import EngineCoreRequest
from engine_core.kv_cache.layout import DENSE, Footprint
from engine_core.kv_cache.manager import KVCacheManager

REQUEST = EngineCoreRequest("r", [])
PAIRS = Footprint(DENSE, 2, 8)


def visit(cache, token_ids):
    """Compute the tokens and leave. Return how many were cached, and the blocks used."""
    table = cache.new_table(REQUEST)
    cached = cache.claim(table, token_ids, len(token_ids))
    cache.publish(table, token_ids, len(token_ids))
    [blocks] = table.rows
    cache.release(table)
    return cached, blocks


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    cache = KVCacheManager(4, PAIRS, True)
    visit(cache, [1, 2, 3, 4])
    visit(cache, [5, 6, 7, 8])
    visit(cache, [1, 2, 3, 4])
    visit(cache, [9, 9])
    assert visit(cache, [1, 2, 3, 4])[0] == 4
    assert visit(cache, [5, 6, 7, 8])[0] == 2


def test_equal_tokens_after_another_prefix_are_no_hit():
    cache = KVCacheManager(8, PAIRS, True)
    visit(cache, [1, 2, 3, 4])
    visit(cache, [5, 6])
    assert visit(cache, [5, 6, 3, 4])[0] == 2
    assert visit(cache, [3, 4])[0] == 0


def test_blocks_that_hold_nothing_are_reused_before_untouched_ones():
    cache = KVCacheManager(10**9, PAIRS, False)
    assert {block for _ in range(50) for block in visit(cache, [1, 2, 3])[1]} == {0, 1}


def test_a_claim_that_does_not_fit_changes_nothing():
    cache = KVCacheManager(3, PAIRS, True)
    visit(cache, [1, 2, 3, 4])
    assert cache.claim(cache.new_table(REQUEST), [9], 0) == 0
    assert cache.claim(cache.new_table(REQUEST), [1, 2, 3, 4, 5], 4) is None
    assert cache.pool.num_free == 2
    assert visit(cache, [1, 2, 3, 4])[0] == 4
