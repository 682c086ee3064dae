"""What the dialects that generate have in common: fetching a conversation's images, counting
usage, and writing server-sent events."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from engine_core.frontend.api.dialect import Body, NeedsImages
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.chat.conversation import take_images
from engine_core.frontend.outputs import CompletionOutput, RequestOutput
from engine_core.proto.errors import EngineUnavailableError
from engine_core.proto.validation import check_takes_images

_encode = msgspec.json.Encoder().encode

T = TypeVar("T")


def fetching_images(
    model: ServedModel, field: str, messages: Any, build: Callable[[Any, list[Any]], T]
) -> T | NeedsImages[T]:
    """Call `build` with a `Chat`'s messages and images, once the images are at hand. `messages`
    have them as `image_url` parts, and `field` is where the body had them."""
    marked, images = take_images(messages)
    if not images:
        return build(messages, [])
    check_takes_images(model.info, field)
    return NeedsImages(images, partial(build, marked), field)


class Usage:
    """What one job's outputs add up to, whether they come whole or as deltas."""

    def __init__(self) -> None:
        self.output_tokens = 0
        self._thoughts: dict[tuple[int, int], int] = {}  # each sample's tokens of reasoning
        self.versions: dict[str, int] = {}
        """The fields of an answer that say which weights made it. Batch files need them."""
        self._latest: dict[int, tuple[int, int]] = {}  # each prompt's length and cached tokens
        self.prompt_tokens = self.cached_tokens = 0

    @property
    def reasoning_tokens(self) -> int:
        return sum(self._thoughts.values())

    def count(self, position: int, output: RequestOutput) -> None:
        versions = self.versions
        first = versions.get("first_weights_version", output.first_weights_version)
        versions["first_weights_version"] = min(first, output.first_weights_version)
        versions["weights_version"] = max(
            versions.get("weights_version", 0), output.weights_version
        )
        for completion in output.outputs:
            self.output_tokens += len(completion.token_ids)
            if completion.num_reasoning_tokens:
                self._thoughts[position, completion.index] = completion.num_reasoning_tokens
        length, cached = self._latest.get(position, (0, 0))
        self.prompt_tokens += len(output.prompt_token_ids) - length
        self.cached_tokens += output.num_cached_tokens - cached
        self._latest[position] = len(output.prompt_token_ids), output.num_cached_tokens


def check_not_aborted(completion: CompletionOutput) -> None:
    """For an API that has no word for an answer that a pause or a sleep cut off. The error has
    the status 503, which clients retry, and makes a batch run the line again."""
    if completion.finish_reason == "abort":
        raise EngineUnavailableError(
            "The engine was paused or put to sleep before the answer was complete. Try again."
        )


def event(data: Body) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def typed_event(data: Body) -> bytes:
    """An event that is named after its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), _encode(data))
