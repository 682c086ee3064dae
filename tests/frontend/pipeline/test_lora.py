"""Adapters on the Python frontends."""

import asyncio
import re
import shutil
from unittest.mock import Mock

import pytest

from engine_core import LLM, AsyncLLM, InvalidRequestError, LLMEngine, LoRARequest, SamplingParams
from engine_core.client.control.weights import load_adapter
from tests.processes import ROOT
from tests.tiny_models import write_tiny_adapter, write_tiny_llama

PROMPT = list(range(10, 50))  # long enough for the prefix cache
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


@pytest.fixture
def llm(lora_core):
    with LLM.connect(lora_core.address) as llm:
        yield llm


@pytest.fixture(scope="module")
def loras(tiny_adapters):
    return [LoRARequest(f"a{i}", i, path) for i, path in enumerate(tiny_adapters, 1)]


def answer(llm, lora, **options):
    return llm.generate(PROMPT, PARAMS, lora_request=lora, use_tqdm=False, **options)[0].outputs


@pytest.fixture(scope="module")
def expected(lora_core, loras):
    """With each adapter, and with none."""
    with LLM.connect(lora_core.address) as llm:
        answers = [answer(llm, lora) for lora in (*loras, None)]
    assert len({each[0].cumulative_logprob for each in answers}) == 3
    return answers


def test_adapters_share_a_batch_with_the_base_model(llm, loras, expected):
    outputs = llm.generate([PROMPT] * 3, PARAMS, lora_request=[*loras, None], use_tqdm=False)
    assert [output.outputs for output in outputs] == expected
    streamed = llm.stream(PROMPT, PARAMS, lora_request=loras[0])
    assert [i for each in streamed for i in each.outputs[0].token_ids] == expected[0][0].token_ids
    chats = [
        llm.chat([{"role": "user", "content": "a"}], PARAMS, lora_request=lora, use_tqdm=False)
        for lora in loras
    ]
    assert chats[0][0].outputs != chats[1][0].outputs


def test_adapters_are_added_listed_and_removed(llm, loras, expected):
    assert llm.add_lora(loras[0]) and llm.list_loras() == {1}
    assert answer(llm, loras[1]) == expected[1] and llm.list_loras() == {1, 2}
    assert (llm.remove_lora(1), llm.remove_lora(1), llm.list_loras()) == (True, False, {2})
    assert answer(llm, loras[0]) == expected[0]


def test_the_other_frontends_take_them_too(lora_core, tiny_model, loras, expected):
    async def run():
        async def last(lora):
            return [out async for out in llm.generate(PROMPT, PARAMS, lora_request=lora)][-1]

        async with AsyncLLM.connect(lora_core.address) as llm:
            assert await llm.add_lora(loras[0])
            outputs = await asyncio.gather(*map(last, [*loras, None, loras[1]]))
            assert await llm.remove_lora(1) and await llm.list_loras() == {2}
            return [output.outputs for output in outputs]

    assert asyncio.run(run()) == [*expected, expected[1]]
    with LLMEngine.in_process(tiny_model, enable_lora=True, threads=1) as engine:
        engine.add_request("a", PROMPT, PARAMS, lora_request=loras[0])
        assert engine.remove_lora(1)  # which its request outlasts
        assert engine.generate(PROMPT, PARAMS, lora_request=loras[1]).outputs == expected[1]
        while engine.has_unfinished_requests():
            outputs = engine.step()
        assert outputs[0].outputs == expected[0]


def test_another_adapter_under_an_old_name_gives_its_own_answers(
    llm, tiny_adapters, expected, tmp_path, monkeypatch
):
    for path, own in zip(tiny_adapters, expected, strict=False):
        assert answer(llm, LoRARequest("same", 7, path)) == own

    monkeypatch.chdir(tmp_path)  # which is not the core's folder
    lora = LoRARequest("same", 7, "saved")
    shutil.copytree(tiny_adapters[0], "saved")
    assert answer(llm, lora) == expected[0]
    shutil.copytree(tiny_adapters[1], "saved", dirs_exist_ok=True)
    assert llm.add_lora(lora) and answer(llm, lora) == expected[1]
    shutil.copytree(tiny_adapters[0], "saved", dirs_exist_ok=True)
    assert answer(llm, LoRARequest("same", 7, "saved", load_inplace=True)) == expected[0]
    assert answer(llm, lora) == expected[0]


def test_an_adapter_that_does_not_load_replaces_nothing(llm, loras, expected, tmp_path):
    wider = write_tiny_llama(tmp_path / "wider", hidden_size=128)
    llm.add_lora(loras[0])
    for path in write_tiny_adapter(tmp_path / "adapter", wider), tmp_path / "nothing", "a\0":
        with pytest.raises(InvalidRequestError) as refusal:
            llm.add_lora(LoRARequest("a1", 1, path))
        assert refusal.value.param == "lora_path"
    assert llm.list_loras() == {1} and answer(llm, loras[0]) == expected[0]


def test_cores_that_find_different_files_at_a_path_are_refused():
    def await_targets():
        return Mock()
        yield

    next(procedure := load_adapter(await_targets, "/a"))
    with pytest.raises(InvalidRequestError, match="different adapters at /a"):
        procedure.send({0: "one", 1: "another"})


def test_bad_requests_for_adapters_are_refused(llm, fake_core, loras):
    for fields in ("", 1, "p"), ("a", 0, "p"), ("a", 1, ""), ("a", 1, None), ("a", 1, "p", 1):
        with pytest.raises(InvalidRequestError):
            LoRARequest(*fields)
    for wrong in "a1", {"lora_name": "a1"}, loras:
        with pytest.raises(InvalidRequestError, match="lora_request"):
            answer(llm, wrong)
    with LLM.connect(fake_core.address) as plain:
        with pytest.raises(InvalidRequestError, match="enable_lora"):
            answer(plain, loras[0])
        assert plain.list_loras() == set()


def test_the_manuals_example_runs(lora_core, tiny_adapters, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adapters.md").read_text(), re.S)
    example = re.sub(r"LLM\(.*?\)", f"LLM.connect({lora_core.address!r})", example)
    exec(example.replace("adapters/sql", str(tiny_adapters[0])), {})
    assert capsys.readouterr().out.endswith("{1}\n")
