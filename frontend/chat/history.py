"""From a conversation to a prompt's text, with nothing lost, whatever the model's template takes.

A conversation that the template takes as it is gives transformers' prompt. For any other, messages
and tools are first put in a shape that the template is known to take. That shape depends on the
template and on no text, so a longer conversation begins as the shorter one did, and rendering
commutes with the escaping of control tokens.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from engine_core.frontend.chat.conversation import Message
from engine_core.frontend.chat.history_probe import drops_role, probe
from engine_core.frontend.chat.history_shape import CallWriter, with_thought_in_text
from engine_core.frontend.chat.history_writer import HistoryWriter
from engine_core.frontend.chat.template import ChatTemplate
from engine_core.frontend.chat.tool_schemas import ToolFitter
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError

_USUAL_ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})
_MAX_OTHER_ROLES = 64  # the template is asked about each


class HistoryRenderer:
    """Any thread may use it. The template is probed when it is first needed."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any]) -> None:
        """`variables` are those that a chat has by default."""
        self._template, self._variables = template, variables
        self._writer = functools.cache(functools.partial(probe, template, variables))
        self._fitter = ToolFitter(self._render_tool)

    @property
    def shows_tools(self) -> bool:
        """Whether the template itself lists the tools."""
        return self._writer(True).slot is not None

    @property
    def shows_calls(self) -> bool:
        """Whether the template itself writes past calls."""
        return self._writer(True).shape.calls

    def render(
        self,
        messages: list[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any] | None,
        add_generation_prompt: bool,
        continue_final_message: bool,
        write_calls: CallWriter,
        thought_tags: tuple[str, str] | None = None,
    ) -> str:
        """`messages` come from `with_parsed_calls`, and `variables` include the default ones.

        `write_calls` spells calls in the model's format. It gets those that the template would
        lose, and an example if the template lists no tools. Their arguments are always an object.
        A past thought that the template would not read goes into the text, between `thought_tags`.
        """
        self._template.check(bool(tools), variables)
        writer = self._writer(bool(tools))
        if thought_tags and not writer.shape.thoughts:
            messages = [with_thought_in_text(each, *thought_tags) for each in messages]
        if tools and writer.slot:
            tools = list(map(self._fitter.fit, tools))
        messages = self._with_shown_roles(messages, writer)
        given = messages, tools or (), variables or {}, write_calls
        ending = add_generation_prompt, continue_final_message
        try:
            return writer.write(*given, *ending)
        except InvalidRequestError:
            with contextlib.suppress(InvalidRequestError):
                return _plainest(writer).write(*given, *ending)
            raise

    def _with_shown_roles(self, messages: list[Message], writer: HistoryWriter) -> list[Message]:
        """A message whose role the template would pass over becomes the user's."""
        others = {message["role"] for message in messages} - _USUAL_ROLES
        if len(others) > _MAX_OTHER_ROLES:
            limit = f"limited to {_MAX_OTHER_ROLES} different roles beside the usual ones"
            checks.refuse("messages", limit, len(others))
        dropped = {role for role in others if drops_role(writer, self._variables, role)}
        return [each | {"role": "user"} if each["role"] in dropped else each for each in messages]

    def _render_tool(self, tool: Mapping[str, Any]) -> str:
        question = [{"role": "user", "content": "Hi"}]
        try:
            return self._writer(True).write(question, [tool], self._variables, str)
        except InvalidRequestError:
            return ""


def _plainest(writer: HistoryWriter) -> HistoryWriter:
    """For a conversation that the template refuses by a rule which no probe has met: nothing but
    text, from a user and an assistant in turn."""
    shape = replace(
        writer.shape,
        developer=False,
        several_systems="merged",
        later_system="user",
        later_developer="user",
        repeats_user=False,
        repeats_assistant=False,
        user_first=True,
        needs_user=True,
        calls=False,
        several_calls=True,
        results=False,
    )
    return replace(writer, shape=shape)
