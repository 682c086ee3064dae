"""Carries a caller's text through a chat template, so that no control token can be made of it.

A template may trim, split, join or quote a text, and so put a token together from its pieces. So
it is not whole tokens that are escaped, but each character that a token begins or ends with, such
as `<` and `>`. What stands in for one is ASCII without letters, which survives `tojson`, `repr` and
a change of case. Every control token in the rendered text is then the template's own.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

TAG = re.compile(r"""<[^<>\[\]\s'"]+>|\[[^<>\[\]\s'"]+\]""")

_ESCAPE = "~^"
_NOTHING = f"{_ESCAPE}^"  # it stands for no text, and only keeps its neighbours apart


class Escaper:
    def __init__(self, tokens: Collection[str]) -> None:
        bracketed = {token for token in tokens if _is_bracket(token[0]) and _is_bracket(token[-1])}
        # A token such as "USER:" is escaped whole, or templates could compare no word with a U.
        whole = sorted(set(tokens) - bracketed, key=lambda token: (-len(token), token))
        ends = sorted({token[at] for token in bracketed for at in (0, -1)})
        escaped = enumerate([_ESCAPE, *whole, *ends])
        self._stand_ins = [(text, f"{_ESCAPE}{number}^") for number, text in escaped]
        self._insides = {token[1:-1] for token in bracketed}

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
