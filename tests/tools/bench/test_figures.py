"""Workloads and statistics, on timings that are written by hand."""

import statistics
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from engine_core.tools.bench.prompts import draw_prompts, ordinary_ids
from engine_core.tools.bench.summary import LatencyLimits, summarize
from engine_core.tools.bench.timing import Chunk, Delivery, Timing, count_deliveries
from engine_core.tools.bench.workloads import WORKLOADS, PoissonOptions, poisson


def steady(prompt_len, output_len, *, sent=0.0, ttft=1.0, gap=0.1, clump=1):
    """After the first token, `clump` at a time."""
    totals = sorted({*range(1, output_len, clump), output_len})
    return Timing(prompt_len, sent, [Delivery(sent + ttft + (n - 1) * gap, n) for n in totals])


def test_one_stream_reports_its_best_run():
    runs = [steady(32, 128, gap=gap) for gap in (0.1, 0.04, 0.05)]
    assert WORKLOADS["decode"].figures(runs) == approx({"tok_s": 25})
    runs = [steady(512, 1, sent=7, ttft=ttft) for ttft in (4, 2, 3)]
    assert WORKLOADS["prefill"].figures(runs) == approx({"tok_s": 256})
    run = steady(2048, 128, ttft=16, gap=0.05)
    assert WORKLOADS["deep"].figures([run]) == approx({"tok_s": 20, "prefill_tok_s": 128})


def test_many_streams_report_output_tokens_over_the_whole_time():
    runs = [steady(128, 11, sent=100), steady(128, 11, sent=102)]
    assert WORKLOADS["batch"].figures(runs) == approx({"tok_s": 22 / 4})


def test_burst_reports_each_kind_of_request_apart():
    writing = [steady(16, 160, gap=gap, ttft=99) for gap in (0.1, 0.7, 0.2, 0.1)]
    long = [steady(1536, 4, ttft=ttft, gap=9) for ttft in (30, 20)]
    short = [steady(32, 4, ttft=ttft, gap=9) for ttft in (1, 2, 3, 4, 5, 60)]
    timings, burst = writing + long + short, WORKLOADS["burst"]
    assert [(t.prompt_len, t.output_len) for t in timings] == [r[:2] for r in burst.requests]
    expected = {"worst_gap_ms": 700, "short_ttft_ms": 3500, "long_ttft_ms": 30_000}
    assert burst.figures(timings) == approx(expected)


def test_agent_reports_its_first_turn_apart_from_the_later_ones():
    agent = WORKLOADS["agent"]
    assert [each[:2] for each in agent.requests] == [(n, 100) for n in range(4300, 7901, 400)]
    turns = [
        steady(4300, 101, sent=0, ttft=30, gap=0.01),
        steady(4700, 101, sent=31, ttft=2, gap=0.02),
        steady(5100, 101, sent=35, ttft=3, gap=0.02),
        steady(5500, 101, sent=40, ttft=7, gap=0.03),
    ]
    waits = {"first_ttft_ms": 30_000, "later_ttft_ms": 3000, "later_turn_ms": 5000}
    assert agent.figures(turns) == approx(waits | {"tok_s": 404 / 50, "decode_tok_s": 50})


def test_tokens_that_come_together_change_no_rate_but_show_in_the_worst_gap():
    run = steady(32, 129, gap=0.05, clump=4)
    summary = summarize([run], LatencyLimits())
    assert WORKLOADS["decode"].figures([run]) == approx({"tok_s": 20})
    assert (summary.token_gap_ms.p50, summary.token_gap_ms.p99) == approx((50, 50))
    assert summary.worst_gap_ms == approx(200)
    assert summary.tokens_per_delivery == approx(129 / 33)


def test_tokens_in_the_first_delivery_are_not_credited_to_the_time_after_it():
    run = Timing(32, 0, [Delivery(1, 8), Delivery(2, 18)])
    assert WORKLOADS["decode"].figures([run]) == approx({"tok_s": 10})


def test_an_answer_that_came_whole_has_no_writing_speed():
    run = Timing(32, 0, [Delivery(1, 128)])
    assert WORKLOADS["decode"].figures([run]) == {"tok_s": None}
    assert summarize([run], LatencyLimits()).token_gap_ms is None


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([(1, 0), (2, 1), (3, 4), (4, 4)], [(2, 1), (3, 4)]),
        ([(1, 1), (1, 2), (3, 4)], [(1, 2), (3, 4)]),
        ([(1, None), (2, None)], [(1, 2), (2, 4)]),
        (
            [(1, None, False), (2, None), (3, None), (4, None), (5, None), (9, 4, False)],
            [(2, 1), (3, 2), (4, 3), (5, 4)],
        ),
    ],
    ids=["running counts", "one read", "no counts", "empty chunks at both ends"],
)
def test_chunks_become_deliveries(chunks, expected):
    assert count_deliveries([Chunk(*chunk) for chunk in chunks], 4) == expected


@given(
    st.lists(
        st.builds(Chunk, st.integers(0, 9), st.none() | st.integers(-1, 9), st.booleans()),
        min_size=1,
    ),
    st.integers(1, 8),
)
def test_whatever_the_chunks_every_token_is_delivered_once(chunks, output_len):
    deliveries = count_deliveries(sorted(chunks, key=lambda chunk: chunk.time), output_len)
    assert deliveries[0].total >= 1 and deliveries[-1].total == output_len
    assert all(a.time < b.time and a.total < b.total for a, b in pairwise(deliveries))


def test_percentiles_are_of_all_requests():
    summary = summarize([steady(8, 2, ttft=n / 1000) for n in range(1, 102)], LatencyLimits())
    assert (summary.ttft_ms.p50, summary.ttft_ms.p90, summary.ttft_ms.p99) == approx((51, 91, 100))
    assert summary.goodput_per_s is None


def test_goodput_counts_requests_that_meet_every_limit():
    limits = LatencyLimits(max_ttft_ms=1500, max_tpot_ms=150, max_gap_ms=300)
    good = [steady(8, 11), steady(8, 1)]
    bad = [steady(8, 11, ttft=3), steady(8, 11, gap=0.2), steady(8, 11, clump=5)]
    summary = summarize(good + bad, limits)
    assert (summary.good_requests, summary.goodput_per_s) == approx((2, 2 / 4))


def test_poisson_arrivals_have_the_rate_and_follow_the_seed():
    def arrivals(seed):
        options = PoissonOptions(request_rate=4, num_prompts=5000, seed=seed)
        return [request.delay for request in poisson(options).requests]

    waits = [later - earlier for earlier, later in pairwise(arrivals(1))]
    assert (statistics.mean(waits), statistics.stdev(waits)) == approx((0.25, 0.25), rel=0.05)
    assert arrivals(1) == arrivals(1) != arrivals(2)


def test_prompts_are_new_each_time_and_share_only_what_they_should():
    ids = ordinary_ids(49_152)
    first, second = (list(draw_prompts(WORKLOADS["prefix"], ids)) for _ in range(2))
    assert {len(prompt) for prompt in first} == {1056}
    assert len({tuple(prompt[:1024]) for prompt in first + second}) == 2
    assert len({tuple(prompt[1024:]) for prompt in first + second}) == 32


def test_prompts_keep_to_ordinary_tokens():
    assert ordinary_ids(32_000) == ordinary_ids(150_000) == list(range(1000, 30_000))
    small = ordinary_ids(512, special_ids={100})
    assert 99 in small and 100 not in small and 0 < min(small) < max(small) < 511
