"""The memory that unpacking an image takes, judged from its header, and a bound on it over all
threads. A file's size says nothing of it: 300 KB of PNG can hold 67 million pixels."""

import contextlib
import re
import threading
from collections.abc import Iterator

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

# Pillow takes memory in blocks, of 16 MiB by default. glibc keeps freed blocks of up to 32 MiB for
# the thread that had them, so each thread would hold on to the largest image that it had decoded.
Image.core.set_block_size(64 * 2**20)  # type: ignore[attr-defined]

# A start-of-scan marker, its length, and how many components the scan has.
_JPEG_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]([\x01-\x04])")


def jpeg_scans(file: bytes) -> list[int]:
    """The number of components in each scan, those of thumbnails included. Each scan is a pass
    over all of the image, and may take a dozen bytes of the file."""
    return [scan[1][0] for scan in _JPEG_SCAN.finditer(file)]


def decoder_bytes(image: Image.Image, scans: list[int]) -> int:
    """Pillow's pixels, and what the format's library holds while it fills them."""
    per_pixel: float = 1 if image.mode in ("1", "L", "P") else 4
    if image.format == "WEBP":  # libwebp's two canvases, and Pillow's copy of one
        per_pixel += 12
    elif isinstance(image, JpegImageFile) and (
        image.info.get("progressive") or min(scans, default=0) < image.layers
    ):  # libjpeg keeps two bytes for each sample until the last scan
        samples = [across * down for _, across, down, _ in image.layer]
        per_pixel += 2 * sum(samples) / max(samples)
    return int(per_pixel * image.width * image.height)


class MemoryGate:
    """Lets threads through, in turn, while the bytes that they declare fit its capacity. One that
    declares more goes through alone."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held = 0
        self._turn = threading.Lock()  # so that small images cannot keep a large one waiting
        self._freed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        with self._turn, self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + size <= self._capacity)
            self._held += size
        try:
            yield
        finally:
            with self._freed:
                self._held -= size
                self._freed.notify()
