"""The shape that a request's output must have."""

import json as jsonlib
from typing import Any

import msgspec

from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.limits import MAX_GRAMMAR_CHARS

_NAME = "structured_outputs"


class StructuredOutputsParams(
    msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True
):
    """Set exactly one field. Whether it compiles is known only once the core has tried."""

    json: str | dict[str, Any] | None = None  # a JSON schema; it is kept as text
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool = False

    def __post_init__(self) -> None:
        kinds = [kind for kind in ("json", "regex", "choice", "grammar") if self._has(kind)]
        kinds += ["json_object"] if checks.flag(_NAME, self.json_object) else []
        if len(kinds) != 1:
            checks.refuse(_NAME, f"exactly one of {', '.join(self.__struct_fields__)}", kinds)
        if self.choice is not None:
            if not isinstance(self.choice, list | tuple) or not self.choice:
                checks.refuse(_NAME, "a choice among at least one string", self.choice)
            self.choice = [checks.text(_NAME, each) for each in self.choice]
        if isinstance(self.json, dict):
            self.json = _to_json(self.json)
        if (size := len(checks.text(_NAME, self.source()[1]))) > MAX_GRAMMAR_CHARS:
            checks.refuse(_NAME, f"at most {MAX_GRAMMAR_CHARS} characters long", size)

    def source(self) -> tuple[str, Any]:
        """Its kind, which is json, regex, choice or grammar, and its text."""
        if self.choice is not None:
            return "choice", _to_json(self.choice)
        for kind in ("json", "regex", "grammar"):
            if self._has(kind):
                return kind, getattr(self, kind)
        return "json", '{"type": "object"}'

    def _has(self, kind: str) -> bool:
        return getattr(self, kind) is not None


def _to_json(value: object) -> str:
    try:
        return jsonlib.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{_NAME} is not JSON: {error}.", _NAME) from None
