"""Images as they cross the socket, and what can be checked of them without knowing the model."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import msgspec

from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.limits import MAX_MESSAGE_BYTES
from engine_core.proto.model_files import read_json

MAX_FEATURES = 1024
MAX_FEATURE_BYTES = MAX_MESSAGE_BYTES - 4 * 2**20
"""Over all of a request's features. The rest of the frame is left for its token ids."""

MAX_FANNED_OUT_BYTES = 2**30
"""Over all of a request's samples, since each is sent with a copy of the features."""

_USUAL_PLACEHOLDERS = {
    "gemma3": 262_144,
    "gemma4": 258_880,
    "mistral3": 10,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe"), 248_056),
}
_ITEM_BYTES = {"uint8": 1, "float32": 4, "int64": 8}
_MOST_ARRAYS = 8
_MOST_DIMENSIONS = 8


class Array(msgspec.Struct, array_like=True, frozen=True):
    dtype: str
    shape: tuple[int, ...]
    content: bytes  # row-major and little-endian

    @classmethod
    def of(cls, array: Any) -> Self:
        """A copy of a numpy array."""
        little_endian = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return cls(array.dtype.name, tuple(array.shape), little_endian.tobytes())

    def __repr__(self) -> str:
        return f"Array({self.dtype!r}, {self.shape}, ...)"


class MultiModalFeature(msgspec.Struct, array_like=True, frozen=True, dict=True):
    """What the vision tower turns into the embeddings of one run of placeholder tokens: an image,
    or one tile of it."""

    offset: int  # of the run's first token, in the prompt
    length: int
    data: dict[str, Array]

    @cached_property
    def digest(self) -> bytes:
        """The data's name in every cache. It is never sent, so no client can claim another's."""
        names = sorted(self.data)
        layout = [(name, self.data[name].dtype, self.data[name].shape) for name in names]
        digest = hashlib.sha256(msgspec.msgpack.encode(layout))
        for name in names:
            digest.update(self.data[name].content)
        return digest.digest()


class SaltedFeature(MultiModalFeature, frozen=True):
    """In a core, a feature of a request with a `cache_salt`. Only equal salts share its encoding,
    or one tenant could tell by the time saved that another has sent the same image."""

    salt: str

    @cached_property
    def digest(self) -> bytes:
        unsalted = MultiModalFeature(self.offset, self.length, self.data).digest
        return hashlib.sha256(unsalted + self.salt.encode()).digest()


def check_features(features: Sequence[MultiModalFeature], prompt_length: int, n: int = 1) -> None:
    """Raise `InvalidRequestError` unless they are whole, in order, apart and inside the prompt."""
    if not isinstance(features, list | tuple) or len(features) > MAX_FEATURES:
        checks.refuse("mm_features", f"a list of at most {MAX_FEATURES} features", features)
    end = total_bytes = 0
    for index, feature in enumerate(features):
        name = f"mm_features[{index}]"
        if not isinstance(feature, MultiModalFeature):
            checks.refuse(name, "a MultiModalFeature", feature)
        if type(feature.offset) is not int or type(feature.length) is not int:
            checks.refuse(name, "placed by two ints", (feature.offset, feature.length))
        if not end <= feature.offset < feature.offset + feature.length <= prompt_length:
            wanted = (
                f"an offset and a length that lie within tokens {end} to {prompt_length - 1}, "
                "after the feature before it and inside the prompt"
            )
            checks.refuse(name, wanted, (feature.offset, feature.length))
        end = feature.offset + feature.length
        total_bytes += _checked_bytes(f"{name}.data", feature.data)
    check_feature_bytes(total_bytes, n)


def check_feature_bytes(total_bytes: int, n: int = 1) -> None:
    limit = min(MAX_FEATURE_BYTES, MAX_FANNED_OUT_BYTES // n)
    if total_bytes > limit:
        raise InvalidRequestError(
            f"The images take {total_bytes / 2**20:.1f} MiB once resized, and a request with n={n} "
            f"may hold {limit / 2**20:.0f} MiB. Send fewer images, or lower their size with "
            "mm_processor_kwargs.",
            "mm_features",
        )


def _checked_bytes(name: str, data: Any) -> int:
    if not isinstance(data, dict) or not 1 <= len(data) <= _MOST_ARRAYS:
        checks.refuse(name, f"a dict of 1 to {_MOST_ARRAYS} arrays", data)
    for key, array in data.items():
        checks.phrase(name, key)
        if not isinstance(array, Array) or not isinstance(array.content, bytes):
            checks.refuse(name, "a dict of what Array.of returns", array)
        if not isinstance(array.dtype, str) or array.dtype not in _ITEM_BYTES:
            checks.refuse(name, f"arrays of {', '.join(_ITEM_BYTES)}", array.dtype)
        shape = array.shape
        sized = isinstance(shape, tuple) and len(shape) <= _MOST_DIMENSIONS
        if not sized or not all(type(size) is int and size > 0 for size in shape):
            checks.refuse(name, f"arrays of at most {_MOST_DIMENSIONS} positive sizes", shape)
        if len(array.content) != (size := math.prod(shape) * _ITEM_BYTES[array.dtype]):
            checks.refuse(name, f"{size} bytes for {array.dtype} of {shape}", len(array.content))
    return sum(len(array.content) for array in data.values())


def refuse_other_media(field: str, kind: Any) -> None:
    """If `kind`, a part's type or a key, stands for audio or video, as "input_audio" does."""
    for medium in ("audio", "video"):
        if isinstance(kind, str) and medium in kind.split("_"):
            raise InvalidRequestError(
                f"{field} has {medium} ({kind[:40]!r}), and {medium} input is not supported, "
                "whatever the model. Send only text and images.",
                field,
            )


def image_token_id(config: Mapping[str, Any]) -> Any:
    """The placeholder, from config.json. Some models have an older name for it, and a default."""
    default = _USUAL_PLACEHOLDERS.get(str(config.get("model_type")))
    return config.get("image_token_id", config.get("image_token_index", default))


def image_mark_id(config: Mapping[str, Any]) -> Any:
    """The token that a prompt has for each image before it is expanded. Mostly the placeholder."""
    if config.get("model_type") == "gemma3":
        return config.get("boi_token_id", config.get("boi_token_index", 255_999))
    return image_token_id(config)


def image_settings(files: dict[str, bytes]) -> dict[str, Any]:
    """How the model wants its images prepared. Newer checkpoints nest that in the processor's."""
    nested = read_json(files, "processor_config.json").get("image_processor")
    settings = nested if isinstance(nested, dict) else read_json(files, "preprocessor_config.json")
    return {name: value for name, value in settings.items() if value is not None}
