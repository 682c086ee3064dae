"""Learns how a model writes its replies, by having its template write some.

The template renders an assistant's turn whose every word is a sentinel. What stands between the
sentinels is the format. Texts are compared as lists of atoms, so that no tag is cut in two.
"""

import contextlib
import json
import re
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from typing import Any

from msgspec.structs import replace

from engine_core.frontend.chat.conversation import Message, Tool
from engine_core.frontend.chat.formats import CALL_FORMATS, THOUGHT_FORMATS, CallFormats
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.reply_format import (
    ID,
    ArgumentSyntax,
    CallFormat,
    ReplyFormat,
    Thought,
    pattern,
)

Render = Callable[[list[Message], list[Tool], dict[str, Any], bool], str]
"""From messages, tools, variables and whether to add the generation prompt, to a prompt."""

THINKING_SWITCHES = ("enable_thinking", "thinking")
"""The variables by which templates turn a thought on or off."""

_QUESTION, _TEXT, _THOUGHT = "probequestion", "probetext", "probethought"
_NAMES, _IDS = ("probefirst", "probesecond"), ("probeida0", "probeidb0")
_ARGUMENTS = {"probekeya": "probevaluea", "probekeyb": 97531, "probekeyc": "probevaluec"}
_PROPERTIES = {
    key: {"type": "string" if isinstance(value, str) else "integer", "description": "A value."}
    for key, value in _ARGUMENTS.items()
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": []}
PROBE_TOOLS = [Tool.function(name, "A tool.", _SCHEMA) for name in _NAMES]
PROBE_CALL = {"name": _NAMES[0], "arguments": _ARGUMENTS}

_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_ATOM = re.compile(rf"{_TAG}|<[^<>\s=]+=?|\w+|.", re.DOTALL)
_THOUGHT_TAGS = re.compile(r"<[^<>]*(?:think|thought|channel)[^<>]*>.*", re.I | re.DOTALL)
_CALL_ID = re.compile(rf"{'|'.join([*_IDS, *_NAMES])}|(?<![a-zA-Z0-9])[01](?!\w)")


class Probe:
    def __init__(self, render: Render, eos_texts: Collection[str]) -> None:
        self._render = render
        self._eos_texts = eos_texts
        # The generation prompt, without a thought: its last tag, and the words that follow that.
        asking = _THOUGHT_TAGS.sub("", self._prompt(None).rpartition(_QUESTION)[2])
        self._header_tag = "".join(re.findall(_TAG, asking)[-1:])
        words = asking.rpartition(self._header_tag)[2] if self._header_tag else asking
        self._header_words = _shared_start(words, self._after_header_tag({"content": _TEXT}))
        self._only_when_asking = words.removeprefix(self._header_words).strip()
        self._plain = self._turn({"content": _TEXT})
        self._ending = self._plain.partition(_TEXT)[2]

    @property
    def instructions(self) -> str:
        """A prompt that offers tools."""
        return self._prompt(None)

    def thought(self, source: str) -> ReplyFormat:
        """The format without its calls. Many templates never write a thought, and only name its
        tags: to drop it from past turns, or behind a variable of their own. So if the probe shows
        none, a known one is taken whose tags the template's `source` names."""
        learned = self._written_thought()
        shown = learned.opening if learned else source
        known = (each for each in THOUGHT_FORMATS.values() if _is_named(each.thought, shown))
        base = next(known, ReplyFormat())
        if base.thought and not learned:
            learned = self._with_own_gap(base.thought)
        if learned and not base.markup:
            base = ReplyFormat(thought=learned)
        if base.markup or self._only_when_asking or _TEXT not in self._plain:
            return base
        opening = self._own_text(self._plain.partition(_TEXT)[0], base.thought)
        # A tag that closes the text, and does not end the turn, comes with one that opens it.
        closing = re.match(_TAG, self._ending) if re.match(_TAG, opening) else None
        markup = (closing[0],) if closing and closing[0] not in self._eos_texts else ()
        return replace(base, answer_opening=opening, markup=markup)

    def calls(self, thought: Thought | None) -> CallFormats:
        """Nothing, if the template writes no call that can be made out."""
        with contextlib.suppress(ValueError):  # a sentinel is missing, or out of its place
            learned = self._written_calls(thought)
            ReplyFormat(calls=(learned,))  # which checks its frames
            for known in CALL_FORMATS.values():
                if any(_covers(each, learned) for each in known):
                    return known
            if not (learned.opening + learned.head) and learned.separator.strip():
                # The generation prompt holds the first call's head, and the others write their own.
                return learned, replace(learned, head=learned.separator, marker=learned.separator)
            return (learned,)
        return ()

    def _written_thought(self) -> Thought | None:
        switches = dict.fromkeys(THINKING_SWITCHES, True)
        reply = {"reasoning_content": _THOUGHT, "content": _TEXT}
        opening, _, rest = self._turn(reply, switches).partition(_THOUGHT)
        between, found, _ = rest.partition(_TEXT)
        if not found or not between.strip():
            return None
        # A thought that has no tag of its own is opened by the generation prompt.
        opening = opening.strip() or self._only_when_asking
        tag = re.match(rf"\s*({_TAG})(\s*)", between) or re.match(r"\s*(.*\S)(\s*)", between)
        return Thought(opening, tag[1], tag[2]) if opening and tag else None

    def _with_own_gap(self, thought: Thought) -> Thought:
        """With thoughts turned off, a template may write an empty one for the model."""
        asking = self._prompt(None, dict.fromkeys(THINKING_SWITCHES, False))
        _, found, gap = asking.rpartition(thought.closing)
        return replace(thought, gap=gap) if found and gap.isspace() else thought

    def _written_calls(self, thought: Thought | None) -> CallFormat:
        before, after = self._around_name([_ARGUMENTS], thought)
        if found := _json_arguments(after):
            neck, end = found
            syntax = ArgumentSyntax()
        else:
            neck, syntax, end = _members(after, self._around_name([{}], thought)[1])
        before, neck, end = (_CALL_ID.sub(ID, each) for each in (before, neck, end))
        form = CallFormat(head=before, neck=neck, arguments=syntax, tail=end)
        if between := self._between_calls(syntax):
            head = _shared_end(before, between)
            tail = _shared_start(end, between.removesuffix(head))
            form = replace(
                form,
                opening=before.removesuffix(head),
                head=head,
                tail=tail,
                separator=between.removesuffix(head).removeprefix(tail),
                closing=end.removeprefix(tail),
            )
        return replace(form, marker=self._marker(before))

    def _around_name(self, arguments: list[Any], thought: Thought | None) -> tuple[str, str]:
        before, after = _split(self._calling(arguments), _NAMES[0])
        before = before.removeprefix(self._plain.partition(_TEXT)[0])  # every reply starts so
        return self._own_text(before, thought), self._without_ending(after)

    def _between_calls(self, syntax: ArgumentSyntax) -> str | None:
        """From one call's arguments to the next call's name. None if a turn has only one."""
        last = _ARGUMENTS["probekeyc"]
        written = self._calling([_ARGUMENTS, _ARGUMENTS])
        between, found, _ = written.partition(str(last))[2].partition(_NAMES[1])
        if not found or self._header_tag + self._header_words in between:
            return None
        if syntax.notation == "json":
            return _CALL_ID.sub(ID, between.partition("}")[2])
        quote = between[:1] if syntax.notation == "python" else syntax.quote
        return _CALL_ID.sub(ID, between.removeprefix(quote).removeprefix(syntax.after_value))

    def _calling(self, arguments: list[Any]) -> str:
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
            for call_id, name, each in zip(_IDS, _NAMES, arguments, strict=False)
        ]
        return self._turn({"content": "", "tool_calls": calls})

    def _turn(self, reply: Message, variables: Any = None) -> str:
        """A reply as the model would write it, and whatever the template adds after it."""
        text = self._after_header_tag(reply, variables)
        return text.removeprefix(_shared_start(self._header_words, text))

    def _after_header_tag(self, reply: Message, variables: Any = None) -> str:
        text = self._prompt(reply, variables).rpartition(_QUESTION)[2]
        return text.partition(self._header_tag)[2] if self._header_tag else text

    def _prompt(self, reply: Message | None, variables: Any = None) -> str:
        """For a question and its reply. It is empty if the template refuses them."""
        messages: list[Message] = [{"role": "user", "content": _QUESTION}]
        messages += [{"role": "assistant"} | reply] if reply else []
        with contextlib.suppress(InvalidRequestError):
            return self._render(messages, PROBE_TOOLS, variables or {}, not reply)
        return ""

    def _own_text(self, start: str, thought: Thought | None) -> str:
        """The start of a turn, without an empty thought."""
        if thought:
            empty = rf"\s*(?:{pattern(thought.opening)})?\s*(?:{pattern(thought.closing)})?"
            start = re.sub(empty, "", start, count=1)
        return start.lstrip()

    def _without_ending(self, text: str) -> str:
        shared = re.search(_TAG, _shared_end(text, self._ending))
        ends = [*self._eos_texts, *([shared[0]] if shared else [])]
        end = min((text.index(each) for each in ends if each in text), default=len(text))
        return text[:end].rstrip()

    def _marker(self, before: str) -> str:
        """The first tag before a name, unless an ordinary reply has that tag too."""
        first = re.match(rf"{_TAG}|<\w+=", before)
        return "" if not first else before if first[0] in self._plain else first[0]


def _json_arguments(text: str) -> tuple[str, str] | None:
    """What stands before and after the arguments, if they are a JSON object."""
    start = text.rfind("{", 0, text.find("probekeya"))
    with contextlib.suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(text, max(start, 0))
        if value == _ARGUMENTS:
            return text[:start], text[end:]
    return None


def _members(text: str, empty: str) -> tuple[str, ArgumentSyntax, str]:
    """The neck, the syntax and the rest. `empty` is the same call with no arguments."""
    sentinels = (str(each) for pair in _ARGUMENTS.items() for each in pair)
    first, before_string, _, before_value, second, _, last = _split(text, *sentinels)
    neck = _shared_start(first, empty)
    before_key, end = first.removeprefix(neck), empty.removeprefix(neck).lstrip()
    after_string = last.removesuffix(end)
    quote = before_string.removeprefix(before_value) if before_value in before_string else ""
    after_value = after_string.removeprefix(quote)
    if not (last.endswith(end) and second.startswith(after_value) and second.endswith(before_key)):
        raise ValueError("The members are not framed alike.")
    between = second.removeprefix(after_value).removesuffix(before_key)
    syntax = ArgumentSyntax("python", before_key, before_value, after_value, between)
    if not quote and not (after_value.strip() and before_value.strip()):
        raise ValueError("Nothing marks the ends of a string.")
    if not quote:
        typed = "" if before_string == before_value else before_string
        syntax = replace(syntax, notation="tags", before_string=typed)
    elif quote not in "\"'":
        syntax = replace(syntax, notation="quoted", quote=quote)
    return neck, syntax, end


def _covers(known: CallFormat, learned: CallFormat) -> bool:
    """Whether a known format has the learned one among its spellings."""
    frames = (
        (pattern(known.opening + known.head), learned.opening + learned.head),
        (pattern(known.neck), learned.neck),
        # Some templates forget the closing.
        (f"{pattern(known.tail)}(?:{pattern(known.closing)})?", learned.tail + learned.closing),
    )
    return known.arguments == learned.arguments and all(
        re.fullmatch(own, other.replace(ID, "0")) for own, other in frames
    )


def _is_named(thought: Thought | None, source: str) -> bool:
    if thought is None:
        return False
    return thought.opening in source or (thought.closing in source and "/" in thought.closing)


def _split(text: str, *sentinels: str) -> list[str]:
    pieces = []
    for sentinel in sentinels:
        piece, text = text.split(sentinel, 1)
        pieces.append(piece)
    return [*pieces, text]


def _shared_start(first: str, second: str) -> str:
    return "".join(_shared(_ATOM.findall(first), _ATOM.findall(second)))


def _shared_end(first: str, second: str) -> str:
    return "".join(_shared(_ATOM.findall(first)[::-1], _ATOM.findall(second)[::-1])[::-1])


def _shared(first: Sequence[str], second: Sequence[str]) -> list[str]:
    pairs = zip(first, second, strict=False)
    return [atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
