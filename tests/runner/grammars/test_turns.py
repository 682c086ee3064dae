"""A chat's grammars on a real core: a reply keeps its bits through anything, in mid-call too."""

import json
import os
import signal

import pytest
from msgspec.structs import replace

from engine_core import InvalidRequestError, LLMEngine, SamplingParams
from engine_core.frontend.chat.formats import THINK, TOOL_CALL_PARSERS
from engine_core.proto.reply_format import CallFormat, ReplyFormat, Thought, ToolSchema, Turn
from tests.runner.driving import Driver, request
from tests.tiny_tokenizers import byte_level

FIELDS = {"note": {"type": "string", "minLength": 9, "maxLength": 12}, "all": {"type": "boolean"}}
SCHEMA = {"properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
TOOLS = (ToolSchema("save", json.dumps(SCHEMA), strict=True),)


def chat(name, lead, must_call=False, **params):
    form = replace(THINK, calls=TOOL_CALL_PARSERS[name])
    turn = Turn(form, TOOLS, must_call, several_calls=False, lead=lead)
    params = {"max_tokens": 300, "ignore_eos": False} | params
    return replace(request(range(10, 30), **params), turn=turn)


CHATS = [
    chat("hermes", "<tool_call>"),
    chat("qwen3_coder", "<think>", must_call=True, thinking_token_budget=7),
]


@pytest.fixture(scope="module")
def driver(tiny_model):
    return Driver(tiny_model, num_speculative_tokens=0)


@pytest.fixture(scope="module")
def expected(driver):
    answers = driver.alone_and_cold(CHATS)
    for answer in answers:
        text = byte_level().decode(answer.token_ids)
        assert answer.finish_reason == "stop" and text.rstrip().endswith("</tool_call>")
    return answers


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True}], ids=["guessing", "ahead"])
def test_a_reply_goes_on_from_any_token_with_the_same_bits(tiny_model, expected, options):
    driver = Driver(tiny_model, **options)
    for each, whole in zip(CHATS, expected, strict=True):
        places = range(0, len(whole.token_ids), 5)
        resumed = [replace(each, output_token_ids=whole.token_ids[:at]) for at in places]
        answers = [driver.add(handle, again) for handle, again in enumerate(resumed)]
        for answer, again in zip(answers, resumed, strict=True):
            answer.token_ids += again.output_token_ids
        driver.finish()
        for answer, at in zip(answers, places, strict=True):
            assert (answer.token_ids, answer.logprobs) == (whole.token_ids, whole.logprobs[at:])


def test_offering_tools_changes_no_token_of_free_text(driver):
    offered = chat("hermes", "", max_tokens=40, temperature=1.5)
    [with_tools, without] = driver.alone_and_cold([offered, replace(offered, turn=None)])
    assert with_tools == without


def test_a_call_outlasts_its_core(tiny_model, expected):
    with LLMEngine(tiny_model, threads=1) as engine:
        [core] = engine.get_cores()
        os.kill(core.pid, signal.SIGSTOP)
        begun = expected[0].token_ids[:40]
        engine.add_request("a", replace(CHATS[0], output_token_ids=begun), None)
        os.kill(core.pid, signal.SIGKILL)
        while not (outputs := engine.step()) or not outputs[-1].finished:
            pass
    assert begun + outputs[-1].outputs[0].token_ids == expected[0].token_ids


def test_a_budget_needs_a_chat_and_a_format_has_limits(driver):
    with pytest.raises(InvalidRequestError, match=r"thinking_token_budget .* chat"):
        driver.add(0, request([9], thinking_token_budget=3))
    assert SamplingParams(thinking_token_budget=-1).thinking_token_budget is None
    for opening in ("«a»" * 9 + "b", "«a", " "):
        with pytest.raises(InvalidRequestError, match="turn"):
            ReplyFormat(thought=Thought(opening, "</think>"))
    with pytest.raises(InvalidRequestError, match="turn"):  # these two are matched as one
        ReplyFormat((CallFormat(opening="§§", head="§§", neck=":"),))
