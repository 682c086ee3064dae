"""A small chat template for each way in which models write thoughts and calls."""

from string import Template
from typing import NamedTuple

_CHAT = Template(
    '{% macro bare(value) %}{% if value is string %}<|"|>{{ value }}<|"|>'
    "{% elif value is mapping %}{{ '{' }}{% for k, v in value.items() %}{{ k }}:{{ bare(v) }}"
    "{{ ',' if not loop.last }}{% endfor %}{{ '}' }}{% elif value is iterable %}["
    "{% for v in value %}{{ bare(v) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
    "{{ tools | tojson if tools }}{% for m in messages %}<|role|>{{ m.role }}"
    "{% if m.role != 'assistant' %}{{ '\n' }}{{ m.content }}{% else %}$header"
    "{% if m.reasoning_content %}$thought{% endif %}{% if m.content %}$text{% endif %}"
    "{% if m.tool_calls %}$opening{% for call in m.tool_calls %}"
    "{% set name = call.function.name %}{% set arguments = call.function.arguments %}"
    "$call{% if not loop.last %}$separator{% endif %}{% endfor %}$closing{% endif %}"
    "{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|role|>assistant$header$lead{% endif %}"
)

JSON = '{"name": {{ name | tojson }}, "arguments": {{ arguments | tojson }}}'
ARGUMENTS = "{{ arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
THOUGHT = "{{ m.reasoning_content }}"
THINK = f"<think>\n{THOUGHT}\n</think>\n\n"


class Written(NamedTuple):
    call: str
    opening: str = ""
    separator: str = ""
    closing: str = ""
    thought: str = ""
    lead: str = ""
    header: str = "\n"
    text: str = "{{ m.content }}"

    @property
    def template(self):
        # Jinja drops a line break that follows a block.
        return _CHAT.substitute(self._asdict()).replace("%}\n", "%}{{ '\n' }}")


def members(member, between=""):
    between = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for k, v in arguments.items() %}" + member + between + "{% endfor %}"


def deepseek(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


FORMATS = {
    "hermes": Written(f"<tool_call>\n{JSON}\n</tool_call>", separator="\n", thought=THINK),
    "qwen": Written(
        "<tool_call>\n<function={{ name }}>\n"
        + members(f"<parameter={{{{ k }}}}>\n{VALUE}\n</parameter>\n")
        + "</function>\n</tool_call>",
        separator="\n",
        thought=THINK,
        lead="{% if enable_thinking is not false %}<think>\n{% endif %}",
    ),
    "python values in tags": Written(
        "<seed:tool_call>\n<function={{ name }}>\n"
        + members("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</seed:tool_call>",
        separator="\n",
        thought=f"<seed:think>{THOUGHT}</seed:think>",
    ),
    "glm": Written(
        "<tool_call>{{ name }}"
        + members(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{VALUE}</arg_value>")
        + "</tool_call>",
        thought=f"<think>{THOUGHT}</think>",
        lead="<think>",
    ),
    "typed tags": Written(
        '<invoke name="{{ name }}">\n'
        + members(
            f'<parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">{VALUE}'
            "</parameter>\n"
        )
        + "</invoke>\n",
        "<calls>\n",
        closing="</calls>",
    ),
    "harmony": Written(
        " to=functions.{{ name }}<|channel|>commentary json<|message|>" + ARGUMENTS,
        separator="<|call|><|start|>assistant",
        thought=f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        header="",
        text="<|channel|>{{ 'commentary' if m.tool_calls else 'final' }}<|message|>{{ m.content }}"
        "{{ '<|end|><|start|>assistant' if m.tool_calls }}",
    ),
    "gemma": Written(
        "<|tool_call>call:{{ name }}{{ bare(arguments) }}<tool_call|>",
        thought=f"<|channel>thought\n{THOUGHT}\n<channel|>",
    ),
    "deepseek": Written(
        deepseek("<|tool_call_begin|>{{ name }}<|tool_sep|>")
        + ARGUMENTS
        + deepseek("<|tool_call_end|>"),
        deepseek("<|tool_calls_begin|>"),
        closing=deepseek("<|tool_calls_end|>"),
    ),
    "kimi": Written(
        "<|tool_call_begin|>functions.{{ name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        f"{ARGUMENTS}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    "mistral": Written("[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]" + ARGUMENTS),
    "mistral list": Written(JSON[:-1] + ', "id": "{{ call.id }}"}', "[TOOL_CALLS][", ", ", "]"),
    "llama": Written(JSON.replace('"arguments"', '"parameters"'), separator="; "),
    "pythonic": Written(
        "{{ name }}("
        + members("{{ k }}={{ v | pprint if v is not string else v | tojson }}", ", ")
        + ")",
        "[",
        ", ",
        "]",
    ),
    "unheard of": Written(
        "<use {{ name }}>" + members(f"<set {{{{ k }}}}>{VALUE}</set>", "&") + "</use>",
        "<act>",
        "+",
        "</act>",
        thought=f"<muse>{THOUGHT}</muse>",
        text="<say>{{ m.content }}</say>",
    ),
}

UNMARKED = ("llama", "pythonic")
"""Their calls are read only where the answer begins."""
