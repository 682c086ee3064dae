"""Speculation saves steps and changes no bit."""

import pytest

from engine_core import (
    ConfigError,
    LLMEngine,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from engine_core.runner.drafting.drafts import Draft, Drafts
from engine_core.runner.drafting.ngram import NgramDrafter
from engine_core.runner.drafting.pricing import StepCost, step_cost, worthwhile_lengths
from engine_core.scheduling.plan import Chunk
from tests.tiny_models import write_tiny_llama

FEW = dict.fromkeys([70, 71], 12.0)  # so that the output repeats itself, but not perfectly
CASES = {
    "greedy": {"temperature": 0, "logit_bias": FEW},
    "sampled": {"temperature": 0.7, "top_p": 0.9, "logit_bias": FEW, "n": 2},
    "free": {"temperature": 1.2},
    "penalties": {"logit_bias": FEW, "frequency_penalty": 0.02, "repetition_penalty": 1.1},
    "bans": {"logit_bias": FEW, "bad_words": ["aba"], "min_tokens": 60, "stop_token_ids": [71]},
    "grammar": {"structured_outputs": StructuredOutputsParams(regex="(ab,){20}[0-9]{2}")},
    "stop string": {
        "structured_outputs": StructuredOutputsParams(regex="(ab){30}c+"),
        "stop": "bc",
    },
}


def run(engine, cases):
    """Each case's outputs, and how many steps they took together."""
    for name in cases:
        common = {"seed": 1, "max_tokens": 80, "logprobs": 2, "ignore_eos": True}
        params = SamplingParams(**common, **CASES[name], output_kind=RequestOutputKind.CUMULATIVE)
        engine.add_request(name, list(range(10, 50)), params)
    outputs, steps = {}, 0
    while engine.has_unfinished_requests():
        new = {output.request_id: output.outputs for output in engine.step()}
        outputs, steps = outputs | new, steps + bool(new)
    return outputs, steps


@pytest.fixture(scope="module")
def plain(tiny_model):
    with LLMEngine.in_process(tiny_model, num_speculative_tokens=0) as engine:
        return {name: run(engine, [name]) for name in CASES}


@pytest.fixture(scope="module")
def drafts(tiny_model, tmp_path_factory):
    small = {"num_hidden_layers": 1, "intermediate_size": 16, "hidden_size": 16}
    return {
        "n-grams": {},
        "a poor model": {"draft_model": write_tiny_llama(tmp_path_factory.mktemp("d"), **small)},
        "itself": {"draft_model": tiny_model},
    }


@pytest.mark.parametrize("draft", ["n-grams", "a poor model", "itself"])
@pytest.mark.parametrize(
    "pressure",
    [{}, {"max_num_batched_tokens": 24, "kv_cache_memory_bytes": 100_000}],
    ids=["roomy", "tight"],
)
def test_the_bits_are_those_without_speculation(
    tiny_model, plain, drafts, free_drafts, draft, pressure
):
    with LLMEngine.in_process(tiny_model, **drafts[draft], **pressure) as engine:
        for name in CASES:
            assert run(engine, [name])[0] == plain[name][0]
        assert run(engine, CASES)[0] == {name: plain[name][0][name] for name in CASES}


@pytest.mark.parametrize("name", ["grammar", "stop string"])
def test_n_grams_save_steps_on_text_that_repeats(tiny_model, plain, name):
    with LLMEngine.in_process(tiny_model, scheduling_policy="fifo") as engine:
        assert run(engine, [name])[1] < plain[name][1] / 3


def test_a_model_that_shares_the_noise_guesses_even_random_samples(tiny_model, free_drafts):
    with LLMEngine.in_process(
        tiny_model, draft_model=tiny_model, num_speculative_tokens=3, scheduling_policy="fifo"
    ) as engine:
        # The first token, and then 79 at four a step: cold, and again over cached blocks.
        assert [run(engine, ["free"])[1] for _ in range(2)] == [21, 21]


def decoding(token_ids=(1,), streams=1, *, needs_rounds=True, unknown=0):
    """The empty drafts of a step of decodes. With `unknown`, a step in flight makes their token."""
    end = len(token_ids) + unknown
    chunk = Chunk((b"", 0), None, token_ids, [], end - 1, end, True, lookahead=8)
    drafts = Drafts(None, lambda _: needs_rounds, [chunk] * streams, [])
    drafts.update({index: Draft(chunk, room=4, start=end) for index in range(streams)})
    return drafts


def guesses(drafter, text):
    drafter.propose(drafts := decoding(text))
    return drafts[0].guesses


def test_the_longest_match_is_followed_and_a_loop_goes_round():
    text = [*range(1, 10), 20, 21, 22, 23, 9, 30, *range(1, 10)]
    assert guesses(NgramDrafter(StepCost(6)), text) == [20, 21, 22, 23]
    assert guesses(NgramDrafter(StepCost(6)), [5, 6] * 8) == [5, 6, 5, 6]
    assert guesses(NgramDrafter(StepCost(6)), [1, 2, 3]) == []


def test_n_grams_guess_past_the_tokens_that_are_in_flight():
    drafts = decoding([*range(1, 30), *range(1, 10)], unknown=1)
    drafts[0].carry([-2, -3], trust=0.9)
    NgramDrafter(StepCost(100)).propose(drafts)
    assert (drafts[0].assumed, drafts[0].guesses) == (12, [13, 14, 15, 16])


def test_guesses_that_keep_failing_stop_and_start_again_when_they_would_succeed():
    drafter, text, proposed = NgramDrafter(StepCost(6)), [], []
    for novel in range(100, 140):
        text += [novel, 1, 2]
        proposed.append(bool(guesses(drafter, text)))
    assert (proposed[1], proposed[-1]) == (True, False)
    for novel in range(200, 210):
        text += [7, novel, 1, 2]
        proposed.append(bool(guesses(drafter, text)))
    assert proposed[-1]


def test_a_fuller_step_checks_fewer_guesses():
    chances = {0: [0.8, 0.6, 0.5, 0.1]}
    lengths = [
        worthwhile_lengths(chances, decoding(streams=n), StepCost(6)).get(0, 0) for n in (1, 12, 32)
    ]
    assert lengths == [3, 1, 0]


def test_a_gpu_can_afford_guesses_in_a_step_where_a_cpu_cannot():
    chances, drafts = {0: [0.8, 0.6, 0.5, 0.1]}, decoding(streams=32)
    costs = [step_cost(8e9, 16, gpu=gpu, waits=False) for gpu in (False, True)]
    assert [worthwhile_lengths(chances, drafts, cost) for cost in costs] == [{}, {0: 3}]


def test_fewer_guesses_pay_where_each_row_reads_experts_of_its_own():
    chances, drafts = {0: [0.8, 0.6, 0.5, 0.1]}, decoding()
    lengths = [
        worthwhile_lengths(chances, drafts, StepCost(6).with_experts(s)) for s in (0, 0.33, 0.9)
    ]
    assert lengths == [{0: 3}, {0: 2}, {}]


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    with pytest.raises(ConfigError, match=r"600.*512"):
        LLMEngine.in_process(tiny_model, draft_model=write_tiny_llama(tmp_path, vocab_size=600))
