"""Keeps a chat's reply well formed: an optional thought, and then text, a shape or calls.

The reply is followed along every path that it may still be on. Free text has no mask, so it is as
fast and as likely as with no tools, and is only watched for markers. A call is held to its grammar
from the marker that opens it. All of this is a function of the reply's tokens, so a request that
moves to another core is held there in the same way.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from engine_core.backends.batch import Allow, Ints, LogitEdit
from engine_core.proto.reply_format import (
    MENTIONED_AFTER,
    CallFormat,
    ReplyFormat,
    Turn,
    before_text,
    pattern,
    plain,
)
from engine_core.runner.grammars.mask import Grammar, GrammarMask, Written, refusal
from engine_core.runner.grammars.vocabulary import Vocabulary

_SPACE_BYTES = 96
"""Room in a window of recent text for the whitespace that frames allow."""

_OPEN_CHARACTER = re.compile(rb"(?:[\xc0-\xff]|[\xe0-\xff][\x80-\xbf]|[\xf0-\xff][\x80-\xbf]{2})\Z")
_MENTIONED_AFTER = MENTIONED_AFTER.encode()


class _Path(Protocol):
    def read(self, text: bytes, token_id: int | None) -> list["_Path"]:
        """The paths that go on from here. Text that is not one whole token has no id."""

    def allowed(self) -> Ints | None:
        """None allows every token."""


class TurnMask:
    def __init__(
        self,
        turn: Turn,
        budget: int | None,
        vocabulary: Vocabulary,
        calls: Grammar | None,
        shape: Grammar | None,
        num_prompt_tokens: int,
    ) -> None:
        """`budget` is the most tokens of thought. `shape` is the answer's grammar."""
        self.turn, self.vocabulary = turn, vocabulary
        self.signs = _signs(turn.format, tuple(tool.name for tool in turn.tools))
        self.is_constrained = turn.must_call or shape is not None
        self.thought_left = budget
        added = vocabulary.added
        self.markers = {at: added[at] for at in turn.marker_token_ids if added.get(at)}
        self.finished: list[GrammarMask] = []  # the runs of calls that free text has followed
        self._calls, self._shape = calls, shape
        self._num_read = num_prompt_tokens
        self._paths = self._first_paths()
        for byte in turn.lead.encode():
            self._paths = _advance(self._paths, bytes([byte]), None) or self.answer()
        if budget == 0:
            self._paths = _advance(self._paths, b"", None)

    def edits(self, token_ids: list[int]) -> list[LogitEdit]:
        for token_id in token_ids[self._num_read :]:
            text = self.markers.get(token_id) or self.vocabulary.token_bytes[token_id]
            self._paths = _advance(self._paths, text, token_id)
        self._num_read = len(token_ids)
        if not self._paths:
            raise refusal("output_token_ids", "do not fit the reply's grammar.")
        masks = [mask for path in self._paths if (mask := path.allowed()) is not None]
        return [Allow(functools.reduce(np.bitwise_or, masks))] if masks else []

    def finish(self) -> list[Written]:
        held = (path.mask for path in self._paths if isinstance(path, _Held))
        last = next((mask for mask in held if mask.is_complete), None)
        return [each for mask in filter(None, [*self.finished, last]) for each in mask.finish()]

    def call(self, begun: bytes = b"", thinking: bool = False) -> list[_Path]:
        """A run of calls, if one can begin with this text."""
        if self._calls is None:
            return []
        goes_on = self.turn.several_calls and not self.is_constrained
        after = functools.partial(_Free, self, thinking) if goes_on else None
        mask = GrammarMask(self._calls, markers=self.markers)
        return [_Held(self, mask, after)] if mask.read(self.vocabulary.byte_by_byte(begun)) else []

    def answer(self) -> list[_Path]:
        """What may follow the thought."""
        if not self.is_constrained:
            return [_Free(self, thinking=False)]
        opening = plain(self.turn.format.answer_opening).encode()
        return self.call() + (self.spell(opening, self._shaped) if self._shape else [])

    def spell(self, text: bytes, then: Callable[[], list[_Path]]) -> list[_Path]:
        return [_Spelled(self, text, then)] if text else then()

    def _shaped(self) -> list[_Path]:
        return [_Held(self, GrammarMask(self._shape), None)] if self._shape else []

    def _first_paths(self) -> list[_Path]:
        paths = self.answer()
        if self.is_constrained and (thought := self.turn.format.thought):
            opening = plain(thought.opening).encode()
            for text in (opening, b"\n" + opening):
                paths += self.spell(text, lambda: [_Free(self, thinking=True)])
        return paths


def _advance(paths: list[_Path], text: bytes, token_id: int | None) -> list[_Path]:
    if len(paths) == 1:
        return paths[0].read(text, token_id)
    following = [each for path in paths for each in path.read(text, token_id)]
    # A thought that has opened is a thought, even if a grammar could have begun so too.
    return next(([each] for each in following if isinstance(each, _Free)), following)


class _Spelled:
    """A text that must come next."""

    def __init__(self, owner: TurnMask, text: bytes, then: Callable[[], list[_Path]]) -> None:
        self._owner, self._text, self._then = owner, text, then

    def read(self, text: bytes, token_id: int | None) -> list[_Path]:
        if not self._text.startswith(text) or (not text and token_id is not None):
            return []
        return self._owner.spell(self._text[len(text) :], self._then)

    def allowed(self) -> Ints:
        """A tag that has a token of its own is written with that."""
        vocabulary, text = self._owner.vocabulary, self._text
        markers = self._owner.markers.items()
        token_ids = [at for at, marker in markers if text.startswith(marker)] or [
            each for end in range(len(text)) for each in vocabulary.spelling(text[: end + 1])
        ]
        return vocabulary.bitmask(token_ids)


class _Held:
    """Inside a grammar. Without a path `after` it, only EOS ends it."""

    def __init__(self, owner: TurnMask, mask: GrammarMask, after: Callable[[], _Path] | None):
        self._owner, self.mask, self._after = owner, mask, after

    def read(self, text: bytes, token_id: int | None) -> list[_Path]:
        vocabulary = self._owner.vocabulary
        if token_id in vocabulary.tokenizer.eos_tokens and self.mask.is_complete:
            return [self]  # the request ignores EOS
        spelled = vocabulary.byte_by_byte(text) if token_id is None else [token_id]
        if not self.mask.read(spelled):
            return []
        if self._after and self.mask.is_complete:
            self._owner.finished.append(self.mask)
            return [self._after()]
        return [self]

    def allowed(self) -> Ints:
        return self.mask.allowed()


class _Free:
    """A thought, or an answer that has no shape."""

    def __init__(self, owner: TurnMask, thinking: bool) -> None:
        self._owner, self._signs, self._thinking = owner, owner.signs, thinking
        self._window = b""  # the latest text
        self._is_whole = True  # the window goes back to where this path began
        self._watched = self._signs.in_thought if thinking else self._signs.in_answer

    def read(self, text: bytes, token_id: int | None) -> list[_Path]:
        if len(self._window) > self._signs.window_bytes:
            self._forget(len(self._window) - self._signs.window_bytes)
        self._window += text
        if self._is_whole and not self._thinking and (paths := self._opened()):
            return paths
        at = int(not self._is_whole)  # the first byte of a cut window only tells what came before
        while self._watched and (found := self._watched.search(self._window, at)):
            start, at = found.start(), found.start() + 1
            if found.lastgroup != "call":
                return self._after_tag(self._window[found.end() :])
            named = self._signs.named_call(self._window, start)
            if named or self._is_sure(start):
                if paths := self._owner.call(named or self._window[start:], self._thinking):
                    return paths
                self._forget(start)  # no more text can make a call of it
                at = 1
        return self._spend(token_id) if self._thinking else [self]

    def allowed(self) -> Ints | None:
        return self._closing_tokens() if self._owner.is_constrained else self._opening_tokens()

    def _closing_tokens(self) -> Ints:
        """Before a constrained answer the thought must close, with no token that runs into it."""
        vocabulary, rest = self._owner.vocabulary, self._rest_of_closing()
        spelled = vocabulary.token_bytes
        overlong = [at for at in vocabulary.starting(rest) if spelled[at][len(rest) :].strip()]
        if not overlong:
            return vocabulary.all_but_eos
        return vocabulary.all_but_eos & ~vocabulary.bitmask(overlong)

    def _opening_tokens(self) -> Ints | None:
        """The token that opens a call may run on into it, as `=get` does after `<function`."""
        vocabulary = self._owner.vocabulary
        for begun, rest in self._nearly_opened():
            paths = self._owner.call(begun)
            if paths and (held := paths[0].allowed()) is not None:
                ending = vocabulary.bitmask(vocabulary.starting(rest))
                return vocabulary.every_token & ~ending | held
        return None

    def _nearly_opened(self) -> Iterator[tuple[bytes, bytes]]:
        """Each start of a call that the text ends in, and the one byte that would open it."""
        window = self._window
        for begun, rest in self._signs.marker_ends:
            if window.endswith(begun) and self._is_sure(len(window) - len(begun)):
                yield begun, rest
        for rest in self._signs.name_ends if self._is_whole and not self._thinking else ():
            if named := self._signs.named_call(window + rest, self._start_of_text()):
                yield named[:-1], rest

    def _opened(self) -> list[_Path]:
        """A thought, or a call with no marker, opens only before any text."""
        signs, window, start = self._signs, self._window, self._start_of_text()
        if signs.opening and (found := signs.opening.match(window, start)):
            return _Free(self._owner, thinking=True).read(window[found.end() :], None)
        named = signs.named_call(window, start)
        return self._owner.call(named) if named else []

    def _start_of_text(self) -> int:
        found = self._signs.lead_in.match(self._window)
        return found.end() if found else 0

    def _is_sure(self, start: int) -> bool:
        """Whether a marker there can only mean a call, and is not being talked about."""
        if self._thinking:
            return False
        is_first = self._is_whole and start <= self._start_of_text()
        return is_first or self._window[start - 1] not in _MENTIONED_AFTER

    def _forget(self, num_bytes: int) -> None:
        self._window, self._is_whole = self._window[num_bytes:], False

    def _after_tag(self, rest: bytes) -> list[_Path]:
        """The tag has closed the thought, or is markup."""
        owner = self._owner
        if not owner.is_constrained:
            return _Free(owner, thinking=False).read(rest, None)
        gap = self._signs.gap
        return owner.spell(gap[len(rest) :] if gap.isspace() else gap, owner.answer)

    def _spend(self, token_id: int | None) -> list[_Path]:
        """At the end of its budget a thought is closed, as soon as its last character is whole."""
        owner = self._owner
        if owner.thought_left is None:
            return [self]
        owner.thought_left -= token_id is not None
        if owner.thought_left > 0 or _OPEN_CHARACTER.search(self._window[-3:]):
            return [self]
        return owner.spell(self._rest_of_closing() + self._signs.gap, owner.answer)

    def _rest_of_closing(self) -> bytes:
        closing = self._signs.closing
        begun = (n for n in range(len(closing) - 1, 0, -1) if self._window.endswith(closing[:n]))
        return closing[next(begun, 0) :]


class _Signs:
    """What free text is watched for, in a format and for one set of tools."""

    def __init__(self, form: ReplyFormat, tool_names: tuple[str, ...]) -> None:
        thought, calls = form.thought, form.calls if tool_names else ()
        self.opening = thought and _compiled(pattern(thought.opening))
        self.closing = plain(thought.closing).encode() if thought else b""
        self.gap = thought.gap.encode() if thought else b""
        closings = [pattern(thought.closing)] if thought else []
        markup = list(map(pattern, form.markup))
        markers = [pattern(each.marker) for each in calls if each.marker]
        self.in_thought = _watch(call=markers, closing=closings)
        self.in_answer = _watch(call=markers, markup=markup)
        lead_ins = [r"[\s;,]", *markup, *closings, before_text(form.answer_opening)]
        self.lead_in = _compiled(f"(?:{'|'.join(lead_ins)})*+")
        self._starts = [_Start.of(each, tool_names) for each in calls]
        self.name_ends = sorted({_name_end(each).encode() for each in calls} - {b""})
        written = dict.fromkeys(plain(each.marker).encode() for each in calls)
        self.marker_ends = [(each[:-1], each[-1:]) for each in written if each[:-1].strip()]
        longest = [
            max(len(each.encode()) for each in texts)
            for texts in (form.frames(), ("", *tool_names))
        ]
        self.window_bytes = 2 * longest[0] + longest[1] + _SPACE_BYTES

    def named_call(self, text: bytes, start: int) -> bytes:
        """The call that starts there, if it has come as far as a tool's name. What stands before
        the name is respelled, since a reader takes more whitespace there than a grammar does."""
        for head, plain_head, names in self._starts:
            if (found := head.match(text, start)) and text.startswith(names, found.end()):
                return plain_head + text[found.end() :]
        return b""


_signs = functools.lru_cache(64)(_Signs)


class _Start(NamedTuple):
    """Of a run of calls, in one spelling."""

    head: re.Pattern[bytes]
    plain_head: bytes
    names: tuple[bytes, ...]

    @classmethod
    def of(cls, form: CallFormat, names: tuple[str, ...]) -> "_Start":
        head, end = form.opening + form.head, _name_end(form)
        spelled = ((form.spelled(name) + end).encode() for name in names)
        return cls(_compiled(pattern(head)), plain(head).encode(), tuple(spelled))


def _name_end(form: CallFormat) -> str:
    """With no marker, a name must also be seen to end. `[search results]` calls no `search`."""
    return form.neck[:1] if not form.marker and form.neck.startswith(("(", '"')) else ""


def _watch(**groups: list[str]) -> re.Pattern[bytes] | None:
    # An empty group at the end names each kind, and leaves a literal start for a quick search.
    options = [f"(?:{'|'.join(each)})(?P<{name}>)" for name, each in groups.items() if each]
    return _compiled("|".join(options)) if options else None


def _compiled(source: str) -> re.Pattern[bytes]:
    return re.compile(source.encode())
