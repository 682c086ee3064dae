"""The hub's cache is read as the hub's own client reads it."""

import json

import pytest
from huggingface_hub import errors, get_cached_repo_tree, snapshot_download, try_to_load_from_cache

from engine_core.models import hub_cache

COMMIT, OTHER = "a" * 40, "b" * 40


@pytest.fixture
def snapshot(tmp_path):
    files = {
        "refs/main": COMMIT,
        "refs/pr/1": COMMIT,
        "refs/lost": OTHER,
        f"snapshots/{COMMIT}/config.json": "{}",
        f".no_exist/{COMMIT}/absent.json": "",
    }
    for name, text in files.items():
        path = tmp_path / "models--org--model" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "models--org--model/snapshots" / COMMIT


@pytest.mark.parametrize("name", ["org/model", "org--model", "org/other", "a/b/c"])
def test_a_name_and_a_revision_lead_to_the_same_folder(snapshot, tmp_path, name):
    for revision in (None, "main", "pr/1", "lost", "unknown", COMMIT, OTHER):
        options = {"revision": revision, "cache_dir": tmp_path, "allow_patterns": []}
        try:
            expected = snapshot_download(name, local_files_only=True, **options)
        except (errors.LocalEntryNotFoundError, errors.HFValidationError):
            expected = None
        found = hub_cache.find_snapshot(name, revision, str(tmp_path))
        assert (found and str(found)) == expected


def test_the_same_files_are_known(snapshot, tmp_path):
    for file in ("config.json", "absent.json", "unknown.json"):
        expected = try_to_load_from_cache("org/model", file, tmp_path) is not None
        assert hub_cache.knows(snapshot, file) == expected


def test_a_listing_is_read_unless_it_is_damaged_or_of_an_unknown_format(snapshot, tmp_path):
    assert hub_cache.read_listing("org/model", snapshot) is None
    path = snapshot.parents[1] / "trees" / f"{COMMIT}.json"
    path.parent.mkdir()
    files = {"a/b.json": {"size": 3, "blob_id": OTHER}}
    for text in ("{", json.dumps({"format_version": 0, "files": files})):
        path.write_text(text)
        assert hub_cache.read_listing("org/model", snapshot) is None
    path.write_text(json.dumps({"format_version": 1, "files": files}))
    expected = {f.path: f.size for f in get_cached_repo_tree("org/model", cache_dir=tmp_path)}
    assert hub_cache.read_listing("org/model", snapshot) == expected == {"a/b.json": 3}
