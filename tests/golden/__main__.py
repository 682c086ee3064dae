"""Checks that this machine gives the golden outputs, or renews them. It needs no torch."""

import argparse
import sys
import tempfile
from pathlib import Path

from engine_core.backends.cpu.instruction_sets import best_instruction_set
from tests.golden.cases import CASES
from tests.golden.record import Record


def compute(name, instruction_set):
    with tempfile.TemporaryDirectory() as folder:
        return CASES[name](instruction_set, Path(folder, "model"))


def check(names, instruction_set):
    """Returns how many differ."""
    record, faults = Record(), 0
    for name in names:
        if fault := record.fault(name, compute(name, instruction_set)):
            print(f"{instruction_set}: {name}: {fault}.", flush=True)
            faults += 1
    print(f"{instruction_set}: {len(names) - faults} of {len(names)} cases gave the golden bits.")
    return faults


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.golden", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", help="the starts of some cases' names (default: all)")
    add("--instruction-set", nargs="+", default=[best_instruction_set()], metavar="NAME")
    add("--skip", nargs="+", default=[], metavar="CASE", help="such as: real")
    add("--renew", action="store_true", help="record what all cases give now")
    args = parser.parse_args()
    if args.renew:
        results = {name: compute(name, args.instruction_set[0]) for name in CASES}
        try:
            return Record().renew(results)
        except ValueError as error:
            sys.exit(str(error))
    names = [name for name in CASES if name.startswith(tuple(args.cases) or "")]
    if not (names := [name for name in names if not name.startswith(tuple(args.skip))]):
        parser.error(f"no case is left; there are {', '.join(CASES)}")
    sys.exit(sum(check(names, each) for each in args.instruction_set) > 0)


if __name__ == "__main__":
    main()
