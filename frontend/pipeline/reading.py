"""What the pipeline needs from a chat: a prompt that knows how its reply is to be read.

A reply is read here, token by token, because only its answer may be cut at a stop string.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Protocol

from engine_core.frontend.outputs import ReplyPart
from engine_core.frontend.pipeline.detokenizer import StopStrings
from engine_core.proto.messages import EngineCoreRequest

Stop = int | str
"""The stop token or the stop string that ended a reply."""


class ReplyReader(Protocol):
    num_reasoning_tokens: int

    def push(self, text: str, armed: bool, token_id: int | None = None) -> tuple[str, Stop | None]:
        """As `StopStrings.push`, for the text of one token."""

    def flush(self, cut_short: bool) -> tuple[str, str | None]: ...

    def take(self, delta: bool) -> list[ReplyPart]: ...


class Reading(NamedTuple):
    new_reader: Callable[[StopStrings | None], ReplyReader]  # one for each sample
    markers: Collection[int]  # tokens that it must see, even if they are special


class ReplyPlan(Protocol):
    def apply(self, request: EngineCoreRequest) -> Reading:
        """Add to a request what the core must know of the chat."""


class TurnPrompt(dict[str, Any]):
    """A `TokensPrompt`. Its plan is no key, so that it can still be stored as JSON."""

    plan: ReplyPlan
