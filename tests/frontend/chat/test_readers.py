"""Each format, read whole and in every way of dividing its text."""

import json
import random
from types import SimpleNamespace

import pytest

from engine_core.frontend.chat.conversation import Chat, Tool
from engine_core.frontend.chat.readers import Call
from engine_core.frontend.chat.turn import ChatModel
from engine_core.frontend.pipeline.prompts import PromptReader
from engine_core.proto.errors import ConfigError, InvalidRequestError
from tests.tiny_tokenizers import tokenizer_files

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
TOOLS = [Tool("f", SCHEMA, {"type": "function", "function": {"name": "f", "parameters": SCHEMA}})]
F = '{"name": "f", "arguments": {"x": 1}}'
CALLED = ("f", '{"x": 1}')

HERMES = "{{ tools }}<tool_call></think>"
LLAMA = "{{ tools }}<|start_header_id|>ipython"
MISTRAL = "{{ tools }}[TOOL_CALLS]"

OWN = {
    "start_anchor": "<bot>",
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


def style(template, tool_format=None, reasoning=None, **config):
    files = tokenizer_files(chat_template=template, **config)
    info = SimpleNamespace(supported_tasks=("generate",), max_model_len=4096)
    model = ChatModel(PromptReader(info, files, None), None, False, tool_format, reasoning)
    assert model.markings
    return model


def read(chat_style, text, prompt="", **chat):
    """The reasoning, the content and the calls."""
    _, new_reader = chat_style.plan_reply(Chat(messages=[], **{"tools": TOOLS} | chat), prompt, {})

    def in_pieces(cuts):
        reader, texts, calls = new_reader(), {True: "", False: ""}, []
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            for part in reader.read(text[start:end], last=end is None):
                if not isinstance(part, Call):
                    texts[part.is_reasoning] += part.text
                elif part.name is None:
                    calls[-1] = (calls[-1][0], calls[-1][1] + part.arguments)
                else:
                    calls.append((part.name, part.arguments))
        return texts[True], texts[False], calls

    whole, places = in_pieces([]), range(len(text) + 1)
    rng = random.Random(0)
    divisions = [[cut] for cut in places] + [list(places)]
    divisions += [sorted(rng.choices(places, k=6)) for _ in range(10)]
    for cuts in divisions:
        assert in_pieces(cuts) == whole, cuts
    return whole


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n", ("", "", [CALLED])),
        (HERMES, f"A\n<tool_call>{F}</tool_call>B\n", ("", "A\nB", [CALLED])),
        (HERMES, f"<tool_call>{F}", ("", "", [CALLED])),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", "{}")])),
        (
            HERMES,
            r'<tool_call>{"name": "f", "arguments": "{\"x\": \"1\"}"}</tool_call>',
            ("", "", [("f", '{"x": "1"}')]),
        ),
        (
            HERMES,
            f"<tool_call>{{oops</tool_call><tool_call>{F}</tool_call>",
            ("", "<tool_call>{oops</tool_call>", [CALLED]),
        ),
        (HERMES, "\n<think>\na\n\nb\n</think>\n\nc", ("a\n\nb", "c", [])),
        (HERMES, f"<think><tool_call>{F}", (f"<tool_call>{F}", "", [])),
        (HERMES, "<think></think>\nc", ("", "c", [])),
        (LLAMA, ' {"name": "f", "parameters": {"x": 1}}', ("", "", [CALLED])),
        (LLAMA, f"So.<|python_tag|>{F}", ("", "So.", [CALLED])),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {F}]", ("", "", [CALLED, CALLED])),
        (
            MISTRAL,
            'So.[TOOL_CALLS]f[ARGS]{"x":1}[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"x":1}',
            ("", "So.", [CALLED, CALLED]),
        ),
    ],
)
def test_a_marked_reply_is_taken_apart(template, text, expected):
    assert read(style(template), text) == expected


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (HERMES, "  Plain, with <tool and a <think> tag. \n"),
        (HERMES, "\n\n"),
        (HERMES, f"So <tool_call>{F[:-3]}"),
        (HERMES, "<tool_call>[1]</tool_call> <tool_call></tool_call>"),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
        (HERMES, r'<tool_call>{"name": "f", "arguments": {"x": "\ud800"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": 3}</tool_call>'),
        (LLAMA, '{"name": "Ada"}'),
        (LLAMA, f"You could send {F}"),
        (MISTRAL, "[TOOL_CALLS]f[ARGS]{"),
        (MISTRAL, "[TOOL_CALLS][]"),
    ],
)
def test_what_is_no_call_stays_text_to_the_last_character(template, text):
    assert read(style(template), text) == ("", text, [])


def test_only_the_end_of_a_prompt_can_open_the_reasoning():
    assert read(style(HERMES), "a</think>b", prompt="user: hi\n<think>\n") == ("a", "b", [])
    assert read(style(HERMES), "a", prompt="user: <think> <tool_call>\nbot:") == ("", "a", [])


def test_with_no_tools_a_call_is_text():
    assert read(style(HERMES), f"<tool_call>{F}", tools=[]) == ("", f"<tool_call>{F}", [])


def test_the_tokenizers_own_template_is_used_and_casts_arguments():
    own = style("{{ tools }}", response_template=OWN)
    text = "more</plan>A<call f>x: 1</call> B<end>"
    assert read(own, text, prompt="<plan></plan><bot><planning>so ") == ("more", "A B", [CALLED])


def test_options_override_what_the_templates_suggest():
    text = f"<think>a</think><tool_call>{F}"
    named = style(LLAMA, "hermes", True, response_template=OWN)
    assert read(named, text) == ("a", "", [CALLED])
    assert read(style(HERMES, reasoning=False), text) == ("", "<think>a</think>", [CALLED])


def test_an_unknown_format_or_a_broken_template_is_refused_with_the_remedy():
    with pytest.raises(InvalidRequestError, match="--tool-call-parser"):
        read(style("{{ tools }}"), "")
    with pytest.raises(ConfigError, match="--tool-call-parser"):
        style("", response_template={"fields": {}})


def test_forced_calls_keep_their_arguments_as_written():
    name, arguments = 'a "b"', '{"x":{"y":"}\\n"}}'
    line = f'{{"name": {json.dumps(name)}, "arguments": {arguments}}}'
    calls = read(style(""), f"{line}\n{F}", forced=TOOLS)[2]
    assert calls == [(name, arguments), CALLED]
