"""What `generate` and `chat` share: their flags, and streaming an answer to a terminal."""

import argparse
import io
import os
import re
import sys
from typing import Annotated, TextIO

import msgspec
from msgspec import Meta

from engine_core.cli.core_choice import add_core_choice, open_frontend
from engine_core.cli.options import add_flags, given_flags, some_fields
from engine_core.cli.parser import Parser
from engine_core.frontend.llm import LLM
from engine_core.frontend.pipeline.prompts import Prompt
from engine_core.proto.config import RequestConfig
from engine_core.proto.errors import EngineUnavailableError
from engine_core.proto.sampling_params import SamplingParams

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DIM, _PLAIN = "\x1b[2m", "\x1b[22m"


class SamplingFlags(msgspec.Struct):
    max_tokens: Annotated[int, Meta(description="the most tokens in an answer")] = 1024
    min_tokens: Annotated[int, Meta(description="the fewest tokens in an answer")] | None = None
    temperature: Annotated[float, Meta(description="0 picks the likeliest token")] | None = None
    top_p: Annotated[float, Meta(description="keep this much of the probability")] | None = None
    top_k: Annotated[int, Meta(description="keep this many tokens")] | None = None
    min_p: Annotated[float, Meta(description="keep tokens this share of the best")] | None = None
    seed: Annotated[int, Meta(description="the same seed gives the same answer")] | None = None
    repetition_penalty: Annotated[float, Meta(description="1 is none")] | None = None
    presence_penalty: Annotated[float, Meta(description="-2 to 2")] | None = None
    frequency_penalty: Annotated[float, Meta(description="-2 to 2")] | None = None
    stop: Annotated[list[str], Meta(description="end the answer here; repeatable")] | None = None
    ignore_eos: Annotated[bool, Meta(description="go on past the end of the answer")] | None = None


TemplateFlags = some_fields(RequestConfig, "chat_template default_chat_template_kwargs")


def add_answer_flags(parser: Parser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_flags(parser, SamplingFlags, "sampling (what is not given follows the model's advice)")
    add_flags(parser, TemplateFlags, "the chat template")
    add_core_choice(parser)


def open_llm(args: argparse.Namespace) -> LLM:
    return open_frontend(LLM, args, **given_flags(args, TemplateFlags))


def opening_messages(args: argparse.Namespace) -> list[dict[str, str]]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def sampling_params(llm: LLM, args: argparse.Namespace) -> SamplingParams:
    given = {"max_tokens": SamplingFlags().max_tokens} | given_flags(args, SamplingFlags)
    return llm.get_default_sampling_params().clone(**given)


def print_answer(llm: LLM, prompt: Prompt, params: SamplingParams) -> dict[str, str]:
    """Print a reply as it is made, and return it as a message. A prompt that is only a string has
    no thought to tell apart. Raise if the engine cuts the reply off."""
    printer = _ReplyPrinter()
    for output in llm.stream(prompt, params):
        [completion] = output.outputs
        if isinstance(prompt, str):
            printer.answer(completion.text)
        for part in completion.parts:
            (printer.think if part.kind == "reasoning" else printer.answer)(part.text)
    printer.end()
    if completion.finish_reason == "abort":
        raise EngineUnavailableError(
            "The answer was cut off: another client paused the engine or put it to sleep. Ask "
            "again when it serves."
        )
    if completion.finish_reason == "length":
        print("[cut off by --max-tokens or the end of the context]", file=sys.stderr)
    return printer.message()


class _ReplyPrinter:
    """Standard output gets the answer alone. The thought goes to standard error."""

    def __init__(self) -> None:
        self._thought: list[str] = []
        self._answer: list[str] = []
        self._thinking = False
        if isinstance(sys.stdout, io.TextIOWrapper):  # the locale's encoding may lack a character
            sys.stdout.reconfigure(errors="replace")

    def think(self, text: str) -> None:
        if not self._thinking:
            self._thinking = True
            _write(sys.stderr, "\n[thinking]\n" if self._answer else "[thinking]\n", dim=True)
        self._thought.append(text)
        _write(sys.stderr, text, dim=True)

    def answer(self, text: str) -> None:
        self._end_thought()
        self._answer.append(text)
        _write(sys.stdout, text)

    def end(self) -> None:
        self._end_thought()
        _write(sys.stdout, "\n")

    def message(self) -> dict[str, str]:
        reasoning = {"reasoning_content": "".join(self._thought)} if self._thought else {}
        return {"role": "assistant", "content": "".join(self._answer)} | reasoning

    def _end_thought(self) -> None:
        """With one blank line."""
        if self._thinking:
            self._thinking = False
            _write(sys.stderr, "\n" if self._thought[-1].endswith("\n") else "\n\n")


def _write(stream: TextIO, text: str, dim: bool = False) -> None:
    if stream.isatty():
        # A model repeats what it is shown, and a terminal would obey escape codes.
        text = _CONTROL.sub("", text)
        if dim and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR"):
            text = f"{_DIM}{text}{_PLAIN}"  # for each piece, so that Ctrl-C leaves nothing dim
    print(text, end="", file=stream, flush=True)
