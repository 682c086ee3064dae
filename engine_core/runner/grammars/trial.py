"""The process that does whatever a user's grammar can make slow or fatal, under a CPU limit.

llguidance overflows its stack on a long chain of references, its own limits let some regexes run
for minutes, and a schema can make validation take for ever. In the core, any of those would hurt
every request. Here a job kills only a forked child, and the next is forked in a millisecond.

Each line of the standard input is a job, `[seconds, name, *arguments]`. Each gets one line back:
`{"result": ...}`, `{"problem": text}`, or `{}` if it ran out of time, stack or memory.
"""

import contextlib
import functools
import gc
import json
import os
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import msgspec
from llguidance import LLMatcher, grammar_from
from llguidance.gbnf_to_lark import is_lark_syntax

from engine_core.proto.arguments import to_json
from engine_core.proto.reply_format import ArgumentSyntax, Turn
from engine_core.runner.grammars.calls import write_calls
from engine_core.runner.grammars.limits import explain, parser_limits
from engine_core.runner.json_schema.document import Document, SchemaError
from engine_core.runner.json_schema.grammar import Grammar, write_grammar
from engine_core.runner.json_schema.terminals import BYTES, literal
from engine_core.runner.json_schema.validator import Validator

STACK_BYTES = 2**22  # half of what the core's threads have
MEMORY_BYTES = 2**30
TRIAL_TOKENS = 64

_FATAL_TO_A_JOB = {signal.SIGPROF, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL}
# Strings, comments and regexes are matched only so that a %json inside one is passed over.
_LARK_PART = re.compile(
    r'"(?:\\.|[^"\\])*"|(?:#|//).*|/(?:\\.|[^/\\])+/|<[^<>\s]+>'
    r"|^[ \t]*(?P<rule>[\w-]+)(?=\s*[:\[])|(?P<schema>%json\s*)",
    re.MULTILINE,
)


class Check(NamedTuple):
    """What a finished output is validated against."""

    subject: str  # the rule or the tool, if the output has several
    schema: str
    syntax: Any = None  # the fields of an `ArgumentSyntax`, if the text is a call's arguments


def translate(kind: Any, text: str) -> dict[str, Any]:
    """Into a grammar that llguidance has survived, and what is needed to check its outputs."""
    checks: dict[str, Check] = {}  # by the name of its capture
    schemas: list[Grammar] = []

    def rules_for(schema: str, rule: str) -> str:
        try:
            Validator(document := Document(schema))  # if it cannot be built, say so now
            written = write_grammar(document)
        except SchemaError as error:
            raise ValueError(f"the schema{f' of {rule}' if rule else ''} {error}.") from None
        schemas.append(written)
        checks[capture := f"%json {len(checks)}"] = Check(rule, schema)
        return f'start: whole\nwhole[capture="{capture}"]: {written.root}\n{written.rules}\n'

    if kind == "json":
        grammar = LLMatcher.grammar_from_lark(rules_for(text, ""))
    elif kind == "choice":  # one terminal, since a rule can have only so many options
        choices = " | ".join(map(literal, json.loads(text)))
        grammar = LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
    elif kind == "grammar" and is_lark_syntax(text):
        grammar = LLMatcher.grammar_from_lark(_replace_schemas(text, rules_for))
    else:
        grammar = grammar_from(kind, text)
    _walk(grammar, may_name_tokens=kind == "grammar")
    return {"grammar": grammar, "checks": checks, "sets": _sets(schemas) if schemas else None}


def translate_calls(loose: bool, text: str) -> dict[str, Any]:
    """The same for the calls of a `Turn`."""
    turn = msgspec.json.decode(text, type=Turn)
    calls = write_calls(turn, loose)
    try:
        _walk(grammar := LLMatcher.grammar_from_lark(calls.lark), may_name_tokens=False)
    except ValueError:
        if loose:
            raise
        return translate_calls(True, text)
    checks = {
        name: Check(f"`{tool.name}`", tool.parameters, msgspec.to_builtins(syntax))
        for name, (tool, syntax) in calls.checks.items()
    }
    is_json = all(form.arguments.notation == "json" for form in turn.format.calls)
    return {"grammar": grammar, "checks": checks, "sets": _sets(calls.written) if is_json else None}


def find_fault(cache_salt: str | None, *written: tuple[Check, list[str]]) -> str | None:
    """Each check comes with the texts that were written for it."""
    for (subject, schema, syntax), texts in written:
        validator = _validator(cache_salt, schema)
        for text in texts:
            if syntax is not None:
                text = to_json(text, msgspec.convert(syntax, ArgumentSyntax), json.loads(schema))
            if fault := validator.fault(text):
                return f"The output{f' for {subject}' if subject else ''} {fault}."
    return None


def _sets(schemas: list[Grammar]) -> list[str | None]:
    """The keys whose arrays all have uniqueItems."""
    arrays = [pair for each in schemas for pair in each.arrays.items()]
    return list({key for key, _ in arrays} - {key for key, unique in arrays if not unique})


@functools.lru_cache(16)
def _validator(cache_salt: str | None, schema: str) -> Validator:
    """As with a grammar, only requests with the same salt share one."""
    return Validator(Document(schema))


def _replace_schemas(lark: str, rules_for: Callable[[str, str], str]) -> str:
    """Each `%json` becomes a nested grammar of ours, which has its own names."""
    pieces, done, at, rule = [], 0, 0, ""
    while found := _LARK_PART.search(lark, at):
        at, rule = found.end(), found["rule"] or rule
        if found["schema"]:
            _, at = json.JSONDecoder().raw_decode(lark, at)
            rules = rules_for(lark[found.end() : at], f"`{rule}`")
            pieces += [lark[done : found.start()], f"%lark {{\n{rules}}}"]
            done = at
    return "".join([*pieces, lark[done:]])


def _walk(grammar: str, may_name_tokens: bool) -> None:
    matcher = LLMatcher(BYTES, grammar, log_level=0, limits=parser_limits())
    if matcher.is_error() and not may_name_tokens:
        raise ValueError(explain(matcher.get_error()))
    if matcher.is_error():
        # It may only have named a special token, which passes if there is no tokenizer.
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=parser_limits())
        if failed:
            raise ValueError(explain(messages[0]))
    for _ in range(TRIAL_TOKENS):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped():
            break
        matcher.consume_token((allowed & -allowed).bit_length() - 1)


def _serve() -> None:
    functions: list[Callable[..., Any]] = [translate, translate_calls, find_fault]
    jobs = {function.__name__: function for function in functions}
    while (line := sys.stdin.buffer.readline()).endswith(b"\n"):  # a core may die in mid-line
        seconds, name, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # it kills, even inside a library
        try:
            reply = {"result": jobs[name](*arguments)}
        except ValueError as error:
            reply = {"problem": str(error)}
        except (RecursionError, MemoryError):
            reply = {}
        signal.setitimer(signal.ITIMER_PROF, 0)
        _send(reply)


def _send(reply: dict[str, Any]) -> None:
    with contextlib.suppress(BrokenPipeError):  # the core has gone, and so the input ends too
        sys.stdout.buffer.write(json.dumps(reply).encode() + b"\n")
        sys.stdout.buffer.flush()


def main() -> None:
    """Keeps one child serving, until the input ends or SIGTERM comes."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":  # macOS has no such limit
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    sys.setrecursionlimit(3000)
    threading.stack_size(STACK_BYTES)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # an ignored signal cannot be waited for
    signal.pthread_sigmask(signal.SIG_SETMASK, awaited := {signal.SIGCHLD, signal.SIGTERM})
    gc.freeze()
    while child := os.fork():
        ended = 0
        while not ended:
            if signal.sigwait(awaited) == signal.SIGTERM:
                os.kill(child, signal.SIGKILL)
            ended, status = os.waitpid(child, os.WNOHANG)
        if -os.waitstatus_to_exitcode(status) not in _FATAL_TO_A_JOB:
            return
        _send({})
    ThreadPoolExecutor(1).submit(_serve).result()  # a thread, for the size of its stack
