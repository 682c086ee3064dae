"""Where a command that measures puts its results: a terminal, a file, or standard output."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from engine_core.proto.errors import ConfigError

if TYPE_CHECKING:
    from rich.console import Console

STDOUT = "-"
_PIPE_WIDTH = 1000  # so that no cell is cut or folded


def open_console(*, stderr: bool) -> "Console":
    from rich.console import Console  # slow, and --help does not need it

    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def check_writable(flag: str, destination: str | None) -> None:
    """A run takes minutes, so this is found out first."""
    if destination is None or destination == STDOUT:
        return
    path = Path(destination)
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ConfigError(f"{flag} {path} cannot be written. Name a file in a folder that exists.")


@contextlib.contextmanager
def writing(flag: str, destination: str) -> Iterator[Path]:
    try:
        yield Path(destination)
    except OSError as error:
        raise ConfigError(f"{flag} {destination} cannot be written: {error.strerror}.") from None


def write_json(report: object, flag: str, destination: str) -> None:
    text = msgspec.json.format(msgspec.json.encode(report)) + b"\n"
    if destination == STDOUT:
        sys.stdout.buffer.write(text)
        return
    with writing(flag, destination) as path:
        path.write_bytes(text)
