"""What windows let go of and where states are kept, against a runner that reads it all back."""

import random

import pytest

from engine_core import EngineCoreRequest, SamplingParams
from engine_core.kv_cache.layout import CacheGroup, Footprint
from tests.fake_cache import FULL, LAYOUTS, STATE
from tests.scheduling.bench import Bench
from tests.tiny_tokenizers import FAIL

HYBRID = (FULL, STATE)
WINDOWED = (FULL, CacheGroup("window", 3, 64))
AHEAD = [{}, {"lookahead": 7}, {"async_scheduling": True}]
AHEAD.append(AHEAD[1] | AHEAD[2])


def core(groups, num_blocks=2000, **options):
    return Bench(num_blocks, block_size=16, groups=groups, **options)


def text(seed, length):
    return random.Random(seed).choices(range(10, 500), k=length)


def cached(bench, tokens, **params):
    """Run one request to its end, and return how much of its prompt was cached."""
    bench.add(name := len(bench.times), tokens, **params)
    return bench.run().cached(name)


@pytest.mark.parametrize("policy", ["fifo", "deadline"])
@pytest.mark.parametrize("two_in_flight", [False, True])
@pytest.mark.parametrize("groups", [WINDOWED, WINDOWED[1:], (*WINDOWED, STATE)])
def test_a_long_prompt_runs_in_the_least_pool_that_its_footprint_allows(
    groups, two_in_flight, policy
):
    options = {"max_num_batched_tokens": 40, "async_scheduling": two_in_flight}
    pages = Footprint(groups, 16, 40).pages(1040)
    assert pages < 1040 // 16 * 2
    tight, roomy = core(groups, pages, scheduling_policy=policy, **options), core(groups)
    for bench in (tight, roomy):
        cached(bench, text(0, 1000), max_tokens=40)
    assert tight.everything(0) == roomy.everything(0)
    assert tight.scheduler.stats().num_preemptions == 0


def test_what_a_window_has_let_go_of_is_still_a_hit():
    bench = core(WINDOWED, max_num_batched_tokens=64)
    cached(bench, text(0, 1000))
    assert [cached(bench, [*text(0, length), 9]) for length in (1000, 500, 20)] == [992, 496, 16]


def test_a_hit_ends_where_a_whole_window_is_left():
    bench = core(WINDOWED, 130, max_num_batched_tokens=64)
    cached(bench, text(0, 1000))
    assert [cached(bench, [*text(0, length), 9]) for length in (1000, 300)] == [992, 0]


@pytest.mark.parametrize("groups", [HYBRID, (*WINDOWED, STATE)])
@pytest.mark.parametrize("suffix", [5, 300])
def test_a_shared_system_prompt_is_hit_from_the_third_request_on(groups, suffix):
    bench = core(groups)
    hits = [cached(bench, text(0, 2000) + text(seed, suffix)) for seed in range(1, 6)]
    assert min(hits[2:]) >= (2000 if suffix > 32 else 1984)


@pytest.mark.parametrize("policy", ["fifo", "slai", "deadline"])
@pytest.mark.parametrize("two_in_flight", [False, True])
def test_requests_that_arrive_together_compute_a_system_prompt_at_most_twice(policy, two_in_flight):
    bench = core(HYBRID, scheduling_policy=policy, async_scheduling=two_in_flight)
    for name in range(8):
        bench.add(name, text(0, 2000) + text(name + 1, 100), max_tokens=1)
    assert bench.run().runner.num_computed <= 2 * 2000 + 8 * 100


@pytest.mark.parametrize("two_in_flight", [False, True])
def test_samples_share_their_prompts_work(two_in_flight):
    bench = core(HYBRID, async_scheduling=two_in_flight)
    request = EngineCoreRequest("r", text(0, 700), SamplingParams(n=6, seed=1, max_tokens=1))
    for handle, sample in enumerate(request.samples()):
        bench.scheduler.add((b"", handle), sample, 0)
    assert bench.run().runner.num_computed < 700 + 5 * 32


def test_one_that_waits_for_a_snapshot_holds_up_nobody_and_outlasts_its_maker():
    bench = core(HYBRID, max_num_batched_tokens=64, scheduling_policy="deadline")
    bench.add("maker", text(0, 700))
    bench.step()
    bench.add("twin", text(0, 700))
    bench.add("other", text(1, 20))
    assert bench.step().keys() == {"maker", "other"}
    bench.abort("maker")
    assert len(bench.run().tokens("twin")) == 4


def test_nobody_waits_for_a_less_important_request():
    bench = core(HYBRID, max_num_batched_tokens=64, scheduling_policy="deadline")
    bench.add("idle", text(0, 700), priority=1)
    bench.step()
    bench.add("urgent", text(0, 700))
    assert list(bench.step()) == ["urgent"]


@pytest.mark.parametrize("options", AHEAD, ids=str)
@pytest.mark.parametrize("length", range(60, 68))
def test_a_turn_goes_on_from_the_last_block_of_the_answer(options, length):
    bench = core(HYBRID, **options)
    cached(bench, text(0, 100), max_tokens=length)
    turn = text(0, 100) + bench.tokens(0) + text(1, 30)
    assert cached(bench, turn) == (100 + length - 1) // 16 * 16


@pytest.mark.parametrize("groups", [HYBRID, (*WINDOWED, STATE)])
def test_a_long_conversation_keeps_its_hits_while_other_prompts_push_blocks_out(groups):
    bench, history = core(groups, 420 if len(groups) > 2 else 200), []
    for turn in range(14):
        new = text(turn, 70)
        prompt = [*history, *new, 8, 8, 8]  # the opening of a thought, which is later dropped
        computed = len(prompt) - cached(bench, prompt, max_tokens=90)
        assert computed <= 30 + len(new) + 3 + 32
        history += new + bench.tokens(2 * turn)[-30:]
        cached(bench, text(100 + turn, 500))


def test_an_answer_leaves_one_snapshot_and_a_long_prompt_a_sparse_grid():
    bench = core(HYBRID)
    cached(bench, text(0, 2500), max_tokens=300)
    whole = text(0, 2500) + bench.tokens(0)
    cache, table = bench.scheduler.kv_cache, bench.scheduler.kv_cache.new_table
    request = EngineCoreRequest("r", whole)
    hits = {cache.estimate(table(request), whole, most, 0) for most in range(0, 2800, 16)}
    assert sorted(hits) == [0, 1024, 2048, 2480, 2784]


def test_a_preempted_stream_goes_on_from_its_last_block():
    bench = core(HYBRID)
    bench.add(0, text(0, 100), max_tokens=200)
    for _ in range(100):
        bench.step()
    bench.scheduler._preempt_last()
    assert bench.step() == {0: 200 - 192}


@pytest.mark.parametrize("options", AHEAD, ids=str)
def test_nobody_is_preempted_for_a_snapshot_or_a_guess(options):
    needed = 3 * (10 + 4)  # a state and four blocks each
    for spare in range(0, 24, 2):
        bench = core((FULL, CacheGroup("state", 10)), needed + spare, **options)
        for name in range(3):
            bench.add(name, text(name, 10), max_tokens=50)
        assert bench.run().scheduler.stats().num_preemptions == 0, spare


def test_a_second_question_about_an_image_starts_at_the_images_last_block():
    bench = core(HYBRID)
    about = {"images": [(10, 200, b"pixels")]}
    hits = [cached(bench, text(0, 210) + text(seed, 60), **about) for seed in (1, 2)]
    assert hits == [0, 208]


def test_guesses_take_at_most_a_quarter_of_the_pool():
    bench = core(HYBRID, 60, lookahead=11)
    for name in range(2):
        bench.add(name, text(name, 20), max_tokens=40)
    bench.step()
    assert bench.step() == {0: 1 + 2, 1: 1 + 3}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_failed_request_leaves_nothing_in_any_group(layout):
    bench = core(LAYOUTS[layout], max_num_batched_tokens=64)
    bench.add(0, [*text(0, 1200), FAIL])
    assert bench.run().outputs[0][0].finish_reason == "error"
    assert not bench.scheduler.kv_cache.pool._block_of


def test_after_a_reset_no_snapshot_of_a_running_request_is_found_or_awaited():
    bench = core(HYBRID, max_num_batched_tokens=64)
    bench.add(0, text(0, 300))
    bench.step()
    bench.scheduler.kv_cache.reset_prefix_cache()
    assert cached(bench.run(), text(0, 300)) == 0


def test_a_core_offers_no_more_seats_than_its_pool_has_states_for():
    bench = core((FULL, CacheGroup("state", 150)), 4096)
    for name in range(64):
        bench.add(name, text(name, 3), max_tokens=4)
    bench.step()
    assert bench.scheduler.seats == bench.scheduler.stats().num_running_reqs == 27
    assert core((FULL,), 4096).scheduler.seats == 64
