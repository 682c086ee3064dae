import asyncio
import signal

import pytest
import uvloop

from engine_core import (
    AsyncLLM,
    ContextLengthError,
    EngineDeadError,
    RequestFailedError,
    RequestOutputKind,
    SamplingParams,
)
from tests.processes import Core
from tests.tiny_tokenizers import FAIL, PAUSE

GREEDY = SamplingParams(temperature=0, max_tokens=6, output_kind=RequestOutputKind.DELTA)
ENDLESS = GREEDY.clone(max_tokens=None)

on_each_loop = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


@pytest.fixture
def llm(fake_core):
    with AsyncLLM.connect(fake_core.address) as llm:
        yield llm
        fake_core.wait_until_idle()


async def tokens(stream):
    return [token async for output in stream for token in output.outputs[0].token_ids]


@on_each_loop
@pytest.mark.slow
def test_3000_streams_at_once_lose_nothing(llm, run):
    async def main():
        alone = [await tokens(llm.generate([10 + index], GREEDY)) for index in range(30)]
        streams = [llm.generate([10 + index % 30], GREEDY, "one id") for index in range(3000)]
        assert await asyncio.gather(*map(tokens, streams)) == alone * 100
        assert {len(each) for each in alone} == {6}

    run(main())


@on_each_loop
@pytest.mark.parametrize("how", ["cancelled", "dropped"])
def test_a_reader_that_leaves_aborts_its_request(llm, fake_core, run, how):
    async def main():
        stream = llm.generate([PAUSE], ENDLESS.clone(n=4))
        await anext(stream)
        if how == "cancelled":
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(tokens(stream), 0.05)
        else:
            del stream
        await asyncio.to_thread(fake_core.wait_until_idle)

    run(main())


def test_abort_ends_a_stream_with_a_last_output(llm):
    async def main():
        stream = llm.generate([PAUSE], ENDLESS, "mine")
        await anext(stream)
        await llm.abort("unknown")
        await llm.abort("mine")
        return [output async for output in stream][-1]

    last = asyncio.run(main())
    assert (last.finished, last.outputs[0].finish_reason) == (True, "abort")


def test_it_outlives_a_loop(llm):
    assert asyncio.run(tokens(llm.generate([9], GREEDY))) == asyncio.run(
        tokens(llm.generate([9], GREEDY))
    )
    assert asyncio.run(llm.reset_prefix_cache())
    assert asyncio.run(llm.get_supported_tasks()) == ("generate",)


def test_bad_requests_raise_beside_a_live_stream(llm):
    async def main():
        live = asyncio.create_task(tokens(llm.generate([PAUSE], GREEDY)))
        for prompt in ("x" * 10**7, "x" * 10**5):
            with pytest.raises(ContextLengthError):
                await anext(llm.generate(prompt))
        with pytest.raises(RequestFailedError):
            await anext(llm.generate([FAIL]))
        await llm.check_health()
        return await live

    assert len(asyncio.run(main())) == 6


@on_each_loop
@pytest.mark.parametrize("how", ["killed", "frozen", "closed"])
def test_every_waiter_learns_that_the_core_is_gone(new_address, run, how):
    async def main(core):
        async with AsyncLLM.connect(core.address, recovery_timeout=0.2) as llm:
            streams = [llm.generate([PAUSE], ENDLESS) for _ in range(2)]
            await anext(streams[0])
            waiters = asyncio.gather(*map(tokens, streams), return_exceptions=True)
            await anext(llm.generate([9]))
            if how == "closed":
                llm.close()
            else:
                core.send_signal(signal.SIGKILL if how == "killed" else signal.SIGSTOP)
            assert [type(each) for each in await waiters] == [EngineDeadError] * 2
            with pytest.raises(EngineDeadError):
                await llm.check_health()

    with Core.fake(new_address(), max_num_seqs=3) as core:
        run(main(core))


def test_it_launches_its_own_core(tiny_model):
    async def main():
        async with AsyncLLM(tiny_model) as llm:
            return await tokens(llm.generate("hello", GREEDY.clone(ignore_eos=True)))

    assert len(asyncio.run(main())) == 6
