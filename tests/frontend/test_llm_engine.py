import math
import os
import signal
from collections import defaultdict

import numpy as np
import pytest

from engine_core import (
    ContextLengthError,
    EngineCoreRequest,
    InvalidRequestError,
    LLMEngine,
    RequestFailedError,
    RequestOutputKind,
    SamplingParams,
)
from engine_core.runner.model_runner import ModelRunner
from tests.bad_input import BAD_PARAMS, BAD_PROMPT_IDS
from tests.processes import Core, wait_until
from tests.tiny_tokenizers import FAIL, PAUSE

GREEDY = SamplingParams(temperature=0, max_tokens=8)
ENDLESS = SamplingParams(max_tokens=None)


@pytest.fixture
def engine(fake_core):
    with LLMEngine.connect(fake_core.address) as engine:
        yield engine
        assert engine._pipeline.outputs.requests == {}
        fake_core.wait_until_idle()  # while still connected: leaving would abort anything


def drain(engine):
    outputs = defaultdict(list)
    while engine.has_unfinished_requests():
        for output in engine.step():
            outputs[output.request_id].append(output)
    return outputs


def tokens(output):
    return output.outputs[0].token_ids


def test_every_form_of_prompt_gives_the_same_output(engine):
    ids = engine.get_tokenizer().encode("the cat")
    prompts = ["the cat", {"prompt": "the cat"}, ids, np.array(ids), {"prompt_token_ids": ids}]
    for index, prompt in enumerate(prompts):
        assert engine.add_request(str(index), prompt, GREEDY) == str(index)
    assert engine.add_request("ready", EngineCoreRequest("other", ids, GREEDY)) == "ready"
    assert engine.get_num_unfinished_requests() == 6

    finals = [outputs[-1] for outputs in drain(engine).values()]
    assert [tokens(output) for output in finals] == [tokens(finals[0])] * 6
    assert {output.prompt for output in finals} == {"the cat", None}
    assert all(output.finished and output.prompt_token_ids == ids for output in finals)
    assert engine.step() == []


def test_the_three_output_kinds_agree(engine):
    for kind in RequestOutputKind:
        params = SamplingParams(n=2, seed=1, logprobs=1, prompt_logprobs=1, output_kind=kind)
        engine.add_request(kind.name, [PAUSE, 9, 10], params)
    outputs = drain(engine)
    [final] = outputs["FINAL_ONLY"]
    assert outputs["CUMULATIVE"][-1].outputs == final.outputs
    assert final.outputs[0].token_ids != final.outputs[1].token_ids
    for whole in final.outputs:
        parts = [c for output in outputs["DELTA"] for c in output.outputs if c.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [entry for part in parts for entry in part.logprobs] == whole.logprobs
    scored = [output.prompt_logprobs for output in outputs["DELTA"] if output.prompt_logprobs]
    assert scored == [final.prompt_logprobs]


def test_timings_are_in_order(engine):
    times = engine.generate([PAUSE], GREEDY).metrics
    assert times.arrival_time <= times.first_token_time <= times.last_token_time
    assert times.last_token_time <= times.finished_time
    assert times.time_in_queue >= 0


def test_a_stop_string_aborts_the_request_in_the_core(engine):
    params = ENDLESS.clone(stop="cat", ignore_eos=True)
    [completion] = engine.generate("<|pause|><|say|> the cat sat<|say|>", params).outputs
    assert (completion.text, completion.finish_reason) == (" the ", "stop")


def test_aborting_an_unknown_or_finished_id_does_nothing(engine):
    engine.add_request("done", [9], GREEDY)
    drain(engine)
    engine.add_request("running", [PAUSE], GREEDY)
    engine.abort_request("done")
    engine.abort_request(["never seen"])
    assert len(tokens(drain(engine)["running"][-1])) == 8


def test_an_id_can_be_used_again_at_once_after_an_abort(engine):
    expected = tokens(engine.generate([10], GREEDY))
    for _ in range(20):
        engine.add_request("same", [11], ENDLESS)
        engine.step()
        engine.abort_request("same")
        engine.add_request("same", [10], GREEDY)
        assert tokens(drain(engine)["same"][-1]) == expected


def test_an_id_in_use_is_refused_and_its_owner_goes_on(engine):
    engine.add_request("same", [10], GREEDY)
    with pytest.raises(InvalidRequestError, match="request_id"):
        engine.add_request("same", [11], GREEDY)
    assert drain(engine)["same"][-1].prompt_token_ids == [10]


def test_n_children_are_all_aborted_after_one_has_ended(engine):
    params = ENDLESS.clone(n=4, seed=3)
    first = tokens(engine.generate([PAUSE], params.clone(max_tokens=1)))
    engine.add_request("four", [PAUSE], params.clone(stop_token_ids=first))
    while not any(output.outputs[0].finished() for output in engine.step()):
        pass
    assert engine.has_unfinished_requests()
    engine.abort_request("four")
    assert not engine.has_unfinished_requests()


def test_n_children_are_all_aborted_when_submission_is_interrupted(engine, monkeypatch):
    client = engine._pipeline.client
    add = client.add

    def add_and_interrupt(handle, request):
        # They are registered before the core hears of them.
        assert list(engine._pipeline.outputs.requests) == [handle + child for child in range(4)]
        add(handle, request)
        raise KeyboardInterrupt

    monkeypatch.setattr(client, "add", add_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.add_request("four", [PAUSE], ENDLESS.clone(n=4))
    assert not engine.has_unfinished_requests()


def test_generate_keeps_the_outputs_of_other_requests_for_step(engine):
    engine.add_request("other", [9], GREEDY)
    assert engine.generate([PAUSE], GREEDY.clone(max_tokens=20)).finished
    assert len(tokens(drain(engine)["other"][-1])) == 8


def test_a_request_that_fails_says_so_and_harms_no_other(engine):
    engine.add_request("good", [9], GREEDY)
    engine.add_request("bad", [FAIL], GREEDY.clone(n=2))
    outputs = drain(engine)
    assert isinstance(outputs["bad"][-1].error, RequestFailedError)
    assert [each.finish_reason for each in outputs["bad"][-1].outputs] == ["error", "error"]
    assert len(tokens(outputs["good"][-1])) == 8
    with pytest.raises(RequestFailedError):
        engine.generate([FAIL])


SURROGATE = "a\ud800"
PYTHON_ONLY = [("seed", 2**64), ("seed", 10**5000), ("stop", SURROGATE), ("bad_words", [SURROGATE])]


@pytest.mark.parametrize(("name", "value"), [*BAD_PARAMS, *PYTHON_ONLY], ids=lambda _: "")
def test_a_bad_parameter_is_refused_by_name_even_if_set_later(engine, name, value):
    params = SamplingParams()
    setattr(params, name, value)
    with pytest.raises(ValueError, match=name) as refusal:
        engine.add_request("bad", [9], params)
    assert refusal.value.param == name
    assert str(refusal.value).encode()
    assert not engine.has_unfinished_requests()


@pytest.mark.parametrize(
    "prompt", [*BAD_PROMPT_IDS, "", SURROGATE, None, b"a", {}, {"image": 1}], ids=ascii
)
def test_a_bad_prompt_is_refused(engine, prompt):
    with pytest.raises(InvalidRequestError, match="prompt"):
        engine.add_request("bad", prompt)


def test_the_other_arguments_are_checked_too(engine):
    for name, arguments in {
        "request_id": (SURROGATE, [9]),
        "cache_salt": ("r", {"prompt": "a", "cache_salt": SURROGATE}),
        "priority": ("r", [9], None, math.nan),
        "sampling_params": ("r", [9], {"temperature": 0}),
    }.items():
        with pytest.raises(InvalidRequestError, match=name):
            engine.add_request(*arguments)


def test_the_context_bounds_the_prompt_and_then_the_output(engine):
    for prompt, size in ([9] * 4096, 4096), ("x" * 5000, 5001), ("x" * 10**7, 10**7):
        with pytest.raises(ContextLengthError, match=rf"4096 tokens.* {size}\b"):
            engine.add_request("long", prompt)
    assert len(tokens(engine.generate([9] * 4094, GREEDY))) == 2


def test_changing_a_prompt_or_its_params_later_changes_nothing(engine):
    expected = tokens(engine.generate([PAUSE, 9], GREEDY))
    prompt, params = [PAUSE, 9], GREEDY.clone()
    engine.add_request("r", prompt, params)
    prompt.clear()
    params.output_kind = RequestOutputKind.DELTA
    final = drain(engine)["r"][-1]
    assert (final.prompt_token_ids, tokens(final)) == ([PAUSE, 9], expected)


def test_prefix_cache_metrics_cover_the_last_thousand_requests(engine):
    assert engine.reset_prefix_cache()
    assert engine.prefix_cache_metrics().hit_rate == 0
    prompt, one = list(range(100, 140)), SamplingParams(max_tokens=1)
    assert [engine.generate(prompt, one).num_cached_tokens for _ in range(2)] == [0, 32]
    metrics = engine.prefix_cache_metrics()
    assert (metrics.requests, metrics.queries, metrics.hits, metrics.hit_rate) == (2, 80, 32, 0.4)

    assert engine.generate({"prompt_token_ids": prompt, "cache_salt": "s"}).num_cached_tokens == 0
    engine.reset_prefix_cache()
    assert engine.generate(prompt, one).num_cached_tokens == 0
    for index in range(1000):
        engine.add_request(str(index), [9], one)
    drain(engine)
    metrics = engine.prefix_cache_metrics()
    assert (metrics.requests, metrics.queries, metrics.hits) == (1000, 1000, 0)


def test_a_stat_logger_sees_everything_and_cannot_change_a_token(fake_core, engine, caplog):
    class Clumsy(list):
        def record(self, scheduler_stats, iteration_stats):
            self.append(iteration_stats)
            raise RuntimeError("clumsy")

    params, records = SamplingParams(n=2, seed=1, max_tokens=5), Clumsy()
    with LLMEngine.connect(fake_core.address, stat_logger=records) as logged:
        assert logged.generate([9, 10], params).outputs == engine.generate([9, 10], params).outputs
    assert sum(stats.num_prompt_tokens for stats in records) == 2
    assert sum(stats.num_generation_tokens for stats in records) == 10
    assert sum(len(stats.time_to_first_tokens) for stats in records) == 1
    assert sum(len(stats.inter_token_latencies) for stats in records) == 8
    assert records[-1].finished_requests[0].finish_reasons == ("length", "length")
    assert "clumsy" in caplog.text


def test_without_a_stat_logger_no_stats_are_made(fake_core, monkeypatch):
    monkeypatch.setattr("engine_core.frontend.pipeline.output_processor.IterationStats", None)
    monkeypatch.setattr("engine_core.frontend.pipeline.request_state.FinishedRequestStats", None)
    with LLMEngine.connect(fake_core.address) as engine:
        assert engine.generate([9]).finished


def test_the_core_can_run_in_process(tiny_model, tiny_core, monkeypatch):
    steps, submit = [], ModelRunner.submit
    monkeypatch.setattr(ModelRunner, "submit", lambda *a: steps.append(os.getpid()) or submit(*a))
    params = SamplingParams(seed=5, logprobs=2, max_tokens=6, ignore_eos=True)
    with LLMEngine.in_process(tiny_model) as inside, LLMEngine.connect(tiny_core.address) as apart:
        assert inside.get_supported_tasks() == apart.get_supported_tasks() == ("generate",)
        assert inside.generate("hello", params).outputs == apart.generate("hello", params).outputs
    assert set(steps) == {os.getpid()}


def test_an_abort_is_counted_for_the_core_that_had_the_request(fake_core, new_address):
    ended = []

    class Logger:
        def record(self, load, stats):
            ended.extend((stats.engine_index, *r.finish_reasons) for r in stats.finished_requests)

    with (
        Core.fake(new_address()) as other,
        LLMEngine.connect(fake_core.address, other.address, stat_logger=Logger()) as engine,
    ):
        engine.add_request("stuck", [PAUSE], ENDLESS, data_parallel_rank=1)
        other.send_signal(signal.SIGSTOP)  # so that the next report is the other core's
        engine.abort_request("stuck")
        engine.generate([9], data_parallel_rank=0)
        other.kill()
        wait_until(lambda: engine.generate([9], data_parallel_rank=0) and (1, "abort") in ended)
    assert (0, "abort") not in ended
