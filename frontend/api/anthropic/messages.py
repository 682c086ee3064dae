"""/v1/messages and /v1/messages/count_tokens: from a reply's parts to content blocks, whole or as
events, and errors in Anthropic's shape."""

import contextlib
from functools import partial
from typing import Any

import msgspec

from engine_core.frontend.api.anthropic.conversation import read_chat, signature
from engine_core.frontend.api.anthropic.requests import (
    OWN_SAMPLING_FIELDS,
    MessagesPrompt,
    MessagesRequest,
    read_request,
)
from engine_core.frontend.api.dialect import Job, Step
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body, read_sampling
from engine_core.frontend.api.generation import OneReplyJob, typed_event, with_images
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.chat.conversation import Chat
from engine_core.frontend.outputs import CompletionOutput, PartKind, ReplyPart, RequestOutput
from engine_core.proto import checks, limits
from engine_core.proto.errors import ContextLengthError, RequestFailedError
from engine_core.proto.structured_outputs import StructuredOutputsParams
from engine_core.proto.validation import check_task

TOO_LONG = "prompt is too long"
"""Claude Code shortens its conversation when an error starts like this."""

MAX_BARE_PINGS = 20
"""Claude Code takes pings as signs of life for five minutes only, and then wants a block's events.
So after this many, the first block is opened before its content is known."""

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: StatusError) -> Body:
    kind = _ERROR_TYPES.get(
        error.status, "invalid_request_error" if error.status < 500 else "api_error"
    )
    message = str(error)
    if error.code == "context_length_exceeded" and not message.startswith(TOO_LONG):
        message = f"{TOO_LONG}: {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def create_message(model: ServedModel, body: Body) -> Step[Job]:
    request = read_request(body, MessagesRequest)
    model.choose(request.model)
    check_task("generate", model.info)
    chat = read_chat(request, takes_images=model.info.image_token_id is not None)
    return with_images(model, "messages", chat, partial(MessageJob, model, request, body))


def count_tokens(model: ServedModel, body: Body) -> Step[Body]:
    def count(chat: Chat) -> Body:
        return {"input_tokens": len(model.chat_token_ids(chat, request.cache_salt))}

    request = read_request(body, MessagesPrompt)
    model.choose(request.model)
    chat = read_chat(request, takes_images=model.info.image_token_id is not None)
    return with_images(model, "messages", chat, count)


class MessageJob(OneReplyJob):
    """A `StreamedJob`."""

    def __init__(
        self, model: ServedModel, request: MessagesRequest, body: Body, chat: Chat
    ) -> None:
        super().__init__(model, request)
        label, sampling = request.label("msg_"), _sampling(request, body)
        # It is tokenized even if it is too long, since clients go by how much too long it is.
        prompt = model.chat.prompt(chat, model.prompts.for_counting())
        if (length := len(prompt["prompt_token_ids"])) > (most := model.info.max_model_len - 1):
            raise ContextLengthError(f"{TOO_LONG}: {length} tokens > {most} maximum", "messages")
        self.requests = model.prepare(label, request, [prompt], sampling)
        self.grammar_field: str | None = "tools" if chat.tools else None
        if "structured_outputs" in sampling:
            self.grammar_field = (
                "output_format" if request.output_format else "output_config.format"
            )
        self._head = {
            "id": label,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
        }
        self._hides_thoughts = bool(request.thinking and request.thinking.display == "omitted")
        self._blocks = _BlockEvents(self._hides_thoughts)
        self._first_kind: PartKind = "text" if chat.reasoning_effort == "none" else "reasoning"
        self._num_pings = 0
        self._started = self._has_calls = False
        self._latest: CompletionOutput | None = None

    def answer(self, outputs: list[RequestOutput]) -> Body:
        parts = self._parts(outputs[0])
        ending = self._ending()
        cut = parts[-1] if parts and ending["stop_reason"] == "max_tokens" else None
        content = [_whole_block(part, self._hides_thoughts, part is cut) for part in parts]
        return self._head | {"content": content, **ending, **self._totals()}

    def events(self, position: int, output: RequestOutput) -> bytes:
        self.num_sent_tokens = self._counted.output_tokens
        parts = self._parts(output)
        return b"".join([self._start(), *map(self._blocks.add, parts)])

    def keep_alive(self) -> bytes:
        events = self._start() + typed_event({"type": "ping"})
        self._num_pings += 1
        if self._num_pings > MAX_BARE_PINGS:
            events += self._blocks.open_early(self._first_kind)
        return events + self._blocks.empty_delta()

    def last_events(self, error: StatusError | None) -> bytes:
        if error:
            return typed_event(error_body(error))
        delta = {"type": "message_delta", "delta": self._ending(), **self._totals()}
        return self._blocks.close() + typed_event(delta) + typed_event({"type": "message_stop"})

    def _parts(self, output: RequestOutput) -> list[ReplyPart]:
        completion = self._latest = self._take(output)
        self._has_calls = self._has_calls or any(part.kind == "call" for part in completion.parts)
        return completion.parts

    def _start(self) -> bytes:
        """`message_start`, the first time. It waits for the first token if it can, when the cache
        hit is known. Before that, the whole prompt counts as new."""
        if self._started:
            return b""
        self._started = True
        empty: Body = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._input_usage() | {"output_tokens": 0}
        return typed_event(
            {"type": "message_start", "message": self._head | empty | {"usage": usage}}
        )

    def _ending(self) -> Body:
        assert self._latest
        stop = self._latest.stop_reason if isinstance(self._latest.stop_reason, str) else None
        if self._latest.finish_reason == "length":
            reason = "max_tokens"
        elif self._has_calls:  # an agent runs the calls only for this reason
            reason, stop = "tool_use", None
        else:
            reason = "end_turn" if stop is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _totals(self) -> Body:
        usage = self._input_usage() | {
            "output_tokens": self._counted.output_tokens,
            "output_tokens_details": {"thinking_tokens": self._counted.reasoning_tokens},
        }
        return {"usage": usage, **self._counted.versions}

    def _input_usage(self) -> Body:
        """Anthropic's three counts add up to the prompt: `input_tokens` leaves out the cached."""
        cached = self._counted.cached_tokens
        return {
            "input_tokens": len(self.requests[0].request.prompt_token_ids) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
        }


def _sampling(request: MessagesRequest, body: Body) -> dict[str, Any]:
    sampling = read_sampling(body, request.stream, OWN_SAMPLING_FIELDS)
    if request.stop_sequences:
        stops = request.stop_sequences
        sampling["stop"] = checks.phrases("stop_sequences", stops, limits.MAX_STOP_STRINGS)
    if request.thinking and request.thinking.type == "enabled":
        budget = request.thinking.budget_tokens
        sampling["thinking_token_budget"] = checks.integer("thinking.budget_tokens", budget, 0)
    shape = request.output_config and request.output_config.format
    if shape and request.output_format:
        checks.refuse(
            "output_format", "unset when output_config.format is set", body["output_format"]
        )
    if shape := shape or request.output_format:
        sampling["structured_outputs"] = StructuredOutputsParams(json=shape.schema)
    return sampling


def _empty_block(part: ReplyPart) -> Body:
    if part.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{part.call_id}", "name": part.name, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


def _whole_block(part: ReplyPart, hides_thoughts: bool, is_cut: bool) -> Body:
    block = _empty_block(part)
    if part.kind == "call":
        block["input"] = _call_input(part, is_cut)
    elif part.kind == "text":
        block["text"] = part.text
    else:
        block["thinking"], hidden = ("", part.text) if hides_thoughts else (part.text, "")
        block["signature"] = signature(hidden)
    return block


def _call_input(part: ReplyPart, is_cut: bool) -> msgspec.Raw:
    """The arguments as they were written, so that no number is rounded, but on one line. Those
    that were cut short are no object, and give an empty one."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        if (compact := msgspec.json.format(part.text, indent=-1)).startswith("{"):
            return msgspec.Raw(compact)
    if not is_cut:
        raise RequestFailedError(f"The model's call of {part.name!r} has no JSON object as input.")
    return msgspec.Raw("{}")


class _BlockEvents:
    """The events that start, fill and stop one content block for each of a reply's parts."""

    _EARLY = -1  # the index of a part that has not come yet

    def __init__(self, hides_thoughts: bool) -> None:
        self._hides_thoughts = hides_thoughts
        self._open: ReplyPart | None = None  # the latest piece of the open block's part
        self._index = -1
        self._hidden: list[str] = []

    def add(self, part: ReplyPart) -> bytes:
        last = self._open
        continues = last and last.kind == part.kind and last.index in (part.index, self._EARLY)
        events = b"" if continues else self._begin(part)
        self._open = part
        if part.kind == "reasoning" and self._hides_thoughts:
            self._hidden.append(part.text)
            return events
        return events + self._piece(part.kind, part.text)

    def open_early(self, kind: PartKind) -> bytes:
        """Open a block, unless one is open. The first part fills it, if it is of that kind."""
        return b"" if self._open else self._begin(ReplyPart(self._EARLY, kind, ""))

    def empty_delta(self) -> bytes:
        return self._piece(self._open.kind, "") if self._open else b""

    def close(self) -> bytes:
        if self._open is None:
            return b""
        events = b""
        if self._open.kind == "reasoning":
            events = self._delta(type="signature_delta", signature=signature("".join(self._hidden)))
        self._open, self._hidden = None, []
        return events + self._event("content_block_stop")

    def _begin(self, part: ReplyPart) -> bytes:
        events = self.close()
        self._open, self._index = part, self._index + 1
        return events + self._event("content_block_start", content_block=_empty_block(part))

    def _piece(self, kind: PartKind, text: str) -> bytes:
        if kind == "call":
            return self._delta(type="input_json_delta", partial_json=text)
        if kind == "reasoning":
            return self._delta(type="thinking_delta", thinking=text)
        return self._delta(type="text_delta", text=text)

    def _delta(self, **delta: str) -> bytes:
        return self._event("content_block_delta", delta=delta)

    def _event(self, kind: str, **fields: object) -> bytes:
        return typed_event({"type": kind, "index": self._index, **fields})
