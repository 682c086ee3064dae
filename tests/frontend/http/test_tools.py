"""Tool calls, reasoning and structured output through the SDK."""

import contextlib
import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.frontend.http.servers import Server, ask, say
from tests.processes import Core
from tests.tiny_tokenizers import byte_level, write_tokenizer

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% for call in m.tool_calls %}"
    "CALL{% endfor %}{% endfor %}"
)


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]


class Trip(pydantic.BaseModel):
    start: Place
    end: Place | None
    by_train: bool


WEATHER = openai.pydantic_function_tool(Place, name="weather")
TRIP = openai.pydantic_function_tool(Trip, name="trip")
CLOCK = {"type": "function", "function": {"name": 'the "clock"'}}


@contextlib.contextmanager
def serving(folder, address, template, tokenizer=None, flags=()):
    write_tokenizer(folder, tokenizer, chat_template=template)
    with (
        Core.fake(address, model=str(folder), pause_seconds=0.001) as core,
        Server.on(core, *flags) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, new_address):
    call = "<tool_call>{{ call.function | tojson }}</tool_call>"
    template = TEMPLATE.replace("CALL", call) + "{% if thinks %}<think>\n{% endif %}"
    with serving(tmp_path_factory.mktemp("qwen"), new_address(), template) as server:
        yield server


def both_ways(server, **request):
    """The unstreamed choices, once the SDK's accumulator has made the same of a stream."""

    def summary(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        reasoning = [
            getattr(choice.message, name, None) for name in ("reasoning", "reasoning_content")
        ]
        assert reasoning[0] == reasoning[1]
        ids = [call.id for call in choice.message.tool_calls or ()]
        assert len(set(ids)) == len(ids) and all(re.fullmatch(r"[A-Za-z0-9]{9}", i) for i in ids)
        return reasoning[0], choice.message.content or None, calls, choice.finish_reason

    request |= {"model": server.model, "seed": 5}
    whole = server.sdk.chat.completions.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.sdk.chat.completions.create(**request, stream=True):
        assert chunk.choices[0].delta.tool_calls != []
        state.handle_chunk(chunk)
    expected = list(map(summary, whole.choices))
    assert list(map(summary, state.current_completion_snapshot.choices)) == expected
    return expected


def hermes(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def slowly(text):
    return ask("<|pause|>" + say(text))


PARIS, OSLO = ("weather", '{"city": "Paris"}'), ("weather", '{"city": "Oslo"}')


def test_reasoning_text_and_calls_are_told_apart(qwen):
    reply = f"<think>\nHm.\n</think>\n\nLet me see.\n{hermes('Paris')}\n{hermes('Oslo')}"
    assert both_ways(qwen, messages=slowly(reply), tools=[WEATHER]) == [
        ("Hm.", "Let me see.", [PARIS, OSLO], "tool_calls")
    ]


def test_the_sdk_parses_a_streamed_call_into_its_model(qwen):
    request = {"model": qwen.model, "messages": slowly(hermes("Oslo")), "tools": [WEATHER]}
    with qwen.sdk.chat.completions.stream(**request) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == Place(city="Oslo")
    assert qwen.sdk.chat.completions.parse(**request).choices[0].message.content is None


def test_reasoning_that_the_template_opened_is_reasoning_and_can_be_left_out(qwen):
    extra = {"chat_template_kwargs": {"thinks": True}}
    request = {"messages": slowly("Hm.</think>Yes.")}
    assert both_ways(qwen, **request, extra_body=extra) == [("Hm.", "Yes.", [], "stop")]
    extra["include_reasoning"] = False
    assert both_ways(qwen, **request, extra_body=extra) == [(None, "Yes.", [], "stop")]


def test_a_call_that_is_cut_short_is_text_before_its_name_and_unfinished_after(qwen):
    request = {"messages": slowly(hermes("Paris")), "tools": [WEATHER]}
    assert both_ways(qwen, **request, max_tokens=25) == [(None, hermes("")[:25], [], "length")]
    [choice] = both_ways(qwen, **request, max_tokens=57)
    assert choice == (None, None, [("weather", '{"city": "Pa')], "length")


def test_calls_can_be_limited_to_one_or_none(qwen):
    request = {"messages": slowly(hermes("Paris") + hermes("Oslo")), "tools": [WEATHER]}
    assert both_ways(qwen, **request, parallel_tool_calls=False)[0][2] == [PARIS]
    assert both_ways(qwen, **request, tool_choice="none")[0][2:] == ([], "stop")


def test_a_stop_token_leaves_a_call_whole(qwen):
    stops = {"stop_token_ids": byte_level().encode("O", add_special_tokens=False).ids}
    request = {"messages": slowly(f"{hermes('Oslo')}So. One more"), "tools": [WEATHER]}
    assert both_ways(qwen, **request, extra_body=stops) == [(None, "So.", [OSLO], "tool_calls")]


def test_a_stop_string_leaves_a_thought_and_a_call_whole(qwen):
    reply = f"Hm.\nSo.</think>\n{hermes('Oslo')}\nOne\nTwo"
    request = {"messages": slowly(reply), "tools": [WEATHER], "stop": "\n"}
    extra = {"chat_template_kwargs": {"thinks": True}}
    assert both_ways(qwen, **request, extra_body=extra) == [
        ("Hm.\nSo.", "One", [OSLO], "tool_calls")
    ]


def test_the_tokens_of_a_thought_are_in_the_usage(qwen):
    ids = byte_level().encode("abc</think>", add_special_tokens=False).ids
    usage = qwen.chat(messages=ask(say("<think>abc</think>def")), n=2).json["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 2 * len(ids)}


def history():
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": PARIS[1]}}
    return [
        {"role": "user", "content": "Rain?", "tool_calls": []},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Dry."},
    ]


def rendered(server, **body):
    return server.post("/detokenize", server.post("/tokenize", body).json).json["prompt"]


def test_a_template_gets_the_tools_as_sent_and_past_arguments_parsed(qwen):
    call = hermes("Paris").replace("\n", "")
    assert rendered(qwen, messages=history(), tools=[WEATHER]) == (
        f"{json.dumps([WEATHER])}[user] Rain?[assistant] {call}[tool] Dry."
    )


def test_a_template_that_ignores_tools_has_them_spelled_out(server):
    prompt = rendered(server, messages=history(), tools=[WEATHER])
    assert json.dumps(WEATHER) in prompt
    assert (
        f"[assistant] {hermes('Paris')}\n[user] <tool_response>\nDry.\n</tool_response>" in prompt
    )
    request = {"messages": ask(say(hermes("Oslo"))), "tools": [WEATHER]}
    assert both_ways(server, **request) == [(None, None, [OSLO], "tool_calls")]


def test_markers_that_are_special_tokens_are_read_and_other_specials_stay_hidden(
    tmp_path, new_address
):
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["[TOOL_CALLS]", "[ARGS]"])
    call = "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
    template = TEMPLATE.replace("CALL", call)
    flags = ["--allow-control-tokens"]  # the fake core repeats the ids that it is given
    with serving(tmp_path, new_address(), template, tokenizer, flags) as server:
        reply = f"Well<s>.[TOOL_CALLS]weather[ARGS]{PARIS[1]}[TOOL_CALLS]weather[ARGS]{OSLO[1]}"
        assert both_ways(server, messages=slowly(reply), tools=[WEATHER]) == [
            (None, "Well.", [PARIS, OSLO], "tool_calls")
        ]


def test_required_makes_even_a_random_model_call_validly(tiny_server):
    schemas = {"weather": Place, "trip": Trip}
    request = {"messages": ask("hi"), "tools": [WEATHER, TRIP, CLOCK], "tool_choice": "required"}
    choices = both_ways(tiny_server, **request, n=12)
    finished = [calls for _, _, calls, reason in choices if reason == "tool_calls"]
    assert len(finished) >= 10 and max(map(len, finished)) > 1
    names = set()
    for name, arguments in (call for calls in finished for call in calls):
        names.add(name)
        if name in schemas:
            schemas[name].model_validate_json(arguments)
        else:
            assert arguments == "{}"
    assert names == {"weather", "trip", 'the "clock"'}


def test_a_named_tool_is_called_once(tiny_server):
    choice = {"type": "function", "function": {"name": "trip"}}
    request = {"messages": ask("hi"), "tools": [WEATHER, TRIP], "tool_choice": choice}
    for _, content, [(name, arguments)], reason in both_ways(tiny_server, **request, n=4):
        assert (content, name, reason) == (None, "trip", "tool_calls")
        Trip.model_validate_json(arguments)


def test_allowed_tools_are_the_only_ones_called_and_all_are_shown(tiny_server, qwen):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "trip"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    request = {"messages": ask("hi"), "tools": [WEATHER, TRIP], "tool_choice": choice}
    choices = both_ways(tiny_server, **request, n=6, parallel_tool_calls=False)
    assert {name for _, _, calls, _ in choices for name, _ in calls} == {"trip"}
    assert "weather" in rendered(qwen, **request)
    reply = qwen.chat(**request | {"tools": [WEATHER]})
    assert (reply.status, reply.error["param"]) == (400, "tool_choice")


def test_tools_beside_a_format_give_a_call_or_the_format(tiny_server):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": list("abc")}}}
    request = {"messages": ask("hi"), "tools": [WEATHER], "response_format": shape}
    choices = both_ways(tiny_server, **request, n=32, parallel_tool_calls=False)
    for _, content, calls, reason in choices:
        if reason == "stop":
            assert content in ('"a"', '"b"', '"c"') and not calls
        else:
            [(_, arguments)] = calls
            assert content is None and Place.model_validate_json(arguments)
    assert {reason for *_, reason in choices} == {"stop", "tool_calls"}


def test_a_model_that_may_call_or_answer_is_told_the_answers_schema_in_every_api(qwen):
    schema, tool = {"title": "Verdict"}, {"type": "function", "name": "f"}
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    request = {"messages": ask("hi"), "response_format": shape}
    assert "Verdict" not in rendered(qwen, **request)
    assert "Verdict" not in rendered(qwen, **request, tools=[CLOCK], tool_choice="required")
    assert f"{json.dumps(schema)}[user] hi" in rendered(qwen, **request, tools=[CLOCK])

    shape = {"format": {"type": "json_schema", "schema": schema}}
    for path, request, field in (
        ("/v1/responses/input_tokens", {"input": "hi", "tools": [tool]}, "text"),
        (
            "/v1/messages/count_tokens",
            {"messages": ask("hi"), "tools": [{"name": "f", "input_schema": {}}]},
            "output_config",
        ),
    ):
        told, untold = (qwen.post(path, request | more).json for more in ({field: shape}, {}))
        assert told["input_tokens"] > untold["input_tokens"]


def test_the_sdk_parses_every_sample_into_its_model(tiny_server):
    request = {"model": "tiny", "messages": ask("hi"), "response_format": Trip, "n": 3}
    with tiny_server.sdk.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for choice in tiny_server.sdk.chat.completions.parse(**request).choices + streamed.choices:
        assert isinstance(choice.message.parsed, Trip)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}-[a-c]"}, r"[0-9]{3}-[a-c]"),
        ({"choice": ["yes", "no"], "regex": None}, "yes|no"),
        ({"grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
        ({"json": {"type": "boolean"}}, "true|false"),
        ({"json": '{"const": 7}'}, "7"),
    ],
)
def test_structured_outputs_shape_a_completion(tiny_server, constraint, pattern):
    answer = tiny_server.complete(prompt="a", structured_outputs=constraint, n=3)
    assert all(re.fullmatch(pattern, choice["text"]) for choice in answer.json["choices"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_does_not_compile_is_a_400_even_when_streamed(tiny_server, stream):
    reply = tiny_server.complete(prompt="a", structured_outputs={"regex": "("}, stream=stream)
    assert (reply.status, reply.error["param"]) == (400, "structured_outputs")
    broken = {"function": {"name": "f", "parameters": {"$ref": "#/nowhere"}, "strict": True}}
    reply = tiny_server.chat(
        messages=ask("a"), tools=[broken], tool_choice="required", stream=stream
    )
    assert (reply.status, reply.error["param"]) == (400, "tools")
    assert "nowhere" in reply.error["message"]
    shape = {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}
    reply = tiny_server.chat(messages=ask("a"), response_format=shape, stream=stream)
    assert (reply.status, reply.error["param"]) == (400, "response_format")


def test_a_real_model_chats_and_keeps_to_a_shape(real_server):
    def create(question, **request):
        request |= {"model": real_server.model, "temperature": 0, "max_tokens": 60}
        answer = real_server.sdk.chat.completions.create(messages=ask(question), **request)
        return answer.choices[0].message

    assert "Paris" in create("What is the capital of France?").content
    as_json = create("Give France's capital as JSON.", response_format={"type": "json_object"})
    assert isinstance(json.loads(as_json.content), dict)
    [call] = create(
        "Is it raining in Oslo?", tools=[WEATHER], tool_choice="required", parallel_tool_calls=False
    ).tool_calls
    jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])
