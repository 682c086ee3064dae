"""The scheduler against a runner that reads back through the block tables, on a virtual clock."""

import random
from functools import lru_cache

import pytest

from engine_core import EngineCoreRequest, RequestOutputKind, SamplingParams
from engine_core.kv_cache.layout import Footprint
from engine_core.scheduling.encoder_cache import ImageTerms
from tests.fake_cache import LAYOUTS
from tests.scheduling.bench import Bench, prompt
from tests.tiny_tokenizers import EOS, FAIL, SAY


def random_request(rng, openings):
    length = rng.randint(1, 14)
    image = (rng.randrange(2), 3, rng.choice([b"a", b"b"])), (5, 2, rng.choice([b"cc", b"dd"]))
    return {
        "prompt": [*rng.choice(openings), *rng.choices([10, 10, 10, 11], k=length)],
        "priority": rng.choice([0, 0, -1, 1]),
        "adapter": rng.choice([None, None, None, "x", "y", "z"]),
        "images": image if length >= 7 and rng.random() < 0.3 else (),
        "pooling": rng.random() < 0.1,
        "max_tokens": rng.randint(0, 14),
        "stop_token_ids": rng.sample(range(512), rng.choice([0, 60])),
        "logprobs": 1,
        "prompt_logprobs": rng.choice([None, None, 1]),
        "tbt_deadline_ms": rng.choice([None, 1, 300, 5000]),
        "ttft_deadline_ms": rng.choice([None, None, 1000]),
        "output_kind": rng.choice(list(RequestOutputKind)),
    }


def openings_of(layout):
    """A state is kept only some way into a prompt."""
    return [[]] if layout == "full" else [[], [12] * 9, [12] * 22]


@lru_cache(1)
def solo_runs(layout, seed):
    """Some requests, each with the bench that ran it alone. Every policy gets the same ones."""
    rng, runs = random.Random(f"requests {layout} {seed}"), []
    for name in range(30):
        request, solo = random_request(rng, openings_of(layout)), Bench(groups=LAYOUTS[layout])
        solo.add(name, **request)
        runs.append((request, solo.run()))
    return runs


def held_pages(scheduler):
    """By the running sequences' tables, in a layout that has only a full group."""
    return {
        page for each in scheduler.sequences.values() for row in each.table.rows for page in row
    }


@pytest.mark.parametrize("two_in_flight", [False, True])
@pytest.mark.parametrize("policy", ["fifo", "slai", "deadline"])
@pytest.mark.parametrize(
    ("layout", "seed"),
    [(layout, seed) for layout in LAYOUTS for seed in range(25 if layout == "full" else 4)],
)
def test_every_output_equals_its_solo_run_under_pressure(policy, two_in_flight, layout, seed):
    rng, groups = random.Random(f"{layout} {seed}"), LAYOUTS[layout]
    budget, seats = rng.choice([1, 3, 8, 64]), rng.choice([1, 4, 16])
    overshoot = 2 * (seed % 2)  # to end an image
    least = Footprint(groups, 2, budget + overshoot).pages(28 + len(openings_of(layout)[-1]))
    bench = Bench(
        num_blocks=int(least * rng.choice([1, 1.45, 4.3])),
        groups=groups,
        overshoot=overshoot,
        lookahead=rng.choice([0, 5]),
        scheduling_policy=policy,
        max_num_batched_tokens=budget,
        max_num_seqs=seats,
        enable_prefix_caching=rng.random() < 0.8,
        async_scheduling=two_in_flight,
        max_loras=2,
        max_num_encoder_tokens=rng.choice([1, 6]),
        encoder_cache_tokens=rng.choice([1, 7, 100]),
        images=ImageTerms(lambda feature: range(0, 4 * feature.length, 2), whole=seed % 2 == 1),
    )
    runs, aborted = solo_runs(layout, seed), set()
    bench.runner.would_wait = lambda: rng.random() < 0.3

    def abort_one():
        if rng.random() < 0.1 and bench.scheduler.sequences:
            _, name = rng.choice(list(bench.scheduler.sequences))
            bench.abort(name)
            aborted.add(name)

    for name, (request, _) in enumerate(runs):
        bench.add(name, **request)
        for _ in range(rng.randrange(3)):
            computed = bench.step(rng.choice([0.01, 0.09, 0.2]), during=abort_one)
            assert sum(computed.values()) <= budget + overshoot
            assert len(computed) <= seats
            pool = bench.scheduler.kv_cache.pool
            assert 0 <= pool.num_free <= pool.num_pages
            if layout == "full":
                assert len(held_pages(bench.scheduler)) + pool.num_free == pool.num_pages
            abort_one()
            if rng.random() < 0.03:
                bench.scheduler.kv_cache.reset_prefix_cache()
                bench.scheduler.reset_encoder_cache()
    bench.run()

    assert bench.scheduler.kv_cache.usage == 0
    for name, (_, solo) in enumerate(runs):
        ends = [output.finish_reason for output in bench.outputs[name] if output.finish_reason]
        if name in aborted:
            assert ends == []
            assert bench.tokens(name) == solo.tokens(name)[: len(bench.tokens(name))]
        else:
            assert len(ends) == 1
            assert bench.everything(name) == solo.everything(name)


@pytest.mark.parametrize("policy", ["fifo", "deadline"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_guesses_are_carried_waited_for_or_left_out_in_any_order(layout, policy):
    """Answers are long, and the pool has room for the states of guesses."""
    rng, groups = random.Random(layout), LAYOUTS[layout]
    pages = 3 * Footprint(groups, 2, 16).pages(70) + 60
    options = {"scheduling_policy": policy, "max_num_batched_tokens": 16, "lookahead": 3}
    options["max_num_seqs"] = 4
    bench, plain = (
        Bench(pages, groups=groups, async_scheduling=True, **options),
        Bench(2000, groups=groups),
    )
    bench.runner.would_guess = lambda: rng.random() < 0.7
    bench.runner.would_wait = lambda: rng.random() < 0.3
    for name in range(12):
        asked = {"max_tokens": rng.randint(30, 60), "logprobs": 1, "stop_token_ids": range(20, 24)}
        for each in bench, plain:
            each.add(name, prompt(10, 2 + name % 7), **asked)
        for _ in range(rng.randrange(12)):
            bench.step()
    bench.run(), plain.run()
    assert all(bench.everything(name) == plain.everything(name) for name in range(12))
    assert min(bench.runner.num_accepted, bench.runner.num_carried) > 10
    assert bench.scheduler.kv_cache.usage == 0


def test_a_long_prompt_is_read_in_chunks_beside_a_stream():
    bench = Bench(max_num_batched_tokens=8)
    bench.add("stream", prompt(10, 2), max_tokens=9)
    bench.step()
    bench.add("long", prompt(20, 17))
    assert [bench.step()["long"] for _ in range(4)] == [7, 7, 3, 1]
    assert len(bench.tokens("stream")) == 5


def test_requests_that_arrive_together_compute_their_prefix_once():
    bench = Bench(max_num_batched_tokens=16)
    for name in range(4):
        bench.add(name, [*prompt(10, 40), 100 + name], max_tokens=1)
    bench.run()
    assert bench.runner.num_computed == 40 + 4
    assert [bench.cached(name) for name in range(4)] == [0, 40, 40, 40]


def test_the_next_turn_reuses_the_answer_too():
    bench = Bench()
    bench.add(0, prompt(10, 4), max_tokens=5)
    bench.run().add(1, [*prompt(10, 4), *bench.tokens(0), 10])
    assert bench.run().cached(1) == 8


def test_a_salt_keeps_a_prefix_to_those_who_share_it():
    bench = Bench()
    for name, salt in enumerate([None, "a", "b", "a", None]):
        bench.add(name, prompt(10, 9), salt=salt)
    bench.run()
    assert [bench.cached(name) for name in range(5)] == [0, 0, 0, 8, 8]


def test_a_reset_also_hides_what_a_running_request_computes_later():
    bench = Bench(max_num_batched_tokens=4)
    bench.add(0, prompt(10, 9))
    bench.step()
    bench.scheduler.kv_cache.reset_prefix_cache()
    bench.run().add(1, prompt(10, 9))
    assert bench.run().cached(1) == 0


def test_a_failed_request_leaves_nothing_in_the_cache():
    bench = Bench()
    bench.add(0, [*prompt(10, 8), FAIL])
    bench.run().add(1, prompt(10, 9))
    assert bench.outputs[0][0].finish_reason == "error"
    assert bench.run().cached(1) == 0


def test_priority_orders_the_queue():
    bench = Bench(max_num_seqs=1)
    for name, priority in enumerate([1, 0, -5, 0]):
        bench.add(name, prompt(10, 2), priority)
    assert list(bench.run().outputs) == [2, 1, 3, 0]


@pytest.mark.parametrize(("priorities", "survivor"), [((0, 0), 0), ((1, 0), 1), ((0, 1), 0)])
def test_the_least_important_is_preempted_and_then_the_newest(priorities, survivor):
    bench = Bench(num_blocks=6)
    for name, priority in enumerate(priorities):
        bench.add(name, prompt(10 + 20 * name, 3), priority, max_tokens=9)
        bench.step()
    while not bench.scheduler.stats().num_preemptions:
        computed = bench.step()
    assert list(computed) == [survivor]
    assert [len(bench.run().tokens(name)) for name in (0, 1)] == [9, 9]


def test_a_preempted_prompt_is_scored_afresh_when_the_weights_change():
    bench, fresh = Bench(num_blocks=8, max_num_batched_tokens=3), Bench()
    bench.add("stream", prompt(10, 2), max_tokens=9)
    bench.step()
    for each in (bench, fresh):
        each.add("scored", prompt(20, 12), prompt_logprobs=1, max_tokens=1)
    while not bench.scheduler.stats().num_preemptions:
        bench.step()
    assert bench.scheduler.sequences[b"", "scored"].prompt_logprobs

    bench.scheduler.forget_computed()
    bench.runner._adapted = fresh.runner._adapted = lambda value, request: value + 1
    assert bench.run().everything("scored") == fresh.run().everything("scored")


def test_a_request_too_large_for_now_is_not_overtaken():
    bench = Bench(num_blocks=8)
    bench.add("running", prompt(10, 6))
    bench.add("large", prompt(30, 12))
    bench.add("small", prompt(50, 1))
    assert list(bench.step()) == ["running"]
    assert list(bench.run().outputs) == ["running", "large", "small"]


@pytest.mark.parametrize(
    ("policy", "step_seconds", "expected"),
    [
        ("fifo", 0.5, {"stream": 1, "started": 3, "new": 2}),
        ("slai", 0.07, {"stream": 1, "started": 3, "new": 2}),
        ("slai", 0.09, {"stream": 1, "started": 3}),
        ("slai", 0.11, {"stream": 1}),
    ],
)
def test_a_slow_step_changes_the_next_plan_under_slai(policy, step_seconds, expected):
    bench = Bench(scheduling_policy=policy, max_num_batched_tokens=8)
    bench.add("stream", prompt(10, 2))
    bench.add("started", prompt(20, 9))
    bench.step(step_seconds)
    bench.add("new", prompt(40, 2))
    assert bench.step() == expected


def test_deferred_requests_return_to_the_front_in_selection_order():
    bench = Bench(scheduling_policy="slai", max_num_batched_tokens=8, max_num_seqs=3)
    for name, length in {"front": 8, "long": 20, "middle": 8, "short": 7}.items():
        bench.add(name, prompt(length * 10 + len(name), length), max_tokens=1)
    assert bench.step() == {"front": 8}
    assert bench.step() == {"short": 7, "middle": 1}


@pytest.mark.parametrize(
    ("params", "tokens", "finish", "stop"),
    [
        ({}, [10, 11, EOS], "stop", None),
        ({"ignore_eos": True}, [10, 11, EOS, EOS], "length", None),
        ({"stop_token_ids": [11]}, [10, 11], "stop", 11),
        ({"max_tokens": 3}, [10, 11, EOS], "stop", None),
        ({"max_tokens": 0}, [], "length", None),
    ],
)
@pytest.mark.parametrize("lookahead", range(4))
def test_how_a_request_ends(params, tokens, finish, stop, lookahead):
    bench = Bench(lookahead=lookahead)
    bench.add(0, [SAY, 10, 11, SAY], **params)
    last = bench.run().outputs[0][-1]
    assert (bench.tokens(0), last.finish_reason, last.stop_reason) == (tokens, finish, stop)


def test_a_request_may_fill_the_whole_pool():
    bench = Bench(num_blocks=5)
    bench.add(0, prompt(10, 3), max_tokens=None)
    assert len(bench.run().tokens(0)) == 7
    assert bench.scheduler.stats().num_preemptions == 0


def test_adding_a_request_again_continues_it():
    bench = Bench()
    bench.add(0, prompt(10, 3), max_tokens=8)
    bench.run().add(1, prompt(10, 3), resumed=bench.tokens(0)[:5], max_tokens=8)
    assert bench.run().tokens(1) == bench.tokens(0)[5:]
    assert [output.start for output in bench.outputs[1]] == [5, 6, 7]


def test_pending_tokens_are_what_is_left_of_started_and_waiting_prompts():
    bench = Bench(max_num_batched_tokens=8, max_num_seqs=2)
    for name, length in enumerate((3, 20, 6)):
        bench.add(name, prompt(100 + 30 * name, length), ignore_eos=True, max_tokens=9)
    bench.step()
    assert bench.scheduler.stats().num_pending_tokens == 15 + 6
    bench.abort(1)
    assert bench.scheduler.stats().num_pending_tokens == 6
    bench.step()
    assert bench.scheduler.stats().num_pending_tokens == 0


def test_samples_that_wait_hold_their_prompt_and_its_keys_once():
    bench = Bench(max_num_seqs=2)
    request = EngineCoreRequest("r", list(prompt(10, 50)), SamplingParams(n=6, seed=1))
    for handle, sample in enumerate(request.samples()):
        bench.scheduler.add((b"", handle), sample, 0)
    bench.step()
    sequences = bench.scheduler.sequences.values()
    assert len({id(each.token_ids) for each in sequences}) == 3  # two run
    assert len({id(each.table.keys) for each in sequences}) == 3
    bench.run()
    assert request.prompt_token_ids == list(prompt(10, 50))
    for handle, sample in enumerate(request.samples()):
        alone = Bench()
        alone.scheduler.add((b"", handle), sample, 0)
        assert bench.tokens(handle) == alone.run().tokens(handle)
