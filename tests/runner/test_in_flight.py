"""Two steps in flight change no bit, and the runner waits for the device only for a result."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine_core import StructuredOutputsParams as Shape
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.runner.model_runner import ModelRunner
from tests.processes import REAL_MODEL
from tests.runner.driving import Driver, request
from tests.tiny_tokenizers import EOS

POISON = 499
FEW = dict.fromkeys([70, 71, 72], 12.0)
REQUESTS = [
    request(range(10, 50), temperature=0, prompt_logprobs=2),
    request(range(10, 45), logprobs=None, top_p=0.9),
    request(range(20, 90), logit_bias=FEW, frequency_penalty=0.5, repetition_penalty=1.3),
    request(range(30, 47), structured_outputs=Shape(regex="(ab,){4}[0-9]{3}")),
    request(range(40, 56), logit_bias=FEW, stop_token_ids=[71], min_tokens=5),
    request([9], logit_bias={EOS: 100}, min_tokens=3, ignore_eos=False),
    request(range(50, 81), max_tokens=1),
    request(range(60, 140), max_tokens=0, prompt_logprobs=0),
    request([*range(10, 30), POISON, 7]),
    request([8], allowed_token_ids=[POISON]),
    request(range(70, 100), max_tokens=60, logprobs=0, logit_bias={POISON: -100}),
]


def poisoned(model, folder, token_id):
    """A copy in which a sequence that reads the token has no finite logits from then on."""
    shutil.copytree(model, folder)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][token_id] = np.nan
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    return poisoned(tiny_model, tmp_path_factory.mktemp("poisoned") / "model", POISON)


@pytest.fixture(scope="module")
def expected(model):
    answers = Driver(model, num_speculative_tokens=0).alone_and_cold(REQUESTS)
    endings = ["length"] * 3 + ["stop"] * 3 + ["length"] * 2 + ["error"] * 2 + ["length"]
    assert [answer.finish_reason for answer in answers] == endings
    return answers


@pytest.mark.parametrize("options", [{}, {"max_num_batched_tokens": 7}], ids=["whole", "chunked"])
def test_alone_together_and_cached(model, expected, options):
    driver = Driver(model, async_scheduling=True, **options)
    assert driver.alone_and_cold(REQUESTS) == expected
    assert driver.together(REQUESTS) == expected
    assert driver.together(REQUESTS) == expected


def test_preempted(model, expected):
    driver = Driver(model, async_scheduling=True, kv_cache_memory_bytes=45_000)
    assert driver.together(REQUESTS) == expected
    assert driver.num_preemptions > 0


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_handle_that_is_aborted_in_flight_can_be_used_again_at_once(model, expected, steps):
    driver = Driver(model, async_scheduling=True)
    beside = driver.add(0, REQUESTS[10])
    driver.add(1, REQUESTS[0])
    for _ in range(steps):
        driver.step()
    driver.abort(1)
    successor = driver.add(1, REQUESTS[2])
    driver.finish()
    assert (beside, successor) == (expected[10], expected[2])


def test_nothing_waits_for_the_device_while_a_step_is_submitted(model, monkeypatch):
    driver, events = Driver(model, async_scheduling=True, num_speculative_tokens=0), []

    def watch_waits(queue):
        def queued(*arguments):
            wait = queue(*arguments)
            return lambda: events.append("wait") or wait()

        return queued

    def submit(runner, plan, submit=ModelRunner.submit):
        before = len(events)
        submit(runner, plan)
        assert len(events) == before
        events.extend("fed" for chunk in plan.chunks if chunk.start == len(chunk.token_ids))

    monkeypatch.setattr(CpuBackend, "sample", watch_waits(CpuBackend.sample))
    monkeypatch.setattr(CpuBackend, "score", watch_waits(CpuBackend.score))
    monkeypatch.setattr(ModelRunner, "submit", submit)
    driver.together(REQUESTS[:3])
    assert "wait" in events
    assert events.count("fed") == 3 * 23  # all but each one's first token


def test_the_real_model():
    prompt = range(1000, 1030)
    requests = [
        request(prompt, temperature=0, prompt_logprobs=1, max_tokens=12),
        request(prompt[:20], frequency_penalty=1, repetition_penalty=1.2, max_tokens=16),
        request(prompt[5:], structured_outputs=Shape(choice=["a red fox", "a grey owl"])),
        request(prompt[9:], logit_bias={2000: 100}, stop_token_ids=[2000], min_tokens=9),
    ]
    options = {"max_model_len": 64, "num_speculative_tokens": 0}
    expected = Driver(REAL_MODEL, **options).together(requests)
    tight = {"max_num_batched_tokens": 19, "kv_cache_memory_bytes": 1_900_000}
    driver = Driver(REAL_MODEL, async_scheduling=True, **options, **tight)
    assert driver.together(requests) == expected
    assert driver.num_preemptions > 0
