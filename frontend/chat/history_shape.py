"""Puts a conversation's messages in the shape that a template takes.

Each step leaves alone what the template takes as it is. No step drops a text or changes the order
of images, and none looks into a text, so reshaping commutes with escaping. Each takes linear time.
"""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count, groupby
from typing import Any, Literal

from engine_core.frontend.chat.conversation import Message

Content = str | list[Message]
CallWriter = Callable[[list[Message]], str]
TextPlace = Literal["beside", "spliced", "apart", "written"]

INSTRUCTING = ("system", "developer")
THOUGHT_PART = "a part of the content"

_THOUGHT = "reasoning_content"
_THOUGHT_KEYS = (_THOUGHT, "thinking", "reasoning")
_ANSWERS = "the call that it answers"  # a result's key, which no template gets to see


@dataclass(frozen=True, slots=True)
class Shape:
    """What a template takes. The defaults change nothing."""

    # Where the opening instructions go: in their own message, there only if the user spoke last
    # (and otherwise in the user's last message), or in the user's first message.
    system: Literal["own", "last", "first"] = "own"
    developer: bool = True  # whether it has a meaning for that role
    several_systems: Literal["kept", "as system", "merged"] = "kept"
    later_system: str = "system"  # the role that they take in mid-conversation
    later_developer: str = "developer"

    assistant: bool = True  # whether it can write an assistant's message that has no calls
    repeats_user: bool = True
    repeats_assistant: bool = True
    assistant_after_call: bool = False  # an exception, where it takes no two in a row
    user_after_call: bool = True
    user_first: bool = False  # the assistant may not speak first
    needs_user: bool = False  # it refuses a conversation in which the user has not spoken
    empty_user: str = ""  # what stands for a message with no text
    empty_assistant: str = ""
    empty_result: str = ""
    imageless: frozenset[str] = frozenset()  # the roles whose images it would lose
    thoughts: bool = True  # whether it reads them from any key
    thought_key: str = _THOUGHT

    calls: bool = True
    several_calls: bool = True
    flat_calls: bool = False  # it reads `call.name`, and not `call.function.name`
    null_content: bool = False  # a message with only calls must have None as its content
    arguments: Literal["object", "json", "object of strings"] = "object"
    raw_arguments: bool = True  # it shows arguments that are not a JSON object
    ids: Literal["given", "unique", "nine", "numbered", "numbered in message"] = "given"
    # The text of a message with calls stays beside them, is spliced into the prompt before
    # `call_opening`, becomes a message of its own, or has the calls written into it.
    text: TextPlace = "beside"
    answered_text: TextPlace = "beside"  # the same, once the assistant has given its answer
    call_opening: str = ""
    thought_with_text: bool = True  # a message with calls may have both
    results: bool = True
    stray_results: bool = True  # those that do not follow a call


def reshape(messages: list[Message], shape: Shape, write_calls: CallWriter) -> list[Message]:
    """The messages themselves are not changed."""
    messages = _identify_calls(list(map(_normal, messages)), shape)
    messages = _place_instructions(list(_move_images(messages, shape)), shape)
    if shape.calls and not shape.repeats_assistant:
        messages = _merge(messages, "assistant", shape.assistant_after_call)
    messages = list(_spell_results(messages, shape))
    if not shape.several_calls:
        messages = list(_one_call_each(messages))
    messages = list(_place_calls(messages, shape, write_calls))
    if not shape.assistant:
        messages = list(map(_quoted, messages))
    if not shape.calls and not shape.repeats_assistant:
        messages = _merge(messages, "assistant")
    if not shape.repeats_user:
        messages = _merge(messages, "user")
    return [_finished(message, shape) for message in _add_turns(messages, shape)]


def with_thought_in_text(message: Message, opening: str, closing: str) -> Message:
    """As the model wrote it. The template then decides whether an old thought stays."""
    message = _normal(message)
    if message["role"] != "assistant" or not (thought := _thought(message)):
        return message
    del message[_THOUGHT]
    return message | {"content": joined([opening + thought + closing, message["content"]], "")}


def joined(contents: Iterable[Content], separator: str = "\n\n") -> Content:
    """Of those that are not empty."""
    parts: list[Message] = []
    for content in filter(None, contents):
        if parts:
            parts += _parts(separator)
        parts += _parts(content)
    fused: list[Message] = []
    for is_text, group in groupby(parts, lambda part: part["type"] == "text"):
        run = list(group)
        fused += _parts("".join(part["text"] for part in run)) if is_text else run
    return fused if any(part["type"] != "text" for part in fused) else _text(fused)


def _parts(content: Content) -> list[Message]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return content


def _text(content: Content) -> str:
    return "\n".join(part["text"] for part in _parts(content) if part["type"] == "text")


def _normal(message: Message) -> Message:
    """A copy, with its thought under one key and its calls in OpenAI's form."""
    copy = dict(message)
    thoughts = [copy.pop(key) for key in _THOUGHT_KEYS if isinstance(copy.get(key), str)]
    if thoughts:
        copy[_THOUGHT] = next(filter(None, thoughts), "")
    if "tool_calls" in copy:
        copy["tool_calls"] = list(map(_normal_call, copy["tool_calls"]))
    return copy


def _normal_call(call: Message) -> Message:
    if "function" in call:
        return call | {"type": call.get("type") or "function"}
    function = dict(call)
    outer = {key: function.pop(key) for key in ("id", "type") if key in function}
    return _normal_call(outer | {"function": function})


def _calls(message: Message) -> list[Message]:
    return message.get("tool_calls", []) if message["role"] == "assistant" else []


def _identify_calls(messages: list[Message], shape: Shape) -> list[Message]:
    """Give each result the name of its call, and both an id that the template takes."""
    _link_results(messages)
    numbers, used = count(), set[str]()

    def new_id(given: object, name: object, place: int) -> str:
        number = next(numbers)
        if shape.ids in ("numbered", "numbered in message"):
            return f"functions.{name}:{number if shape.ids == 'numbered' else place}"
        if not isinstance(given, str) or not (
            len(given) == 9 and given.isalnum() if shape.ids == "nine" else given not in used
        ):
            # From its number, since escaping may change the id that it came with.
            given = hashlib.sha256(b"%d" % number).hexdigest()[:9]
        used.add(given)
        return given

    for message in messages:
        call = message.get(_ANSWERS)
        if call and "name" in call["function"]:
            message.setdefault("name", call["function"]["name"])
        if shape.ids == "given":
            continue
        for place, each in enumerate(_calls(message)):
            each["id"] = new_id(each.get("id"), each["function"].get("name"), place)
        if call:
            message["tool_call_id"] = call["id"]
        elif message["role"] == "tool":
            message["tool_call_id"] = new_id(message.get("tool_call_id"), message.get("name"), 0)
    return messages


def _link_results(messages: list[Message]) -> None:
    """A result answers the call with its id, or else the first recent call without a result.
    Clients repeat ids, from turn to turn and even within a message."""
    latest: dict[str, Message] = {}
    waiting: defaultdict[str | None, deque[Message]] = defaultdict(deque)  # under None, all
    answered: set[int] = set()
    calling = False
    for message in messages:
        message.pop(_ANSWERS, None)
        if _calls(message) and not calling:
            waiting.clear()
        calling = bool(_calls(message))
        for call in _calls(message):
            waiting[None].append(call)
            if call.get("id"):
                latest[str(call["id"])] = call
                waiting[str(call["id"])].append(call)
        if message["role"] == "tool":
            key = str(message.get("tool_call_id", ""))
            queue = waiting[key if key in latest else None]
            while queue and id(queue[0]) in answered:
                queue.popleft()
            if found := queue[0] if queue else latest.get(key):
                message[_ANSWERS] = found
                answered.add(id(found))


def _move_images(messages: list[Message], shape: Shape) -> Iterator[Message]:
    """An image that would be lost goes into a user's message, after the results if among them."""
    held: list[Message] = []
    for index, message in enumerate(messages):
        content = message["content"]
        loses = message["role"] in shape.imageless or (_calls(message) and shape.text != "beside")
        if isinstance(content, list) and (held or loses):
            held += (part for part in content if part["type"] != "text")
            message["content"] = _text(content)
        yield message
        if held and (index + 1 == len(messages) or messages[index + 1]["role"] != "tool"):
            yield {"role": "user", "content": held}
            held = []


def _place_instructions(messages: list[Message], shape: Shape) -> list[Message]:
    """Later ones stay where they are: at the front they would change the whole prompt."""
    start = _count_instructions(messages)
    leading, rest = messages[:start], messages[start:]
    roles = {"system": shape.later_system, "developer": shape.later_developer}
    for message in rest:
        message["role"] = roles.get(message["role"], message["role"])
    if not shape.developer or (start > 1 and shape.several_systems != "kept"):
        leading = [message | {"role": "system"} for message in leading]
    if shape.several_systems == "merged":
        leading = _merge(leading, "system")
    users = [message for message in rest if message["role"] == "user"]
    ends_with_user = bool(rest) and rest[-1]["role"] == "user"
    if not leading or shape.system == "own" or (shape.system == "last" and ends_with_user):
        return leading + rest
    if shape.system == "last" and users:
        host = users[-1]
    elif rest and rest[0]["role"] == "user":
        host = rest[0]
    else:
        rest.insert(0, host := {"role": "user", "content": ""})
    host["content"] = joined(message["content"] for message in [*leading, host])
    return rest


def _count_instructions(messages: list[Message]) -> int:
    others = (index for index, each in enumerate(messages) if each["role"] not in INSTRUCTING)
    return next(others, len(messages))


def _merge(messages: list[Message], role: str, calls_end_it: bool = False) -> list[Message]:
    """Make one message of each run that has this role."""
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last["role"] == message["role"] == role and not (calls_end_it and _calls(last)):
            runs[-1].append(message)
        else:
            runs.append([message])
    merged: list[Message] = []
    for run in runs:
        if len(run) == 1:
            merged += run
            continue
        one = run[0] | {"content": joined(message["content"] for message in run)}
        if thought := joined(_thought(message) for message in run):
            one[_THOUGHT] = thought
        if calls := [call for message in run for call in _calls(message)]:
            one["tool_calls"] = calls
        merged.append(one)
    return merged


def _thought(message: Message) -> str:
    return thought if isinstance(thought := message.get(_THOUGHT), str) else ""


def _spell_results(messages: list[Message], shape: Shape) -> Iterator[Message]:
    """One that the template would lose becomes the user's, in the Hermes format."""
    follows_call = False
    for message in messages:
        if message["role"] != "tool":
            follows_call = bool(_calls(message))
        elif not shape.results or not (follows_call or shape.stray_results):
            content = joined(["<tool_response>\n", message["content"], "\n</tool_response>"], "")
            message = {"role": "user", "content": content}
        yield message


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call in a message of its own, followed by its result."""
    for _, group in groupby(messages, lambda each: bool(_calls(each)) or each["role"] == "tool"):
        run = list(group)
        results: dict[int, list[Message]] = {id(call): [] for each in run for call in _calls(each)}
        for message in run:
            results.get(id(message.get(_ANSWERS)), []).append(message)
        for message in run:
            if not _calls(message) and id(message.get(_ANSWERS)) not in results:
                yield message
            for place, call in enumerate(_calls(message)):
                rest = {"role": "assistant", "content": ""} if place else message
                yield rest | {"tool_calls": [call]}
                yield from results[id(call)]


def _place_calls(
    messages: list[Message], shape: Shape, write_calls: CallWriter
) -> Iterator[Message]:
    answers = (i for i, m in enumerate(messages) if m["role"] == "assistant" and not _calls(m))
    last_answer = max(answers, default=-1)
    for index, message in enumerate(messages):
        calls, content = _calls(message), message["content"]
        place = shape.answered_text if index < last_answer else shape.text
        if not calls:
            yield message
        elif not shape.calls or (content and place == "written"):
            del message["tool_calls"]
            written = write_calls([_with_arguments(call, _object) for call in calls])
            ends_line = isinstance(content, str) and content.endswith("\n")
            yield message | {"content": joined([content, written], "" if ends_line else "\n")}
        elif content and place == "apart":
            yield {"role": "assistant", "content": content}
            yield message | {"content": ""}
        elif content and _thought(message) and not shape.thought_with_text:
            yield message | {"content": joined([message.pop(_THOUGHT), content])}
        else:
            yield message


def _quoted(message: Message) -> Message:
    if message["role"] != "assistant" or _calls(message):
        return message
    return {"role": "user", "content": joined(["You said:", message["content"]], "\n")}


def _add_turns(messages: list[Message], shape: Shape) -> Iterator[Message]:
    """Empty ones, where the template insists that somebody has spoken."""
    start = _count_instructions(messages)
    yield from messages[:start]
    roles = [message["role"] for message in messages[start:]]
    if (shape.user_first and roles and roles[0] != "user") or (
        shape.needs_user and "user" not in roles
    ):
        yield {"role": "user", "content": ""}
    calling = False
    for message in messages[start:]:
        if calling and message["role"] == "user" and not shape.user_after_call:
            yield {"role": "assistant", "content": ""}
        calling = message["role"] == "tool" or bool(_calls(message))
        yield message


def _finished(message: Message, shape: Shape) -> Message:
    message.pop(_ANSWERS, None)
    if thought := _thought(message):
        if shape.thought_key != THOUGHT_PART:
            message[shape.thought_key] = thought
        elif message["role"] == "assistant":
            part = {"type": "thinking", "thinking": thought}
            message["content"] = [part, *_parts(message["content"])]
    if calls := _calls(message):
        message["tool_calls"] = [_finished_call(call, shape) for call in calls]
        if shape.null_content and not message["content"]:
            message["content"] = None
    elif not message["content"]:
        empty = {
            "user": shape.empty_user,
            "assistant": shape.empty_assistant,
            "tool": shape.empty_result,
        }
        message["content"] = empty.get(message["role"], "")
    return message


def _finished_call(call: Message, shape: Shape) -> Message:
    def convert(arguments: Any) -> Any:
        if not isinstance(arguments, dict) and shape.raw_arguments:
            return _json(arguments)
        if shape.arguments == "object of strings":
            return {key: _json(value) for key, value in _object(arguments).items()}
        return _json(_object(arguments)) if shape.arguments == "json" else _object(arguments)

    call = _with_arguments(call, convert)
    return call | call["function"] if shape.flat_calls else call


def _with_arguments(call: Message, convert: Callable[[Any], Any]) -> Message:
    function = call["function"]
    return call | {"function": function | {"arguments": convert(function.get("arguments", {}))}}


def _object(arguments: Any) -> dict[str, Any]:
    """Arguments that a model cut short, or wrote wrongly, come back like any others."""
    return arguments if isinstance(arguments, dict) else {"arguments": arguments}


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
