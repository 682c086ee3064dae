"""The fields of a Messages request, and those of Anthropic's that we lack."""

# ruff: noqa: RUF012 (msgspec copies an empty default; ruff cannot see that these are structs)

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta

from engine_core.frontend.api.fields import (
    SAMPLING_FIELDS,
    Body,
    Fields,
    JobRequest,
    Unsupported,
    convert,
    screen_fields,
)
from engine_core.proto.errors import InvalidRequestError

Name = Annotated[str, Meta(min_length=1)]


class Base64Source(Fields, tag="base64"):
    media_type: str
    data: str


class UrlSource(Fields, tag="url"):
    url: str


class FileSource(Fields, tag="file"):
    pass


class TextSource(Fields, tag="text"):
    data: str


class Text(Fields, tag="text"):
    text: str


class Image(Fields, tag="image"):
    source: Base64Source | UrlSource | FileSource


class ContentSource(Fields, tag="content"):
    content: str | list[Text | Image]


class Citations(Fields):
    enabled: bool | None = None


class Document(Fields, tag="document"):
    source: TextSource | ContentSource | Base64Source | UrlSource | FileSource
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class SearchResult(Fields, tag="search_result"):
    source: str
    title: str
    content: list[Text]
    citations: Citations | None = None


class ToolReference(Fields, tag="tool_reference"):
    tool_name: str


Content = Text | Image | Document | SearchResult


class ToolResult(Fields, tag="tool_result"):
    tool_use_id: str
    content: str | list[Content | ToolReference] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class ToolUse(Fields, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class Thinking(Fields, tag="thinking"):
    thinking: str
    signature: str | None = None


class RedactedThinking(Fields, tag="redacted_thinking"):
    pass


class ToolDefinition(Fields):
    """Anthropic's own tools have a `type`, and neither a schema nor always a name."""

    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class NamedTool(Fields, tag="tool_reference"):
    name: str


class InlineTool(Fields, tag="tool_definition"):
    definition: ToolDefinition


class ToolAddition(Fields, tag="tool_addition"):
    tool: NamedTool | InlineTool


class ToolRemoval(Fields, tag="tool_removal"):
    tool: NamedTool


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None
    task_budget: Any = None


class UserMessage(Fields, tag="user", tag_field="role"):
    content: str | list[Content | ToolResult]


class AssistantMessage(Fields, tag="assistant", tag_field="role"):
    content: str | list[Text | Thinking | RedactedThinking | ToolUse]


class SystemMessage(Fields, tag="system", tag_field="role"):
    content: str | list[Text | ToolAddition | ToolRemoval] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


Message = UserMessage | AssistantMessage | SystemMessage


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class MessagesPrompt(JobRequest, kw_only=True):
    """What /v1/messages/count_tokens takes."""

    messages: Annotated[list[Message], Meta(min_length=1)]
    system: str | list[Text] = ""
    tools: list[ToolDefinition] = []
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # where output_config.format stood in its beta
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] | None = None


class MessagesRequest(MessagesPrompt, kw_only=True):
    """Besides these it takes the fields of `OWN_SAMPLING_FIELDS`."""

    max_tokens: Annotated[int, Meta(ge=0)]
    stop_sequences: list[str] = []
    stream: bool = False


_ONLY_HERE = "Nothing is run or stored for a caller here."
_UNSUPPORTED: Unsupported = {
    "compaction": ((), "Summarize the conversation in the client."),
    "container": ((), _ONLY_HERE),
    "context_management": (
        ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        "Edit the conversation in the client.",
    ),
    "mcp_servers": (([],), "Call MCP servers from the client, and offer their tools in tools."),
    "n": ((1,), "Send a request for each sample."),
    "prompt_logprobs": ((), "Use /v1/chat/completions."),
    "resumption": (({"type": "disabled"},), _ONLY_HERE),
    "stop": (([],), "Use stop_sequences."),
    "thread": ((), "Send the whole conversation each time."),
}

OWN_SAMPLING_FIELDS = SAMPLING_FIELDS - _UNSUPPORTED.keys()

_HARMLESS = {
    *("cache_control", "diagnostics", "metadata", "user_profile_id", "workspace_id"),
    *("billing_policy", "inference_geo", "server_timeout_minutes", "service_tier", "speed"),
    *("fallback_credit_token", "fallbacks"),  # for a refusal by Anthropic's classifiers
}
"""No answer depends on them. Every prefix is cached, marked or not."""

_KNOWN = {*MessagesRequest.__struct_fields__, *OWN_SAMPLING_FIELDS, *_HARMLESS}

R = TypeVar("R", bound=MessagesPrompt)


def read_request(body: Body, struct: type[R]) -> R:
    screen_fields(body, _KNOWN, _UNSUPPORTED)
    try:
        request = convert(body, struct)
    except InvalidRequestError as error:
        if ".content[" not in (param := error.param or "") or not param.endswith(".type"):
            raise
        remedy = "That type is not supported in this place. Send its content as text."
        raise InvalidRequestError(f"{error} {remedy}", param) from None
    if request.output_config and request.output_config.task_budget:
        message = "output_config.task_budget is not supported. Use max_tokens."
        raise InvalidRequestError(message, "output_config.task_budget")
    return request
