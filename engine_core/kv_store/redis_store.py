"""A block store in a Redis or Valkey server, which evicts by its own `maxmemory` settings.

No message from here holds the URL or its password.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import redis

from engine_core.kv_store.interface import Entry
from engine_core.proto.config import STORE_PASSWORD_VARIABLE
from engine_core.proto.errors import ConfigError

logger = logging.getLogger(__name__)

PREFIX = b"engine-core:kv:"
SOCKET_SECONDS = 5.0
KEYS_IN_A_COMMAND = 32


class RedisStore:
    def __init__(self, url: str) -> None:
        """It does not connect, since a core must start while its store is down."""
        try:
            parts = urlsplit(url)
            if not parts.hostname or parts.fragment or "@" in parts.path + parts.query:
                raise ValueError
            pool = redis.ConnectionPool.from_url(
                url,
                password=os.environ.get(STORE_PASSWORD_VARIABLE),
                socket_timeout=SOCKET_SECONDS,
                socket_connect_timeout=SOCKET_SECONDS,
                socket_read_size=2**18,
                protocol=2,
            )
            settings = pool.connection_kwargs
            pool.connection_class(**settings)  # which refuses the options that it does not know
        except (ValueError, TypeError, redis.RedisError):
            raise ConfigError(
                "kv_store is not a URL that redis-py accepts. Write it as "
                "redis://[[user]:password@]host[:port][/database], with any of /?#@ in the "
                "password percent-encoded."
            ) from None
        self.label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._password: str | None = settings.get("password")
        self._client = redis.Redis.from_pool(pool)
        self._has_checked = False

    def has(self, names: Sequence[bytes]) -> list[bool]:
        return self._found("EXISTS", names)

    def touch(self, used_at: Mapping[bytes, int]) -> list[bool]:
        return self._found("TOUCH", list(used_at))

    def get(self, names: Sequence[bytes], size: int) -> list[bytes | str | None]:
        with self._reaching(), self._client.pipeline(transaction=False) as pipeline:
            for key in _keys(names):
                pipeline.get(key)
            return list(map(_checked, pipeline.execute(raise_on_error=False)))

    def put(self, entries: Sequence[Entry]) -> None:
        with self._reaching(), self._client.pipeline(transaction=False) as pipeline:
            self._check_limit()
            for key, entry in zip(_keys([each.name for each in entries]), entries, strict=True):
                whole = np.concatenate([np.frombuffer(entry.header, np.uint8), entry.content])
                pipeline.set(key, whole.data)
            # Raised by the library, an error would quote the command, with the entry in it.
            for reply in pipeline.execute(raise_on_error=False):
                _checked(reply)

    def delete(self, names: Sequence[bytes]) -> None:
        with self._reaching():
            self._client.unlink(*_keys(names))

    def _found(self, command: str, names: Sequence[bytes]) -> list[bool]:
        """The command counts the keys that exist. Mostly that is all or none of a run of them."""

        def count(runs: Sequence[Sequence[bytes]]) -> list[int]:
            with self._reaching(), self._client.pipeline(transaction=False) as pipeline:
                queue: Callable[..., object] = pipeline.execute_command
                for run in runs:
                    queue(command, *_keys(run))
                return pipeline.execute()

        runs = [
            names[at : at + KEYS_IN_A_COMMAND] for at in range(0, len(names), KEYS_IN_A_COMMAND)
        ]
        counted = list(zip(runs, count(runs), strict=True))
        unsure = [name for run, found in counted if 0 < found < len(run) for name in run]
        answers = {name: found for run, found in counted for name in run}
        answers |= zip(unsure, count([[name] for name in unsure]), strict=True)
        return [bool(answers[name]) for name in names]

    def _check_limit(self) -> None:
        if self._has_checked:
            return
        with suppress(redis.ResponseError):  # the user may not be allowed to ask
            memory: Any = self._client.info("memory")
            if not memory.get("maxmemory") or "allkeys" not in memory.get("maxmemory_policy", ""):
                logger.warning(
                    "The block store %s never evicts, so it will fill up. Set its maxmemory, and "
                    "maxmemory-policy allkeys-lru.",
                    self.label,
                )
        self._has_checked = True

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            # A server that does not know a command repeats its arguments.
            message = str(error).replace(self._password, "***") if self._password else str(error)
            raise OSError(message[:300].rstrip(".")) from None


def _keys(names: Sequence[bytes]) -> list[bytes]:
    return [PREFIX + name.hex().encode() for name in names]


def _checked(reply: bytes | Exception | None) -> bytes | str | None:
    if not isinstance(reply, Exception):
        return reply
    if str(reply).startswith("WRONGTYPE"):
        return "its key holds no string"
    raise reply
