"""The rows of an output file, and which of them are answers."""

import secrets
from typing import Annotated, Self

import msgspec
from msgspec import Meta

from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body
from engine_core.frontend.batch.input_file import CustomId, Line

ROW_START = b'{"id":"batch_req_'
"""What every row begins with. The rest of its id is its input line's digest and number."""


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class Answer(msgspec.Struct):
    """What a batch needs to know of a body with the status 200."""

    model: str
    system_fingerprint: str | None = None  # older files have none
    weights_version: int = 0
    first_weights_version: int | None = None  # only of generated text
    choices: list[_Choice] = []

    @classmethod
    def read(cls, body: bytes | msgspec.Raw) -> Self:
        return msgspec.json.decode(body, type=cls)

    @property
    def is_whole(self) -> bool:
        """It was not cut off by a pause or a sleep, nor made by two versions of the weights."""
        aborted = any(choice.finish_reason == "abort" for choice in self.choices)
        return not aborted and self.first_weights_version in (None, self.weights_version)


class _Problem(msgspec.Struct):
    code: str
    message: str
    line: int


class _Response(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Row(msgspec.Struct):
    id: Annotated[str, Meta(pattern=r"^batch_req_[0-9a-f]{16}_\d+$")]
    custom_id: CustomId | None  # None for a line that has no id of its own
    response: _Response | None
    error: _Problem | None

    @classmethod
    def answered(cls, line: Line, body: bytes, fingerprint: str) -> Self:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        response = _response(200, {**fields, "system_fingerprint": fingerprint})
        return cls(_id(line), line.custom_id, response, None)

    @classmethod
    def refused(cls, line: Line, error: StatusError, body: Body) -> Self:
        response = _response(error.status, body)
        return cls(_id(line), line.custom_id, response, _problem(line, error.code, error))

    @classmethod
    def unreadable(cls, line: Line, error: Exception) -> Self:
        return cls(_id(line), None, None, _problem(line, "invalid_line", error))

    @property
    def digest(self) -> str:
        return self.id.split("_")[2]

    def answer(self) -> Answer | None:
        """None unless the row settles its line for good."""
        if self.error or not self.response:
            return None
        answer = Answer.read(self.response.body)
        return answer if answer.is_whole else None


def _id(line: Line) -> str:
    return f"batch_req_{line.digest}_{line.number}"


def _problem(line: Line, code: str, error: Exception) -> _Problem:
    return _Problem(code, f"Line {line.number}: {error}", line.number)


def _response(status: int, body: Body) -> _Response:
    return _Response(status, secrets.token_hex(16), msgspec.Raw(msgspec.json.encode(body)))
