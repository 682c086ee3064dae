"""Each sampling parameter, through a real core, against the raw logprobs that it reports."""

import json
import math
import shutil
from collections import Counter

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine_core import LLM, RequestFailedError, SamplingParams
from tests.tiny_tokenizers import EOS

PROMPT = [10, 11, 12, 10]


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, max_logprobs=512) as llm:
        yield llm


def complete(llm, prompt=PROMPT, **params):
    params = SamplingParams(**{"temperature": 0, "ignore_eos": True} | params)
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def tokens(llm, **params):
    return complete(llm, **params)[0].token_ids


@pytest.mark.parametrize(
    "params",
    [{"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
    ids=repr,
)
def test_extreme_settings_are_greedy(llm, params):
    assert tokens(llm, **{"temperature": 1} | params) == tokens(llm)


@pytest.mark.parametrize("top_k", [-1, 512, 2**31, 2**63 - 1])
def test_a_top_k_beyond_the_vocabulary_is_no_limit(llm, top_k):
    assert tokens(llm, temperature=1, seed=1, top_k=top_k) == tokens(llm, temperature=1, seed=1)


def test_seeds_and_children_each_get_their_own_noise(llm):
    seeds = [0, 1, -1, 2**63, 2**32, None, None]
    runs = [complete(llm, temperature=1, seed=seed, n=2) for seed in seeds]
    assert len({tuple(each.token_ids) for run in runs for each in run}) == 2 * len(seeds)
    assert tokens(llm, temperature=1, seed=0) == runs[0][0].token_ids


def test_an_unseeded_prompt_differs_on_two_fresh_cores(tiny_model):
    with LLM(tiny_model) as first, LLM(tiny_model) as second:
        assert tokens(first, temperature=1) != tokens(second, temperature=1)


def test_samples_follow_the_tempered_and_truncated_distribution(llm):
    [top] = complete(llm, max_tokens=1, logprobs=4)[0].logprobs
    weights = {token: math.exp(entry.logprob / 0.5) for token, entry in top.items()}
    drawn = complete(llm, max_tokens=1, temperature=0.5, top_k=4, n=1000, seed=0)
    counts = Counter(each.token_ids[0] for each in drawn)
    assert counts.keys() == weights.keys()
    for token, weight in weights.items():
        assert counts[token] / 1000 == pytest.approx(weight / sum(weights.values()), abs=0.05)


def test_logprobs_are_those_of_the_unedited_logits(llm):
    [everything] = complete(llm, max_tokens=1, logprobs=512)[0].logprobs
    [forced] = complete(llm, max_tokens=1, logprobs=2, temperature=3, allowed_token_ids=[77])
    assert sum(math.exp(entry.logprob) for entry in everything.values()) == pytest.approx(1, 1e-5)
    assert forced.logprobs == [{t: e for t, e in everything.items() if t == 77 or e.rank <= 2}]
    assert forced.cumulative_logprob == everything[77].logprob


def test_bias_and_the_additive_penalties_move_the_argmax_as_defined(llm):
    bias = dict.fromkeys(range(20, 26), 9.0)
    [output] = complete(
        llm, max_tokens=40, logprobs=512, logit_bias=bias, frequency_penalty=0.4, presence_penalty=1
    )
    assert len(set(output.token_ids)) < 40
    for at, entries in enumerate(output.logprobs):
        seen = Counter(output.token_ids[:at])
        edited = {
            token: entry.logprob + bias.get(token, 0) - 0.4 * seen[token] - (token in seen)
            for token, entry in entries.items()
        }
        assert output.token_ids[at] == max(edited, key=edited.get)


def test_the_repetition_penalty_covers_the_prompt_and_the_output(llm):
    assert tokens(llm, max_tokens=1, logit_bias={11: 20}) == [11]
    assert tokens(llm, max_tokens=1, logit_bias={11: 20}, repetition_penalty=1e6) != [11]
    assert len(set(tokens(llm, max_tokens=150))) < 150
    assert len({*tokens(llm, max_tokens=150, repetition_penalty=1e6), *PROMPT}) == 153


def test_bad_words_never_appear_but_their_parts_may(llm):
    letters = llm.get_tokenizer().encode("ab", add_special_tokens=False)
    options = {"allowed_token_ids": letters, "temperature": 50, "max_tokens": 200, "seed": 1}
    assert "aba" in complete(llm, **options)[0].text
    [output] = complete(llm, **options, bad_words=["aba"])
    assert "aba" not in output.text
    assert "abb" in output.text


@pytest.mark.parametrize("params", [{"ignore_eos": False}, {"stop_token_ids": [EOS]}], ids=repr)
def test_min_tokens_holds_off_the_end(llm, params):
    produced = tokens(llm, logit_bias={EOS: 100}, min_tokens=5, **params)
    assert (len(produced), produced.index(EOS)) == (6, 5)


def test_a_ban_gives_way_when_nothing_else_is_allowed(llm):
    assert tokens(llm, allowed_token_ids=[EOS], min_tokens=5, ignore_eos=False) == [EOS]


def test_each_of_several_eos_ids_stops(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [50, 60]}))
    with LLM(folder) as llm:
        for eos in (50, 60, EOS):
            assert tokens(llm, logit_bias={eos: 100}, ignore_eos=False) == [eos]
            assert tokens(llm, logit_bias={eos: 100}) == [eos] * 16


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_nan_fails_one_request_and_poisons_no_other(tiny_model, tmp_path, backend):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][99] = np.nan
    save_file(weights, folder / "model.safetensors")
    good, poisoned = list(range(100, 120)), [*range(100, 120), 99, *range(100, 130)]
    params = SamplingParams(temperature=0, allowed_token_ids=list(range(100, 200)))
    with LLM(folder, backend=backend, max_model_len=96, max_num_seqs=2) as llm:
        expected = llm.generate(good, params)[0].outputs[0].token_ids
        for bad_params in (params, SamplingParams(max_tokens=0, prompt_logprobs=1)):
            bad, beside = llm.generate([poisoned, good], [bad_params, params])
            assert isinstance(bad.error, RequestFailedError)
            assert beside.outputs[0].token_ids == expected
        assert llm.generate(poisoned, params)[0].error
        [after] = llm.generate(good, params)
        assert (after.outputs[0].token_ids, after.num_cached_tokens) == (expected, 0)
