"""What one WebSocket connection remembers: its latest response, and the input that steers it.

A connection runs one response at a time. The latest can be continued even if it was not stored.
Steering input never interrupts a response. It waits for the end, and then starts the next response,
unless the client must first give the results of calls.

Events are returned as JSON, one a line. There is no I/O.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from engine_core.frontend.api.dialect import Step
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body, convert
from engine_core.frontend.api.openai.generation import error_body
from engine_core.frontend.api.response_store import MAX_CONVERSATION_BYTES, Item, Record
from engine_core.frontend.api.responses.items import CALLS, new_id, read_items
from engine_core.frontend.api.responses.jobs import ResponseJob
from engine_core.frontend.api.responses.output import Event
from engine_core.frontend.api.responses.requests import Turn, read_turn
from engine_core.frontend.api.served_model import ServedModel
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError

MAX_STEERS = 16
"""Waiting at once."""


class SocketJob(ResponseJob):
    """Its first events are sent at once, since steering needs its id. A failure is one event."""

    def last_events(self, error: StatusError | None) -> bytes:
        return self.write(self._ending(error))

    def _encode(self, event: Event) -> bytes:
        return _line(event)


class WarmUp(SocketJob):
    """For `generate: false`: a response with no output, which only holds input for the next."""

    def __init__(self, model: ServedModel, turn: Turn) -> None:
        # Its input need not be a conversation yet, so only its settings are checked.
        chat = replace(turn.chat, messages=[{"role": "user", "content": "."}], images=[])
        super().__init__(model, replace(turn, chat=chat))
        self._finish(is_complete=True)


class _UserMessage(msgspec.Struct, forbid_unknown_fields=True):
    role: Literal["user"]
    content: str | list[Body]
    type: Literal["message"] = "message"


class _SteerRequest(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    previous_response_id: str
    input: str | Annotated[list[_UserMessage], Meta(min_length=1)]


@dataclass(slots=True)
class _Steer:
    names: Body  # its own id, and its response's
    input: str | list[Body]  # as it was given
    size: int
    announced: bool = False  # as pending


class Session:
    def __init__(self) -> None:
        self._latest: Record | None = None
        self._chain_bytes = 0  # of the messages that led to it
        self._request: Body = {}  # of the response that runs, or ran last
        self._request_bytes = 0
        self._job: SocketJob | None = None
        self._steerable: str | None = None  # that response's id, unless it is too late
        self._steers: list[_Steer] = []

    def accept(self, body: Body, size: int) -> bytes:
        """Take a `response.create` message of `size` bytes. Then call `job`, `begin` and `end`."""
        events = b""
        if body.get("previous_response_id") != self._steerable:
            events = self._fail_steers("Another response was created instead.")
        self._steerable = None
        self._request = {name: value for name, value in body.items() if name != "type"}
        self._request_bytes = size + sum(steer.size for steer in self._steers)
        return events

    def job(self, model: ServedModel) -> Step[SocketJob]:
        """It changes nothing, so it may be started again, on any thread."""
        body = self._request | {"stream": True}
        generates = checks.flag("generate", body.pop("generate", True))
        if self._steers:
            body["input"] = self._steered(body.get("input", []))
        return read_turn(SocketJob if generates else WarmUp, model, body, self._latest)

    def begin(self, job: SocketJob) -> bytes:
        self._job, self._steerable, self._steers = job, job.id, []
        return job.keep_alive()

    def end(self, error: StatusError | None) -> bytes:
        """The events of an error, if there was one. Those of a success come from the job."""
        latest_id = self._latest and self._latest.response["id"]
        continued = latest_id and self._request.get("previous_response_id") == latest_id
        if error is None:
            assert self._job
            self._chain_bytes = self._request_bytes + (self._chain_bytes if continued else 0)
            self._latest = self._job.record if self._chain_bytes <= MAX_CONVERSATION_BYTES else None
            return b""
        if continued:
            self._latest = None
        events = self._job.last_events(error) if self._job and self._steerable else refusal(error)
        self._steerable = None
        return events + self._fail_steers(str(error))

    def steer(self, body: Body, size: int) -> bytes:
        """Take a `response.steer` message."""
        names = {"previous_response_id": body.get("previous_response_id")}
        steer = _Steer(names, body.get("input", ""), size)
        try:
            convert(body, _SteerRequest)
        except InvalidRequestError as error:
            return self._failed(steer, "invalid_input", str(error))
        if body["previous_response_id"] != self._steerable:
            message = "Only this connection's latest response can be steered."
            return self._failed(steer, "response_not_found", message)
        waiting_bytes = size + sum(each.size for each in self._steers)
        if len(self._steers) >= MAX_STEERS or waiting_bytes > MAX_CONVERSATION_BYTES:
            message = f"At most {MAX_STEERS} inputs, of {MAX_CONVERSATION_BYTES} bytes, may wait."
            return self._failed(steer, "too_many_pending_steers", message)
        names["id"] = new_id("steer")
        self._steers.append(steer)
        return self._event("accepted", steer=names)

    def pending(self) -> bytes:
        """Between responses: say once of each steering input that it waits for calls' results."""
        if not (calls := self._unanswered_calls()):
            return b""
        required = [
            {"type": f"{call['type']}_output", "call_id": call["call_id"], "name": call["name"]}
            for call in calls
        ]
        fields = {"reason": "waiting_for_required_input", "required_input": required}
        new = [steer for steer in self._steers if not steer.announced]
        for steer in new:
            steer.announced = True
        return b"".join(self._event("pending", steer=steer.names, **fields) for steer in new)

    def continuation(self) -> Body | None:
        """Between responses: the message that steering input stands for, if it need not wait."""
        if not self._steers or self._unanswered_calls():
            return None
        changes: Body = {"previous_response_id": self._steerable, "input": [], "generate": True}
        return self._request | changes

    def _unanswered_calls(self) -> list[Item]:
        output = self._job.record.response["output"] if self._job and self._job.record else ()
        return [item for item in output if item["type"] in CALLS and item["status"] == "completed"]

    def _steered(self, given: object) -> list[Item]:
        """Steering input goes first, but after any results, which must follow their calls."""
        items = read_items(convert({"input": given}, _Input).input)
        at = next((at for at, item in enumerate(items) if "output" not in item), len(items))
        steering = [item for steer in self._steers for item in read_items(steer.input)]
        return items[:at] + steering + items[at:]

    def _fail_steers(self, message: str) -> bytes:
        steers, self._steers = self._steers, []
        return b"".join(self._failed(each, "successor_creation_failed", message) for each in steers)

    def _failed(self, steer: _Steer, code: str, message: str) -> bytes:
        error = error_body(StatusError(400, code, message))["error"]
        return self._event("failed", steer=steer.names | {"input": steer.input}, error=error)

    def _event(self, stage: str, **fields: object) -> bytes:
        event = {"type": f"response.steer.{stage}", "sequence_number": 0, **fields}
        return self._job.write(event) if self._job else _line(event)


class _Input(msgspec.Struct):
    input: str | list[Body]


def refusal(error: StatusError) -> bytes:
    """The event for a message that started no response."""
    return _line({"type": "error", "status": error.status} | error_body(error))


def _line(event: Event) -> bytes:
    return msgspec.json.encode(event) + b"\n"
