"""`dns://NAME:PORT`: real cores on several loopback addresses come and go with a name's records."""

import asyncio
import contextlib
import json
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine_core import (
    LLM,
    AsyncLLM,
    ConfigError,
    EngineDeadError,
    LLMEngine,
    RequestOutputKind,
    SamplingParams,
)
from engine_core.client import discovery
from tests.frontend.http.servers import Server, on_core
from tests.frontend.http.test_workers import frozen, workers
from tests.processes import COMMAND, Core, wait_until
from tests.resolver import Resolver, free_port

NAME = "cores.test"
A, B, NOBODY = "127.0.0.2", "127.0.0.3", "127.0.0.4"
PARAMS = SamplingParams(
    max_tokens=60, ignore_eos=True, seed=1, logprobs=1, output_kind=RequestOutputKind.CUMULATIVE
)


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def cores(tiny_model, port):
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("ENGINE_CORE_SECRET", "a secret of enough characters")
        yield {
            host: stack.enter_context(
                Core.real(tiny_model, f"tcp://{host}:{port}", "--threads", "1")
            )
            for host in (A, B)
        }


@pytest.fixture
def resolver(tmp_path, monkeypatch, cores):
    resolver = Resolver(tmp_path, NAME)
    resolver.answer([A])
    monkeypatch.setattr(socket, "getaddrinfo", resolver.getaddrinfo)
    monkeypatch.setattr(discovery, "LOOK_UP_SECONDS", 0.01)
    yield resolver
    resolver.answer([])  # which lets go of a thread that hangs
    # None may outlast the patch, or it would ask the system's resolver.
    wait_until(lambda: all(each.name != "discovery" for each in threading.enumerate()))


@pytest.fixture
def name(port):
    return f"dns://{NAME}:{port}"


def states(cores):
    return {core.address[6:].partition(":")[0]: core.state for core in cores}


def finish(engine):
    finals = {}
    while engine.has_unfinished_requests():
        finals |= {output.request_id: output.outputs for output in engine.step()}
    return finals


def test_requests_move_off_a_core_that_leaves_the_name(resolver, name, cores):
    with LLMEngine.connect(name) as engine:
        expected = engine.generate("hello", PARAMS).outputs
        with frozen(cores[A].pid):  # so that only the other can finish them
            for index in range(4):
                engine.add_request(str(index), "hello", PARAMS)
            resolver.answer([B])
            assert list(finish(engine).values()) == [expected] * 4
        assert [(core.rank, core.address) for core in engine.get_cores()] == [(1, cores[B].address)]
        resolver.answer([B, A, A])
        wait_until(lambda: states(engine.get_cores()) == {A: "ready", B: "ready"})
        assert engine.generate("hello", PARAMS, data_parallel_rank=2).outputs == expected


def test_an_unlisted_core_stays_until_a_listed_one_is_ready(resolver, name):
    with LLM.connect(name) as llm:
        for answer, expected in [([], {}), ([NOBODY], {NOBODY: "down"})]:
            resolver.answer(answer)
            resolver.await_look_ups()
            assert states(llm.get_cores()) == {A: "ready"} | expected
            assert llm.generate("hello", PARAMS, use_tqdm=False)[0].finished
        resolver.answer([B])
        wait_until(lambda: states(llm.get_cores()) == {B: "ready"})


def test_a_resolver_that_fails_or_hangs_costs_no_core_and_holds_up_nothing(resolver, name, caplog):
    async def use(llm):
        resolver.answer("fail")
        await asyncio.to_thread(resolver.await_look_ups)
        await asyncio.to_thread(resolver.await_look_ups)
        resolver.answer("hang")
        await asyncio.to_thread(resolver.hanging.wait)
        assert states(await llm.get_cores()) == {A: "ready", NOBODY: "down"}
        assert [output async for output in llm.generate("hello", PARAMS, "0")][-1].finished

    resolver.answer([A, NOBODY])
    with AsyncLLM.connect(name) as llm:  # closing does not wait for the look-up either
        asyncio.run(use(llm))
    assert caplog.text.count(f"Cannot look up {NAME}: Temporary failure") == 1


def test_it_starts_with_no_core_and_waits_for_the_first(resolver, name):
    resolver.answer([])
    with pytest.raises(EngineDeadError, match=f"in 0.2 s. The name {NAME} has no IPv4 address"):
        LLM.connect(name, timeout=0.2)
    with ThreadPoolExecutor() as threads:
        connecting = threads.submit(LLM.connect, name)
        resolver.await_look_ups()
        assert not connecting.done()
        resolver.answer([B])
        with connecting.result() as llm:
            assert states(llm.get_cores()) == {B: "ready"}


def test_a_core_that_was_given_by_address_is_not_the_names_to_remove(resolver, name, cores):
    with LLM.connect(name, cores[A].address) as llm:
        resolver.answer([B])
        wait_until(lambda: states(llm.get_cores()) == {A: "ready", B: "ready"})


def test_server_processes_follow_the_name_under_the_same_ranks(resolver, name, cores):
    def rows():
        return [(c["rank"], c["address"], c["state"]) for c in server.get("/status").json["cores"]]

    flags = ["--connect", name, "--api-server-count", 2]
    with Server(*flags, env=resolver.environment()) as server:
        resolver.answer([B])
        for idle in workers(server):
            with frozen(idle):
                wait_until(lambda: rows() == [(1, cores[B].address, "ready")])
                assert server.post("/v1/completions", {"prompt": "a"}, on_core(1)).status == 200
        assert server.metric("e2e_request_latency_seconds_count", engine="1") == 2


def test_status_shows_a_names_cores(resolver, name):
    resolver.answer([A, B])
    command = [COMMAND, "status", "--json", "--connect", name, "--timeout", "60"]
    report = json.loads(subprocess.check_output(command, env=resolver.environment()))
    assert [core["state"] for core in report["cores"]] == ["ready", "ready"]


@pytest.mark.parametrize(
    "place",
    ["", "a", "a:", "a:0", "a:65536", ":1", "a..b:1", "é:1", "a:1\n", "/a:1", "a" * 64 + ":1"],
)
def test_a_malformed_name_is_refused(resolver, place):
    with pytest.raises(ConfigError, match="Use dns://NAME:PORT"):
        LLM.connect(f"dns://{place}")


def test_a_name_needs_a_secret(resolver, name, monkeypatch):
    monkeypatch.delenv("ENGINE_CORE_SECRET")
    with pytest.raises(ConfigError, match="needs a shared secret"):
        LLM.connect(name)
    assert resolver.num_look_ups == 0
