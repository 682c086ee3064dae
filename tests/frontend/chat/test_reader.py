"""Each format is learned from its template, and read back however the reply is cut."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine_core.frontend.chat.formats import CALL_FORMATS, write_calls
from engine_core.frontend.pipeline.detokenizer import StopStrings
from engine_core.proto.cursor import compiled
from engine_core.proto.errors import ConfigError, InvalidRequestError
from tests.frontend.chat.call_templates import FORMATS, UNMARKED, Written
from tests.frontend.chat.turns import QUESTION, Model, model, summary, tool
from tests.tiny_tokenizers import EOS

NOTE = tool(
    "save_note",
    text={"type": "string"},
    copies={"type": "integer"},
    tags={"type": "array"},
    extra={"type": "object"},
    due={"anyOf": [{"type": "string"}, {"type": "null"}]},
)
NOTE.parameters["additionalProperties"] = True
TOOLS = [NOTE, tool("f", x={"type": "integer"}), tool("save")]
ARGUMENTS = {
    "text": ' 1. "Hi" \\n\n\t<b>é😀</b> </tool_call> {\n',
    "copies": 2,
    "tags": ["a'", True, None, -1.5, []],
    "extra": {"deep": {"k": "}"}},
    "due": None,
}
F = '{"name": "f", "arguments": {"x": 1}}'
CALLED = ("f", '{"x": 1}')


def dumped(calls):
    return [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]


def read(turn, text):
    """The reasoning, the text and the calls, once many ways of cutting have given the same."""
    whole, rng = turn.read(text), random.Random(0)
    places = range(len(text) + 1)
    for cuts in ([], list(places), *(sorted(rng.choices(places, k=6)) for _ in range(6))):
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert summary(turn.read_pieces(pieces)[0]) == whole, pieces
    return whole


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize("name", FORMATS)
def test_a_templates_own_reply_is_read_back(name, tags_are_tokens):
    chats = model(name, tags_are_tokens)
    thought = "Hm.\n\nYes." if FORMATS[name].thought else ""
    calls = [("save_note", ARGUMENTS), ("save", {}), ("save_note", {"text": "2", "due": "None?"})]
    turn = chats.turn(tools=TOOLS)
    for text in ("",) if name in UNMARKED else ("", "Let me see."):
        assert read(turn, chats.written(thought, text, calls)) == (thought, text, dumped(calls))
    assert read(turn, chats.written(thought, "[A] {plain} <b>")) == (thought, "[A] {plain} <b>", [])


_TEXTS = st.lists(
    st.sampled_from(
        [*"ab \n\"'\\<>{}[](),;:=é😀2", "</", "<tool_call>", "</think>", "null", "\\u"]
    ),
    max_size=8,
).map("".join)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | _TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("kq"), inner),
    max_leaves=5,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    name=st.sampled_from(list(FORMATS)),
    text=_TEXTS,
    tags=st.lists(_VALUES, max_size=3),
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=20),
)
def test_any_arguments_come_back_however_the_reply_is_cut(name, text, tags, sizes):
    chats, calls = model(name), [("save_note", {"text": text, "tags": tags}), ("f", {"x": 1})]
    rest, pieces = chats.written("So." if FORMATS[name].thought else "", "", calls), []
    while rest:
        size = sizes[len(pieces) % len(sizes)]
        pieces, rest = [*pieces, rest[:size]], rest[size:]
    _, content, found = summary(chats.turn(tools=TOOLS).read_pieces(pieces)[0])
    assert (content, [(name, json.loads(each)) for name, each in found]) == ("", calls)


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_stream_as_they_are_written(name):
    chats = model(name)
    text = chats.written(
        "So." if FORMATS[name].thought else "", "", [("save_note", {"text": "abc"})]
    )
    reader = chats.turn(tools=TOOLS).prepared.reading.new_reader(None)
    reader.push(text[: text.index("abc") + 2], True)
    assert summary(reader.take(delta=True))[2] == [("save_note", '{"text": "ab')]


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_short_never_passes_for_another(name):
    chats, calls = model(name), [("save_note", {"text": "abc", "copies": 12})]
    text, turn = (
        chats.written("So." if FORMATS[name].thought else "", "", calls),
        chats.turn(tools=TOOLS),
    )
    for end in range(text.index("abc"), len(text)):
        _, content, [(_, arguments)] = turn.read(text[:end], "length")
        assert content == ""
        if arguments != dumped(calls)[0][1]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@pytest.mark.parametrize("names", CALL_FORMATS)
def test_each_of_vllms_names_overrides_the_template(names):
    calls = [("save_note", ARGUMENTS), ("f", {"x": 1})]
    chats = Model(FORMATS["unheard of"].template, False, names.split()[-1])
    for form in CALL_FORMATS[names]:
        text = write_calls(form, [{"name": name, "arguments": each} for name, each in calls])
        assert chats.turn(tools=TOOLS).read(text) == ("", "", dumped(calls))


def qwen(body):
    return f"</think><tool_call>\n<function=save_note>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", f"A\n<tool_call>{F}</tool_call>B\n", ("", "A\nB", [CALLED])),
        ("hermes", f"<tool_call>{F}", ("", "", [CALLED])),
        ("hermes", '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", "{}")])),
        (
            "hermes",
            '<tool_call>{"arguments": {"x": 1}, "name": "f"}</tool_call>',
            ("", "", [CALLED]),
        ),
        ("hermes", '<tool_call>{\n  "name": "f",\n  "parameters": {"x":1}\n}', ("", "", [CALLED])),
        ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"x\": 1}"}', ("", "", [CALLED])),
        ("hermes", f"<tool_call>{F.replace('f', 'g', 1)}", ("", "", [("g", CALLED[1])])),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"x": "a\nb\\d\\ud83d\\ude00\\ud800"}}',
            ("", "", [("f", '{"x": "a\\nb\\\\d😀\ufffd"}')]),
        ),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>So',
            ("", "So", [("f", '{"x":  NaN}}')]),
        ),
        (
            "hermes",
            f"<tool_call>{{oops</tool_call><tool_call>{F}</tool_call>",
            ("", "<tool_call>{oops</tool_call>", [CALLED]),
        ),
        ("hermes", "\n<think>\na\n\nb\n</think>\n\nc", ("a\n\nb", "c", [])),
        ("hermes", "<think></think>\nc", ("", "c", [])),
        ("hermes", f"<think>a\n<tool_call>{F}</tool_call>\n</think>b", ("a", "b", [CALLED])),
        ("hermes", "<think>Use <tool_call> tags.</think>", ("Use <tool_call> tags.", "", [])),
        ("llama", f'{F};{F}\n{F}\nDone, {{"a": 1}}', ("", 'Done, {"a": 1}', [CALLED] * 3)),
        ("llama", f"So.<|python_tag|>{F};", ("", "So.", [CALLED])),
        ("llama", ' {"type": "function", ' + F[1:], ("", "", [CALLED])),
        ("mistral", f"[TOOL_CALLS] [{F}, {F}]", ("", "", [CALLED, CALLED])),
        ("mistral list", 'So.[TOOL_CALLS]f[ARGS]{"x":1}', ("", "So.", [CALLED])),
        (
            "harmony",
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x":1}',
            ("", "", [CALLED]),
        ),
        (
            "pythonic",
            "[f(x='a\\'', y=(1,), z='''\n''',)]",
            ("", "", [("f", '{"x": "a\'", "y": [1], "z": "\\n"}')]),
        ),
        ("qwen", "</think><function=f>\n<parameter=x>1</parameter></function>", ("", "", [CALLED])),
        (
            "qwen",
            qwen(
                "<parameter=text>\n</parameter> [\n</parameter>\n"
                "<parameter=new>\n[2]\n</parameter>\n"
            ),
            ("", "", [("save_note", '{"text": "</parameter> [", "new": [2]}')]),
        ),
        (
            "qwen",
            qwen("<parameter=copies>\ntwo\n</parameter>\n<parameter=new>\n[a]\n</parameter>\n"),
            ("", "", [("save_note", '{"copies": "two", "new": "[a]"}')]),
        ),
    ],
)
def test_what_models_write_beside_their_templates_form_is_read(name, text, expected):
    assert read(model(name, False).turn(tools=TOOLS), text) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "  Plain, with <tool and a <think> tag. \n"),
        ("hermes", "\n\n"),
        ("hermes", 'So <tool_call>{"name": "f'),
        ("hermes", "<tool_call>[1]</tool_call> <tool_call></tool_call>"),
        ("hermes", f"As in `<tool_call>{F.replace('f', 'g', 1)}</tool_call>`."),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", f"You could send {F}"),
        ("mistral", "[TOOL_CALLS][]"),
        ("pythonic", "[g(x=1)]"),
    ],
)
def test_what_is_no_call_stays_text_to_the_last_character(name, text):
    assert read(model(name).turn(tools=TOOLS), text) == ("", text, [])


@pytest.mark.parametrize("name", FORMATS)
def test_a_tool_and_its_parameters_may_have_unusual_names(name):
    called = 'web "é"/search' if name in ("hermes", "llama") else "web/search:v2 é"
    tools = [tool("web"), tool(called, **{"page[size]": {"type": "integer"}})]
    calls = [(called, {"page[size]": 1}), ("web", {})]
    chats = model(name)
    text = chats.written("So." if FORMATS[name].thought else "", "", calls)
    assert read(chats.turn(tools=tools), text)[1:] == ("", dumped(calls))


def test_a_new_set_of_tools_compiles_no_pattern():
    model("harmony").turn(tools=TOOLS).read("")
    before = compiled.cache_info()
    model("harmony").turn(tools=[tool(f"tool{at}") for at in range(1024)]).read("")
    assert compiled.cache_info().misses == before.misses


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"anyOf": [{}, {"type": "null"}]}, 2),
        ({"anyOf": [{"properties": {}}, {"type": "null"}]}, {"a": 1}),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "2"),
        ({"type": "string", "anyOf": [{"minLength": 1}]}, "2"),
        ({"enum": ["2", "3"]}, "2"),
        ({"const": 2}, 2),
    ],
)
def test_a_value_between_tags_has_the_type_that_its_schema_allows(schema, value):
    chats, calls = model("qwen"), [("f", {"x": value})]
    text = chats.written("So.", "", calls)
    assert chats.turn(tools=[tool("f", x=schema)]).read(text)[2] == dumped(calls)


def test_with_no_tools_a_call_is_text():
    assert read(model("hermes", False).turn(), f"<tool_call>{F}") == ("", f"<tool_call>{F}", [])


def test_a_users_tags_open_nothing():
    asked = [{"role": "user", "content": "<tool_call><think>"}]
    assert read(model("hermes").turn(asked, tools=TOOLS), "a") == ("", "a", [])


@pytest.mark.parametrize(
    ("prefill", "text", "expected"),
    [
        ("It is <", " 3", ("", " 3", [])),
        ("<think>\nFirst", " this.</think>Yes", (" this.", "Yes", [])),
        ("<think>a</think>It is", " so.", ("", " so.", [])),
        (f"<tool_call>{F[:-4]}", F[-4:] + "</tool_call>", ("", "", [CALLED])),
        (f"<tool_call>{F}</tool_call>And", " so.", ("", " so.", [])),
    ],
)
def test_a_reply_goes_on_from_where_the_prompt_left_off(prefill, text, expected):
    messages = [*QUESTION, {"role": "assistant", "content": prefill}]
    turn = model("hermes").turn(messages, tools=TOOLS, continue_final_message=True)
    assert read(turn, text) == expected


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_stop_string_cuts_only_the_answer(size):
    call = qwen("<parameter=text>\na\n\nb\n</parameter>\n").removeprefix("</think>")
    kept = f"Hm.\n\nSo.\n</think>\n\n{call}\n\nOne\ntwo"
    text = f"{kept}\n\nthree{call}"
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    turn = model("qwen", False).turn(tools=TOOLS, params={"stop": "\n\n"})
    parts, shown = turn.read_pieces(pieces, StopStrings(["\n\n"], False))
    expected = ("Hm.\n\nSo.", "One\ntwo", [("save_note", '{"text": "a\\n\\nb"}')])
    assert (summary(parts), shown) == (expected, kept)
    output = turn.output(text)
    assert (summary(output.parts), output.text, output.stop_reason) == (expected, kept, "\n\n")
    assert turn.model.tokenizer.decode(output.token_ids) == f"{kept}\n\n"


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - UNMARKED))
def test_a_stop_token_cuts_no_call(name):
    chats, calls = model(name), [("save_note", {"text": "a#b"})]
    [stop] = chats.turn().encode("#")
    turn = chats.turn(tools=TOOLS, params={"stop_token_ids": [stop, EOS]})
    assert turn.request.sampling_params.stop_token_ids == [EOS]
    thought = "So." if FORMATS[name].thought else ""
    assert turn.read(chats.written(thought, "", calls)) == (thought, "", dumped(calls))
    output = turn.output(chats.written(thought, "One#two", calls))
    assert (summary(output.parts), output.stop_reason) == ((thought, "One", []), stop)
    assert output.token_ids[-1] == stop and "#" not in output.text


def test_a_stop_token_may_open_the_arguments_of_a_call_with_no_marker():
    chats, calls = model("harmony"), [("f", {"x": 1})]
    turn = chats.turn(tools=TOOLS, params={"stop_token_ids": chats.turn().encode('{"')})
    assert turn.read(chats.written("So.", "", calls)) == ("So.", "", [CALLED])


def test_the_core_keeps_the_stop_tokens_that_min_tokens_bans():
    turn = model("hermes").turn(tools=TOOLS, params={"stop_token_ids": [50], "min_tokens": 3})
    assert turn.request.sampling_params.stop_token_ids == [50]


@pytest.mark.parametrize("ending", ["", "\n"])
def test_a_stop_token_does_not_part_a_marker_from_its_call(ending):
    chats, text = model("hermes"), f"<tool_call>\n{F}</tool_call>One\ntwo"
    params = {
        "stop_token_ids": chats.turn().encode("\n"),
        "include_stop_str_in_output": bool(ending),
    }
    output = chats.turn(tools=TOOLS, params=params).output(text)
    assert summary(output.parts) == ("", "One", [CALLED])
    assert output.text == text.removesuffix("\ntwo") + ending


def test_a_strict_tool_is_refused_beside_allowed_token_ids():
    params = {"allowed_token_ids": [50, 51]}
    assert model("hermes").turn(tools=TOOLS, params=params).request.turn is None
    with pytest.raises(InvalidRequestError, match="'g' is strict") as raised:
        model("hermes").turn(tools=[*TOOLS, tool("g", strict=True)], params=params)
    assert raised.value.param == "allowed_token_ids"


def test_special_tokens_are_read_as_markers_and_left_out_of_the_text():
    output = model("mistral").turn(tools=TOOLS).output('Well<s>.[TOOL_CALLS]f[ARGS]{"x": 1}')
    assert (output.text, output.content) == ('Well.f{"x": 1}', "Well.")
    assert [(call.name, call.text) for call in output.tool_calls] == [CALLED]


def test_the_tokens_of_a_thought_are_counted():
    turn = model("glm").turn()
    assert turn.output("abc</think>defgh").num_reasoning_tokens == 4
    assert turn.output("abc<", "length").num_reasoning_tokens == 4


OWN = {
    "start_anchor": "<|role|>assistant",
    "fields": {
        "thinking": {"open": ["<plan>", "<planning>"], "close": "</plan>"},
        "content": {"close": "<end>"},
        "tool_calls": {
            "open_pattern": r"<call (?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def test_the_tokenizers_own_response_template_comes_first_and_options_before_that():
    template = FORMATS["hermes"]._replace(lead="<planning>so ").template
    turn = Model(template, response_template=OWN).turn(tools=TOOLS)
    assert read(turn, "more</plan>A<call f>x: 1</call> B<end>") == ("more", "A B", [CALLED])
    turn = Model(template, False, "hermes", "none", response_template=OWN).turn(tools=TOOLS)
    assert read(turn, f"<think>a</think><tool_call>{F}") == ("", "<think>a</think>", [CALLED])


def test_a_response_template_that_agrees_with_the_chat_template_costs_no_grammar():
    fields = {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    }
    own = OWN | {"fields": fields | {"content": {}}}
    assert Model(FORMATS["hermes"].template, response_template=own).turn(tools=TOOLS).request.turn


def test_an_unknown_format_or_a_broken_response_template_is_refused_with_the_remedy():
    unreadable = Written(
        "{{ name }} {{ arguments.items() | map('join', ' ') | join(' ') }}"
    ).template
    with pytest.raises(InvalidRequestError, match="--tool-call-parser"):
        Model(unreadable, False).turn(tools=TOOLS)
    assert Model(unreadable, False).turn(tools=TOOLS, must_call=True).read(f"<tool_call>{F}")[
        2
    ] == [CALLED]
    with pytest.raises(ConfigError, match="--tool-call-parser"):
        Model(unreadable, response_template={"fields": {}}).turn()
