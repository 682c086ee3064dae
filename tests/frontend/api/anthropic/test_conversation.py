"""What a Messages request becomes, with no model."""

import pytest

from engine_core.frontend.api.anthropic.conversation import read_chat, signature
from engine_core.frontend.api.anthropic.requests import MessagesPrompt, read_request
from engine_core.frontend.chat.conversation import plain_messages
from engine_core.proto.errors import InvalidRequestError

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}
CALL = {"type": "tool_use", "id": "t1", "name": "a", "input": {}}


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def system(*blocks, **fields):
    return {"role": "system", "content": list(blocks), **fields}


def result(*blocks, **fields):
    return {"type": "tool_result", "tool_use_id": "t1", "content": list(blocks), **fields}


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}, **fields}


def chat_of(*messages, **body):
    body = {"messages": list(messages) or [user(text("hi"))], **body}
    return read_chat(read_request(body, MessagesPrompt), takes_images=False)


def said(*messages, **body):
    plain = plain_messages(chat_of(*messages, **body).messages)
    return [(message["role"], message["content"]) for message in plain]


def names(tools):
    return [each.name for each in tools]


@pytest.mark.parametrize(
    "given",
    [
        [text("x-anthropic-billing-header: cc_version=2.1.358.f38;"), text("Be brief.")],
        "x-anthropic-billing-header: cch=1;\nBe brief.",
    ],
)
def test_the_billing_line_stays_out_of_the_prompt(given):
    assert said(system=given) == [("system", "Be brief."), ("user", "hi")]


def test_a_later_system_message_stays_in_its_place_until_it_is_cleared():
    passing = system(text("now"), clear_at="next_user_message")
    first = [user(text("a")), system(text("always")), passing]
    assert said(*first) == [("user", "a"), ("system", "always\nnow")]
    assert said(*first, assistant(text("b")), user(text("c"))) == [
        ("user", "a"),
        ("system", "always"),
        ("assistant", "b"),
        ("user", "c"),
    ]


@pytest.mark.parametrize("failed", [{"is_error": True}, {"status": "failed"}])
def test_a_turn_may_be_split_and_its_results_follow_the_calls(failed):
    turns = (
        assistant(text("b")),
        assistant(CALL),
        user(text("c")),
        user(result(text("d"), **failed)),
    )
    assert said(user(text("a")), *turns)[1:] == [
        ("assistant", "b"),
        ("tool", "The tool call failed.\nd"),
        ("user", "c"),
    ]


def test_documents_and_search_results_are_read_with_what_describes_them():
    plain = {"type": "text", "media_type": "text/plain", "data": "one"}
    blocks = (
        {"type": "document", "source": plain, "title": "T", "context": "C"},
        {"type": "document", "source": {"type": "content", "content": [text("two")]}},
        {"type": "search_result", "source": "S", "title": "U", "content": [text("three")]},
    )
    [(_, content)] = said(user(*blocks))
    assert content.split("\n") == [
        *("<document>", "Title: T", "Context: C", "one", "</document>"),
        *("<document>", "two", "</document>"),
        *("<document>", "Title: U", "Source: S", "three", "</document>"),
    ]


@pytest.mark.parametrize(("block", "what"), [(IMAGE, "an image"), (PDF, "a PDF")])
def test_what_the_model_cannot_read_is_refused_or_if_a_tool_sent_it_noted(block, what):
    with pytest.raises(InvalidRequestError, match=f"{what}.*cannot read"):
        said(user(block))
    *_, (_, content) = said(user(text("a")), assistant(CALL), user(result(text("b"), block)))
    assert content.startswith(f"b\n[The tool returned {what}")


@pytest.mark.parametrize(
    ("block", "thought"),
    [
        ({"type": "thinking", "thinking": "shown", "signature": "another server's"}, "shown"),
        ({"type": "thinking", "thinking": "", "signature": signature("hidden é")}, "hidden é"),
        ({"type": "thinking", "thinking": "", "signature": signature("") + "/w=="}, None),
        ({"type": "thinking", "thinking": "", "signature": "ZW5jcnlwdGVk"}, None),
        ({"type": "redacted_thinking", "data": "ZW5jcnlwdGVk"}, None),
    ],
)
def test_a_thought_comes_back_if_it_can_be_read(block, thought):
    chat = chat_of(user(text("a")), assistant(block, text("b")), user(text("c")))
    assert chat.messages[1].get("reasoning_content") == thought


@pytest.mark.parametrize(
    ("thinking", "effort", "expected"),
    [
        (None, None, "none"),
        (None, "low", "low"),
        ("disabled", "high", "none"),
        ("adaptive", None, "medium"),
        ("adaptive", "max", "high"),
    ],
)
def test_the_model_thinks_only_if_it_is_asked_to(thinking, effort, expected):
    body = {"thinking": thinking and {"type": thinking}, "output_config": {"effort": effort}}
    assert chat_of(**body).reasoning_effort == expected


@pytest.mark.parametrize(
    ("choice", "shown", "callable_tools", "must_call", "several_calls"),
    [
        ({"type": "auto"}, ["a", "b"], ["a", "b"], False, True),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["a", "b"], ["a", "b"], False, False),
        ({"type": "any"}, ["a", "b"], ["a", "b"], True, True),
        ({"type": "tool", "name": "b"}, ["a", "b"], ["b"], True, False),
        ({"type": "none"}, [], [], False, True),
    ],
)
def test_tool_choice(choice, shown, callable_tools, must_call, several_calls):
    chat = chat_of(tools=[tool("a"), tool("b")], tool_choice=choice)
    assert names(chat.tools) == shown
    assert names(chat.callable_tools) == callable_tools
    assert (chat.must_call, chat.several_calls) == (must_call, several_calls)


def test_a_tool_keeps_its_strictness_and_its_examples():
    given = tool("a", description="Adds.", strict=True, input_examples=[{"x": "é"}])
    [read] = chat_of(tools=[given]).tools
    assert read.strict
    assert read.definition["function"]["description"] == 'Adds.\nExample input: {"x": "é"}'


def test_a_conversation_loads_and_removes_tools_and_leaves_their_list_as_it_is():
    def after(*messages):
        tools = [tool("late", defer_loading=True, description="Tardy."), tool("a")]
        chat = chat_of(user(text("hi")), *messages, tools=tools)
        assert names(chat.tools) == ["a"]
        return names(chat.callable_tools), str(chat.messages).count("Tardy.")

    def change(kind, **about):
        return system({"type": kind, "tool": {"type": "tool_reference", **about}})

    found = assistant(CALL), user(result({"type": "tool_reference", "tool_name": "late"}))
    added = change("tool_addition", name="late")
    assert after() == (["a"], 0)
    assert after(*found) == after(added) == after(*found, added) == (["a", "late"], 1)
    assert after(*found, change("tool_removal", name="a")) == (["late"], 1)
    inline = tool("new", description="Tardy.")
    assert after(change("tool_addition", type="tool_definition", definition=inline)) == (
        ["a", "new"],
        1,
    )


def test_a_last_message_of_the_assistants_is_continued_unless_it_is_empty():
    assert chat_of(user(text("a")), assistant(text("b"))).continue_final_message
    empty = chat_of(user(text("a")), {"role": "assistant", "content": ""})
    assert len(empty.messages) == 1 and not empty.continue_final_message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": []}, "Bad messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, r"messages\[0\].role"),
        ({"messages": [user(CALL)]}, r"content\[0\].type.*'tool_use'.*as text"),
        ({"messages": [assistant({"type": "server_tool_use"})]}, "server_tool_use"),
        ({"messages": [user(text("a")), assistant(CALL)]}, "tool_result"),
        ({"messages": [user(PDF | {"citations": {"enabled": True}})]}, "citations"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_2025"),
        ({"tools": [{"name": "a"}]}, "input_schema"),
        ({"tools": [tool("a"), tool("a")]}, r"tools\[1\].name"),
        ({"tool_choice": {"type": "any"}}, "no tools"),
        ({"tools": [tool("a")], "tool_choice": {"type": "tool", "name": "b"}}, "tool_choice.name"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "in the client"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget"),
        ({"n": 2}, "n is not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, words):
    with pytest.raises(InvalidRequestError, match=words):
        chat_of(**body)
