"""Calls with arguments, and those whose replies come later. The sessions here have no socket."""

from collections import defaultdict
from concurrent.futures import Future

import pytest
from msgspec.structs import replace

from engine_core import EngineCoreRequest, InvalidRequestError, SamplingParams
from engine_core.core.calls import MAX_SLOW_CALLS
from engine_core.core.sessions import Sessions
from engine_core.proto import wire
from engine_core.proto.config import make_config
from engine_core.proto.messages import Add, Call, Goodbye, Hello, Ping, Reply
from engine_core.scheduling.step_time import StepTimeModel
from tests.fake_core import fake_engine


class Core:
    """It is its own store of adapters, whose reads end when the test says."""

    def __init__(self, max_loras=1):
        self.reads, self.unloaded, self.received = defaultdict(Future), [], defaultdict(list)
        self.engine = fake_engine(make_config(model="fake"))
        self.engine.info = replace(self.engine.info, max_loras=max_loras)
        self.engine.adapters = self
        self.sessions = Sessions(self.engine, self.deliver)
        for client in (b"a", b"b"):
            self.send(Hello(), client)

    def load(self, path):
        return self.reads[path]

    def unload(self, digest):
        self.unloaded.append(digest)

    def deliver(self, client, frame):
        self.received[client].append(wire.decode_to_client(frame))
        return True

    def send(self, message, client=b"a"):
        self.sessions.receive(client, [wire.encode(message)])

    def replies(self, client=b"a"):
        return [each for each in self.received[client] if isinstance(each, Reply)]

    def call(self, method, *args):
        self.send(Call(0, method, list(args)))
        return self.replies()[-1]


def test_a_slow_call_is_answered_when_it_is_done_and_delays_nothing():
    core = Core()
    core.send(Call(1, "load_adapter", ["slow"]))
    core.send(Call(2, "load_adapter", ["bad"]))
    core.send(Add(0, EngineCoreRequest("r", [9], SamplingParams(max_tokens=2))))
    for _ in range(3):
        core.sessions.step()
    assert core.received[b"a"][-1].outputs[0].finish_reason == "length"
    assert (core.replies(), core.sessions.has_work) == ([], True)

    core.reads["bad"].set_exception(InvalidRequestError("It does not fit.", "path"))
    core.sessions.step()
    core.reads["slow"].set_result("digest")
    core.sessions.step()
    bad, slow = core.replies()
    assert (bad.call_id, bad.failure.message) == (2, "It does not fit.")
    assert (slow, core.sessions.has_work) == (Reply(1, "digest"), False)


def test_a_clients_slow_calls_are_bounded_and_end_with_its_session():
    core = Core()
    for call_id in range(MAX_SLOW_CALLS + 1):
        core.send(Call(call_id, "load_adapter", ["slow"]))
    core.send(Call(0, "load_adapter", ["slow"]), b"b")
    [refusal] = core.replies()
    assert "still unanswered" in refusal.failure.message

    core.send(Hello())
    core.reads["slow"].set_result("digest")
    core.sessions.step()
    assert (core.replies(), core.replies(b"b")) == ([refusal], [Reply(0, "digest")])


@pytest.mark.parametrize(
    ("call", "param"),
    [
        (["load_adapter"], "args"),
        (["load_adapter", "a", "b"], "args"),
        (["load_adapter", 5], "path"),
        (["load_adapter", ""], "path"),
        (["unload_adapter", ["a"]], "digest"),
        (["get_stats", None], "args"),
    ],
)
def test_arguments_are_checked(call, param):
    assert Core().call(*call).failure.param == param


@pytest.mark.parametrize("method", ["load_adapter", "unload_adapter"])
def test_adapters_need_enable_lora(method):
    assert "enable_lora" in Core(max_loras=0).call(method, "a").failure.message


def test_a_dummy_batch_computes_one_token():
    core = Core()
    assert (core.call("execute_dummy_batch"), core.engine._runner.num_computed) == (Reply(0), 1)


def test_an_adapter_can_be_unloaded():
    core = Core()
    assert (core.call("unload_adapter", "digest"), core.unloaded) == (Reply(0), ["digest"])


def test_the_step_time_model_is_the_one_fitted_so_far():
    core = Core()
    core.engine.warm_up()
    fields = core.call("get_step_time_model").result
    assert len(fields.pop("steps")) == len(core.engine.scheduler.step_times.recent_steps()) > 0
    assert fields.pop("cache_groups") == [["full", 1, 0]]
    assert StepTimeModel(**fields) == core.engine.scheduler.step_times.model != StepTimeModel()


def test_a_core_that_is_stopped_in_the_middle_of_queueing_still_tells_every_client(monkeypatch):
    def interrupt(sequence):
        raise KeyboardInterrupt  # as SIGTERM does, wherever it lands

    core = Core()
    monkeypatch.setattr(core.engine.scheduler._waiting._by_due, "add", interrupt)
    with pytest.raises(KeyboardInterrupt):
        core.send(Add(0, EngineCoreRequest("r", [9], SamplingParams())))
    core.sessions.dismiss_all("stopping")
    assert core.received[b"a"][-1] == core.received[b"b"][-1] == Goodbye("stopping")


def test_a_client_that_heard_of_a_pause_hears_of_its_end_before_the_same_step():
    core = Core()
    core.call("resume")
    core.sessions.step()
    core.call("pause", "keep", False)
    core.send(Ping(), b"b")
    assert core.received[b"b"][-1].state.paused
    core.call("resume")
    assert core.sessions.has_work
    core.sessions.step()
    assert not core.received[b"b"][-1].state.paused and not core.sessions.has_work
