"""What only a real GPU can show. `make test-gpu` runs these, and nothing else does."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import triton
from numpy.testing import assert_allclose
from safetensors.torch import load_file

from engine_core import LLM, ConfigError, SamplingParams
from tests.client.control.engines import answers, open_engine
from tests.runner.driving import Driver, request
from tests.tiny_models import PLAIN_FAMILIES, write_tiny_model

# Two layers with the heads of a real model, so that every tile and split is met.
WIDE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 20000,
    "max_position_embeddings": 4096,
}


def workload(lengths, vocab_size, **params):
    rng = random.Random(0)
    variety = [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 20, "repetition_penalty": 1.3}]
    return [
        request(rng.choices(range(vocab_size), k=length), seed=index, **variety[index % 3] | params)
        for index, length in enumerate(lengths)
    ]


def test_copies_wait_their_turn_and_keep_their_values(device):
    square, out = torch.randn(8192, 8192, device="cuda"), device.allocate((4096,), torch.int32)
    values, results = np.zeros(4096, np.int32), []
    for step in range(20):
        torch.mm(square, square)  # the host runs ahead of this
        values[:] = step
        device.upload(values, out)
        results.append(device.download(out))
    assert [set(wait()) for wait in results] == [{step} for step in range(20)]


def test_running_out_of_memory_is_explained(device):
    with pytest.raises(ConfigError, match="no room for"):
        device.allocate((2**40,), torch.float32)


@pytest.mark.parametrize("family", PLAIN_FAMILIES)
def test_a_family_matches_the_reference(drive, tmp_path, family):
    model = write_tiny_model(tmp_path, family)
    options = {"kv_cache_dtype": "float32", "max_model_len": 128, "max_num_batched_tokens": 32}
    requests = workload([1, 20, 70], 500, max_tokens=4, prompt_logprobs=0)
    actual, expected = (
        [step.logprob for each in core.together(requests) for step in each.logprobs]
        for core in (drive(model, **options), Driver(model, backend="reference", **options))
    )
    assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [("bfloat16", None), ("bfloat16", "int4"), ("float16", None), ("float16", "int8")],
)
def test_bits_are_the_same_in_any_company_with_no_compilation_or_sync(
    drive, tmp_path, monkeypatch, dtype, quantization
):
    model = write_tiny_model(tmp_path, "llama", dtype=dtype, **WIDE)
    drive = partial(drive, quantization=quantization)
    requests = workload([3000, 1100, 257, *range(1, 300, 4)], WIDE["vocab_size"], max_tokens=12)
    plain = {"enforce_eager": True, "async_scheduling": False, "num_speculative_tokens": 0}
    expected = drive(model, **plain).alone_and_cold(requests)
    tight = drive(model, max_num_batched_tokens=100, kv_cache_memory_bytes=2**23)
    roomy, compiled = drive(model), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **k: compiled.append(k["repr"])
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert tight.together(requests) == expected
        assert roomy.together(requests) == expected
        assert roomy.together(requests) == expected  # from the prefix cache
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert compiled == []


def test_a_launched_core_chooses_the_gpu_with_or_without_invariance(tiny_model):
    params, tokens = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), []
    for batch_invariant in (True, False):
        with LLM(tiny_model, batch_invariant=batch_invariant) as llm:
            assert llm.get_cores()[0].info.fingerprint["backend"] == "cuda"
            tokens.append(llm.generate("hello world", params)[0].outputs[0].token_ids)
    assert tokens[0] == tokens[1]


def test_a_trainers_tensors_on_the_gpu_wake_a_sleeping_core(tmp_path):
    old, new = (write_tiny_model(tmp_path / str(seed), "llama", seed=seed) for seed in (0, 1))
    with open_engine(new) as engine:
        expected = answers(engine)
    with open_engine(old) as engine:
        assert answers(engine) != expected
        engine.sleep(2)
        engine.wake_up(tags=["weights"])
        engine.update_weights(load_file(new / "model.safetensors", device="cuda").items())
        engine.wake_up()
        assert answers(engine) == expected
