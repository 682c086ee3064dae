"""How one model chats: from a conversation to its prompt, and to the way to read the reply."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from engine_core.frontend.chat import formats
from engine_core.frontend.chat.control_tokens import ChatInputs
from engine_core.frontend.chat.forced_calls import ForcedCallReader, call_grammar
from engine_core.frontend.chat.marked_reader import MarkedReader, Marking
from engine_core.frontend.chat.parts import PlainReader, Reader, Tool
from engine_core.frontend.chat.spelled_tools import Message, spell_out
from engine_core.frontend.chat_template import ChatTemplate, plain_messages
from engine_core.frontend.tokenizer import Tokenizer
from engine_core.proto.errors import ConfigError, InvalidRequestError
from engine_core.proto.model_files import read_json

_TOOLS_VARIABLE = re.compile(r"\{[{%][^}]*\btools\b")


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    forced: list[Tool] = field(default_factory=list)  # if any, the reply is a call to one of these
    several_calls: bool = True
    variables: dict[str, Any] = field(default_factory=dict)  # the template's
    template_options: dict[str, Any] = field(default_factory=dict)  # for `ChatTemplate.render`

    @property
    def inputs(self) -> ChatInputs:
        return ChatInputs(self.messages, [tool.definition for tool in self.tools], self.variables)


class ChatStyle:
    def __init__(
        self,
        template: ChatTemplate,
        files: dict[str, bytes],
        tokenizer: Tokenizer | None,
        tool_format: str | None,
        reasoning: bool | None,
    ) -> None:
        """What is None is told from the tokenizer's response template, or the chat template."""
        source = template.source(with_tools=True) or ""
        self._template = template
        self._shows_tools = bool(_TOOLS_VARIABLE.search(source))
        self._knows_developer = "developer" in source

        described = read_json(files, "tokenizer_config.json").get("response_template")
        if not described or tool_format or reasoning is not None:
            usual = formats.tool_format_of(source) if self._shows_tools else "hermes"
            thinks = formats.reasons(source) if reasoning is None else reasoning
            described = formats.response_template(tool_format or usual, thinks)
        try:
            self._markings = {calls: Marking(described, calls) for calls in (False, True)}
        except ValueError as error:
            raise ConfigError(
                f"The model's response_template is not valid: {error}. Name a format with "
                "--tool-call-parser or --reasoning-parser instead."
            ) from None

        self._specials = _specials_if_markers(tokenizer, described) if tokenizer else None

    def render(self, inputs: ChatInputs, **template_options: Any) -> str:
        messages, tools = plain_messages(inputs.messages), inputs.tools
        for message in messages:
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
        if not self._shows_tools:
            messages, tools = spell_out(messages, tools), None
        return self._template.render(
            messages, tools=tools, variables=inputs.variables, **template_options
        )

    def plan_reply(
        self, chat: Chat, prompt: str, sampling: dict[str, Any]
    ) -> tuple[dict[str, Any], Callable[[], Reader]]:
        """What to change in the sampling parameters, and how to make a reader for each sample."""
        if chat.forced:
            grammar = call_grammar(chat.forced, chat.several_calls)
            # A stop would cut a call short, so only the grammar ends the reply.
            unstopped = {"stop": None, "stop_token_ids": None}
            return {"structured_outputs": grammar, **unstopped}, ForcedCallReader
        if sampling.get("structured_outputs"):  # its grammar leaves no room for markers
            return {}, PlainReader
        marking = self._markings[bool(chat.tools)]
        if chat.tools and not marking.calls:
            raise InvalidRequestError(
                "This model's way of writing tool calls is not known. Set tool_choice to "
                "'required' or a function, or start the engine with --tool-call-parser.",
                "tool_choice",
            )
        if marking.is_plain:
            return {}, PlainReader
        opening = marking.opening(prompt)
        # Some markers are special tokens, so all are decoded, and the reader hides the others.
        hidden = self._specials if sampling.get("skip_special_tokens", True) is True else None
        changes = {"skip_special_tokens": False} if hidden else {}
        return changes, lambda: MarkedReader(marking, opening, chat.tools, hidden)


def _specials_if_markers(tokenizer: Tokenizer, template: dict[str, Any]) -> re.Pattern[str] | None:
    """A pattern for every special token, if the response template looks for any of them."""
    specials = sorted(filter(None, map(tokenizer.token_text, tokenizer.special_ids)), key=len)
    markers = repr(template["fields"]).replace("\\", "")  # some are escaped, as patterns
    if not any(special in markers for special in specials):
        return None
    return re.compile("|".join(map(re.escape, reversed(specials))))
