"""A core that is stuck in a control call is found, and one that reads for long is not stuck."""

import os
import subprocess

import pytest

from engine_core import EngineDeadError, LLMEngine
from engine_core.core.assembly import assemble_engine
from engine_core.core.sessions import Sessions
from engine_core.proto import wire
from engine_core.proto.config import make_config
from engine_core.proto.messages import Call, Hello, Reply
from tests.client.control.engines import tensors_of
from tests.processes import PATIENCE, ROOT, Core


@pytest.mark.parametrize("method", ["sleep", "wake_weights", "write"])
def test_a_call_that_never_ends_kills_the_core_and_shows_where(tiny_model, new_address, method):
    flags = ("--step-timeout", "1", "--worker-extension-cls", "tests.client.control.engines.Probe")
    options = {"stderr": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    with Core.real(tiny_model, new_address(), "--threads", "1", *flags, **options) as core:
        with LLMEngine.connect(core.address) as engine:
            engine.collective_rpc("jam", args=[method])
            with pytest.raises(EngineDeadError):
                engine.sleep(timeout=PATIENCE)
                engine.wake_up(timeout=PATIENCE)
                engine.update_weights(tensors_of(tiny_model), timeout=PATIENCE)
        assert "engines.py" in core.stderr.read()


def test_checkpoints_are_read_in_pieces_and_a_sleep_waits_for_the_waking(tiny_model):
    config = make_config(model=tiny_model, draft_model=tiny_model, threads=1)
    received = []
    sessions = Sessions(assemble_engine(config), lambda _, frame: not received.append(frame))

    def run(*calls):
        """The results in the order that they came, and how many turns of the loop they took."""
        received.clear()
        for message in (Hello(), *(Call(0, method, args) for method, *args in calls)):
            sessions.receive(b"a", [wire.encode(message)])
        turns = 0
        while sessions.has_work:
            sessions.step()
            turns += 1
        messages = map(wire.decode_to_client, received)
        return [each.failure or each.result for each in messages if isinstance(each, Reply)], turns

    num_tensors = len(tensors_of(tiny_model))
    states, turns = run(["sleep", 2, "abort"], ["wake_up", None], ["sleep", 1, "abort"])
    assert [len(state["asleep"]) for state in states] == [3, 0, 3] and turns >= num_tensors
    results, turns = run(
        ["wake_up", None], ["begin_update", "u", None, 0, PATIENCE], ["read_weights", "u"]
    )
    assert results[1:] == [0, None] and turns >= num_tensors
