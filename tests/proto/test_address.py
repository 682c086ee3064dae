import pytest

from engine_core import ConfigError
from engine_core.proto.address import resolve_address, socket_folder


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("127.0.0.1:5555", "not an address"),
        ("http://127.0.0.1:8000", "not an address"),
        ("tcp://127.0.0.1:99999", "not an address"),
        ("ipc://", "not an address"),
        ("ipc://@anyone-may-connect", "not an address"),
        ("tcp://0.0.0.0:5555", "not on loopback"),
        ("tcp://*:5555", "not on loopback"),
        ("ipc:///" + "x" * 120, "the limit is 103"),
        ("ipc:///a\0b", "printable"),
    ],
)
def test_a_bad_address_is_refused_with_its_cause(address, cause):
    with pytest.raises(ConfigError, match=cause):
        resolve_address(address)


def test_localhost_is_loopback():
    assert resolve_address("tcp://localhost:5555") == "tcp://127.0.0.1:5555"


def test_the_default_folder_is_private_or_refused(own_sockets):
    assert socket_folder() == own_sockets
    assert own_sockets.stat().st_mode & 0o777 == 0o700
    own_sockets.chmod(0o777)
    with pytest.raises(ConfigError, match="not private"):
        socket_folder()
