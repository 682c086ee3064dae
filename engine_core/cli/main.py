"""The entry point. A command is a module with `add_arguments` and `run`."""

import argparse
import logging
import os
import signal
import sys
from importlib import import_module
from typing import TYPE_CHECKING

import engine_core
from engine_core.proto.errors import EngineError

if TYPE_CHECKING:  # a core is started before all that is imported
    from engine_core.cli.parser import Parser

COMMANDS = {
    "generate": "stream one answer",
    "chat": "talk with a model",
    "serve": "serve OpenAI's and Anthropic's APIs over HTTP",
    "batch": "answer a file of requests in OpenAI's batch format (also: run-batch)",
    "status": "show each core's state, load and speed",
    "bench": "measure the speed of a core or of any OpenAI-compatible server",
    "simulate": "predict latency under load, and find how many cores some traffic needs",
}

VLLM_COMMANDS = {"run-batch": "batch"}


def main() -> int:
    words = sys.argv[1:]
    command = words.pop(0) if words and words[0] in COMMANDS | VLLM_COMMANDS else None
    command = command and VLLM_COMMANDS.get(command, command)
    if not _launches_core(command, words):
        return _run(command, words)
    from engine_core.client.launch.process import spare_core

    with spare_core():
        return _run(command, words)


def _launches_core(command: str | None, words: list[str]) -> bool:
    """A guess, before the flags can be read. A wrong one costs only time."""
    flags = {word.partition("=")[0] for word in words}
    if command not in ("generate", "chat", "serve", "batch") or flags & {"--connect", "--help"}:
        return False
    opens_with_model = command == "serve" and words and not words[0].startswith("-")
    return bool(opens_with_model or flags & {"--model", "--config"})


def _run(command: str | None, words: list[str]) -> int:
    from engine_core.proto.launch import LOG_FORMAT, lasting_objects

    with lasting_objects():
        module = import_module(f"engine_core.cli.{command or 'core'}")
    parser = _parser(command)
    module.add_arguments(parser)
    logging.basicConfig(format=LOG_FORMAT)
    args = parser.read(words)
    try:
        module.run(args)
    except EngineError as error:
        print(f"engine-core: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`; Python would complain again as it flushes
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0


def _parser(command: str | None) -> "Parser":
    from engine_core.cli.parser import Parser

    if command:
        return Parser(f"engine-core {command}", description=COMMANDS[command])
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        "engine-core",
        usage="engine-core --model X [options]\n       engine-core COMMAND [options]",
        description=f"With no command, run a core for frontends to use.\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    return parser


class _Version(argparse.Action):
    """Looking it up is slow, so it waits until it is asked for."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(engine_core.__version__)
        parser.exit()
