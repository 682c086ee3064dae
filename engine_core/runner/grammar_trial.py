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
from typing import Any

from llguidance import LLMatcher, grammar_from
from llguidance.gbnf_to_lark import is_lark_syntax

from engine_core.runner.grammar_limits import LIMITS, explain
from engine_core.runner.json_schema.document import Document, SchemaError
from engine_core.runner.json_schema.grammar import write_grammar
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


def translate(kind: Any, text: str) -> dict[str, Any]:
    """Into a grammar that llguidance has survived, and what is needed to check its outputs."""
    schemas: dict[str, tuple[str, str]] = {}  # by the name of its capture: its rule and its text
    arrays: dict[str | None, bool] = {}

    def rules_for(schema: str, rule: str) -> str:
        try:
            Validator(document := Document(schema))  # if it cannot be built, say so now
            written = write_grammar(document)
        except SchemaError as error:
            raise ValueError(f"the schema{f' of {rule}' if rule else ''} {error}.") from None
        for key, unique in written.arrays.items():
            arrays[key] = arrays.get(key, True) and unique
        schemas[capture := f"%json {len(schemas)}"] = rule, schema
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
    _walk(grammar)
    return {"grammar": grammar, "schemas": schemas, "sets": [key for key in arrays if arrays[key]]}


def find_fault(compilation: int, *values: tuple[str, str, list[str]]) -> str | None:
    """Each of `values` is a rule's name, its schema, and the values that were written for it."""
    for rule, schema, texts in values:
        validator = _validator(compilation, schema)
        for text in texts:
            if fault := validator.fault(text):
                return f"The output{f' for {rule}' if rule else ''} {fault}."
    return None


@functools.lru_cache(16)
def _validator(compilation: int, schema: str) -> Validator:
    """Shared only by the requests that share a compilation, and so a cache salt."""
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


def _walk(grammar: str) -> None:
    matcher = LLMatcher(BYTES, grammar, log_level=0, limits=LIMITS)
    if matcher.is_error():
        # It may only have named a special token, which passes if there is no tokenizer.
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
        if failed:
            raise ValueError(explain(messages[0]))
    for _ in range(TRIAL_TOKENS):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped():
            break
        matcher.consume_token((allowed & -allowed).bit_length() - 1)


def _serve() -> None:
    jobs: dict[str, Callable[..., Any]] = {"translate": translate, "find_fault": find_fault}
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
