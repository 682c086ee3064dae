"""One turn of a chat: from a conversation to its prompt, and to the plan for its reply.

`LLM.chat` and every API dialect come through here, so a dialect only parses requests and words
answers. There is no I/O, and any thread may use a `ChatModel`.
"""

import re
from functools import cached_property, partial
from typing import Any, cast

from engine_core.frontend.chat import formats
from engine_core.frontend.chat.control_tokens import ChatEncoder, ChatInputs
from engine_core.frontend.chat.conversation import (
    Chat,
    Message,
    Tool,
    plain_messages,
    with_answer_schema,
    with_parsed_calls,
)
from engine_core.frontend.chat.history import HistoryRenderer
from engine_core.frontend.chat.plan import TurnPlan
from engine_core.frontend.chat.probe import THINKING_SWITCHES
from engine_core.frontend.chat.style import ReplyStyle, learn_style
from engine_core.frontend.chat.template import RESERVED_VARIABLES, ChatTemplate
from engine_core.frontend.pipeline.prompts import PromptReader, TokensPrompt
from engine_core.frontend.pipeline.reading import TurnPrompt
from engine_core.proto.errors import ConfigError
from engine_core.proto.reply_format import Thought, pattern, plain

_LONGEST_MARKERS = 1024
"""How far back from a reply's start its thought's tags are looked for."""


class ChatModel:
    """How one model chats."""

    def __init__(
        self,
        prompts: PromptReader,
        template: str | None = None,
        allow_control_tokens: bool = False,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """What is None comes from the model."""
        self.template = ChatTemplate(prompts.files, template)
        self._prompts = prompts
        self._default_variables = prompts.config.default_chat_template_kwargs or {}
        if reserved := sorted(RESERVED_VARIABLES & self._default_variables.keys()):
            raise ConfigError(f"default_chat_template_kwargs may not set {', '.join(reserved)}.")
        self._encoder = ChatEncoder(
            self.template, prompts.files, prompts.info, allow_control_tokens, self._write_calls
        )
        self._history = HistoryRenderer(self.template, self._default_variables)
        self._named = (
            formats.TOOL_CALL_PARSERS[tool_call_parser] if tool_call_parser else None,
            formats.REASONING_PARSERS[reasoning_parser] if reasoning_parser else None,
        )

    @cached_property
    def style(self) -> ReplyStyle:
        source = self.template.source(with_tools=True) or ""
        return learn_style(self._render_probe, self._history, source, self._prompts, *self._named)

    def prompt(self, chat: Chat, reader: PromptReader | None = None) -> TokensPrompt:
        """It carries the plan for its reply. `reader` replaces the usual one, and with it the limit
        on a prompt's length."""
        messages = with_parsed_calls(plain_messages(chat.messages))
        if chat.tools and chat.answer_schema and not chat.must_call:
            messages = with_answer_schema(messages, chat.answer_schema)
        inputs = ChatInputs(
            messages, [tool.definition for tool in chat.tools], self._variables(chat)
        )
        text, token_ids = self._encoder.encode(
            partial(self._render, chat), inputs, reader or self._prompts, chat.add_special_tokens
        )
        prompt = TurnPrompt(prompt=text, prompt_token_ids=token_ids)
        prefill = _text_of(messages[-1]) if chat.continue_final_message else ""
        prompt.plan = TurnPlan.of(
            self.style, chat, text, _lead(self.style.format.thought, text, prefill)
        )
        if chat.add_generation_prompt and not chat.continue_final_message:
            prompt["new_turn"] = True
        if chat.images:
            prompt["multi_modal_data"] = {"image": chat.images}
            prompt["mm_processor_kwargs"] = chat.mm_processor_kwargs
        return cast(TokensPrompt, prompt)

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """Asking for some effort turns a thought on, unless the operator has turned it off."""
        variables = self._default_variables
        if effort := chat.reasoning_effort:
            switches = dict.fromkeys(THINKING_SWITCHES, effort != "none")
            variables = variables | switches if effort == "none" else switches | variables
            variables["reasoning_effort"] = effort
        return variables | dict(chat.variables or {})

    def _render(self, chat: Chat, inputs: ChatInputs) -> str:
        thought = self.style.format.thought
        tags = (plain(thought.opening), plain(thought.closing) + thought.gap) if thought else None
        text = self._history.render(
            plain_messages(inputs.messages),
            tools=inputs.tools,
            variables=inputs.variables,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            write_calls=self._write_calls,
            thought_tags=tags,
        )
        # Some templates open a thought whatever they are told.
        if tags and chat.reasoning_effort == "none" and text.rstrip().endswith(tags[0]):
            return text + tags[1]
        return text

    def _write_calls(self, calls: list[Message]) -> str:
        return formats.write_calls((self.style.format.calls or formats.HERMES)[0], calls)

    def _render_probe(
        self, messages: list[Message], tools: list[Tool], variables: dict[str, Any], ask: bool
    ) -> str:
        return self._history.render(
            with_parsed_calls(plain_messages(messages)),
            tools=[tool.definition for tool in tools],
            variables=self._default_variables | variables,
            add_generation_prompt=ask,
            continue_final_message=False,
            write_calls=partial(formats.write_calls, formats.HERMES[0]),
        )


def _text_of(message: Message) -> str:
    content = message["content"]
    text: str = content if isinstance(content, str) else content[-1].get("text", "")
    return text


def _lead(thought: Thought | None, prompt: str, prefill: str) -> str:
    """What the prompt has written of the reply: a thought's tags, and a message to continue."""
    found = prompt.rfind(prefill.strip())
    start = len(prompt) if found < 0 else found
    if thought:
        tags = rf"(?:{pattern(thought.opening)}\s*)?(?:{pattern(thought.closing)}\s*)?\Z"
        if ending := re.compile(tags).search(prompt, max(start - _LONGEST_MARKERS, 0), start):
            start = ending.start()
    return prompt[start:]
