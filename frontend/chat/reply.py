"""One reply as its caller gets it: numbered parts, cut at a stop string and trimmed at markers.

A reader finds the structure in the model's text, and tells the `Reply` what each stretch is.
"""

import secrets
import string
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from engine_core.frontend.outputs import PartKind, ReplyPart
from engine_core.frontend.pipeline.detokenizer import StopStrings
from engine_core.frontend.pipeline.reading import Stop


class Reader(Protocol):
    thinking: bool

    @property
    def position(self) -> int:
        """How many characters it has accounted for. Text that it reports ends here."""

    def feed(self, text: str) -> None: ...

    def end(self, cut_short: bool) -> None: ...


class PlainReader:
    """For a reply that can hold nothing but text."""

    thinking, position = False, 0

    def __init__(self, reply: "Reply") -> None:
        self._reply = reply

    def feed(self, text: str) -> None:
        self.position += len(text)
        self._reply.say(text)

    def end(self, cut_short: bool) -> None:
        pass


class Reply:
    """A `ReplyReader` for the pipeline. Joined up, its parts do not depend on how the text was cut.

    A reply with markers loses the whitespace at the ends of its text and its thought, which only
    sets the markers off. A plain reply stays as it is.
    """

    def __init__(
        self,
        new_reader: Callable[["Reply"], Reader],
        lead: str = "",
        stops: StopStrings | None = None,
        several_calls: bool = True,
        hidden: Sequence[str] = (),
    ) -> None:
        """`lead` is what the prompt has written of the reply. Of that, only a call that it leaves
        open is returned. `hidden` are special tokens that were decoded only to be read."""
        self.num_reasoning_tokens = 0
        self._stops, self._several_calls, self._hidden = stops, several_calls, hidden
        self._parts: list[tuple[ReplyPart, list[str]]] = []  # with the text not yet taken
        self._latest: ReplyPart | None = None
        self._num_calls = 0
        self._marked = self._at_marker = self._in_call = False
        self._begun: set[PartKind] = set()
        self._spaces: dict[PartKind, str] = {}  # held back, in case a marker follows
        self._stop: str | None = None
        self._armed = False
        self._lead_end = self._shown_end = self._length = len(lead)
        self._token_ends = deque[int]()  # of those that the reader has yet to pass
        self._unshown = ""  # of the model's own text
        self._num_withheld = 0  # by the stop strings
        self._stopped_at: int | None = None

        self._reader = new_reader(self)
        self._reader.feed(lead)
        open_call = self._parts[-1:] if self._in_call else []
        self._parts = [(replace(part, index=0), texts) for part, texts in open_call]
        self._latest = self._parts[0][0] if self._parts else None
        self._num_calls = len(self._parts)

    # What the pipeline calls.

    def push(self, text: str, armed: bool, token_id: int | None = None) -> tuple[str, Stop | None]:
        self._armed = armed
        self._length += len(text)
        self._token_ends.append(self._length)
        self._reader.feed(text)
        self._count_tokens()
        return self._show(text), self._stop

    def flush(self, cut_short: bool) -> tuple[str, str | None]:
        self._reader.end(cut_short)
        self._release()
        self._write_last_spaces()
        return self._show(""), self._stop

    def take(self, delta: bool) -> list[ReplyPart]:
        taken = [
            ReplyPart(part.index, part.kind, "".join(texts), part.name, part.call_id)
            for part, texts in self._parts
        ]
        self._parts = [] if delta else [(part, [part.text]) for part in taken]
        return taken

    # What a reader calls.

    def marker(self) -> None:
        self._count_tokens()  # the reader may be about to enter or leave a thought
        if self._stop is None:
            self._release()
            self._marked, self._at_marker, self._in_call = True, True, False
            self._spaces = {kind: self._spaces.get(kind, "") for kind in self._begun}

    def think(self, text: str) -> None:
        if self._stop is None:
            self._write("reasoning", self._trim_start("reasoning", text))

    def say(self, text: str) -> None:
        if self._stop is not None or not (text := self._trim_start("text", text)):
            return
        if self._stops:
            shown, self._stop = self._stops.push(text, self._armed)
            self._num_withheld += len(text) - len(shown)
            text = shown
        self._write("text", text)
        if self._stop is not None:
            self._stopped_at = self._reader.position
            self._write_last_spaces()

    def call(self, name: str) -> None:
        self.marker()
        self._num_calls += 1
        self._in_call = self._stop is None and (self._several_calls or self._num_calls == 1)
        if self._in_call:
            self._begin("call", name, _call_id())

    def argue(self, text: str) -> None:
        if self._in_call:
            self._add("call", text)

    def _count_tokens(self) -> None:
        while self._token_ends and self._token_ends[0] <= self._reader.position:
            self._token_ends.popleft()
            self.num_reasoning_tokens += self._reader.thinking

    def _trim_start(self, kind: PartKind, text: str) -> str:
        """Without the whitespace after a marker, and without what the prompt wrote."""
        if self._at_marker:
            rest = text.lstrip()
            if kind in self._begun and not self._spaces.get(kind):
                self._spaces[kind] = text.removesuffix(rest)[:1]  # it keeps two stretches apart
            text, self._at_marker = rest, not rest
        return text[max(self._lead_end - self._reader.position + len(text), 0) :]

    def _write(self, kind: PartKind, text: str) -> None:
        spaces = self._spaces.get(kind, "")
        if shown := text.rstrip():
            self._add(kind, spaces + shown)
            self._begun.add(kind)
            spaces = ""
        self._spaces[kind] = spaces + text[len(shown) :]

    def _write_last_spaces(self) -> None:
        if not self._marked and (spaces := self._spaces.pop("text", "")):
            self._add("text", spaces)

    def _add(self, kind: PartKind, text: str) -> None:
        if not self._latest or self._latest.kind != kind:
            self._begin(kind)
        elif not self._parts:
            self._parts.append((self._latest, []))
        self._parts[-1][1].append(text)

    def _begin(self, kind: PartKind, name: str | None = None, call_id: str | None = None) -> None:
        index = self._latest.index + 1 if self._latest else 0
        self._latest = ReplyPart(index, kind, "", name, call_id)
        self._parts.append((self._latest, []))

    def _release(self) -> None:
        """Text that might have begun a stop string has ended without one."""
        if self._stops and self._stop is None:
            self._num_withheld = 0
            self._write("text", self._stops.flush())

    def _show(self, text: str) -> str:
        """The model's own text, markers and all, as far as no stop string can begin in it."""
        if self._stops:
            end = (self._stopped_at or self._reader.position) - self._num_withheld
            count = max(end - self._shown_end, 0)
            text, self._unshown = (whole := self._unshown + text)[:count], whole[count:]
            self._shown_end += count
        for special in self._hidden:
            text = text.replace(special, "")
        return text


class StopTokens(NamedTuple):
    """Those of a request's `stop_token_ids` that are ordinary text, which a call may hold too."""

    ids: frozenset[int]
    are_shown: bool
    call_starts: Sequence[str]  # each spelling's marker, or else what stands before a name


class StopTokenReply(Reply):
    """It ends at a stop token, unless that falls between a call's start and the end of its
    arguments. A core would cut the call there, and a part of a call is of no use."""

    def __init__(self, stop_tokens: StopTokens, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self._stop_tokens = stop_tokens
        self._unread = ""  # it holds a call's start until the name is known

    def push(self, text: str, armed: bool, token_id: int | None = None) -> tuple[str, Stop | None]:
        ids, are_shown, starts = self._stop_tokens
        ends = armed and token_id in ids
        if ends and not (self._in_call or any(each in self._unread for each in starts)):
            shown, _ = super().push(text if are_shown else "", armed)
            rest, stop = self.flush(cut_short=False)
            return shown + rest, token_id if stop is None else stop
        result, whole = super().push(text, armed), self._unread + text
        self._unread = whole[max(len(whole) - (self._length - self._reader.position), 0) :]
        return result


def _call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
