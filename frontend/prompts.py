"""The shapes that a prompt may have, and how each becomes token ids and features.

Nothing here shares a list with the caller, and any thread may use it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from itertools import cycle
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from msgspec.structs import replace

from engine_core.frontend.images.download import download_images_blocking
from engine_core.frontend.tokenizer import Encoded, Text, Tokenizer
from engine_core.proto import checks
from engine_core.proto.errors import ContextLengthError, InvalidRequestError
from engine_core.proto.messages import CoreInfo, EngineCoreRequest
from engine_core.proto.model_files import read_json
from engine_core.proto.multimodal import MultiModalFeature
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.proto.validation import check_context, check_takes_images

if TYPE_CHECKING:
    from engine_core.frontend.images.processor import ImageProcessor

MAX_CHARS_PER_TOKEN = 32
MIN_CHARS_LIMIT = 2**18
"""A text longer than both limits is refused unread. Real text has about 4 characters a token."""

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


def images_of(prompt: Any) -> list[Any]:
    data = prompt.get("multi_modal_data") if isinstance(prompt, Mapping) else None
    if data is None:
        return []
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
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
        allowed_media_domains: Collection[str],
    ) -> None:
        self.allowed_media_domains = allowed_media_domains
        self._info = info
        self._files = files
        self._tokenizer = tokenizer
        self._max_chars = max(MIN_CHARS_LIMIT, MAX_CHARS_PER_TOKEN * info.max_model_len)
        self._lowercases = bool(read_json(files, "sentence_bert_config.json").get("do_lower_case"))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # An empty text must stay empty, and not become a lone BOS.
        if not (text := self.checked(text)):
            return []
        return self.require_tokenizer("prompt").encode(text, add_special_tokens)

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            message = f"This model has no tokenizer, so {param} cannot be text. Give token ids."
            raise InvalidRequestError(message, param)
        return self._tokenizer

    def text_of(self, prompt: Prompt, most_tokens: int | None) -> Text | None:
        """What must be tokenized for it, if anything. With `most_tokens` it is to be truncated."""
        if isinstance(prompt, EngineCoreRequest):
            return None
        if "prompt_token_ids" in (fields := as_fields(prompt)):
            return None
        parts = [fields[name] for name in ("prompt", "text_pair") if name in fields]
        if most_tokens:
            parts = [each[: self._max_chars] if isinstance(each, str) else each for each in parts]
        first, *second = map(self.checked, parts)
        if not first:
            raise InvalidRequestError("The prompt is empty: it needs some text.", "prompt")
        self.require_tokenizer("prompt")
        return Text(first, second[0] if second else None, most_tokens)

    def encode_all(self, texts: Sequence[Text]) -> Iterator[Encoded]:
        return self.require_tokenizer("prompt").encode_all(texts) if texts else iter(())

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
            # A tokenizer numbers the texts of a pair even for a model that has no use for that.
            request.token_type_ids = encoded.type_ids if self._info.num_token_types > 1 else None
        else:
            request.prompt_token_ids = fields["prompt_token_ids"]
            request.token_type_ids = fields.get("token_type_ids")
            request.mm_features = fields.get("mm_features") or []
            request = self._copy(request, most_tokens)
        if images := images_of(fields):
            self._add_images(request, images, fields.get("mm_processor_kwargs"))
        elif "prompt" in fields and not request.mm_features:
            self._check_no_placeholder(request.prompt_token_ids)
        return request

    def checked(self, text: str) -> str:
        """A text as it is to be tokenized. One that is too long to read is refused."""
        if isinstance(text, str) and len(text) > self._max_chars:
            raise ContextLengthError(
                f"This model's maximum context length is {self._info.max_model_len} tokens, but "
                f"the prompt has {len(text)} characters; at most {self._max_chars} are read.",
                "prompt",
            )
        text = checks.text("prompt", text)
        return text.lower() if self._lowercases else text

    def _copy(self, request: EngineCoreRequest, most_tokens: int | None) -> EngineCoreRequest:
        token_ids, types = request.prompt_token_ids, request.token_type_ids
        features, words = request.mm_features, request.bad_words_token_ids
        if isinstance(token_ids, Sized) and not most_tokens:  # before the time that a copy takes
            check_context(len(token_ids), 0, self._info.max_model_len)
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
        check_takes_images(self._info, "multi_modal_data")
        if request.mm_features:
            checks.refuse("multi_modal_data", "unset beside mm_features", images)
        images = download_images_blocking(images, self.allowed_media_domains)
        expanded = self._images.expand(request.prompt_token_ids, images, options)
        request.prompt_token_ids, request.mm_features = expanded

    def _check_no_placeholder(self, token_ids: list[int]) -> None:
        """In a text, one means a forgotten image, and the model would describe one it never saw.
        Bare token ids may hold it like any other token."""
        if (placeholder := self._info.image_token_id) is not None and placeholder in token_ids:
            shown = self._tokenizer.decode([placeholder]) if self._tokenizer else placeholder
            raise InvalidRequestError(
                f"The prompt has the placeholder {shown} and comes with no image. Give an image "
                "for each, or take the placeholder out.",
                "prompt",
            )

    @cached_property
    def _images(self) -> "ImageProcessor":
        from engine_core.frontend.images.processor import ImageProcessor  # it imports Pillow

        return ImageProcessor(self._files, self._tokenizer, self._info.max_model_len)
