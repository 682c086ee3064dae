"""What a flag does with its value. Given twice, it keeps both values or refuses the pair."""

import argparse
import json
from typing import Any

from engine_core.proto import vllm_options

_SECRETS = ("api_key", "hf_token")


def json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        try:
            return vllm_options.parse_size(text)
        except ValueError:
            return text


class Value(argparse.Action):
    """It remembers what it was `given`, until its parser begins another reading."""

    given: Any = None

    def __call__(self, _: Any, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if self.given is not None and value != self.given:
            both = "two values" if self.dest in _SECRETS else f"both '{self.given}' and '{value}'"
            raise argparse.ArgumentError(self, f"takes one value, but got {both}. Leave one out.")
        self.given = value
        setattr(args, self.dest, value)


class JsonObject(argparse.Action):
    """Several objects are merged, so that each key can have a flag of its own."""

    def __call__(self, _: Any, args: argparse.Namespace, text: Any, flag: Any = None) -> None:
        if not isinstance(value := json_or_text(text), dict):
            wanted = """a JSON object, such as '{"key": 1}'"""
            raise argparse.ArgumentError(self, f"takes {wanted}, but got {text!r}.")
        setattr(args, self.dest, self._merged(getattr(args, self.dest, {}), value))

    def _merged(self, old: Any, new: Any) -> Any:
        if isinstance(old, dict) and isinstance(new, dict):
            return old | {k: self._merged(old[k], v) if k in old else v for k, v in new.items()}
        if old != new and not (isinstance(old, list) and isinstance(new, list)):
            raise argparse.ArgumentError(self, f"has both {old!r} and {new!r}. Leave one out.")
        return old if old == new else old + new


class JsonList(argparse.Action):
    """A repeatable flag, whose value is one item or a JSON list of them."""

    def __call__(self, _: Any, args: argparse.Namespace, text: Any, flag: Any = None) -> None:
        items = json_or_text(text) if text.lstrip().startswith("[") else [text]
        if not isinstance(items, list):
            wanted = """one value or a JSON list, such as '["a", "b"]'"""
            raise argparse.ArgumentError(self, f"takes {wanted}, but got {text!r}.")
        setattr(args, self.dest, [*getattr(args, self.dest, ()), *items])


class Switch(argparse.BooleanOptionalAction):
    given: str | None = None

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if self.given not in (None, flag):
            raise argparse.ArgumentError(self, "is turned both on and off. Leave one out.")
        self.given = flag
        super().__call__(parser, args, value, flag)
