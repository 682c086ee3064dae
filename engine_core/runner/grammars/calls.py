"""Writes the grammar of a run of tool calls, in each spelling that a model has for them.

It is written in plain text, with no token in it: `GrammarMask` spells out the tokens of tags.
"""

from typing import NamedTuple

from engine_core.proto.reply_format import (
    WRITTEN_SPACE,
    ArgumentSyntax,
    CallFormat,
    ToolSchema,
    Turn,
    pattern,
)
from engine_core.runner.json_schema.arguments import write_arguments
from engine_core.runner.json_schema.document import Document, SchemaError
from engine_core.runner.json_schema.grammar import Grammar
from engine_core.runner.json_schema.terminals import literal
from engine_core.runner.json_schema.validator import Validator

_ANY_OBJECT = '{"type": "object"}'

# Forcing would pick the tokens of a frame, and so keep a model from writing a tag as one token.
_OPTIONS = '%llguidance {"no_forcing": true}'


class CallsGrammar(NamedTuple):
    lark: str
    checks: dict[str, tuple[ToolSchema, ArgumentSyntax]]  # by the name of a capture
    written: list[Grammar]  # that of each tool's arguments


def write_calls(turn: Turn, loose: bool) -> CallsGrammar:
    """With `loose`, any object passes for any tool's arguments. It raises `ValueError`."""
    grammar = CallsGrammar("", {}, [])
    lines: list[str] = []
    rules: dict[tuple[ToolSchema, ArgumentSyntax], str] = {}
    for syntax in dict.fromkeys(form.arguments for form in turn.format.calls):
        for tool in turn.tools:
            rule = rules[tool, syntax] = f"arguments{len(rules)}"
            written, is_checked = _arguments(tool, syntax, f"t{len(rules)}_", turn.must_call, loose)
            grammar.written.append(written)
            if is_checked:
                grammar.checks[rule] = tool, syntax
            capture = f'[capture="{rule}"]' * is_checked
            lines += [f"{rule}{capture}: {written.root}", written.rules]

    for index, form in enumerate(turn.format.calls):
        neck = _frame(form.neck)
        if form.neck.startswith("«"):  # an optional word would be read as the end of the name
            lines.append(f"NECK{index}: {neck} & ~/[0-9A-Za-z_.-](?s:.*)/")
            neck = f"NECK{index}"
        named = (
            f"{literal(form.spelled(tool.name))} {neck} {rules[tool, form.arguments]}"
            for tool in turn.tools
        )
        lines += [_run(index, form, turn.several_calls), f"call{index}: {' | '.join(named)}"]
    runs = " | ".join(f"run{index}" for index in range(len(turn.format.calls)))
    return grammar._replace(
        lark="\n".join([_OPTIONS, f"start: ({runs}) /{WRITTEN_SPACE}/", *lines])
    )


def _run(index: int, form: CallFormat, several: bool) -> str:
    call = f"call{index} {_frame(form.tail)}"
    more = f"({_frame(form.separator + form.head)} {call})*" * several
    start = _frame(" " + (form.opening + form.head).lstrip())
    closing = _frame(form.closing and " " + form.closing)
    return f"run{index}: {start} {call} {more} {closing}"


def _frame(frame: str) -> str:
    return f"/{pattern(frame, WRITTEN_SPACE)}/" if frame else ""


def _arguments(
    tool: ToolSchema, syntax: ArgumentSyntax, prefix: str, must_call: bool, loose: bool
) -> tuple[Grammar, bool]:
    """Its grammar, and whether its calls are validated too. A schema that no grammar can follow
    gets that of any object. Only a strict tool is refused, and only if no call could be valid."""
    try:
        if loose and tool.strict:
            Validator(Document(tool.parameters))
        elif not loose:
            document = Document(tool.parameters)
            if is_checked := tool.strict or must_call:
                Validator(document)  # if it cannot be built, say so now
            return write_arguments(document, syntax, prefix), is_checked
    except SchemaError as error:
        if tool.strict:
            raise ValueError(f"the schema of the strict tool `{tool.name}` {error}.") from None
    return write_arguments(Document(_ANY_OBJECT), syntax, prefix), tool.strict
