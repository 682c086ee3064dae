"""Renders a conversation with the model's own template, in transformers' sandbox."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import PurePosixPath
from typing import Any

import msgspec

from engine_core.proto import checks
from engine_core.proto.errors import ConfigError, InvalidRequestError
from engine_core.proto.model_files import NAMED_TEMPLATES, read_json, read_text, special_tokens

Conversation = Sequence[Mapping[str, Any]]
Part = dict[str, str]

_IMAGE_MARK: Part = {"type": "image"}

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


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


@contextlib.contextmanager
def preloading_renderer() -> Iterator[None]:
    """Import it while a core loads, which takes about as long. Leaving waits for the import, since
    one that runs into the interpreter's shutdown fails loudly."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(import_module, "transformers.utils.chat_template_utils")
        yield


class ChatTemplate:
    def __init__(self, files: dict[str, bytes], source: str | None = None) -> None:
        """`source` replaces the model's template. It may be the name of one of the model's."""
        self.special_tokens = special_tokens(files)
        self._sources = _model_templates(files)
        if source is not None:
            self._sources = {"default": self._sources.get(source, source)}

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
        if (source := self.source(bool(tools))) is None:
            named = f" by default, only {', '.join(self._sources)}" if self._sources else ""
            raise InvalidRequestError(
                f"This model has no chat template{named}. Supply one, or send a plain prompt.",
                "messages",
            )
        if reserved := _RESERVED.intersection(variables or ()):
            checks.refuse("chat_template_kwargs", "free of reserved names", sorted(reserved))
        conversation = plain_messages(messages)
        if _takes_only_parts(source):
            conversation = [each | {"content": _as_parts(each["content"])} for each in conversation]
        try:
            rendered = _render(
                source,
                conversation,
                tools=list(tools) if tools else None,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **(self.special_tokens | dict(variables or {})),
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"The chat template refused these messages: {error}"
            raise InvalidRequestError(message, "messages") from None
        return checks.text("messages", rendered)


def _render(source: str, conversation: list[dict[str, Any]], /, **options: Any) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template  # a slow import

    return render_jinja_template([conversation], chat_template=source, **options)[0][0]


@functools.lru_cache(8)
def _takes_only_parts(source: str) -> bool:
    """Some vision models' templates loop over a message's content, and so drop a string."""
    probe = "Is this shown?"

    def shows(content: object) -> bool:
        try:
            return probe in _render(source, [{"role": "user", "content": content}])
        except Exception:  # a template is a program, and may raise anything
            return False

    return "image" in source and not shows(probe) and shows(_as_parts(probe))


def _as_parts(content: str | list[Part]) -> list[Part]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _model_templates(files: dict[str, bytes]) -> dict[str, str]:
    """By name. Files of their own come first, then a processor's, then the tokenizer's."""
    paths = {PurePosixPath(path).stem: path for path in files if path.startswith(NAMED_TEMPLATES)}
    if "chat_template.jinja" in files:
        paths = {"default": "chat_template.jinja"} | paths
    if paths:
        return {name: read_text(files, path) for name, path in paths.items()}
    for path in ("processor_config.json", "chat_template.json", "tokenizer_config.json"):
        if declared := read_json(files, path).get("chat_template"):
            return _declared_templates(path, declared)
    return {}


def _declared_templates(path: str, declared: object) -> dict[str, str]:
    try:
        found = msgspec.convert(declared, str | dict[str, str] | list[_NamedTemplate])
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"The chat_template in the model's {path} is unusable: {error}."
        ) from None
    if isinstance(found, list):
        return {entry.name: entry.template for entry in found}
    return {"default": found} if isinstance(found, str) else dict(found)


def plain_messages(messages: Conversation) -> list[dict[str, Any]]:
    """Copies, each with its content as one string, which is all that most templates can handle.
    Only content with the mark of an image stays a list of parts."""
    if not isinstance(messages, list | tuple) or not messages:
        checks.refuse("messages", "a list of at least one message", messages)
    return [_plain_message(message) for message in messages]


def _plain_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.refuse("messages", "objects that each have a role", message)
    content = message.get("content") or ""
    if not isinstance(content, list):
        content = checks.text("messages", content)
    elif _IMAGE_MARK in content:
        content = [
            part if part == _IMAGE_MARK else {"type": "text", "text": _part_text(part)}
            for part in content
        ]
    else:
        content = "\n".join(map(_part_text, content))
    return {key: value for key, value in message.items() if value is not None} | {
        "content": content
    }


def _part_text(part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        checks.refuse("messages", "made of text and image parts only", part)
    return checks.text("messages", part.get("text"))
