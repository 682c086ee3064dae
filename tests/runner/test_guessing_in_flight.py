"""Steps with guesses overlap, the host waits for one only where that pays, and no bit changes."""

import itertools
import random
from dataclasses import dataclass

import pytest

from engine_core import StructuredOutputsParams as Shape
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.reference.backend import ReferenceBackend
from engine_core.runner import assembly
from engine_core.runner.drafting.draft_model import ModelDrafter
from engine_core.runner.drafting.mtp import MtpDrafter
from engine_core.runner.drafting.pricing import (
    HitRate,
    is_worth_a_wait,
    step_cost,
    worthwhile_lengths,
)
from engine_core.runner.heads import generation
from tests.kv_store.cores import StoringDriver
from tests.runner.driving import Driver, request
from tests.runner.test_drafting import decoding
from tests.runner.test_in_flight import poisoned
from tests.tiny_models import write_tiny_llama, write_tiny_model
from tests.tiny_mtp import write_with_good_head, write_with_random_head

LLAMA_8B = step_cost(8e9, 16, gpu=True, waits=True)
FEW = dict.fromkeys([70, 71], 12.0)  # so that the output repeats itself, but not perfectly
PROMPT = range(10, 50)
REQUESTS = [
    request(PROMPT, temperature=0, logit_bias=FEW, max_tokens=60, prompt_logprobs=1),
    request(PROMPT, logit_bias={70: 13.0, 71: 11.0}, top_p=0.95, max_tokens=50, logprobs=None),
    request(range(20, 90), logit_bias=FEW, frequency_penalty=0.02, repetition_penalty=1.1),
    request(range(30, 47), structured_outputs=Shape(regex="(ab,){12}[0-9]{3}"), max_tokens=60),
    request([5], logit_bias=FEW, stop_token_ids=[71], min_tokens=30, max_tokens=60),
    request(range(70, 100), temperature=1.2, max_tokens=40),
    request([70] * 9, logit_bias={70: 15.0, 71: 12.0}, stop_token_ids=[71], max_tokens=60),
    request(range(50, 81), max_tokens=1),
]
ROOMY = {"threads": 1, "max_model_len": 112}


def price_as_llama_8b(monkeypatch):
    """A tiny model's step is shorter than any wait, and its drafters are as large as it is."""
    monkeypatch.setattr(assembly, "step_cost", lambda *_, **__: LLAMA_8B)
    for kind in ModelDrafter, MtpDrafter:
        monkeypatch.setattr(assembly, kind.__name__, lambda *a, k=kind: k(*a[:-1], 0.1))


@dataclass
class Seen:
    overlaps: bool  # it was submitted beside another
    carried: int  # rows for the guesses of that one
    guessed: int = 0  # rows, with those
    accepted: int = 0


def watch(driver):
    """A list that gets an entry for each step."""
    runner, steps, done = driver.engine._runner, [], itertools.count()
    submit, result = runner.submit, runner.result

    def submitted(plan):
        submit(plan)
        carried = sum(len(each.carried) for each in runner._head._drafts.values())
        steps.append(Seen(driver.engine.has_step_in_flight, carried))

    def ended():
        results, step = result(), steps[next(done)]
        step.guessed = sum(each.guessed for each in results)
        step.accepted = sum(len(each.token_ids[1:]) for each in results)
        return results

    runner.submit, runner.result = submitted, ended
    return steps


def never_wait(monkeypatch):
    """Except for guesses that need rounds."""
    monkeypatch.setattr(generation, "is_worth_a_wait", lambda *_: False)


def carried_out(steps):
    """The guesses that came true in each step whose guesses the next one carried, and its rows."""
    pairs = itertools.pairwise(steps)
    return [(step.accepted, following.carried) for step, following in pairs if following.carried]


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    price_as_llama_8b(monkeypatch)
    for backend in CpuBackend, ReferenceBackend:
        monkeypatch.setattr(backend, "asynchronous", True)


@pytest.fixture(scope="module")
def cores(tiny_model, tmp_path_factory):
    """Each kind's model, the options that give it its drafter, and the bytes of a tight pool."""
    hybrid = write_with_good_head(tmp_path_factory.mktemp("hybrid"))
    windowed = write_tiny_model(tmp_path_factory.mktemp("window"), "gemma3_text", sliding_window=5)
    for name in "tokenizer.json", "tokenizer_config.json":
        (windowed / name).write_bytes((hybrid / name).read_bytes())
    return {
        "n-grams": (tiny_model, {}, 60_000),
        "n-grams and states": (hybrid, {"speculative_method": "ngram"}, 130_000),
        "a draft": (tiny_model, {"draft_model": str(tiny_model)}, 120_000),
        "a draft and windows": (windowed, {"draft_model": str(windowed)}, 100_000),
        "a draft and states": (hybrid, {"draft_model": str(hybrid)}, 260_000),
        "a head": (hybrid, {}, 150_000),
    }


KINDS = [
    *("n-grams", "n-grams and states"),
    *("a draft", "a draft and windows", "a draft and states"),
    "a head",
]


@pytest.mark.parametrize("backend", [CpuBackend, ReferenceBackend], ids=lambda each: each.name)
@pytest.mark.parametrize("kind", ["n-grams", "a draft", "a head"])
def test_a_step_with_guesses_is_queued_before_a_token_of_the_last_is_read(
    cores, monkeypatch, kind, backend
):
    never_wait(monkeypatch)
    model, options, _ = cores[kind]
    own = {"logit_bias": {70: 100}} if kind == "n-grams" else {}
    requests, common = [request([70] * 9, **own)], {"backend": backend.name, **ROOMY}
    [expected] = Driver(model, num_speculative_tokens=0, **common).together(requests)
    driver = Driver(model, async_scheduling=True, num_speculative_tokens=3, **options, **common)
    steps, sample, leads = watch(driver), backend.sample, []

    def noting(own, *arguments, **keywords):
        """As each pick is read: how many steps have been submitted since it was queued."""
        wait, queued = sample(own, *arguments, **keywords), len(steps)
        return lambda: leads.append(len(steps) - queued) or wait()

    monkeypatch.setattr(backend, "sample", noting)
    [answer] = driver.together(requests)
    assert answer.token_ids == expected.token_ids
    assert answer == expected or not backend.batch_invariant
    assert all(step.overlaps for step in steps[1:])
    assert min(leads[: len(steps) - 2]) >= 1
    assert sum(bool(step.carried and step.accepted) for step in steps) >= 3


@pytest.mark.parametrize("kind", KINDS)
def test_guesses_save_steps_and_change_no_bit_through_aborts_and_preemptions(
    cores, monkeypatch, kind
):
    rng = random.Random(kind)
    monkeypatch.setattr(generation, "is_worth_a_wait", lambda *_: rng.random() < 0.3)
    model, options, tight_bytes = cores[kind]
    plain = Driver(model, num_speculative_tokens=0, **ROOMY)
    expected = plain.alone_and_cold(REQUESTS)
    options = options | ROOMY | {"async_scheduling": True}
    steps = watch(driver := Driver(model, **options))
    assert driver.alone_and_cold(REQUESTS) == expected
    assert driver.num_steps < 0.9 * plain.num_steps  # a model guesses without the edits
    assert any(true == rows for true, rows in carried_out(steps))
    assert any(true < rows for true, rows in carried_out(steps))
    assert driver.together(REQUESTS) == expected
    turns = [
        request([*asked.prompt_token_ids, *answer.token_ids, 9], max_tokens=1)
        for asked, answer in zip(REQUESTS, expected, strict=True)
    ]
    assert (again := driver.together(turns)) == plain.together(turns)
    assert again[0].num_cached_tokens >= 80  # of which the prompt has 40

    small = {"kv_cache_memory_bytes": tight_bytes, "max_num_batched_tokens": 24}
    tight = Driver(model, **options, **small)
    tight.together(REQUESTS[3:4])  # or a thread's compiling would decide in which step it joins
    steps = watch(tight)
    for _ in range(2):
        running = {handle: tight.add(handle, each) for handle, each in enumerate(REQUESTS)}
        for _ in range(8):
            for _ in range(rng.randrange(1, 7)):
                tight.step()
            tight.abort(handle := rng.randrange(len(REQUESTS)))
            running[handle] = tight.add(handle, REQUESTS[handle])
        tight.finish()
        assert list(running.values()) == expected
    assert tight.num_preemptions
    assert any(true for true, _ in carried_out(steps))
    assert tight.engine.scheduler.kv_cache.usage == 0


@pytest.mark.parametrize("kind", ["a draft and states", "a head"])
def test_blocks_that_were_guessed_and_stored_serve_another_core_and_its_drafter(
    cores, tmp_path, monkeypatch, kind
):
    never_wait(monkeypatch)
    model, options, _ = cores[kind]
    first, second = (StoringDriver(model, tmp_path, async_scheduling=True, **options) for _ in "12")
    steps, unforeseen = watch(first), dict.fromkeys(range(70, 170), 1.0)
    [answer] = first.together([request(PROMPT, max_tokens=60, logit_bias=unforeseen)])
    assert sum(step.accepted for step in steps) > 30
    assert any(true < rows for true, rows in carried_out(steps))
    turn = [request([*PROMPT, *answer.token_ids, 9], max_tokens=40)]
    steps, again = watch(second), second.together(turn)
    assert again == Driver(model, num_speculative_tokens=0, threads=1).together(turn)
    assert second.stats.external_prefix_cache_hits == 96
    assert sum(step.accepted for step in steps) > 20


@pytest.mark.parametrize("kind", ["n-grams", "a draft", "a draft and states", "a head"])
def test_a_crowd_is_never_waited_for_and_the_stream_that_outlasts_it_guesses_well(cores, kind):
    """So a drafter's own cache has kept up with tokens that the host did not know yet."""
    model, options, _ = cores[kind]
    steps = watch(driver := Driver(model, async_scheduling=True, **options, **ROOMY))
    own = {"temperature": 0, "logit_bias": {70: 100}} if kind == "n-grams" else {}
    crowd = [request([seed + 10], max_tokens=40) for seed in range(32)]
    driver.together([request(PROMPT[:9], max_tokens=100, **own), *crowd])
    assert all(step.overlaps for step in steps[1:40])
    assert len(steps) < 40 + 60 / 2.5
    if "draft" in kind:  # it is the model itself
        assert all(step.accepted == step.guessed - step.carried for step in steps)


@pytest.mark.parametrize("kind", ["a draft", "a draft and states"])
def test_a_stream_ends_at_any_place_among_the_guesses_of_two_steps(cores, monkeypatch, kind):
    never_wait(monkeypatch)
    model, options, _ = cores[kind]
    plain = Driver(model, num_speculative_tokens=0, **ROOMY)
    [whole] = plain.together([request(PROMPT)])
    requests = [request(PROMPT, max_tokens=count) for count in range(1, 10)]
    requests += [request(PROMPT, stop_token_ids=[each]) for each in whole.token_ids[:9]]
    driver = Driver(model, async_scheduling=True, num_speculative_tokens=3, **options, **ROOMY)
    steps = watch(driver)
    assert driver.alone_and_cold(requests) == plain.together(requests)
    assert (3, 3) in carried_out(steps)
    assert driver.engine.scheduler.kv_cache.usage == 0


def test_a_row_that_is_not_finite_fails_a_stream_only_if_its_token_is_true(
    tiny_model, tmp_path, monkeypatch
):
    never_wait(monkeypatch)
    [whole] = Driver(tiny_model, **ROOMY).together([request(PROMPT)])
    poison = next(t for t in whole.token_ids[10:] if t not in (*PROMPT, *whole.token_ids[:10]))
    model = poisoned(tiny_model, tmp_path / "model", poison)
    requests = [
        request([*PROMPT, *whole.token_ids[:known]], logit_bias=bias)
        for bias in (None, {poison: -100})
        for known in range(4)
    ]
    expected = Driver(model, num_speculative_tokens=0, **ROOMY).together(requests)
    assert [each.finish_reason for each in expected] == ["error"] * 4 + ["length"] * 4
    options = {"draft_model": str(tiny_model), "num_speculative_tokens": 3, **ROOMY}
    steps = watch(driver := Driver(model, async_scheduling=True, **options))
    assert driver.together(requests) == expected
    assert carried_out(steps)


@pytest.mark.parametrize("kind", ["n-grams", "a draft", "a head"])
def test_guesses_that_fail_soon_cost_hardly_a_wait(tiny_model, tmp_path, kind):
    model, options = tiny_model, {}
    if kind == "a head":
        model = write_with_random_head(tmp_path, "qwen3_5_text")
    elif kind == "a draft":
        options["draft_model"] = write_tiny_llama(tmp_path, num_hidden_layers=1, hidden_size=16)
    steps = watch(driver := Driver(model, async_scheduling=True, threads=1, **options))
    driver.together([request([7], temperature=0.1, frequency_penalty=2, max_tokens=200)])
    assert sum(not step.overlaps for step in steps[100:]) <= 3


def test_a_pool_with_no_room_for_a_guesss_state_is_not_waited_for(cores, monkeypatch):
    monkeypatch.setattr("engine_core.kv_cache.states.GUESSING_SHARE", 10**9)
    steps = watch(driver := Driver(cores["a head"][0], async_scheduling=True, **ROOMY))
    driver.together(REQUESTS[:1])
    assert all(step.overlaps for step in steps[1:])


def test_a_steps_guesses_are_all_checked_in_one_round_unless_a_rule_reads_them(cores, monkeypatch):
    rounds, sample = [], CpuBackend.sample
    steps = watch(driver := Driver(cores["n-grams"][0], async_scheduling=True, **ROOMY))
    monkeypatch.setattr(CpuBackend, "sample", lambda *a: rounds.append(1) or sample(*a))
    looping = {"logit_bias": {70: 100}, "max_tokens": 60}
    driver.together([request([70] * 9, **looping)] * 3)
    assert len(rounds) == len(steps) < 12
    rounds.clear()
    driver.together([request([70] * 9, repetition_penalty=1.1, **looping)] * 3)
    assert len(rounds) == 60


def test_guesses_that_need_rounds_must_gain_more_than_the_wait_costs():
    def lengths(chances, cost, streams=1, needs_rounds=True):
        drafts = decoding(streams=streams, needs_rounds=needs_rounds)
        return worthwhile_lengths({0: chances}, drafts, cost).get(0, 0)

    weak, strong = [0.08, 0.02], [0.8, 0.6, 0.5, 0.1]
    assert (lengths(weak, LLAMA_8B._replace(wait=0)), lengths(weak, LLAMA_8B)) == (2, 0)
    assert lengths(weak, LLAMA_8B, needs_rounds=False) == 1  # it costs a second row instead
    assert [lengths(strong, LLAMA_8B, streams) for streams in (1, 4, 24)] == [4, 4, 0]
    small = step_cost(1e8, 16, gpu=True, waits=True)
    assert (lengths([0.6, 0.3], small), lengths(strong, small)) == (0, 4)


def test_the_host_waits_where_carrying_would_lose_more_guesses_than_a_wait_costs():
    def waits(chance, length, cost):
        drafts = decoding(needs_rounds=False)
        drafts[0].chances = HitRate(chance).chances(length)
        return is_worth_a_wait(drafts, cost)

    small = step_cost(1e9, 16, gpu=True, waits=True)
    drafts = [(0.5, 1), (0.8, 4), (1, 11)]
    assert [waits(*each, LLAMA_8B) for each in drafts] == [False, True, False]
    assert not any(waits(*each, small) for each in drafts)
