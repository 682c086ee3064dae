"""A template gives the text that it gives in transformers, and can do no more than it can there."""

import copy
import dataclasses
import enum
from pathlib import Path

import numpy as np
import pytest
from openai.types.chat.chat_completion_message_function_tool_call import Function
from transformers.utils.chat_template_utils import render_jinja_template

from engine_core.frontend.pipeline.sandbox import render_template

CHAT = [
    {"role": "user", "content": "Is <é> & 'b'?"},
    {"role": "assistant", "content": "Yes.", "reasoning": "Hm."},
    {"role": "user", "content": [{"type": "text", "text": "And?"}, {"type": "image"}]},
    {"role": "assistant", "content": "No. ", "thinking": "Ah.", "reasoning_content": "Oh."},
]


def theirs(source, messages, **options):
    return render_jinja_template([messages], chat_template=source, **options)[0][0]


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages }} {{ tools }} {{ documents }} {{ add_generation_prompt }} {{ missing }}\n",
        "  {% for m in messages %}\n  {% if loop.first %}\n{% continue %}\n{% endif %}\n"
        "\t{{ m.role }}\n{% if loop.index == 3 %}{% break %}{% endif %}\n  {% endfor %}\n\n",
        "{{ messages | tojson }} {{ messages | tojson(true, 2) }}",
        "{{ messages | tojson(separators=(',', ':'), sort_keys=true, ensure_ascii=true) }}",
        "{% set a = 1 %}{% for m in messages %}\n{%- generation %}\n{% set a = 2 %}{{ a }}"
        "{{ loop.index }}{{ m.role }}\n{% endgeneration -%}\n{{ a }}{% endfor %}",
        "{% set n = namespace({'a': 1}, self=2) %}{% for m in messages %}{% set n.a = n.a + 1 %}"
        "{% endfor %}{{ n.a }} {{ n.self }} {{ n.missing is defined }}",
        "{{ dict([('a', 1)], b=2) }} {{ dict.fromkeys('ab') }} {{ dict.fromkeys('ab', 0) }}",
        "{{ strftime_now('%Y')[:2] }} {{ continue_final_message is defined }}",
    ],
)
def test_the_dialect_is_that_of_transformers(source):
    assert render_template(source, CHAT) == theirs(source, CHAT)


def test_a_template_sees_only_plain_values():
    class Level(enum.StrEnum):
        LOW = "low"

    class Size(enum.IntEnum):
        SMALL = 1

    @dataclasses.dataclass
    class Pair:
        left: object
        right: object

    value = {
        Level.LOW: (Size.SMALL, np.float64(0.5), np.int8(2), np.bool_(False), float("inf"), None),
        "objects": [Pair(Path("a"), Pair), np.zeros(2), Function(name="f", arguments="{}"), print],
    }
    messages, source = [{"role": "user", "content": "", "value": value}], "{{ messages }} {{ v }}"
    text = render_template(source, messages, v=value)
    assert text == theirs(source, messages, v=value) and "<PosixPath>" in text


@pytest.mark.parametrize("shown", ["m.content", "m.content | trim", "m.content | tojson"])
@pytest.mark.parametrize("length", [2, 3, 4])
def test_a_final_message_is_continued_as_in_transformers(shown, length):
    source = "{% for m in messages %}{{ " + shown + " }}<end>{% endfor %}"
    messages = copy.deepcopy(CHAT[:length])
    text = render_template(source, messages, continue_final_message=True)
    assert text == theirs(source, messages, continue_final_message=True)
    assert messages == CHAT[:length] and not text.endswith("<end>")


@pytest.mark.parametrize(
    ("source", "content", "cause"),
    [
        ("{{ messages[0].content }}", "Last", "leaves out the final message"),
        ("{{ messages[-1].content[2:] }}", "Last", "leaves out the final message"),
        ("{{ messages[-1].content }}", [{"type": "image"}], "some text"),
    ],
)
def test_a_final_message_that_is_not_shown_cannot_be_continued(source, content, cause):
    messages = [CHAT[0], {"role": "assistant", "content": content}]
    with pytest.raises(ValueError):
        theirs(source, messages, continue_final_message=True)
    with pytest.raises(ValueError, match=cause):
        render_template(source, messages, continue_final_message=True)


@pytest.mark.parametrize(
    "source",
    [
        "{{ raise_exception('No.') }}",
        "{{ messages.__class__.__name__ }}",
        "{{ strftime_now.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{{ namespace(_private=1) }}",
        "{% set n = namespace() %}{% set n._private = 1 %}",
        "{% include 'other.jinja' %}",
        "{{ range(10**6) }}",
    ],
)
def test_what_transformers_forbids_is_forbidden(source):
    with pytest.raises(Exception) as expected:
        theirs(source, CHAT)
    with pytest.raises(expected.type):
        render_template(source, CHAT)
