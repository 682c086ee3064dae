"""What a client keeps of each sample of a request, so that any core can go on with it.

A sample is resumed by adding it again with the tokens that it has delivered, so none is repeated or
dropped. It ends at the client's `max_model_len` on any core: a core with a longer context is told
to stop there, and a sample that outgrows a core with a shorter one moves on. An answer about images
goes on only where a vision tower gives the bits that it began with.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from engine_core.proto.messages import CoreInfo, EngineCoreOutput, EngineCoreRequest, Failure


@dataclass(slots=True)
class RequestEntry:
    handle: int
    first_handle: int  # of the request's samples
    request: EngineCoreRequest
    max_model_len: int  # the client's
    delivered: list[int] = field(default_factory=list)
    rank: int | None = None  # of the core that has it
    prompt_tokens: int = 0  # what the router still counts against that core for it
    answered: bool = False  # by that core
    expects_refusal: bool = False  # since that core was unfit, and no other would take it
    displaced: bool = False  # it has lost a core, so it waits where a new request is refused
    held: bool = False  # it waits for its model to be in memory
    deaths: int = 0  # of its cores, since its last token
    weights_version: int | None = None  # that it must resume on, if any
    image_fingerprint: str | None = None  # the same, once it has images and tokens

    @property
    def num_produced(self) -> int:
        return len(self.request.output_token_ids) + len(self.delivered)

    @property
    def num_tokens(self) -> int:
        return len(self.request.prompt_token_ids) + self.num_produced

    def fits(self, core: CoreInfo) -> bool:
        """Whether that core can give its next token."""
        is_like = self.image_fingerprint in (None, core.image_fingerprint)
        return is_like and self._has_room(core.max_model_len)

    def has_outgrown(self, core: CoreInfo) -> bool:
        return self.num_tokens == core.max_model_len < self._final_length

    def resumed(self) -> EngineCoreRequest:
        """The request, with all that it has produced."""
        if not self.delivered:
            return self.request
        produced = self.request.output_token_ids + self.delivered
        return replace(self.request, output_token_ids=produced)

    def request_for(self, core: CoreInfo, num_samples: int) -> EngineCoreRequest:
        """What to send to that core, for a run of samples that begins with this one."""
        request, params = self.resumed(), self.request.sampling_params
        if num_samples > 1:
            params = params.clone(n=num_samples)
        if self._final_length < self._length_on(core.max_model_len):
            most = self._final_length - len(request.prompt_token_ids)
            params = params.clone(max_tokens=most, min_tokens=min(params.min_tokens, most))
        if params is request.sampling_params:
            return request
        return replace(request, sampling_params=params)

    def last_output(self, failure: Failure | None) -> EngineCoreOutput:
        """For a sample that the client ends itself. With no failure, it is aborted."""
        if failure is None:
            return EngineCoreOutput(self.handle, self.num_produced, [], None, "abort")
        return EngineCoreOutput(self.handle, self.num_produced, [], None, "error", failure=failure)

    def why_stranded(self, longest: int) -> Failure:
        """For one that fits no ready core. `longest` is the longest of their contexts."""
        if self._has_room(longest):
            return Failure(
                "unavailable",
                f"The request has images, and began on a core with {self.image_fingerprint}. No "
                "core like that is ready to continue it, and another might change the answer. Send "
                "it again.",
            )
        return Failure(
            "context_length",
            f"The request has {self.num_tokens} tokens, and no ready core has room for more than "
            f"{longest}. The first core held {self.max_model_len}: give the others as much memory "
            "for their KV pools, or restart the frontend.",
            "prompt",
        )

    @property
    def _final_length(self) -> int:
        return self._length_on(self.max_model_len)

    def _length_on(self, max_model_len: int) -> int:
        """How many tokens it has when a core with that context ends it with "length"."""
        most = 0 if self.request.pooling_params else self.request.sampling_params.max_tokens
        prompt = len(self.request.prompt_token_ids)
        return max_model_len if most is None else min(max_model_len, prompt + most)

    def _has_room(self, max_model_len: int) -> bool:
        return min(self.num_tokens + 1, self._final_length) <= max_model_len


def runs_of_samples(entries: Iterable[RequestEntry]) -> Iterator[list[RequestEntry]]:
    """Group the entries that can share a message: consecutive samples of one request that have no
    tokens yet. Any other entry is a group by itself."""
    run: list[RequestEntry] = []
    for entry in entries:
        if run and not _follows(entry, run[-1]):
            yield run
            run = []
        run.append(entry)
    if run:
        yield run


def _follows(entry: RequestEntry, last: RequestEntry) -> bool:
    is_next = entry.first_handle == last.first_handle and entry.handle == last.handle + 1
    return is_next and not (entry.delivered or last.delivered)
