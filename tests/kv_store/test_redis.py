"""Against a real server on loopback, which keeps nothing on disk."""

import logging
import shutil
import signal
import socket
import subprocess

import pytest
import redis

from engine_core.kv_store import loader, redis_store
from engine_core.kv_store.redis_store import PREFIX, RedisStore
from tests.kv_store.cores import StoringDriver, text
from tests.kv_store.test_folder import entry, name
from tests.processes import wait_until
from tests.runner.driving import request
from tests.tiny_models import write_tiny_model

SERVER = shutil.which("valkey-server") or shutil.which("redis-server")
PASSWORD = "hunter2/@"

pytestmark = pytest.mark.skipif(not SERVER, reason="it needs `redis-server` or `valkey-server`")


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as trial:
            self.port = trial.getsockname()[1]
        self.folder, self.url = folder, f"redis://:hunter2%2F%40@127.0.0.1:{self.port}/1"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        settings = {"bind": "127.0.0.1", "port": self.port, "save": "", "dir": self.folder}
        settings |= {
            "requirepass": PASSWORD,
            "maxmemory": "64mb",
            "maxmemory-policy": "allkeys-lru",
        }
        flags = [each for key, value in settings.items() for each in (f"--{key}", str(value))]
        self.process = subprocess.Popen([SERVER, *flags], stdout=subprocess.PIPE, text=True)
        assert any("Ready to accept" in line for line in self.process.stdout)

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.fixture
def server(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "engine_core")
    server = Server(tmp_path)
    yield server
    server.client.close()
    server.kill()
    assert not [each for each in caplog.get_records("call") if "hunter2" in each.getMessage()]


def test_cores_share_a_hybrids_blocks_and_states(server, tmp_path, monkeypatch, caplog):
    model = write_tiny_model(tmp_path / "model", "qwen3_5_text")
    expected = StoringDriver(model, server.url).from_store()
    monkeypatch.setenv("ENGINE_CORE_KV_STORE_PASSWORD", PASSWORD)
    answer = StoringDriver(model, f"redis://127.0.0.1:{server.port}/1").from_store()
    assert (answer, answer.num_cached_tokens) == (expected, 96)
    assert f"block store redis://127.0.0.1:{server.port}/1." in caplog.text
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


def test_it_tells_which_of_many_it_has(server):
    store, present = RedisStore(server.url), [*range(40), 70, 99]
    store.put([entry(number) for number in present])
    names, expected = list(map(name, range(140))), [number in present for number in range(140)]
    assert store.has(names) == store.touch(dict.fromkeys(names, 0)) == expected


def test_damaged_values_are_misses_and_are_replaced(server, tiny_model, caplog):
    core, client = StoringDriver(tiny_model, server.url), server.client
    expected = core.from_store()
    altered, short, listed, *_ = client.keys(PREFIX + b"*")
    client.setrange(altered, 500, b"\xde\xad\xbe\xef")
    client.set(short, client.get(short)[:200])
    client.delete(listed)
    client.rpush(listed, "x")
    assert (core.from_store(), core.stats.kv_store_errors) == (expected, 3)
    assert all(each in caplog.text for each in ("checksum", "does not hold", "holds no string"))
    assert core.from_store().num_cached_tokens == 96


def test_a_server_that_is_frozen_gone_or_full_is_a_miss(server, tiny_model, monkeypatch, caplog):
    def rested():
        store = core.engine.scheduler.store
        for health in store._loader.health, store._saver.health:
            wait_until(lambda health=health: not health._attempts)
            health.rests_until = 0

    monkeypatch.setattr(redis_store, "SOCKET_SECONDS", 1.0)
    core = StoringDriver(tiny_model, server.url)
    expected = core.from_store()
    with monkeypatch.context() as patch:
        patch.setattr(loader, "PATIENCE_SECONDS", 0.05)
        server.process.send_signal(signal.SIGSTOP)
        assert core.from_store() == expected
    assert "cannot be read: it has not answered" in caplog.text
    server.kill()
    rested()
    assert core.from_store() == StoringDriver(tiny_model, server.url).from_store() == expected
    assert "Connection refused" in caplog.text
    server.start()
    rested()
    assert [core.from_store().num_cached_tokens for _ in range(2)] == [0, 96]

    server.client.config_set("maxmemory-policy", "noeviction", "maxmemory", 1)
    core = StoringDriver(tiny_model, server.url)
    core.from_store(request(text(1, 40), max_tokens=1))
    assert "never evicts" in caplog.text and "used memory > 'maxmemory'" in caplog.text
    assert core.from_store().num_cached_tokens == 96


def test_a_wrong_password_is_logged_without_it(server, tiny_model, caplog):
    StoringDriver(tiny_model, server.url.replace("%2F%40", "")).from_store()
    assert "cannot be read: invalid username-password pair" in caplog.text
