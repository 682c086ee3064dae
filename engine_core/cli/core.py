"""`engine-core --model X`: a core that any number of frontends can attach to."""

import argparse
import logging
from functools import partial

from engine_core.cli.options import add_flags, given_flags
from engine_core.cli.parser import Parser
from engine_core.proto.address import is_tcp, resolve_address
from engine_core.proto.config import SECRET_FILE_HELP, EngineConfig, make_config
from engine_core.proto.errors import ConfigError
from engine_core.proto.launch import lasting_objects
from engine_core.proto.secret import read_keys


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "--address",
        help="ipc://PATH or tcp://HOST:PORT (default: a socket that is private to you)",
    )
    parser.add_argument("--secret-file", metavar="TEXT", help=SECRET_FILE_HELP)
    parser.add_argument(
        "--probe-port", type=int, metavar="N", help="answer GET /health and /ready on this port"
    )
    add_flags(parser, EngineConfig, "the core")
    parser.add_vllm_flags()


def run(args: argparse.Namespace) -> None:
    with lasting_objects():  # these are slow, and --help does not need them
        from engine_core.core.assembly import assemble_engine
        from engine_core.core.loop import run_core
        from engine_core.core.probes import Probes
        from engine_core.core.ranks.team import abandon_core

    if "model" not in args:
        raise ConfigError("Give --model to start a core, or see `engine-core --help`.")
    logging.getLogger("engine_core").setLevel(logging.INFO)
    keys = read_keys(args.secret_file) if is_tcp(args.address) else None
    config = make_config(**given_flags(args, EngineConfig))
    address = resolve_address(args.address, has_secret=keys is not None)
    probes = None if args.probe_port is None else Probes(address, args.probe_port)

    def on_ready(bound: str) -> None:
        if probes:
            probes.ready = True
        print(f"Listening on {bound}", flush=True)

    assemble = partial(assemble_engine, abandon=partial(abandon_core, address, None))
    run_core(config, address, assemble, on_ready, keys)
