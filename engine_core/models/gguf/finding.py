"""Finds the GGUF file that a model's name means, on this machine or on the hub.

A folder or a repository may hold both kinds of checkpoint. Without a tag, its GGUF files count
only if it has none of the `preferred` files.
"""

import glob
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from engine_core.models import hub
from engine_core.models.gguf.names import choose, is_gguf
from engine_core.proto.errors import ConfigError

logger = logging.getLogger(__name__)

_HUB_HOST = re.compile(r"\A(https://)?(hf|huggingface)\.co/")  # as Ollama's users write a name


def split_name(name: str) -> tuple[str, str | None]:
    """Into a path or a repository, and a tag."""
    if _exists(name):
        return name, None
    place, _, tag = name.rpartition(":")
    if not (place and tag) or tag.startswith("/"):
        place, tag = name, ""
    if not _exists(place):
        place = _HUB_HOST.sub("", place)
        owner, *path = place.split("/", 2)
        if is_gguf(place) and len(path) == 2 and owner and not _exists(owner):  # owner/repo/file
            place, tag = f"{owner}/{path[0]}", path[1]
    return place, None if tag in ("", "latest") else tag


def as_file(kind: str, name: str) -> Path | None:
    """None for a name that may be a folder's or a repository's. Links are not followed, because
    the hub's cache has the parts of a file side by side only as links."""
    path = os.path.abspath(os.path.expanduser(name))
    if os.path.isfile(path):
        return Path(path) if is_gguf(path) or _starts_as_gguf(path) else None
    if is_gguf(name) and not os.path.isdir(path):
        first, *rest = name.split("/")
        if not (first and rest) or _exists(first):
            raise ConfigError(f"The {kind} {name!r} is not a file: there is no {path}.")
    return None


def in_folder(place: str, folder: Path, tag: str | None, preferred: Collection[str]) -> Path | None:
    if tag is None and any((folder / name).exists() for name in preferred):
        return None
    names = (name for each in ("*", "*/*") for name in glob.iglob(each, root_dir=folder))
    paths = {name: folder / name for name in names if is_gguf(name)}
    sizes = {name: path.stat().st_size for name, path in paths.items() if path.is_file()}
    if tag is None and not sizes:
        return None
    parts = choose(place, sizes, tag)
    return folder / next(name for name in parts if name in sizes)


def on_hub(
    download: hub.Download,
    tag: str | None,
    preferred: Collection[str],
    vet: Callable[[Path], object],
) -> Path | None:
    """Downloads only the chosen file, and only once `vet` has seen its header."""
    sizes, complete = download.listing()
    if tag is None and (any(name in sizes for name in preferred) or not any(map(is_gguf, sizes))):
        return None
    try:
        parts = _choose_whole(download.name, sizes, tag)
    except ConfigError as error:
        if complete:
            raise
        known = f" Of what the cache has: {error}" if any(map(is_gguf, sizes)) else ""
        raise ConfigError(f"{download.refusal()}{known}") from None
    if tag is None and not complete and download.cache_only:  # the hub may have others
        raise ConfigError(download.refusal())
    if not download.cache_only and not download.has(parts):
        from engine_core.models.gguf.preview import preview  # importing gguf takes 0.1 s

        preview(download, {name: sizes[name] for name in parts}, vet)
        size = sum(sizes[name] for name in parts)
        logger.info("Downloading %s of %s (%.2f GB).", parts[0], download.name, size / 1e9)
    return download([glob.escape(name) for name in parts]) / parts[0]


def _choose_whole(place: str, sizes: Mapping[str, int], tag: str | None) -> list[str]:
    parts = choose(place, sizes, tag)
    if missing := [name for name in parts if name not in sizes]:
        raise ConfigError(f"{place!r} lacks {missing[0]}, one of {len(parts)} parts.")
    return parts


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def _starts_as_gguf(path: str) -> bool:
    """Ollama keeps its files under their hashes."""
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"GGUF"
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
