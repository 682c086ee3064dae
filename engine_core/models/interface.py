"""What the core may ask of a model, whichever family or implementation is behind it.

`catalog.open_model` gives a `ModelDescription` without reading a weight, and its `load` gives the
`Model`. Pooling, adapters and images are parts that a model has or lacks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol

from engine_core.backends.batch import Batch, Floats, Ints
from engine_core.backends.interface import Backend, LowRank, Operand, Tensor, WeightMemory
from engine_core.backends.pages import Place
from engine_core.kv_cache.layout import CacheSpec
from engine_core.models.formats import Quantization
from engine_core.models.tensor_sources import DummyTensor
from engine_core.models.weight_table import WeightTable
from engine_core.models.weights import Slot
from engine_core.proto.multimodal import MultiModalFeature

Task = Literal["generate", "embed", "score", "classify"]


@dataclass(frozen=True)
class EncodedImage(Generic[Tensor]):
    """What a vision tower makes of an image: one row for each placeholder token."""

    embeddings: Tensor  # stand in for the placeholders' own
    deepstack: Sequence[Tensor] = ()  # entry i is added to the output of layer i

    def __getitem__(self, rows: slice) -> "EncodedImage[Tensor]":
        return EncodedImage(self.embeddings[rows], [layer[rows] for layer in self.deepstack])


@dataclass(frozen=True)
class Extras(Generic[Tensor]):
    """What a forward pass takes beside the batch."""

    # Some rows of the batch, and the part of an image that has as many.
    images: Sequence[tuple[range, EncodedImage[Tensor]]] = ()
    token_type_ids: Ints | None = None  # [rows]; none means all 0


class ImageTokens(NamedTuple):
    """How a decoder treats the tokens that stand for an image."""

    placeholder: int
    looked_up_as: int | None = None  # in tables other than the one that the image's rows replace
    see_each_other: bool = False  # in both directions, so no chunk may end among them


class VisionTower(Protocol[Tensor]):
    weights_digest: str
    arithmetic: str  # differs wherever its bits may, for the same weights
    digests: dict[str, str]  # of what each slot was launched with
    prefixes: tuple[str, ...]  # of its tensors' names
    slots: dict[str, Slot]
    aliases: dict[str, str]  # the slots' other names
    dummies: dict[str, DummyTensor]  # what stands in for its weights if they are made up

    @property
    def weight_memory(self) -> WeightMemory: ...

    def check(self, feature: MultiModalFeature) -> None:
        """Raises InvalidRequestError for a feature that `encode` could not take."""

    def runs(self, feature: MultiModalFeature) -> list[range]:
        """Where its placeholders lie, counted from its first token. Any between them are text."""

    def work(self, feature: MultiModalFeature) -> Sequence[float]:
        """Entry i is the floating-point operations of the first i slices of its encoding."""

    def encode(self, feature: MultiModalFeature) -> Iterator[EncodedImage[Tensor] | None]:
        """Runs a slice for each item. The last item is the result, which belongs to the caller."""

    def rope_positions(self, num_tokens: int, features: Sequence[MultiModalFeature]) -> Ints | None:
        """[num_tokens, 3] for a sequence's first tokens, or None if they are the plain ones."""


class Pooled(NamedTuple):
    """A prompt that ends in this batch, and what its request asks of the result."""

    rows: range  # its rows of the batch
    dimensions: int | None = None  # keep only this many, before normalizing
    activation: bool | None = None  # normalize a vector or squash a score; None: as the model says
    skip_tokens: int = 0  # the first rows, which are left out


class Pooler(Protocol[Operand]):
    def pool(self, hidden: Operand, prompts: Sequence[Pooled]) -> list[Floats]:
        """A vector for each prompt, or a number for each label. This waits for the backend."""


class Adapter(NamedTuple):
    """A LoRA adapter on the host, checked against one model."""

    digest: str  # of all that decides its effect
    updates: Mapping[str, LowRank]  # by the name of the module that each changes
    text_only: bool = False  # it also changes the vision tower, which cannot be adapted


class Adapters(Protocol):
    def read(self, path: str) -> Adapter:
        """From a PEFT folder or a hub name. It is slow, and may be called on any thread.

        Raises InvalidRequestError, with the reason, for one that the model cannot take.
        """

    def install(self, slot: int, adapter: Adapter) -> None:
        """Replaces what the slot held. `Batch.adapter_slots` chooses among the slots."""


class Model(Protocol[Tensor]):
    dtype: str
    caches: Sequence[CacheSpec]  # what its layers keep of earlier tokens
    weights_digest: str = ""
    weights: WeightTable | None = None  # if they can be written again
    pooler: Pooler[Tensor] | None = None  # if it embeds or scores
    adapters: Adapters | None = None  # with enable_lora
    tower: VisionTower[Tensor] | None = None  # if it takes images

    def reserve(self, places: Sequence[Place], max_model_len: int) -> None:
        """Takes a place for each of `caches`. It drops the old ones and every recorded pass."""

    def forward(self, batch: Batch, extras: Extras[Tensor] | None = None) -> Tensor:
        """Stores the batch's keys and values, and gives the hidden states.

        They last until the next call, and may have more rows than the batch. If it has
        `read_rows`, the others may hold anything.
        """

    def logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        """The next token's logits after the given rows. They last until the next call."""


class MtpModel(Model[Tensor], Protocol[Tensor]):
    """A model's MTP head. A batch's row joins a row of `states` with the token after it.

    It takes its places after the model has. What `forward` gives can be the next `states`.
    """

    num_weights: int  # those that a guess is multiplied by

    def states(self, rows: int) -> Tensor:
        """For the caller to fill, before `store` or `forward`."""

    def follow(self, hidden: Tensor, rows: int) -> Tensor:
        """Fills `states` from the first rows of the model's hidden states, and returns them."""

    def store(self, batch: Batch) -> None:
        """Does only what later rows need of `forward`."""


LoadMtp = Callable[[Backend[Any], Model[Any]], MtpModel[Any] | None]
"""Given the loaded model. It may find that the head is unusable."""


class Ranks(Protocol[Tensor]):
    """The processes that share a model, as one of them sees them."""

    rank: int
    size: int

    def add_up(
        self, add_part: Callable[[Tensor], None] | None, out: Tensor, *, accumulate: bool
    ) -> None:
        """Sets `out` to the sum of the ranks' parts, or adds that to it. Every rank calls it.

        A part is as large as `out`, and is zero but for what `add_part` does to it.
        """


class Measure(NamedTuple):
    """What a model will take, found without loading it."""

    weight_bytes: int
    caches: Sequence[CacheSpec]
    tower_weights: int = 0
    mtp_bytes: int = 0  # besides, if its MTP head is used


@dataclass(frozen=True, kw_only=True)
class ModelDescription:
    """What is known of a model before its weights are read."""

    vocab_size: int
    hidden_size: int
    max_model_len: int
    supported_tasks: tuple[Task, ...]
    num_weights: int  # those that a token is multiplied by
    load: Callable[[Backend[Any]], Model[Any]]
    routed_weights: int = 0  # of those, the ones that differ from token to token
    load_share: Callable[[Backend[Any], Ranks[Any]], Model[Any]] | None = None  # of one rank
    measure: Callable[[Backend[Any]], Measure] | None = None  # on a backend whose memory is lazy
    load_mtp: LoadMtp | None = None  # if the checkpoint has an MTP head
    implementation: Literal["native", "transformers"] = "native"
    quantization: Quantization | None = None
    whole_prompts: bool = False  # a prompt must be one chunk, and none of it may be cached
    image_tokens: ImageTokens | None = None  # if it takes images
    no_images_cause: str = ""  # if it takes none, although it was made to
    embedding_size: int = 0  # with "embed"
    num_token_types: int = 0  # token type ids are below this
    pools_prompt: bool = True  # whether the prompt put before a text counts in its vector
    labels: tuple[str, ...] = ()  # with "score" or "classify"
    pad_token_id: int | None = None  # if it is to be taken off the end of a prompt
