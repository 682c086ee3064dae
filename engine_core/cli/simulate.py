"""`engine-core simulate`: predict latency under load, and plan capacity."""

import argparse
import contextlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from engine_core.cli.options import add_flags, given_flags, list_flags, read_flags, some_fields
from engine_core.cli.parser import Parser
from engine_core.cli.reports import STDOUT, check_writable, open_console, write_json, writing
from engine_core.client.core_client import CoreClient
from engine_core.proto.config import EngineConfig, PoolConfig, make_config, make_pool_config
from engine_core.proto.errors import ConfigError
from engine_core.proto.extras import missing
from engine_core.proto.limits import MAX_DEADLINE_MS
from engine_core.tools.simulation.calibration import measure_profile
from engine_core.tools.simulation.planning import MAX_CORES, Goal
from engine_core.tools.simulation.profile import CoreProfile, read_profile
from engine_core.tools.simulation.study import Report, Search, conclusions, study
from engine_core.tools.simulation.traces import MAX_REQUESTS, MAX_TOKENS, Trace, read_trace
from engine_core.tools.simulation.traffic import DeadlineClass, Shape, Traffic, make_traffic

DEFAULT_REQUESTS = 1000
PLOT_SUFFIXES = (".svg", ".png")

Text = Annotated[str, Meta(min_length=1)]
Deadline = Annotated[float, Meta(gt=0, le=MAX_DEADLINE_MS)]
Factor = Annotated[float, Meta(ge=1e-6, le=1e6)]
Length = Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
Policy = Literal["fifo", "slai", "deadline"]


def _help(description: str) -> Meta:
    return Meta(description=description)


class TrafficFlags(msgspec.Struct, kw_only=True):
    trace: Annotated[Text, _help("a CSV or JSONL file of lengths, and perhaps times")] | None = None
    speed_up: Annotated[list[Factor], _help("replay the trace this much faster")] | None = None
    request_rate: Annotated[list[Factor], _help("Poisson arrivals, a second")] | None = None
    num_prompts: (
        Annotated[int, Meta(ge=1, le=MAX_REQUESTS), _help("(default: all of a trace, or 1000)")]
        | None
    ) = None
    input_len: Annotated[Length, _help("tokens in each prompt, with no trace")] = 128
    output_len: Annotated[Length, _help("tokens in each answer, with no trace")] = 128
    tbt_deadline_ms: Annotated[Deadline, _help("every request's, between tokens")] | None = None
    ttft_deadline_ms: Annotated[Deadline, _help("every request's, for its first")] | None = None
    deadline_class: (
        Annotated[list[Text], _help("SHARE:TBT_MS[:TTFT_MS], for a mix of deadlines")] | None
    ) = None
    seed: Annotated[int, Meta(ge=0), _help("fixes Poisson arrivals and the classes' members")] = 0


class QuestionFlags(msgspec.Struct, kw_only=True):
    scheduling_policy: Annotated[list[Policy], _help("(default: deadline)")] | None = None
    cores: (
        Annotated[list[Annotated[int, Meta(ge=1, le=MAX_CORES)]], _help("(default: 1)")] | None
    ) = None
    find: Annotated[Search, _help("the fewest cores, or the highest rate")] | None = None
    plot: Annotated[Text, _help("draw latency against load in this .svg or .png")] | None = None
    json: Annotated[Text, _help("also write the report to this file; - for stdout")] | None = None


class SourceFlags(msgspec.Struct, kw_only=True):
    profile: Annotated[Text, _help("read it from this file")] | None = None
    connect: Annotated[Text, _help("measure the running core at this address")] | None = None
    calibration_seconds: Annotated[
        float, Meta(ge=0, le=3600), _help("about how long a measured core is kept busy")
    ] = 20.0
    save_profile: Annotated[Text, _help("write it to this file")] | None = None


LaunchFlags = some_fields(
    EngineConfig,
    "model revision load_format dtype quantization kv_cache_dtype backend device threads "
    "kv_cache_memory_bytes gpu_memory_utilization enforce_eager batch_invariant "
    "async_scheduling model_impl trust_remote_code tokenizer download_dir",
)
SecretFlags = some_fields(PoolConfig, "secret_file")


def add_arguments(parser: Parser) -> None:
    add_flags(parser, TrafficFlags, "the traffic")
    add_flags(parser, QuestionFlags, "the runs")
    add_flags(parser, Goal, "the goal")
    add_flags(parser, SourceFlags, "a core's profile: its speed and its sizes")
    add_flags(parser, CoreProfile, "the profile by hand; these override what is read or measured")
    add_flags(parser, LaunchFlags, "launching a core to measure")
    add_flags(parser, SecretFlags, "reaching a core over tcp")
    parser.epilog = (
        "Repeat --scheduling-policy, --cores, --speed-up or --request-rate to run every "
        "combination, and --deadline-class for each class."
    )


def run(args: argparse.Namespace) -> None:
    # Whatever can be refused is refused before a core is measured.
    question, goal = read_flags(args, QuestionFlags), read_flags(args, Goal)
    source = read_flags(args, SourceFlags)
    read_flags(args, CoreProfile)
    check_writable("--save-profile", source.save_profile)
    only_saving = source.save_profile and not any(
        given_flags(args, struct) for struct in (TrafficFlags, QuestionFlags, Goal)
    )
    loads = [] if only_saving else _loads(args, question)
    if loads:
        _check_question(question, goal, loads)

    profile = _profile(args, source)
    if source.save_profile:
        write_json(profile, "--save-profile", source.save_profile)
    if loads:
        policies, sizes = question.scheduling_policy or ["deadline"], question.cores or [1]
        report = study(profile, policies, sizes, loads, goal, question.find)
        _publish(report, question, quiet_stdout=STDOUT in (question.json, source.save_profile))


def _loads(args: argparse.Namespace, question: QuestionFlags) -> list[Traffic]:
    flags = read_flags(args, TrafficFlags)
    classes = _classes(flags)
    if not flags.trace:
        count = flags.num_prompts or DEFAULT_REQUESTS
        trace = Trace([Shape(flags.input_len, flags.output_len)] * count, None)
    elif "input_len" in args or "output_len" in args:
        raise ConfigError("--trace has lengths of its own: drop --input-len and --output-len.")
    else:
        trace = read_trace(Path(flags.trace), flags.num_prompts)

    if trace.times and not flags.request_rate:
        recorded = make_traffic(trace.shapes, trace.times, classes, flags.seed)
        return [recorded.sped_up(factor) for factor in flags.speed_up or [1]]
    if flags.speed_up:
        raise ConfigError("--speed-up needs a --trace with times, and no --request-rate.")
    if not flags.request_rate and question.find != "capacity":
        raise ConfigError("Say when requests come: give --request-rate, or a --trace with times.")
    poisson = make_traffic(trace.shapes, None, classes, flags.seed)
    if poisson.rate is None:  # a lone request
        return [poisson]
    return [poisson.at_rate(rate) for rate in flags.request_rate or [1]]


def _classes(flags: TrafficFlags) -> list[DeadlineClass]:
    """A class that leaves a deadline out takes the one given for every request."""
    classes = []
    for text in flags.deadline_class or ["1"]:
        share, *rest = [part.strip() or None for part in text.split(":")]
        try:
            numbers = [part and float(part) for part in (share, *rest, *[None] * (2 - len(rest)))]
            given = msgspec.convert(numbers, tuple[Deadline, Deadline | None, Deadline | None])
        except ValueError:
            raise ConfigError(
                f"--deadline-class must be SHARE:TBT_MS[:TTFT_MS] with positive numbers, like "
                f"0.05:100:2000, but is {text!r}."
            ) from None
        tbt, ttft = given[1] or flags.tbt_deadline_ms, given[2] or flags.ttft_deadline_ms
        classes.append(DeadlineClass(given[0], tbt, ttft))
    return classes


def _check_question(question: QuestionFlags, goal: Goal, loads: list[Traffic]) -> None:
    sizes = len(question.cores or [1])
    if question.find:
        goal.check_bounds_queue(loads[0])
        if (sizes if question.find == "cores" else len(loads)) > 1:
            varied = "--cores" if question.find == "cores" else "--request-rate or --speed-up"
            raise ConfigError(f"--find {question.find} takes one {varied}, as its first guess.")
    check_writable("--json", question.json)
    if question.plot is None:
        return
    if not question.plot.lower().endswith(PLOT_SUFFIXES):
        raise ConfigError(f"--plot must name an .svg or a .png file, but is {question.plot!r}.")
    if not question.find and sizes == len(loads) == 1:
        raise ConfigError(
            "--plot needs several loads: repeat --request-rate, --speed-up or --cores."
        )
    if obstacle := missing("matplotlib", "plot"):
        raise ConfigError(f"--plot cannot be drawn, since {obstacle}")
    check_writable("--plot", question.plot)


def _profile(args: argparse.Namespace, source: SourceFlags) -> CoreProfile:
    by_hand, launch = given_flags(args, CoreProfile), given_flags(args, LaunchFlags)
    if launch and "model" not in launch:
        raise ConfigError(f"Only a launched core takes {list_flags(launch)}: give --model.")
    if sum(map(bool, (source.profile, source.connect, launch))) > 1:
        raise ConfigError("Give only one of --profile, --connect and --model.")

    profile = read_profile(Path(source.profile)) if source.profile else CoreProfile()
    if source.connect or launch:
        pool = make_pool_config(**given_flags(args, SecretFlags))
        if source.connect:
            client = CoreClient.connect([source.connect], None, pool)
        else:
            sizes = given_flags(args, EngineConfig).keys() & by_hand.keys()
            options = launch | {name: by_hand[name] for name in sizes}
            client = CoreClient.launch(make_config(**options, num_speculative_tokens=0), pool)
        with contextlib.closing(client):
            profile = measure_profile(client, source.calibration_seconds)
    profile = msgspec.structs.replace(profile, **by_hand)
    if not profile.is_timed:
        raise ConfigError(
            "Say how long a step takes: measure a core with --model or --connect, read a "
            "--profile, or give --step-fixed-ms and --step-token-ms."
        )
    return profile


def _publish(report: Report, question: QuestionFlags, *, quiet_stdout: bool) -> None:
    from engine_core.tools.simulation.tables import print_outcomes  # --help does not need rich

    console = open_console(stderr=quiet_stdout)
    print_outcomes(report.runs, report.goal, console)
    for line in conclusions(report):
        console.print(line)
    if question.json:
        write_json(report, "--json", question.json)
    if question.plot:
        from engine_core.tools.simulation.plot import plot  # an extra

        with writing("--plot", question.plot) as path:
            plot(report.runs, report.goal.max_median_ttft_ms, path)
