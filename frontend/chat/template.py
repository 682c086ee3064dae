"""Renders a conversation with the model's own template."""

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, NamedTuple

from engine_core.frontend.chat.conversation import Conversation, plain_messages
from engine_core.frontend.pipeline.sandbox import render_template
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.model_files import (
    OPENS_CHAT_WITH_BOS,
    chat_templates,
    special_tokens,
    tokenizer_settings,
)

_UNDEFINED = re.compile(r"'(\w+)' is undefined")  # as Jinja words it

# The parameters of transformers' renderer, which are not a template's variables.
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


class ChatTemplate:
    def __init__(self, files: dict[str, bytes], source: str | None = None) -> None:
        """`source` replaces the model's template. It may be the name of one of the model's."""
        self.special_tokens = special_tokens(files)
        opens_with_bos = tokenizer_settings(files).get(OPENS_CHAT_WITH_BOS)
        self._opening = self.special_tokens.get("bos_token", "") if opens_with_bos else ""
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
        self.check(bool(tools), variables)
        return self.run(
            plain_messages(messages),
            {**(variables or {}), "tools": list(tools) if tools else None},
            with_tools=bool(tools),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )

    def check(self, with_tools: bool, variables: Mapping[str, Any] | None) -> None:
        """Refuse a chat for which there is no template, or whose variables would replace it."""
        if self.source(with_tools) is None:
            named = f" by default, only {', '.join(self._sources)}" if self._sources else ""
            raise InvalidRequestError(
                f"This model has no chat template{named}. Supply one, or send a plain prompt.",
                "messages",
            )
        if reserved := RESERVED_VARIABLES.intersection(variables or ()):
            checks.refuse("chat_template_kwargs", "free of reserved names", sorted(reserved))

    def run(
        self,
        messages: list[dict[str, Any]],
        variables: Mapping[str, Any],
        *,
        with_tools: bool,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """Render messages as they are. The `variables` have been checked, and may hold `tools`."""
        self.check(with_tools, None)
        source = self.source(with_tools) or ""
        needs = _needs(source)
        if needs.parts:
            messages = list(map(_with_parts, messages))
        options = _stand_ins(needs.variables) | self.special_tokens | dict(variables)
        if options.get("tools") is None:
            options["tools"] = [] if needs.tool_list else None
        try:
            rendered = render_template(
                source,
                messages,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
                **options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"The chat template refused these messages: {error}"
            raise InvalidRequestError(message, "messages") from None
        if rendered and not rendered.lstrip().startswith(self._opening):
            rendered = self._opening + rendered
        return checks.text("messages", rendered)


class _Needs(NamedTuple):
    """Without these, a template cannot render even the simplest chat."""

    parts: bool = False  # some vision models' templates loop over the content, and drop a string
    tool_list: bool = False  # it loops over the tools even if there are none
    variables: tuple[str, ...] = ()


@functools.lru_cache(8)
def _needs(source: str) -> _Needs:
    question = "Is this shown?"
    for roles in (("user", "assistant", "user"), ("user",)):
        messages = [{"role": role, "content": question} for role in roles]
        for parts, tool_list in itertools.product((False, True), repeat=2):
            given = list(map(_with_parts, messages)) if parts else messages
            text, variables = _render_defining(source, given, [] if tool_list else None)
            if question in text:
                return _Needs(parts, tool_list, variables)
    return _Needs()


def _render_defining(
    source: str, messages: list[dict[str, Any]], tools: list[Any] | None
) -> tuple[str, tuple[str, ...]]:
    """The text, which is empty if it fails, and the variables that had to be defined for it."""
    names: tuple[str, ...] = ()
    while True:
        try:
            options = _stand_ins(names)
            options.update(tools=tools, add_generation_prompt=True)
            return render_template(source, messages, **options), names
        except Exception as error:  # a template is a program, and may raise anything
            missing = _UNDEFINED.fullmatch(str(error))
            if not missing or missing[1] in names or missing[1] in RESERVED_VARIABLES:
                return "", ()
            names += (missing[1],)


def _stand_ins(names: Sequence[str]) -> dict[str, Any]:
    """Values for variables that nobody has set. A date has no time, which would defeat caching."""
    return {name: date.today().isoformat() if "date" in name else "" for name in names}


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(content := message["content"], str):
        return message | {"content": [{"type": "text", "text": content}]}
    return message
