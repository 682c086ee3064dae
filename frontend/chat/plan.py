"""The plan for one reply: what the core must hold it to, and how to read it.

A reply is an optional thought, and then text or calls. With a forced call or a `structured_outputs`
it is *constrained*: after its thought it is calls or that shape, and nothing else.
"""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

from msgspec.structs import replace

from engine_core.frontend.chat.conversation import Chat, Tool
from engine_core.frontend.chat.formats import HERMES
from engine_core.frontend.chat.reader import FormatReader
from engine_core.frontend.chat.reply import PlainReader, Reader, Reply, StopTokenReply, StopTokens
from engine_core.frontend.chat.response_template import TemplateReader
from engine_core.frontend.chat.style import ReplyStyle
from engine_core.frontend.pipeline.reading import Reading
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.limits import MAX_LEAD_CHARS
from engine_core.proto.messages import EngineCoreRequest
from engine_core.proto.reply_format import ReplyFormat, ToolSchema, Turn, plain
from engine_core.proto.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_SIGNATURE_KEYWORDS = {"type", "properties", "required", "title", "description", "$schema", "$defs"}


@dataclass(frozen=True, slots=True)
class TurnPlan:
    style: ReplyStyle
    tools: dict[str, Tool]  # those that may be called, by name
    must_call: bool
    several_calls: bool
    may_think: bool
    prompt: str
    lead: str  # what the prompt has written of the reply

    @classmethod
    def of(cls, style: ReplyStyle, chat: Chat, prompt: str, lead: str) -> Self:
        tools: dict[str, Tool] = {}
        for tool in chat.tools if chat.callable_tools is None else chat.callable_tools:
            if tool.name:  # a template may take tools that are no functions
                tools.setdefault(checks.phrase("tools", tool.name), tool)
        if chat.must_call and not tools:
            raise InvalidRequestError("A call is required, but there are no tools.", "tools")
        may_think = chat.reasoning_effort != "none"
        return cls(style, tools, chat.must_call, chat.several_calls, may_think, prompt, lead)

    def apply(self, request: EngineCoreRequest) -> Reading:
        """Write into the request what the core must enforce, and return how to read its reply."""
        params = request.sampling_params
        if self.must_call:  # only its grammar ends the reply
            params.structured_outputs, params.stop_token_ids, params.ignore_eos = None, None, False
        constrained = self.must_call or params.structured_outputs is not None
        form, lead = self._format(constrained)
        if not form.thought:
            params.thinking_token_budget = None
        elif not self.may_think and not params.allowed_token_ids:
            params.thinking_token_budget = 0

        own = None if constrained else self.style.response_template
        looked_for = "\n".join([*form.frames(), own.source if own else ""])
        markers = {at: text for at, text in self.style.markers.items() if text in looked_for}
        if self._needs_core(params, form, constrained):
            request.turn = self._turn(form, lead, tuple(markers))
        elif form.calls:
            self._check_calls_may_be_free()

        new_reader: Callable[[Reply], Reader] = PlainReader
        if own:
            new_reader = partial(TemplateReader, own, self.prompt, [*self.tools.values()])
            lead = ""  # that reader has had the whole prompt
        elif form != ReplyFormat():
            schemas = {name: tool.parameters for name, tool in self.tools.items()}
            new_reader = partial(FormatReader, form, schemas, constrained)
        specials = self.style.special_ids if params.skip_special_tokens else frozenset()
        hidden = [text for token_id, text in markers.items() if token_id in specials]
        stop_tokens = self._take_stop_tokens(params, form)
        kind: Callable[..., Reply] = partial(StopTokenReply, stop_tokens) if stop_tokens else Reply
        new_reply = partial(kind, new_reader, lead, several_calls=self.several_calls, hidden=hidden)
        return Reading(new_reply, markers)

    def _check_calls_may_be_free(self) -> None:
        """A core applies either `allowed_token_ids` or a grammar."""
        if strict := next((tool for tool in self.tools.values() if tool.strict), None):
            raise InvalidRequestError(
                f"The tool {strict.name!r} is strict, but no grammar can hold a call to its schema "
                "beside allowed_token_ids. Leave out one of the two, or set tool_choice to 'none'.",
                "allowed_token_ids",
            )
        _warn_of_free_calls()

    def _take_stop_tokens(self, params: SamplingParams, form: ReplyFormat) -> StopTokens | None:
        """Take from the core those that could stand inside a call, which only a reader can tell.
        With `min_tokens` the core keeps them all, since it must ban them until then."""
        if params.min_tokens or not (form.calls and params.detokenize and params.stop_tokens):
            return None
        style, tokens = self.style, params.stop_tokens
        ids = frozenset(each for each in tokens if each < style.vocab_size)
        ids -= style.special_ids | style.markers.keys()
        params.stop_token_ids = [each for each in tokens if each not in ids]
        starts = [start for each in form.calls if (start := plain(each.marker or each.head))]
        return StopTokens(ids, params.include_stop_str_in_output, starts) if ids else None

    def _format(self, constrained: bool) -> tuple[ReplyFormat, str]:
        """The part of the model's format that this reply can have, and the lead that counts."""
        form, lead = self.style.format, self.lead
        if not self.tools or (self.style.response_template and not constrained):
            form = replace(form, calls=())
        elif not form.calls and constrained:
            form = replace(form, calls=HERMES)  # under a grammar, any model can write these
        elif not form.calls:
            raise InvalidRequestError(
                "This model's way of writing tool calls is not known. Set tool_choice to "
                "'required' or a function, or start the engine with --tool-call-parser.",
                "tool_choice",
            )
        if constrained and lead:  # a grammar starts with the output, whatever the prompt has begun
            if opening := self._open_thought():
                return form, opening
            return replace(form, thought=None, answer_opening=""), ""
        return form, lead

    def _open_thought(self) -> str:
        """The thought's opening, if the lead ends inside it."""
        thought = self.style.format.thought
        if not thought or not self.lead.lstrip().startswith(opening := plain(thought.opening)):
            return ""
        return opening if self.lead.rfind(opening) > self.lead.rfind(plain(thought.closing)) else ""

    def _needs_core(self, params: SamplingParams, form: ReplyFormat, constrained: bool) -> bool:
        if constrained or params.thinking_token_budget is not None:
            return form != ReplyFormat()
        return bool(form.calls) and not params.allowed_token_ids

    def _turn(self, form: ReplyFormat, lead: str, marker_ids: tuple[int, ...]) -> Turn:
        if len(lead) > MAX_LEAD_CHARS:
            lead = self._open_thought() + lead[-MAX_LEAD_CHARS // 2 :]
        tools = tuple(map(_schema, self.tools.values())) if form.calls else ()
        return Turn(form, tools, self.must_call, self.several_calls, lead, marker_ids)


@cache
def _warn_of_free_calls() -> None:
    logger.warning("A request has allowed_token_ids, so its tool calls have no grammar.")


def _schema(tool: Tool) -> ToolSchema:
    given = tool.parameters if isinstance(tool.parameters, dict) else None
    schema: dict[str, Any] = {"type": "object"} | (given or {"properties": {}})
    if _is_signature(schema):  # a parameter that the model makes up would break the function
        schema["additionalProperties"] = False
    try:
        return ToolSchema(tool.name, json.dumps(schema, ensure_ascii=False), tool.strict)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{tool.name}'s schema is not JSON: {error}.", "tools") from None


def _is_signature(schema: dict[str, Any]) -> bool:
    """Whether it lists its parameters, and says nothing of others."""
    properties, required = schema.get("properties"), schema.get("required") or []
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    is_listed = all(isinstance(name, str) and name in properties for name in required)
    return is_listed and schema.keys() <= _SIGNATURE_KEYWORDS
