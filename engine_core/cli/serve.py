"""`engine-core serve`: OpenAI's and Anthropic's APIs over HTTP."""

import argparse
import logging
import os
import signal
import socket
from collections.abc import Callable
from functools import partial

from engine_core.cli.core_choice import add_models, models_opener
from engine_core.cli.options import add_flags, read_flags
from engine_core.cli.parser import Parser
from engine_core.frontend.api.opening import OpenedModel
from engine_core.frontend.http import port
from engine_core.frontend.http.options import API_KEY_VARIABLES, ServerOptions
from engine_core.proto.errors import ConfigError
from engine_core.proto.launch import lasting_objects

Serve = Callable[[socket.socket, list[OpenedModel], ServerOptions], None]


def add_arguments(parser: Parser) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    add_flags(parser, ServerOptions, "the server")
    add_models(parser)


def run(args: argparse.Namespace) -> None:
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

    # Mistakes that need no model, such as a taken port, are found before one loads.
    import_server = partial(_import_server, options)
    open_models = models_opener(args, import_server)
    with port.bind(options) as listener, open_models() as models:
        import_server()(listener, models, options)


def _import_server(options: ServerOptions) -> Serve:
    """It is slow, so it is done while the cores load, and --help is spared it."""
    with lasting_objects():
        if options.api_server_count == 1:
            from engine_core.frontend.http.server import serve

            return serve
        from engine_core.frontend.http.worker_pool import serve_with_workers

        return serve_with_workers
