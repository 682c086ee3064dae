"""The well-known ways to mark thoughts and tool calls, under vLLM's names for their parsers.

A model's format is learned from its template, in `probe`. This table adds what a template cannot
show: the other spellings that a model uses, and formats that no template writes.
"""

import json
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from engine_core.proto.reply_format import ArgumentSyntax, CallFormat, ReplyFormat, Thought, plain

T = TypeVar("T")
CallFormats = tuple[CallFormat, ...]

_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '


def _json_in_tags(opening: str, closing: str) -> CallFormats:
    head, tail = f"{opening}\n{_NAME}", f"}}\n{closing}"
    return (CallFormat(head=head, neck=_ARGUMENTS, tail=tail, marker=opening),)


def _json_list(marker: str, closing: str = "", tail: str = "}") -> CallFormats:
    call = CallFormat(head=_NAME, neck=_ARGUMENTS, tail=tail, separator=", ", marker=marker)
    return (replace(call, opening=f"{marker}[", closing=f"]{closing}"),)


def _python(opening: str, separator: str, closing: str, marker: str = "") -> CallFormat:
    return CallFormat(
        opening=opening,
        head="",
        neck="(",
        arguments=ArgumentSyntax("python", before_value="=", between=", "),
        tail=")",
        separator=separator,
        closing=closing,
        marker=marker,
    )


def _function_tags(opening: str, closing: str, space: str) -> CallFormat:
    return CallFormat(
        head=f"{opening}\n<function=",
        neck=">\n",
        arguments=ArgumentSyntax("tags", "<parameter=", f">{space}", f"{space}</parameter>\n"),
        tail=f"</function>\n{closing}",
        marker=opening,
    )


def _glm(space: str) -> CallFormats:
    syntax = ArgumentSyntax(
        "tags", "<arg_key>", f"</arg_key>{space}<arg_value>", f"</arg_value>{space}"
    )
    frames = {"head": "<tool_call>", "neck": space, "tail": "</tool_call>", "separator": space}
    return (CallFormat(arguments=syntax, marker="<tool_call>", **frames),)


def _invoke_tags(section: str, prefix: str = "", typed: bool = False) -> CallFormats:
    before = '" string="{}">' if typed else '">'
    syntax = ArgumentSyntax(
        "tags",
        before_key=f'<{prefix}parameter name="',
        before_value=before.format("false"),
        after_value=f"</{prefix}parameter>\n",
        before_string=before.format("true") if typed else "",
    )
    call = CallFormat(
        opening=f"<{section}>\n",
        head=f'<{prefix}invoke name="',
        neck='">\n',
        arguments=syntax,
        tail=f"</{prefix}invoke>",
        closing=f"\n</{section}>",
        marker=f"<{section}>",
    )
    return (call,)


def _section(tag: str, head: str, neck: str, tail: str) -> CallFormats:
    """`tag` has a place for "begin" or "end"."""
    opening, closing = tag.format("begin"), tag.format("end")
    call = CallFormat(head=head, neck=neck, tail=tail, marker=opening)
    return (replace(call, opening=opening, closing=closing),)


def _gemma(opening: str, closing: str, quote: str, response: str) -> CallFormats:
    """The model ends its turn by opening the `response`."""
    syntax = ArgumentSyntax("quoted", before_value=":", between=",", quote=quote)
    call = CallFormat(head=f"{opening}call:", neck="{", arguments=syntax, tail=f"}}{closing}")
    return (replace(call, separator="", closing=f"«{response}»", marker=opening),)


def _deepseek(text: str) -> str:
    """Its tags are written with a full-width bar and a low block."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


HERMES = _json_in_tags("<tool_call>", "</tool_call>")

_LLAMA = CallFormat(
    head='{«"type": "function", »"name": "', neck='", "parameters": ', tail="}", separator="«;»\n"
)
_QWEN_CODER = _function_tags("<tool_call>", "</tool_call>", "\n")
_HARMONY = CallFormat(
    head="<|channel|>commentary to=functions.",
    neck="«<|channel|>commentary»« <|constrain|>»« json»« code»<|message|>",
    tail="«<|call|>»",
    separator="<|start|>assistant",
    marker="<|channel|>commentary to=functions.",
)
_DEEPSEEK_TAGS = ("<|tool_calls_{}|>", "<|tool_call_begin|>", "<|tool_sep|>", "<|tool_call_end|>")
_CALLS, _BEGIN, _SEP, _END = map(_deepseek, _DEEPSEEK_TAGS)
_DSML = _deepseek("|DSML|")

CALL_FORMATS: dict[str, CallFormats] = {
    "hermes granite4": HERMES,
    "llama3_json llama4_json": (
        _LLAMA,
        replace(_LLAMA, opening="<|python_tag|>", marker="<|python_tag|>"),
    ),
    "mistral": (
        CallFormat(
            head="[TOOL_CALLS]", neck="«[CALL_ID]§»[ARGS]", separator="", marker="[TOOL_CALLS]"
        ),
        *_json_list("[TOOL_CALLS]", tail='«, "id": "§"»}'),
    ),
    "qwen3_coder qwen3_xml mimo step3p5": (
        _QWEN_CODER,
        # Qwen3-Coder sometimes leaves out the outer tag.
        replace(
            _QWEN_CODER, head="<function=", tail="</function>«\n</tool_call>»", marker="<function="
        ),
    ),
    "seed_oss": (_function_tags("<seed:tool_call>", "</seed:tool_call>", ""),),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "minimax_m2": _invoke_tags("minimax:tool_call"),
    "deepseek_v3": _section(_CALLS, f"{_BEGIN}function{_SEP}", "\n```json\n", f"\n```{_END}"),
    "deepseek_v31": _section(_CALLS, _BEGIN, _SEP, _END),
    "deepseek_v32": _invoke_tags(f"{_DSML}function_calls", _DSML, typed=True),
    "deepseek_v4": _invoke_tags(f"{_DSML}tool_calls", _DSML, typed=True),
    "kimi_k2": _section(
        "<|tool_calls_section_{}|>",
        "<|tool_call_begin|>functions.",
        ":§<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
    ),
    "openai": (
        _HARMONY,
        replace(_HARMONY, head="<|channel|>analysis to=functions.", marker=""),
        replace(_HARMONY, head=" to=functions.", marker=""),
    ),
    "gemma4": _gemma("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    "functiongemma": _gemma(
        "<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"
    ),
    "pythonic llama4_pythonic": (
        _python("[", ", ", "]"),
        _python("<|python_start|>[", ", ", "]<|python_end|>", "<|python_start|>"),
    ),
    "lfm2": (_python("<|tool_call_start|>[", ", ", "]<|tool_call_end|>", "<|tool_call_start|>"),),
    "olmo3": (_python("<function_calls>", "\n", "</function_calls>", "<function_calls>"),),
    "granite": _json_list("<|tool_call|>", "«<|/tool_call|>»"),
    "phi4_mini_json": (
        *_json_list("<|tool_call|>", "«<|/tool_call|>»"),
        replace(*_json_list("functools"), marker="functools["),
        *_json_list(""),
    ),
    "internlm": _json_in_tags("<|action_start|><|plugin|>", "<|action_end|>"),
    "longcat": _json_in_tags("<longcat_tool_call>", "</longcat_tool_call>"),
    "jamba": _json_list("<tool_calls>", "</tool_calls>"),
    "xlam": _json_list(""),
}
"""Each key lists the names of one format. Of its spellings, the first is the one that we write."""

_UNWRITTEN = {
    "<tool_call>": "hermes",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<|tool_call_start|>": "lfm2",
    "<|/tool_call|>": "phi4_mini_json",
    "<|tool_call|>": "granite",
    "functools[": "phi4_mini_json",
    "[TOOL_CALLS]": "mistral",
    "<|python_tag|>": "llama3_json",
}

THINK = ReplyFormat(thought=Thought("<think>", "</think>"))

THOUGHT_FORMATS: dict[str, ReplyFormat] = {
    "qwen3 deepseek_r1 deepseek_v3 deepseek_v4 ernie45 glm45 glm47 holo2 kimi_k2 mimo minimax_m2 "
    "nano_v3 nemotron_v3 olmo3 step3 step3p5": THINK,
    "seed_oss": ReplyFormat(thought=Thought("<seed:think>", "</seed:think>", "")),
    "mistral": ReplyFormat(thought=Thought("[THINK]", "[/THINK]", "")),
    "gemma4": ReplyFormat(thought=Thought("<|channel>thought", "<channel|>", "")),
    "apertus": ReplyFormat(thought=Thought("<|inner_prefix|>", "<|inner_suffix|>", "")),
    "cohere_command3 cohere_command4": ReplyFormat(
        thought=Thought("<|START_THINKING|>", "<|END_THINKING|>", "")
    ),
    "openai_gptoss": ReplyFormat(
        thought=Thought("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
        answer_opening="<|channel|>final<|message|>",
        markup=("<|start|>assistant", "<|end|>", "<|channel|>commentary<|message|>"),
    ),
}

_LEARNED_CALLS = """apertus cohere_command3 cohere_command4 dots ernie45 gigachat3 granite-20b-fc
    hunyuan_a13b hy_v3 inkling kimi_k3 ling3 minicpm5 minimax_m3 muse_glimmer nemotron_json
    poolside_v1 solar_open2 step3"""
_LEARNED_THOUGHTS = """granite hunyuan_a13b hy_v3 inkling kimi_k3 ling3 minimax_m3 muse_glimmer
    poolside_v1 solar_open2"""
"""vLLM's other names. Each leaves the format to the template."""


def _by_name(learned: str, table: Mapping[str, T]) -> dict[str, T | None]:
    known = {name: value for names, value in table.items() for name in names.split()}
    return dict(sorted({**dict.fromkeys(learned.split()), **known}.items()))


TOOL_CALL_PARSERS = _by_name(_LEARNED_CALLS, CALL_FORMATS)
REASONING_PARSERS = _by_name(_LEARNED_THOUGHTS, THOUGHT_FORMATS | {"none": ReplyFormat()})


def unwritten_calls(*places: Container[str]) -> CallFormats:
    """For a template that shows no whole call: the format whose tag is in the earliest place."""
    for place in places:
        for tag, name in _UNWRITTEN.items():
            if tag in place:
                return TOOL_CALL_PARSERS[name] or ()
    return ()


def same_markers(first: CallFormats, second: CallFormats) -> bool:
    """Whether two formats differ at most in their whitespace."""

    def squeezed(forms: CallFormats) -> list[str]:
        return ["".join(frame.split()) for frame in ReplyFormat(forms).frames()]

    return squeezed(first) == squeezed(second)


def write_calls(form: CallFormat, calls: Sequence[Mapping[str, Any]]) -> str:
    """Past calls, as the model would have written them."""
    written = []
    for index, call in enumerate(calls):
        function = call.get("function", call)
        arguments = _write_arguments(form.arguments, function["arguments"])
        head, neck, tail = (plain(each, str(index)) for each in (form.head, form.neck, form.tail))
        written.append(f"{head}{form.spelled(function.get('name', ''))}{neck}{arguments}{tail}")
    return plain(form.opening) + plain(form.separator).join(written) + plain(form.closing)


def _write_arguments(syntax: ArgumentSyntax, arguments: Any) -> str:
    if isinstance(arguments, str):  # text that is not JSON
        return arguments
    if syntax.notation == "json" or not isinstance(arguments, Mapping):
        return json.dumps(arguments, ensure_ascii=False)
    members = []
    for key, value in arguments.items():
        before, text = syntax.before_value, json.dumps(value, ensure_ascii=False)
        if isinstance(value, str) and syntax.notation != "python":
            before, text = syntax.before_string or before, syntax.quote + value + syntax.quote
        elif not isinstance(value, str) and syntax.notation == "python":
            text = repr(value)
        members.append(f"{syntax.before_key}{key}{before}{text}{syntax.after_value}")
    return syntax.between.join(members)
