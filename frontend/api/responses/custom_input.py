"""A custom tool takes free text. The model sees it as a function with one string parameter, and
this reads that string out of the call's JSON arguments while they are being written."""

import json
import re

from engine_core.frontend.api.responses.tools import CUSTOM_PARAMETER

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_PARAMETER}"\s*:\s*"')
_MAX_OPENING_CHARS = 256

_HEX = "[0-9a-fA-F]"
_WHOLE_CHARACTERS = re.compile(
    rf"""(?:
        [^"\\]+
      | \\[^u]
      | \\u[dD][89abAB]{_HEX}{{2}} (?= [^\\] | \\[^u] | \\u{_HEX}{{4}} )  # half of a pair waits
        (?: \\u[dD][c-fC-F]{_HEX}{{2}} )?
      | \\u(?![dD][89abAB]){_HEX}{{4}}
      | \\u(?= {_HEX}{{0,3}} [^0-9a-fA-F] )
    )*+""",
    re.VERBOSE,
)
_ESCAPES = re.compile(rf'(?:\\["\\/bfnrt]|\\u{_HEX}{{4}})+')
_SURROGATE = re.compile("[\ud800-\udfff]")


class CustomInputReader:
    def __init__(self) -> None:
        self._unread = ""
        self._opened = self._closed = False

    def read(self, arguments: str) -> str:
        """The text that the next piece of the arguments adds."""
        if self._closed:
            return ""
        self._unread += arguments
        if not self._opened:
            if not (opening := _OPENING.match(self._unread, 0, _MAX_OPENING_CHARS)):
                return ""
            self._opened, self._unread = True, self._unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        self._closed = self._unread.startswith('"')
        return _encodable(_ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), whole[0]))

    def finish(self) -> str:
        """The rest. Arguments of another shape are given as they are, so that nothing is lost."""
        if self._opened:
            return ""
        try:
            text = json.loads(self._unread)[CUSTOM_PARAMETER]
        except (ValueError, LookupError, TypeError, RecursionError):
            return self._unread
        return _encodable(text if isinstance(text, str) else json.dumps(text, ensure_ascii=False))


def _encodable(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)
