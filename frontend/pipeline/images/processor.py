"""From a prompt with one placeholder for each image, to a run of them for each of its features.

It works from the files that a core sent, runs no code in them, and may be used by any thread.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from engine_core.frontend.pipeline.images.decoding import MemoryGate
from engine_core.frontend.pipeline.images.layouts import Layout, Size, model_layout, with_options
from engine_core.frontend.pipeline.images.limits import (
    MAX_DECODING_BYTES,
    MAX_IMAGES,
    MAX_REQUEST_PIXELS,
    MAX_REQUEST_SCALED_PIXELS,
)
from engine_core.frontend.pipeline.images.pictures import Picture
from engine_core.frontend.pipeline.tokenizer import Tokenizer
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.model_files import read_json
from engine_core.proto.multimodal import (
    Array,
    MultiModalFeature,
    check_feature_bytes,
    image_mark_id,
    image_settings,
    image_token_id,
)
from engine_core.proto.validation import check_context

CACHE_BYTES = 128 * 2**20
CACHE_IMAGES = 1024

_Key = tuple[bytes, Layout, str | None]  # a picture's digest, its layout and the cache salt


class _Expansion(NamedTuple):
    """What takes the place of one placeholder."""

    token_ids: list[int]
    features: list[MultiModalFeature]  # with offsets into token_ids
    size: int  # of their pixels, in bytes
    before: str  # as in a `Cut`
    after: str


class _Cache:
    """The most recently used expansions. It mirrors nothing: a core is always sent the pixels."""

    def __init__(self) -> None:
        self._entries: OrderedDict[_Key, _Expansion] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: _Key) -> _Expansion | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: _Key, expansion: _Expansion) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = expansion
                self._size += expansion.size
            while self._size > CACHE_BYTES or len(self._entries) > CACHE_IMAGES:
                self._size -= self._entries.popitem(last=False)[1].size


class ImageProcessor:
    def __init__(
        self, files: dict[str, bytes], tokenizer: Tokenizer | None, max_model_len: int
    ) -> None:
        config = read_json(files, "config.json")
        try:
            layout = model_layout(config, image_settings(files))
        except msgspec.ValidationError as error:
            raise _refusal(f"This model's preprocessor_config.json is unusable: {error}.") from None
        if layout is None:
            raise _refusal("This model takes no images. Send text, or run a model that does.")
        if tokenizer is None:
            raise _refusal("This model has no tokenizer, so give its images as mm_features.")
        self._layout, self._tokenizer, self._max_model_len = layout, tokenizer, max_model_len
        self._placeholder_id: int = image_token_id(config)
        self._mark_id: int = image_mark_id(config)
        self._placeholder = tokenizer.decode([self._placeholder_id])
        self._cache = _Cache()
        self._decoding = MemoryGate(MAX_DECODING_BYTES)

    def check_options(self, mm_processor_kwargs: Any) -> None:
        with_options(self._layout, mm_processor_kwargs)

    def expand(
        self,
        token_ids: list[int],
        images: Any,
        mm_processor_kwargs: Any = None,
        cache_salt: str | None = None,
    ) -> tuple[list[int], list[MultiModalFeature]]:
        """`images` is one image or a list. Raises `InvalidRequestError`."""
        if cache_salt is not None:
            checks.phrase("cache_salt", cache_salt)
        layout = with_options(self._layout, mm_processor_kwargs)
        images = images if isinstance(images, list | tuple) else [images]
        self._check_count(token_ids, len(images))
        pictures = [Picture(image, number) for number, image in enumerate(images, 1)]
        self._check_sizes(layout, [each.size for each in pictures], len(token_ids) - len(images))

        expanded: list[int] = []
        features: list[MultiModalFeature] = []
        start, after = 0, ""
        for picture in pictures:
            mark = token_ids.index(self._mark_id, start)
            expansion = self._expansion(picture, layout, cache_salt)
            expanded += self._between(after, token_ids[start:mark], expansion.before)
            first = len(expanded)
            features += (replace(each, offset=first + each.offset) for each in expansion.features)
            expanded += expansion.token_ids
            start, after = mark + 1, expansion.after
        return expanded + self._between(after, token_ids[start:], ""), features

    def _between(self, left: str, token_ids: list[int], right: str) -> list[int]:
        """The tokens with a text on each side. Blanks that touch a text are tokenized again with
        it: for Gemma, a newline and two more are one token."""
        decode = self._tokenizer.decode

        def blanks(ids: Iterable[int]) -> int:
            return sum(1 for _ in takewhile(lambda each: decode([each]).isspace(), ids))

        first = blanks(token_ids) if left else 0
        end = len(token_ids) - (blanks(reversed(token_ids)) if right else 0)
        if left and first >= end:
            return self._encode(left + decode(token_ids) + right)
        left, right = left + decode(token_ids[:first]), decode(token_ids[end:]) + right
        return self._encode(left) + token_ids[first:end] + self._encode(right)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False) if text else []

    def _check_count(self, token_ids: list[int], count: int) -> None:
        if count > MAX_IMAGES:
            checks.refuse("image", f"at most {MAX_IMAGES} images", count)
        if (placeholders := token_ids.count(self._mark_id)) != count:
            mark = self._tokenizer.decode([self._mark_id])
            raise _refusal(
                f"The prompt has {placeholders} {mark} and comes with {count} images. "
                "It needs exactly one for each image; in a chat, the template writes them."
            )

    def _check_sizes(self, layout: Layout, sizes: list[Size], num_text_tokens: int) -> None:
        """Refuses what cannot fit, before the time that decoding and resizing take."""
        if (pixels := sum(map(math.prod, sizes))) > MAX_REQUEST_PIXELS:
            checks.refuse("image", f"at most {MAX_REQUEST_PIXELS} pixels in all", pixels)
        pieces = [piece for size in sizes for piece in layout.piece_sizes(size)]
        num_image_tokens = sum(_num_tokens(layout, piece) for piece in pieces)
        check_context(num_text_tokens + num_image_tokens, 0, self._max_model_len)
        check_feature_bytes(3 * sum(map(math.prod, pieces)))
        scaled = sum(math.prod(layout.scaled(size)) for size in sizes)
        if scaled > MAX_REQUEST_SCALED_PIXELS:
            wanted = f"a size that scales the images to at most {MAX_REQUEST_SCALED_PIXELS} pixels"
            checks.refuse("mm_processor_kwargs", f"given {wanted} in all", scaled)

    def _expansion(self, picture: Picture, layout: Layout, salt: str | None) -> _Expansion:
        key = picture.digest(), layout, salt
        if known := self._cache.get(key):
            return known
        with self._decoding.holding(picture.memory_to_resize(layout.scaled(picture.size))):
            image = picture.resized(layout.scaled, layout.resample)
            cut = layout.cut(image, self._placeholder)
        size = 3 * sum(piece.width * piece.height for piece in cut.pieces)
        line_break = self._encode(layout.LINE_BREAK)
        token_ids: list[int] = []
        features: list[MultiModalFeature] = []
        for token_id in self._encode(cut.text):
            run = [token_id]
            if token_id == self._placeholder_id:
                piece = cut.pieces[len(features)]
                columns, rows = (edge // layout.token_side for edge in piece.size)
                run = (run * columns + line_break) * (rows - 1) + run * columns
                pixels = Array("uint8", (piece.height, piece.width, 3), piece.tobytes())
                features.append(MultiModalFeature(len(token_ids), len(run), {"pixels": pixels}))
            token_ids += run
        expansion = _Expansion(token_ids, features, size, cut.before, cut.after)
        self._cache.put(key, expansion)
        return expansion


def _num_tokens(layout: Layout, size: Size) -> int:
    return math.prod(edge // layout.token_side for edge in size)


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "image")
