"""The shapes that a prompt may have, and how each becomes token ids and features.

Nothing here shares a list with the caller, and any thread may use it.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence, Sized
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING, Any, NotRequired, Self, TypedDict, cast

from msgspec.structs import replace

from engine_core.frontend.pipeline.images.download import download_images_blocking
from engine_core.frontend.pipeline.lanes import charge
from engine_core.frontend.pipeline.pooling_texts import PoolingTexts
from engine_core.frontend.pipeline.text_encoder import CHARS_AT_ONCE, Encoded, Text, position_past
from engine_core.frontend.pipeline.tokenizer import Tokenizer
from engine_core.proto import checks
from engine_core.proto.config import RequestConfig
from engine_core.proto.errors import ConfigError, ContextLengthError, InvalidRequestError
from engine_core.proto.extras import require_for_images
from engine_core.proto.messages import CoreInfo, EngineCoreRequest
from engine_core.proto.model_files import read_json
from engine_core.proto.multimodal import MultiModalFeature, image_mark_id, refuse_other_media
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.proto.validation import check_context, check_takes_images

if TYPE_CHECKING:
    from engine_core.frontend.pipeline.images.processor import ImageProcessor

MAX_CHARS_PER_TOKEN = 32
MIN_CHARS_LIMIT = 2**18
"""A text longer than both limits is refused unread. Real text has about 4 characters a token."""

BYTES_PER_TOKEN = 4
"""A text with more, for each token of the context, is counted before it is tokenized whole."""

MIN_COUNTED_TOKENS = 2**19
"""A text that is only to be counted may have this many, however short the context is."""

UNSAMPLED = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)
"""Those of a request that has no text and does not stream. Many short prompts to pool share them,
since checking new ones takes as long as tokenizing."""


class _Extras(TypedDict, total=False):
    cache_salt: str | None
    multi_modal_data: Mapping[str, Any] | None  # "image": one image or a list
    mm_processor_kwargs: Mapping[str, Any] | None


class TextPrompt(_Extras):
    prompt: str
    text_pair: NotRequired[str]  # the document that a cross-encoder reads after the query


class TokensPrompt(_Extras):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only echoed in the output
    token_type_ids: NotRequired[list[int] | None]
    mm_features: NotRequired[Sequence[MultiModalFeature] | None]
    new_turn: NotRequired[bool]  # the output is a text of its own, and does not continue the prompt


Prompt = str | list[int] | TextPrompt | TokensPrompt | EngineCoreRequest


def as_fields(prompt: Any) -> Mapping[str, Any]:
    """Any prompt but an `EngineCoreRequest`, as a `TextPrompt` or a `TokensPrompt`."""
    if not isinstance(prompt, Mapping):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    shape = TokensPrompt if "prompt_token_ids" in prompt else TextPrompt
    known = shape.__annotations__.keys()
    if prompt.keys() - known or shape.__required_keys__ - prompt.keys():
        others = ", ".join(sorted(shape.__optional_keys__))
        wanted = f"a dict of prompt or prompt_token_ids, and any of {others}"
        checks.refuse("prompt", wanted, list(prompt))
    return prompt


def with_fields(prompt: Any, **fields: Any) -> Prompt:
    """A copy of a prompt that is a mapping. That of a chat keeps its plan."""
    changed: Any = copy.copy(prompt) if isinstance(prompt, dict) else dict(prompt)
    changed.update(fields)
    return cast(Prompt, changed)


def images_of(prompt: Any) -> list[Any]:
    data = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
    if data is None:
        return []
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        for key in data if isinstance(data, Mapping) else ():
            refuse_other_media("multi_modal_data", key)
        shown = list(data) if isinstance(data, Mapping) else data
        checks.refuse("multi_modal_data", "a dict whose one key is 'image'", shown)
    images = data.get("image")
    return list(images) if isinstance(images, list | tuple) else [] if images is None else [images]


def text_pairs(
    queries: Any, documents: Any, names: tuple[str, str] = ("queries", "documents")
) -> list[TextPrompt]:
    """Each document with the one query, or with its own. Either may be a text or a list, and
    `names` are what the caller knows them as."""
    queries, documents = (
        each if isinstance(each, list | tuple) else [each] for each in (queries, documents)
    )
    if not documents:
        checks.refuse(names[1], "at least one text", documents)
    if len(queries) not in (1, len(documents)) or not all(queries):
        wanted = f"one non-empty text, or one for each of the {len(documents)} in {names[1]}"
        checks.refuse(names[0], wanted, queries)
    return [{"prompt": a, "text_pair": b} for a, b in zip(cycle(queries), documents)]


class PromptReader:
    def __init__(
        self,
        info: CoreInfo,
        files: dict[str, bytes],
        tokenizer: Tokenizer | None,
        config: RequestConfig | None = None,
    ) -> None:
        self.config = config or RequestConfig()
        self.allowed_media_domains = self.config.allowed_media_domains or ()
        self.info = info
        self.files = files
        self.tokenizer = tokenizer
        self._max_chars = max(MIN_CHARS_LIMIT, MAX_CHARS_PER_TOKEN * info.max_model_len)
        self._max_tokens = info.max_model_len
        if self.config.mm_processor_kwargs and info.image_token_id is not None:
            try:
                self._images.check_options(self.config.mm_processor_kwargs)
            except InvalidRequestError as error:
                raise ConfigError(f"Bad engine option: {error}") from None

    def for_counting(self) -> Self:
        """A reader that also tokenizes texts which are far too long to run."""
        reader = copy.copy(self)
        reader._max_tokens = max(self._max_tokens, MIN_COUNTED_TOKENS)
        return reader

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # An empty text must stay empty, and not become a lone BOS.
        if not (text := self.checked(text)):
            return []
        return self.require_tokenizer("prompt").encode(text, add_special_tokens)

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            message = f"This model has no tokenizer, so {param} cannot be text. Give token ids."
            raise InvalidRequestError(message, param)
        return self.tokenizer

    def text_of(
        self, prompt: Prompt, pooling: PoolingParams | None, most_tokens: int | None
    ) -> Text | None:
        """What must be tokenized for it, if anything. With `most_tokens` it is to be truncated."""
        if isinstance(prompt, EngineCoreRequest) or "prompt_token_ids" in as_fields(prompt):
            if pooling:
                pooling.check_no_text("unset beside token ids, which are run as they are")
            return None
        fields = as_fields(prompt)
        read = self._cut if most_tokens else self.checked
        first, *second = (read(fields[name]) for name in ("prompt", "text_pair") if name in fields)
        if not first:
            raise InvalidRequestError("The prompt is empty: it needs some text.", "prompt")
        texts, text = self._texts, Text(first, second[0] if second else None, most_tokens)
        if not pooling:
            return text
        return texts.dress(text, read(texts.prompt(pooling)), pooling.chat_template)

    @property
    def templates_pairs(self) -> bool:
        """Whether a query and a document go into a template, where a prompt is an instruction."""
        return self._texts.pair_template is not None

    def encode_all(self, texts: Sequence[Text]) -> Iterator[Encoded]:
        return self._texts.encoder.encode_all(texts) if texts else iter(())

    def pooling_for(self, params: PoolingParams, encoded: Encoded | None) -> PoolingParams:
        """The pooling parameters for the core, without those that were applied while tokenizing."""
        skipped = self._texts.tokens_to_skip(self._texts.prompt(params), encoded) if encoded else 0
        return params.clone(
            task=params.task if params.task in self.info.supported_tasks else "score",
            truncate_prompt_tokens=None,
            prompt=None,
            prompt_name=None,
            chat_template=None,
            skip_tokens=max(params.skip_tokens, skipped),
        )

    def request_for(
        self, prompt: Prompt, encoded: Encoded | None, most_tokens: int | None
    ) -> EngineCoreRequest:
        """A request with all that the prompt says. `encoded` is what its text became."""
        if isinstance(prompt, EngineCoreRequest):
            return self._copy(prompt, most_tokens)
        fields = as_fields(prompt)
        request = EngineCoreRequest("", [], UNSAMPLED, cache_salt=fields.get("cache_salt"))
        if encoded:
            request.prompt_token_ids = encoded.token_ids
            request.token_type_ids = encoded.type_ids if self._texts.has_token_types else None
        else:
            request.prompt_token_ids = fields["prompt_token_ids"]
            request.token_type_ids = fields.get("token_type_ids")
            request.mm_features = fields.get("mm_features") or []
            request = self._copy(request, most_tokens)
        while len(ids := request.prompt_token_ids) > 1 and ids[-1] == self.info.pad_token_id:
            ids.pop()
        if images := images_of(fields):
            self._add_images(request, images, fields.get("mm_processor_kwargs"))
        elif "prompt" in fields and not request.mm_features:
            self._check_no_placeholder(request.prompt_token_ids)
        return request

    def checked(self, text: str) -> str:
        """A text that is about to be tokenized. One that is surely too long is refused first."""
        if isinstance(text, str) and len(text) > self._max_chars:
            raise self._too_long(f"{len(text)} characters; at most {self._max_chars} are read")
        size = len(checks.text("prompt", text).encode())
        charge(size)
        if size > max(CHARS_AT_ONCE, BYTES_PER_TOKEN * self._max_tokens):
            tokenizer, most = self.require_tokenizer("prompt"), self._max_tokens
            if position := position_past(tokenizer, text, most):
                raise self._too_long(
                    f"more than {most} in the first {position} of its {len(text)} characters"
                )
        return str(text)

    def _cut(self, text: str) -> str:
        """As `checked`, for a text that is to be truncated."""
        if isinstance(text, str):
            text = text[-self._max_chars :] if self._texts.keeps_end else text[: self._max_chars]
        charge(len(checks.text("prompt", text).encode()))
        return text

    def _too_long(self, length: str) -> ContextLengthError:
        generates = "generate" in self.info.supported_tasks
        cut = "" if generates else ", or set truncate_prompt_tokens to -1 to have it cut"
        return ContextLengthError(
            f"This model's maximum context length is {self.info.max_model_len} tokens, but the "
            f"prompt has {length}. Shorten it{cut}.",
            "prompt",
        )

    def _copy(self, request: EngineCoreRequest, most_tokens: int | None) -> EngineCoreRequest:
        token_ids, types = request.prompt_token_ids, request.token_type_ids
        features, words = request.mm_features, request.bad_words_token_ids
        if isinstance(token_ids, Sized) and not most_tokens:  # before the time that a copy takes
            check_context(len(token_ids), 0, self.info.max_model_len)
        if types is not None:
            types = checks.token_ids("token_type_ids", types)[:most_tokens]
        return replace(
            request,
            prompt_token_ids=checks.token_ids("prompt", token_ids)[:most_tokens],
            token_type_ids=types,
            mm_features=list(features) if isinstance(features, list | tuple) else features,
            output_token_ids=checks.token_ids("output_token_ids", request.output_token_ids),
            bad_words_token_ids=[checks.token_ids("bad_words", word) for word in words],
        )

    def _add_images(self, request: EngineCoreRequest, images: list[Any], options: Any) -> None:
        check_takes_images(self.info, "multi_modal_data")
        require_for_images("PIL", "multi_modal_data")
        if request.mm_features:
            checks.refuse("multi_modal_data", "unset beside mm_features", images)
        if (most := self.config.max_images) is not None and len(images) > most:
            raise InvalidRequestError(
                f"The prompt has {len(images)} images, and limit_mm_per_prompt allows {most}.",
                "image",
            )
        if (defaults := self.config.mm_processor_kwargs) and isinstance(options, Mapping | None):
            options = {**defaults, **(options or {})}
        images = download_images_blocking(images, self.allowed_media_domains)
        expanded = self._images.expand(
            request.prompt_token_ids, images, options, request.cache_salt
        )
        request.prompt_token_ids, request.mm_features = expanded

    def _check_no_placeholder(self, token_ids: list[int]) -> None:
        """Refuse a text that has an image's placeholder but no image, since the model would
        describe a picture that it never saw. A prompt of token ids is not checked."""
        if placeholders := self._placeholders and self._placeholders.intersection(token_ids):
            placeholder = min(placeholders)
            shown = self.tokenizer.decode([placeholder]) if self.tokenizer else placeholder
            raise InvalidRequestError(
                f"The prompt has the placeholder {shown} and comes with no image. Give an image "
                "for each, or take the placeholder out.",
                "prompt",
            )

    @cached_property
    def _placeholders(self) -> set[int]:
        if self.info.image_token_id is None:
            return set()
        return {self.info.image_token_id, image_mark_id(read_json(self.files, "config.json"))}

    @cached_property
    def _texts(self) -> PoolingTexts:
        template = self.config.read_chat_template() if self.info.labels else None
        return PoolingTexts(self.info, self.files, self.require_tokenizer("prompt"), template)

    @cached_property
    def _images(self) -> "ImageProcessor":
        """Made only when it is needed, since it imports Pillow."""
        from engine_core.frontend.pipeline.images.processor import ImageProcessor

        return ImageProcessor(self.files, self.tokenizer, self.info.max_model_len)
