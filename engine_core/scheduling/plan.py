"""What the scheduler asks of the runner for one step, and what the runner answers."""

from array import array
from collections.abc import Iterator

from msgspec import Struct

from engine_core.kv_cache.groups import StateRoute
from engine_core.proto.messages import EngineCoreRequest, Failure, TokenLogprobs
from engine_core.proto.multimodal import MultiModalFeature

SequenceKey = tuple[bytes, int]
"""The client that added a request, and that client's handle for it."""

MAX_SPECULATING = 32
"""In a step with more sequences, a guess would cost as much as the token that it might save."""


class Chunk(Struct, gc=False):
    """Compute tokens `start` to `end` of one sequence. The lists are lent: read them only.

    With two steps in flight, a decode's one token may not be in `token_ids` until the step before
    has been committed.
    """

    key: SequenceKey
    request: EngineCoreRequest
    token_ids: list[int]  # the prompt and the output so far
    tables: "list[array[int]]"  # of pages: one for each of the layout's block tables
    start: int
    end: int
    samples: bool  # whether to pick the token that follows
    scored: range = range(0)  # the positions whose logits give the next prompt token's logprobs
    lookahead: int = 0  # how many guessed tokens may follow; the blocks have room for them
    states: StateRoute | None = None  # if the model has state


class Encode(Struct, gc=False):
    """Bring the encoding of a feature up to `end` slices. Chunks may read it once it has all."""

    feature: MultiModalFeature
    end: int
    cost: float  # of the slices that this adds, in prompt tokens that take as much arithmetic


class Plan(Struct):
    chunks: list[Chunk]
    encode: list[Encode] = []  # for the vision tower, before the chunks
    evict: list[bytes] = []  # the digests of encodings to drop, before that
    num_decodes: int = 0  # the first chunks: each is one token, samples, and scores nothing

    @property
    def is_step(self) -> bool:
        """Otherwise there is nothing to run or to commit."""
        return bool(self.chunks or self.encode)

    def others(self) -> Iterator[tuple[int, Chunk]]:
        """The chunks after the decodes, with their indices. They are few, and the decodes many."""
        return enumerate(self.chunks[self.num_decodes :], self.num_decodes)


class ChunkResult(Struct, gc=False):
    token_ids: list[int]  # several, if guesses came true
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    failure: Failure | None = None  # this sequence cannot go on
    pooled: bytes | None = None
    guessed: int = 0  # how many rows of its lookahead were run
