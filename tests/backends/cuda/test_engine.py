"""Whole cores on the cuda backend, against the reference backend and against themselves."""

from functools import partial

import pytest
from numpy.testing import assert_allclose

from engine_core import ConfigError
from engine_core.backends.cuda import kv_cache, self_check
from engine_core.backends.cuda.linear import CudaMatrix
from engine_core.backends.interface import Attention
from engine_core.proto.messages import AdapterRef
from tests.backends.batches import Chunk, make_batch
from tests.backends.cuda.conftest import ON_GPU
from tests.runner.driving import Driver, request
from tests.runner.test_overflow import LOUD, overflowing
from tests.tiny_models import write_tiny_adapter, write_tiny_model

SMALL = {"max_model_len": 64, "max_num_seqs": 3, "max_num_batched_tokens": 6}
TWO_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 48}

reference = partial(Driver, backend="reference", threads=1)


def logprobs(answers):
    return [step.logprob for answer in answers for step in answer.logprobs]


def tokens(answers):
    return [answer.token_ids for answer in answers]


@pytest.fixture
def unchecked(monkeypatch):
    """The self-check takes the interpreter a few seconds, so only one of these cores runs it."""
    if not ON_GPU:
        monkeypatch.setattr(self_check, "check_kernels", lambda *_: None)


def test_two_steps_in_flight_with_graphs_give_the_bits_of_lone_eager_requests(
    drive, device, tmp_path, request_mix, monkeypatch
):
    model = write_tiny_model(tmp_path, "llama", dtype="bfloat16", **TWO_HEADS)
    core = drive(model, **SMALL)
    assert core.engine.info.fingerprint["backend"] == "cuda"
    assert device.name in core.engine.info.fingerprint["kernels"]
    together = core.together(request_mix)
    assert ON_GPU or device.replays >= 3

    monkeypatch.setattr(self_check, "check_kernels", lambda *_: None)
    plain = {"enforce_eager": True, "async_scheduling": False, "num_speculative_tokens": 0}
    assert drive(model, **SMALL, **plain).alone_and_cold(request_mix) == together
    expected = reference(model, **SMALL).together(request_mix)
    assert tokens(together) == tokens(expected)
    assert_allclose(logprobs(together), logprobs(expected), atol=0.1)


@pytest.fixture
def request_mix():
    return [
        request(range(10, 19), max_tokens=3, temperature=0, repetition_penalty=1.5),
        request([7, 8], max_tokens=4, top_p=0.5, temperature=0.5),
    ]


def test_experts_windows_and_an_adapter_match_the_reference(drive, unchecked, tmp_path):
    shape = {"num_hidden_layers": 1, "sliding_window": 3, **TWO_HEADS}
    model = write_tiny_model(tmp_path / "model", "mixtral", **shape)
    path = str(write_tiny_adapter(tmp_path / "adapter", model, targets=r"[qv]_proj", head=True))
    options = {"enable_lora": True, "max_loras": 1, "kv_cache_dtype": "float32", **SMALL}
    results = []
    for core in drive(model, **options), reference(model, **options):
        adapter = AdapterRef(path, core.engine.adapters.load(path).result())
        requests = [request([5, 6, 7], max_tokens=3, adapter=each) for each in (None, adapter)]
        results.append(core.together(requests))
    assert tokens(results[0]) == tokens(results[1])
    assert logprobs(results[0][:1]) != logprobs(results[0][1:])
    assert_allclose(logprobs(results[0]), logprobs(results[1]), atol=1e-3)


def test_a_window_frees_blocks_in_pages_that_a_draft_of_another_shape_shares(
    drive, unchecked, tmp_path
):
    model = write_tiny_model(tmp_path / "model", "gemma3_text", sliding_window=3, **TWO_HEADS)
    draft = write_tiny_model(tmp_path / "draft", "llama", num_hidden_layers=1, **TWO_HEADS)
    options = SMALL | {"max_model_len": 80, "max_num_batched_tokens": 68, "enforce_eager": True}
    options |= {"kv_cache_dtype": "float32", "draft_model": str(draft), "num_speculative_tokens": 1}
    actual, expected = (
        core.together([request(range(10, 80), max_tokens=2)])
        for core in (drive(model, **options), reference(model, **options))
    )
    assert tokens(actual) == tokens(expected)
    assert_allclose(logprobs(actual), logprobs(expected), atol=1e-3)


@pytest.mark.skipif(ON_GPU, reason="it sets the size of the interpreter's memory")
def test_a_model_that_does_not_fit_is_refused_with_the_numbers(drive, device, unchecked, tmp_path):
    model = write_tiny_model(tmp_path, "llama", num_hidden_layers=1, **TWO_HEADS)
    device.memory = 1000
    with pytest.raises(ConfigError, match=r"MB are free.*gpu_memory_utilization"):
        drive(model, **SMALL)
    device.memory = 10**6  # enough for the weights, and not for a step's tables
    with pytest.raises(ConfigError, match=r"one block of 8,192.*max_num_batched_tokens \(6\)"):
        drive(model, **SMALL)


def test_memory_is_measured_before_the_self_check_frees_the_largest_steps_scratch(
    drive, device, tmp_path, monkeypatch
):
    events, free_memory = [], type(device).free_memory

    def measure(own):
        events.append("measure")
        return free_memory(own)

    monkeypatch.setattr(type(device), "free_memory", measure)
    monkeypatch.setattr(self_check, "check_kernels", lambda *_: events.append("check"))
    model = write_tiny_model(tmp_path, "llama", num_hidden_layers=1, **TWO_HEADS)
    drive(model, enforce_eager=True, **SMALL)
    assert events == ["measure", "measure", "check"]  # for the weights, and then for the pool


def test_the_self_check_stops_wrong_attention(make_backend, monkeypatch):
    backend, attend = make_backend(), kv_cache.attend

    def forgetful(staging, batch, table, qkv, blocks, attention, *rest):
        attend(staging, batch, table, qkv, blocks, attention._replace(window=200), *rest)

    monkeypatch.setattr(kv_cache, "attend", forgetful)
    batch, qkv = make_batch(Chunk([0], 0, [0])), backend.empty(1, 48)
    backend.new_kv_cache(1, 1, 16).attend(batch, qkv, Attention(0.25), backend.empty(1, 16))
    with pytest.raises(ConfigError, match=r"self-check failed.*attention is off"):
        self_check.check_kernels(backend, "float16")


def test_the_self_check_stops_tiles_that_round_differently(make_backend, monkeypatch):
    backend, multiply = make_backend(), CudaMatrix.multiply

    def uneven(matrix, tile, widened, rows, product):
        multiply(matrix, tile, widened, rows, product)
        if tile.rows == 128 and rows == 20:
            product.out.mul_(1 + 2**-23)

    monkeypatch.setattr(CudaMatrix, "multiply", uneven)
    with pytest.raises(ConfigError, match=r"depends on the batch.*--no-batch-invariant"):
        self_check.check_kernels(backend, "float16")


def test_a_key_that_overflows_the_cache_fails_its_request_alone(drive, unchecked, tmp_path):
    model = write_tiny_model(tmp_path, "llama", num_hidden_layers=1, **TWO_HEADS)
    core = drive(overflowing(model, "k_proj"), **SMALL)
    loud, sound = (request([3, token_id, 4], max_tokens=2) for token_id in (LOUD, 5))
    failed, beside = core.together([loud, sound])
    assert "--kv-cache-dtype float32" in failed.failure.message
    assert beside.finish_reason == "length"
    assert [beside] == core.alone_and_cold([sound])
