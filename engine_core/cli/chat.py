"""`engine-core chat`: a conversation in the terminal."""

import argparse
import contextlib
import io
import sys

from engine_core.cli.answering import (
    add_answer_flags,
    open_llm,
    opening_messages,
    print_answer,
    sampling_params,
)
from engine_core.cli.parser import Parser
from engine_core.proto.errors import (
    ContextLengthError,
    EngineUnavailableError,
    InvalidRequestError,
    RequestFailedError,
)


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--allow-control-tokens",
        action="store_true",
        help="let a control token in a message, such as <|im_end|>, be one",
    )
    add_answer_flags(parser)


def run(args: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    if isinstance(sys.stdin, io.TextIOWrapper):  # a line in another encoding is refused by itself
        sys.stdin.reconfigure(errors="surrogateescape")

    with open_llm(args) as llm:
        params = sampling_params(llm, args)
        messages = opening_messages(args)
        print("Ctrl-C stops an answer, /clear forgets the chat, Ctrl-D leaves.", file=sys.stderr)
        while (line := _read_line()) is not None:
            if line == "/clear":
                messages = opening_messages(args)
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    prompt = llm.render_chat(asked, allow_control_tokens=args.allow_control_tokens)
                    messages = [*asked, print_answer(llm, prompt, params)]
                except KeyboardInterrupt:
                    print("\n[stopped; this turn is forgotten]", file=sys.stderr)
                except ContextLengthError as error:
                    print(f"{error} /clear starts afresh.", file=sys.stderr)
                except (InvalidRequestError, EngineUnavailableError, RequestFailedError) as error:
                    print(f"{error} This turn is forgotten.", file=sys.stderr)


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return None
