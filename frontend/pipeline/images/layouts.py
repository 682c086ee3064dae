"""How each kind of model wants an image resized and cut into pieces, one for each feature.

The sizes and pixels are those of transformers' processors, down to how they round. Importing those
would bring in torch, and stall a server's streams for seconds at its first image.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct
from PIL import Image

from engine_core.frontend.pipeline.images.limits import MAX_PIXELS
from engine_core.proto import checks

Size = tuple[int, int]  # width and height
Extent = Annotated[int, Meta(ge=1, le=MAX_PIXELS)]

_LONGEST_TILED_EDGE = 4096
_MOST_ASPECT_RATIO = 200


class _Edge(Struct, frozen=True):
    longest_edge: Extent


class Tiles(Struct, frozen=True):
    """Idefics3 and SmolVLM: square tiles of the enlarged image, then all of it in one more."""

    OPTIONS: ClassVar = ("do_image_splitting", "size")

    token_side: Extent  # the pixels that one placeholder covers, each way
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Image.Resampling = Image.Resampling.LANCZOS

    def piece_sizes(self, size: Size) -> list[Size]:
        tile = self.max_image_size.longest_edge
        tiles = math.prod(self._grid(self.scaled(size)))
        return [(tile, tile)] * (tiles + (tiles > 1))

    def cut(self, image: Image.Image, placeholder: str) -> tuple[str, list[Image.Image]]:
        """The pieces of an image that has its `scaled` size, and the text that stands for it, with
        a placeholder for each."""
        tile, around = self.max_image_size.longest_edge, "<fake_token_around_image>"
        columns, rows = self._grid(image.size)
        image = image.resize((columns * tile, rows * tile), self.resample)
        overview = f"{around}<global-img>{placeholder}{around}"
        if columns == rows == 1:
            return overview, [image]
        text, pieces = "", []
        for row in range(rows):
            for column in range(columns):
                text += f"{around}<row_{row + 1}_col_{column + 1}>{placeholder}"
                left, top = column * tile, row * tile
                pieces.append(image.crop((left, top, left + tile, top + tile)))
            text += "\n"
        return f"{text}\n{overview}", [*pieces, image.resize((tile, tile), self.resample)]

    def scaled(self, size: Size) -> Size:
        """What an image is resized to before it is cut."""
        if not self.do_resize:
            return size
        size = _with_longest_edge(size, self.size.longest_edge, multiple=2)
        if max(size) > _LONGEST_TILED_EDGE:
            return _with_longest_edge(size, _LONGEST_TILED_EDGE)
        return size

    def _grid(self, size: Size) -> Size:
        if not self.do_image_splitting:
            return 1, 1
        tile = self.max_image_size.longest_edge
        width, height = _with_longest_edge(size, math.ceil(max(size) / tile) * tile)
        return math.ceil(width / tile), math.ceil(height / tile)


def _with_longest_edge(size: Size, edge: int, multiple: int = 1) -> Size:
    ratio = size[0] / size[1]
    other = int(edge / ratio if ratio >= 1 else edge * ratio)
    other = max(1, other + -other % multiple)
    return (edge, other) if ratio >= 1 else (other, edge)


class _Areas(Struct, frozen=True):
    """In pixels, whatever the names say."""

    shortest_edge: Extent = 56 * 56
    longest_edge: Extent = 28 * 28 * 1280


class Whole(Struct, frozen=True):
    """Qwen3-VL: one piece, as near the image's own size as whole placeholders allow."""

    OPTIONS: ClassVar = ("max_pixels", "min_pixels", "size")

    token_side: Extent
    size: _Areas = _Areas()
    min_pixels: Extent | None = None
    max_pixels: Extent | None = None
    resample: Image.Resampling = Image.Resampling.BICUBIC

    def piece_sizes(self, size: Size) -> list[Size]:
        return [self.scaled(size)]

    def scaled(self, size: Size) -> Size:
        if max(size) > _MOST_ASPECT_RATIO * min(size):
            checks.refuse("image", f"at most {_MOST_ASPECT_RATIO} times as long as wide", size)
        side, area = self.token_side, math.prod(size)
        least = self.min_pixels or self.size.shortest_edge
        most = self.max_pixels or self.size.longest_edge
        tokens = [round(edge / side) for edge in size]
        if math.prod(tokens) * side**2 > most:
            tokens = [max(1, math.floor(edge / math.sqrt(area / most) / side)) for edge in size]
        elif math.prod(tokens) * side**2 < least:
            tokens = [math.ceil(edge * math.sqrt(least / area) / side) for edge in size]
        return tokens[0] * side, tokens[1] * side

    def cut(self, image: Image.Image, placeholder: str) -> tuple[str, list[Image.Image]]:
        return placeholder, [image]


Layout = Tiles | Whole


def model_layout(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Layout | None:
    """From config.json and the image processor's settings. None for a model of text alone."""
    vision = config.get("vision_config") or {}
    kind: type[Layout]
    match config.get("model_type"):
        case "idefics3" | "smolvlm":
            kind, side = Tiles, vision.get("patch_size", 32) * config.get("scale_factor", 2)
        case "qwen3_vl":
            kind, side = Whole, vision.get("patch_size", 16) * vision.get("spatial_merge_size", 2)
        case _:
            return None
    layout: Layout = msgspec.convert({**settings, "token_side": side}, kind)
    return layout


def with_options(layout: Layout, options: Any) -> Layout:
    """The layout that a request's `mm_processor_kwargs` ask for."""
    name = "mm_processor_kwargs"
    if options is None:
        return layout
    if not isinstance(options, Mapping) or options.keys() - set(layout.OPTIONS):
        checks.refuse(name, f"a dict of {', '.join(layout.OPTIONS)} for this model", options)
    settings = msgspec.to_builtins(layout)
    size = options.get("size", {})
    if not isinstance(size, Mapping) or size.keys() - settings["size"].keys():
        checks.refuse(name, f"given a size that is a dict of {', '.join(settings['size'])}", size)
    try:
        changes = {**options, "size": {**settings["size"], **size}}
        return msgspec.convert(settings | changes, type(layout))
    except msgspec.ValidationError as error:
        checks.refuse(name, f"valid ({error})", options)
