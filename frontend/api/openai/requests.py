"""The fields of each request, and those of OpenAI's and vLLM's that we lack. Another route's
fields are refused like those."""

# ruff: noqa: RUF012 (msgspec copies an empty default; ruff cannot see that these are structs)

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from engine_core.frontend.api.fields import (
    SAMPLING_FIELDS,
    Body,
    Fields,
    JobRequest,
    Request,
    Unsupported,
    convert,
    read_sampling,
    screen_fields,
)
from engine_core.frontend.api.served_model import MAX_SEQUENCES
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.sampling_params import SamplingParams
from engine_core.proto.structured_outputs import StructuredOutputsParams

Texts = str | Annotated[list[str], Meta(max_length=MAX_SEQUENCES)]


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Fields):
    schema: dict[str, Any] | None = None


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationRequest(JobRequest, kw_only=True):
    """Besides these it takes the fields of `SamplingParams`, which checks them itself."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    max_completion_tokens: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def grammar_field(self) -> str | None:
        if self.response_format and self.response_format.type != "text":
            return "response_format"
        return "structured_outputs" if self.structured_outputs else None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class Function(Fields):
    name: Annotated[str, Meta(min_length=1)]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Fields):
    function: Function
    type: Literal["function"] = "function"


class AllowedTools(Fields):
    tools: list[Tool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class PastFunction(Fields):
    name: str
    arguments: str | dict[str, Any] | None = None


class PastCall(Fields):
    function: PastFunction
    id: str | None = None


class Message(Fields):
    """The fields of a chat message that are checked. The template also sees any others."""

    role: Annotated[str, Meta(min_length=1)]
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[PastCall] | None = None


class ChatPrompt(Request, kw_only=True):
    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] | None = None


class ChatRequest(GenerationRequest, kw_only=True):
    """Besides these it takes the fields of `ChatPrompt`."""

    logprobs: bool = False
    top_logprobs: int | None = None
    include_reasoning: bool = True
    return_prompt_text: bool = False


class PoolingRequest(JobRequest, kw_only=True):
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    prompt: str | None = None
    prompt_name: str | None = None


class InputRequest(PoolingRequest, kw_only=True):
    input: str | list[Any]


class EmbeddingRequest(InputRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class PoolRequest(EmbeddingRequest, kw_only=True):
    task: str | None = None  # by default, the one that the model has


class PairsRequest(PoolingRequest, kw_only=True):
    instruction: str = ""  # vLLM's name for the prompt of a model that has a template
    max_tokens_per_query: Annotated[int, Meta(ge=0)] = 0  # 0 for no limit
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] = 0


class Document(Fields):
    text: str


class RerankRequest(PairsRequest, kw_only=True):
    query: str
    documents: str | Annotated[list[str | Document], Meta(max_length=MAX_SEQUENCES)]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 for all
    return_documents: bool = True


class ScoreRequest(PairsRequest, kw_only=True):
    """Each side of the pairs has several names, of which a request uses one."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None


class TokenizeRequest(Request, kw_only=True):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(ChatPrompt, kw_only=True):
    return_token_strs: bool = False


class DetokenizeRequest(Request, kw_only=True):
    tokens: Annotated[list[int], Meta(max_length=2**20)]


_DEFAULTS = {
    field.name: field.default_factory() if callable(field.default_factory) else field.default
    for struct in (
        SamplingParams,
        CompletionRequest,
        ChatPrompt,
        ChatRequest,
        PoolRequest,
        RerankRequest,
        ScoreRequest,
    )
    for field in msgspec.structs.fields(struct)
}
"""Of the fields of every route that runs a job. A default asks for nothing."""

_HARMLESS = {
    *("metadata", "safety_identifier", "service_tier", "session_id", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("guided_decoding_backend", "stream_interval"),
    *("mm_payload", "return_mm_kwargs", "return_token_offsets"),  # only for vLLM's /render
}
"""No answer depends on them: they describe the caller, or tune another server's insides."""

_USE_STRUCTURED = "Use structured_outputs."
_BEAM_SEARCH = "It belongs to beam search."
_ONE_CORE = "One core runs all of a request, and caches never leave it."
_UNSUPPORTED: Unsupported = {
    "add_special_tokens": ((True,), "Send token ids."),
    "audio": ((), "Answers are text."),
    "best_of": ((1,), "Ask for n samples with logprobs, and choose among them."),
    "chat_template": ((), "Only the operator can set one, with --chat-template."),
    "documents": (([],), "Put them in a message."),
    "early_stopping": ((False,), _BEAM_SEARCH),
    "ec_transfer_params": (({},), _ONE_CORE),
    "echo": ((False,), "Use /v1/completions."),
    "embed_dtype": (("float32",), "Embeddings are float32."),
    "endianness": (("native", "little"), "Embeddings are little-endian."),
    "function_call": (("none",), "Use tool_choice."),
    "functions": (([],), "Use tools."),
    "guided_choice": ((), _USE_STRUCTURED),
    "guided_grammar": ((), _USE_STRUCTURED),
    "guided_json": ((), _USE_STRUCTURED),
    "guided_regex": ((), _USE_STRUCTURED),
    "guided_whitespace_pattern": ((), "Give structured_outputs a grammar with that whitespace."),
    "instruction": (("",), "To embed, give it as prompt. To chat, put it in a message."),
    "kv_transfer_params": (({},), _ONE_CORE),
    "late_chunking_params": ((), "Send each chunk as an input of its own."),
    "length_penalty": ((1,), _BEAM_SEARCH),
    "logits_processors": (([],), "Use logit_bias, allowed_token_ids or bad_words."),
    "logprob_token_ids": (([],), "Ask for the top logprobs, or score a prompt with echo."),
    "media_io_kwargs": (({},), "Images are decoded as they are; mm_processor_kwargs resizes them."),
    "mm_processor_kwargs": (({},), "Images go to /v1/chat/completions."),
    "modalities": ((["text"],), "Answers are text."),
    "moderation": ((), "Nothing is moderated here."),
    "normalize": ((), "Use use_activation."),
    "padding": (("do_not_pad",), "Inputs are never padded."),
    "prediction": ((), "Leave it out."),
    "prompt_embeds": ((), "Send text or token ids."),
    "repetition_detection": (({},), "Use repetition_penalty, or set max_tokens."),
    "return_weight_versions": ((False,), "Read first_weights_version and weights_version."),
    "routed_experts_prompt_start": ((0,), "Answers do not say which experts ran."),
    "spaces_between_special_tokens": ((False,), "None are added."),
    "structural_tag": ((), "Give structured_outputs a grammar."),
    "suffix": (("",), "Write the model's fill-in tokens into the prompt."),
    "truncate_prompt_tokens": ((), "Shorten the prompt; /tokenize counts it."),
    "truncation_side": ((), "Only a text to embed or score is cut, on its tokenizer's own side."),
    "use_beam_search": ((False,), "Ask for n samples."),
    "verbosity": (("medium",), "Say it in a message."),
    "vllm_xargs": (({},), "It is for vLLM's plugins, which cannot run here."),
    "watermarking": ((False,), "Outputs carry no watermark."),
    "web_search_options": ((), "Offer a search function in tools."),
}

R = TypeVar("R", bound=Request)


def read_request(body: Body, struct: type[R], *also: type[Request]) -> R:
    """Convert a body to `struct`, refusing unsupported fields and logging unknown ones. The fields
    of the structs in `also` count as known."""
    screen_fields(body, _fields_of(struct, *also) | SAMPLING_FIELDS | _HARMLESS, _UNSUPPORTED)
    return convert(body, struct)


def read_job(body: Body, struct: type[R], *also: type[Request]) -> R:
    """As `read_request`, but it also refuses another route's fields. A caller who sends tools, a
    deadline or `stream` to the wrong route must not believe that they took effect."""
    own = _fields_of(struct, *also) | (
        SAMPLING_FIELDS if issubclass(struct, GenerationRequest) else set()
    )
    for name, value in body.items():
        if name not in own and name not in _UNSUPPORTED and value != _DEFAULTS.get(name, value):
            raise InvalidRequestError(f"{name} is not supported on this route. Leave it out.", name)
    return read_request(body, struct, *also)


def _fields_of(*structs: type[Request]) -> set[str]:
    return {name for each in structs for name in each.__struct_fields__}


def split_prompts(field: str, given: str | list[Any]) -> list[Any]:
    """A text, token ids, or a list of either. An empty list is one prompt with no tokens, and is
    refused as such."""
    if isinstance(given, str) or not given or not isinstance(given[0], str | list):
        return [given]
    if len(given) > MAX_SEQUENCES:
        checks.refuse(field, f"a list of at most {MAX_SEQUENCES} prompts", len(given))
    return given


def sampling_fields(body: Body, request: GenerationRequest) -> dict[str, Any]:
    """Keywords for `SamplingParams`: only those that the request sets."""
    fields = read_sampling(body, request.stream)
    if (most := request.max_completion_tokens) is not None:
        fields["max_tokens"] = checks.integer("max_completion_tokens", most, -1)
    return fields | {"structured_outputs": _constraint(request)}


def _constraint(request: GenerationRequest) -> StructuredOutputsParams | None:
    given = {k: v for k, v in (request.structured_outputs or {}).items() if v is not None}
    shape = request.response_format
    if shape is None or shape.type == "text":
        return convert(given, StructuredOutputsParams, "structured_outputs") if given else None
    if given:
        checks.refuse("response_format", "unset when structured_outputs is set", shape.type)
    if shape.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if shape.json_schema is None or shape.json_schema.schema is None:
        raise InvalidRequestError(
            "A response_format of type json_schema needs json_schema.schema.", "response_format"
        )
    return StructuredOutputsParams(json=shape.json_schema.schema)
