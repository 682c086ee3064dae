"""Tokens to text, one at a time, in constant time and whole characters.

It decodes bytes, so the prompt's text plus what it returns is the text of all the ids, with
U+FFFD for bytes that are no character.
"""

import codecs

from engine_core.frontend.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_OPEN_BYTES = 3


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, context: list[int], skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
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
        return b"" if token_id in self._skipped else self._tokenizer.token_bytes(token_id)

    def _without_context(self, text: str) -> str:
        """A character that the context began and nothing completed is not the output's."""
        if self._open_bytes and text:
            self._open_bytes = b""
            return text.removeprefix("\ufffd")
        return text
