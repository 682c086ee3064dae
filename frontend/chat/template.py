"""Renders a conversation with the model's own template, in transformers' sandbox."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any

from engine_core.frontend.chat.conversation import Conversation, plain_messages
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.model_files import chat_templates, special_tokens

Part = dict[str, str]

# The renderer's own parameters. Passed as a template's variable, one could replace the template.
RESERVED_VARIABLES = frozenset(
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
        """`source` replaces the model's template. It may be the name of one of the model's."""
        self.special_tokens = special_tokens(files)
        self._sources = chat_templates(files)
        if source is not None:
            self._sources = {"default": self._sources.get(source, source)}

    @property
    def exists(self) -> bool:
        return bool(self._sources)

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
        if reserved := RESERVED_VARIABLES.intersection(variables or ()):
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
