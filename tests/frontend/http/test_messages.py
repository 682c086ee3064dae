"""/v1/messages through Anthropic's SDK, which here checks every answer against its own types."""

import json
from importlib import import_module
from typing import Literal

import pytest
from pydantic import BaseModel

from tests.frontend.batch.batches import Batch, line
from tests.frontend.http.servers import SLOW, Server, ask, say
from tests.processes import ROOT


@pytest.fixture(scope="module")
def anthropic():
    """It takes seconds to import, which every worker would pay as it collects."""
    return import_module("anthropic")


THINKING_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}[assistant] "
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Today's weather.", "input_schema": SCHEMA}
ADAPTIVE = {"type": "adaptive"}
HI = {"messages": ask("hi"), "max_tokens": 4}


def call(city):
    written = json.dumps({"name": "weather", "arguments": {"city": city}})
    return f"<tool_call>\n{written}\n</tool_call>"


@pytest.fixture(scope="module")
def thinker(fake_core):
    flags = "--chat-template", THINKING_TEMPLATE, "--api-key", "none", "--enable-admin-api"
    with Server.on(fake_core, *flags, "--max-body-bytes", 2**16) as server:
        yield server


def create(server, messages, **fields):
    """The message, which must be the same when the SDK puts it together from a stream."""
    fields = {"model": server.model, "max_tokens": 500, "messages": messages, **fields}
    whole = server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    assert essence(streamed) == essence(whole)
    return whole


def essence(message):
    blocks = [each.model_dump(exclude={"id"}, exclude_none=True) for each in message.content]
    ending = message.stop_reason, message.stop_sequence
    usage = message.usage
    return blocks, ending, prompt_tokens(usage), usage.output_tokens, usage.output_tokens_details


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens


def test_a_message_is_one_block_of_text(server):
    message = create(server, ask(say("héllo 🌍")))
    assert [(block.type, block.text) for block in message.content] == [("text", "héllo 🌍")]
    assert (message.stop_reason, message.stop_sequence) == ("end_turn", None)
    assert message.id.startswith("msg_") and message.model == "fake"


def test_a_conversation_gets_the_answer_that_it_gets_as_a_chat_completion(thinker):
    """The fake core's answer depends on every token of the prompt."""
    marked = {"cache_control": {"type": "ephemeral"}}
    past = [
        {"type": "thinking", "thinking": "Look it up.", "signature": ""},
        {"type": "text", "text": "One moment."},
        {"type": "tool_use", "id": "abcdefghi", "name": "weather", "input": {"city": "Oslo"}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "abcdefghi", "content": "Rain."},
        {"type": "text", "text": "And so?", **marked},
    ]
    ours = {
        "system": [{"type": "text", "text": "Be brief.", **marked}],
        "messages": [*ask("Oslo?"), {"role": "assistant", "content": past}, *ask(results)],
        "tools": [WEATHER | marked],
    }
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    theirs = [
        {"role": "system", "content": "Be brief."},
        *ask("Oslo?"),
        {"role": "assistant", "content": "One moment.", "reasoning_content": "Look it up."}
        | {"tool_calls": [{"id": "abcdefghi", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "Rain."},
        *ask("And so?"),
    ]
    described = {"name": "weather", "description": WEATHER["description"], "parameters": SCHEMA}
    expected = thinker.sdk.chat.completions.create(
        model="fake",
        messages=theirs,
        tools=[{"type": "function", "function": described}],
        reasoning_effort="none",
        max_tokens=12,
        seed=3,
    )
    message = create(thinker, **ours, max_tokens=12, extra_body={"seed": 3})
    assert message.content[0].text == expected.choices[0].message.content
    counted = thinker.anthropic.beta.messages.count_tokens(model="fake", **ours)
    assert counted.input_tokens == prompt_tokens(message.usage) == expected.usage.prompt_tokens


def test_a_thought_a_text_and_calls_are_blocks_in_order(thinker):
    reply = say(f"<think>Both.</think>Wait.\n{call('Oslo')}\n{call('Lima')}")
    message = create(thinker, ask(reply), tools=[WEATHER], thinking=ADAPTIVE)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Both.", "Wait.", "tool_use")
    assert [(each.name, each.input["city"]) for each in calls] == [
        ("weather", "Oslo"),
        ("weather", "Lima"),
    ]
    assert thought.signature and calls[0].id != calls[1].id
    assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens


def test_the_events_come_in_anthropics_order_and_arguments_as_they_are_written(thinker):
    reply = SLOW + say(f"<think>Hm.</think>{call('Llanfairpwllgwyngyll')}")
    fields = {"messages": ask(reply), "tools": [WEATHER], "thinking": ADAPTIVE}
    events = list(
        thinker.anthropic.beta.messages.create(model="fake", max_tokens=500, stream=True, **fields)
    )
    kinds = [
        each.delta.type if each.type == "content_block_delta" else each.type for each in events
    ]
    assert [kind for at, kind in enumerate(kinds) if kind not in kinds[at + 1 : at + 2]] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    counted = thinker.anthropic.messages.count_tokens(model="fake", **fields)
    assert prompt_tokens(events[0].message.usage) == counted.input_tokens


def test_a_thought_that_is_not_shown_still_reaches_the_next_prompt(thinker):
    def next_prompt(thinking):
        first = ask(say("<think>A long thought.</think>Yes."))
        message = create(thinker, first, thinking=thinking)
        messages = [*first, {"role": "assistant", "content": message.content}, *ask("Sure?")]
        counted = thinker.anthropic.messages.count_tokens(model="fake", messages=messages)
        return message.content[0].thinking, counted.input_tokens

    thought, length = next_prompt(ADAPTIVE)
    assert thought == "A long thought."
    assert next_prompt(ADAPTIVE | {"display": "omitted"}) == ("", length)


def test_a_deferred_tool_can_be_called_once_it_is_found_and_the_cache_is_kept(server):
    def turn(messages):
        tools = [{"name": "search", "input_schema": {}}, WEATHER | {"defer_loading": True}]
        fields = {"model": "fake", "max_tokens": 200, "messages": messages, "tools": tools}
        return server.anthropic.messages.create(**fields)

    question = ask("Find a tool. " * 20 + say('<tool_call>\n{"name": "search"}\n</tool_call>'))
    first = turn(question)
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": first.content[0].id, "content": found}
    second = turn([*question, first.to_param(), *ask([result]), *ask(say(call("Oslo")))])
    assert (second.content[0].name, second.content[0].input) == ("weather", {"city": "Oslo"})
    assert second.usage.cache_read_input_tokens > prompt_tokens(first.usage) - 16


def test_a_stop_sequence_ends_the_text_and_not_the_thought(thinker):
    reply = say("<think>a, b</think>c, d")
    message = create(thinker, ask(reply), thinking=ADAPTIVE, stop_sequences=["!", ", "])
    assert (message.content[0].thinking, message.content[1].text) == ("a, b", "c")
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", ", ")


def test_a_call_that_is_cut_short_is_not_offered_as_one_to_run(server):
    fields = {"model": "fake", "messages": ask(say(call("x" * 99))), "tools": [WEATHER]}
    message = server.anthropic.messages.create(max_tokens=80, **fields)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_a_last_message_of_the_assistants_is_continued(server):
    messages = [*ask("hi"), {"role": "assistant", "content": "the cat"}]
    expected = server.complete(prompt="[user] hi\n[assistant] the cat", max_tokens=8, seed=1).json
    message = create(server, messages, max_tokens=8, extra_body={"seed": 1})
    assert message.content[0].text == expected["choices"][0]["text"]


def test_cached_tokens_are_counted_apart_from_the_input(server):
    def usage(stream):
        fields = {"model": "fake", "max_tokens": 1, "messages": ask("cached " * 20)}
        answer = server.anthropic.messages.create(stream=stream, **fields)
        return list(answer)[0].message.usage if stream else answer.usage  # noqa: RUF015

    first, *later = usage(False), usage(False), usage(True)
    assert first.cache_read_input_tokens == 0
    for each in later:
        assert 0 < each.input_tokens <= 16 and prompt_tokens(each) == first.input_tokens


def test_no_tokens_at_all_only_warms_the_cache(server):
    message = create(server, ask("hi"), max_tokens=0)
    assert (message.content, message.stop_reason) == ([], "max_tokens")


def test_only_a_prompt_that_does_not_fit_is_refused_and_in_claude_codes_words(server):
    def length(text):
        return server.anthropic.messages.count_tokens(model="fake", messages=ask(text)).input_tokens

    message = create(server, ask("x" * 4050), max_tokens=20_000, extra_body={"seed": 1})
    assert message.stop_reason == "max_tokens"
    assert prompt_tokens(message.usage) + message.usage.output_tokens == 4096
    for text in ("x" * 4090, "x" * 100_000):
        reply = server.post("/v1/messages", HI | {"messages": ask(text), "stream": True})
        words = f"prompt is too long: {length(text)} tokens > 4095 maximum"
        assert (reply.status, reply.json["error"]["message"]) == (400, words)
    unread = server.post("/v1/messages", HI | {"messages": ask("x" * 300_000)})
    assert unread.json["error"]["message"].startswith("prompt is too long: ")


class Answer(BaseModel):
    capital: Literal["Paris", "Oslo"]


def test_a_schema_holds_a_real_model_to_it(tiny_server):
    fields = {"model": "tiny", "max_tokens": 100, "messages": ask("?")}
    schema = Answer.model_json_schema() | {"additionalProperties": False}
    shape = {"type": "json_schema", "schema": schema}
    for given in ({"output_config": {"format": shape}}, {"output_format": shape}):
        message = tiny_server.anthropic.messages.create(**fields, extra_body=given | {"seed": 1})
        assert Answer.model_validate_json(message.content[0].text)
    message = tiny_server.anthropic.messages.create(
        **fields | {"max_tokens": 200},
        tools=[WEATHER, {"name": "answer", "input_schema": schema, "strict": True}],
        tool_choice={"type": "tool", "name": "answer"},
        extra_body={"seed": 1},
    )
    [block] = message.content
    assert block.name == "answer" and Answer.model_validate(block.input)


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status", "kind"),
    [
        ("POST", "", HI, {"x-api-key": "wrong"}, 401, "authentication_error"),
        ("POST", "", HI, {"Origin": "https://other.example"}, 403, "permission_error"),
        ("POST", "", HI | {"model": "other"}, {}, 404, "not_found_error"),
        ("POST", "/batches", HI, {}, 404, "not_found_error"),
        ("GET", "", None, {}, 405, "invalid_request_error"),
        ("POST", "", b"", {"Content-Length": "99999"}, 413, "request_too_large"),
        ("POST", "", b"{", {}, 400, "invalid_request_error"),
        ("POST", "", {"messages": ask("hi")}, {}, 400, "invalid_request_error"),
        ("POST", "", HI | {"thinking": {"type": "enabled"}}, {}, 400, "invalid_request_error"),
        ("POST", "/count_tokens", {}, {}, 400, "invalid_request_error"),
        ("POST", "", HI | {"messages": ask("<|fail|>"), "stream": True}, {}, 500, "api_error"),
    ],
)
def test_errors_have_anthropics_shape(thinker, method, path, body, headers, status, kind):
    reply = thinker.request(method, f"/v1/messages{path}", body, {"x-api-key": "none"} | headers)
    assert (reply.status, reply.json["type"], reply.json["error"]["type"]) == (
        status,
        "error",
        kind,
    )
    assert reply.json["error"].keys() == {"type", "message"}


def test_an_answer_that_a_pause_cuts_off_ends_with_an_error_that_clients_retry(anthropic, thinker):
    key = {"x-api-key": "none"}
    fields = {"model": "fake", "max_tokens": 4000, "messages": ask(SLOW), "stream": True}
    with thinker.anthropic.messages.create(**fields) as stream:
        assert next(stream).type == "message_start"
        for path in ("/pause", "/resume"):
            assert thinker.post(path, b"", key).status == 200
        with pytest.raises(anthropic.APIStatusError) as raised:
            list(stream)
    assert raised.value.body["error"]["type"] == "overloaded_error"


def test_claude_codes_fields_are_taken_without_a_word_and_an_unknown_one_is_logged(server):
    usual = {
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    for _ in range(2):
        assert server.post("/v1/messages?beta=true", HI | usual | {"novelty": 1}).status == 200
    assert server.log.count("'novelty'") == 1
    assert not [name for name in usual if repr(name) in server.log]


def test_the_sdk_lists_the_model(server):
    [model] = server.anthropic.models.list()
    assert (model.id, model.display_name, model.max_input_tokens) == ("fake", "fake", 4096)
    assert server.anthropic.models.retrieve("fake") == model


def test_a_batch_file_has_messages_and_their_errors_and_is_resumed(anthropic, fake_core, tmp_path):
    batch = Batch(tmp_path, fake_core)
    spread = call("Oslo").replace('{"city"', '{\n"city"')
    good = {"messages": ask(say(spread)), "max_tokens": 200, "tools": [WEATHER]}
    batch.write([line("good", "/v1/messages", **good), line("bad", "/v1/messages", messages=[])])
    batch.run_here()
    bodies = {row["custom_id"]: row["response"]["body"] for row in batch.rows()}
    assert anthropic.types.Message(**bodies["good"]).content[0].input == {"city": "Oslo"}
    assert bodies["bad"]["type"] == "error"
    tally = batch.run_here()
    assert (tally.earlier, tally.failed) == (1, 1)


def test_a_real_model_stops_thinking_at_its_budget_and_answers(anthropic, tiny_core, tmp_path):
    batch = Batch(tmp_path, tiny_core)
    body = {"messages": ask("?"), "max_tokens": 40, "seed": 1, "ignore_eos": True}
    budget = {"type": "enabled", "budget_tokens": 6}
    batch.write([line(1, "/v1/messages", **body, thinking=budget)])
    opening = "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"
    batch.run_here(chat_template=THINKING_TEMPLATE + opening)
    message = anthropic.types.Message(**batch.rows()[0]["response"]["body"])
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert 6 <= message.usage.output_tokens_details.thinking_tokens <= 6 + len("</think>")


def test_the_manuals_example_runs(server, capsys):
    _, example = (ROOT / "docs/messages.md").read_text().split("```python\n")
    exec(example.partition("```")[0].replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out.strip()
