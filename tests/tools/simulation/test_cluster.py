"""Runs whose every token time can be worked out on paper."""

import numpy as np
import pytest
from msgspec.structs import replace

from engine_core.proto.errors import ConfigError
from engine_core.tools.simulation.cluster import Cluster, play, simulate
from engine_core.tools.simulation.planning import Goal, fewest_cores, highest_rate
from engine_core.tools.simulation.profile import CoreProfile
from engine_core.tools.simulation.traffic import (
    Arrival,
    DeadlineClass,
    Shape,
    Traffic,
    make_traffic,
)

CORE = CoreProfile(step_fixed_ms=10, step_token_ms=1, max_num_batched_tokens=100)
ONE_AT_A_TIME = CoreProfile(step_fixed_ms=100, max_num_seqs=1)


def traffic(*rows, **deadlines):
    """A row is a time in milliseconds, and then a shape's fields."""
    arrivals = [Arrival(ms / 1e3, Shape(*shape)) for ms, *shape in rows]
    return Traffic(arrivals, [DeadlineClass(**deadlines)])


def token_ms(profile, *rows, cores=1):
    times = play(Cluster(profile, "fifo", cores), traffic(*rows)).token_times
    return [[round(time * 1e3, 6) for time in each] for each in times]


def test_a_prompt_is_read_in_chunks_and_then_answered_a_token_a_step():
    assert token_ms(CORE, (0, 250, 3)) == [[110 + 110 + 60, 291, 302]]


def test_a_profiles_windows_and_states_decide_what_its_pool_holds():
    small = replace(CORE, kv_cache_tokens=1600)
    windowed = replace(small, window_pages=5, sliding_window=100)
    assert (small.context, windowed.context) == (1600, 16 * (600 - 5 * 14))
    assert token_ms(windowed, (0, 5000, 2)) == [[50 * 110, 50 * 110 + 11]]
    # Two states leave no room for a third, so the last request waits for the others to end.
    stateful = replace(small, state_pages=40)
    assert token_ms(stateful, *[(0, 10, 2)] * 3) == [[30, 42], [30, 42], [62, 73]]


def test_each_cost_is_charged_for_its_own_part_of_the_load():
    profile = CoreProfile(step_sample_ms=1000, step_pair_ms=1, step_context_ms=0.01)
    # Four tokens make 1 + 2 + 3 + 4 pairs and read 4 keys. The fifth pairs with 5, and reads 5.
    assert token_ms(profile, (0, 4, 2)) == [[1010.04, 1010.04 + 1005.05]]


def test_a_small_step_pays_for_the_least_tokens():
    assert token_ms(replace(CORE, step_min_tokens=4), (0, 6, 2)) == [[16, 16 + 14]]


def test_jitter_spreads_the_steps_and_keeps_their_mean():
    shaky = replace(ONE_AT_A_TIME, step_jitter=0.3)
    gaps = np.diff(token_ms(shaky, (0, 1, 3000))[0])
    assert (gaps.mean(), gaps.std()) == pytest.approx((100, 30), abs=2)


def test_a_request_waits_for_the_step_under_way_and_then_shares_one():
    assert token_ms(CORE, (0, 10, 3), (5, 30, 1)) == [[20, 20 + 41, 61 + 11], [61]]


def test_requests_that_come_together_start_together_and_an_idle_core_waits():
    assert token_ms(CORE, (0, 10, 1), (0, 20, 1), (500, 10, 1)) == [[40], [40], [520]]


def test_the_router_spreads_a_burst():
    assert token_ms(CORE, *[(0, 50, 1)] * 4, cores=4) == [[60]] * 4


def test_the_router_follows_a_prefix_and_the_cache_has_just_what_the_hashes_share():
    wide = replace(CORE, max_num_batched_tokens=2048)
    rows = (0, 600, 1, [0, 1]), (1000, 600, 1, [0, 2]), (2000, 600, 1, [3, 1]), (3000, 600, 1)
    assert token_ms(wide, *rows, cores=4) == [[610], [1000 + 10 + 88], [2610], [3610]]
    assert simulate(Cluster(wide, "fifo", 4), traffic(*rows)).cache_hit_rate == 512 / 2400


def test_a_full_pool_preempts_and_every_token_still_comes():
    small = replace(CORE, kv_cache_tokens=64)
    outcome = simulate(Cluster(small, "fifo"), traffic((0, 16, 40), (0, 16, 40)))
    assert (outcome.preemptions, outcome.output_tokens) == (1, 80)


def test_the_figures_of_a_run():
    rows = (0, 10, 3), (5, 30, 1), (50, 10, 1)  # tokens at 20, 61, 82; at 61; at 82
    outcome = simulate(
        Cluster(CORE, "fifo"), traffic(*rows, tbt_deadline_ms=21, ttft_deadline_ms=40)
    )
    [group] = outcome.classes
    assert (outcome.request_rate, outcome.output_tok_s) == pytest.approx((40, 5 / 0.082))
    assert (outcome.busy, outcome.backlog) == (pytest.approx(1), 1)
    assert (group.ttft.ms.p50, group.ttft.worst_ms) == pytest.approx((32, 56))
    assert (group.gap.worst_ms, group.gap.on_time, group.ttft.on_time) == pytest.approx(
        (41, 1 / 2, 2 / 3)
    )


def test_requests_past_the_context_are_counted():
    cluster = Cluster(replace(CORE, max_model_len=50), "fifo")
    outcome = simulate(cluster, traffic((0, 45, 5), (1, 45, 6), (2, 10**9, 1)))
    assert (outcome.requests, outcome.too_long, outcome.output_tokens) == (1, 2, 5)
    with pytest.raises(ConfigError, match="context of 50 tokens: the shortest has 51"):
        simulate(cluster, traffic((0, 45, 6)))


@pytest.mark.slow
def test_a_queue_with_fixed_service_waits_as_theory_says():
    """Pollaczek and Khinchine: at load 0.5, the mean wait is half a service time."""
    poisson = make_traffic([Shape(1, 1)] * 4000, None, [DeadlineClass()]).at_rate(5)
    record = play(Cluster(ONE_AT_A_TIME, "fifo"), poisson)
    waits = [times[0] - a.time for a, times in zip(record.served, record.token_times, strict=True)]
    assert sum(waits) / len(waits) == pytest.approx(0.1 + 0.05, rel=0.05)


def test_the_deadline_policy_learns_the_costs_from_the_clock_and_keeps_a_stream_on_time():
    wide = replace(CORE, max_num_batched_tokens=512)
    load = traffic((0, 8, 100), (100, 2000, 1), tbt_deadline_ms=100)

    def worst_gap_ms(policy, step_seconds=None):
        return simulate(Cluster(wide, policy, 1, step_seconds), load).classes[0].gap.worst_ms

    assert worst_gap_ms("fifo") == pytest.approx(522)
    assert 50 < worst_gap_ms("deadline") <= 100
    assert 50 < worst_gap_ms("deadline", lambda load: 0.01 + 0.003 * load.tokens) <= 100


def test_the_fewest_cores_for_a_burst():
    burst = traffic(*[(0, 1, 1)] * 21, ttft_deadline_ms=300)  # a core answers three in time
    for guess in (1, 7, 30):
        assert fewest_cores(Cluster(ONE_AT_A_TIME, "fifo", guess), burst, Goal()).cores == 7


def test_the_capacity_for_evenly_spaced_requests():
    even = traffic(*[(ms, 1, 1) for ms in range(50)], ttft_deadline_ms=100)
    for guess in (0.7, 300):
        found = highest_rate(Cluster(ONE_AT_A_TIME, "fifo"), even.at_rate(guess), Goal())
        assert 9.9 <= found.request_rate <= 10.001


def test_a_goal_that_an_idle_core_misses_has_no_answer():
    cluster, goal = Cluster(ONE_AT_A_TIME, "fifo"), Goal(max_median_ttft_ms=99)
    load = traffic((0, 1, 1), (1000, 1, 1))
    assert fewest_cores(cluster, load, goal) is None
    assert highest_rate(cluster, load, goal) is None


def test_traffic_too_short_to_overload_shows_no_capacity():
    load = traffic((0, 1, 1), (1000, 1, 1))
    with pytest.raises(ConfigError, match="even in one burst"):
        highest_rate(Cluster(ONE_AT_A_TIME, "fifo"), load, Goal(max_median_ttft_ms=1000))
