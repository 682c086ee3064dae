"""`engine-core status`, against cores and servers in every state."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from engine_core import LLM, EngineCoreRequest, SamplingParams
from engine_core.frontend.telemetry.status import CoreReport, Load
from engine_core.proto.address import default_address
from engine_core.proto.messages import Add
from tests.frontend.http.servers import Server
from tests.processes import COMMAND, PATIENCE, ROOT, Core, RawClient
from tests.tiny_tokenizers import HANG, PAUSE


def status(*flags, **options):
    command = [COMMAND, "status", *map(str, flags)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def connect(*addresses):
    return [word for address in addresses for word in ("--connect", address)]


def test_it_shows_the_load_that_other_clients_put_on_the_default_core(own_sockets):
    name = "[/red]\x1b[2J\x9b"
    with Core.fake(default_address(), max_num_seqs=2, model=name), LLM.connect() as llm:
        for _ in range(2):
            llm.generate([77] * 40)
        stream = llm.stream([PAUSE], SamplingParams(n=3, max_tokens=4000))
        next(stream)
        as_json, table = status("--json", "--timeout", PATIENCE), status("--timeout", PATIENCE)
    report = json.loads(as_json.stdout)
    [load] = [core["load"] for core in report["cores"]]
    assert (report["model"], load["running"], load["waiting"]) == (name, 2, 1)
    assert load["prefix_cache_hit_rate"] == 32 / 82
    assert load["tokens_per_second"] > 0 and 0 < load["kv_cache_usage"] < 1
    assert ["0", "ready", "2", "1"] in [line.split()[:4] for line in table.stdout.splitlines()]
    assert "39.0%" in table.stdout and "[/red] [2J" in table.stdout
    assert default_address() in table.stdout  # a pipe has no edge to fold it at
    for result in (as_json, table):
        assert result.returncode == 0 and not {"\x1b", "\x9b"} & set(result.stdout)


def test_a_core_that_is_missing_frozen_or_stuck_is_a_row_beside_the_others(new_address, fake_core):
    with (
        Core.fake(new_address()) as frozen,
        Core.fake(new_address()) as stuck,
        RawClient(stuck.address) as client,
    ):
        frozen.send_signal(signal.SIGSTOP)
        client.send(Add(0, EngineCoreRequest("stuck", [HANG], SamplingParams(seed=0))))
        addresses = [new_address(), frozen.address, stuck.address, fake_core.address]
        result = status(*connect(*addresses), "--json")
    cores = json.loads(result.stdout)["cores"]
    assert [core["address"] for core in cores] == addresses
    assert [core["state"] for core in cores] == ["down", "down", "down", "ready"]
    assert "nothing has answered" in cores[0]["reason"] and "long step" in cores[2]["reason"]
    assert (result.returncode, result.stderr) == (1, "engine-core: Ready cores: 1 of 4.\n")


def test_a_paused_core_is_ready_and_its_activity_says_that_it_is_paused(new_address):
    with Core.fake(new_address()) as core, LLM.connect(core.address) as llm:
        llm.pause_generation()
        result = status(*connect(core.address), "--json", "--timeout", PATIENCE)
    [seen] = json.loads(result.stdout)["cores"]
    assert (result.returncode, seen["state"], seen["activity"]) == (0, "ready", "paused")


def test_cores_of_several_models_are_listed_by_model(fake_core, tiny_core, tiny_model):
    result = status(*connect(fake_core.address, tiny_core.address), "--json", "--timeout", PATIENCE)
    cores = [(c["model"], c["rank"], c["state"]) for c in json.loads(result.stdout)["cores"]]
    assert (result.returncode, cores) == (0, [("fake", 0, "ready"), (str(tiny_model), 0, "ready")])


def test_a_core_of_another_fingerprint_is_a_row_that_names_the_difference(
    tiny_core, tiny_model, new_address
):
    with Core.fake(new_address(), model=str(tiny_model)) as namesake:
        result = status(*connect(namesake.address, tiny_core.address), "--timeout", PATIENCE)
    assert result.returncode == 1 and " ready " in result.stdout and " refused " in result.stdout
    assert "its backend is" in " ".join(result.stdout.split())


def test_watching_a_server_needs_its_key_and_outlasts_it(chatless_core):
    with Server.on(chatless_core, "--api-key", "sésame") as server:
        refused = status("--url", server.url, "--api-key", "wrong")
        assert refused.returncode == 1 and "--api-key" in refused.stderr
        command = [COMMAND, "status", "--watch", "--json", "--url", f"{server.url}/v1/"]
        environment = os.environ | {"ENGINE_CORE_API_KEY": "sésame"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as watch:
            try:
                reports = map(json.loads, watch.stdout)
                assert next(reports)["cores"][0]["address"] == chatless_core.address
                server.kill()
                assert "No server answered" in next(r for r in reports if "error" in r)["error"]
            finally:
                watch.send_signal(signal.SIGINT)
        assert watch.returncode == 128 + signal.SIGINT


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--url", "host:port"], "is not like http://"),
        (["--url", "http://127.0.0.1:port"], "is not like http://"),
        (["--url", "http://"], "is not like http://"),
        (["--url", "unused", "--connect", "unused"], "not both"),
        (["--connect", "nowhere"], "not an address"),
    ],
)
def test_a_mistake_is_one_line(flags, remedy):
    result = status(*flags)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and remedy in result.stderr


def test_a_server_that_says_nothing_is_not_waited_for():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        result = status("--url", f"http://127.0.0.1:{mute.getsockname()[1]}", "--timeout", 0.1)
    assert result.returncode == 1 and "No server answered" in result.stderr


def test_help_loads_no_model_library():
    command = [sys.executable, "-X", "importtime", COMMAND, "status", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--watch" in result.stdout
    assert "torch" not in result.stderr and "transformers" not in result.stderr


def test_the_manual_names_every_flag_and_field():
    page = (ROOT / "docs/monitoring.md").read_text()
    flags = set(re.findall(r"--[a-z-]+", status("--help").stdout)) - {"--help"}
    for name in (*flags, *CoreReport.__struct_fields__, *Load.__struct_fields__):
        assert f"`{name}`" in page
