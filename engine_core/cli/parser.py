"""The commands' argument parser. Where argparse would keep a flag's last value, this refuses it."""

import argparse
from typing import Any

_SECRETS = ("api_key",)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, **options: Any) -> None:
        # No abbreviations: a new flag would make an old script's ambiguous.
        super().__init__(prog, allow_abbrev=False, **options)
        self.register("action", None, _Value)
        self.register("action", argparse.BooleanOptionalAction, _Switch)


class _Value(argparse.Action):
    """It remembers what it was given, so its parser reads one command line."""

    _given: Any = None

    def __call__(self, _: Any, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if self._given is not None and value != self._given:
            both = "two values" if self.dest in _SECRETS else f"both '{self._given}' and '{value}'"
            raise argparse.ArgumentError(self, f"takes one value, but got {both}. Leave one out.")
        self._given = value
        setattr(args, self.dest, value)


class _Switch(argparse.BooleanOptionalAction):
    _given: str | None = None

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: Any = None) -> None:
        if self._given not in (None, flag):
            raise argparse.ArgumentError(self, "is turned both on and off. Leave one out.")
        self._given = flag
        super().__call__(parser, args, value, flag)
