"""The promise: a request's tokens and logprobs depend on nothing but the request."""

import random

import pytest

from engine_core import LLM, SamplingParams
from tests.processes import REAL_MODEL, Core
from tests.runner.driving import Driver, request
from tests.tiny_models import WINDOW, write_tiny_model

SETTINGS = {
    "batched": [],
    "one token a step": ["--max-num-batched-tokens", "1"],
    "odd chunks": ["--max-num-batched-tokens", "7"],
    "one thread": ["--threads", "1"],
    "five threads": ["--threads", "5"],
    "no speculation": ["--num-speculative-tokens", "0"],
    "two steps in flight": ["--async-scheduling"],
    "no prefix cache": ["--no-enable-prefix-caching"],
    "fifo": ["--scheduling-policy", "fifo"],
    "every deadline missed": ["--tbt-deadline-ms", "0.001", "--ttft-deadline-ms", "0.001"],
    "slai": ["--scheduling-policy", "slai", "--max-num-seqs", "3"],
    "slai, always late": ["--scheduling-policy", "slai", "--tbt-deadline-ms", "0.001"],
}


def workload(count, longest, max_tokens):
    rng = random.Random(0)
    shared = [rng.randrange(10, 500) for _ in range(longest)]
    prompts = [[*shared[: rng.randrange(longest)], 10 + index] for index in range(count)]
    variety = [
        {"temperature": 0, "prompt_logprobs": 2},
        {"n": 3, "top_p": 0.9},
        {"top_k": 20, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
        {"temperature": 1.5, "min_p": 0.05, "prompt_logprobs": 0},
    ]
    common = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 3}
    return prompts, [SamplingParams(seed=i, **common, **variety[i % 4]) for i in range(count)]


def bits(outputs):
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


def alone_and_cold(address, prompts, params):
    outputs = []
    with LLM.connect(address) as llm:
        for prompt, each in zip(prompts, params, strict=True):
            llm.reset_prefix_cache()
            outputs += llm.generate(prompt, each, use_tqdm=False)
    return bits(outputs)


TINY = workload(count=12, longest=90, max_tokens=30)


@pytest.fixture(scope="module")
def expected(tiny_core):
    return alone_and_cold(tiny_core.address, *TINY)


@pytest.mark.parametrize("flags", SETTINGS.values(), ids=SETTINGS)
def test_cold_and_then_cached(tiny_model, new_address, expected, flags):
    with Core.real(tiny_model, new_address(), *flags) as core, LLM.connect(core.address) as llm:
        assert bits(llm.generate(*TINY)) == expected
        again = llm.generate(*TINY)
    assert bits(again) == expected
    assert any(each.num_cached_tokens for each in again) != ("--no-enable-prefix-caching" in flags)


@pytest.mark.parametrize("policy", ["fifo", "slai"])
def test_preempted(tiny_model, new_address, expected, policy):
    flags = ["--kv-cache-memory-bytes", "45000", "--scheduling-policy", policy]
    with Core.real(tiny_model, new_address(), *flags) as core, LLM.connect(core.address) as llm:
        assert llm.max_model_len < 512
        assert bits(llm.generate(*TINY, priority=[i % 3 for i in range(12)])) == expected
        assert core.stats()["num_preemptions"] > 0


def test_beside_unseeded_requests(tiny_core, expected):
    prompts, params = TINY
    with LLM.connect(tiny_core.address) as llm:
        outputs = llm.generate(prompts * 2, [SamplingParams()] * 12 + params)
    assert bits(outputs[12:]) == expected


@pytest.mark.parametrize(
    ("family", "pool"), [("qwen3_moe", 70_000), ("mixtral", 20_000), ("gemma3_text", 70_000)]
)
def test_experts_and_windows_batched_cached_and_preempted(tmp_path, family, pool):
    prompts, params = TINY
    assert max(map(len, prompts)) > 4 * WINDOW
    requests = [
        request(prompt, temperature=each.temperature, prompt_logprobs=each.prompt_logprobs)
        for prompt, each in zip(prompts, params, strict=True)
    ]
    model = write_tiny_model(tmp_path, family)
    plain = Driver(model, max_model_len=128, num_speculative_tokens=0, threads=1)
    expected = plain.alone_and_cold(requests)
    roomy = Driver(model, max_model_len=128)
    assert roomy.together(requests) == expected
    assert (again := roomy.together(requests)) == expected
    assert max(each.num_cached_tokens for each in again) > WINDOW
    tight = Driver(model, max_model_len=128, max_num_batched_tokens=7, kv_cache_memory_bytes=pool)
    assert tight.together(requests) == expected
    assert tight.num_preemptions > 0


def test_the_real_model_with_everything_changed_at_once(new_address):
    real = workload(count=4, longest=70, max_tokens=20)
    with Core.real(REAL_MODEL, new_address(), "--max-model-len", "112") as core:
        expected = alone_and_cold(core.address, *real)
    flags = ["--max-model-len", "112", "--kv-cache-memory-bytes", "3000000", "--threads", "1"]
    flags += ["--max-num-batched-tokens", "13", "--scheduling-policy", "slai"]
    with Core.real(REAL_MODEL, new_address(), *flags) as core, LLM.connect(core.address) as llm:
        assert bits(llm.generate(*real)) == expected
        assert core.stats()["num_preemptions"] > 0
