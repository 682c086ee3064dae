"""Looks at a GGUF file on the hub before it is downloaded.

A few megabytes make a hollow copy: a sparse file of the same size, with the header and the few
tensors that hold settings. All that can refuse a file without reading its weights can refuse that.
"""

import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from engine_core.models import hub
from engine_core.models.gguf.architectures.rope import FACTOR_TENSORS
from engine_core.models.gguf.file import GgufFile
from engine_core.models.gguf.header import CutShortError, read_header
from engine_core.proto.errors import ConfigError

logger = logging.getLogger(__name__)

_HEADER_SIZES = (2**22, 2**25)
"""How much of a file is fetched, in turn, to find its header. Gemma 4's takes 16 MB."""

_LARGEST_SETTING = 2**16


def preview(
    download: hub.Download, sizes: Mapping[str, int], vet: Callable[[Path], object]
) -> None:
    """Gives `vet` a hollow copy of the file that has these parts, if one can be made."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            names = {Path(folder, Path(name).name): name for name in sizes}
            try:
                for path, name in names.items():
                    _copy_header(download, name, path, sizes[name])
                file = GgufFile.open(next(iter(names)))
                for tensor in filter(None, map(file.tensors.get, FACTOR_TENSORS)):
                    size = min(tensor.size, _LARGEST_SETTING)
                    _copy(download, names[tensor.path], tensor.path, tensor.offset, size)
                vet(file.paths[0])
            except ConfigError as error:
                raise ConfigError(str(error).replace(folder + os.sep, "")) from None
    except OSError as error:
        logger.debug("The file is checked after its download instead: %s", error)


def _copy_header(download: hub.Download, name: str, path: Path, file_size: int) -> None:
    path.touch()
    for size in _HEADER_SIZES:
        _copy(download, name, path, 0, size)
        try:
            read_header(path)
        except CutShortError:
            if size >= file_size:
                raise
        else:
            os.truncate(path, file_size)
            return
    raise OSError(f"the header of {name} is too long")


def _copy(download: hub.Download, name: str, path: Path, offset: int, size: int) -> None:
    if (data := download.read(name, offset, size)) is None:
        raise OSError(f"the hub gives no part of {name}")
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
