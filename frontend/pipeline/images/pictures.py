"""Reads an image in any form that a caller may give it, as upright RGB pixels.

Opening reads only a file's header, so that a request can be measured before anything is decoded.
Only one copy of a picture's pixels is ever held at full size.
"""

import base64
import binascii
import hashlib
import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from urllib.parse import unquote

from PIL import ExifTags, Image, UnidentifiedImageError

from engine_core.frontend.pipeline.images.decoding import decoder_bytes, jpeg_scans
from engine_core.frontend.pipeline.images.layouts import Size
from engine_core.frontend.pipeline.images.limits import (
    MAX_DECODER_BYTES,
    MAX_EDGE,
    MAX_FILE_BYTES,
    MAX_JPEG_SCANS,
    MAX_PIXELS,
)
from engine_core.proto.errors import InvalidRequestError

# Pillow reads many more, some by starting other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
_STRIP_PIXELS = 2**18

# How to make a picture upright, by its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Picture:
    def __init__(self, given: Any, number: int) -> None:
        """`number` counts a request's images from 1, for messages."""
        self._number = number
        with self._reading():
            self._source = self._read(given)
            image = self._open()  # not kept: a PNG's header alone may unpack to 64 MiB of text
            self.size = image.size  # as stored, before any rotation
            self._check_size()
            self._decoder_bytes = self._judge_decoding(image)

    def digest(self) -> bytes:
        """Pictures with one digest have the same pixels. A file's is known without decoding."""
        if isinstance(self._source, bytes):
            return hashlib.sha256(self._source).digest()
        digest = hashlib.sha256()
        with self._reading():
            for _, strip in _rgb_strips(self._source):
                digest.update(strip.tobytes())
            return f"{self.size} {_turn(self._source)}".encode() + digest.digest()

    def memory_to_resize(self, size: Size) -> int:
        """The most bytes that `resized` holds at once, about."""
        area, new_area = math.prod(self.size), math.prod(size)
        return self._decoder_bytes + 2 * area + 4 * math.isqrt(area * new_area) + 8 * new_area

    def resized(self, scaled: Callable[[Size], Size], resample: Image.Resampling) -> Image.Image:
        """The first frame, turned as its EXIF data says, with white behind what is transparent,
        at the size that `scaled` gives for its upright one."""
        with self._reading():
            image = self._open()
            turn = _turn(image)
            if image.mode == "RGB" and turn is None and not image.has_transparency_data:
                return image.resize(scaled(image.size), resample)
            # Converting or turning it whole would take several more copies. Pillow resizes each
            # channel by itself, so doing one at a time gives the same pixels.
            channels = []
            for name in "RGB":
                channel = Image.new("L", image.size)
                for top, strip in _rgb_strips(image):
                    channel.paste(strip.getchannel(name), (0, top))
                channel = channel if turn is None else channel.transpose(turn)
                channels.append(channel.resize(scaled(channel.size), resample))
            return Image.merge("RGB", channels)

    def _read(self, given: Any) -> bytes | Image.Image:
        if isinstance(given, Image.Image):
            return given
        if isinstance(given, str):
            given = self._decode_url(given)
        if not isinstance(given, bytes | bytearray | memoryview):
            return self._from_array(given)
        self._check_file_size(len(given))
        return bytes(given)

    def _open(self) -> Image.Image:
        if isinstance(self._source, bytes):
            return Image.open(io.BytesIO(self._source), formats=_FORMATS)
        return self._source

    def _check_size(self) -> None:
        width, height = self.size
        if not 0 < width * height <= MAX_PIXELS or max(self.size) > MAX_EDGE:
            self._refuse(
                f"it has {width} by {height} pixels, and may have 1 to {MAX_PIXELS}, with at most "
                f"{MAX_EDGE} along an edge"
            )

    def _judge_decoding(self, image: Image.Image) -> int:
        """Return how many bytes decoding takes, or refuse an image that costs too much. An image
        that the caller opened itself counts as 0."""
        if not isinstance(self._source, bytes):
            return 0
        scans = jpeg_scans(self._source) if image.format in ("JPEG", "MPO") else []
        if len(scans) > MAX_JPEG_SCANS:
            self._refuse(f"it has {len(scans)} scans, and may have {MAX_JPEG_SCANS}. Save it again")
        if (size := decoder_bytes(image, scans)) > MAX_DECODER_BYTES:
            self._refuse(
                f"as {image.format} its {image.width} by {image.height} pixels take {size >> 20} "
                f"MiB to decode, and may take {MAX_DECODER_BYTES >> 20}. Scale it down"
            )
        return size

    def _from_array(self, given: Any) -> Image.Image:
        if not hasattr(given, "__array__"):
            self._refuse(
                f"it is of type {type(given).__name__}. Give a PIL image, an array, "
                "the bytes of a file or a data URL"
            )
        array = given.__array__()
        if array.dtype != "uint8" or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
            self._refuse(
                f"it is {array.dtype} of shape {array.shape}. An array must be uint8, and "
                "[height, width] with 3 or 4 channels after that, or none"
            )
        return Image.fromarray(array)

    def _decode_url(self, url: str) -> bytes:
        header, comma, payload = url.partition(",")
        header = header.lower()
        if not (comma and header.startswith("data:") and header.endswith(";base64")):
            self._refuse(f"{url[:40]!r} does not begin like 'data:image/png;base64,'")
        self._check_file_size(len(payload) * 2 // 3)  # the least that it could unpack to
        digits = unquote(payload).translate(_URL_SAFE)
        try:
            return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
        except (binascii.Error, ValueError):
            self._refuse("its data URL is not valid base64")

    def _check_file_size(self, size: int) -> None:
        if size > MAX_FILE_BYTES:
            self._refuse(f"its file has more than {MAX_FILE_BYTES} bytes. Scale it down")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError:
            raise
        except UnidentifiedImageError:
            self._refuse(f"its file is none of {', '.join(_FORMATS)}")
        except Image.DecompressionBombError:
            self._refuse(f"it has more than {MAX_PIXELS} pixels")
        except Exception as error:  # a decoder raises whatever a damaged file leads it to
            self._refuse(f"it is damaged ({str(error)[:200]})")

    def _refuse(self, cause: str) -> NoReturn:
        raise InvalidRequestError(f"Cannot read image {self._number}: {cause}.", "image") from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    image.load()  # a PNG may have its EXIF data after its pixels
    return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def _rgb_strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """A few rows at a time, each with the number of its first."""
    rows = _STRIP_PIXELS // image.width
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        if strip.mode.startswith("I;16"):  # converting would clip it, and not scale it
            strip = strip.convert("I").point(lambda level: level / 257)
        if strip.has_transparency_data:
            white = Image.new("RGBA", strip.size, "white")
            strip = Image.alpha_composite(white, strip.convert("RGBA"))
        yield top, strip.convert("RGB")
