"""An answer that is called a success meets its schema, on every route."""

import pytest

from tests.frontend.http.servers import ask

NEVER_VALID = {"type": "string", "pattern": r"^a\bb$"}  # a grammar cannot follow \b


def holding(schema):
    closed = {"required": ["id"], "additionalProperties": False}
    return {"type": "object", "properties": {"id": schema}, **closed}


def as_format(schema):
    described = {"name": "answer", "schema": holding(schema)}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


def as_call(schema):
    tool = {"type": "function", "function": {"name": "Find", "parameters": holding(schema)}}
    return {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.parametrize("fields", [as_format, as_call])
def test_a_large_integer_is_exact_and_no_stop_cuts_it(tiny_server, fields):
    request = fields({"const": 1234567890123456789}) | {"stop": "5", "max_tokens": 200}
    [choice] = tiny_server.chat(messages=ask("a"), **request).json["choices"]
    message = choice["message"]
    text = message["content"] or message["tool_calls"][0]["function"]["arguments"]
    assert text.replace(" ", "") == '{"id":1234567890123456789}'


@pytest.mark.parametrize("fields", [as_format, as_call])
def test_an_invalid_output_is_an_error_streamed_or_not(tiny_server, fields):
    request = fields(NEVER_VALID) | {"messages": ask("a"), "max_tokens": 200}
    reply = tiny_server.chat(**request)
    assert (reply.status, reply.error["code"]) == (500, "generation_failed")
    assert "/id does not meet `pattern` at #/properties/id" in reply.error["message"]
    *chunks, last = tiny_server.chat(**request, stream=True).events
    assert last["error"] == reply.error
    assert not {chunk["choices"][0]["finish_reason"] for chunk in chunks} & {"stop", "tool_calls"}


def test_a_refusal_names_the_tool_the_keyword_and_its_place(tiny_server):
    request = as_call({"type": "str"})
    request["tools"][0]["function"]["strict"] = True
    reply = tiny_server.chat(messages=ask("a"), **request)
    assert (reply.status, reply.error["param"]) == (400, "tools")
    assert "`Find` has `type` at #/properties/id" in reply.error["message"]
