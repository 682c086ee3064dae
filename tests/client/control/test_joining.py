"""A core that restarts or comes late takes the state of the rest."""

import os
import signal

import pytest

from engine_core import EngineUnavailableError, LLMEngine
from engine_core.client.core_client import CoreClient
from engine_core.core.assembly import assemble_engine
from engine_core.core.in_process import InProcessCore
from engine_core.proto.config import make_config
from tests.client.control.engines import PARAMS, PROMPT, answers, bits, finish, start
from tests.processes import RawClient, wait_until


class Cores:
    """In this process, so that a test chooses the order of events."""

    def __init__(self, model):
        self._config = make_config(model=model, threads=1, num_speculative_tokens=0)
        self.running = {}
        self.client = CoreClient.over(lambda: self._start(0))
        self.engine = LLMEngine._over(lambda: self.client, None)

    def _start(self, rank):
        self.running[rank] = InProcessCore(assemble_engine(self._config))
        return self.running[rank]

    def add(self):
        rank = len(self.running)
        self.client.wait(self.client._pool.add(str(rank), dial=lambda: self._start(rank)).joined)

    def restart(self, rank):
        lost = self.running[rank]
        lost.receive, lost.lost = list, True
        wait_until(lambda: self.states()[rank] and self.running[rank] is not lost)

    def tell(self, rank, method, *args):
        """As a client of that core alone would."""
        self.client._pool.cores[rank].session.call(method, list(args), lambda _: None)

    def states(self):
        while self.client.advance():
            pass
        states = [core.control for core in self.client.cores()]
        return [each and (each.paused, each.asleep, each.num_missing_weights) for each in states]


AT_WORK = (False, (), 0)


@pytest.fixture
def cores(tiny_model):
    cores = Cores(tiny_model)
    with cores.engine:
        yield cores


@pytest.mark.parametrize(
    "calls",
    [
        [("pause_generation",)],
        [("sleep", 0)],
        [("sleep", 1), ("pause_generation",)],
        [("sleep", 1), ("wake_up", ["weights"])],
        [("sleep", 2)],
        [("sleep", 2), ("wake_up", ["kv_cache"])],
    ],
    ids=repr,
)
def test_added_and_restarted_cores_rest_and_wake_with_the_others(cores, trained, new, calls):
    cores.engine.update_weights(trained)
    for method, *args in calls:
        getattr(cores.engine, method)(*args)
    [resting] = cores.states()
    cores.add()
    cores.restart(0)  # it follows one that only follows
    assert cores.states() == [resting, resting] != [AT_WORK, AT_WORK]
    cores.engine.wake_up()
    cores.engine.resume_generation()
    assert cores.states() == [AT_WORK, AT_WORK]
    assert [answers(cores.engine, data_parallel_rank=rank) for rank in (0, 1)] == [new, new]


def test_a_kept_request_waits_on_the_core_that_replaces_its_own(cores, old):
    cores.engine.pause_generation("keep")
    cores.engine.add_request("r", PROMPT, PARAMS)
    cores.restart(0)
    assert cores.engine.step() == [] and cores.engine.is_paused()
    cores.engine.resume_generation()
    assert bits(finish(cores.engine)["r"]) == old


@pytest.mark.parametrize("level", [0, 1, 2])
def test_a_request_kept_through_a_sleep_outlasts_its_core(cores, old, level):
    start(cores.engine)
    cores.engine.sleep(level, "keep")
    for _ in range(4):  # it ran nothing meanwhile, so it is no suspect
        cores.restart(0)
    assert not any(output.finished for output in cores.engine.step())
    assert cores.engine.step() == []
    assert (cores.client.num_waiting, cores.client.cores()[0].activity) == (1, "asleep")
    cores.engine.wake_up()
    if level == 2:
        assert cores.engine.step() == []
        cores.engine.update_weights()
    assert bits(finish(cores.engine)["r"]) == old


@pytest.mark.parametrize("call", ["pause_generation", "sleep"])
def test_the_mode_abort_also_ends_a_request_that_waits_in_the_client(cores, old, call):
    begun = start(cores.engine).outputs[0].token_ids
    cores.engine.sleep(0, "keep")
    cores.restart(0)
    assert cores.client.num_waiting == 1
    getattr(cores.engine, call)(mode="abort")
    assert cores.client.num_waiting == 0
    [ended] = finish(cores.engine)["r"].outputs
    assert ended.finish_reason == "abort"
    assert len(ended.token_ids) >= len(begun) and ended.token_ids == old[0][: len(ended.token_ids)]


def test_a_state_that_a_core_reports_just_before_it_leaves_is_not_forgotten(cores):
    first = cores.running[0]
    cores.tell(0, "pause", "keep", False)
    frames = first.receive()
    first.close()
    first._outbox[:0] = frames  # so that they are read together with its goodbye
    wait_until(lambda: cores.states()[0] and cores.running[0] is not first)
    assert cores.states() == [(True, (), 0)]


def test_a_core_that_joins_during_a_call_follows_its_outcome(cores):
    def pause(targets):
        yield targets.call("pause", "wait", True)

    first = cores.running[0]
    first.receive = list  # it is in a long step
    paused = cores.client.control(pause, 600)
    cores.add()
    del first.receive
    cores.client.wait(paused)
    assert cores.states() == [(True, (), 0)] * 2


def test_a_follower_wakes_when_another_client_wakes_the_rest(cores):
    cores.engine.sleep()
    cores.add()
    assert all(asleep for _, asleep, _ in cores.states())
    cores.tell(0, "wake_up", None)
    assert cores.states() == [AT_WORK, AT_WORK]


def test_a_core_that_is_stopped_alone_stops_no_other(cores):
    cores.add()
    cores.tell(0, "sleep", 0, "abort")
    expected = [(False, ("scheduling",), 0), AT_WORK]
    assert cores.states() == expected
    cores.restart(1)
    assert cores.states() == expected


def test_what_a_client_saw_earlier_does_not_overrule_an_order(cores):
    cores.engine.wake_up()
    cores.tell(0, "follow", True, ["scheduling", "weights", "kv_cache"], True)
    assert cores.states() == [AT_WORK]


def test_a_launched_core_sleeps_again_while_its_frontend_is_not_looking(tiny_model, old):
    with LLMEngine(tiny_model, threads=1) as engine:
        engine.sleep(2)
        [core] = engine.get_cores()
        supervisor = engine._pipeline.client._pool.cores[0].supervisor
        os.kill(core.pid, signal.SIGKILL)
        wait_until(lambda: supervisor.pid not in (None, core.pid))
        with RawClient(core.address) as raw:
            wait_until(lambda: raw.call("get_state")["num_missing_weights"])
        with pytest.raises(EngineUnavailableError, match="asleep"):
            answers(engine)
        engine.wake_up()
        engine.update_weights()
        assert answers(engine) == old
