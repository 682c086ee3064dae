"""From a conversation to token ids, in which only the chat template has written control tokens.

Control tokens are a tokenizer's special tokens, and the other added tags that its template writes,
such as `<tool_call>`. Typed into a message, one is tokenized as the characters that it is made of.
System and assistant messages may hold those of reasoning and tool calls, since that is how replies
come back and how formats are explained. A chat with none to keep out has transformers' ids.
"""

import contextlib
import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from engine_core.frontend.chat.conversation import Conversation
from engine_core.frontend.chat.history_shape import CallWriter
from engine_core.frontend.chat.history_writer import EXAMPLE_CALL, SPELLED_TAGS
from engine_core.frontend.chat.template import ChatTemplate
from engine_core.frontend.pipeline.prompts import PromptReader
from engine_core.frontend.pipeline.tokenizer import LiteralEncoder, Tokenizer
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import CoreInfo
from engine_core.proto.model_files import tokenizer_settings

_MODELS_SIDE = ("assistant", "developer", "system")
_PROSE = ("content", "reasoning", "reasoning_content", "thinking")

_STRUCTURE = {
    *("arguments", "function", "id", "name", "text", "type"),
    *("default", "description", "enum", "items", "parameters", "properties", "required"),
}
"""Keys that templates look up in calls and tools. They stay as they are, even beside a token such
as `<name>`."""

_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_BRACKETED_WORD = re.compile(r"[^\w\s].*\w.*[^\w\s]")

_TAG = re.compile(r"""<[^<>\[\]\s'"]+>|\[[^<>\[\]\s'"]+\]""")

_ESCAPE = "~^"
_NOTHING = f"{_ESCAPE}^"  # it stands for no text, and only keeps its neighbours apart


class ChatInputs(NamedTuple):
    """All that a template sees of a request."""

    messages: Conversation
    tools: Sequence[Mapping[str, Any]] | None = None
    variables: Mapping[str, Any] | None = None


class ChatEncoder:
    """Any thread may use it."""

    def __init__(
        self,
        template: ChatTemplate,
        files: dict[str, bytes],
        info: CoreInfo,
        allow: bool = False,
        write_calls: CallWriter = str,
    ) -> None:
        """With `allow`, a control token counts wherever it stands. `write_calls` spells the calls
        that the template would lose, so its tags are control tokens as the template's are."""
        self._write_calls = write_calls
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
                calls = self._write_calls([EXAMPLE_CALL] * 2)
                self._controls = _ControlTokens(
                    self._template, self._files, tokenizer, self._info, calls
                )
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
        self,
        template: ChatTemplate,
        files: dict[str, bytes],
        tokenizer: Tokenizer,
        info: CoreInfo,
        calls: str,
    ) -> None:
        turns = _sample(template, "user assistant user", "system user assistant user")
        written = "\n".join(
            [
                *(template.source(with_tools) or "" for with_tools in (False, True)),
                *SPELLED_TAGS,
                calls,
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
        self._plain_tags = set(_TAG.findall(written)) - self._ids.keys()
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


class Escaper:
    """Carries a caller's text through a template, so that no control token can be made of it.

    A template may trim, split, join or quote a text, and so put a token together from its pieces.
    So it is not whole tokens that are escaped, but each character that a token begins or ends with,
    such as `<` and `>`. What stands in for one is ASCII without letters, which survives `tojson`,
    `repr` and a change of case. Every control token in the rendered text is then the template's.
    """

    def __init__(self, tokens: Collection[str]) -> None:
        bracketed = {token for token in tokens if _is_bracket(token[0]) and _is_bracket(token[-1])}
        # A token such as "USER:" is escaped whole, or templates could compare no word with a U.
        whole = sorted(set(tokens) - bracketed, key=lambda token: (-len(token), token))
        ends = sorted({token[at] for token in bracketed for at in (0, -1)})
        escaped = enumerate([_ESCAPE, *whole, *ends])
        self._stand_ins = [(text, f"{_ESCAPE}{number}^") for number, text in escaped]
        self._insides = {token[1:-1] for token in bracketed} - _STRUCTURE

    def escape(self, value: Any, kept: Collection[str] = ()) -> Any:
        """A copy in which every text is escaped, but for the tags that are `kept`."""
        if isinstance(value, str):
            return self._escape_text(value, kept)
        if isinstance(value, Mapping):
            return {
                self._escape_name(key, kept): self.escape_field(key, each, kept)
                for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.escape(each, kept) for each in value]
        # transformers shows these to a template as dicts. An SDK's tool calls are such objects.
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self.escape(dataclasses.asdict(value), kept)
        if callable(getattr(value, "model_dump", None)):
            return self.escape(value.model_dump(), kept)
        return value

    def escape_field(self, key: object, value: Any, kept: Collection[str]) -> Any:
        if key in ("role", "type") and isinstance(value, str) and value.isidentifier():
            return value  # templates branch on these, and some make the role's token from it
        return self._escape_name(value, kept) if key == "name" else self.escape(value, kept)

    def restore(self, text: str) -> str:
        text = text.replace(_NOTHING, "")
        for original, stand_in in reversed(self._stand_ins):
            text = text.replace(stand_in, original)
        return text

    def _escape_name(self, name: Any, kept: Collection[str]) -> Any:
        """Some templates put brackets around a name, which makes a token of `|im_end|`."""
        escaped = self.escape(name, kept) if isinstance(name, str | Mapping | list) else name
        return _NOTHING + escaped if isinstance(name, str) and name in self._insides else escaped

    def _escape_text(self, text: str, kept: Collection[str]) -> str:
        escaped = text
        for original, stand_in in self._stand_ins:
            escaped = escaped.replace(original, stand_in)
        for tag in kept if escaped != text else ():
            if tag in text:
                escaped = escaped.replace(self._escape_text(tag, ()), tag)
        return escaped


def _is_bracket(char: str) -> bool:
    return not (char.isalnum() or char.isspace() or char in _ESCAPE)
