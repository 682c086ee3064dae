"""A dead core raises and never hangs; a slow one is not taken for dead."""

import signal
import socket
import threading

import pytest
import zmq

from engine_core import (
    LLM,
    ConfigError,
    EngineDeadError,
    InvalidRequestError,
    LLMEngine,
    SamplingParams,
)
from engine_core.client.connection import HEARTBEAT_INTERVAL_MS, HEARTBEAT_TIMEOUT_MS
from tests.processes import Core
from tests.tiny_tokenizers import PAUSE

ENDLESS = SamplingParams(max_tokens=None)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_losing_the_last_core_in_mid_stream_raises(new_address, number):
    with Core.fake(new_address()) as core, LLM.connect(core.address, recovery_timeout=0.2) as llm:
        stream = llm.stream([PAUSE], ENDLESS)
        next(stream)
        core.send_signal(number)
        with pytest.raises(EngineDeadError, match=core.address):
            list(stream)
        with pytest.raises(EngineDeadError):
            llm.generate("again", use_tqdm=False)
        with pytest.raises(EngineDeadError):
            llm.reset_prefix_cache()


def test_a_step_longer_than_the_heartbeat_timeout_is_not_death(new_address):
    seconds = (HEARTBEAT_INTERVAL_MS + HEARTBEAT_TIMEOUT_MS) / 1000 + 1
    with Core.fake(new_address(), pause_seconds=seconds) as core, LLM.connect(core.address) as llm:
        # The others pile up in the core's socket during the step.
        outputs = llm.generate([[PAUSE], *[[9]] * 3000], SamplingParams(max_tokens=1))
    assert {output.outputs[0].finish_reason for output in outputs} == {"length"}


def test_nobody_at_the_address(new_address):
    with pytest.raises(EngineDeadError, match="No core answered"):
        LLM.connect(new_address(), timeout=0.2)


def test_a_frozen_core_does_not_pass_for_a_live_one(new_address):
    with Core.fake(new_address()) as core:
        core.send_signal(signal.SIGSTOP)
        with pytest.raises(EngineDeadError, match="No core answered"):
            LLM.connect(core.address, timeout=0.5)


def test_a_server_of_another_kind():
    def answer(server):
        with server.accept()[0] as peer:
            peer.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, args=(server,), daemon=True).start()
        with pytest.raises(EngineDeadError, match="not a core"):
            LLM.connect(f"tcp://127.0.0.1:{server.getsockname()[1]}", timeout=30)


@pytest.mark.slow
def test_a_zmq_peer_that_never_answers_or_answers_nonsense(new_address):
    address = new_address()
    with zmq.Context() as context, context.socket(zmq.ROUTER) as peer:
        peer.linger = 0
        peer.bind(address)
        with pytest.raises(EngineDeadError, match="did not answer"):
            LLM.connect(address, timeout=2)
        peer.recv_multipart()
        thread = threading.Thread(target=lambda: peer.send_multipart(peer.recv_multipart()))
        thread.start()
        with pytest.raises(EngineDeadError, match="a core would not"):
            LLM.connect(address)
        thread.join()


def test_a_request_too_large_to_send_is_refused_in_the_sender(fake_core, monkeypatch):
    monkeypatch.setattr("engine_core.client.core_client.MAX_MESSAGE_BYTES", 2000)
    with LLMEngine.connect(fake_core.address) as engine:
        with pytest.raises(InvalidRequestError, match="the limit is 1000"):
            engine.add_request("large", [9] * 2000)
        assert not engine.has_unfinished_requests()
        assert engine.generate([9]).finished


@pytest.mark.parametrize("timeout", ["5", -1, float("nan")])
def test_a_bad_timeout_is_refused_and_harms_no_request(fake_core, new_address, timeout):
    with pytest.raises(ConfigError, match="timeout must be"):
        LLM.connect(fake_core.address, timeout=timeout)
    with LLMEngine.connect(fake_core.address) as engine:
        with pytest.raises(ConfigError, match="timeout must be"):
            engine.add_core(new_address(), timeout=timeout)
        assert engine.generate([9]).finished
