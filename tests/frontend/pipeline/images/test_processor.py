import base64
import json
from itertools import cycle

import numpy as np
import pytest
import transformers
from PIL import Image

from engine_core.frontend.chat.conversation import take_images
from engine_core.frontend.pipeline.images import layouts, processor
from engine_core.frontend.pipeline.images.pictures import Picture
from engine_core.frontend.pipeline.images.processor import ImageProcessor
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.proto.errors import ContextLengthError, InvalidRequestError
from engine_core.proto.multimodal import check_features
from tests.tiny_vision import (
    QWEN3_VL_IMAGE,
    SMOLVLM_IMAGE,
    TINY_VLMS,
    data_url,
    file_bytes,
    random_image,
    write_tiny_qwen3_vl,
    write_tiny_smolvlm,
)

SIZES = [(1, 1), (40, 30), (30, 41), (64, 64), (333, 17), (2, 301), (97, 49), (20, 19)]


class Frontend:
    def __init__(self, folder, mark):
        self.folder, self.mark = folder, mark
        self.files = {path.name: path.read_bytes() for path in folder.glob("*.json")}
        self.tokenizer = load_tokenizer(self.files)
        self.processor = ImageProcessor(self.files, self.tokenizer, 512)

    def expand(self, images, options=None, text=None):
        text = text or f"the {self.mark} cat\n" * len(images)
        token_ids, features = self.processor.expand(self.tokenizer.encode(text), images, options)
        check_features(features, len(token_ids))
        return token_ids, features


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return Frontend(write_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm")), SMOLVLM_IMAGE)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Frontend(write_tiny_qwen3_vl(tmp_path_factory.mktemp("qwen")), QWEN3_VL_IMAGE)


def pixels(feature):
    array = feature.data["pixels"]
    return np.frombuffer(array.content, np.uint8).reshape(array.shape).transpose(2, 0, 1)


@pytest.mark.parametrize(
    "options", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 75}}]
)
def test_smolvlm_ids_and_pixels_are_transformers(smolvlm, options):
    reference = transformers.AutoProcessor.from_pretrained(smolvlm.folder)
    images = [random_image(*size) for size in SIZES]
    text = f"the {SMOLVLM_IMAGE} cat\n" * len(images)
    unscaled = {"do_rescale": False, "do_normalize": False, "do_pad": False}
    expected = reference(images=images, text=text, **unscaled, **options)

    token_ids, features = smolvlm.expand(images, options)
    assert token_ids == expected["input_ids"][0]
    assert np.array_equal([pixels(each) for each in features], expected["pixel_values"][0])
    covered = [at for each in features for at in range(each.offset, each.offset + each.length)]
    assert covered == [at for at, each in enumerate(token_ids) if each == reference.image_token_id]


@pytest.mark.parametrize("options", [{}, {"max_pixels": 500}, {"min_pixels": 2000}])
def test_qwen3_vl_ids_and_pixels_are_transformers(qwen, options):
    reference = transformers.AutoImageProcessor.from_pretrained(qwen.folder, **options)
    for image in (random_image(*size) for size in SIZES):
        expected = reference(images=image, do_rescale=False, do_normalize=False)
        token_ids, [feature] = qwen.expand([image], options)
        patches, height, width = reference.patchify(pixels(feature), 4, 2, 2)
        assert np.array_equal(patches, expected["pixel_values"])
        assert [1, height, width] == expected["image_grid_thw"][0].tolist()
        run = QWEN3_VL_IMAGE.replace("<|image_pad|>", "<|image_pad|>" * (height * width // 4))
        assert token_ids == qwen.tokenizer.encode(f"the {run} cat\n")


UNSCALED = {"do_rescale": False, "do_normalize": False}


def frontend_of(family, folder):
    write, mark = TINY_VLMS[family]
    return Frontend(write(folder), mark)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 12},
        {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 2, "pan_and_scan_max_num_crops": 3},
    ],
)
def test_gemma3_ids_and_pixels_are_transformers_whatever_blanks_touch_an_image(tmp_path, options):
    gemma = frontend_of("gemma3", tmp_path)
    reference = transformers.AutoProcessor.from_pretrained(tmp_path)
    texts = ["IMAGE", "a\nIMAGE\n\nb", "the IMAGE cat", "IMAGEIMAGE", "\n\nIMAGE\nIMAGE\n"]
    for size, text in zip(SIZES, cycle(texts), strict=False):
        images, text = (
            [random_image(*size)] * text.count("IMAGE"),
            text.replace("IMAGE", gemma.mark),
        )
        expected = reference(images=images, text=text, **UNSCALED, **options)
        token_ids, features = gemma.expand(images, options, text)
        assert token_ids == expected["input_ids"][0]
        assert np.array_equal([pixels(each) for each in features], expected["pixel_values"])
        covered = [at for each in features for at in range(each.offset, each.offset + each.length)]
        assert covered == np.flatnonzero(expected["token_type_ids"][0]).tolist()


@pytest.mark.parametrize("options", [{}, {"max_soft_tokens": 280}])
def test_gemma4_ids_and_pixels_are_transformers(tmp_path, options):
    gemma = frontend_of("gemma4", tmp_path)
    reference = transformers.AutoImageProcessor.from_pretrained(tmp_path, **options)
    for image in (random_image(*size) for size in SIZES):
        expected = reference(images=image, do_rescale=False)
        token_ids, [feature] = gemma.expand([image], options)
        [count], ours = expected["num_soft_tokens_per_image"], pixels(feature)
        patches = ours.reshape(3, ours.shape[1] // 2, 2, -1, 2).transpose(1, 3, 2, 4, 0)
        assert np.array_equal(patches.reshape(-1, 12), expected["pixel_values"][0, : 9 * count])
        assert token_ids == gemma.tokenizer.encode(
            f"the <|image>{gemma.mark * count}<image|> cat\n"
        )
    with pytest.raises(InvalidRequestError, match="max_soft_tokens"):
        gemma.expand([image], {"max_soft_tokens": 100})


@pytest.mark.parametrize("options", [{}, {"size": {"longest_edge": 170}}])
def test_mistral3_ids_and_pixels_are_transformers(tmp_path, options):
    mistral = frontend_of("mistral3", tmp_path)
    reference = transformers.AutoImageProcessor.from_pretrained(tmp_path, patch_size=8, **options)
    for image in (random_image(*size) for size in SIZES if size != (2, 301)):  # which it fails on
        expected = reference(images=image, **UNSCALED)
        token_ids, [feature] = mistral.expand([image], options)
        assert np.array_equal(pixels(feature), expected["pixel_values"][0])
        rows, columns = (edge // 8 for edge in expected["image_sizes"][0])
        lines = "[IMG_BREAK]".join([mistral.mark * columns] * rows)
        assert token_ids == mistral.tokenizer.encode(f"the {lines}[IMG_END] cat\n")


def test_every_form_of_an_image_gives_the_same_features(qwen):
    image = random_image()
    file = file_bytes(image)
    wrapped = "DATA:image/png;base64," + base64.encodebytes(file).decode().replace("\n", "\r\n")
    url_safe = "data:;base64," + base64.urlsafe_b64encode(file).decode().rstrip("=")
    forms = [np.asarray(image), file, file_bytes(image, "BMP"), data_url(image), wrapped, url_safe]
    for form in forms:
        assert qwen.expand([form]) == qwen.expand([image])


def test_the_same_bytes_in_another_shape_are_another_image(qwen):
    content = np.asarray(random_image(32, 16))
    _, [wide, tall] = qwen.expand([content, content.reshape(32, 16, 3)])
    assert wide.data["pixels"].content == tall.data["pixels"].content
    assert wide.digest != tall.digest


def upright_rgb(image):
    return Picture(image, 1).resized(lambda size: size, Image.Resampling.BICUBIC)


def test_a_photo_is_turned_as_its_exif_data_says():
    upright, exif = random_image(), Image.Exif()
    exif[0x0112] = 6
    stored = file_bytes(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert upright_rgb(stored).tobytes() == upright.tobytes()


def test_colours_survive_every_mode():
    palette = Image.new("P", (2, 1))
    palette.putpalette([255, 0, 0, 0, 0, 255])
    palette.putpixel((1, 0), 1)
    cases = [
        (file_bytes(palette), [255, 0, 0, 0, 0, 255]),
        (file_bytes(palette, "GIF", transparency=1), [255, 0, 0, 255, 255, 255]),
        (file_bytes(Image.new("RGBA", (1, 1), (0, 0, 0, 0))), [255] * 3),
        (file_bytes(Image.new("LA", (1, 1), (0, 51))), [204] * 3),
        (file_bytes(Image.new("I;16", (1, 1), 100 * 257)), [100] * 3),
        (file_bytes(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "JPEG"), [0, 255, 255]),
        (Image.new("1", (1, 1), 1), [255] * 3),
    ]
    for image, expected in cases:
        assert list(upright_rgb(image).tobytes()) == expected


def test_a_repeated_image_is_not_cut_again_until_others_push_it_out(qwen, monkeypatch):
    cuts, cut = [], layouts.Whole.cut
    monkeypatch.setattr(layouts.Whole, "cut", lambda *given: cuts.append(1) or cut(*given))
    monkeypatch.setattr(processor, "CACHE_BYTES", 2 * 32 * 32 * 3)
    first, second, third = (file_bytes(random_image(32, 32, seed)) for seed in (1, 2, 3))
    _, features = qwen.expand([first, second, first, third, first])
    assert len(cuts) == 3
    assert features[0].digest == features[2].digest and features[0].offset < features[2].offset
    qwen.expand([second])
    assert len(cuts) == 4


def test_only_requests_with_equal_salts_share_a_cut_image(qwen, monkeypatch):
    cuts, cut = [], layouts.Whole.cut
    monkeypatch.setattr(layouts.Whole, "cut", lambda *given: cuts.append(1) or cut(*given))
    token_ids, image = qwen.tokenizer.encode(qwen.mark), file_bytes(random_image(seed=9))
    counts = []
    for salt in (None, "a", "b", "a", None):
        qwen.processor.expand(token_ids, image, None, salt)
        counts.append(len(cuts))
    assert counts == [1, 2, 3, 3, 3]


def test_small_images_may_not_be_enlarged_without_end(smolvlm, monkeypatch):
    monkeypatch.delattr(Picture, "resized")
    options = {"do_image_splitting": False, "size": {"longest_edge": 4096}}
    with pytest.raises(InvalidRequestError, match="at most 536870912 pixels"):
        smolvlm.expand([random_image(1, 1)] * 33, options, text=SMOLVLM_IMAGE * 33)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "none of PNG"),
        (file_bytes(random_image(), "TIFF"), "none of PNG"),
        (file_bytes(random_image())[:200], "damaged"),
        (bytes(21 * 2**20), "more than 20971520 bytes"),
        ("cat.png", "does not begin like"),
        ("file:///cat.png", "does not begin like"),
        ("http://127.0.0.1/cat.png", "does not begin like"),
        ("data:image/png;base64,é!", "not valid base64"),
        (np.zeros((4, 4, 3), np.float32), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), "must be uint8"),
        (Image.new("RGB", (0, 4)), "0 by 4 pixels"),
        (Image.new("RGB", (201, 1)), "200 times as long"),
        (None, "type NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_readable_image_is_refused(qwen, image, message):
    with pytest.raises(InvalidRequestError, match=message):
        qwen.expand([image])


def test_what_is_too_large_is_refused_before_it_is_decoded(qwen, monkeypatch):
    def header(width, height):
        file = file_bytes(Image.new("RGB", (1, 1)), "BMP")
        return file[:18] + np.array([width, height], "<u4").tobytes() + file[26:]

    monkeypatch.delattr(Picture, "resized")
    for side in (9000, 60000):
        with pytest.raises(InvalidRequestError, match="67108864"):
            qwen.expand([header(side, side)])
    with pytest.raises(InvalidRequestError, match="268435456 pixels in all"):
        qwen.expand([header(8000, 8000)] * 5)
    with pytest.raises(ContextLengthError, match="512 tokens"):
        qwen.expand([header(48, 48)] * 15)
    with pytest.raises(InvalidRequestError, match="at most 256 images"):
        qwen.expand([header(1, 1)] * 257)


@pytest.mark.parametrize("placeholders", [0, 2])
def test_each_image_needs_one_placeholder(smolvlm, placeholders):
    with pytest.raises(InvalidRequestError, match=f"has {placeholders} <image> and comes with 1"):
        smolvlm.expand([random_image()], text="the" + SMOLVLM_IMAGE * placeholders)


@pytest.mark.parametrize(
    "options",
    [
        [],
        {"max_pixels": 9},
        {"size": 64},
        {"size": {"height": 64}},
        {"size": {"longest_edge": 0}},
        {"size": {"longest_edge": 10**30}},
        {"do_image_splitting": "no"},
    ],
)
def test_bad_options_are_refused(smolvlm, options):
    with pytest.raises(InvalidRequestError, match="mm_processor_kwargs must be"):
        smolvlm.expand([random_image()], options)


def test_settings_nested_in_the_processors_config_come_first(smolvlm):
    nested = json.loads(smolvlm.files["preprocessor_config.json"]) | {"do_image_splitting": False}
    files = smolvlm.files | {
        "processor_config.json": json.dumps({"image_processor": nested}).encode()
    }
    token_ids = smolvlm.tokenizer.encode(SMOLVLM_IMAGE)
    _, features = ImageProcessor(files, smolvlm.tokenizer, 512).expand(token_ids, random_image())
    assert len(features) == 1


def test_a_model_of_text_alone_takes_no_images(smolvlm):
    with pytest.raises(InvalidRequestError, match="takes no images"):
        ImageProcessor({"config.json": b'{"model_type": "llama"}'}, smolvlm.tokenizer, 512)


def test_images_are_taken_from_a_conversation_in_order():
    text, mark = {"type": "text", "text": "hello"}, {"type": "image"}
    first = [{"type": "image_url", "image_url": {"url": "a", "detail": "low"}}, text]
    second = [{"type": "image_url", "image_url": "b"}, {"type": "image_pil", "image_pil": "c"}]
    messages = [{"role": "user", "content": content} for content in (first, "plain", second)]
    marked, images = take_images(messages)
    assert [each["content"] for each in marked] == [[mark, text], "plain", [mark, mark]]
    assert images == ["a", "b", "c"]
    assert messages[0]["content"][0]["type"] == "image_url"
    with pytest.raises(InvalidRequestError, match="that have an image_url"):
        take_images([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])
