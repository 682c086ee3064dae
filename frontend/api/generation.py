"""What the dialects that generate have in common: fetching a chat's images, counting usage, and
writing server-sent events."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import msgspec

from engine_core.frontend.api.dialect import Echo, NeedsImages
from engine_core.frontend.api.fields import Body, JobRequest
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.chat.conversation import Chat, take_images
from engine_core.frontend.outputs import CompletionOutput, RequestOutput
from engine_core.proto.errors import EngineUnavailableError
from engine_core.proto.validation import check_takes_images

_encode = msgspec.json.Encoder().encode

T = TypeVar("T")


def with_images(
    model: ServedModel, field: str, chat: Chat, build: Callable[[Chat], T]
) -> T | NeedsImages[T]:
    """Call `build` with the chat, once the images in its `image_url` parts are at hand. `field` is
    where the body had its messages."""
    messages, images = take_images(chat.messages)
    if not images:
        return build(chat)
    check_takes_images(model.info, field)
    return NeedsImages(
        images, lambda fetched: build(replace(chat, messages=messages, images=fetched)), field
    )


class Usage:
    """What one job's outputs add up to, whether they come whole or as deltas."""

    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.versions: dict[str, int] = {}
        """The fields of an answer that say which weights made it. Batch files need them."""
        self._latest: dict[int, tuple[int, int]] = {}  # each prompt's length and cached tokens
        self._thoughts: dict[tuple[int, int], int] = {}  # each sample's tokens of reasoning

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


class OneReplyJob:
    """A job of the Messages or the Responses API. It has one prompt and one sample, and its answer
    repeats nothing of the prompt."""

    num_sent_tokens = 0

    def __init__(self, model: ServedModel, request: JobRequest) -> None:
        self._model_name, _ = model.choose(request.model)
        self._counted = Usage()

    def echo(self) -> Echo:
        return Echo(0, 0)

    def _take(self, output: RequestOutput) -> CompletionOutput:
        """Count an output, and return its one sample. These APIs have no word for an answer that a
        pause or a sleep cut off, so that raises a 503, which clients and batches retry."""
        [completion] = output.outputs
        self._counted.count(0, output)
        if completion.finish_reason == "abort":
            raise EngineUnavailableError(
                "The engine was paused or put to sleep before the answer was complete. Try again."
            )
        return completion


def event(data: Body) -> bytes:
    return b"data: %b\n\n" % _encode(data)


def typed_event(data: Body) -> bytes:
    """An event that is named after its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), _encode(data))
