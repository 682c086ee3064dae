"""Pausing and sleeping."""

import psutil
import pytest

from engine_core import (
    LLM,
    EngineUnavailableError,
    InvalidRequestError,
    LoRARequest,
    SamplingParams,
)
from tests.client.control.engines import (
    PARAMS,
    PROMPT,
    answers,
    bits,
    finish,
    open_engine,
    start,
    tensors_of,
)
from tests.tiny_models import write_tiny_llama
from tests.tiny_vision import random_image, write_tiny_smolvlm


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_sleeping_engine_refuses_and_wakes_with_the_same_bits(tiny_model, backend, level):
    engine = open_engine(tiny_model, backend=backend)
    cold, warm = answers(engine), answers(engine)
    assert warm[0] == cold[0]
    assert warm == cold or backend == "reference"  # which may round a cache hit differently
    assert engine.sleep(level)[0].asleep and engine.is_sleeping()
    with pytest.raises(EngineUnavailableError, match=r"asleep.*wake_up"):
        answers(engine)
    engine.wake_up()
    assert not engine.is_sleeping()
    if level == 2:
        with pytest.raises(EngineUnavailableError, match="lacks 21 of its weights"):
            answers(engine)
        engine.update_weights()
    output = engine.generate(PROMPT, PARAMS)
    assert (bits(output), output.num_cached_tokens) == ((cold, 0) if level else (warm, 32))


def test_it_sleeps_until_every_tag_is_woken(engine, old):
    engine.sleep(2)
    with pytest.raises(EngineUnavailableError, match="wake_up"):
        engine.update_weights()
    assert engine.wake_up(["kv_cache"])[0].asleep == ("scheduling", "weights")
    with pytest.raises(EngineUnavailableError, match="wake_up"):
        engine.execute_dummy_batch()
    assert engine.wake_up(["weights"])[0].asleep == ()
    engine.collective_rpc("reload_weights")
    assert answers(engine) == old


@pytest.mark.parametrize("overlap", [False, True], ids=["one step", "two in flight"])
@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
@pytest.mark.parametrize("rest", ["pause", "sleep"])
def test_what_becomes_of_a_running_request(tiny_model, old, rest, mode, overlap):
    engine = open_engine(tiny_model, async_scheduling=overlap)
    start(engine)
    if rest == "pause":
        engine.pause_generation(mode)
        assert engine.is_paused() and not engine.is_sleeping()
    else:
        engine.sleep(2, mode)
    assert engine.get_cores()[0].stats.num_waiting_reqs == (mode == "keep")
    if rest == "pause":
        engine.resume_generation()
    else:
        engine.wake_up()
        engine.update_weights()
    output = finish(engine)["r"]
    assert output.error is None
    if mode == "abort":
        token_ids = output.outputs[0].token_ids
        assert output.outputs[0].finish_reason == "abort"
        assert token_ids == old[0][: len(token_ids)] != old[0]
    else:
        assert bits(output) == old


def test_a_request_to_a_paused_engine_waits_and_can_be_aborted(engine, old):
    engine.pause_generation()
    for name in "ab":
        engine.add_request(name, PROMPT, PARAMS)
    engine.abort_request("b")
    assert engine.step() == []
    assert engine.get_cores()[0].stats.num_waiting_reqs == 1
    engine.resume_generation()
    assert {name: bits(each) for name, each in finish(engine).items()} == {"a": old}


def test_adapters_and_the_draft_model_are_right_after_waking(tiny_model, tiny_adapters, old):
    options = {"enable_lora": True, "draft_model": tiny_model, "num_speculative_tokens": 3}
    engine, lora = open_engine(tiny_model, **options), LoRARequest("a", 1, tiny_adapters[0])

    def draft_head():
        core = engine._pipeline.client._pool.cores[0].session.transport
        draft = core._sessions._engine.host._models[1]
        return draft.head.packed[0].tobytes()

    adapted, head = answers(engine, lora_request=lora), draft_head()
    engine.sleep(2)
    assert not any(draft_head())
    engine.wake_up()
    engine.update_weights()
    assert answers(engine, lora_request=lora) == adapted != old
    assert (answers(engine), draft_head()) == (old, head)


def test_images_are_right_after_waking_and_follow_an_update_of_the_tower(tmp_path):
    engine = open_engine(folder := write_tiny_smolvlm(tmp_path))
    prompt = {"prompt": "<image>what", "multi_modal_data": {"image": random_image()}}
    before = answers(engine, prompt)
    engine.sleep(2)
    engine.wake_up()
    tower = {k: v for k, v in tensors_of(folder).items() if "vision" in k or "connector" in k}
    text = {k: v for k, v in tensors_of(folder).items() if k not in tower}
    assert engine.update_weights(text)[0].num_missing_weights == len(tower)
    engine.update_weights(tower)
    assert answers(engine, prompt) == before
    engine.update_weights({name: -tensor for name, tensor in tower.items()})
    assert answers(engine, prompt) != before


@pytest.mark.parametrize(
    ("call", "param"),
    [
        (lambda engine: engine.sleep(3), "level"),
        (lambda engine: engine.sleep(timeout=float("nan")), "timeout"),
        (lambda engine: engine.pause_generation("later"), "mode"),
        (lambda engine: engine.wake_up("weights"), "tags"),
    ],
)
def test_bad_arguments_change_nothing(engine, old, call, param):
    with pytest.raises(InvalidRequestError) as refusal:
        call(engine)
    assert (refusal.value.param, answers(engine)) == (param, old)


@pytest.mark.slow
def test_sleep_returns_the_memory(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 3}
    folder = write_tiny_llama(tmp_path, **shape)
    weights = (folder / "model.safetensors").stat().st_size
    with LLM(folder, threads=1) as llm:
        core = psutil.Process(llm.get_cores()[0].pid)
        llm.generate(PROMPT, SamplingParams(max_tokens=2, detokenize=False), use_tqdm=False)
        awake = core.memory_info().rss
        llm.sleep(2)
        assert awake - core.memory_info().rss > 0.9 * weights
