"""Keeps packed weights on disk, so that rounding or repacking a checkpoint is done once.

An entry's key covers the contents of the checkpoint's files, how the matrices are laid out, and the
code that packs them. A file is hashed again only if its stamp has changed. It is only a cache:
anything doubtful is a miss, after which the weights are packed in memory.
"""

import errno
import hashlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from engine_core.backends.host import usable_cores
from engine_core.backends.interface import WeightRegion
from engine_core.backends.numa import nodes_for_copy
from engine_core.code_digest import code_digest
from engine_core.models.cache_folder import CacheFolder, reading, writing
from engine_core.proto.config import WEIGHT_CACHE_VARIABLE, EngineConfig

logger = logging.getLogger(__name__)

Digests = dict[str, str]
"""Of the tensors that were packed, by slot."""

_Stamp = tuple[int, int, int, int]

_WEIGHTS, _MANIFEST, _DIGEST, _NAMES = "weights", "manifest.json", "digest.json", "names.json"
_UNREADABLE = OSError, ValueError, msgspec.DecodeError
_HASHED_AT_ONCE = 4 * 2**20
_MOST_HASHING_THREADS = 16


class _Manifest(msgspec.Struct):
    key: str
    digests: Digests
    checksum: str  # of the packed weights
    stamp: _Stamp  # of their file, when it last had that checksum


def open_cache(config: EngineConfig) -> CacheFolder | None:
    if not config.weight_cache_bytes:
        return None
    if given := config.weight_cache_dir or os.environ.get(WEIGHT_CACHE_VARIABLE):
        path = Path(os.path.expanduser(given)).absolute()
    else:
        root = os.environ.get("XDG_CACHE_HOME", "")
        path = Path(root if os.path.isabs(root) else os.path.expanduser("~/.cache"))
        path /= "engine-core/weights"
    return CacheFolder(path, config.weight_cache_bytes, config.step_timeout)


def fill_through(
    folder: CacheFolder,
    region: WeightRegion,
    files: Sequence[Path],
    layout: object,
    pack: Callable[[], Digests],
) -> Digests:
    """Maps the region's weights from the cache, after `pack` has made them if they are not there.

    The `repr` of `layout` holds all that decides the packed bytes, beside the files and the code.
    """
    digests = None
    try:
        folder.create(region.size)
        stamps = [_stamp(path.stat()) for path in files]
        contents = [_file_digest(folder, *each) for each in zip(files, stamps, strict=True)]
        nodes = nodes_for_copy(region.size, folder.limit)
        key = _key(_packing_code(), contents, layout, region.size, nodes)
        with folder.entry(f"weights-{key}") as entry:
            if found := _map(entry, key, region):
                logger.info("Mapped the packed weights from %s.", entry)
                return found
            folder.make_room(entry, region.size)
            logger.info("Packing the weights. They will be kept in %s.", entry)
            with writing(entry / _WEIGHTS) as file:
                file.truncate(region.size)  # so that other cores count it
                digests = pack()
                if stamps != [_stamp(path.stat()) for path in files]:
                    raise OSError(errno.ESTALE, "the checkpoint changed while it was being read")
                for offset, piece in region.pieces():
                    file.seek(offset)
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
                # Any later write must change the stamp, even within this tick of the clock.
                os.utime(file.fileno(), (time.time() - 60,) * 2)
            stamp = _stamp((entry / _WEIGHTS).stat())
            _write_json(entry / _MANIFEST, _Manifest(key, digests, _checksum(region), stamp))
            digests = _map(entry, key, region)  # so that other cores share this one's memory too
    except OSError as error:
        cause = error.strerror or error
        logger.warning("The packed weights cannot be kept in %s: %s.", folder.path, cause)
    return digests or pack()


def recall_names(
    folder: CacheFolder, files: Sequence[Path], question: object, find: Callable[[], list[str]]
) -> list[str]:
    """What `find` reads in the files, which is kept while they and the `question` stay the same."""
    names = None
    with suppress(OSError):  # `fill_through` reports a folder that cannot be used
        folder.create(0)
        stamps = [_stamp(path.stat()) for path in files]
        paths = list(map(os.path.realpath, files))
        with folder.entry(f"names-{_key(_packing_code(), paths, stamps, question)}") as entry:
            with suppress(*_UNREADABLE), reading(entry / _NAMES) as known:
                return msgspec.json.decode(known.read(), type=list[str])
            for stamp in stamps:
                _outlast_tick(stamp)
            _write_json(entry / _NAMES, names := find())
    return find() if names is None else names


def _map(entry: Path, key: str, region: WeightRegion) -> Digests | None:
    """After a miss, the region must be written."""
    if not os.path.exists(entry / _MANIFEST):
        return None
    try:
        with reading(entry / _MANIFEST) as file:
            manifest = msgspec.json.decode(file.read(), type=_Manifest)
        if manifest.key != key:
            raise ValueError("it was made for other weights")
        with reading(entry / _WEIGHTS) as file:
            status = os.fstat(file.fileno())
            if status.st_size != region.size:
                raise ValueError(f"it has {status.st_size:,} bytes, and not {region.size:,}")
            region.map(file.fileno())
        if manifest.stamp != _stamp(status):  # it was copied, or written to
            if manifest.checksum != _checksum(region):
                raise ValueError("its contents have changed")
            manifest.stamp = _stamp(status)
            with suppress(OSError):
                _write_json(entry / _MANIFEST, manifest)
    except _UNREADABLE as error:
        logger.warning("The packed weights in %s cannot be used: %s.", entry, error)
        region.unmap(keep=False)
        return None
    return manifest.digests


def _file_digest(folder: CacheFolder, path: Path, stamp: _Stamp) -> str:
    """It is SHA-256, so that no checkpoint can be made to stand for another."""
    with folder.entry(f"digest-{_key(os.path.realpath(path), stamp)}") as entry:
        with suppress(*_UNREADABLE), reading(entry / _DIGEST) as known:
            return msgspec.json.decode(known.read(), type=str)
        _outlast_tick(stamp)
        with path.open("rb") as file:
            digest = _hash_file(file.fileno(), size=stamp[1])
            if _stamp(os.fstat(file.fileno())) != stamp:
                raise OSError(errno.ESTALE, f"{path} changed while it was being read")
        with suppress(OSError):
            _write_json(entry / _DIGEST, digest)
        return digest


def _hash_file(descriptor: int, size: int) -> str:
    """A hash of its pieces' hashes, so that every processor can help."""

    def of_piece(start: int) -> bytes:
        return hashlib.sha256(os.pread(descriptor, _HASHED_AT_ONCE, start)).digest()

    with ThreadPoolExecutor(min(usable_cores(), _MOST_HASHING_THREADS)) as threads:
        pieces = threads.map(of_piece, range(0, size, _HASHED_AT_ONCE))
        return hashlib.sha256(b"".join(pieces)).hexdigest()


def _stamp(status: os.stat_result) -> _Stamp:
    """A program can set a file's time of modification, but not its time of change."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _outlast_tick(stamp: _Stamp) -> None:
    """Two writes within one tick of a file system's clock leave the same stamp."""
    changed = stamp[-1]
    tick = 0.02 if changed % 10**9 else 2.0
    time.sleep(min(max(changed / 1e9 + tick - time.time(), 0), tick))


def _packing_code() -> str:
    return code_digest(("models", "backends/interface", "backends/cpu"), (".py", ".so"))


def _checksum(region: WeightRegion) -> str:
    digest = xxhash.xxh3_128()
    for _, piece in region.pieces():
        digest.update(piece)
    return digest.hexdigest()


def _key(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _write_json(path: Path, content: object) -> None:
    with writing(path) as file:
        file.write(msgspec.json.encode(content))
