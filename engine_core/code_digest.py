"""A digest of the engine's own code, for caches: a version that nobody can forget to raise."""

import os
from functools import cache
from pathlib import Path

import xxhash


@cache
def code_digest(folders: tuple[str, ...], suffixes: tuple[str, ...] = (".py",)) -> str:
    """Of the files with those suffixes, in those folders of the package."""
    digest = xxhash.xxh3_128()
    for folder in folders:
        for parent, _, names in sorted(os.walk(Path(__file__).parent / folder)):
            for name in sorted(name for name in names if name.endswith(suffixes)):
                with open(os.path.join(parent, name), "rb") as file:
                    digest.update(file.read())
    return digest.hexdigest()
