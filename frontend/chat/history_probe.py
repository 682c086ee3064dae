"""Learns what a template takes, by rendering small conversations in which every text is a sentinel.

For each habit the choices are tried in turn, beginning with the one that changes nothing. The first
that brings every sentinel to the prompt, in order, is kept. The template's source is never read.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from engine_core.frontend.chat.conversation import Message
from engine_core.frontend.chat.history_shape import THOUGHT_PART, Shape
from engine_core.frontend.chat.history_writer import HistoryWriter, ToolSlot
from engine_core.frontend.chat.template import ChatTemplate
from engine_core.proto.errors import InvalidRequestError

Choice = dict[str, Any]

_PARAMETER = {"type": "string", "description": "A key."}
_TOOL = {
    "type": "function",
    "function": {
        "name": "zqtool",
        "description": "zqpurpose",
        "parameters": {"type": "object", "properties": {"key": _PARAMETER}, "required": ["key"]},
    },
}
_SLOTS = [
    ToolSlot(),
    ToolSlot(form="functions"),
    ToolSlot(place="variable with system"),
    *(
        ToolSlot(name, "variable", form)
        for name in ("functions", "available_tools", "custom_tools", "xml_tools", "tools_json")
        for form in ("definitions", "functions", "json")
    ),
    *(
        ToolSlot(name, "system", form)
        for name in ("tools", "functions")
        for form in ("definitions", "functions", "json")
    ),
]
_CALL_FORMS: list[Choice] = [
    {"arguments": arguments, **more}
    for more in ({}, {"null_content": True}, {"flat_calls": True}, {"ids": "numbered"})
    for arguments in ("object", "json", "object of strings")
]
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan", THOUGHT_PART)
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "r": "tool"}
_NO_ROLE = "zqrole"


def probe(template: ChatTemplate, variables: Mapping[str, Any], with_tools: bool) -> HistoryWriter:
    """A template may treat messages otherwise when it has tools, or be another one altogether."""
    asking = _Probe(HistoryWriter(template), variables, [_TOOL])
    asking.find_tool_slot()
    asking.tools = [_TOOL] if with_tools else []
    asking.learn_turns()
    asking.learn_opening_instructions()
    asking.learn_calls()
    asking.learn_results()
    asking.learn_thoughts()
    if asking.shape.calls:
        asking.learn_text_beside_calls()
    asking.learn_later_instructions()
    asking.learn_images()
    return asking.writer


def drops_role(writer: HistoryWriter, variables: Mapping[str, Any], role: str) -> bool:
    """Whether a message with an unusual role vanishes without an error."""
    asking, message = _Probe(writer, variables, []), {"role": role, "content": "zqother"}
    first, later = [message, *_script("u")[0]], [*_script("u a")[0], message]
    texts = [asking.render(messages) for messages in (first, later)]
    return any(texts) and not any("zqother" in text for text in texts)


def _script(script: str) -> tuple[list[Message], list[str]]:
    """A conversation and its sentinels, from a word for each message.

    `s`, `d`, `u`, `a` and `r` have the roles system, developer, user, assistant and tool, and are
    empty if `-` follows. Any other word is an assistant's message, with a thought for `h`, a text
    for `t`, and a call for each `c`. Results answer the calls in order.
    """
    messages: list[Message] = []
    sentinels: list[str] = []
    unanswered: list[str] = []

    def sentinel() -> str:
        sentinels.append(f"zq{len(sentinels):02}qz")
        return sentinels[-1]

    for word in script.split():
        message: Message = {"role": _ROLES.get(word[0], "assistant")}
        if "h" in word:
            message["reasoning_content"] = "zqthought"
        message["content"] = sentinel() if word in _ROLES or "t" in word else ""
        for _ in range(word.count("c")):
            unanswered.append(f"zqcall{len(sentinels):03}")
            function = {"name": sentinel(), "arguments": {"key": sentinel(), "count": 2}}
            call = {"id": unanswered[-1], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        if word[0] == "r":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "zqcall999"
        messages.append(message)
    return messages, sentinels


def _in_order(text: str, sentinels: list[str]) -> bool:
    places = [text.find(sentinel) for sentinel in sentinels]
    return bool(text) and -1 not in places and places == sorted(places)


def _write_calls(calls: list[Message]) -> str:
    return json.dumps([call["function"] for call in calls])


class _Probe:
    def __init__(
        self, writer: HistoryWriter, variables: Mapping[str, Any], tools: list[Message]
    ) -> None:
        self.writer, self.tools, self._variables = writer, tools, variables

    @property
    def shape(self) -> Shape:
        return self.writer.shape

    def render(self, messages: list[Message]) -> str:
        """Empty if the template refuses."""
        answers = messages[-1]["role"] != "assistant"
        try:
            return self.writer.write(messages, self.tools, self._variables, _write_calls, answers)
        except InvalidRequestError:
            return ""

    def text(self, script: str) -> str:
        return self.render(_script(script)[0])

    def shows(self, *scripts: str) -> bool:
        return all(self._shows(*_script(script)) for script in scripts)

    def _shows(self, messages: list[Message], sentinels: list[str]) -> bool:
        text = self.render(messages)
        return _in_order(text, sentinels) and (not self.tools or "zqtool" in text)

    def set(self, **habits: Any) -> None:
        self.writer = replace(self.writer, shape=replace(self.shape, **habits))

    def choose(self, choices: Iterable[Choice], works: Callable[[], bool]) -> bool:
        """Keep the first choice that works. If none does, nothing changes."""
        before = self.writer
        for choice in choices:
            self.set(**choice)
            if works():
                return True
            self.writer = before
        return False

    def learn(self, habit: str, values: Iterable[Any], *scripts: str) -> bool:
        return self.choose(({habit: value} for value in values), lambda: self.shows(*scripts))

    def find_tool_slot(self) -> None:
        def lists_tools(script: str) -> bool:
            text = self.text(script)
            return "zqtool" in text and "zqpurpose" in text and '\\"zqtool' not in text

        partial = None  # one that works only without a system message
        for slot in _SLOTS:
            self.writer = replace(self.writer, slot=slot)
            if lists_tools("u"):
                if lists_tools("s u") or not self.text("s u"):
                    return
                partial = partial or slot
        self.writer = replace(self.writer, slot=partial)

    def learn_turns(self) -> None:
        self.learn("assistant", (True, False), "u a u")
        self.learn("empty_user", ("", " ", "."), "u- a u")
        self.learn("empty_assistant", ("", " ", "."), "u a- u")
        self.learn("repeats_user", (True, False), "u u", "u a u u")
        self.learn("repeats_assistant", (True, False), "u a a u")

    def learn_opening_instructions(self) -> None:
        if not self.shows("s u"):
            self.learn("system", ("first",), "s u")
        elif not self.shows("s u a"):
            self.learn("system", ("last", "first"), "s u a")
        self.set(developer=self.shows("d u") and self._knows_developer())
        several = ("s s u", "s d u", "d s u") if self.shape.developer else ("s s u",)
        self.learn("several_systems", ("kept", "as system", "merged"), *several)

    def _knows_developer(self) -> bool:
        """A template that merely prints the name of any role has no meaning for this one."""
        asking, (first, question) = _Probe(self.writer, self._variables, []), _script("d u")[0]
        printed = asking.render([first | {"role": _NO_ROLE}, question]).lower()
        echoes = printed.replace(_NO_ROLE, "developer") == asking.text("d u").lower()
        return self.shape.system == "own" and not echoes

    def learn_calls(self) -> None:
        messages, sentinels = _script("u c r a u")
        function = messages[1]["tool_calls"][0]["function"]
        arguments = function["arguments"]

        def writes_call() -> bool:
            text = self.render(messages)
            garbled = repr(arguments) in text or json.dumps(json.dumps(arguments)) in text
            return function["name"] in text and arguments["key"] in text and not garbled

        forms = (form | {"results": results} for results in (True, False) for form in _CALL_FORMS)
        if not self.choose(forms, writes_call):
            self.set(calls=False)
            return
        if self.shape.ids == "given":
            self._learn_ids(function["name"], self.render(messages))
        function["arguments"] = f'{{"{arguments["key"]}'
        self.set(raw_arguments=self._shows(messages, sentinels))

    def _learn_ids(self, name: str, text: str) -> None:
        messages, _ = _script("u c r c r a u")
        if f"functions.{name}:0" in text:  # it makes up ids for calls, which results must match
            second = messages[3]["tool_calls"][0]["function"]["name"]
            counts_on = f"functions.{second}:1" in self.render(messages)
            self.set(ids="numbered" if counts_on else "numbered in message")
            return

        def takes_ids(script: str, *ids: str | None) -> bool:
            messages, sentinels = _script(script)
            calls = [call for message in messages for call in message.get("tool_calls", ())]
            results = [message for message in messages if message["role"] == "tool"]
            for call, result, given in zip(calls, results, ids, strict=True):
                del call["id"], result["tool_call_id"]
                if given:
                    call["id"] = result["tool_call_id"] = given
            text = self.render(messages)
            return all(sentinel in text for sentinel in sentinels)

        def takes_any() -> bool:
            repeated = not several or takes_ids("u cc r r cc r r", "a", "b", "b", "a")
            return repeated and takes_ids("u c r", "call_0") and takes_ids("u c r c r", None, None)

        several = self.shows("u cc r r")
        self.choose(({"ids": ids} for ids in ("given", "unique", "nine")), takes_any)

    def learn_results(self) -> None:
        knows_tools = self.shape.calls or self.writer.slot is not None
        # Such a template expects the caller to have marked results, as it does calls.
        passes_for_user = not self.shape.calls and self.text("u c r") == self.text("u c u")
        if not knows_tools or passes_for_user or not self.shows("u c r", "u c r a u"):
            self.set(results=False)
        if not self.shows("u cc r r a u"):
            # Each result then follows its own call, so their order is not the script's.
            messages, sentinels = _script("u cc r r a u")
            self.choose(
                [{"several_calls": False}],
                lambda: all(map(self.render(messages).__contains__, sentinels)),
            )
        self.learn("empty_result", ("", " ", "."), "u c r- a u")
        if not self.shape.repeats_assistant:
            self.learn("assistant_after_call", (True, False), "u c a u", "u c c r r")
        self.learn("user_after_call", (True, False), "u c r u")
        self.learn("stray_results", (True, False), "u a r", "u r a u")
        self.learn("user_first", (False, True), "a u", "c r a u")
        self.learn("needs_user", (False, True), "s", "a")

    def learn_thoughts(self) -> None:
        """Templates drop old thoughts on purpose, so only the newest is looked for."""

        def shows_thought() -> bool:
            texts = map(self.text, ("u hc r", "u ht"))
            # A template that prints a list of parts as it is does not read them.
            return any(
                "zqthought" in text and "thinking': " not in text and 'thinking": ' not in text
                for text in texts
            )

        found = self.choose(({"thought_key": key} for key in _THOUGHT_KEYS), shows_thought)
        self.set(thoughts=found)

    def learn_text_beside_calls(self) -> None:
        opening = self._call_opening()
        self.set(call_opening=opening)

        def keeps_text() -> bool:
            messages, sentinels = _script("u tc r tc r")
            if self.shape.text == "spliced":
                text = self.render(messages)
                return all(sentinels[at] + opening in text for at in (1, 5))
            return self._shows(messages, sentinels)

        # Text before a call of bare JSON would teach the model a reply that cannot be told apart.
        tagged = ("spliced",) if opening.lstrip().startswith(("<", "[")) else ()
        places = ("beside", *tagged, "apart", "written")
        self.choose(({"text": place, "answered_text": place} for place in places), keeps_text)
        self.learn("answered_text", (self.shape.text, "apart", "written"), "u tc r a u")
        self.learn("thought_with_text", (True, False), "u htc r")

    def _call_opening(self) -> str:
        """What comes before a call's name, from the point where an answer's text would begin."""
        header, found, _ = self.text("u a").partition("zq01qz")
        before_name, named, _ = self.text("u c").partition("zq01qz")
        return (
            before_name[len(header) :] if found and named and before_name.startswith(header) else ""
        )

    def learn_later_instructions(self) -> None:
        scripts = ("u a {} u", "u {} a u", "u c r {}")
        self.learn("later_system", ("system", "user"), *(each.format("s") for each in scripts))
        self.set(later_developer=self.shape.later_system)
        if self.shape.developer:
            self.learn("later_developer", ["developer"], *(each.format("d") for each in scripts))

    def learn_images(self) -> None:
        def shows_image(script: str, at: int) -> bool:
            messages, _ = _script(script)
            said = {"type": "text", "text": messages[at]["content"]}
            texts = []
            for content in ([said], [said, {"type": "image"}]):
                messages[at]["content"] = content
                texts.append(self.render(messages))
            dumped = any(each in texts[1] for each in ("'type': 'image'", '"type": "image"'))
            without, with_image = ("".join(text.split()) for text in texts)
            return with_image != without and said["text"] in with_image and not dumped

        if not shows_image("u", 0):
            return
        places = {"system": ("s u", 0), "assistant": ("u a u", 1), "tool": ("u c r", 2)}
        lost = {role for role, place in places.items() if not shows_image(*place)}
        lost |= {"developer"} if "system" in lost else set()
        lost |= set() if self.shape.several_calls else {"tool"}  # results may change places
        self.set(imageless=frozenset(lost))
