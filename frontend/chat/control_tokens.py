"""From a conversation to token ids, in which only the chat template has written control tokens.

Control tokens are a tokenizer's special tokens, and the other added tags that its template writes,
such as `<tool_call>`. Typed into a message, one is tokenized as the characters that it is made of.
System and assistant messages may hold those of reasoning and tool calls, since that is how replies
come back and how formats are explained. A chat with none to keep out has transformers' ids.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from engine_core.frontend.chat import spelled_tools
from engine_core.frontend.chat.escaping import TAG, Escaper
from engine_core.frontend.chat_template import ChatTemplate, Conversation
from engine_core.frontend.prompts import PromptReader
from engine_core.frontend.tokenizer import LiteralEncoder, Tokenizer
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import CoreInfo
from engine_core.proto.model_files import tokenizer_settings

_MODELS_SIDE = ("assistant", "developer", "system")
_PROSE = ("content", "reasoning", "reasoning_content", "thinking")

_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_BRACKETED_WORD = re.compile(r"[^\w\s].*\w.*[^\w\s]")


class ChatInputs(NamedTuple):
    """All that a template sees of a request."""

    messages: Conversation
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] | None = None


class ChatEncoder:
    """Any thread may use it."""

    def __init__(
        self, template: ChatTemplate, files: dict[str, bytes], info: CoreInfo, allow: bool = False
    ) -> None:
        """With `allow`, a control token counts wherever it stands."""
        self._template, self._files, self._info, self._allow = template, files, info, allow
        self._controls: _ControlTokens | None = None

    def encode(
        self,
        render: Callable[[ChatInputs], str],
        inputs: ChatInputs,
        reader: PromptReader,
        add_special_tokens: bool = False,
    ) -> tuple[str, list[int]]:
        """The prompt's text, and its ids."""
        text = render(inputs)
        token_ids = reader.encode(text, add_special_tokens=False)
        tokenizer = reader.require_tokenizer("messages")
        if not self._allow:
            if self._controls is None:
                self._controls = _ControlTokens(self._template, self._files, tokenizer, self._info)
            controls = self._controls
            escaped = controls.escape(inputs)
            marked = text if escaped == inputs else render(escaped)
            if not controls.all_written(token_ids, text, marked):
                text = reader.checked(controls.escaper.restore(marked))
                token_ids = controls.encode(marked)
        if add_special_tokens and token_ids:
            token_ids = tokenizer.with_special_tokens(token_ids)
        return text, token_ids


class _ControlTokens:
    def __init__(
        self, template: ChatTemplate, files: dict[str, bytes], tokenizer: Tokenizer, info: CoreInfo
    ) -> None:
        turns = _sample(template, "user assistant user", "system user assistant user")
        written = "\n".join(
            [
                *(template.source(with_tools) or "" for with_tools in (False, True)),
                *spelled_tools.TAGS,
                turns,
                _sample(template, "user assistant tool"),  # some make a role's token of its name
            ]
        )
        listed = tokenizer_settings(files).get("chat_control_tokens") or ()
        structural = {*info.eos_token_ids, info.image_token_id}
        self._tokenizer = tokenizer
        self._texts = {
            token_id: text
            for token_id, text in tokenizer.added_tokens.items()
            if text.strip()
            if token_id in tokenizer.special_ids
            or token_id in structural
            or text in listed
            or (text in written and _BRACKETED_WORD.fullmatch(text))
        }
        self._ids = {text: token_id for token_id, text in self._texts.items()}
        self.escaper = Escaper(self._ids)
        # The template may look for these, and they are no tokens.
        self._plain_tags = set(TAG.findall(written)) - self._ids.keys()
        self._models_tags = self._plain_tags | {
            text
            for token_id, text in self._texts.items()
            if _REASONING.search(text) or (text in written and text not in turns)
            if token_id not in structural
        }

    def escape(self, inputs: ChatInputs) -> ChatInputs:
        escape, tags = self.escaper.escape, self._plain_tags
        variables = inputs.variables
        return ChatInputs(
            list(map(self._escape_message, inputs.messages)),
            escape(inputs.tools, tags),
            variables and {name: escape(value, tags) for name, value in variables.items()},
        )

    def all_written(self, token_ids: list[int], text: str, marked: str) -> bool:
        """Whether the template wrote each control token among the ids of `text`. `marked` is what
        it made of the escaped inputs. The ids show those that a normalizer has made, too."""
        counts = Counter(filter(self._texts.__contains__, token_ids))
        return all(
            count <= marked.count(self._texts[token_id]) == text.count(self._texts[token_id])
            for token_id, count in counts.items()
        )

    def encode(self, marked: str) -> list[int]:
        pieces = enumerate(self._pattern.split(marked))
        return self._literal.encode(
            self._ids[piece] if index % 2 else self.escaper.restore(piece)
            for index, piece in pieces
        )

    def _escape_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        own = self._models_tags if message["role"] in _MODELS_SIDE else self._plain_tags
        return {
            self.escaper.escape(key): self.escaper.escape_field(
                key, value, own if key in _PROSE else self._plain_tags
            )
            for key, value in message.items()
        }

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._ids, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @cached_property
    def _literal(self) -> LiteralEncoder:
        return self._tokenizer.literal_encoder(self._texts.keys())


def _sample(template: ChatTemplate, *conversations: str) -> str:
    """What the template writes for each sequence of roles that it accepts."""
    texts = []
    for roles in conversations:
        messages = [{"role": role, "content": "Hi"} for role in roles.split()]
        with contextlib.suppress(InvalidRequestError):
            texts.append(template.render(messages, add_generation_prompt=False))
    return "\n".join(texts)
