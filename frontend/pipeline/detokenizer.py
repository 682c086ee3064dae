"""Tokens to text, one at a time and in whole characters, and finding stop strings in that text.

It decodes bytes, so the prompt's text plus what it returns is the text of all the ids, with U+FFFD
for bytes that are no character. A token takes constant time.
"""

import codecs
from collections.abc import Collection

from engine_core.frontend.pipeline.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_OPEN_BYTES = 3


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        context: list[int],
        skip_special_tokens: bool,
        markers: Collection[int] = (),
    ) -> None:
        """`markers` are never skipped."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._markers = markers
        self._decoder = _Utf8Decoder(errors="replace")

        tail = b""
        for token_id in reversed(context):
            tail = self._bytes(token_id) + tail
            if len(tail) >= _MAX_OPEN_BYTES:
                break
        self._decoder.decode(tail)
        self._at_start = not tail
        self._open_bytes = self._decoder.getstate()[0]  # of a character that the context began

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        piece = self._bytes(token_id)
        if self._at_start and piece:
            self._at_start = False
            # SentencePiece drops the space that opens a text.
            if piece.startswith(b" ") and not self._tokenizer.decode([token_id]).startswith(" "):
                piece = piece[1:]
        return self._without_context(self._decoder.decode(piece))

    def flush(self) -> str:
        """U+FFFD if the output ended inside a character."""
        return self._without_context(self._decoder.decode(b"", final=True))

    def _bytes(self, token_id: int) -> bytes:
        if token_id in self._skipped and token_id not in self._markers:
            return b""
        return self._tokenizer.token_bytes(token_id)

    def _without_context(self, text: str) -> str:
        """A character that the context began and nothing completed is not the output's."""
        if self._open_bytes and text:
            self._open_bytes = b""
            return text.removeprefix("\ufffd")
        return text


class StopStrings:
    """Finds the first stop string in a stream of text, and holds back what might begin one."""

    def __init__(self, stops: list[str], include_in_output: bool) -> None:
        self._stops = stops
        self._include = include_in_output
        self._tail = ""  # the longest ending of the text that some stop string starts with

    def push(self, text: str, armed: bool) -> tuple[str, str | None]:
        """Return the text that is safe to show, and the stop string that `text` completed.

        One that completes while not `armed` is ordinary text.
        """
        old = len(self._tail)
        window = self._tail + text
        shown = old if self._include else 0  # an included stop string need not be held back
        if armed and (match := self._first_match(window, old)):
            end, start, stop = match
            self._tail = ""
            return window[shown : end if self._include else start], stop
        opening = min(_opening(window, stop) for stop in self._stops)
        self._tail = window[opening:]
        return (text if self._include else window[:opening]), None

    def flush(self) -> str:
        """The text held back, once the output has ended without completing it."""
        tail, self._tail = self._tail, ""
        return "" if self._include else tail

    def _first_match(self, window: str, old: int) -> tuple[int, int, str] | None:
        """Of the matches that end in the new text, the one that ends first, then the longest."""
        starts = ((window.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        return min(((at + len(stop), at, stop) for at, stop in starts if at >= 0), default=None)


def _opening(window: str, stop: str) -> int:
    """Where the longest ending of `window` that is a proper start of `stop` begins."""
    at = window.find(stop[0], max(0, len(window) - len(stop) + 1))
    while at >= 0 and not stop.startswith(window[at:]):
        at = window.find(stop[0], at + 1)
    return at if at >= 0 else len(window)
