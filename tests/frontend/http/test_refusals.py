"""Bad requests are refused by name, in the dialect's shape, and harm nobody."""

import copy
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.bad_input import BAD_PARAMS, BAD_PROMPT_IDS
from tests.frontend.http.servers import ENDLESS, Server, ask, parse_events, say
from tests.processes import Core

CHAT = {"messages": ask("hi")}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
SURROGATE = "a\ud800"


def assert_refused(reply, param):
    assert (reply.status, reply.error["type"]) == (400, "invalid_request_error")
    assert reply.error["param"] == param
    assert param in reply.error["message"]


@pytest.mark.parametrize(("name", "value"), [*BAD_PARAMS, ("seed", 2**64), ("seed", 10**400)])
def test_a_bad_parameter_is_named(server, name, value):
    body = {"prompt": "a", "max_tokens": 16, "stream": True, name: value}
    assert_refused(server.complete(**body), name)


@pytest.mark.parametrize("prompt", [*BAD_PROMPT_IDS, "", [""], ["a", []], 7, [5, "a"], {"a": 1}])
def test_a_bad_prompt_is_named(server, prompt):
    assert_refused(server.complete(prompt=prompt), "prompt")


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": SURROGATE}, "prompt"),
        ({"stop": SURROGATE}, "stop"),
        ({"model": SURROGATE}, "model"),
        ({"cache_salt": SURROGATE}, "cache_salt"),
        ({"prompt": None}, "prompt"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"priority": 2**70}, "priority"),
        ({"stop_token_ids": [9] * 10_000, "n": 1000}, "prompt"),
        ({"prompt": ["a"] * 5, "n": 1000}, "prompt"),
        ({"prompt": [9] * 4000, "n": 100, "echo": True, "logprobs": 20}, "prompt"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "structured_outputs"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "a"}, "suffix"),
        ({"guided_json": {}}, "guided_json"),
        (CHAT, "messages"),
        ({"tools": [TOOL]}, "tools"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"dimensions": 8}, "dimensions"),
    ],
)
def test_a_bad_or_unsupported_completion_field_is_named(server, body, param):
    assert_refused(server.complete(**{"prompt": "a"} | body), param)


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "text": "a"}]}, "messages"),
        ({"messages": ask(SURROGATE)}, "messages"),
        ({"messages": ask([{"type": "image_url", "image_url": {"url": "data:,"}}])}, "messages"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"max_completion_tokens": -2}, "max_completion_tokens"),
        ({"tools": [TOOL | {"type": "custom"}]}, "tools[0].type"),
        ({"tools": [TOOL | {"x": math.nan}]}, "tools"),
        ({"tool_choice": "required"}, "tools"),
        ({"tool_choice": TOOL}, "tool_choice"),
        ({"prompt": "a"}, "prompt"),
        ({"detokenize": False}, "detokenize"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ],
)
def test_a_bad_or_unsupported_chat_field_is_named(server, body, param):
    assert_refused(server.chat(**CHAT | body), param)


def test_a_completion_takes_the_chat_fields_that_it_can_honour(server):
    idle = {"tools": [], "tool_choice": "auto", "chat_template_kwargs": {}}
    reply = server.complete(prompt="a", max_completion_tokens=3, **idle)
    assert reply.json["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize("tokens", [[-1], [512], [2**70]])
def test_detokenize_refuses_ids_outside_the_vocabulary(server, tokens):
    assert_refused(server.post("/detokenize", {"tokens": tokens}), "tokens")


@pytest.mark.parametrize("raw", [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"n": ' + b"9" * 9999 + b"}"])
def test_a_body_that_is_no_json_object_is_refused(server, raw):
    assert server.post("/v1/completions", raw).status == 400


@pytest.mark.parametrize(("depth", "status"), [(64, 200), (65, 400), (100_000, 400)])
def test_nesting_is_limited(server, depth, status):
    raw = b'{"prompt": "a", "metadata": ' + b"[" * depth + b"]" * depth + b"}"
    reply = server.post("/v1/completions", raw)
    assert reply.status == status
    assert status == 200 or "64" in reply.error["message"]


@pytest.mark.parametrize(
    ("body", "numbers"),
    [
        ({"prompt": [9] * 4097}, ["4097"]),
        ({"prompt": [9] * 4000, "max_tokens": 97}, ["4000", "97"]),
    ],
)
def test_a_context_overflow_reads_as_langchain_expects(server, body, numbers):
    error = server.complete(**body).error
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 4096")
    assert all(number in error["message"] for number in numbers)


@pytest.mark.parametrize("asked", [{}, {"min_tokens": 32_000}])
def test_a_chat_is_refused_for_its_prompt_and_never_for_its_max_tokens(server, asked):
    body = {"max_tokens": 32_000, **asked}
    reply = server.chat(messages=ask("x" * 4050), **body).json
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] == 4096
    assert server.chat(messages=ask("x" * 4090), **body).error["code"] == "context_length_exceeded"


def test_the_sdk_raises_its_own_errors(server):
    with pytest.raises(openai.NotFoundError, match="'fake'") as raised:
        server.sdk.chat.completions.create(model="gpt-4o", **CHAT)
    assert raised.value.code == "model_not_found"
    assert server.get("/v1/nothing").error["code"] == "no_route"
    wrong_method = server.get("/v1/completions")
    assert (wrong_method.status, wrong_method.headers["allow"]) == (405, "POST")


def test_an_unknown_field_is_ignored_and_logged_once_as_plain_text(server):
    for _ in range(2):
        body = {"prompt": "a", "odd\n\x1b[2J": 1, "user": "u", "best_of": 1}
        assert server.complete(**body).status == 200
    assert server.log.count(r"'odd\n\x1b[2J'") == 1
    assert "\x1b" not in server.log and "'user'" not in server.log


def test_a_request_that_fails_takes_only_its_own_siblings_with_it(server, fake_core):
    with server.stream(prompt="<|pause|>" + say("x" * 30), max_tokens=99) as bystander:
        reply = server.complete(prompt=[ENDLESS["prompt"], "<|fail|>"], max_tokens=4000)
        events = parse_events(bystander.read())
    assert (reply.status, reply.error["type"]) == (500, "server_error")
    assert "".join(event["choices"][0]["text"] for event in events) == "x" * 30
    fake_core.wait_until_idle()


def test_a_constrained_request_that_fails_blames_its_grammar(server):
    reply = server.complete(prompt="<|fail|>", response_format={"type": "json_object"})
    assert (reply.status, reply.error["param"]) == (400, "response_format")


def test_millions_of_lists_are_refused_unparsed(server):
    raw = b'{"prompt": [' + b"[]," * 2**21
    assert "opening brackets" in server.post("/v1/completions", raw).error["message"]


def test_odd_headers_and_paths_give_no_500(server):
    padded = {"Content-Length": "0" * 5000 + "15"}
    assert server.post("/tokenize", {"prompt": "a"}, padded).status in (200, 400)
    for path in ("/health/", "/%ff%00", "/v1/models/%ed%a0%80"):
        assert server.get(path).status == 404
        for odd in ({"Host": "["}, {"Origin": "ÿ"}):
            assert server.get(path, odd).status == 403


def test_a_body_over_the_limit_is_refused_unread(server):
    with server.connection() as connection:
        connection.putrequest("POST", "/v1/completions")
        connection.putheader("Content-Length", str(2**40))
        connection.endheaders()
        response = connection.getresponse()
        assert response.status == 413 and b"--max-body-bytes" in response.read()
    chunked = (b" " * 2**20 for _ in range(17))
    assert server.post("/tokenize", chunked).status == 413


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "word " * 2_000_000}),
        ("/v1/completions", {"prompt": [100] * 2_000_000}),
        ("/v1/chat/completions", {"messages": ask("word " * 2_000_000)}),
    ],
    ids=["text", "tokens", "chat"],
)
def test_a_stream_and_health_go_on_beside_a_10_mb_prompt(server, path, body):
    with server.stream(**ENDLESS) as stream, ThreadPoolExecutor(1) as pool:
        huge = pool.submit(server.post, path, body)
        while not huge.done():
            assert stream.readline() and server.get("/health").status == 200
        assert huge.result().error["code"] == "context_length_exceeded"
        assert b"error" not in stream.read(10_000)


SHARED = {
    "n": 2,
    "max_tokens": 3,
    "min_tokens": 1,
    "temperature": 0.5,
    "top_k": 5,
    "seed": 1,
    "stop": ["x"],
    "stop_token_ids": [9],
    "bad_words": ["cat"],
    "logit_bias": {"9": 1},
    "prompt_logprobs": 1,
    "skip_special_tokens": True,
    "stream": False,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "return_token_ids": True,
    "cache_salt": "s",
    "request_id": "r",
    "priority": 0,
    "model": "fake",
}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CONVERSATION = {
    "messages": [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": [{"type": "text", "text": "a"}], "tool_call_id": "a"},
        *ask(say('<tool_call>{"name":"f"}')),
    ],
    "tools": [TOOL],
    "tool_choice": "auto",
    "continue_final_message": False,
    "chat_template_kwargs": {"bos_token": "a"},
}
SHAPED = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}}}
SEEDS = [
    ("/v1/completions", SHARED | {"prompt": ["a", [7, 8]], "echo": True, "logprobs": 1}),
    ("/v1/completions", SHARED | {"prompt": "a", "structured_outputs": {"choice": ["a"]}}),
    ("/v1/chat/completions", SHARED | CONVERSATION | {"max_tokens": 30, "logprobs": True}),
    ("/v1/chat/completions", SHARED | CONVERSATION | SHAPED | {"tool_choice": TOOL}),
    ("/tokenize", CONVERSATION),
    ("/tokenize", {"prompt": "a", "add_special_tokens": True}),
    ("/detokenize", {"tokens": [7, 8]}),
]
ODD = [None, True, False, 0, 1, -1, 511, 2**63, 2**64, -(10**30), 0.5, 1e308, math.nan, math.inf]
ODD += ["", " ", "\0", "é🙂", SURROGATE, r'"\ud800"', "NaN", "[" * 2000, "{{ 1/0 }}", "required"]
ODD += [[], [[]], [None], [""], [1], [{}], {}, {"": None}, {"type": 1}, {"1": 1}, {SURROGATE: 1}]


def mutate(rng, value):
    """Change or remove one value, at any depth."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and rng.random() < 0.7:
        mutate(rng, value[key])
    elif rng.random() < 0.1:
        del value[key]
    else:
        value[key] = copy.deepcopy(rng.choice(ODD))


def test_no_input_gives_a_500(new_address):
    rng = random.Random(0)
    statuses = []
    # Its own server, since the log of unknown fields fills up. The short context bounds the work.
    with Core.fake(new_address(), max_model_len=512) as core, Server.on(core) as server:
        for _ in range(3000):
            path, body = copy.deepcopy(rng.choice(SEEDS))
            body["stream"] = rng.random() < 0.5
            for _ in range(rng.randint(1, 2)):
                mutate(rng, body)
            raw = bytearray(json.dumps(body).encode())
            if rng.random() < 0.1:
                raw[rng.randrange(len(raw))] = rng.randrange(256)
            reply = server.post(path, bytes(raw))
            statuses.append(reply.status)
            assert reply.status in (200, 400, 404), raw
            if reply.headers["content-type"] != "application/json":
                assert not any("error" in event for event in reply.events), raw
            elif reply.status != 200:
                assert reply.error["message"]
        core.wait_until_idle()
    assert min(statuses.count(200), statuses.count(400)) > 500
