import errno
import json
import os
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from unittest.mock import Mock

import pytest

from engine_core.backends.cpu.matrices import CpuMatrix
from engine_core.backends.cpu.memory import Arena
from engine_core.backends.cpu.regions import Region
from engine_core.core.weight_update import CheckpointUpdate
from engine_core.models import weight_cache
from engine_core.models.cache_folder import CacheFolder
from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.config import make_config
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, random_prompts, rewrite, weights_of
from tests.tiny_models import write_tiny_llama

PROMPTS = random_prompts(12)
UP = "model.layers.1.mlp.up_proj.weight"


class Starts:
    """Starts a model through a cache of its own, and notes whether any matrix was packed."""

    def __init__(self, folder, monkeypatch):
        self.model, self.cache = write_tiny_llama(folder / "model"), folder / "cache"
        self.writes = Mock(wraps=CpuMatrix.write)
        monkeypatch.setattr(CpuMatrix, "write", lambda *arguments: self.writes(*arguments))

    def __call__(self, model=None, **options):
        before = self.writes.call_count
        options = {"quantization": "int8", "weight_cache_dir": self.cache} | options
        started = Model(model or self.model, **options)
        self.packed = self.writes.call_count > before
        return started

    def files(self):
        return sorted(self.cache.glob("weights-*/weights"))

    def assert_right(self, started):
        uncached = self(weight_cache_bytes=0)
        assert started.loaded.weights_digest == uncached.loaded.weights_digest
        assert_same_bits(started.logits(PROMPTS), uncached.logits(PROMPTS))


@pytest.fixture
def start(tmp_path, monkeypatch):
    return Starts(tmp_path, monkeypatch)


def test_cores_share_an_entry_only_with_those_on_their_numa_nodes(start, monkeypatch):
    packed = []
    for nodes in [(0,), (1,), (0,), (1,)]:
        monkeypatch.setattr(weight_cache, "nodes_for_copy", Mock(return_value=nodes))
        started = start()
        packed.append(start.packed)
    assert packed == [True, True, False, False] and len(start.files()) == 2
    start.assert_right(started)


def change_a_weight(folder):
    changed = weights_of(folder)[UP]
    changed[-1] += 1
    return rewrite(folder, {UP: changed})


def test_a_second_start_packs_and_hashes_nothing(start, monkeypatch):
    first = start()
    assert start.packed
    with monkeypatch.context() as patch:
        patch.setattr(weight_cache, "_hash_file", None)
        patch.setattr(weight_cache, "_checksum", None)
        second = start()
    assert not start.packed
    start.assert_right(first)
    start.assert_right(second)


def test_the_defaults_12_bits_are_kept_and_exact_weights_are_not(start, tmp_path):
    model = write_tiny_llama(tmp_path / "16 bits", dtype="bfloat16")
    default = {"quantization": None, "dtype": "auto", "kv_cache_dtype": "auto"}
    start(model, **default | {"dtype": "bfloat16"})
    assert not start.cache.exists()
    first, second = start(model, **default), start(model, **default)
    assert not start.packed
    uncached = start(model, weight_cache_bytes=0, **default)
    for each in (first, second):
        assert each.loaded.weights_digest == uncached.loaded.weights_digest
        assert_same_bits(each.logits(PROMPTS), uncached.logits(PROMPTS))


def test_every_piece_of_a_file_counts_in_its_hash(start, monkeypatch):
    monkeypatch.setattr(weight_cache, "_HASHED_AT_ONCE", 1000)
    start()
    change_a_weight(start.model)
    start()
    assert start.packed


def test_copies_of_the_checkpoint_and_of_the_cache_are_known_by_their_contents(start, tmp_path):
    start()
    model = shutil.copytree(start.model, tmp_path / "other")
    copied = start(model, weight_cache_dir=shutil.copytree(start.cache, tmp_path / "copy"))
    assert not start.packed
    start.assert_right(copied)


def test_a_file_that_changes_and_keeps_its_size_and_time_is_packed_again(start, tmp_path):
    start()
    path = start.model / "model.safetensors"
    changed = change_a_weight(shutil.copytree(start.model, tmp_path / "changed"))
    before = path.stat()
    path.write_bytes((changed / path.name).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, path.stat().st_ino) == (before.st_size, before.st_ino)
    start.assert_right(start())
    assert len(start.files()) == 2


def test_other_options_and_other_code_have_entries_of_their_own(start, monkeypatch):
    start()
    start(quantization="int4")
    start(max_model_len=32, threads=2, enable_lora=True)
    assert len(start.files()) == 2
    monkeypatch.setattr(weight_cache, "code_digest", lambda *_: "a later release")
    start()
    assert start.packed


@pytest.mark.parametrize(
    "options", [{"quantization": None}, {"load_format": "dummy"}, {"weight_cache_bytes": 0}]
)
def test_nothing_is_kept_of_floats_or_dummies_or_if_it_is_off(start, options):
    start(**options)
    assert not start.cache.exists()


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(1000)
        file.write(bytes(1000))


def misfile(path):
    manifest = path.with_name("manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"key": "another"}))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, 5000), "it has 5,000 bytes"),
        (overwrite, "its contents have changed"),
        (Path.unlink, "No such file"),
        (lambda path: os.truncate(path.with_name("manifest.json"), 50), "truncated"),
        (misfile, "made for other weights"),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(start, caplog, damage, cause):
    start()
    damage(*start.files())
    mended = start()
    assert start.packed
    assert cause in caplog.text
    start()
    assert not start.packed
    start.assert_right(mended)


def test_another_users_entry_is_not_trusted(start, monkeypatch, caplog):
    start()
    if os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
    else:
        os.chown(*start.files(), 54321, -1)
    start()
    assert start.packed
    assert "belongs to another user" in caplog.text


@pytest.mark.parametrize(
    ("name", "number"),
    [("os.fsync", errno.ENOSPC), ("tempfile.mkstemp", errno.EROFS), ("os.mkdir", errno.EROFS)],
)
def test_a_disk_that_cannot_be_written_costs_a_log_line(start, monkeypatch, caplog, name, number):
    with monkeypatch.context() as patch:
        patch.setattr(name, Mock(side_effect=OSError(number, os.strerror(number))))
        started = start()
    assert [os.strerror(number) in each.message for each in caplog.records] == [True]
    assert not [*start.files(), *start.cache.glob("*/*.part")]
    start.assert_right(started)


def test_a_read_only_cache_still_gives_what_it_has(start, monkeypatch):
    start()
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", Mock(side_effect=OSError(errno.EROFS, "Read-only")))
        started = start()
    assert not start.packed
    start.assert_right(started)


def test_a_file_that_fails_while_it_is_mapped_loses_no_weight(start, monkeypatch):
    def map_nothing(region, descriptor, real=Region.map):
        with open("/dev/zero", "rb") as zeros:
            real(region, zeros.fileno())
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(Region, "map", map_nothing)
    start.assert_right(start())


def test_the_least_recently_used_entry_leaves_and_its_core_runs_on(start, tmp_path):
    models = [write_tiny_llama(tmp_path / str(seed), seed=seed) for seed in (1, 2)]
    start(models[0])
    [kept] = start.files()
    running = start()
    [evicted] = set(start.files()) - {kept}
    for entry in start.cache.iterdir():
        os.utime(entry, (0, 0) if entry == kept.parent else (1, 1))
    (start.cache / "notes").mkdir()
    start(models[0])
    limit = int(2.5 * kept.stat().st_size)
    start(models[1], weight_cache_bytes=limit)
    assert (kept.exists(), evicted.exists(), len(start.files())) == (True, False, 2)
    assert sum(path.stat().st_size for path in start.cache.glob("*/*")) <= limit
    assert (start.cache / "notes").exists()
    start.assert_right(running)


def test_weights_that_do_not_fit_evict_nothing(start, monkeypatch, caplog):
    start(quantization="int4")
    start(weight_cache_bytes=1000)
    assert "weight_cache_bytes is 1,000" in caplog.text
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Mock(free=0))
    start()
    assert "it has room for 0" in caplog.text
    assert len(start.files()) == 1


def test_its_files_are_private(start):
    start()
    paths = [start.cache, *start.cache.rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700, 0o600}


def test_cores_that_start_together_pack_once(start):
    start(weight_cache_bytes=0)
    once, barrier = start.writes.call_count, Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        started = list(pool.map(lambda _: (barrier.wait(), start())[1], range(3)))
    assert start.writes.call_count == 2 * once
    for each in started:
        start.assert_right(each)


def test_a_core_does_not_wait_for_ever_for_a_frozen_one(start):
    start()
    [path] = start.files()
    with CacheFolder(start.cache, 0, 0).entry(path.parent.name):
        start.assert_right(start(step_timeout=0.01))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_every_core_maps_the_one_file_and_does_not_count_it_as_free(start, monkeypatch):
    cores = start(), start()
    [path] = start.files()
    assert Path("/proc/self/maps").read_text().count(str(path)) == 2
    monkeypatch.setattr("engine_core.backends.host.free_memory", lambda: 10**9)
    assert {core.backend.free_memory() for core in cores} == {10**9 - path.stat().st_size}


def update(model, folder, slots=None):
    table = model.loaded.weights
    placed = table.place_checkpoint(Checkpoint.open(str(folder), None, with_weights=True))
    reading = CheckpointUpdate(table, [each for each in placed if not slots or each[0] in slots])
    while reading.read_next():
        pass


def test_updates_and_sleep_change_neither_the_file_nor_another_core(start, tmp_path):
    updated, sleeper, other = start(), start(), start()
    [path] = start.files()
    content = path.read_bytes()
    changed = change_a_weight(shutil.copytree(start.model, tmp_path / "changed"))
    expected = start(changed, weight_cache_bytes=0).logits(PROMPTS)

    update(updated, changed, slots=[UP])
    assert_same_bits(updated.logits(PROMPTS), expected)
    sleeper.backend.weight_memory.release(keep=True)
    start.assert_right(sleeper)
    sleeper.backend.weight_memory.release(keep=False)
    assert sleeper.backend.weight_memory.mapped_bytes == 0
    update(sleeper, changed)
    assert_same_bits(sleeper.logits(PROMPTS), expected)
    assert path.read_bytes() == content
    start.assert_right(other)


def test_weights_in_many_chunks_of_memory_are_mapped(start, monkeypatch):
    monkeypatch.setattr("engine_core.backends.cpu.matrices.Arena", lambda *_: Arena(20_000))
    start()
    second = start()
    assert not start.packed
    start.assert_right(second)


def test_the_folder_follows_the_option_then_the_variables(monkeypatch):
    def folder(**options):
        return str(weight_cache.open_cache(make_config(model="any", **options)).path)

    monkeypatch.setenv("ENGINE_CORE_WEIGHT_CACHE", "/variable")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("HOME", "/home/user")
    assert (folder(weight_cache_dir="~/own"), folder()) == ("/home/user/own", "/variable")
    monkeypatch.delenv("ENGINE_CORE_WEIGHT_CACHE")
    assert folder() == "/xdg/engine-core/weights"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert folder() == "/home/user/.cache/engine-core/weights"
