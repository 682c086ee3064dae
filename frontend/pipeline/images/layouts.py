"""How each kind of model wants an image resized and cut into pieces, one for each feature.

The sizes and pixels are those of transformers' processors, down to how they round. Importing those
would bring in torch, and stall a server's streams for seconds at its first image.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct
from PIL import Image

from engine_core.frontend.pipeline.images.limits import MAX_PIXELS
from engine_core.proto import checks
from engine_core.proto.multimodal import MAX_FEATURES

Size = tuple[int, int]  # width and height
Extent = Annotated[int, Meta(ge=1, le=MAX_PIXELS)]

_LONGEST_TILED_EDGE = 4096
_MOST_ASPECT_RATIO = 200


class Cut(NamedTuple):
    """What stands for an image in a prompt."""

    text: str  # with one placeholder for each piece
    pieces: list[Image.Image]
    # More text around it, whose tokens depend on the blanks of the prompt that it touches.
    before: str = ""
    after: str = ""


class _Layout(Struct, frozen=True):
    LINE_BREAK: ClassVar[str] = ""  # what comes between the lines of a piece's placeholders

    token_side: Extent  # the pixels that one placeholder covers, each way


class _Edge(Struct, frozen=True):
    longest_edge: Extent


class Tiles(_Layout, frozen=True):
    """Idefics3 and SmolVLM: square tiles of the enlarged image, then all of it in one more."""

    OPTIONS: ClassVar = ("do_image_splitting", "size")

    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge = _Edge(364)
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Image.Resampling = Image.Resampling.LANCZOS

    def piece_sizes(self, size: Size) -> list[Size]:
        tile = self.max_image_size.longest_edge
        tiles = math.prod(self._grid(self.scaled(size)))
        return [(tile, tile)] * (tiles + (tiles > 1))

    def cut(self, image: Image.Image, placeholder: str) -> Cut:
        """Of an image that has its `scaled` size."""
        tile, around = self.max_image_size.longest_edge, "<fake_token_around_image>"
        columns, rows = self._grid(image.size)
        image = image.resize((columns * tile, rows * tile), self.resample)
        overview = f"{around}<global-img>{placeholder}{around}"
        if columns == rows == 1:
            return Cut(overview, [image])
        text, pieces = "", []
        for row in range(rows):
            for column in range(columns):
                text += f"{around}<row_{row + 1}_col_{column + 1}>{placeholder}"
                left, top = column * tile, row * tile
                pieces.append(image.crop((left, top, left + tile, top + tile)))
            text += "\n"
        return Cut(f"{text}\n{overview}", [*pieces, image.resize((tile, tile), self.resample)])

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


class Whole(_Layout, frozen=True):
    """Qwen: one piece, as near the image's own size as whole placeholders allow."""

    OPTIONS: ClassVar = ("max_pixels", "min_pixels", "size")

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

    def cut(self, image: Image.Image, placeholder: str) -> Cut:
        return Cut(placeholder, [image])


class Square(_Layout, frozen=True, kw_only=True):
    """Gemma 3: the image stretched to a square. With pan and scan, parts of a long one follow."""

    OPTIONS: ClassVar = (
        "do_pan_and_scan",
        "pan_and_scan_max_num_crops",
        "pan_and_scan_min_crop_size",
        "pan_and_scan_min_ratio_to_activate",
    )

    side: Extent
    do_pan_and_scan: bool = False
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=MAX_FEATURES)] = 4
    pan_and_scan_min_crop_size: Extent = 256
    pan_and_scan_min_ratio_to_activate: Annotated[float, Meta(gt=1)] = 1.2
    resample: Image.Resampling = Image.Resampling.BILINEAR

    def piece_sizes(self, size: Size) -> list[Size]:
        return [(self.side, self.side)] * (1 + len(self._crops(size)))

    def scaled(self, size: Size) -> Size:
        return size if self._crops(size) else (self.side, self.side)

    def cut(self, image: Image.Image, placeholder: str) -> Cut:
        square, text = (self.side, self.side), f"<start_of_image>{placeholder}<end_of_image>"
        if not (boxes := self._crops(image.size)):
            return Cut(text, [image], "\n\n", "\n\n")
        crops = [image.crop(box).resize(square, self.resample) for box in boxes]
        texts = "\n\n \n\n".join([text] * len(crops))
        return Cut(
            f"{text}\n\n and here are some crops to help you see better \n\n{texts}",
            [image.resize(square, self.resample), *crops],
            "Here is the original image \n\n",
            "\n\n",
        )

    def _crops(self, size: Size) -> list[tuple[int, int, int, int]]:
        """Boxes of equal length along the longer edge, but for the last, which may be shorter."""
        long, short, least = max(size), min(size), self.pan_and_scan_min_crop_size
        if not self.do_pan_and_scan or long / short < self.pan_and_scan_min_ratio_to_activate:
            return []
        count = max(2, min(long // least, math.floor(long / short + 0.5)))
        length = math.ceil(long / min(count, self.pan_and_scan_max_num_crops))
        if min(length, short) < least:
            return []
        spans = [(start, min(start + length, long)) for start in range(0, long, length)]
        return [(a, 0, b, short) if size[0] == long else (0, a, short, b) for a, b in spans]


class Budgeted(_Layout, frozen=True):
    """Gemma 4: one piece, enlarged or shrunk to take nearly a budget of placeholders."""

    OPTIONS: ClassVar = ("max_soft_tokens",)

    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    resample: Image.Resampling = Image.Resampling.BICUBIC

    def piece_sizes(self, size: Size) -> list[Size]:
        return [self.scaled(size)]

    def scaled(self, size: Size) -> Size:
        side, budget = self.token_side, self.max_soft_tokens
        factor = math.sqrt(budget * side**2 / math.prod(size))
        tokens = [math.floor(factor * edge / side) for edge in size]
        if not all(tokens):  # too thin for even one line
            tokens = [min(max(size) // min(size), budget) if each else 1 for each in tokens]
        return tokens[0] * side, tokens[1] * side

    def cut(self, image: Image.Image, placeholder: str) -> Cut:
        return Cut(f"<|image>{placeholder}<image|>", [image])


class Lines(_Layout, frozen=True):
    """Mistral 3: one piece, shrunk only if it is too long, with a token that ends each line."""

    OPTIONS: ClassVar = ("size",)
    LINE_BREAK: ClassVar = "[IMG_BREAK]"

    size: _Edge = _Edge(1024)
    resample: Image.Resampling = Image.Resampling.BICUBIC

    def piece_sizes(self, size: Size) -> list[Size]:
        return [self.scaled(size)]

    def scaled(self, size: Size) -> Size:
        ratio, side = max(max(size) / self.size.longest_edge, 1), self.token_side
        width, height = (max(1, math.ceil(math.floor(edge / ratio) / side)) for edge in size)
        return width * side, height * side

    def cut(self, image: Image.Image, placeholder: str) -> Cut:
        return Cut(f"{placeholder}[IMG_END]", [image])


Layout = Tiles | Whole | Square | Budgeted | Lines


def model_layout(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Layout | None:
    """From config.json and the image processor's settings. None for a model of text alone."""
    vision = config.get("vision_config") or {}
    kind: type[Layout]
    match config.get("model_type"):
        case "idefics3" | "smolvlm":
            kind, side = Tiles, vision.get("patch_size", 32) * config.get("scale_factor", 2)
        case "qwen3_vl" | "qwen3_5" | "qwen3_5_moe" | "qwen4" | "qwen4_exp" | "qwen4_moe":
            kind, side = Whole, vision.get("patch_size", 16) * vision.get("spatial_merge_size", 2)
        case "gemma3":
            settings = {**settings, "side": vision.get("image_size", 224)}
            tokens = math.isqrt(config.get("mm_tokens_per_image", 256))
            kind, side = Square, settings["side"] // tokens
        case "gemma4":
            kind, side = (
                Budgeted,
                vision.get("patch_size", 16) * vision.get("pooling_kernel_size", 3),
            )
        case "mistral3":
            kind, side = Lines, vision.get("patch_size", 16) * config.get("spatial_merge_size", 2)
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
    settings, changes = msgspec.to_builtins(layout), dict(options)
    if "size" in options:
        size, old = options["size"], settings["size"]
        if not isinstance(size, Mapping) or size.keys() - old.keys():
            checks.refuse(name, f"given a size that is a dict of {', '.join(old)}", size)
        changes["size"] = {**old, **size}
    try:
        return msgspec.convert(settings | changes, type(layout))
    except msgspec.ValidationError as error:
        checks.refuse(name, f"valid ({error})", options)
