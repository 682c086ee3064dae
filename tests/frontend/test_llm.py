import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine_core import LLM, EngineDeadError, InvalidRequestError, SamplingParams
from tests.processes import Core
from tests.tiny_tokenizers import BOS, FAIL, PAUSE

GREEDY = SamplingParams(temperature=0, max_tokens=8)
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def llm(fake_core):
    with LLM.connect(fake_core.address) as llm:
        yield llm
        fake_core.wait_until_idle()


def test_outputs_come_in_the_order_of_the_prompts_with_a_progress_bar(llm, capsys):
    params = [GREEDY.clone(max_tokens=count) for count in (9, 1, 5)]
    outputs = llm.generate(["a", [9], {"prompt": "c"}], params, priority=[2, 1, 0])
    assert [output.prompt for output in outputs] == ["a", None, "c"]
    assert [len(output.outputs[0].token_ids) for output in outputs] == [9, 1, 5]
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize("prompts", ["", [], [[]], [""]], ids=repr)
def test_an_empty_prompt_is_refused_in_any_spelling(llm, prompts):
    with pytest.raises(InvalidRequestError, match="empty"):
        llm.generate(prompts)


def test_one_bad_prompt_is_pointed_out_and_none_is_run(llm):
    with pytest.raises(InvalidRequestError, match="Prompt 1"):
        llm.generate(["good", [-1]])
    with pytest.raises(InvalidRequestError, match="each of the 2 prompts"):
        llm.generate(["a", "b"], [GREEDY])
    assert llm.prefix_cache_metrics().requests == 0


def test_one_failure_does_not_lose_the_other_results(llm, caplog):
    good, bad = llm.generate([[9], [FAIL]], GREEDY)
    assert (good.outputs[0].finish_reason, good.error) == ("length", None)
    assert bad.outputs[0].finish_reason == "error"
    assert "Prompt 1 failed" in caplog.text


def test_chat_applies_the_template_and_adds_no_second_bos(llm):
    first, second = llm.chat([HELLO, [*HELLO, {"role": "assistant", "content": "hi"}, *HELLO]])
    assert first.prompt == "<s>[user] hello\n[assistant]"
    assert first.prompt_token_ids.count(BOS) == 1
    assert second.prompt.count("[user]") == 2
    [custom] = llm.chat(HELLO, chat_template="{{ word }}", chat_template_kwargs={"word": "cat"})
    assert custom.prompt == "cat"


@pytest.mark.parametrize(
    "messages", [[], "hello", HELLO[0], [{"content": "a"}], [{"role": "user", "content": 5}]]
)
def test_bad_messages_are_refused(llm, messages):
    with pytest.raises(InvalidRequestError, match="messages"):
        llm.chat(messages)


def test_a_stream_adds_up_to_the_whole(llm):
    [whole] = llm.generate([PAUSE], GREEDY)[0].outputs
    assert "".join(output.outputs[0].text for output in llm.stream([PAUSE], GREEDY)) == whole.text


def test_dropping_a_stream_aborts_its_request(llm, fake_core):
    for _ in llm.stream([PAUSE], SamplingParams(max_tokens=None)):
        assert fake_core.stats()["num_running_reqs"] == 1
        break


def test_streams_can_be_interleaved_and_shared_among_threads(llm):
    def text(token):
        return "".join(output.outputs[0].text for output in llm.stream([token], GREEDY))

    expected = [text(token) for token in range(10, 42)]
    suspended = llm.stream([PAUSE], GREEDY)
    parts = [next(suspended)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(text, range(10, 42))) == expected
    assert "".join(output.outputs[0].text for output in [*parts, *suspended]) == text(PAUSE)


def test_it_works_under_a_running_event_loop_as_in_a_notebook(tiny_model):
    async def cell():
        with LLM(tiny_model) as llm:
            return llm.generate("hello")[0].finished

    assert asyncio.run(cell())


def test_a_closed_engine_says_so(llm):
    llm.close()
    with pytest.raises(EngineDeadError, match="closed"):
        llm.generate("hello")


def test_an_address_is_all_that_a_client_needs(tiny_model, tmp_path, new_address):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 3}))
    with Core.real(folder, new_address()) as core:
        shutil.rmtree(folder)
        with LLM.connect(core.address) as llm:
            assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=3)
            advised, greedy = llm.chat([HELLO] * 2, [None, GREEDY.clone(max_tokens=3)])
    assert advised.outputs == greedy.outputs


def test_dummy_weights_need_only_a_config_and_take_token_ids(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with LLM(tmp_path, load_format="dummy") as llm:
        [completion] = llm.generate([9], GREEDY.clone(ignore_eos=True))[0].outputs
        assert (completion.text, len(completion.token_ids)) == ("", 8)
        with pytest.raises(InvalidRequestError, match="no tokenizer"):
            llm.generate("text")
