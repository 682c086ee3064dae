"""The calls that run the model: a response, whole or as events, and a compaction."""

import time
from dataclasses import replace

from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body
from engine_core.frontend.api.generation import OneReplyJob, typed_event
from engine_core.frontend.api.openai.generation import error_body
from engine_core.frontend.api.response_store import Record
from engine_core.frontend.api.responses.items import compaction, new_id
from engine_core.frontend.api.responses.logprobs import TextLogprobs
from engine_core.frontend.api.responses.output import Event, OutputWriter
from engine_core.frontend.api.responses.requests import TextFormat, Turn, sampling_fields
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.outputs import RequestOutput
from engine_core.proto.errors import RequestFailedError
from engine_core.proto.sampling_params import SamplingParams

COMPACTION_PROMPT = (
    "Summarize our conversation for yourself. The summary will replace your replies, your tool "
    "calls and their results, so keep every fact, decision, name and unfinished task that you will "
    "need in order to go on. Call no tools, and write only the summary."
)


class _TurnJob(OneReplyJob):
    """It leaves `num_sent_tokens` at 0, since a stream's last event repeats the whole answer."""

    def __init__(self, model: ServedModel, turn: Turn) -> None:
        super().__init__(model, turn.request)
        self.id = new_id("resp")
        self._created_at = int(time.time())
        sampling = sampling_fields(model, turn)
        prompt = model.chat.prompt(turn.chat)
        self.requests = model.prepare(self.id, turn.request, [prompt], sampling)
        self.grammar_field = "text.format" if sampling["structured_outputs"] else None

    def _usage(self) -> Body:
        counted = self._counted
        usage = {
            "input_tokens": counted.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": counted.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": counted.output_tokens,
            "output_tokens_details": {"reasoning_tokens": counted.reasoning_tokens},
            "total_tokens": counted.prompt_tokens + counted.output_tokens,
        }
        return {"usage": usage, **counted.versions}


class ResponseJob(_TurnJob):
    """A `StreamedJob` and a `StoredJob`."""

    def __init__(self, model: ServedModel, turn: Turn) -> None:
        if not turn.chat.messages:
            raise StatusError(400, "invalid_value", "input is missing or empty.", "input")
        super().__init__(model, turn)
        params = self.requests[0].request.sampling_params
        self._history, self._inputs = turn.history, turn.inputs
        self._settings = _settings(turn, params)
        tokenizer, top = model.prompts.require_tokenizer("input"), params.logprobs
        self._logprobs = None if top is None else TextLogprobs(tokenizer, top)
        self._output = OutputWriter(turn.tools)
        self._num_events = 0
        self.record: Record | None = None

    def answer(self, outputs: list[RequestOutput]) -> Body:
        self._read(outputs[0])
        assert self.record
        return self.record.response

    def events(self, position: int, output: RequestOutput) -> bytes:
        events = self._read(output)
        return self._opening() + self.write(*events)

    def keep_alive(self) -> bytes:
        """An event, since Codex does not count a comment as a sign of life."""
        response = self._response("in_progress", output=self._output.finished)
        return self._opening() or self.write({"type": "response.in_progress", "response": response})

    def last_events(self, error: StatusError | None) -> bytes:
        events = [self._ending(error)]
        if error:  # Open Responses has its fields under `error`, and OpenAI's types beside it
            fields = error_body(error)["error"]
            events.insert(0, fields | {"type": "error", "error": fields})
        return self._opening() + self.write(*events) + b"data: [DONE]\n\n"

    def _read(self, output: RequestOutput) -> list[Event]:
        completion = self._take(output)
        logprobs = self._logprobs.read(completion) if self._logprobs else None
        events = []
        for position, part in enumerate(completion.parts):
            events += self._output.add(part, logprobs[position] if logprobs else [])
        if completion.finish_reason:
            events += self._finish(completion.finish_reason == "stop")
        return events

    def _finish(self, is_complete: bool) -> list[Event]:
        status = "completed" if is_complete else "incomplete"
        events = self._output.end(status)
        response = self._response(status, output=self._output.finished, **self._usage())
        if is_complete:
            response["completed_at"] = int(time.time())
        else:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self.record = Record(response, self._history, self._inputs)
        return events

    def _opening(self) -> bytes:
        """The first events, unless they were sent. They wait for a token, which clients time."""
        if self._num_events:
            return b""
        response = self._response("in_progress")
        stages = ("created", "in_progress")
        return self.write(*({"type": f"response.{each}", "response": response} for each in stages))

    def _ending(self, error: StatusError | None) -> Event:
        if error:
            fields = {"error": error_body(error)["error"], "output": self._output.so_far()}
            response = self._response("failed", store=False, **fields, **self._usage())
        else:
            assert self.record
            response = self.record.response
        return {"type": f"response.{response['status']}", "response": response}

    def _response(self, status: str, **fields: object) -> Body:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._model_name,
            "status": status,
            "output": [],
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **self._settings,
            **fields,
        }

    def write(self, *events: Event) -> bytes:
        """Number events, and encode them."""
        for event in events:
            event["sequence_number"] = self._num_events
            self._num_events += 1
        return b"".join(map(self._encode, events))

    def _encode(self, event: Event) -> bytes:
        return typed_event(event)


def _settings(turn: Turn, params: SamplingParams) -> Body:
    """What a response repeats of its request, as it took effect."""
    request, choice = turn.request, turn.request.tool_choice
    if isinstance(choice, dict) and choice["type"] == "allowed_tools":
        choice = {"mode": "auto"} | choice
    as_given = (
        *("instructions", "previous_response_id", "parallel_tool_calls", "max_output_tokens"),
        *("top_logprobs", "store", "reasoning", "metadata", "max_tool_calls"),
        *("prompt_cache_key", "safety_identifier"),
    )
    sampled = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
    return {
        **{name: getattr(request, name) for name in as_given},
        **{name: getattr(params, name) for name in sampled},
        "tools": turn.tools.echo,
        "tool_choice": choice,
        "text": {"format": _format(request.text.format)},
        "truncation": "disabled",
        "background": False,
        "service_tier": "default",
    }


def _format(shape: TextFormat | None) -> object:
    if shape and shape.type == "json_schema":
        described = {"name": shape.name or "response", "description": shape.description}
        return {"type": shape.type, **described, "schema": shape.schema, "strict": True}
    return {"type": shape.type if shape else "text"}


class CompactionJob(_TurnJob):
    """The model summarizes a conversation. Its own part is replaced, and the rest is kept."""

    def __init__(self, model: ServedModel, turn: Turn) -> None:
        # The tools stay in the prompt, so that the conversation is still a cached prefix.
        messages = [*turn.chat.messages, {"role": "user", "content": COMPACTION_PROMPT}]
        chat = replace(turn.chat, messages=messages, must_call=False)
        super().__init__(model, replace(turn, chat=chat))
        self._kept = [
            item
            for item in turn.history + turn.inputs
            if item["type"] in ("message", "additional_tools") and item.get("role") != "assistant"
        ]

    def answer(self, outputs: list[RequestOutput]) -> Body:
        completion = self._take(outputs[0])
        if completion.finish_reason != "stop":
            message = (
                f"The summary was cut off after {len(completion.token_ids)} tokens. Compact a "
                "conversation while the context still has room for its summary."
            )
            raise StatusError(400, "context_length_exceeded", message, "input")
        summary = (completion.content or "").strip()
        if not summary or completion.tool_calls:
            raise RequestFailedError("The model did not answer with a summary. Try again.")
        return {
            "id": self.id,
            "object": "response.compaction",
            "created_at": self._created_at,
            "model": self._model_name,
            "output": [*self._kept, compaction(summary)],
            **self._usage(),
        }
