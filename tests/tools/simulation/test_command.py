import argparse
import json
import re
import shlex
import subprocess
import sys

import pytest

from engine_core.cli import simulate
from engine_core.cli.parser import Parser
from engine_core.proto.errors import EngineError
from tests.processes import COMMAND, ROOT

TIMED = "--step-fixed-ms 100 --max-num-seqs 1"
FEW = "--num-prompts 20 --input-len 4 --output-len 2"


def parse(words):
    parser = Parser("simulate")
    parser.register("action", None, argparse._StoreAction)  # a case's flags beat the usual ones
    simulate.add_arguments(parser)
    return parser.read(shlex.split(words))


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{second * 1000},8,1\n" * 6 for second in range(3))
    (tmp_path / "bursts.csv").write_text(
        f"timestamp,input_length,output_length\n{rows}2000,900,1\n"
    )

    def run(words):
        simulate.run(parse(f"--json - {words}"))
        printed = capsys.readouterr()
        return json.loads(printed.out), " ".join(printed.err.split())

    return run


def test_it_says_how_many_cores_a_trace_needs_and_what_did_not_fit(run):
    report, said = run(
        f"{TIMED} --trace bursts.csv --max-model-len 512 --ttft-deadline-ms 200 --find cores"
    )
    assert report["answers"] == [{"policy": "deadline", "cores": 3, "request_rate": 9}]
    assert "deadline at 9 requests a second: 3 cores." in said
    assert "1 of 19 requests exceed the context of 512 tokens" in said


def test_it_finds_a_traces_capacity(run):
    # A burst of six takes 600 ms. At a third of a second apart, the third one's last waits 1,133.
    flags = "--num-prompts 18 --ttft-deadline-ms 1133.4 --find capacity --scheduling-policy fifo"
    report, said = run(f"{TIMED} --trace bursts.csv {flags}")
    assert report["answers"][0]["request_rate"] == pytest.approx(17 / (2 / 3), rel=0.01)
    assert "fifo on 1 core: up to 25." in said


@pytest.mark.slow
def test_every_combination_is_run_and_drawn(run, tmp_path):
    policies = " ".join(f"--scheduling-policy {name}" for name in ("fifo", "slai", "deadline"))
    classes = "--deadline-class 1:150 --deadline-class 3::900 --tbt-deadline-ms 400"
    words = f"{TIMED} {FEW} {policies} {classes} --request-rate 1 --request-rate 3"
    report, _ = run(f"{words} --plot load.svg")
    runs = [(each["policy"], round(each["request_rate"], 6)) for each in report["runs"]]
    assert runs == [(policy, rate) for rate in (1, 3) for policy in ("fifo", "slai", "deadline")]
    assert [(c["requests"], *c["deadlines"].values()) for c in report["runs"][0]["classes"]] == [
        (5, 1, 150, None),
        (15, 3, 400, 900),
    ]
    drawn = (tmp_path / "load.svg").read_text()
    assert all(f"{text}<" in drawn for text in ("fifo", "slai", "150 ms class", "a second"))
    assert run(words)[0] == report


def test_a_speed_up_shortens_the_trace(run):
    report, _ = run(f"{TIMED} --trace bursts.csv --speed-up 1 --speed-up 4")
    assert [each["request_rate"] for each in report["runs"]] == [9, 36]


def test_a_profile_that_names_no_cache_groups_is_of_a_dense_model(run, tmp_path):
    stored = {"step_fixed_ms": 100.0, "max_num_seqs": 1, "kv_cache_tokens": 520, "block_size": 16}
    (tmp_path / "stored.json").write_text(json.dumps(stored))
    report, said = run("--profile stored.json --trace bursts.csv")
    assert report["profile"].items() >= (stored | {"window_pages": 0, "state_pages": 0}).items()
    assert "context of 512 tokens" in said


def test_a_live_core_is_measured_and_its_profile_saved(run, tiny_core, tmp_path):
    saving = f"--connect {tiny_core.address} --calibration-seconds 0 --save-profile core.json"
    simulate.run(parse(saving))
    saved = json.loads((tmp_path / "core.json").read_text())
    assert sum(value for name, value in saved.items() if name.startswith("step_")) > 0
    assert saved["max_model_len"] <= saved["kv_cache_tokens"] != 2**18

    report, _ = run(f"--profile core.json --max-num-seqs 3 --request-rate 1 {FEW}")
    assert report["profile"] == saved | {"max_num_seqs": 3}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--request-rate 1", "Say how long a step takes"),
        (TIMED, "Say when requests come"),
        (f"{TIMED} --request-rate nan", "--request-rate"),
        (f"{TIMED} --request-rate 1 --cores 0", "--cores"),
        ("--request-rate 1 --step-fixed-ms inf", "--step-fixed-ms"),
        (f"{TIMED} --request-rate 1 --speed-up 2", "--speed-up needs a --trace"),
        (f"{TIMED} --trace missing.csv", "Cannot read the trace missing.csv"),
        (f"{TIMED} --trace bursts.csv --input-len 3", "drop --input-len"),
        (f"{TIMED} --trace bursts.csv --deadline-class 5%:100", "SHARE:TBT_MS.*'5%:100'"),
        (f"{TIMED} --trace bursts.csv --deadline-class 1:2:3:4", "SHARE:TBT_MS"),
        (f"{TIMED} --trace bursts.csv --find cores --tbt-deadline-ms 9", "an endless queue"),
        (f"{TIMED} --trace bursts.csv --plot out.svg", "--plot needs several loads"),
        (f"{TIMED} --trace bursts.csv --plot out.txt", "an .svg or a .png"),
        (f"{TIMED} --trace bursts.csv --save-profile no/such.json", "cannot be written"),
        (f"{TIMED} --trace bursts.csv --threads 2", "Only a launched core takes --threads"),
        ("--trace bursts.csv --profile bursts.csv", "not a core's profile"),
        ("--trace bursts.csv --profile any --model any", "only one of"),
    ],
)
def test_a_mistake_is_named(run, words, message):
    with pytest.raises(EngineError, match=message):
        run(words)


def test_a_plot_without_matplotlib_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(EngineError, match=r"pip install 'engine-core\[plot]'"):
        run(f"{TIMED} --trace bursts.csv --cores 1 --cores 2 --plot out.svg")


def test_the_manual_names_every_flag_and_its_commands_parse():
    page = (ROOT / "docs/simulation.md").read_text()
    own = simulate.TrafficFlags, simulate.QuestionFlags, simulate.SourceFlags
    for struct in (*own, simulate.Goal, simulate.CoreProfile):
        for name in struct.__struct_fields__:
            assert re.search(f"`--(\\[no-])?{name.replace('_', '-')}[ `]", page), name
    commands = re.findall(r"^engine-core simulate ([^#\n]*)", page.replace("\\\n", ""), re.M)
    assert len([parse(words) for words in commands]) > 3


def test_help_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", COMMAND, "simulate", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "msgspec" in loaded and not loaded & {"torch", "transformers", "matplotlib", "rich"}
