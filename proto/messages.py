"""Everything that crosses the socket. docs/protocol.md is the same for readers of other languages.

Most structs travel as arrays, so fields are only ever appended, each with a default. A request
travels as a map, so that a core refuses a field that it does not know, and does not ignore it.
"""

from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from engine_core.proto.multimodal import MultiModalFeature
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.reply_format import Turn
from engine_core.proto.sampling_params import SamplingParams

PROTOCOL_VERSION = 1

Counter = Annotated[int, Meta(ge=0)]
FinishReason = Literal["stop", "length", "abort", "error"]
PauseMode = Literal["abort", "wait", "keep"]
SleepLevel = Literal[0, 1, 2]
SleepTag = Literal["scheduling", "weights", "kv_cache"]
SLEEP_TAGS: tuple[SleepTag, ...] = get_args(SleepTag)


class Record(msgspec.Struct, array_like=True):
    """A part of a message."""


class Message(msgspec.Struct, array_like=True):
    """One frame: an array whose first element is the tag."""


class AdapterRef(msgspec.Struct, array_like=True, frozen=True):
    """A LoRA adapter. The digest is its identity, and the path is where a core can read it."""

    path: str
    digest: str


class EngineCoreRequest(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A prompt to continue or to pool, in token ids. Adding it again, with what it has produced
    so far, continues it with the same bits."""

    request_id: str  # the caller's label; the core keys requests by handle
    prompt_token_ids: list[int]
    sampling_params: SamplingParams = msgspec.field(default_factory=SamplingParams)
    priority: int = 0  # lower goes first
    cache_salt: str | None = None
    child_index: int = 0  # which of a prompt's n samples this is
    output_token_ids: list[int] = []
    bad_words_token_ids: list[list[int]] = []
    data_parallel_rank: int | None = None  # the core that the client should prefer
    adapter: AdapterRef | None = None
    pooling_params: PoolingParams | None = None  # with these, sampling_params are ignored
    token_type_ids: list[int] | None = None  # one for each prompt token; None is all zeros
    mm_features: list[MultiModalFeature] = []  # in the prompt's order
    turn: Turn | None = None  # for a chat whose thought or calls the core must follow

    @property
    def num_samples(self) -> int:
        return 1 if self.pooling_params else self.sampling_params.n

    def samples(self) -> list["EngineCoreRequest"]:
        """One request for each of its `n` samples. They share its prompt and its images."""
        if self.num_samples == 1:
            return [self]
        first = self.sampling_params.clone(n=1)
        others = first.clone(prompt_logprobs=None)  # so that they can share the first's blocks
        return [
            replace(self, sampling_params=others if at else first, child_index=index)
            for at, index in enumerate(range(self.child_index, self.child_index + self.num_samples))
        ]


class TokenLogprobs(Record, gc=False):
    """One position: the token that stands there, and the likeliest tokens in order."""

    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]


class Failure(Record):
    kind: Literal["invalid_request", "context_length", "failed", "unavailable"]
    message: str
    param: str | None = None


class PrefillReport(Record):
    """What is known once the prompt has been read. It comes with a request's first output."""

    num_cached_tokens: int
    queued_seconds: float
    prompt_logprobs: list[TokenLogprobs] | None = None  # from the prompt's second token on


class EngineCoreOutput(Record, gc=False):
    handle: int
    start: int  # how many output tokens came before these
    new_token_ids: list[int]
    new_logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | None = None  # the one of stop_token_ids that ended it
    prefill: PrefillReport | None = None
    failure: Failure | None = None  # set when finish_reason is "error"
    pooling_output: bytes | None = None  # little-endian float32, with finish_reason "stop"


class SchedulerStats(Record):
    """The whole core's load, over all of its clients."""

    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    kv_cache_usage: float = 0.0  # the share of blocks that running requests hold
    num_preemptions: int = 0  # since the core started, as are the counts after the next
    num_pending_tokens: int = 0  # of prompts, still to be read
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    num_generation_tokens: int = 0
    tbt_deadlines_met: int = 0
    tbt_deadlines_missed: int = 0
    ttft_deadlines_met: int = 0
    ttft_deadlines_missed: int = 0
    running_adapters: tuple[str, ...] = ()  # the digests that running requests use, each once
    waiting_adapters: tuple[str, ...] = ()
    external_prefix_cache_queries: int = 0  # with a block store: the tokens that the pool lacked
    external_prefix_cache_hits: int = 0  # those that the store had
    kv_store_saved_bytes: int = 0
    kv_store_errors: int = 0  # damaged entries, and times that the store failed


class CoreInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a core tells each client about itself. It travels as a map."""

    protocol_version: int = PROTOCOL_VERSION
    boot_id: str
    model: str
    fingerprint: dict[str, str]  # cores that agree on all of it give the same bits
    supported_tasks: tuple[str, ...]
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    max_model_len: int
    max_logprobs: int
    max_num_seqs: int
    block_size: int
    num_blocks: int
    enable_prefix_caching: bool
    max_backlog_bytes: int
    embedding_size: int = 0  # 0 if it cannot embed
    num_token_types: int = 0  # 0 if the model has none
    image_token_id: int | None = None  # the placeholder; None if it takes no images
    no_images_cause: str = ""  # if it takes none, although the model was made to
    max_num_batched_tokens: int = 512
    max_loras: int = 0  # 0 if it takes no adapters
    max_n: int = 1  # the most samples in one `Add`
    pools_prompt: bool = True  # if not, a frontend sets skip_tokens to the length of its prompt
    labels: tuple[str, ...] = ()  # of a model that scores or classifies, one for each output
    pad_token_id: int | None = None  # if set, a frontend takes it off the end of a prompt
    image_fingerprint: str = ""  # what a request with images needs to be equal too


class ControlState(msgspec.Struct, frozen=True):
    """What has been done to a core since it started. It travels as a map."""

    paused: bool = False
    asleep: tuple[SleepTag, ...] = ()
    updating: bool = False
    weights_version: int = 0
    num_missing_weights: int = 0  # it serves nothing until these tensors are written
    weights_digest: str | None = None  # of that version, if an update made it and left none missing
    checkpoint: str | None = None  # the folder that holds that version, if an update read one
    directed: bool = False  # it has been told to pause, resume, sleep or wake, so follows no others

    @property
    def is_resting(self) -> bool:
        """Whether it is asleep or lacks weights. It then keeps its requests, and refuses new
        ones."""
        return bool(self.asleep or self.num_missing_weights)

    @property
    def is_stopped(self) -> bool:
        """Whether it runs nothing until it is resumed, woken or given weights."""
        return self.paused or self.is_resting


class TensorSpec(Record):
    name: str
    dtype: Literal["bfloat16", "float16", "float32"]
    shape: tuple[Counter, ...]

    @property
    def row_shape(self) -> tuple[int, ...]:
        """It is sent in runs of rows. Those of a stack of matrices are laid end to end."""
        return self.shape[2:] if len(self.shape) == 3 else self.shape[1:]


class Hello(Message, tag="hello"):
    protocol_version: int = PROTOCOL_VERSION


class Add(Message, tag="add"):
    handle: Counter  # of its first sample; the others take those that follow
    request: EngineCoreRequest
    min_weights_version: Counter = 0  # a core with other weights refuses it
    max_weights_version: Counter | None = None


class Abort(Message, tag="abort"):
    handles: list[Counter]


class Ack(Message, tag="ack"):
    received_bytes: Counter  # the sizes of all frames read on this connection, added up


class Ping(Message, tag="ping"):
    """The answer is a message with stats and no outputs."""


class Call(Message, tag="call"):
    call_id: Counter
    method: str
    args: list[Any] = []


class Welcome(Message, tag="welcome"):
    info: CoreInfo
    state: ControlState = ControlState()


class EngineCoreOutputs(Message, tag="outputs"):
    outputs: list[EngineCoreOutput]
    stats: SchedulerStats
    state: ControlState | None = None  # if it has changed; it holds for these outputs


class Reply(Message, tag="reply"):
    call_id: int
    result: Any = None
    failure: Failure | None = None


class Goodbye(Message, tag="goodbye"):
    """The core has dropped this client and all of its requests."""

    reason: str


ToCore = Hello | Add | Abort | Ack | Ping | Call
ToClient = Welcome | EngineCoreOutputs | Reply | Goodbye
