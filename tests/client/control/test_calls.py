"""Extensions, dummy batches, profiles and processed logprobs."""

import json
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from engine_core import ConfigError, InvalidRequestError, RequestFailedError
from engine_core.core import profiler
from tests.client.control.engines import PARAMS, PROMPT, answers, bits, finish, open_engine, start


def test_only_the_extensions_public_methods_can_be_called(tiny_model, engine, old):
    with pytest.raises(InvalidRequestError, match="--worker-extension-cls"):
        engine.collective_rpc("describe")
    engine = open_engine(tiny_model, worker_extension_cls="tests.client.control.engines.Probe")
    [result] = engine.collective_rpc("describe", args=(1, b"x"), kwargs={"a": None})
    assert result.items() >= {"dtype": "float32"}.items()
    assert (result["args"], result["kwargs"]) == ([1, b"x"], {"a": None})
    for method in ("_hidden", "__class__", "model", print):
        with pytest.raises(InvalidRequestError, match="method"):
            engine.collective_rpc(method)
    with pytest.raises(InvalidRequestError, match="plain data"):
        engine.collective_rpc("describe", args=[print])
    for method, reason in [("fail", "KeyError"), ("leak", "plain data")]:
        with pytest.raises(RequestFailedError, match=reason):
            engine.collective_rpc(method)
    assert answers(engine) == old


@pytest.mark.parametrize("name", ["tests.client.control.engines.Missing", "os.getpid", "no such"])
def test_an_extension_that_cannot_be_made_stops_the_launch(tiny_model, name):
    with pytest.raises(ConfigError, match="worker_extension_cls"):
        open_engine(tiny_model, worker_extension_cls=name)


def test_a_dummy_batch_disturbs_no_request_and_no_cached_prefix(tiny_model, old):
    engine = open_engine(tiny_model, async_scheduling=True)
    start(engine)
    engine.execute_dummy_batch()
    assert bits(finish(engine)["r"]) == old
    engine.execute_dummy_batch()
    output = engine.generate(PROMPT, PARAMS)
    assert (bits(output), output.num_cached_tokens) == (old, 32)


def test_a_profile_keeps_the_latest_spans_and_leaves_nothing_behind(
    tiny_model, engine, tmp_path, monkeypatch
):
    with pytest.raises(InvalidRequestError, match="--profile-dir"):
        engine.start_profile()
    engine = open_engine(tiny_model, profile_dir=tmp_path / "traces")

    def spans():
        engine.start_profile()
        answers(engine)
        path = Path(engine.stop_profile()[0])
        assert path.parent == tmp_path / "traces"
        return [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"]

    for _ in range(2):  # a timer that stayed would count twice
        names = [span["name"] for span in spans()]
        assert set(names) == {"schedule", "forward", "sample", "commit", "receive", "send"}
        assert names.count("forward") == PARAMS.max_tokens
    monkeypatch.setattr(profiler, "MAX_SPANS", 5)
    assert len(spans()) == 5
    with pytest.raises(InvalidRequestError, match="No profile is running"):
        engine.stop_profile()


@pytest.mark.parametrize(
    ("params", "steps"),
    [
        ({}, []),
        ({"temperature": 0, "top_k": 2}, []),
        ({"temperature": 0.7}, [TemperatureLogitsWarper(0.7)]),
        ({"top_k": 2}, [TopKLogitsWarper(2)]),
        ({"top_p": 0.6}, [TopPLogitsWarper(0.6)]),
        (
            {"repetition_penalty": 3, "temperature": 2, "min_p": 0.1, "top_k": 30, "top_p": 0.8},
            [
                RepetitionPenaltyLogitsProcessor(3.0),
                TemperatureLogitsWarper(2.0),
                MinPLogitsWarper(0.1),
                TopKLogitsWarper(30),
                TopPLogitsWarper(0.8),
            ],
        ),
    ],
)
def test_processed_logprobs_match_transformers_processors(tiny_model, params, steps):
    options = {"logprobs_mode": "processed_logprobs", "kv_cache_dtype": "float32"}
    engine = open_engine(tiny_model, async_scheduling=True, **options)
    [output] = engine.generate(PROMPT, PARAMS.clone(logprobs=3, **params)).outputs
    ids, length = torch.tensor([PROMPT["prompt_token_ids"] + output.token_ids]), 40
    logits = AutoModelForCausalLM.from_pretrained(tiny_model)(ids).logits.detach()
    for at, reported in enumerate(output.logprobs, length):
        row = logits[:, at - 1]
        for step in steps:
            row = step(ids[:, :at], row)
        expected = row.log_softmax(1)[0]
        assert len(reported) >= 3
        for token_id, entry in reported.items():
            assert entry.logprob == pytest.approx(expected[token_id].item(), abs=1e-3)
