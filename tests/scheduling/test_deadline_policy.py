"""The deadline policy on a virtual clock. It has to learn what a step costs, as in a core."""

from itertools import pairwise

import pytest

from engine_core import RequestOutputKind
from engine_core.scheduling.step_time import StepTimeModel
from tests.scheduling.bench import Bench

LAPTOP = StepTimeModel(0.02, 3.5e-3, 4e-4, 7e-7, 1.3e-6)
GPU = StepTimeModel(0.005, 2.5e-5, 2e-6, 1e-9, 4.4e-8)
OFFLINE = {"output_kind": RequestOutputKind.FINAL_ONLY}


def core(model=LAPTOP, policy="deadline", num_blocks=10_000, **options):
    bench = Bench(num_blocks, block_size=16, scheduling_policy=policy, **options)
    return bench.warm(model.seconds)


def text(name, length):
    return [10 + hash(name) % 400, *[10 + len(str(name))] * (length - 1)]


def streaming(bench, name, **params):
    bench.add(name, text(name, 4), **{"max_tokens": 150} | params)
    while not bench.outputs[name]:
        bench.step()


def gaps(bench, name):
    return [later - earlier for earlier, later in pairwise(bench.times[name][1:])]


def wait(bench, name):
    return bench.times[name][1] - bench.times[name][0]


def burst(bench, **params):
    for name in range(4):
        streaming(bench, name, **params)
    for name in (10, 11):
        bench.add(name, text(name, 1536))
    bench.step()
    for name in range(20, 26):
        bench.add(name, text(name, 32))
    return bench.run()


@pytest.mark.parametrize("two_in_flight", [False, True])
@pytest.mark.parametrize("lookahead", [0, 11])
def test_a_burst_freezes_no_stream_and_short_prompts_pass_long_ones(lookahead, two_in_flight):
    options = {"lookahead": lookahead, "async_scheduling": two_in_flight}
    fifo, paced = burst(core(policy="fifo")), burst(core(**options), tbt_deadline_ms=250)
    assert max(gaps(fifo, 0)) > 2
    assert max(max(gaps(paced, name)) for name in range(4)) <= 0.25
    assert 5 * wait(paced, 25) < wait(fifo, 25)
    assert wait(paced, 11) < 1.25 * wait(fifo, 11)
    assert all(paced.tokens(name) == fifo.tokens(name) for name in fifo.outputs)


@pytest.mark.parametrize("model", [LAPTOP, GPU])
def test_the_default_deadline_follows_the_decode_step(model):
    bench = core(model, max_num_batched_tokens=4000)
    streaming(bench, 0)
    bench.add(1, text(1, 4000), max_tokens=1)
    spaces = gaps(bench.run(), 0)
    assert 5 * min(spaces) < max(spaces) < 8.5 * min(spaces)


def test_a_prompts_logprobs_are_priced_as_rows_of_logits():
    wide_vocabulary = StepTimeModel(0.02, 1e-3, 1.5e-3, 7e-7, 1.3e-6)
    bench = core(wide_vocabulary, tbt_deadline_ms=100)
    for name in range(16):  # batches of many sizes, which show what a row of logits costs
        bench.add(name, text(name, 3 + 4 * name), max_tokens=5 + name, **OFFLINE)
    streaming(bench.run(), 50, max_tokens=60)
    bench.add(51, text(51, 600), prompt_logprobs=1)
    assert max(gaps(bench.run(), 50)) <= 0.1
    assert wait(bench, 51) > 600 * (wide_vocabulary.per_token + wide_vocabulary.per_sample)


def test_a_request_overrides_the_cores_deadline():
    bench = core(tbt_deadline_ms=1000)
    streaming(bench, 0, tbt_deadline_ms=100)
    bench.add(1, text(1, 300))
    assert 0.07 < max(gaps(bench.run(), 0)) <= 0.1


def test_work_that_does_not_stream_is_never_sliced():
    bench = core(tbt_deadline_ms=50)
    streaming(bench, 0, **OFFLINE)
    bench.add(1, text(1, 2000), **OFFLINE)
    assert bench.step() == {0: 1, 1: 511}


def test_it_does_not_slice_where_the_fixed_cost_dominates():
    bench = core(StepTimeModel(fixed=0.25, per_token=2e-4))
    streaming(bench, 0, tbt_deadline_ms=100)
    bench.add(1, text(1, 2000))
    assert bench.step() == {0: 1, 1: 511}


def test_an_impossible_deadline_leaves_prompts_about_half_of_the_time():
    bench = core()
    streaming(bench, 0, tbt_deadline_ms=0.001, max_tokens=400)
    bench.add(1, text(1, 500))
    assert wait(bench.run(), 1) < 2.5 * LAPTOP.reading(0, 500)


def test_a_stream_with_time_to_spare_yields_to_a_prompt_and_is_still_on_time():
    bench = core()
    streaming(bench, 0, tbt_deadline_ms=100)
    streaming(bench, 1, tbt_deadline_ms=1000)
    assert bench.step() == {0: 1, 1: 1}
    bench.add(2, text(2, 1000))
    steps = [bench.step() for _ in range(30)]
    assert all(0 in step and 2 in step for step in steps)
    assert 2 <= sum(1 in step for step in steps) <= 6
    assert max(gaps(bench.run(), 1)) <= 1


def test_offline_decodes_yield_to_a_stream_in_turn():
    bench = core()
    for name in range(1, 60):
        bench.add(name, text(name, 2), max_tokens=100, **OFFLINE)
    streaming(bench, 0, tbt_deadline_ms=100)
    bench.add(99, text(99, 1000))
    steps = [bench.step() for _ in range(12)]
    assert all(99 in step for step in steps)
    assert set().union(*steps) == {*range(60), 99}
    assert max(gaps(bench, 0)) <= 0.1


def test_cached_tokens_count_as_done():
    bench = core(max_num_seqs=1)
    bench.add(0, text(0, 400))
    bench.run().add(1, text(1, 100))
    bench.add(2, text(0, 410))
    assert list(bench.run().outputs) == [0, 2, 1]


def test_so_do_tokens_that_are_cached_while_a_request_waits():
    bench = core(max_num_seqs=1)
    bench.add(0, text(0, 400))
    bench.step()
    bench.add(1, text(1, 600))
    bench.add(2, text(1, 800))
    bench.add(3, text(3, 700))
    assert list(bench.run().outputs) == [0, 1, 2, 3]


@pytest.mark.parametrize("seats", [1, 3, 64])
def test_a_flood_of_short_prompts_leaves_the_front_a_share(seats):
    bench = core(max_num_seqs=seats, max_num_batched_tokens=64)
    bench.add("long", [9] * 320, max_tokens=1)
    for step in range(60):
        for name in range(8 * step, 8 * step + 8):
            bench.add(name, text(name, 15), max_tokens=1)
        bench.step()
    assert bench.outputs["long"]
    assert list(bench.outputs).index("long") > 0


def test_two_prompts_that_take_turns_read_their_shared_prefix_about_once():
    bench = core(max_num_batched_tokens=64)
    bench.add(0, text(0, 1024) + [11] * 200, max_tokens=1)
    bench.step()
    bench.add(1, [*text(0, 1024), 12], max_tokens=1)
    assert list(bench.run().outputs) == [1, 0]
    assert bench.runner.num_computed == 1024 + 200 + 1


@pytest.mark.parametrize(("deadline_ms", "met"), [(3000, True), (100, False)])
def test_a_first_token_that_is_nearly_due_goes_first_unless_it_is_hopeless(deadline_ms, met):
    bench = core(max_num_batched_tokens=64)
    for name in range(30):
        bench.add(name, text(name, 100 + name), max_tokens=1)
    bench.add(99, text(99, 300), max_tokens=1, ttft_deadline_ms=deadline_ms)
    stats = bench.run().scheduler.stats()
    assert wait(bench, 99) <= 3 if met else list(bench.outputs)[-1] == 99
    assert (stats.ttft_deadlines_met, stats.ttft_deadlines_missed) == (met, not met)


def test_priority_comes_before_length():
    bench = core(max_num_batched_tokens=16)
    bench.add(0, text(0, 16))
    bench.add(1, text(1, 100), priority=-1)
    assert list(bench.run().outputs) == [1, 0]


@pytest.mark.parametrize(("policy", "missed"), [("fifo", 2), ("deadline", 0)])
def test_gaps_are_counted_as_met_or_missed_for_streams_alone(policy, missed):
    bench = core(policy=policy)
    streaming(bench, 0, tbt_deadline_ms=250, max_tokens=41)
    bench.add(1, text(1, 1000), **OFFLINE)
    stats = bench.run().scheduler.stats()
    assert (stats.tbt_deadlines_met, stats.tbt_deadlines_missed) == (40 - missed, missed)
    assert stats.ttft_deadlines_met + stats.ttft_deadlines_missed == 0


@pytest.mark.parametrize(("length", "expected"), [(1000, {1: 64}), (3500, {0: 1, 1: 63})])
def test_no_stream_yields_in_a_crowded_pool_since_finishing_frees_blocks(length, expected):
    bench = core(GPU, num_blocks=250, max_num_batched_tokens=64)
    streaming(bench, 0, tbt_deadline_ms=10_000)
    bench.add(1, text(1, length))
    bench.step()
    assert bench.step() == expected


@pytest.mark.parametrize(("policy", "preemptions"), [("fifo", 1), ("deadline", 0)])
def test_a_prompt_waits_if_it_would_leave_the_decodes_no_room(policy, preemptions):
    bench = core(GPU, policy, num_blocks=10)
    streaming(bench, 0, max_tokens=30)
    bench.add(1, text(1, 130), max_tokens=30)
    assert bench.run().scheduler.stats().num_preemptions == preemptions


def test_a_preempted_stream_goes_before_shorter_prompts():
    bench = core(GPU, num_blocks=12, enable_prefix_caching=False)
    streaming(bench, 0, max_tokens=100)
    streaming(bench, 1, max_tokens=150)
    while not bench.scheduler.stats().num_preemptions:
        bench.step()
    bench.add(2, text(2, 2))
    resumed_at = len(bench.times[1])
    assert bench.run().times[1][resumed_at] <= bench.times[2][1]


@pytest.mark.parametrize("policy", ["deadline", "fifo", "slai"])
def test_streams_that_lost_their_core_go_before_new_prompts_in_their_own_order(policy):
    bench = Bench(scheduling_policy=policy, max_num_seqs=1)
    for name in range(5):
        bench.add(name, text(name, 2))
    for name in ("first", "second"):
        bench.add(name, text(len(name), 40), resumed=[20])
    assert list(bench.run().outputs)[:2] == ["first", "second"]


@pytest.mark.parametrize("policy", ["deadline", "fifo", "slai"])
@pytest.mark.parametrize("num_offline", [0, 4])
def test_no_new_prompt_takes_a_seat_while_a_stream_waits_to_resume(policy, num_offline):
    bench = Bench(scheduling_policy=policy, max_num_seqs=3)
    streams, prompts = [20, 21, 22], range(8)
    for name in prompts:
        bench.add(name, text(name, 2))
    for name in range(10, 10 + num_offline):
        bench.add(name, text(name, 40), resumed=[20], **OFFLINE)
    for name in streams:
        bench.add(name, text(name, 40), resumed=[20])
    started = list(bench.run().outputs)
    assert max(map(started.index, streams)) < min(map(started.index, prompts))
