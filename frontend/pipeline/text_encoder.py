"""Tokenizes texts and pairs, and cuts them to a length, reading no more of them than it must.

The ids are those that the tokenizer gives for a whole text or pair, with its own truncation.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from engine_core.frontend.pipeline.tokenizer import Tokenizer
from engine_core.proto.errors import InvalidRequestError

TEXTS_AT_ONCE = 256
CHARS_AT_ONCE = 2**16
"""Enough to keep the library's threads busy, and little enough that others soon have a turn."""

_PIECE_CHARS = 2**14
_CHARS_PER_TOKEN = 6  # a little more than prose has

_TOKENS_PER_CUT = 256
"""More than a cut can add. The worst is a word that WordPiece finds too long to spell, which is
one token whole, and up to 100 on each side of the cut."""

_WORD_END = re.compile(r"(?<=\w) ")


class Text(NamedTuple):
    first: str
    second: str | None = None
    most_tokens: int | None = None  # cut it to this many, keeping its special tokens
    closing: list[int] | None = None  # if it spells its own special tokens, those that end it
    token_ids: list[int] | None = None  # in place of `first`, if it is tokenized already


class Encoded(NamedTuple):
    token_ids: list[int]
    type_ids: list[int] | None  # for a pair


class _Slot(NamedTuple):
    """A place in the tokenizer's layout: for a special token, or for all of one text's tokens."""

    token_id: int
    type_id: int
    text: int | None


def position_past(tokenizer: Tokenizer, text: str, num_tokens: int) -> int | None:
    """A position in the text with surely more than so many tokens before it, if there is one.
    The text is counted a piece at a time, which takes little memory, and only that far."""
    step, count = min(_PIECE_CHARS, _CHARS_PER_TOKEN * (num_tokens + _TOKENS_PER_CUT)), 0
    for start in range(0, len(text), step):
        piece = tokenizer.encode(text[start : start + step], add_special_tokens=False)
        count += max(0, len(piece) - _TOKENS_PER_CUT)
        if count > num_tokens:
            return min(start + step, len(text))
    return None


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, *, keeps_end: bool = False) -> None:
        """With `keeps_end`, a text that is cut loses its start."""
        self._tokenizer = tokenizer
        self._keeps_end = keeps_end

    def encode_all(self, texts: Sequence[Text]) -> Iterator[Encoded]:
        """With special tokens. The error for a text is raised when that one is asked for, and a
        query that is repeated in pair after pair is tokenized once."""
        known: dict[str, list[int]] = {}
        for batch in _batches(texts):
            # Which text of a pair is the longer decides where it is cut, so one is read whole.
            firsts = [
                self._enough(each.first, each.most_tokens if each.second is None else None)
                for each in batch
            ]
            known = {text: known[text] for text in firsts if text in known}
            new = [text for text in dict.fromkeys(firsts) if text not in known]
            known.update(zip(new, self._tokenizer.encode_batch(new), strict=True))
            seconds = [
                self._enough(second, most and max(most, len(known[first])))
                for first, second, most, *_ in batch
                if second is not None
            ]
            documents = iter(self._tokenizer.encode_batch(seconds) if seconds else ())
            for text, first in zip(batch, firsts, strict=True):
                ids = text.token_ids or known[first]
                parts = [ids] if text.second is None else [ids, next(documents)]
                yield self._join(text, parts)

    def _enough(self, text: str, num_tokens: int | None) -> str:
        """A start of the text that begins with the same `num_tokens` tokens, and has more."""
        if not num_tokens or self._keeps_end:
            return text
        if len(text) < 3 * _CHARS_PER_TOKEN * (num_tokens + _TOKENS_PER_CUT):
            return text  # counting would cost more than it saves
        # How a word is split can depend on its last letter, however far away that is.
        position = position_past(self._tokenizer, text, num_tokens)
        end = _WORD_END.search(text, position) if position else None
        return text[: end.start()] if end else text

    def _join(self, text: Text, parts: list[list[int]]) -> Encoded:
        layout = self._layouts[len(parts) - 1] if text.closing is None else [_Slot(0, 0, 0)]
        num_special, most = len(layout) - len(parts), text.most_tokens
        if most and num_special + sum(map(len, parts)) > most:
            closing = text.closing or []
            lengths = _cut_lengths(list(map(len, parts)), most, num_special + len(closing))
            if self._keeps_end:
                parts = [
                    ids[len(ids) - length - len(closing) :]
                    for ids, length in zip(parts, lengths, strict=True)
                ]
            else:
                parts = [ids[:n] + closing for ids, n in zip(parts, lengths, strict=True)]
        token_ids: list[int] = []
        type_ids: list[int] = []
        for slot in layout:
            ids = [slot.token_id] if slot.text is None else parts[slot.text]
            token_ids += ids
            type_ids += [slot.type_id] * len(ids)
        return Encoded(token_ids, None if text.second is None else type_ids)

    @cached_property
    def _layouts(self) -> list[list[_Slot]]:
        """Where the tokenizer puts special tokens around one text, and around a pair. They are
        found by tokenizing a sample."""
        layouts = []
        for samples in ["a"], ["a", "a"]:
            slots: list[_Slot] = []
            for slot in map(_Slot._make, self._tokenizer.lay_out(*samples)):
                if slot.text is None or not slots or slots[-1].text != slot.text:
                    slots.append(slot)
            layouts.append(slots)
        return layouts


def _batches(texts: Sequence[Text]) -> Iterator[list[Text]]:
    batch: list[Text] = []
    size = 0
    for text in texts:
        repeats = bool(batch) and text.first == batch[-1].first
        more = (0 if repeats else len(text.first)) + len(text.second or "")
        if batch and (size + more > CHARS_AT_ONCE or len(batch) == TEXTS_AT_ONCE):
            yield batch
            batch, size = [], 0
        batch.append(text)
        size += more
    if batch:
        yield batch


def _cut_lengths(lengths: list[int], most: int, num_special: int) -> list[int]:
    """Cut the longer text first, as the library does. Its own truncation is a setting that all
    threads would share."""
    room = most - num_special
    if room < sum(map(bool, lengths)):
        raise InvalidRequestError(
            f"truncate_prompt_tokens is {most}, which leaves no room for text beside the "
            f"{num_special} special tokens.",
            "truncate_prompt_tokens",
        )
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]
