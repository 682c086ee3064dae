import fcntl
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from engine_core import ConfigError
from engine_core.kv_store import folder
from engine_core.kv_store.folder import FolderStore
from engine_core.kv_store.interface import Entry
from engine_core.kv_store.select import open_store
from engine_core.proto.config import make_config
from tests.kv_store.cores import StoringDriver, entries, text
from tests.runner.driving import request

SIZE = 4096


def name(number):
    return number.to_bytes(32)


def entry(number):
    return Entry(name(number), number, b"head", np.full(SIZE - 4, number % 256, np.uint8))


def held(store, most):
    return [number for number in range(most) if store.has([name(number)]) == [True]]


def test_the_least_recently_used_leave_and_other_files_stay(tmp_path):
    store = FolderStore(str(tmp_path), 10 * SIZE)
    store.put([entry(number) for number in range(10)])
    [own] = tmp_path.iterdir()
    (own / "notes.kv").write_bytes(bytes(20 * SIZE))
    assert store.touch({name(0): 100, name(77): 100}) == [True, False]
    store.put([entry(10)])
    assert held(store, 11) == [0, *range(3, 11)] and (own / "notes.kv").exists()
    assert store.get([name(3), name(1)], SIZE) == [b"head" + b"\x03" * (SIZE - 4), None]


def test_writers_that_share_a_folder_keep_its_limit(tmp_path):
    def fill(first):
        store = FolderStore(str(tmp_path), 20 * SIZE)
        for number in range(first, 200, 4):
            store.put([entry(number)])
            [found] = store.get([name(number - number % 4)], SIZE)
            assert found is None or len(found) == SIZE

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, range(4)))
    assert 14 <= len(entries(tmp_path)) <= 20


def test_files_are_private_even_in_an_open_folder(tmp_path):
    tmp_path.chmod(0o777)
    previous = os.umask(0)
    try:
        FolderStore(str(tmp_path), SIZE).put([entry(1)])
    finally:
        os.umask(previous)
    assert sorted(stat.S_IMODE(p.stat().st_mode) for p in tmp_path.rglob("*")) == [0o600] * 2 + [
        0o700
    ]


def test_a_link_in_the_folders_place_is_refused(tmp_path):
    (tmp_path / f"kv-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(OSError, match="is not a folder of this user's"):
        FolderStore(str(tmp_path), SIZE).put([entry(1)])


def test_what_a_killed_writer_left_is_counted_and_later_removed(tmp_path):
    store = FolderStore(str(tmp_path), 10 * SIZE)
    store.put([entry(0)])
    [own] = tmp_path.iterdir()
    (part := own / f"{name(1).hex()}.0123abcd.part").write_bytes(bytes(9 * SIZE))
    (own / "usage").write_bytes(b"torn")
    store.put([entry(2)])
    assert held(store, 4) == [2] and part.exists()
    os.utime(part, (0, 0))
    store.put([entry(3)])
    assert held(store, 4) == [2, 3] and not part.exists()


def test_it_says_why_it_has_no_room_or_no_turn(tmp_path, monkeypatch):
    with pytest.raises(OSError, match="takes 4,096 bytes, and kv_store_bytes leaves 100"):
        FolderStore(str(tmp_path), 100).put([entry(0)])
    monkeypatch.setattr(folder.shutil, "disk_usage", lambda _: SimpleNamespace(free=SIZE))
    with pytest.raises(OSError, match="its disk leaves 2,048"):
        FolderStore(str(tmp_path), 2**30).put([entry(0)])
    monkeypatch.setattr(folder, "LOCK_SECONDS", 0)
    with next(tmp_path.glob("*/usage")).open() as usage, pytest.raises(OSError, match="its lock"):
        fcntl.flock(usage, fcntl.LOCK_EX)
        FolderStore(str(tmp_path), 2**30).put([entry(0)])


def test_a_small_store_keeps_the_starts_of_the_prompts_that_were_used_last(tiny_model, tmp_path):
    core = StoringDriver(tiny_model, tmp_path / "measured")
    core.from_store()
    size = -(-entries(tmp_path / "measured")[0].stat().st_size // SIZE) * SIZE
    core = StoringDriver(tiny_model, tmp_path / "store", kv_store_bytes=7 * size)
    short, idle, long = (request(text(n, n), max_tokens=1) for n in (33, 34, 150))
    for each in short, idle, short, request(text(4, 65), max_tokens=1):  # a hit in the pool counts
        core.together([each])
    assert [core.from_store(each).num_cached_tokens for each in (short, idle)] == [32, 0]
    core.from_store(long)
    assert 80 <= core.from_store(long).num_cached_tokens <= 112


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_store": "s3://key:hunter2@bucket"}, "a folder, or a URL that begins with redis://"),
        ({"kv_store": "redis:/:hunter2@host"}, "a folder, or a URL that begins with redis://"),
        ({"kv_store": "redis://:hunter2/x@host"}, "percent-encoded"),
        ({"kv_store": "redis://me:12/hunter2@host"}, "percent-encoded"),
        ({"kv_store": "redis://:hunter2@host:port"}, "not a URL that redis-py accepts"),
        ({"kv_store": "redis://:hunter2@host?colour=red"}, "not a URL that redis-py accepts"),
        ({"kv_store": "folder", "enable_prefix_caching": False}, "would never be used"),
    ],
)
def test_bad_options_are_refused_without_being_repeated(options, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        open_store(make_config(model="any", **options))
    assert "hunter2" not in str(refusal.value)
