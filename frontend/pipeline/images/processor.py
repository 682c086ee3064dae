"""From a prompt with one placeholder for each image, to a run of them for each of its features.

It works from the files that a core sent, runs no code in them, and may be used by any thread.
"""

import math
import threading
from collections import OrderedDict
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
    image_settings,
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
        self._placeholder_id: int = config["image_token_id"]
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
        for token_id in token_ids:
            if token_id != self._placeholder_id:
                expanded.append(token_id)
                continue
            expansion = self._expansion(pictures.pop(0), layout, cache_salt)
            start = len(expanded)
            features += (replace(each, offset=start + each.offset) for each in expansion.features)
            expanded += expansion.token_ids
        return expanded, features

    def _check_count(self, token_ids: list[int], count: int) -> None:
        if count > MAX_IMAGES:
            checks.refuse("image", f"at most {MAX_IMAGES} images", count)
        if (placeholders := token_ids.count(self._placeholder_id)) != count:
            raise _refusal(
                f"The prompt has {placeholders} {self._placeholder} and comes with {count} images. "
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
            text, pieces = layout.cut(image, self._placeholder)
        size = 3 * sum(piece.width * piece.height for piece in pieces)
        token_ids: list[int] = []
        features: list[MultiModalFeature] = []
        for token_id in self._tokenizer.encode(text, add_special_tokens=False):
            length = 1
            if token_id == self._placeholder_id:
                piece = pieces[len(features)]
                length = _num_tokens(layout, piece.size)
                pixels = Array("uint8", (piece.height, piece.width, 3), piece.tobytes())
                features.append(MultiModalFeature(len(token_ids), length, {"pixels": pixels}))
            token_ids += [token_id] * length
        expansion = _Expansion(token_ids, features, size)
        self._cache.put(key, expansion)
        return expansion


def _num_tokens(layout: Layout, size: Size) -> int:
    return math.prod(edge // layout.token_side for edge in size)


def _refusal(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "image")
