"""`engine-core bench` against real cores, a real server, and servers that misbehave."""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from engine_core.cli import bench
from engine_core.cli.parser import Parser
from engine_core.client.core_client import CoreClient
from engine_core.proto.errors import EngineError
from tests.frontend.http.servers import Server
from tests.processes import COMMAND, Core

FEW = ("--num-prompts", 3, "--request-rate", 1000, "--input-len", 8, "--output-len", 4)


@pytest.fixture
def run(capsys):
    def run(*words):
        parser = Parser("bench")
        parser.register("action", None, argparse._StoreAction)  # a case's flags beat the usual ones
        bench.add_arguments(parser)
        bench.run(parser.read(["--json", "-", *map(str, words)]))
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    return run


@pytest.fixture(scope="module")
def keyed_server(fake_core):
    with Server.on(fake_core, "--api-key", "sesame") as server:
        yield server


def work_done(report):
    counts = ("requests", "prompt_tokens", "output_tokens")
    return {r["workload"]: tuple(r["summary"][name] for name in counts) for r in report["results"]}


def test_the_six_workloads_run_on_a_core(fake_core, tmp_path):
    command = [COMMAND, "bench", "--connect", fake_core.address, "--json", tmp_path / "out.json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    expected = {
        "decode": (3, 3 * 32, 3 * 128),
        "prefill": (3, 3 * 512, 3),
        "deep": (1, 2048, 128),
        "batch": (32, 32 * 128, 32 * 128),
        "prefix": (16, 16 * 1056, 16 * 32),
        "burst": (12, 4 * 16 + 2 * 1536 + 6 * 32, 4 * 160 + 8 * 4),
    }
    assert work_done(json.loads((tmp_path / "out.json").read_text())) == expected
    assert all(name in done.stdout for name in expected) and not done.stderr


def test_a_server_is_measured_under_the_name_that_it_lists(run, keyed_server, monkeypatch):
    monkeypatch.setenv(bench.API_KEY_VARIABLE, "sesame")
    flags = ("--url", keyed_server.url + "/v1/", "--vocab-size", 512, "--max-ttft-ms", 1e9)
    report, table = run("prefix", "poisson", *FEW, *flags)
    assert report["model"] == "fake"
    assert work_done(report) == {"prefix": (16, 16 * 1056, 512), "poisson": (3, 24, 12)}
    assert "16/16" in table and "3/3" in table


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "HTTP 401.*--api-key"),
        (("--api-key", "sesame"), "HTTP 400.*--vocab-size"),
        (("--api-key", "sesame", "--model", "other"), "HTTP 404.*other"),
        (("--api-key", "sesame", "--input-len", 4096), "context of 4100 tokens.* has 4096"),
    ],
)
def test_a_refusal_is_explained(run, keyed_server, flags, message):
    with pytest.raises(EngineError, match=message):
        run(*FEW, "--url", keyed_server.url, *flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), 0),
        (("--num-speculative-tokens", 3), 3),
        (("--draft-model", "d"), None),
        (("--speculative-method", "mtp"), None),
    ],
)
def test_a_launched_core_speculates_only_on_request(run, fake_core, monkeypatch, flags, expected):
    launched = []

    def launch(config, options):
        launched.append(config)
        return CoreClient.connect([fake_core.address], None, options)

    monkeypatch.setattr(CoreClient, "launch", launch)
    run(*FEW, "--model", "any", *flags)
    default = type(launched[0])(model="any").num_speculative_tokens
    assert launched[0].num_speculative_tokens == (default if expected is None else expected)


def test_a_workload_that_does_not_fit_is_refused_before_any_runs(run, new_address):
    with (
        Core.fake(new_address(), max_model_len=1024) as core,
        pytest.raises(EngineError, match=r"deep workload needs a context of 2176.* has 1024"),
    ):
        run("--connect", core.address)


@contextlib.contextmanager
def imitation(models, status, answer):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200 if models else 404, json.dumps({"data": models}).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = answer(body)
            self.reply(*((400, b"refused") if reply is None else (status, reply)))

        def reply(self, status, body):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def stream(count):
    """As llama.cpp sends it: the count comes only in a last chunk with no text."""
    last = {"choices": [{"text": ""}], "usage": {"completion_tokens": count}}
    events = [{"choices": [{"text": "a"}]}] * count + [last]
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()


def test_what_a_server_lists_bounds_the_prompts_and_prints_as_text(run):
    seen = []

    def answer(body):
        seen.extend(body["prompt"])
        return stream(body["max_tokens"])

    with imitation([{"id": "\x1b[2J[/red]", "meta": {"n_vocab": 100}}], 200, answer) as url:
        report, table = run(*FEW, "--url", url)
    assert work_done(report) == {"poisson": (3, 24, 12)} and max(seen) < 100
    assert "[2J[/red]" in table and "\x1b[2J" not in table


def test_an_agent_finds_its_earlier_turns_and_answers_in_the_cache(run, new_address):
    with Core.fake(new_address(), max_model_len=8000) as core, Server.on(core) as server:
        for target in (("--connect", core.address), ("--url", server.url, "--vocab-size", 512)):
            report, table = run("agent", *target)
            [result] = report["results"]
            assert work_done(report) == {"agent": (10, 61_000, 1000)}
            # Every whole block of the turn before, whose last token was never computed.
            cached = sum((length - 1) // 16 * 16 for length in range(4400, 8000, 400))
            assert (result["history"], result["summary"]["cached_tokens"]) == ("token_ids", cached)
            assert "later_ttft_ms" in table and f"{cached:,}" in table


@pytest.mark.parametrize("history", ["text", "stand_ins"])
def test_an_agent_copes_with_a_server_that_gives_no_token_ids(run, history):
    prompts = []

    def answer(body):
        prompts.append(body["prompt"])
        refused = history == "stand_ins" and str in map(type, body["prompt"])
        return None if refused else stream(body["max_tokens"])

    with imitation([{"id": "any"}], 200, answer) as url:
        [result] = run("agent", "--url", url)[0]["results"]
    assert (result["history"], result["summary"]["cached_tokens"]) == (history, None)
    assert len(prompts[-10]) == 4300
    for earlier, later in pairwise(prompts[-10:]):
        said = later[len(earlier) : -300]
        assert later[: len(earlier)] == earlier
        assert said == ["a" * 100] if history == "text" else len(said) == 100


def test_a_deadline_is_sent_only_when_given(run):
    sent = []

    def answer(body):
        sent.append({name: value for name, value in body.items() if "deadline" in name})
        return stream(body["max_tokens"])

    with imitation([{"id": "any"}], 200, answer) as url:
        run(*FEW, "--url", url, "--request-tbt-deadline-ms", 250)
    assert sent == [{}] + [{"tbt_deadline_ms": 250}] * 3  # the first only warms up


def test_a_core_is_sent_each_requests_deadlines(run, fake_core, monkeypatch):
    sent, add = [], CoreClient.add

    def watch(client, handle, request):
        sent.append(request.sampling_params)
        add(client, handle, request)

    monkeypatch.setattr(CoreClient, "add", watch)
    deadlines = ("--request-tbt-deadline-ms", 250, "--request-ttft-deadline-ms", 900)
    run(*FEW, "--connect", fake_core.address, *deadlines)
    assert [(each.tbt_deadline_ms, each.ttft_deadline_ms) for each in sent[1:]] == [(250, 900)] * 3


def test_of_several_models_the_only_one_that_generates_is_measured(run):
    listed = [{"id": task, "supported_tasks": [task]} for task in ("embed", "generate", "score")]
    with imitation(listed, 200, lambda body: stream(body["max_tokens"])) as url:
        assert run(*FEW, "--url", url)[0]["model"] == "generate"


def test_a_named_model_needs_no_listing(run):
    with imitation(None, 200, lambda body: stream(body["max_tokens"])) as url:
        assert run(*FEW, "--url", url, "--model", "mine")[0]["model"] == "mine"


@pytest.mark.parametrize(
    ("names", "status", "body", "message"),
    [
        ("a", 200, stream(5), "asked for 8 tokens and got 5"),
        ("a", 500, b"<p>\x1b[2Jdown", r"HTTP 500: <p> \[2Jdown"),
        ("a", 307, b"", "HTTP 307"),
        ("ab", 200, b"", "lists a, b. Name one with --model"),
    ],
    ids=["short", "error", "redirect", "two models"],
)
def test_a_server_that_does_not_do_the_work_gets_no_figure(run, names, status, body, message):
    with (
        imitation([{"id": name} for name in names], status, lambda _: body) as url,
        pytest.raises(EngineError, match=message),
    ):
        run(*FEW, "--url", url)


def test_an_unreachable_server_is_one_line():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        done = subprocess.run([COMMAND, "bench", "--url", url], capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "") and f"Cannot reach {url}" in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("sprint",), "no workload 'sprint'.*decode"),
        (("decode", "--input-len", 5), "Only the poisson workload takes --input-len"),
        (("--request-rate", 0), "--request-rate"),
        (("--request-rate", "nan"), "--request-rate"),
        (("--max-gap-ms", -1), "--max-gap-ms"),
        (("--api-key", "k"), "Only a server takes --api-key"),
        (("--json", "/no/such/folder/out.json"), "cannot be written"),
        (("--url", "host:port"), "must look like"),
        (("--url", "http://127.0.0.1:port"), "must look like"),
        (("--url", "http://me:secret@"), "must look like"),
        (("--url", "unused", "--threads", 1), "does not go with --threads"),
        (("--url", "unused", "--data-parallel-size", 2), "does not go with --data-parallel-size"),
        (("--url", "unused", "--connect", "unused"), "does not go with --connect"),
        (("--url", "unused", "--api-key", "a\nb"), "printable"),
    ],
)
def test_a_mistake_is_named(run, words, message):
    with pytest.raises(EngineError, match=message):
        run(*words)


def test_help_loads_nothing_slow():
    command = [sys.executable, "-X", "importtime", COMMAND, "bench", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "msgspec" in loaded and not loaded & {"torch", "transformers", "aiohttp"}
