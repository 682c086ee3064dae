"""Renders a conversation with the model's own template, in transformers' sandbox."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.model_files import read_json, read_text, special_tokens

Conversation = Sequence[Mapping[str, Any]]

# The renderer's own parameters. Passed as a template's variable, one could replace the template.
_RESERVED = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversations",
        "documents",
        "messages",
        "return_assistant_tokens_mask",
        "tools",
    }
)


@contextlib.contextmanager
def preloading_renderer() -> Iterator[None]:
    """Import it while a core loads, which takes about as long. Leaving waits for the import, since
    one that runs into the interpreter's shutdown fails loudly."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(import_module, "transformers.utils.chat_template_utils")
        yield


class ChatTemplate:
    def __init__(self, files: dict[str, bytes], source: str | None = None) -> None:
        """`source` replaces the model's template."""
        self.special_tokens = special_tokens(files)
        self._sources = {"default": source} if source is not None else _model_templates(files)

    def source(self, with_tools: bool = False) -> str | None:
        return (with_tools and self._sources.get("tool_use")) or self._sources.get("default")

    def render(
        self,
        messages: Conversation,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text holds its own special tokens, so encode it without adding any."""
        from transformers.utils.chat_template_utils import render_jinja_template  # a slow import

        if (source := self.source(bool(tools))) is None:
            raise InvalidRequestError(
                "This model has no chat template. Supply one, or send a plain prompt.", "messages"
            )
        if reserved := _RESERVED.intersection(variables or ()):
            checks.refuse("chat_template_kwargs", "free of reserved names", sorted(reserved))
        conversation = plain_messages(messages)
        try:
            rendered = render_jinja_template(
                [conversation],
                tools=list(tools) if tools else None,  # type: ignore[arg-type]
                chat_template=source,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **(self.special_tokens | dict(variables or {})),  # type: ignore[arg-type]
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"The chat template refused these messages: {error}"
            raise InvalidRequestError(message, "messages") from None
        return checks.text("messages", rendered[0][0])  # the texts come first


def _model_templates(files: dict[str, bytes]) -> dict[str, str]:
    if "chat_template.jinja" in files:
        return {"default": read_text(files, "chat_template.jinja")}
    declared = read_json(files, "tokenizer_config.json").get("chat_template")
    if isinstance(declared, list):
        return {entry["name"]: entry["template"] for entry in declared}
    return {"default": declared} if declared else {}


def plain_messages(messages: Conversation) -> list[dict[str, Any]]:
    """Copies, each with its content as one string, which is all that most templates can handle."""
    if not isinstance(messages, list | tuple) or not messages:
        checks.refuse("messages", "a list of at least one message", messages)
    return [_plain_message(message) for message in messages]


def _plain_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.refuse("messages", "objects that each have a role", message)
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(map(_part_text, content))
    present = {key: value for key, value in message.items() if value is not None}
    return present | {"content": checks.text("messages", content)}


def _part_text(part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        checks.refuse("messages", "made of text parts only", part)
    return checks.text("messages", part.get("text"))
