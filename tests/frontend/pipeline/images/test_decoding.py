"""An image is decoded within a known amount of memory, and with Pillow's own pixels."""

import struct
import threading

import numpy as np
import pytest
from PIL import Image, ImageOps

from engine_core.frontend.pipeline.images import pictures
from engine_core.frontend.pipeline.images.decoding import MemoryGate
from engine_core.frontend.pipeline.images.pictures import Picture
from engine_core.proto.errors import InvalidRequestError
from tests.processes import PATIENCE, wait_until
from tests.tiny_vision import file_bytes, random_image


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "L", "P"])
def test_by_strips_and_channels_it_is_as_if_done_whole(mode, orientation, monkeypatch):
    monkeypatch.setattr(pictures, "_STRIP_PIXELS", 700)
    noise = np.random.default_rng(0).integers(0, 256, (61, 90, 4), np.uint8)
    image = Image.fromarray(noise).convert(mode)
    image.getexif()[0x0112] = orientation
    file = file_bytes(image, exif=image.getexif())
    upright = ImageOps.exif_transpose(image).convert("RGBA")
    whole = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    for size in [(20, 13), (88, 9), (7, 60), (200, 150)]:
        for resample in (Image.Resampling.BICUBIC, Image.Resampling.LANCZOS):
            resized = Picture(file, 1).resized(lambda _, size=size: size, resample)
            assert resized.tobytes() == whole.resize(size, resample).tobytes()


def test_nothing_but_a_channel_is_copied_at_full_size(monkeypatch):
    made, new = [], Image.Image._new
    file = file_bytes(Image.new("RGBA", (1024, 1024)))
    monkeypatch.setattr(Image.Image, "_new", lambda *given: made.append(new(*given)) or made[-1])
    Picture(file, 1).resized(lambda _: (8, 8), Image.Resampling.BICUBIC)
    assert made and all(each.height < 1024 or each.mode == "L" for each in made)


def test_an_open_image_and_its_turned_twin_have_different_digests():
    plain, turned = random_image(), random_image()
    assert Picture(plain, 1).digest() == Picture(turned, 1).digest()
    turned.getexif()[0x0112] = 2
    assert Picture(plain, 1).digest() != Picture(turned, 1).digest()


def jpeg_claiming(side, **options):
    file = file_bytes(random_image(40, 30), "JPEG", **options)
    return file.replace(struct.pack(">HH", 30, 40), struct.pack(">HH", side, side), 1)


def webp_claiming(side):
    file = file_bytes(random_image(40, 30), "WEBP")
    return file.replace(struct.pack("<HH", 40, 30), struct.pack("<HH", side, side), 1)


def test_a_cameras_largest_photos_are_let_in():
    for options in ({"subsampling": "4:4:4"}, {"progressive": True}):
        assert Picture(jpeg_claiming(8192, **options), 1).size == (8192, 8192)
    assert Picture(webp_claiming(5000), 1).size == (5000, 5000)


def test_what_is_costly_to_decode_is_refused_from_its_header():
    progressive = file_bytes(random_image(), "JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    for file, message in [
        (webp_claiming(8192), "1024 MiB to decode, and may take 448"),
        (jpeg_claiming(8192, progressive=True, subsampling="4:4:4"), "640 MiB to decode"),
        (progressive[:-2] + last_scan * 91, "101 scans"),
        (file_bytes(Image.new("1", (1, 65537))), "65536 along an edge"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            Picture(file, 1)


def test_a_thread_waits_until_its_memory_fits_and_an_oversized_one_goes_alone():
    gate, order = MemoryGate(10), []

    def oversized():
        with gate.holding(11):
            order.append("oversized")

    with gate.holding(4), gate.holding(6):
        thread = threading.Thread(target=oversized)
        thread.start()
        wait_until(gate._turn.locked)
        order.append("first two")
    thread.join(PATIENCE)
    assert order == ["first two", "oversized"]
