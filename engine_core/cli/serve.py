"""`engine-core serve`: the OpenAI API over HTTP."""

import argparse
import logging
import os
import signal

from engine_core.cli.core_choice import add_core_choice, open_core
from engine_core.cli.options import add_flags, read_flags
from engine_core.cli.parser import Parser
from engine_core.frontend.api.config import ModelOptions
from engine_core.frontend.http.options import API_KEY_VARIABLES, ServerOptions
from engine_core.proto.errors import ConfigError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    add_flags(parser, ServerOptions, "the server")
    add_flags(parser, ModelOptions, "the model, as clients see it")
    add_core_choice(parser)


def run(args: argparse.Namespace) -> None:
    # These are slow, and --help does not need them.
    from engine_core.frontend.http.server import serve
    from engine_core.frontend.http.worker_pool import serve_with_workers

    # An empty variable is refused like an empty flag: it may be a secret that failed to load.
    variable = next((name for name in API_KEY_VARIABLES if name in os.environ), None)
    if "api_key" not in args and variable:
        if not os.environ[variable]:
            raise ConfigError(f"${variable} is empty. Set it to a key, or unset it to need none.")
        args.api_key = [os.environ[variable]]
    logging.getLogger("engine_core").setLevel(logging.INFO)
    options = read_flags(args, ServerOptions)
    options.check()
    # Until it serves. A container's first process would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    start = serve if options.api_server_count == 1 else serve_with_workers
    start(lambda: open_core(args), options, read_flags(args, ModelOptions))
