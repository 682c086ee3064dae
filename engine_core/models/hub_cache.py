"""Reads the Hugging Face hub's cache, so that a model which is all there needs no client.

The hub's client alone writes there. It keeps a folder for each repository:

    refs/BRANCH               the commit that the branch was at
    snapshots/COMMIT/         the files that have been downloaded
    trees/COMMIT.json         a listing of all the commit's files
    .no_exist/COMMIT/FILE     the mark that a failed request for a file leaves
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec

_NAME = re.compile(r"(?!.*--)([\w.-]+/)?[\w.-]+")
_COMMIT = re.compile(r"[0-9a-f]{40}")


class _File(msgspec.Struct):
    size: int


class _Tree(msgspec.Struct):
    format_version: Literal[1]
    files: dict[str, _File]


def find_snapshot(name: str, revision: str | None, cache_dir: str | None) -> Path | None:
    """The folder of a commit's files, which is named after the commit."""
    from huggingface_hub import constants  # this part is quick to import

    if not _NAME.fullmatch(name):
        return None
    with suppress(OSError, ValueError):
        root = Path(cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
        repository, commit = root / f"models--{name.replace('/', '--')}", revision or "main"
        if not _COMMIT.fullmatch(commit):
            commit = (repository / "refs" / commit).read_text()
        if commit and (snapshot := repository / "snapshots" / commit).is_dir():
            return snapshot
    return None


def read_listing(name: str, snapshot: Path) -> dict[str, int] | None:
    """The size of each of the commit's files, whether or not it has been downloaded."""
    repository = snapshot.parents[1]
    try:
        stored = (repository / "trees" / f"{snapshot.name}.json").read_bytes()
    except OSError:
        return None
    with suppress(msgspec.DecodeError):
        files = msgspec.json.decode(stored, type=_Tree).files
        return {path: file.size for path, file in files.items()}

    from huggingface_hub import errors, get_cached_repo_tree  # it may know a later format

    with suppress(errors.CachedRepoTreeNotFoundError):
        tree = get_cached_repo_tree(name, revision=snapshot.name, cache_dir=repository.parent)
        return {each.path: each.size for each in tree}
    return None


def knows(snapshot: Path, file: str) -> bool:
    """Whether the file is there, or is marked as absent."""
    marks = snapshot.parents[1] / ".no_exist" / snapshot.name
    return (snapshot / file).is_file() or (marks / file).is_file()
