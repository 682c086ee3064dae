"""/v1/responses through the SDK. Unless it is told what to say, the fake core answers with a hash
of its prompt, so equal answers here and from /v1/chat/completions mean equal prompts."""

import json
import re
from itertools import groupby
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.frontend.batch.batches import Batch, line
from tests.frontend.http.servers import Server, ask, say, strict_json
from tests.frontend.http.test_manual import example
from tests.processes import ROOT, Core
from tests.tiny_vision import data_url, random_image, write_tiny_smolvlm

TEMPLATE = """
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}[{{ m.role }} {{ m.tool_call_id }}]
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {%- if m.content is string %}{{ m.content }}
    {%- else %}{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}{% endif %}
    {%- for call in m.tool_calls or () %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}</s>
{%- endfor %}
{%- if add_generation_prompt %}[assistant ]{{ reasoning_effort }}{% endif %}"""

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "description": "Today's.", "parameters": CITY}
CLOCK = {"type": "function", "name": "clock"}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [CLOCK, PATCH]}

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Place(pydantic.BaseModel):
    city: str


class Pick(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, new_address):
    model = write_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with (
        Core.fake(new_address(), model=str(model), pause_seconds=0.001) as core,
        Server.on(core, "--chat-template", template) as server,
    ):
        yield server


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def create(server, **request):
    return server.sdk.responses.create(model=server.model, **request)


def parse_events(raw):
    *blocks, done, nothing = raw.split(b"\n\n")
    assert (done, nothing) == (b"data: [DONE]", b"")
    events = []
    for number, block in enumerate(blocks):
        name, data = block.split(b"\n")
        events.append(event := strict_json(data.removeprefix(b"data: ")))
        assert (name.decode(), number) == (f"event: {event['type']}", event["sequence_number"])
    return events


def stages(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(e["type"] for e in events)]


def both_ways(server, **body):
    """The whole response and the events, which must fit the SDK's types and agree."""

    def without_ids(response):
        output = [item | {"id": None, "call_id": None} for item in response["output"]]
        return output, response["status"], response["usage"]["output_tokens_details"]

    whole = server.post("/v1/responses", body).json
    Response.model_validate(whole)
    events = parse_events(server.post("/v1/responses", body | {"stream": True}).raw)
    for event in events:
        EVENT.validate_python(event)
    output = events[-1]["response"]["output"]
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = [e for e in events if "delta" in e and e["output_index"] == index]
        text = item["content"][0]["text"] if "content" in item else item.get("arguments")
        assert "".join(each["delta"] for each in deltas) == item.get("input", text)
        assert {each["item_id"] for each in deltas} == {item["id"]}
    return whole, events


def assert_same_prompt(server, request, **chat):
    response = create(server, **request, temperature=0, max_output_tokens=12)
    completion = server.sdk.chat.completions.create(
        model=server.model, **chat, temperature=0, max_tokens=12
    )
    assert response.usage.input_tokens == completion.usage.prompt_tokens
    assert response.output_text == completion.choices[0].message.content != ""


def test_a_thought_a_text_and_a_call_are_items_with_the_full_sequence_of_events(server):
    reply = "<think>Hmm.</think>Wait." + call("weather", city="Oslo")
    response, events = both_ways(server, input=say(reply), tools=[WEATHER])
    thought, message, called = response["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "Hmm."}]
    assert thought["summary"] == [{"type": "summary_text", "text": "Hmm."}]
    assert message["content"][0]["text"] == "Wait."
    assert (called["name"], json.loads(called["arguments"])) == ("weather", {"city": "Oslo"})
    assert stages(events) == [
        *("created", "in_progress", "output_item.added", "reasoning_summary_part.added"),
        *("reasoning_summary_text.delta", "reasoning_summary_text.done"),
        *("reasoning_summary_part.done", "output_item.done", "output_item.added"),
        *("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    usage = events[-1]["response"]["usage"]
    assert len("Hmm.") <= usage["output_tokens_details"]["reasoning_tokens"]
    assert usage["output_tokens_details"]["reasoning_tokens"] <= len("<think>Hmm.</think>")
    assert usage["input_tokens"] - 16 <= usage["input_tokens_details"]["cached_tokens"]
    assert usage["total_tokens"] == usage["input_tokens"] + len(reply) + 1


def test_the_sdk_accumulates_a_stream_and_parses_calls_and_text(server):
    asked = {"model": server.model, "tools": [openai.pydantic_function_tool(Place, name="go")]}
    two_calls = say(call("go", city="Oslo") + "\n" + call("go", city="Lima"))
    with server.sdk.responses.stream(input=two_calls, **asked) as stream:
        first = stream.get_final_response()
    assert [each.parsed_arguments.city for each in first.output] == ["Oslo", "Lima"]
    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": say('{"city": "Rome"}')}
        for each in first.output
    ]
    asked |= {"input": [*ask("Go."), *first.output, *results], "text_format": Place}
    assert server.sdk.responses.parse(**asked).output_parsed == Place(city="Rome")
    with server.sdk.responses.stream(**asked) as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == Place(city="Rome")
    assert snapshots[-1] == '{"city": "Rome"}'


def test_every_kind_of_item_gives_the_prompt_that_its_chat_message_does(server):
    image = data_url(random_image())
    arguments = '{"city": "Oslo"}'
    items = [
        {"role": "developer", "content": "Be brief."},
        {
            "type": "message",
            "role": "user",
            "content": [
                {"type": "input_image", "image_url": image, "detail": "auto"},
                {"type": "input_text", "text": "Here?"},
            ],
        },
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}], "id": None},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": arguments},
        {"type": "custom_tool_call", "call_id": "b", "name": "p", "namespace": "n", "input": '"é'},
        {"type": "function_call_output", "call_id": "a", "output": "Rain."},
        {
            "type": "custom_tool_call_output",
            "call_id": "b",
            "output": [{"type": "input_text", "text": "Done."}],
        },
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "So."}],
        },
        {"role": "assistant", "content": "It rains."},
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "And?"},
    ]
    calls = [
        {"id": "a", "function": {"name": "weather", "arguments": arguments}},
        {"id": "b", "function": {"name": "n__p", "arguments": json.dumps({"input": '"é'})}},
    ]
    parts = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": "Here?"}]
    messages = [
        {"role": "system", "content": "Help."},
        items[0],
        {"role": "user", "content": parts},
        {"role": "assistant", "reasoning_content": "Hmm.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Rain."},
        {"role": "tool", "tool_call_id": "b", "content": "Done."},
        {"role": "assistant", "reasoning_content": "So.", "content": "It rains."},
        *items[-2:],
    ]
    function = {name: WEATHER[name] for name in ("name", "description", "parameters")}
    assert_same_prompt(
        server,
        {
            "instructions": "Help.",
            "input": items,
            "tools": [WEATHER],
            "reasoning": {"effort": "low"},
        },
        messages=messages,
        tools=[{"type": "function", "function": function}],
        reasoning_effort="low",
    )


def test_a_custom_tools_input_streams_and_its_namespace_comes_back(server):
    text = 'say "é"\n\\😀'
    reply = "<|pause|>" + say(call("files__patch", input=text) + call("files__clock"))
    response, events = both_ways(server, input=reply, tools=[FILES])
    assert [(each["type"], each["namespace"], each["name"]) for each in response["output"]] == [
        ("custom_tool_call", "files", "patch"),
        ("function_call", "files", "clock"),
    ]
    assert response["output"][0]["input"] == text
    assert stages(events)[3:5] == ["custom_tool_call_input.delta", "custom_tool_call_input.done"]


def test_tools_may_come_as_an_input_item(server):
    items = [{"type": "additional_tools", "role": "developer", "tools": [PATCH]}]
    response = create(server, input=items + ask(say(call("patch", input="x"))))
    assert [(each.type, each.input) for each in response.output] == [("custom_tool_call", "x")]


def test_a_search_tool_is_left_out_and_the_response_and_the_log_say_so(server):
    response = create(server, input=say("hi"), tools=[{"type": "web_search"}, WEATHER])
    assert [tool.name for tool in response.tools] == ["weather"]
    assert "cannot run, 'web_search'" in server.log


@pytest.mark.parametrize("most", [30, 10**6])
def test_a_response_that_reaches_its_limit_or_the_contexts_is_incomplete(server, most):
    filler = "x" * 3980 if most > 30 else ""
    response, events = both_ways(server, input=filler + say("y" * 60), max_output_tokens=most)
    assert response["status"] == response["output"][0]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert events[-1]["type"] == "response.incomplete"
    assert response["usage"]["output_tokens"] == min(most, 4096 - response["usage"]["input_tokens"])


def test_logprobs_are_those_of_the_messages_text(server):
    reply = "<think>the cat é</think>the cat é" + call("clock")
    asked = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "tools": [CLOCK]}
    response, events = both_ways(server, input="<|pause|>" + say(reply), **asked)
    entries = response["output"][1]["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "the cat é"
    assert {len(entry["top_logprobs"]) for entry in entries} == {2}
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == entries


def test_a_response_is_continued_without_its_instructions(server):
    first = create(server, instructions="Old.", input="One.", temperature=0, max_output_tokens=4)
    *_, last = create(
        server, previous_response_id=first.id, input="Two.", max_output_tokens=4, stream=True
    )
    messages = [
        {"role": "system", "content": "New."},
        *ask("One."),
        {"role": "assistant", "content": first.output_text},
        *ask("Two."),
        {"role": "assistant", "content": last.response.output_text},
        *ask("Three."),
    ]
    request = {"instructions": "New.", "input": "Three."}
    continued = request | {"previous_response_id": last.response.id}
    assert_same_prompt(server, continued, messages=messages)
    listed = server.sdk.responses.input_items.list(last.response.id, order="asc", limit=2)
    items = list(listed)
    assert [item.content[0].text for item in items] == ["One.", first.output_text, "Two."]
    references = [{"id": item.id} for item in items]
    references.append({"type": "item_reference", "id": last.response.output[0].id})
    assert_same_prompt(server, request | {"input": references + ask("Three.")}, messages=messages)
    counted = server.sdk.responses.input_tokens.count(**continued).input_tokens
    assert counted == create(server, **continued, max_output_tokens=1).usage.input_tokens


def test_a_response_can_be_fetched_until_it_is_deleted_unless_it_was_not_stored(server):
    responses = server.sdk.responses
    kept = create(server, input=say("<think>a</think>b"), metadata={"k": "v"}, top_logprobs=1)
    assert responses.retrieve(kept.id) == kept and kept.store
    responses.delete(kept.id)
    for gone in (kept, create(server, input=say("b"), store=False)):
        for use in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                use(gone.id)
        with pytest.raises(openai.NotFoundError, match=gone.output[0].id):
            create(server, input=[{"id": gone.output[0].id}])
        with pytest.raises(openai.NotFoundError) as caught:
            create(server, input="a", previous_response_id=gone.id, stream=True)
        assert caught.value.code == "previous_response_not_found"


@pytest.mark.filterwarnings("ignore:Pydantic")  # the SDK's type for it has no user messages
def test_a_compaction_replaces_the_models_part_with_its_summary(server):
    history = [*ask("One."), {"role": "assistant", "content": say("In short.")}, *ask("Two.")]
    compacted = server.sdk.responses.compact(model=server.model, input=history)
    assert [item.type for item in compacted.output] == ["message", "message", "compaction"]
    summary = "The conversation so far was compacted. This is your summary of it:\n\nIn short."
    messages = [*ask("One."), *ask("Two."), *ask(summary)]
    assert_same_prompt(server, {"input": compacted.output}, messages=messages)
    cut = server.post("/v1/responses/compact", {"model": server.model, "input": "x" * 3700})
    assert cut.status == 400 and "summary was cut off" in cut.error["message"]
    with pytest.raises(openai.InternalServerError, match="did not answer with a summary"):
        called = say("Wait." + call("clock"))
        server.sdk.responses.compact(model=server.model, input=called, tools=[CLOCK])


def test_a_real_core_holds_calls_and_text_to_what_was_asked(tiny_server):
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": '[0-9]{3}"'}}
    tools = [WEATHER, digits, openai.pydantic_function_tool(Pick, name="pick")]
    asked = {"model": "tiny", "input": "hello", "temperature": 0, "parallel_tool_calls": False}
    parse = tiny_server.sdk.responses.parse
    [custom] = parse(**asked, tools=tools, tool_choice={"type": "custom", "name": "patch"}).output
    assert re.fullmatch('[0-9]{3}"', custom.input)
    only = {"type": "allowed_tools", "mode": "required", "tools": [CLOCK | {"name": "pick"}]}
    [picked] = parse(**asked, tools=tools, tool_choice=only).output
    assert isinstance(picked.parsed_arguments, Pick)
    assert isinstance(parse(**asked, text_format=Pick).output_parsed, Pick)


def test_the_manuals_example_runs(server, capsys):
    page = (ROOT / "docs/responses.md").read_text()
    exec(example(page, "python").replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out.startswith("incomplete ")


def message_of(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [1]}, "input[0]"),
        ({"input": [{"id": "a"}] * (2**15 + 1)}, "input"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role"),
        ({"input": [{"type": ["web_search_call"]}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input"),
        (
            {"input": [{"type": "compaction", "encrypted_content": "gA"}]},
            "input[0].encrypted_content",
        ),
        ({"input": message_of({"type": "input_file"})}, "input[0].content[0].type"),
        ({"input": message_of({"type": "input_image"})}, "input[0].content[0].image_url"),
        ({"input": message_of({"type": "input_image", "image_url": "data:,"})}, "input"),
        ({"tools": [{"type": "code_interpreter"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": CLOCK}]}, "tools[0].name"),
        ({"tools": [FILES | {"tools": [FILES]}]}, "tools[0].tools[0].type"),
        ({"tools": [CLOCK, CLOCK]}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"input": "<|fail|>", "text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 1000}, "top_logprobs"),
        ({"temperature": -1}, "temperature"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"n": 2}, "n"),
    ],
)
def test_a_refusal_names_its_field(server, body, param):
    reply = server.post("/v1/responses", {"input": "a", "stream": True} | body)
    assert (reply.status, reply.error["param"]) == (400, param)


def test_a_prompt_beyond_the_context_has_the_code_that_codex_looks_for(server):
    with pytest.raises(openai.BadRequestError) as caught:
        create(server, input="x" * 5000, stream=True, truncation="auto")
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")


def test_a_batch_answers_and_stores_nothing(tmp_path, fake_core):
    batch = Batch(tmp_path, fake_core)
    continued = line("b", "/v1/responses", input="a", previous_response_id="resp_1")
    batch.write([line("a", "/v1/responses", input=say("hi")), continued])
    assert batch.run_here().answered == 1
    answered, refused = (
        row["response"] for row in sorted(batch.rows(), key=lambda r: r["custom_id"])
    )
    response = Response.model_validate(answered["body"])
    assert (response.output_text, response.store, refused["status_code"]) == ("hi", False, 404)
    assert batch.run_here().earlier == 1
