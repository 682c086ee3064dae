"""Work is placed by what it costs, and small work never waits for large."""

import asyncio
import threading

import pytest

from engine_core import LLM
from engine_core.frontend.api.config import ModelOptions, ServingConfig
from engine_core.frontend.api.openai.completions import CompletionJob
from engine_core.frontend.api.openai.pooling import EmbeddingJob, RerankJob, ScoreJob
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.pipeline.lanes import MAX_INLINE_SIZE, Lanes, charge


def test_large_work_runs_one_at_a_time_and_holds_up_no_small_work():
    lanes, started, release = Lanes(), [], threading.Event()

    def large():
        charge(1_500_000)
        started.append(None)
        loop.call_soon_threadsafe(begun.set)
        release.wait()

    async def main():
        nonlocal loop
        loop = asyncio.get_running_loop()
        waiting = [asyncio.ensure_future(lanes.run(100, large)) for _ in range(40)]
        try:
            await begun.wait()
            assert await lanes.run(9000, lambda: len(started)) == 1
            for task in waiting[2:]:  # their clients hang up
                task.cancel()
            await asyncio.wait(waiting[2:])
        finally:
            release.set()
        await asyncio.gather(*waiting[:2])
        assert await lanes.run(1_500_000, lambda: len(started)) == 2

    loop, begun = None, asyncio.Event()
    asyncio.run(main())


def on_the_loop(work):
    def placed():
        work()
        return threading.current_thread() is threading.main_thread()

    return asyncio.run(Lanes().run(0, placed))


def test_charges_add_up():
    half = MAX_INLINE_SIZE // 2
    assert on_the_loop(lambda: [charge(half) for _ in range(2)])
    assert not on_the_loop(lambda: [charge(half) for _ in range(3)])


QUERY = "the cat " * 100


@pytest.mark.parametrize(
    ("core", "job", "body", "many"),
    [
        ("reranker_core", RerankJob, {"query": QUERY}, "documents"),
        ("reranker_core", ScoreJob, {"text_1": QUERY}, "text_2"),
        ("embedder_core", EmbeddingJob, {"prompt": QUERY, "truncate_prompt_tokens": -1}, "input"),
        ("fake_core", CompletionJob, {"bad_words": [f"w{n}" for n in range(30)]}, "prompt"),
    ],
)
def test_a_short_body_that_asks_for_much_work_leaves_the_loop(request, core, job, body, many):
    with LLM.connect(request.getfixturevalue(core).address) as llm:
        model = ServedModel(llm._pipeline, ServingConfig(ModelOptions()))
        assert on_the_loop(lambda: job(model, body | {many: ["a"]}))
        assert not on_the_loop(lambda: job(model, body | {many: ["a"] * 50}))
