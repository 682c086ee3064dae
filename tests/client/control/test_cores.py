"""Control of cores in processes of their own: several cores, several clients, and restarts."""

import asyncio
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from subprocess import TimeoutExpired

import psutil
import pytest

from engine_core import (
    AsyncLLM,
    ControlError,
    ControlTimeoutError,
    EngineUnavailableError,
    InvalidRequestError,
    LLMEngine,
    SamplingParams,
)
from engine_core.proto.messages import Add, Call, EngineCoreRequest, Reply
from tests.client.control.engines import PARAMS, PROMPT, answers, bits, finish, tensors_of
from tests.frontend.http.servers import ENDLESS, SLOW, Server
from tests.processes import Core, RawClient, wait_until

FLAGS = ("--threads", "1", "--num-speculative-tokens", "0")


def states(engine):
    return [core.control for core in engine.get_cores()]


def restart(engine, rank):
    before = engine.get_cores()[rank]
    os.kill(before.pid, signal.SIGKILL)
    wait_until(lambda: (now := engine.get_cores()[rank].info) and now != before.info)


def test_a_launched_core_that_restarts_never_serves_older_weights(
    tiny_model, trained, new, old, tmp_path
):
    folder = shutil.copytree(trained, tmp_path / "step")
    with LLMEngine(tiny_model, data_parallel_size=2, threads=1) as engine:
        engine.update_weights(folder)
        restart(engine, 0)  # it reads the checkpoint again
        wait_until(lambda: states(engine)[0].weights_version == 1)
        assert answers(engine, data_parallel_rank=0) == new

        shutil.copy(tiny_model / "model.safetensors", folder)
        restart(engine, 1)  # the checkpoint has changed, so it stays out
        wait_until(lambda: states(engine)[1].num_missing_weights)
        assert answers(engine, data_parallel_rank=1) == new

        engine.update_weights(tensors_of(tiny_model))
        assert states(engine)[0] == states(engine)[1]
        assert answers(engine, data_parallel_rank=1) == old


def test_an_attached_core_that_restarts_waits_for_all_of_the_tensors(
    tiny_model, trained, new, new_address
):
    address, tensors = new_address(), list(tensors_of(trained).items())
    with Core.real(tiny_model, address, *FLAGS) as core, LLMEngine.connect(address) as engine:
        with LLMEngine.connect(address) as trainer:
            trainer.update_weights(tensors)
        assert engine.generate(PROMPT, PARAMS).weights_version == 1
        core.kill()
        core.wait()
        with Core.real(tiny_model, address, *FLAGS):
            with pytest.raises(EngineUnavailableError, match=r"version 0 .* version 1"):
                answers(engine)
            [stale] = engine.get_cores()
            assert stale.activity == "stale"
            assert "version 0 of the weights, and the newest is 1" in stale.reason
            engine.update_weights(tensors[:5])
            with pytest.raises(EngineUnavailableError, match="lacks 16"):
                answers(engine)
            engine.update_weights(tensors[5:])
            assert answers(engine) == new


@pytest.fixture(scope="module")
def pair(tiny_model, new_address, tmp_path_factory):
    """Only the first may profile."""
    profiling = ("--profile-dir", str(tmp_path_factory.mktemp("traces")))
    with (
        Core.real(tiny_model, new_address(), *FLAGS, *profiling) as one,
        Core.real(tiny_model, new_address(), *FLAGS) as other,
    ):
        yield one, other


@pytest.fixture
def both(pair, tiny_model):
    with LLMEngine.connect(*(core.address for core in pair)) as engine:
        engine.resume_generation()
        engine.update_weights(tiny_model)
        yield engine


def test_a_request_that_was_kept_across_an_update_outlasts_its_core(both, trained):
    def run_a_little():
        """The core may finish the request before it reads the pause, so try until it does not."""
        both.resume_generation()
        both.add_request("r", PROMPT, PARAMS.clone(max_tokens=400), data_parallel_rank=0)
        while not both.step():
            pass
        both.pause_generation("keep")
        both.step()
        return both.has_unfinished_requests()

    wait_until(run_a_little)
    both.update_weights(trained)
    both.remove_core(0)
    both.resume_generation()
    output = finish(both)["r"]
    assert (output.error, len(output.outputs[0].token_ids)) == (None, 400)
    assert output.weights_version == output.first_weights_version + 1


def test_a_core_refuses_a_request_that_must_go_on_under_older_weights(both, pair):
    version = states(both)[0].weights_version
    with RawClient(pair[0].address) as raw:
        raw.send(Add(0, EngineCoreRequest("r", [9], output_token_ids=[9]), 0, version - 1))
        failure = next(raw.outputs()).failure
    assert failure.kind == "unavailable" and "lost its core" in failure.message


def test_a_failure_on_one_core_comes_with_each_cores_result(both):
    with pytest.raises(ControlError, match=r"Core 1: Profiling is off") as failure:
        both.start_profile()
    assert failure.value.results[0] is None
    assert isinstance(failure.value.results[1], InvalidRequestError)


def test_a_call_that_times_out_names_the_late_core_and_changes_no_weights(both, pair, trained, old):
    pair[1].send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: psutil.Process(pair[1].pid).status() == psutil.STATUS_STOPPED)
        with pytest.raises(ControlTimeoutError, match=r"cores \[(0, )?1\]"):
            both.update_weights(trained, timeout=0.05)
    finally:
        pair[1].send_signal(signal.SIGCONT)
    assert [answers(both, data_parallel_rank=rank) for rank in (0, 1)] == [old, old]


@pytest.mark.parametrize("fate", ["leaves", "stalls"])
def test_an_update_ends_when_its_client_does_not_finish_it(both, pair, trained, old, fate):
    with RawClient(pair[0].address) as raw:
        raw.send(Call(0, "begin_update", ["u", str(trained), 0, 1e6 if fate == "leaves" else 0.1]))
        while not isinstance(reply := raw.receive(), Reply):
            pass
        assert reply.failure is None
        if fate == "leaves":
            raw.socket.close()
        assert answers(both, data_parallel_rank=0) == old


def test_a_thread_can_resume_while_another_waits(both, old):
    both.pause_generation()
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(answers, both)
        wait_until(lambda: both._pipeline.outputs.requests)
        both.resume_generation()
        assert waiting.result() == old


def test_streams_go_on_through_updates_each_on_one_version(
    both, pair, tiny_model, trained, old, new
):
    async def main(llm):
        first = (await llm.update_weights(tiny_model))[0].weights_version
        seen, updating = set(), True

        async def stream():
            while updating or len(seen) < 2:
                [*_, output] = [each async for each in llm.generate(PROMPT, PARAMS)]
                version = output.weights_version - first
                assert output.first_weights_version == output.weights_version
                assert bits(output) == (old, new)[version % 2]
                seen.add(version)

        streams = [asyncio.create_task(stream()) for _ in range(4)]
        while not seen and not streams[0].done():
            await llm.execute_dummy_batch()
        for weights in (trained, tensors_of(tiny_model), tensors_of(trained)):
            await llm.update_weights(weights)
        updating = False
        await asyncio.gather(*streams)

    with AsyncLLM.connect(*(core.address for core in pair)) as llm:
        asyncio.run(main(llm))


def test_a_paused_core_sleeps_through_its_watchdog(new_address):
    with (
        Core.fake(new_address(), step_timeout=2) as core,
        LLMEngine.connect(core.address) as engine,
    ):
        engine.add_request("r", SLOW, SamplingParams(max_tokens=4000))
        engine.pause_generation("keep")
        used = sum(psutil.Process(core.pid).cpu_times()[:2])
        with pytest.raises(TimeoutExpired):
            core.wait(3)
        assert sum(psutil.Process(core.pid).cpu_times()[:2]) - used < 0.05


def test_the_admin_routes(both, pair, trained, new):
    body = {"prompt": PROMPT["prompt_token_ids"], "max_tokens": 12, "seed": 3, "ignore_eos": True}
    with Server.on(pair[0], "--enable-admin-api") as server:

        def post(path, body=None):
            reply = server.post(path, body)
            assert reply.status == 200, reply.raw
            return reply.json

        assert post("/add_core", {"address": pair[1].address}) == {"rank": 1}
        assert post("/sleep?level=2")["cores"].keys() == {"0", "1"}
        assert server.get("/is_sleeping").json == {"is_sleeping": True}
        assert [server.get(path).status for path in ("/health", "/ready")] == [200, 503]
        refusal = server.complete(**body)
        assert (refusal.status, refusal.error["code"]) == (503, "engine_unavailable")
        post("/wake_up?tags=weights&tags=kv_cache")
        error = server.post("/update_weights", {"path": str(trained / "missing")}).error
        assert error["param"] == "path" and error["message"].startswith("path must be")
        post("/update_weights", {"path": str(trained), "version": 1000})
        answer = post("/v1/completions", body | {"return_token_ids": True})
        assert (answer["choices"][0]["token_ids"], answer["weights_version"]) == (new[0], 1000)

        post("/pause?mode=keep&clear_cache=false")
        assert server.get("/is_paused").json == {"is_paused": True}
        for path in ("/resume", "/reset_prefix_cache", "/reset_encoder_cache"):
            post(path)
        assert post("/remove_core?rank=1") == {"rank": 1}
        post("/start_profile")
        post("/execute_dummy_batch")
        assert os.path.isfile(post("/stop_profile")["traces"]["0"])
        for path in ("/sleep?level=x", "/sleep?levl=2", "/remove_core?rank=0", "/collective_rpc"):
            assert server.post(path, None).status == 400
        assert server.get("/ready").status == 200


def test_any_server_process_takes_a_call_but_none_changes_the_cores(new_address):
    flags = ("--enable-admin-api", "--api-server-count", 2)
    with Core.fake(new_address()) as core, Server.on(core, *flags) as server:
        with server.stream(**ENDLESS) as response:
            assert server.post("/sleep?level=0", None).status == 200
            assert b'"finish_reason":"abort"' in response.read()
        assert {server.complete(prompt="hi").status for _ in range(6)} == {503}
        assert server.post("/add_core", {"address": core.address}).status == 409
