"""tcp with a shared secret. It is on loopback, where a secret is used if there is one."""

import pytest
import zmq

from engine_core import LLM, ConfigError, EngineDeadError
from engine_core.proto.secret import read_keys
from tests.processes import PATIENCE, Core

SECRET = "correct horse battery staple"


@pytest.fixture(scope="module")
def secret_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("secret") / "secret"
    path.write_bytes(f"\ufeff{SECRET}\r\n\r\n".encode())  # as Notepad would save it
    return path


@pytest.fixture(scope="module")
def core(tiny_model, secret_file):
    with Core.real(tiny_model, "tcp://127.0.0.1:0", "--secret-file", secret_file) as core:
        yield core


def test_the_secret_may_come_from_a_file_or_the_environment(core, secret_file, monkeypatch):
    with LLM.connect(core.address, secret_file=secret_file) as llm:
        assert llm.generate("hello")[0].finished
    monkeypatch.setenv("ENGINE_CORE_SECRET", SECRET)
    with LLM.connect(core.address) as llm:
        assert llm.generate("hello")[0].finished


@pytest.mark.parametrize("secret", [None, "wrong horse battery staple"])
def test_a_wrong_or_missing_secret_is_named(core, monkeypatch, secret):
    if secret:
        monkeypatch.setenv("ENGINE_CORE_SECRET", secret)
    with pytest.raises(EngineDeadError, match="another secret"):
        LLM.connect(core.address)


def test_knowing_the_cores_public_key_is_not_enough(core, secret_file):
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger = 0
        socket.curve_serverkey = read_keys(secret_file).core.public
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        with socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
            socket.connect(core.address)
            assert refusals.poll(PATIENCE * 1000)
            socket.disable_monitor()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"short\n", "has 5 characters"), (b"\xff" * 20, "not UTF-8")],
)
def test_an_unusable_secret_is_refused_and_never_shown(tmp_path, content, cause):
    if content:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError, match=cause) as refusal:
        read_keys(str(tmp_path / "file"))
    assert "short" not in str(refusal.value).replace(str(tmp_path), "")
