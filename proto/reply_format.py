"""How a model marks its thought and its tool calls. From this one description a frontend reads a
reply, and a core holds the reply to a grammar.

A run of calls is laid out like this, shown with Mistral's list of JSON objects:

    opening         head         name  neck                arguments  tail  separator  ...  closing
    [TOOL_CALLS][   {"name": "   f     ", "arguments":     {"x": 1}   }     ,               ]

The texts around the name and the arguments are *frames*. In a frame, `«a»` is an optional `a`, `§`
is a call's id, and the amount of whitespace is free.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from engine_core.proto import checks, limits

ID = "§"

WRITTEN_SPACE = r"[ \t\r\n]{0,4}"
"""What a grammar allows between the parts of a frame. Unbounded, a model might never leave it."""

SPACE = r"[ \t\r\n]{0,256}+"
"""What a reader passes over there: more than several of those in a row."""

MENTIONED_AFTER = " `'\"("
"""After one of these a marker is being talked about, unless a whole call to a tool follows."""

Frame = Annotated[str, Meta(max_length=256)]

_OPTIONAL = re.compile("«[^«»]*»")
_MAX_CHOICES = 4  # in one frame, so that matching it cannot take long
_FRAME_PARTS = re.compile(
    r"""(?P<word_break>(?<=[\w"])[ ](?=\w)|(?<=\w)[ ]\Z)
    |\s+|(?<=[>\]}{\[])(?=[<\[{"«])|(?<=")(?=:)  # where there may be any whitespace
    |(?P<key>"(?:arguments|parameters)")|(?P<sign>.)""",
    re.DOTALL | re.VERBOSE,
)
_SIGNS = {"«": "(?:", "»": ")?", ID: "[0-9A-Za-z_.-]{1,40}", "/": r"\/"}


class _Part(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Thought(_Part, frozen=True):
    opening: Frame
    closing: Frame
    gap: Frame = "\n\n"  # between the closing and what follows


class ArgumentSyntax(_Part, frozen=True):
    """One JSON object, or members that are each `before_key`, a key, and a framed value.

    json      {"city": "Oslo", "days": [1, 2]}
    tags      <parameter=city>Oslo</parameter><parameter=days>[1, 2]</parameter>
    python    city="Oslo", days=[1, 2]
    quoted    city:<|"|>Oslo<|"|>,days:[1,2]
    """

    notation: Literal["json", "tags", "python", "quoted"] = "json"
    before_key: Frame = ""
    before_value: Frame = ""
    after_value: Frame = ""
    between: Frame = ""
    before_string: Frame = ""  # with tags, if it differs from `before_value`
    quote: Frame = ""


class CallFormat(_Part, frozen=True, kw_only=True):
    opening: Frame = ""
    head: Frame
    neck: Frame
    arguments: ArgumentSyntax = ArgumentSyntax()
    tail: Frame = ""
    separator: Frame = "\n"
    closing: Frame = ""
    # The start of `opening + head` that can only mean a call. A format that has none is read
    # only where the answer begins, and only with the name of a tool.
    marker: Frame = ""

    def spelled(self, name: str) -> str:
        """A tool's name as it stands in a call."""
        return json.dumps(name, ensure_ascii=False)[1:-1] if self.head.endswith('"') else name

    def name_of(self, spelled: str) -> str:
        with contextlib.suppress(ValueError):
            return str(json.loads(f'"{spelled}"')) if self.head.endswith('"') else spelled
        return spelled


class ReplyFormat(_Part, frozen=True):
    calls: Annotated[tuple[CallFormat, ...], Meta(max_length=8)] = ()  # each way to write them
    thought: Thought | None = None
    answer_opening: Frame = ""  # what a model writes before its text
    markup: Annotated[tuple[Frame, ...], Meta(max_length=8)] = ()  # never text, wherever it stands

    def __post_init__(self) -> None:
        for frame in (*self.frames(), *(each.opening + each.head for each in self.calls)):
            if {"«", "»"} & set(_OPTIONAL.sub("", frame)) or _choices(frame) > _MAX_CHOICES:
                checks.refuse("turn", f"of frames with {_MAX_CHOICES} plain choices at most", frame)
        needed = [*self.markup]
        if self.thought:
            needed += self.thought.opening, self.thought.closing
        if not all(plain(frame).strip() for frame in needed):
            checks.refuse("turn", "given text for its thought's ends and its markup", needed)

    def frames(self) -> Iterator[str]:
        parts = [self, self.thought, *self.calls, *(each.arguments for each in self.calls)]
        yield from self.markup
        for part in filter(None, parts):
            yield from (each for each in msgspec.structs.astuple(part) if isinstance(each, str))


class ToolSchema(_Part, frozen=True):
    name: str
    parameters: str  # a JSON schema
    strict: bool = False


class Turn(_Part, frozen=True):
    """What a core must know of a chat to keep its reply well formed."""

    format: ReplyFormat
    tools: tuple[ToolSchema, ...] = ()  # those that may be called
    must_call: bool = False
    several_calls: bool = True
    # The start of the reply, which the prompt has already written.
    lead: Annotated[str, Meta(max_length=limits.MAX_LEAD_CHARS)] = ""
    marker_token_ids: tuple[int, ...] = ()  # added tokens that stand for their text in frames

    def __post_init__(self) -> None:
        if len(self.tools) > limits.MAX_TOOLS:
            checks.refuse("tools", f"at most {limits.MAX_TOOLS}", len(self.tools))
        for tool in self.tools:
            checks.phrase("tools", tool.name)
        if (size := sum(len(tool.parameters) for tool in self.tools)) > limits.MAX_TOOLS_CHARS:
            checks.refuse("tools", f"at most {limits.MAX_TOOLS_CHARS} characters of schemas", size)
        if len(self.marker_token_ids) > limits.MAX_MARKER_TOKENS:
            checks.refuse("turn", f"of {limits.MAX_MARKER_TOKENS} marker tokens at most", self)
        if (self.tools and not self.format.calls) or (self.must_call and not self.tools):
            checks.refuse("turn", "given both tools and a format to make calls", self.format)


def pattern(frame: str, space: str = SPACE) -> str:
    """A regex for a frame. With `WRITTEN_SPACE`, llguidance can read it too."""

    def translate(found: re.Match[str]) -> str:
        if found["key"]:  # models mix the two up
            return '"(?:arguments|parameters)"'
        if sign := found["sign"]:
            return _SIGNS.get(sign, re.escape(sign))
        return "[ ]" if found["word_break"] else space * (1 + len(found[0]) // 4)

    return _FRAME_PARTS.sub(translate, frame)


def before_text(frame: str, space: str = SPACE) -> str:
    """As `pattern`, for a frame that raw text follows. It takes no more than its own whitespace."""
    own = frame[len(frame.rstrip()) :]
    return pattern(frame.rstrip(), space) + "".join(rf"\x{ord(char):02x}?" for char in own)


def plain(frame: str, call_id: str = "0") -> str:
    """The shortest way to write a frame."""
    return _OPTIONAL.sub("", frame).replace(ID, call_id)


def _choices(frame: str) -> int:
    return frame.count("«") + 2 * frame.count(ID)
