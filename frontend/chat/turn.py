"""One turn of a chat: from a conversation to its prompt, and to the way to read the reply.

`LLM.chat` and every API dialect come through here, so a dialect only parses requests and words
answers. There is no I/O, and any thread may use a `ChatModel`.
"""

import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from engine_core.frontend.chat import formats
from engine_core.frontend.chat.control_tokens import ChatEncoder, ChatInputs
from engine_core.frontend.chat.conversation import (
    Chat,
    plain_messages,
    spell_out,
    with_parsed_calls,
)
from engine_core.frontend.chat.readers import (
    ForcedCallReader,
    MarkedReader,
    Marking,
    PlainReader,
    Reader,
)
from engine_core.frontend.chat.template import RESERVED_VARIABLES, ChatTemplate
from engine_core.frontend.pipeline.prompts import PromptReader, TokensPrompt
from engine_core.frontend.pipeline.tokenizer import Tokenizer
from engine_core.proto.errors import ConfigError, InvalidRequestError
from engine_core.proto.model_files import read_json

_TOOLS_VARIABLE = re.compile(r"\{[{%][^}]*\btools\b")


class ChatModel:
    """How one model chats."""

    def __init__(
        self,
        prompts: PromptReader,
        template: str | None = None,
        allow_control_tokens: bool = False,
        tool_format: str | None = None,
        reasoning: bool | None = None,
    ) -> None:
        """What is None comes from the model: from its response template, or its chat template."""
        files, info = prompts.files, prompts.info
        self.template = ChatTemplate(files, template)
        self._prompts = prompts
        self._default_variables = prompts.config.default_chat_template_kwargs or {}
        if reserved := sorted(RESERVED_VARIABLES & self._default_variables.keys()):
            raise ConfigError(f"default_chat_template_kwargs may not set {', '.join(reserved)}.")
        self._encoder = ChatEncoder(self.template, files, info, allow_control_tokens)
        source = self.template.source(with_tools=True) or ""
        self._shows_tools = bool(_TOOLS_VARIABLE.search(source))
        self._knows_developer = "developer" in source

        described = read_json(files, "tokenizer_config.json").get("response_template")
        if not described or tool_format or reasoning is not None:
            usual = formats.tool_format_of(source) if self._shows_tools else "hermes"
            thinks = formats.reasons(source) if reasoning is None else reasoning
            described = formats.response_template(tool_format or usual, thinks)
        self._response_template = described

    def prompt(self, chat: Chat, reader: PromptReader | None = None) -> TokensPrompt:
        """`reader` replaces the usual one, and with it the limit on a prompt's length."""
        messages = with_parsed_calls(plain_messages(chat.messages))
        variables = self._default_variables | dict(chat.variables or {})
        inputs = ChatInputs(messages, [tool.definition for tool in chat.tools], variables)
        text, token_ids = self._encoder.encode(
            partial(self._render, chat), inputs, reader or self._prompts, chat.add_special_tokens
        )
        prompt: TokensPrompt = {"prompt": text, "prompt_token_ids": token_ids}
        if chat.add_generation_prompt and not chat.continue_final_message:
            prompt["new_turn"] = True
        if chat.images:
            prompt["multi_modal_data"] = {"image": chat.images}
            prompt["mm_processor_kwargs"] = chat.mm_processor_kwargs
        return prompt

    def plan_reply(
        self, chat: Chat, prompt: str, sampling: dict[str, Any]
    ) -> tuple[dict[str, Any], Callable[[], Reader]]:
        """What to change in the sampling parameters, and how to make a reader for each sample."""
        if chat.forced:
            grammar = formats.call_grammar(chat.forced, chat.several_calls)
            # A stop would cut a call short, so only the grammar ends the reply.
            unstopped = {"stop": None, "stop_token_ids": None}
            return {"structured_outputs": grammar, **unstopped}, ForcedCallReader
        if sampling.get("structured_outputs"):  # its grammar leaves no room for markers
            return {}, PlainReader
        marking = self.markings[bool(chat.tools)]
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

    @cached_property
    def markings(self) -> dict[bool, Marking]:
        """The response template, compiled with tool calls and without."""
        try:
            return {calls: Marking(self._response_template, calls) for calls in (False, True)}
        except ValueError as error:
            raise ConfigError(
                f"The model's response_template is not valid: {error}. Name a format with "
                "--tool-call-parser or --reasoning-parser instead."
            ) from None

    @cached_property
    def _specials(self) -> re.Pattern[str] | None:
        tokenizer = self._prompts.tokenizer
        return _specials_if_markers(tokenizer, self._response_template) if tokenizer else None

    def _render(self, chat: Chat, inputs: ChatInputs) -> str:
        messages, tools = plain_messages(inputs.messages), inputs.tools
        for message in messages:
            if message["role"] == "developer" and not self._knows_developer:
                message["role"] = "system"
        if not self._shows_tools:
            messages, tools = spell_out(messages, tools), None
        return self.template.render(
            messages,
            tools=tools,
            variables=inputs.variables,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )


def _specials_if_markers(tokenizer: Tokenizer, template: dict[str, Any]) -> re.Pattern[str] | None:
    """A pattern for every special token, if the response template looks for any of them."""
    specials = sorted(filter(None, map(tokenizer.token_text, tokenizer.special_ids)), key=len)
    markers = repr(template["fields"]).replace("\\", "")  # some are escaped, as patterns
    if not any(special in markers for special in specials):
        return None
    return re.compile("|".join(map(re.escape, reversed(specials))))
