"""Real cores are killed, frozen, stopped and removed in mid-stream, and a reader cannot tell."""

import asyncio
import os
import signal
from unittest.mock import Mock

import psutil
import pytest
import uvloop

from engine_core import (
    LLM,
    AsyncLLM,
    ConfigError,
    ContextLengthError,
    EngineDeadError,
    InvalidRequestError,
    LLMEngine,
    RequestFailedError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from engine_core.backends.cpu.instruction_sets import UNFUSED, available_instruction_sets
from engine_core.proto.launch import Launch
from tests.processes import Core, wait_until, wavering_memory
from tests.tiny_tokenizers import FAIL, HANG, PAUSE

LONG = {"max_tokens": 300, "ignore_eos": True, "seed": 7, "logprobs": 2, "prompt_logprobs": 1}
KINDS = [
    {"temperature": 0},
    {"n": 3, "top_p": 0.9},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.3, "bad_words": ["cat"]},
    {"structured_outputs": StructuredOutputsParams(regex="[a-z]{250}END[a-z]{9}"), "stop": "END"},
]
ONE_AT_A_TIME = {"max_num_seqs": 1, "threads": 1}  # so that most of the work is still to do
SLOW = SamplingParams(max_tokens=60, seed=1)


def run_all(engine, midway=lambda: None):
    for index, kind in enumerate(KINDS * 2):
        params = SamplingParams(**LONG, **kind, output_kind=RequestOutputKind.CUMULATIVE)
        engine.add_request(str(index), "hello world", params)
    while not (first := engine.step()):
        pass
    finals = {output.request_id: output for output in first}
    midway()
    while engine.has_unfinished_requests():
        finals |= {output.request_id: output for output in engine.step()}
    return {name: (final.outputs, final.prompt_logprobs) for name, final in finals.items()}


@pytest.fixture(scope="module")
def undisturbed(tiny_core):
    with LLMEngine.connect(tiny_core.address) as engine:
        return run_all(engine)


def text(stream):
    return "".join(output.outputs[0].text for output in stream)


@pytest.mark.parametrize("size", [1, 2], ids=["restarted", "moved"])
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSTOP", "SIGTERM"])
def test_every_kind_of_request_keeps_its_bits(tiny_model, undisturbed, own_sockets, size, name):
    with LLMEngine(tiny_model, data_parallel_size=size, **ONE_AT_A_TIME) as engine:
        victim = engine.get_cores()[0].pid
        assert run_all(engine, lambda: os.kill(victim, signal.Signals[name])) == undisturbed
        wait_until(lambda: not psutil.pid_exists(victim))
        wait_until(lambda: all(c.state == "ready" and c.pid for c in engine.get_cores()))
    assert list(own_sockets.iterdir()) == []


@pytest.mark.skipif(UNFUSED in available_instruction_sets(), reason="it has its own bits")
def test_streams_keep_their_bits_from_one_instruction_set_to_another(
    tiny_model, tiny_core, undisturbed, new_address
):
    env = os.environ | {"ENGINE_CORE_INSTRUCTION_SET": "portable"}
    with (
        Core.real(tiny_model, new_address(), "--threads=1", "--max-num-seqs=1", env=env) as first,
        LLMEngine.connect(first.address) as engine,
    ):

        def replace_it():
            engine.add_core(tiny_core.address)
            assert first.stats()["num_running_reqs"]
            first.kill()

        assert run_all(engine, replace_it) == undisturbed


def test_cores_are_added_and_removed_while_serving(tiny_model, tiny_core, undisturbed, monkeypatch):
    launches = Mock(wraps=Launch)
    monkeypatch.setattr("engine_core.client.launch.supervisor.Launch", launches)
    with LLMEngine(tiny_model, **ONE_AT_A_TIME) as engine:
        first = engine.get_cores()[0].pid

        def swap():
            assert (engine.add_core(tiny_core.address), engine.add_core()) == (1, 2)
            engine.remove_core(0)

        assert run_all(engine, swap) == undisturbed
        assert not psutil.pid_exists(first)
        assert [Launch(*call.args).seat for call in launches.call_args_list] == [0, 1]  # a GPU each
        engine.remove_core(1)
        assert [core.rank for core in engine.get_cores()] == [2]
        for rank, cause in (2, "the last one"), (0, "no core 0"):
            with pytest.raises(ConfigError, match=cause):
                engine.remove_core(rank)
    assert tiny_core.poll() is None


def test_a_core_that_thaws_delivers_nothing_stale_and_serves_again(new_address, fake_core):
    with Core.fake(new_address()) as core, LLM.connect(core.address, fake_core.address) as llm:
        expected = text(llm.stream([PAUSE], SLOW))
        stream = llm.stream([PAUSE], SLOW, data_parallel_rank=0)
        opening = text([next(stream)])
        core.send_signal(signal.SIGSTOP)
        while llm.get_cores()[0].state == "ready":
            opening += text([next(stream)])
        core.send_signal(signal.SIGCONT)
        assert opening + text(stream) == expected
        wait_until(lambda: llm.get_cores()[0].state == "ready")
        core.wait_until_idle()


def test_a_frontend_serves_again_when_a_core_returns_after_its_waiters_gave_up(new_address):
    address = new_address()
    with Core.fake(address):
        llm = LLM.connect(address, recovery_timeout=1)
        expected = text(llm.stream([9], SLOW))
    with llm:
        with pytest.raises(EngineDeadError, match="within 1 s"):
            llm.generate([9])
        with Core.fake(address):
            assert text(llm.stream([9], SLOW)) == expected


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_async_streams_wait_out_a_restart_and_health_tells_the_truth(new_address, fake_core, run):
    async def read(llm):
        return [output async for output in llm.generate([PAUSE], SLOW)][-1].outputs

    async def main(core):
        async with AsyncLLM.connect(core.address, recovery_timeout=60) as llm:
            expected = await read(llm)
            reader = asyncio.create_task(read(llm))
            await anext(llm.generate([9]))
            core.kill()
            while (await llm.get_cores())[0].state == "ready":
                await asyncio.sleep(0)
            with pytest.raises(EngineDeadError, match="No core is ready"):
                await llm.check_health()
            with await asyncio.to_thread(Core.fake, core.address):
                assert await reader == expected
                await llm.check_health()
                assert await llm.add_core(fake_core.address) == 1
                await llm.remove_core(0)
                assert await read(llm) == expected

    with Core.fake(new_address()) as core:
        run(main(core))


def test_a_request_that_kills_cores_fails_alone(new_address):
    cores = [Core.fake(new_address()) for _ in range(5)]
    with cores[0], cores[1], cores[2], cores[3], cores[4]:
        with LLM.connect(*(core.address for core in cores)) as llm:
            *others, poison = llm.generate([[PAUSE]] * 10 + [[HANG, FAIL]], SLOW)
        assert isinstance(poison.error, RequestFailedError)
        assert [len(each.outputs[0].token_ids) for each in others] == [60] * 10
        assert wait_until(lambda: sum(core.poll() is not None for core in cores) == 4)


def test_cores_that_would_give_other_outputs_are_refused_by_name(
    tiny_model, tiny_core, new_address
):
    difference = "kv_cache_dtype is 'float32', not 'float16'"
    with Core.real(tiny_model, new_address(), "--kv-cache-dtype", "float32") as other:
        with pytest.raises(ConfigError, match="kv_cache_dtype"):
            LLM.connect(tiny_core.address, other.address)
        with LLM.connect(tiny_core.address) as llm:
            with pytest.raises(ConfigError, match=difference):
                llm.add_core(other.address)
            assert len(llm.get_cores()) == 1


def test_restarts_and_siblings_inherit_the_context_that_memory_left_the_first_core(
    tiny_model, tmp_path
):
    params = SamplingParams(max_tokens=None, ignore_eos=True, seed=1)
    with (
        wavering_memory(tmp_path, 250_000, 450_000),
        LLM(tiny_model, data_parallel_size=2, threads=1) as llm,
    ):
        [expected] = llm.generate([9], params)
        assert 1 + len(expected.outputs[0].token_ids) == llm.max_model_len < 512
        before = llm.get_cores()
        stream = llm.stream([9], params)
        tokens = next(stream).outputs[0].token_ids
        for core in before:
            os.kill(core.pid, signal.SIGKILL)
        tokens += [token for output in stream for token in output.outputs[0].token_ids]
        assert tokens == expected.outputs[0].token_ids
        boots = {core.info.boot_id for core in before}
        wait_until(lambda: all(c.info and c.info.boot_id not in boots for c in llm.get_cores()))
        contexts = {core.info.max_model_len for core in before + llm.get_cores()}
        assert contexts == {llm.max_model_len}


def test_a_request_too_long_for_the_only_core_left_fails_with_the_numbers(new_address, fake_core):
    with Core.fake(new_address(), max_model_len=50) as small:
        with LLM.connect(small.address, fake_core.address) as llm:
            assert llm.max_model_len == 50
        with LLM.connect(fake_core.address, small.address) as llm:
            llm.remove_core(0)
            short, long = llm.generate([[9] * 10, [9] * 40], SamplingParams(max_tokens=20))
    assert (short.error, len(long.outputs[0].token_ids)) == (None, 10)
    assert isinstance(long.error, ContextLengthError)
    assert "50 tokens" in str(long.error) and "4096" in str(long.error)


def test_a_different_core_on_an_old_address_gets_no_request(tiny_model, new_address):
    address = new_address()
    with Core.fake(address):
        llm = LLM.connect(address, recovery_timeout=0.2)
    with llm, Core.real(tiny_model, address):
        wait_until(lambda: llm.get_cores()[0].state == "refused")
        with pytest.raises(EngineDeadError, match="its backend is 'cpu', not 'fake'"):
            llm.generate([9])


def test_one_core_cannot_be_used_twice(fake_core, runtime_folder):
    (runtime_folder / "alias.sock").symlink_to(fake_core.address.removeprefix("ipc://"))
    for second in (fake_core.address, f"ipc://{runtime_folder}/alias.sock"):
        with pytest.raises(ConfigError, match=r"already in use|the same core"):
            LLM.connect(fake_core.address, second)


def test_ranks_pin_requests_and_calls_reach_every_core(new_address, fake_core):
    prompt = list(range(260, 300))
    with Core.fake(new_address()) as core, LLM.connect(fake_core.address, core.address) as llm:

        def cached(rank):
            return llm.generate(prompt, data_parallel_rank=rank)[0].num_cached_tokens

        llm.reset_prefix_cache()  # other tests use the first core too
        assert [cached(0), cached(1), cached(0), cached(1)] == [0, 0, 32, 32]
        llm.reset_prefix_cache()
        assert [cached(0), cached(1)] == [0, 0]
        with pytest.raises(
            InvalidRequestError, match=r"data_parallel_rank must be one of \[0, 1\]"
        ):
            cached(2)
