"""Embeddings, adapters and images outlast a killed core, as plain generation does."""

import os
import shutil
import signal

import psutil
import pytest

from engine_core import (
    LLM,
    EngineDeadError,
    InvalidRequestError,
    LLMEngine,
    LoRARequest,
    PoolingParams,
    SamplingParams,
)
from tests.processes import Core, wait_until
from tests.tiny_vision import SMOLVLM_IMAGE, random_image, write_tiny_smolvlm

LONG = SamplingParams(max_tokens=200, ignore_eos=True, seed=7, logprobs=0)


def finish(engine):
    finals = {}
    while engine.has_unfinished_requests():
        finals |= {output.request_id: output for output in engine.step()}
    assert not any(final.error for final in finals.values())
    return {name: final.outputs for name, final in finals.items()}


def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.parametrize(
    ("model", "task"), [("tiny_reranker", "score"), ("tiny_classifier", "classify")]
)
def test_scores_and_labels_come_from_a_restarted_core(request, model, task):
    def add_all():
        for index in range(20):
            pair = {"prompt": "the cat", "text_pair": "sat " * index}
            engine.add_request(str(index), pair, PoolingParams(task=task))

    with LLMEngine(request.getfixturevalue(model), threads=1) as engine:
        add_all()
        expected = finish(engine)
        freeze(victim := engine.get_cores()[0].pid)  # so that it dies with all of them
        add_all()
        os.kill(victim, signal.SIGKILL)
        assert finish(engine) == expected


def test_a_restarted_core_has_the_adapters_and_never_others(tiny_model, tiny_adapters, tmp_path):
    first = LoRARequest("first", 1, shutil.copytree(tiny_adapters[0], tmp_path / "first"))
    second = LoRARequest("second", 2, tiny_adapters[1])

    def add_all():
        for name, lora in enumerate([first, second, None]):
            engine.add_request(str(name), "hello", LONG, lora_request=lora)

    with LLMEngine(tiny_model, enable_lora=True, threads=1, max_num_seqs=1) as engine:
        add_all()
        expected = finish(engine)
        add_all()
        while not engine.step():
            pass
        os.kill(engine.get_cores()[0].pid, signal.SIGKILL)
        assert finish(engine) == expected

        shutil.copytree(tiny_adapters[1], first.lora_path, dirs_exist_ok=True)
        os.kill(engine.get_cores()[0].pid, signal.SIGKILL)
        assert engine.add_lora(second)  # which waits for the core to return
        with pytest.raises(InvalidRequestError, match="first"):
            engine.generate("hello", LONG, lora_request=first)
        assert engine.add_lora(first)
        assert engine.generate("hello", LONG, lora_request=first).outputs == expected["1"]


def test_an_adapter_moves_to_a_core_that_joined_after_it_was_loaded(
    tiny_model, tiny_adapters, lora_core, new_address
):
    lora = LoRARequest("a", 1, tiny_adapters[0])
    with Core.real(tiny_model, new_address(), "--threads", "1", "--enable-lora") as core:
        engine = LLMEngine.connect(core.address, recovery_timeout=0)
        abandoned = LLM.connect(core.address, recovery_timeout=0)
        expected = engine.generate("hello", LONG, lora_request=lora).outputs
        engine.add_core(lora_core.address)
        freeze(core.pid)
        engine.add_request("a", "hello", LONG, lora_request=lora, data_parallel_rank=0)
    with engine, abandoned:
        assert finish(engine) == {"a": expected}
        with pytest.raises(EngineDeadError, match="recovery_timeout"):
            abandoned.add_lora(lora)


def test_images_move_with_their_request(tmp_path, new_address):
    model, address = str(write_tiny_smolvlm(tmp_path)), new_address()

    def add(name, seed):
        prompt = {
            "prompt": f"<|pause|>{SMOLVLM_IMAGE}",
            "multi_modal_data": {"image": random_image(seed=seed)},
        }
        engine.add_request(name, prompt, LONG.clone(n=2, max_tokens=40))

    with Core.fake(address, model=model, pause_seconds=0.2):
        engine = LLMEngine.connect(address, recovery_timeout=60)
        add("moved", 0)
        while not engine.step():
            pass
    with engine, Core.fake(address, model=model, pause_seconds=0):
        add("undisturbed", 0)
        add("other", 1)
        outputs = finish(engine)
    assert outputs["moved"] == outputs["undisturbed"] != outputs["other"]
