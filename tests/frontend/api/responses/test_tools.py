import re

import pytest

from engine_core.frontend.api.responses.tools import Toolset

A, B = ({"type": "function", "name": name} for name in "ab")
C = {"type": "custom", "name": "c"}
GROUP = {"type": "namespace", "name": "mcp__git__", "description": "For git.", "tools": [A, C]}


def allowed(*tools, **mode):
    return {"type": "allowed_tools", "tools": list(tools), **mode}


@pytest.mark.parametrize(
    ("choice", "mode", "names", "single"),
    [
        ("none", "none", None, False),
        ("auto", "auto", None, False),
        ("required", "required", None, False),
        (B, "required", ["b"], True),
        (C | {"namespace": GROUP["name"]}, "required", ["mcp__git__c"], True),
        (allowed(A, A, {"type": "web_search"}), "auto", ["a"], False),
        (allowed(B, C, mode="required"), "required", ["b", "c"], False),
        (allowed(), "none", None, False),
    ],
)
def test_each_form_of_tool_choice(choice, mode, names, single):
    chosen = Toolset([A, B, C, GROUP]).choose(choice)
    assert chosen.mode == mode and chosen.single == single
    assert (chosen.tools and [tool.name for tool in chosen.tools]) == names


def test_the_model_is_told_of_a_namespace_and_a_grammar_once():
    lark = C | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: WORD"}}
    shown = repr([tool.definition for tool in Toolset([lark, GROUP]).shown])
    assert shown.count("For git.") == shown.count("start: WORD") == 1


def test_a_regex_holds_a_custom_tools_whole_input():
    regex = C | {"format": {"type": "grammar", "syntax": "regex", "definition": "a|b+"}}
    [tool] = Toolset([regex]).shown
    pattern = tool.parameters["properties"]["input"]["pattern"]
    assert [text for text in ("a", "bb", "ax", "xb") if re.search(pattern, text)] == ["a", "bb"]


def test_strict_reaches_the_chat():
    assert [tool.strict for tool in Toolset([A | {"strict": True}, B]).shown] == [True, False]
