"""Whatever is wrong with a store, a request gets its answer, and the log says what was wrong."""

import errno
import os
import shutil
import threading
import time
from types import SimpleNamespace

import pytest

from engine_core.kv_store import health, loader
from engine_core.kv_store.folder import FolderStore
from engine_core.scheduling.step_time import StepTimeModel
from tests.kv_store.cores import LONG, StoringDriver, entries, text
from tests.processes import PATIENCE, wait_until
from tests.runner.driving import request


@pytest.fixture
def core(tiny_model, tmp_path):
    return StoringDriver(tiny_model, tmp_path, max_num_batched_tokens=16, num_speculative_tokens=0)


@pytest.fixture
def expected(core):
    return core.from_store()


def edit(at, content):
    def damage(path, other):
        with path.open("r+b") as file:
            file.seek(*at)
            file.write(content)

    return damage


def swap_for(make):
    return lambda path, other: (path.unlink(), make(path, other))


DAMAGE = {
    "no header": lambda path, other: path.write_bytes(b""),
    "does not hold the": lambda path, other: os.truncate(path, 1000),
    "bytes of a block": edit((0, os.SEEK_END), b"more"),
    "checksum is wrong": edit((500,), b"\xde\xad\xbe\xef"),
    "has version 2": edit((4,), b"\x02"),
    "under another name": lambda path, other: shutil.copy(other, path),
    "Is a directory": swap_for(lambda path, other: path.mkdir()),
    "symbolic links": swap_for(lambda path, other: path.symlink_to(other)),
    "it has no header": swap_for(lambda path, other: os.mkfifo(path)),
}
if os.geteuid() == 0:
    DAMAGE["another user"] = lambda path, other: os.chown(path, 12345, -1)


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_replaced(core, expected, tmp_path, cause, caplog):
    DAMAGE[cause](entries(tmp_path)[2], entries(tmp_path)[3])
    assert (answer := core.from_store()) == expected
    assert (answer.num_cached_tokens, core.stats.kv_store_errors) == (32, 1)
    [line] = caplog.messages
    assert cause in line and str(tmp_path) in line
    assert (answer := core.from_store()) == expected
    assert answer.num_cached_tokens == 96


def test_much_damage_makes_one_line(core, expected, tmp_path, caplog):
    for path in entries(tmp_path):
        os.truncate(path, 100)
    assert core.from_store() == expected
    assert (len(caplog.messages), core.stats.kv_store_errors) == (1, 6)


def test_a_folder_that_is_removed_is_filled_again_from_the_pool(core, expected, tmp_path):
    shutil.rmtree(tmp_path)
    core.together([LONG])
    assert core.from_store().num_cached_tokens == 96


def test_a_full_disk_is_still_read_and_is_tried_again(core, expected, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    other = request(text(1, 100), max_tokens=2)
    monkeypatch.setattr(health, "FIRST_REST_SECONDS", PATIENCE)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", full)
        core.from_store(other)
    assert core.from_store().num_cached_tokens == 96
    [line] = caplog.messages
    assert "cannot be written: No space left on device" in line
    core.engine.scheduler.store._saver.health.rests_until = 0
    assert [core.from_store(other).num_cached_tokens for _ in range(2)] == [0, 96]


def test_a_path_that_is_no_folder_only_warns(tiny_model, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert StoringDriver(tiny_model, tmp_path / "file").from_store().finish_reason == "length"
    assert "cannot be written: Not a directory" in caplog.text


@pytest.fixture
def hang(monkeypatch):
    """Makes a method of the store wait until `go_on` is set, or the test ends."""

    def hang(name):
        original = getattr(FolderStore, name)

        def hanging(*arguments):
            hang.calls += 1
            result = original(*arguments)
            hang.go_on.wait()
            return result

        monkeypatch.setattr(FolderStore, name, hanging)

    hang.go_on, hang.calls = threading.Event(), 0
    yield hang
    hang.go_on.set()


@pytest.mark.parametrize("method", ["has", "get"])
def test_a_store_that_hangs_is_left_alone(core, expected, hang, method, monkeypatch, caplog):
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 10 * hang.calls)
    monkeypatch.setattr(health, "time", clock)
    hang(method)
    assert [core.from_store(), core.from_store()] == [expected] * 2
    assert "cannot be read: it has not answered" in caplog.text
    assert (hang.calls, core.stats.kv_cache_usage) == (1, 0)


@pytest.mark.parametrize("end", ["abort", "reset", "forget"])
def test_steps_go_on_beside_a_load_and_one_that_ends_writes_no_more(
    tiny_model, core, expected, hang, end, monkeypatch
):
    monkeypatch.setattr(loader, "PATIENCE_SECONDS", PATIENCE)
    scheduler, beside = core.engine.scheduler, request(text(5, 3), max_tokens=140)
    [alone] = StoringDriver(tiny_model, None).together([beside])
    scheduler.reset_prefix_cache()
    hang("get")
    waiting = core.add(0, LONG)
    wait_until(lambda: core.step() or hang.calls)
    running = core.add(1, beside)
    for _ in range(3):
        core.step()
    assert running.token_ids and not waiting.token_ids
    ends = {"reset": scheduler.reset_prefix_cache, "forget": scheduler.forget_computed}
    ends.get(end, lambda: core.abort(0))()
    while len(running.token_ids) < 100:  # it takes the blocks that the load had
        core.step()
    hang.go_on.set()
    core.finish()
    assert running == alone and (end == "abort" or waiting == expected)
    assert core.stats.kv_cache_usage == 0


def test_saves_that_hang_hold_no_block_and_no_stop(tiny_model, tmp_path, hang):
    page_bytes = StoringDriver(tiny_model, None).engine.host._pool_plan.layout.page_bytes
    options = {"kv_cache_memory_bytes": 10 * page_bytes, "step_timeout": 0.05}
    core = StoringDriver(tiny_model, tmp_path, **options)
    hang("touch")
    requests = [request(text(seed, 150), max_tokens=2) for seed in range(6)]
    expected = core.together(requests)
    assert len(core.engine.scheduler.store._saver._offered) <= 10
    hang.go_on.set()
    wait_until(lambda: not core.engine.scheduler.store._saver.is_busy)
    assert 0 < len(entries(tmp_path)) <= 10  # the others' blocks were used again meanwhile
    assert [core.from_store(each) for each in reversed(requests)] == expected[::-1]


def test_a_load_is_used_only_where_it_is_quicker(tiny_model, tmp_path, hang, monkeypatch):
    def cached(seconds_a_token):
        scheduler.step_times.model = StepTimeModel(per_token=seconds_a_token)
        return core.from_store().num_cached_tokens

    monkeypatch.setattr(loader, "PATIENCE_SECONDS", PATIENCE)
    core = StoringDriver(tiny_model, tmp_path, kv_store_loads="faster")
    scheduler = core.engine.scheduler
    monkeypatch.setattr(scheduler.step_times, "observe", lambda *_: None)
    assert [cached(1), cached(1), cached(1e-9)] == [0, 96, 0]

    scheduler.store._loader._per_byte.observe(1, since=-1e9)  # one very slow read
    assert cached(1) == 0
    with monkeypatch.context() as later:
        later.setattr(loader, "MEMORY_SECONDS", 0)
        assert cached(1) == 96

    hang("get")  # it waits for as long as computing would take, and not for PATIENCE
    assert cached(1e-3) == 0
