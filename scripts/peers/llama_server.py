"""Races `engine-core serve` against llama.cpp's llama-server, and prints a Markdown table.

Only one server runs at a time, freshly started for each workload, and they take turns to go
first. Each round is saved as it ends. The file keeps the cases that this run does not measure.
"""

import argparse
import contextlib
import http.client
import itertools
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from engine_core.backends.host import usable_cores
from engine_core.frontend.telemetry.terminal import printable
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.families import read_spec
from engine_core.proto.errors import ConfigError, EngineError
from engine_core.tools.bench.driver import measure
from engine_core.tools.bench.http_target import HttpTarget
from engine_core.tools.bench.summary import LatencyLimits
from engine_core.tools.bench.target import BenchError
from engine_core.tools.bench.workloads import DEFAULT_NAMES, WORKLOADS
from scripts.harness import COMMAND, SMOLLM2_360M, new_parser, positive
from scripts.peers.comparison import WEIGHTS, Case, Comparison, Round
from scripts.peers.roofline import Machine, Shape
from scripts.rounds import in_turn

OURS = "engine-core"
HOST = "127.0.0.1"
START_SECONDS = 600
STOP_SECONDS = 10

LLAMA_FLAGS = "-np 16 -c 40960 -fa on"
"""A slot for each stream of `batch`, each long enough for `deep`, and flash attention."""

LLAMA_FLAGS_FOR_TURNS = "-np 1 -c 16384 -fa on"
"""One long slot. An answer's text may make more tokens than the model wrote."""

SEE_DOCS = "docs/bench.md says how to build llama.cpp and make its GGUF files."


def our_command(args: argparse.Namespace, weights: str) -> list[str]:
    model = gguf_path(args, weights) if WEIGHTS[weights].same_file else args.model
    command = [COMMAND, "serve", "--model", model]
    command += ["--threads", str(args.threads), "--num-speculative-tokens", "0"]
    return command + WEIGHTS[weights].flags.split()


def gguf_path(args: argparse.Namespace, weights: str) -> str:
    return os.path.expanduser(str(args.gguf).replace("{}", WEIGHTS[weights].gguf_type))


def find_peers(args: argparse.Namespace, usual_flags: str = LLAMA_FLAGS) -> dict[str, list[str]]:
    """Each peer's command without its model, by its name, version and flags."""
    common = shlex.split(usual_flags) if args.llama_flags is None else args.llama_flags
    wanted = {"llama.cpp": [args.llama_server, *common, "--offline"]}
    if args.ik_llama_server:  # it is faster with its weights repacked
        wanted["ik_llama.cpp"] = [args.ik_llama_server, *common, "--run-time-repack"]
    peers = {}
    for name, (program, *flags) in wanted.items():
        if not shutil.which(program):
            raise ConfigError(
                f"There is no program {program!r}. Give llama-server's path as "
                f"LLAMA_SERVER to make, or as --llama-server. {SEE_DOCS}"
            )
        said = subprocess.run([program, "--version"], capture_output=True, text=True)
        version = [line for line in (said.stdout + said.stderr).splitlines() if "version" in line]
        setup = "; ".join([name, *version[:1], shlex.join(flags)])
        peers[setup] = [program, *flags, "-t", str(args.threads)]
    return peers


def check_files(args: argparse.Namespace) -> None:
    if "{}" not in args.gguf:
        raise ConfigError(
            "Name the model's GGUF files as GGUF to make, or as --gguf, with {} for the type: "
            f"'gguf/360M-{{}}.gguf'. {SEE_DOCS}"
        )
    for weights in args.weights:
        if not os.path.isfile(path := gguf_path(args, weights)):
            raise ConfigError(f"There is no {path}, which {weights} is raced against. {SEE_DOCS}")


def read_shape(model: str) -> Shape:
    """This also fetches the weights, so that no server's start waits for a download."""
    return Shape.of(read_spec(Checkpoint.open(model, None, with_weights=True)))


def measure_machine(threads: int) -> Machine:
    command = [sys.executable, "-m", "scripts.bench.machine_limits", f"--threads={threads}"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    if done.returncode:
        raise BenchError("machine_limits failed. It needs a C++ compiler: install one, or set CXX.")
    return msgspec.json.decode(done.stdout, type=Machine)


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[int]:
    """Run a server on a free loopback port until the block ends."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    # Both servers read options from the environment too, but only the flags may count.
    settings = ("LLAMA_", "ENGINE_CORE_API_KEY", "VLLM_API_KEY")
    env = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    command = [*command, "--host", HOST, "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            wait_until_ready(server, port)
            yield port
        except BenchError as error:
            lines = Path(log.name).read_text(errors="replace").splitlines()
            tail = "\n".join(map(printable, lines[-10:]))
            raise BenchError(f"{error}\nThe log of `{shlex.join(command)}` ends:\n{tail}") from None
        finally:
            stop(server)


def wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while list_models(port) is None:
        if server.poll() is not None:
            raise BenchError(f"The server exited with status {server.returncode} as it started.")
        if time.monotonic() > deadline:
            raise BenchError(f"The server was not ready after {START_SECONDS} s.")
        time.sleep(0.01)


def list_models(port: int) -> Any:
    """The server's /v1/models, or None until its model is loaded."""
    with (
        contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=10)) as connection,
        contextlib.suppress(OSError, http.client.HTTPException),
    ):
        connection.request("GET", "/v1/models")
        response = connection.getresponse()
        if response.status == 200:
            return msgspec.json.decode(response.read())["data"]
    return None


def stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(STOP_SECONDS)
    finally:
        server.kill()
        server.wait()


def unwind_on_signals() -> None:
    """Turn signals into SystemExit, so that `serving` stops its server."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda got, _: sys.exit(128 + got))


def run_case(command: list[str], case: Case, shape: Shape) -> dict[str, float]:
    async def over_http(port: int) -> dict[str, float]:
        async with HttpTarget(f"http://{HOST}:{port}", vocab_size=shape.vocab_size) as target:
            report = await measure(target, [WORKLOADS[case.workload]], LatencyLimits())
        figures = report.results[0].figures
        if report.results[0].history == "stand_ins":
            raise BenchError(f"In {case.workload}, the server could not take its answers back.")
        if None in figures.values():
            raise BenchError(f"In {case.workload}, answers came whole, so no gap could be timed.")
        return {name: value for name, value in figures.items() if value is not None}

    with serving(command) as port:
        # MODEL and GGUF are named apart, so it is easy to change only one of them.
        width = list_models(port)[0].get("meta", {}).get("n_embd", shape.hidden_size)
        if width != shape.hidden_size:
            raise ConfigError(
                f"The GGUF file is not of {case.model}: its hidden size is {width}, and the "
                f"model's is {shape.hidden_size}."
            )
        return uvloop.run(over_http(port))


def race(args: argparse.Namespace) -> Comparison:
    usual_peers, peers_for_turns = find_peers(args), find_peers(args, LLAMA_FLAGS_FOR_TURNS)
    check_files(args)
    shape = read_shape(args.model)
    machine = measure_machine(args.threads)
    comparison = load(args.output) if args.output.exists() else Comparison(machine=machine)
    comparison.note_machine(machine)
    comparison.shapes[args.model] = shape
    save(comparison, args.output)

    for number, weights, name in itertools.product(
        range(args.rounds), args.weights, args.workloads
    ):
        case = Case(args.model, weights, name)
        if number == 0 and not args.add_rounds:
            comparison.forget(case)
        peers = peers_for_turns if WORKLOADS[name].takes_turns else usual_peers
        commands = {OURS: our_command(args, weights)}
        commands |= {peer: [*peers[peer], "-m", gguf_path(args, weights)] for peer in peers}
        figures = {}
        for side in in_turn(commands, len(comparison.rounds_of(case))):
            figures[side] = run_case(commands[side], case, shape)
            shown = ", ".join(f"{figure} {value:.1f}" for figure, value in figures[side].items())
            print(f"round {number + 1}, {weights} {name}, {side}: {shown}", file=sys.stderr)
        comparison.rounds.append(Round(case=case, ours=figures.pop(OURS), peers=figures))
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
    add = parser.add_argument
    add("--gguf", default="", help="the same model's GGUF files, with {} for the type, as Q4_0")
    add("--llama-server", default="llama-server", type=os.path.expanduser, metavar="PATH")
    add("--ik-llama-server", type=os.path.expanduser, metavar="PATH", help="a second peer")
    add("--llama-flags", type=shlex.split, help=f"(default: {LLAMA_FLAGS}; one slot for agent)")
    add("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS))
    add("--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT_NAMES)
    add("--rounds", type=int, default=3, help="0 only prints the saved table (default: 3)")
    add("--add-rounds", action="store_true", help="keep the saved rounds of these cases too")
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
        comparison = race(args) if args.rounds else load(args.output)
    except (EngineError, OSError) as error:
        sys.exit(f"llama_server: {error}")
    print(comparison.to_markdown())


if __name__ == "__main__":
    main()
