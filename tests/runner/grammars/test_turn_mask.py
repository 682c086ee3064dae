"""What a core allows in a chat's reply: all that the template writes, and only valid calls."""

import json
import random

import jsonschema
import pytest

from engine_core import InvalidRequestError, RequestFailedError
from engine_core import StructuredOutputsParams as Shape
from engine_core.runner.grammars import lanes
from engine_core.runner.grammars.cache import Grammars
from tests.frontend.chat.call_templates import FORMATS, UNMARKED
from tests.frontend.chat.test_reader import ARGUMENTS, TOOLS, F
from tests.frontend.chat.turns import QUESTION, Core, model, tokenizer, tool
from tests.tiny_tokenizers import EOS, tokenizer_files

STOP = {"type": "object", "properties": {"at": {"enum": ["A", "it's"]}}, "required": ["at"]}
TRIP = tool(
    "trip",
    required=["code", "seats"],
    code={"type": "string", "pattern": "^[A-C]{2}\\n?$"},
    seats={"type": "integer", "minimum": 1, "maximum": 300},
    note={"type": "string", "minLength": 1, "maxLength": 3},
    mode={"enum": ["rail", "a b", 7, None]},
    stops={"type": "array", "items": STOP | {"additionalProperties": False}, "maxItems": 2},
    fast={"type": "boolean"},
)
PING = tool("trip_ping")
SCHEMAS = {each.name: each.parameters | {"additionalProperties": False} for each in (TRIP, PING)}
ANSWER = {"structured_outputs": Shape(json={"type": "array", "maxItems": 0})}
UNDECLARED = '{"name": "g", "arguments": {}}'
INDENTED = json.dumps({"name": "f", "arguments": {"x": "one"}}, indent=4)

both_tokenizers = pytest.mark.parametrize("tags_are_tokens", [True, False])


def ramble(core, rng):
    """Write at random, for as long as there is a mask."""
    for _ in range(2000):
        if (allowed := core.allowed()) is None:
            return
        if EOS in allowed and rng.random() < 0.5:
            return core.check()
        core.output.append(rng.choice([each for each in allowed if each != EOS] or allowed))
        if core.output[-1] == EOS:
            return core.output.pop()
    raise AssertionError("It does not end.")


def valid_calls(turn, core):
    _, text, calls = turn.read(core.output)
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])
    assert not text.strip()
    return calls


@both_tokenizers
@pytest.mark.parametrize("name", FORMATS)
def test_all_that_a_template_writes_is_allowed_in_any_order(name, tags_are_tokens):
    chats = model(name, tags_are_tokens)
    arguments = dict(reversed(ARGUMENTS.items())) | {"text": 'a "b"\n<i>é😀 {', "new": "x"}
    calls = [("save_note", arguments), ("save", {}), ("f", {"x": 1})]
    thought = "Hm <tool_call>." if FORMATS[name].thought else ""
    for must_call in (False, True):
        text = "" if must_call or name in UNMARKED else "Let me see."
        turn = chats.turn(tools=TOOLS, must_call=must_call)
        core, reply = turn.core(), chats.written(thought, text, calls)
        assert core.write([*turn.encode(reply), EOS]), chats.tokenizer.decode(core.output)
        core.check()


@pytest.mark.parametrize("name", FORMATS)
def test_free_text_has_no_mask(name):
    chats = model(name)
    turn = chats.turn(tools=TOOLS)
    core, thought = turn.core(), "So." if FORMATS[name].thought else ""
    for token_id in turn.encode(chats.written(thought, '{"name": "Ada"} [g(1)] a `<act>`' * 20)):
        assert core.allowed() is None
        core.output.append(token_id)


@both_tokenizers
@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_has_opened_can_only_be_valid(name, tags_are_tokens):
    chats, rng = model(name, tags_are_tokens), random.Random(0)
    turn = chats.turn(tools=[TRIP, PING])
    for text in ("Well. " * 99 + "So.", *["So."] * 5):  # the first is longer than a core watches
        text = "" if name in (*UNMARKED, "harmony") else text
        written = chats.written("So." if FORMATS[name].thought else "", text, [("trip", {})])
        core, opening = (
            turn.core(),
            turn.encode(written[: written.index("trip") + len("trip") + (name in UNMARKED)]),
        )
        assert core.write(opening) and core.allowed() is not None
        ramble(core, rng)
        _, _, calls = turn.read(core.output)
        assert calls, chats.tokenizer.decode(core.output)
        for called, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[called])


@both_tokenizers
@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_is_valid_whatever_the_model_writes(name, tags_are_tokens):
    chats, rng = model(name, tags_are_tokens), random.Random(0)
    turn = chats.turn(tools=[TRIP, PING], must_call=True, params={"thinking_token_budget": 5})
    names = set()
    for attempt in range(100):
        if attempt >= 6 and names == SCHEMAS.keys():
            break
        ramble(core := turn.core(), rng)
        calls = valid_calls(turn, core)
        assert calls, chats.tokenizer.decode(core.output)
        names |= {called for called, _ in calls}
    assert names == SCHEMAS.keys()


@pytest.mark.parametrize("name", ["qwen", "glm", "gemma"])
def test_a_raw_string_is_held_to_lengths_as_large_as_real_tools_have(name):
    limits = [{"minLength": 2, "maxLength": 255}, {"maxLength": 524_288}, {"format": "uri"}]
    note = tool(
        "f", **{key: {"type": "string"} | each for key, each in zip("abc", limits, strict=True)}
    )
    turn = model(name).turn(tools=[note])
    for length in (1, 2, 200, 255, 256):
        arguments = {"a": "é" * length, "b": "</b>\n" * 9, "c": "http://a/b"}
        reply = model(name).written("So.", "", [("f", arguments)])
        assert allows(turn, reply) == (2 <= length <= 255)


def allows(turn, text, ends=True):
    return turn.core().write(turn.encode(text) + [EOS] * ends)


@both_tokenizers
def test_a_marker_commits_to_a_tool_unless_it_is_only_mentioned(tags_are_tokens):
    turn = model("hermes", tags_are_tokens).turn(tools=TOOLS, callable_tools=TOOLS[1:2])
    assert allows(turn, f"So.\n<tool_call>\n{F}\n</tool_call> Done.")
    assert not allows(turn, 'So.\n<tool_call>\n{"name": "save', ends=False)
    assert not allows(turn, "<tool_call> is a tag", ends=False)
    assert allows(turn, "The <tool_call> is a tag")
    assert not allows(turn, 'The <tool_call>{"name": "f", "arguments": {"x": "', ends=False)
    assert allows(turn, "<think>\n<tool_call> is a tag</think>")
    assert not allows(turn, '<think><tool_call>{"name": "f", "arguments": 1', ends=False)
    assert allows(turn, f"<think><tool_call>{F}</tool_call></think>Done.")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f" <tool_call>{UNDECLARED}"),
        ("hermes", f"<think>a</think> <tool_call>{UNDECLARED}"),
        ("hermes", f"<tool_call>{F}</tool_call> <tool_call>{UNDECLARED}"),
        ("hermes", f"<think><tool_call>{F}</tool_call><tool_call>{UNDECLARED}"),
        ("hermes", f"See <tool_call>{INDENTED}"),
        ("llama", INDENTED),
        ("llama", f"<|python_tag|>{F}; {UNDECLARED}"),
        ("glm", "</think><tool_call>S</tool_call>"),  # ">S" is one token
        ("qwen", "</think><function=S>\n</function>"),  # and so is "=S"
    ],
)
def test_a_call_that_the_core_has_not_held_is_not_read_as_one(name, text):
    turn = model(name, False).turn(tools=TOOLS)
    core = turn.core()
    if core.write(turn.encode(text)):
        assert set(turn.read(text)[2]) <= {("f", '{"x": 1}')}


def test_a_token_may_run_from_a_marker_into_a_tools_name():
    turn = model("qwen", False).turn(tools=[tool("Save")])
    assert allows(turn, "</think><function=Save>\n</function>")
    assert allows(turn, "</think><functions>") and allows(turn, "</think>As in <function=Sum>")


@pytest.mark.parametrize("several_calls", [True, False])
def test_a_reply_that_ignores_eos_goes_on_after_its_call(several_calls):
    turn = model("hermes").turn(
        tools=TOOLS, several_calls=several_calls, params={"ignore_eos": True}
    )
    assert turn.core().write([*turn.encode(f"<tool_call>{F}</tool_call>"), EOS, EOS, EOS])


def test_with_no_marker_a_call_opens_only_where_a_tools_name_has_ended():
    for name, text, wrong in (
        ("pythonic", "[save it] first", "[f(y"),
        ("llama", '{"name": "save it"}', '{"name": "f"}'),
    ):
        turn = model(name).turn(tools=TOOLS)
        assert allows(turn, text) and turn.read(text) == ("", text, [])
        assert not allows(turn, wrong, ends=False)


def test_after_its_one_call_a_reply_ends():
    turn = model("hermes").turn(tools=TOOLS, several_calls=False)
    assert allows(turn, call := f"<tool_call>{F}</tool_call>")
    assert not allows(turn, call + "<tool_call>", ends=False)


@both_tokenizers
def test_a_shape_follows_the_thought_that_the_template_opened(tags_are_tokens):
    turn = model("qwen", tags_are_tokens).turn(params=ANSWER)
    assert allows(turn, "Any <text>.\n</think>\n\n[]")
    assert turn.read("Any <text>.\n</think>\n\n[]") == ("Any <text>.", "[]", [])
    for wrong in ("[]", "Hm.</think>\n\nNo", "Hm.</think>Sure", "Hm.</think>{"):
        assert not allows(turn, wrong)


def test_a_shape_needs_no_thought_and_has_none_once_that_is_closed():
    turn = model("hermes").turn(params=ANSWER)
    assert allows(turn, "[]") and allows(turn, "<think>Hm.</think>\n\n[]")
    assert not allows(model("qwen").turn(params=ANSWER, reasoning_effort="none"), "Hm", ends=False)
    reply = model("harmony").written("Hm.", "[]")
    assert allows(turn := model("harmony").turn(params=ANSWER), reply)
    assert turn.read(reply) == ("Hm.", "[]", [])


def test_tools_beside_a_shape_give_a_call_or_the_shape():
    turn = model("hermes").turn(tools=TOOLS, params=ANSWER)
    assert allows(turn, "[]") and allows(turn, f"<tool_call>{F}</tool_call>")
    assert not allows(turn, "It is sunny.") and not allows(turn, f"<tool_call>{F}</tool_call>[]")
    quoted = {"structured_outputs": Shape(choice=[f"A<tool_call>{F}"])}
    turn = model("hermes", False).turn(tools=TOOLS, params=quoted)
    assert turn.read(f"A<tool_call>{F}") == ("", f"A<tool_call>{F}", [])


@both_tokenizers
def test_a_budget_closes_the_thought_after_a_whole_character(tags_are_tokens):
    turn = model("qwen", tags_are_tokens).turn(params={"thinking_token_budget": 3})
    core = turn.core()
    assert core.write(turn.encode("ab😀"))
    ramble(core, random.Random(0))
    assert turn.model.tokenizer.decode(core.output) == "ab😀</think>\n\n"
    turn = turn.model.turn(params={"thinking_token_budget": 12})
    assert allows(turn, "a</think>And then an answer that is longer than that.")


def test_an_effort_of_none_leaves_no_room_for_a_thought():
    assert model("qwen").turn(reasoning_effort="none").prompt.endswith("assistant\n")
    assert model("glm").turn(reasoning_effort="none").prompt.endswith("<think></think>")
    turn = model("hermes").turn(reasoning_effort="none")
    assert allows(turn, "<think></think>\n\nYes") and not allows(turn, "<think>Hm", ends=False)


def test_a_call_that_the_prompt_has_begun_is_held():
    messages = [*QUESTION, {"role": "assistant", "content": f"So.<tool_call>{F[:-3]}"}]
    turn = model("hermes").turn(messages, tools=TOOLS, continue_final_message=True)
    assert allows(turn, "2}}</tool_call>") and not allows(turn, '"', ends=False)


@pytest.mark.parametrize("name", ["hermes", "qwen", "gemma", "pythonic"])
def test_what_no_grammar_can_enforce_fails_only_a_strict_or_forced_call(name):
    def finish(items, strict, must_call=False):
        pick = tool("pick", strict, items={"type": "array", "uniqueItems": True})
        turn = model(name).turn(tools=[pick], must_call=must_call)
        reply = model(name).written("So." if FORMATS[name].thought else "", "", [("pick", items)])
        core = turn.core()
        assert core.write([*turn.encode(reply), EOS])
        core.check()

    repeated = {"items": [1, 1.0]}
    finish({"items": [1, 2]}, strict=True)
    finish(repeated, strict=False)
    for options in ({"strict": True}, {"strict": False, "must_call": True}):
        with pytest.raises(RequestFailedError, match=r"for `pick` breaks .* `uniqueItems`"):
            finish(repeated, **options)


@pytest.mark.parametrize("schema", [{"$ref": "#/nowhere"}, {"type": "colour"}, False])
def test_a_schema_that_cannot_be_enforced_costs_only_its_own_tool_unless_strict(schema):
    turn = model("hermes").turn(tools=[tool("g", required=["x"], x=schema), *TOOLS])
    assert allows(turn, '<tool_call>{"name": "g", "arguments": {"y": 1}}</tool_call>')
    assert not allows(turn, '<tool_call>{"name": "g", "arguments": 1', ends=False)
    assert not allows(turn, '<tool_call>{"name": "f", "arguments": {"x": "', ends=False)
    with pytest.raises(InvalidRequestError, match="strict tool `g`"):
        model("hermes").turn(tools=[tool("g", True, ["x"], x=schema)]).core()


@pytest.mark.slow
def test_schemas_that_are_too_costly_are_given_up(monkeypatch):
    monkeypatch.setattr(lanes, "SLOW_CPU_SECONDS", 0.3)
    made = tokenizer(True)
    grammars = Grammars(tokenizer_files(made), made.get_vocab_size(), frozenset([EOS]))
    costly = {f"p{at}": {"pattern": f"^(a|b{at})*a.{{40}}$", "maxLength": 99} for at in range(9000)}
    turn = model("hermes").turn(tools=[tool("f", **costly)], must_call=True)
    reply = '<tool_call>{"name": "f", "arguments": {"p0": "no"}}</tool_call>'
    assert Core(grammars, turn.request).write([*turn.encode(reply), EOS])
