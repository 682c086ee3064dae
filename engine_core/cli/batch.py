"""`engine-core batch`: answer a file of requests, and go on where an earlier run stopped."""

import argparse
import sys
from pathlib import Path

from engine_core.cli.core_choice import add_models, models_opener
from engine_core.cli.parser import Parser
from engine_core.frontend.telemetry.terminal import printable
from engine_core.proto.errors import ConfigError
from engine_core.proto.launch import lasting_objects


def add_arguments(parser: Parser) -> None:
    for short, name, meaning in (
        ("-i", "--input-file", "the requests, as JSON, one a line"),
        ("-o", "--output-file", "where rows go; ids that it has answers for are not run again"),
    ):
        parser.add_argument(short, name, type=Path, required=True, metavar="FILE", help=meaning)
    add_models(parser)


def run(args: argparse.Namespace) -> None:
    with lasting_objects():  # it is slow, and --help does not need it
        from engine_core.frontend.batch.runner import run_batch

    tally = run_batch(models_opener(args), args.input_file, args.output_file)
    earlier = f" ({tally.earlier} in an earlier run)" if tally.earlier else ""
    print(f"{tally.answered} answered{earlier}, {tally.failed} failed.", file=sys.stderr)
    if tally.first_failure:
        print(f"The first failure: {printable(tally.first_failure, 1000)}", file=sys.stderr)
        print("Fix the causes and run this again to redo the failed lines.", file=sys.stderr)
    if tally.changed:
        raise ConfigError(
            f"{tally.changed} of the lines have changed since their ids were answered. Remove "
            f"their rows from {args.output_file}, or choose another output file."
        )
    if not tally.answered:
        raise ConfigError(f"No request in {args.input_file} could be answered.")
