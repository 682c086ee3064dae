"""What a reply is made of, in no dialect's words."""

from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None  # a JSON schema
    definition: dict[str, Any]  # as templates expect it: {"type": "function", "function": ...}


@dataclass(slots=True)
class Text:
    text: str
    is_reasoning: bool = False


@dataclass(slots=True)
class Call:
    """With no name, it continues the arguments of the call before."""

    name: str | None
    arguments: str  # JSON text


Part = Text | Call


class Reader(Protocol):
    """Reads one reply. Joined up, its parts do not depend on how the text was divided."""

    def read(self, text: str, last: bool) -> list[Part]: ...


class PlainReader:
    def read(self, text: str, last: bool) -> list[Part]:
        return [Text(text)] if text else []
