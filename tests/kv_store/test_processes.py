"""Launched cores: stopping, being killed, ranks, and what a server reports."""

import os
import signal
import sys
from functools import partial

import pytest

from engine_core import LLMEngine, RequestOutputKind, SamplingParams
from tests.frontend.http.servers import Server
from tests.kv_store.cores import entries, text
from tests.processes import PATIENCE, RawClient
from tests.tiny_models import write_tiny_llama

PARAMS = SamplingParams(max_tokens=8, seed=1, logprobs=1, ignore_eos=True, detokenize=False)


def options_for(store):
    return {"threads": 1, "kv_store": store, "kv_store_loads": "always"}


def call(engine, rank, method):
    with RawClient(engine.get_cores()[rank].address) as client:
        return client.call(method)


@pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")
def test_ranks_of_unequal_shares_save_and_load_their_own(tmp_path):
    uneven = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
    model, prompt = write_tiny_llama(tmp_path / "model", **uneven), text(0, 100)
    options = options_for(tmp_path / "store") | {"async_scheduling": True}
    with LLMEngine(model, tensor_parallel_size=2, **options) as engine:
        expected = engine.generate(prompt, PARAMS)
        engine.sleep(1)  # after which every rank has new memory
        engine.wake_up()
        engine.generate(text(1, 40), PARAMS)
        again = engine.generate(prompt, PARAMS)
        assert (again.outputs, again.num_cached_tokens) == (expected.outputs, 96)
        assert call(engine, 0, "get_stats")["kv_store_errors"] == 0


def test_a_stream_goes_on_from_the_store_and_a_stop_saves_what_is_left(tiny_model, tmp_path):
    params = PARAMS.clone(max_tokens=60, output_kind=RequestOutputKind.CUMULATIVE)
    options, prompt = options_for(tmp_path) | {"num_speculative_tokens": 0}, text(0, 50)
    with LLMEngine(tiny_model, data_parallel_size=2, **options) as engine:
        engine.add_request("r", prompt, params.clone(max_tokens=None), data_parallel_rank=0)
        while not (outputs := engine.step()):
            pass
        engine.pause_generation(mode="keep")
        call(engine, 0, "flush_kv_store")
        os.kill(engine.get_cores()[0].pid, signal.SIGKILL)
        engine.resume_generation()
        while engine.has_unfinished_requests():
            outputs = engine.step()
        engine.generate(prompt, PARAMS, data_parallel_rank=1)  # in case the stream beat the pause
        assert call(engine, 1, "get_stats")["external_prefix_cache_hits"] >= 48
        engine.generate(text(1, 100), PARAMS)
    with LLMEngine.in_process(tiny_model, **options) as engine:
        assert engine.generate(text(1, 100), PARAMS).num_cached_tokens == 96
        expected = engine.generate(prompt, params.clone(max_tokens=None))
    assert outputs[-1].outputs == expected.outputs


def test_a_core_on_ray_saves_before_it_is_stopped(tiny_model, tmp_path, ray_cluster):
    with LLMEngine(tiny_model, data_parallel_backend="ray", **options_for(tmp_path)) as engine:
        engine.generate(text(1, 100), PARAMS.clone(max_tokens=1))
    assert len(entries(tmp_path)) == 6


def test_a_restarted_server_counts_hits_and_keeps_api_keys_apart(tiny_model, tmp_path):
    def cached(key):
        body = {"prompt": text(0, 100), "max_tokens": 1}
        usage = server.post("/v1/completions", body, {"x-api-key": key}).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    flags = ["--model", tiny_model, "--threads", 1, "--api-key", "first", "--api-key", "second"]
    flags += ["--kv-store", tmp_path, "--kv-store-bytes", "1M", "--kv-store-loads", "always"]
    with Server(*flags) as server:
        assert cached("first") == 0
        server.terminate()
        assert server.wait(PATIENCE) == 0
    with Server(*flags) as server:
        assert [cached("second"), cached("first"), cached("first")] == [0, 96, 96]
        server.get = partial(server.get, headers={"x-api-key": "first"})
        assert server.metric("external_prefix_cache_hits_total") == 96
        assert server.metric("external_prefix_cache_queries_total") == 204
        assert b'"kv_store_hits":96' in server.get("/status").raw
