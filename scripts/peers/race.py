"""Races `engine-core serve` against other engines, and prints a Markdown table.

Only one engine runs at a time, freshly started for each workload, and they take turns to go
first. Each round is saved as it ends. The file keeps the rounds that this run does not replace.
"""

import argparse
import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec
import uvloop

from engine_core.backends.host import usable_cores
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.families import read_spec
from engine_core.proto.errors import ConfigError, EngineError
from engine_core.tools.bench.driver import measure
from engine_core.tools.bench.summary import LatencyLimits
from engine_core.tools.bench.target import BenchError
from engine_core.tools.bench.workloads import DEFAULT_NAMES, WORKLOADS, Workload
from scripts.harness import SMOLLM2_360M, new_parser, positive
from scripts.peers.comparison import OURS, WEIGHTS, Comparison, Distance, Entrant, Round, Run
from scripts.peers.distance import Original
from scripts.peers.engines import LLAMA_FLAGS, Engine, chosen_engines
from scripts.peers.roofline import Machine, Shape
from scripts.peers.servers import unwind_on_signals
from scripts.rounds import in_turn


class Entry(NamedTuple):
    engine: Engine
    rival_of: list[str]


def line_up(args: argparse.Namespace) -> dict[Entrant, Entry]:
    """A peer's format runs once in a round, however many of ours it stands against."""
    field: dict[Entrant, Entry] = {}
    for weights, engine in itertools.product(args.weights, chosen_engines(args)):
        if format := engine.format_for(WEIGHTS[weights]):
            entry = field.setdefault(Entrant(engine.name, format), Entry(engine, []))
            if engine.name != OURS:
                entry.rival_of.append(weights)
    # Our two 16-bit entrants are compared with each other too, so they run side by side.
    kinds = list(dict.fromkeys(each.gguf_type for each in WEIGHTS.values()))

    def place(entrant: Entrant) -> tuple[int, bool]:
        [weights, *_] = field[entrant].rival_of or [entrant.format]
        return kinds.index(WEIGHTS[weights].gguf_type), entrant != (OURS, "16-bit")

    return {entrant: field[entrant] for entrant in sorted(field, key=place)}


def read_shape(model: str) -> Shape:
    """This also fetches the weights, so that no server's start waits for a download."""
    return Shape.of(read_spec(Checkpoint.open(model, None, with_weights=True)))


def measure_machine(threads: int) -> Machine:
    command = [sys.executable, "-m", "scripts.bench.machine_limits", f"--threads={threads}"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        raise BenchError("machine_limits failed. It needs a C++ compiler: install one, or set CXX.")
    return msgspec.json.decode(done.stdout, type=Machine)


async def time_run(
    engine: Engine, format: str, workload: Workload, shape: Shape
) -> dict[str, float]:
    async with engine.start(format, workload, shape) as target:
        [result] = (await measure(target, [workload], LatencyLimits())).results
    if result.history == "stand_ins":
        raise BenchError(f"In {workload.name}, the server could not take its answers back.")
    if None in result.figures.values():
        raise BenchError(f"In {workload.name}, answers came whole, so no gap could be timed.")
    return {name: value for name, value in result.figures.items() if value is not None}


async def divergence(engine: Engine, format: str, original: Original, shape: Shape) -> float:
    async with engine.start(format, WORKLOADS["batch"], shape) as target:
        return await original.divergence_of(target)


def race(args: argparse.Namespace) -> Comparison:
    field, model = line_up(args), args.model
    for entrant, (engine, _) in field.items():
        engine.model_in(entrant.format)  # a missing file must not end the race an hour in
    shape = read_shape(model)
    machine = measure_machine(args.threads)
    comparison = load(args.output) if args.output.exists() else Comparison(machine=machine)
    comparison.note_machine(machine)
    comparison.shapes[model] = shape
    save(comparison, args.output)

    for number, name in itertools.product(range(args.rounds), args.workloads):
        if number == 0 and not args.add_rounds:
            comparison.forget(comparison.rounds_of(model, name, args.weights))
        runs = []
        for entrant in in_turn(field, len(comparison.rounds_of(model, name, args.weights))):
            engine, rival_of = field[entrant]
            figures = uvloop.run(time_run(engine, entrant.format, WORKLOADS[name], shape))
            shown = ", ".join(f"{figure} {value:.1f}" for figure, value in figures.items())
            print(f"round {number + 1}, {name}, {entrant}: {shown}", file=sys.stderr)
            runs.append(Run(entrant, rival_of, figures))
        comparison.rounds.append(Round(model, name, runs))
        save(comparison, args.output)

    if args.text:
        original = Original(model, args.text.read_text(encoding="utf-8-sig"), args.threads)
        for entrant, (engine, _) in field.items():
            kl = uvloop.run(divergence(engine, entrant.format, original, shape))
            print(f"{entrant}: a KL divergence of {kl:.2g}", file=sys.stderr)
            comparison.note_distance(Distance(model, entrant, kl))
            save(comparison, args.output)
    return comparison


def load(path: Path) -> Comparison:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Comparison)
    except ValueError as error:
        raise ConfigError(f"{path} is not a comparison ({error}). Choose another file.") from None


def save(comparison: Comparison, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_bytes(comparison.to_json())
    draft.replace(path)


def parse_arguments() -> argparse.Namespace:
    parser = new_parser(__doc__, SMOLLM2_360M)
    add = parser.add_argument_group("the peers, each raced if it is named").add_argument
    add("--llama-server", type=os.path.expanduser, metavar="PATH", help="llama.cpp's server")
    add("--ik-llama-server", type=os.path.expanduser, metavar="PATH", help="ik_llama.cpp's")
    add("--gguf", default="", help="the same model's GGUF files, with {} for the type, as Q4_0")
    add("--llama-flags", help=f"(default: {LLAMA_FLAGS}; one slot for agent)")
    add("--openvino", metavar="FOLDERS", help="its exports, with {} for the type, as fp16")
    add("--vllm", type=os.path.expanduser, metavar="PYTHON", help="an interpreter that has vLLM")
    add("--vllm-preload", default="", metavar="LIBRARIES", help="LD_PRELOAD for vLLM alone")
    add("--vllm-dtype", default="float32", help="bfloat16 if the processor has it")
    add = parser.add_argument
    add("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    add("--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT_NAMES)
    add("--rounds", type=int, default=3, help="0 only prints the saved table (default: 3)")
    add("--add-rounds", action="store_true", help="keep the saved rounds of these cases too")
    add("--text", type=Path, help="also measure each entrant's distance from float32 on this text")
    add("--threads", type=positive, default=usable_cores(), help="for all (default: %(default)s)")
    add("--output", type=Path, default="build/comparison.json", help="(default: %(default)s)")
    args = parser.parse_args()
    if args.rounds < 0:
        parser.error("--rounds must be at least 0")
    return args


def main() -> None:
    args = parse_arguments()
    unwind_on_signals()
    try:
        comparison = race(args) if args.rounds or args.text else load(args.output)
    except (EngineError, OSError, UnicodeDecodeError, ModuleNotFoundError) as error:
        sys.exit(f"race: {error}")
    print(comparison.to_markdown())


if __name__ == "__main__":
    main()
