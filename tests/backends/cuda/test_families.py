"""Whole cores of every family, against `reference` and themselves."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core import ConfigError, PoolingParams
from engine_core.backends.cuda import self_check, trials
from engine_core.backends.cuda.recurrences import CudaStateCache
from engine_core.backends.interface import Decay, StateShape
from engine_core.models.encoder_families import ENCODERS
from tests.backends.cuda.conftest import ON_GPU
from tests.backends.cuda.test_engine import (
    SMALL,
    TWO_HEADS,
    logprobs,
    reference,
    tokens,
    unchecked,  # noqa: F401
)
from tests.runner.driving import request
from tests.tiny_models import TINY_FAMILIES, write_pooling, write_tiny_encoder, write_tiny_model

USUAL = (
    "test_a_family_matches_the_reference_and_itself_in_other_batches[qwen3_5_text]",
    "test_a_family_matches_the_reference_and_itself_in_other_batches[deepseek_v3]",
    "test_the_self_check_stops_a_wrong_recurrence",
    "test_an_encoder_matches_the_reference[bert]",
)

EXACT = SMALL | {"kv_cache_dtype": "float32"}

# Each only where a family has the setting. With these, a few tokens outrun a window or an index.
_SHORT = {"sliding_window": 3, "indexer_budget": 4, "indexer_compress_ratio": 2}
_FEW = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mamba_num_heads": 2}


def write_small(folder, family, **overrides):
    if family == "qwen4_moe_text":  # which has the settings and tensors of another
        identity = {"model_type": family, "architectures": ["Qwen4MoeForCausalLM"]}
        return write_small(folder, "qwen4_exp_text", **identity)
    own = TINY_FAMILIES[family][1]
    settings = TWO_HEADS | {name: value for name, value in (_SHORT | _FEW).items() if name in own}
    if "kv_lora_rank" in own:
        settings["num_key_value_heads"] = 2
    if "full_attention_interval" in own:
        settings |= {"num_hidden_layers": 2} | (
            {"ple_layer_ids": [1]} if "ple_layer_ids" in own else {}
        )
    return write_tiny_model(folder, family, **settings | overrides)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("family", [*TINY_FAMILIES, "qwen4_moe_text"])
def test_a_family_matches_the_reference_and_itself_in_other_batches(drive, tmp_path, family):
    """In graphs and short chunks with two steps in flight, and then alone with whole prompts."""
    model = write_small(tmp_path, family)
    requests = [request(range(10, 18), max_tokens=2), request([7, 8], max_tokens=3)]
    core = drive(model, **EXACT | {"max_num_batched_tokens": 4})
    assert core.engine.info.fingerprint["model_impl"] == "native"
    assert core.engine.scheduler.steps_in_flight == 2
    together, expected = core.together(requests), reference(model, **EXACT).together(requests)
    assert tokens(together) == tokens(expected)
    assert_allclose(logprobs(together), logprobs(expected), atol=1e-3)
    core.engine.scheduler.token_budget = 8
    assert core.alone_and_cold(requests) == together


@pytest.mark.usefixtures("unchecked")
def test_snapshots_that_were_written_with_two_steps_in_flight_give_the_same_bits(drive, tmp_path):
    """The first request ends a block while it decodes, and the second goes on from there."""
    model = write_small(tmp_path, "qwen3_5_text", dtype="bfloat16")
    core = drive(model, max_model_len=80, max_num_seqs=2, max_num_batched_tokens=40)
    prompt = list(range(10, 72))
    first, _ = core.together([request(prompt, max_tokens=5), request([7, 8], max_tokens=6)])
    following = [request([*prompt, *first.token_ids, 5], max_tokens=2)]
    [resumed] = core.together(following)
    assert resumed.num_cached_tokens == 64
    assert core.alone_and_cold(following) == [resumed]


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype", "tried"),
    [
        (
            "qwen4_exp_text",
            "fp8",
            "Convolution Gate GroupedNorm Indexed Ngram Recurrence RootScores",
        ),
        ("nemotron_h", "float16", "Attention Convolution GroupedNorm Recurrence Rope"),
        ("deepseek_v3", "fp8", "Attention Heads Rope"),
        ("gpt_oss", "float16", "Attention Rope"),
    ],
)
def test_a_core_in_bfloat16_checks_the_kernels_that_it_uses_and_serves(
    drive, tmp_path, monkeypatch, family, kv_cache_dtype, tried
):
    kinds, check = set(), self_check.check_kernels

    def noting(backend, dtype):
        kinds.update(type(trial).__name__.removesuffix("Trial") for trial in backend.trials)
        check(backend, dtype)

    monkeypatch.setattr(self_check, "check_kernels", noting)
    model = write_small(tmp_path, family, dtype="bfloat16")
    core = drive(model, kv_cache_dtype=kv_cache_dtype, enforce_eager=not ON_GPU, **SMALL)
    assert kinds == set(tried.split())
    # The prompt's tokens are scored, since this much rounding may change a sampled one.
    scored = [request([7, 8, 9, 10], max_tokens=1, prompt_logprobs=0)]
    actual, expected = (
        [step.logprob for step in each.together(scored)[0].prompt_logprobs]
        for each in (core, reference(model, **SMALL))
    )
    assert_allclose(actual, expected, atol=0.2)


@pytest.mark.parametrize("fault", ["is off", "depends on the batch"])
def test_the_self_check_stops_a_wrong_recurrence(make_backend, monkeypatch, fault):
    backend, delta_rule = make_backend(), CudaStateCache.delta_rule

    def faulty(cache, batch, qkv, steps, strengths, decay, out):
        if fault == "is off":
            decay = Decay(decay.step_bias, decay.log_rate)
        delta_rule(cache, batch, qkv, steps, strengths, decay, out)
        if len(out) == 1:
            out *= 1 + 2**-23

    monkeypatch.setattr(CudaStateCache, "delta_rule", faulty)
    backend.trials.add(trials.RecurrenceTrial(StateShape(1, 2, 1, 8, 8), 1, True, "float32"))
    with pytest.raises(ConfigError, match=f"self-check failed.*a recurrence {fault}"):
        self_check.check_kernels(backend, "float16")


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_matches_the_reference(drive, tmp_path, family):
    if family in ("bert", "roberta", "xlm-roberta"):
        model = write_tiny_encoder(tmp_path, family, num_hidden_layers=1, num_attention_heads=2)
        write_pooling(model)
    else:
        from tests.tiny_encoders import write_tiny

        model = write_tiny(tmp_path, family, num_hidden_layers=2, num_attention_heads=2)
    requests = [request(range(5, 5 + length)) for length in (1, 14)]
    for each in requests:
        each.pooling_params = PoolingParams()
    options = {"max_model_len": 16, "max_num_batched_tokens": 16}
    actual, expected = (
        [np.frombuffer(answer.pooled, np.float32) for answer in core.together(requests)]
        for core in (drive(model, **options), reference(model, **options))
    )
    assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.usefixtures("unchecked")
def test_a_hybrids_mtp_head_guesses_and_changes_no_bit(drive, tmp_path):
    from tests.tiny_mtp import write_with_good_head

    model, requests = (
        write_with_good_head(tmp_path),
        [request([7, 8, 9], max_tokens=6, temperature=0)],
    )
    guessing = drive(model, speculative_method="mtp", num_speculative_tokens=2, **SMALL)
    plain = drive(model, num_speculative_tokens=0, enforce_eager=True, **SMALL)
    assert guessing.together(requests) == plain.together(requests)
