"""The lines of a batch: reading a request, and wording its row."""

import hashlib
import secrets
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine_core.frontend.serving.errors import StatusError
from engine_core.frontend.serving.json_body import Body

ROW_START = b'{"id":"batch_req_'
"""What every row begins with. The rest of its id is its input line's digest and number."""


class Entry(msgspec.Struct):
    """An input line, apart from its id."""

    url: str
    body: dict[str, Any]
    method: Literal["POST"] = "POST"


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
    custom_id: str | None  # None for a line that has no id of its own
    response: _Response | None
    error: _Problem | None

    @property
    def digest(self) -> str:
        return self.id.split("_")[2]


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="surrogateescape")).hexdigest()[:16]

    @property
    def row_id(self) -> str:
        return f"batch_req_{self.digest}_{self.number}"

    def answered(self, custom_id: str, answer: bytes) -> Row:
        return Row(self.row_id, custom_id, _response(200, answer), None)

    def refused(self, custom_id: str, error: StatusError, answer: Body) -> Row:
        response = _response(error.status, msgspec.json.encode(answer))
        return Row(self.row_id, custom_id, response, self._problem(error.code, error))

    def unreadable(self, error: Exception) -> Row:
        return Row(self.row_id, None, None, self._problem("invalid_line", error))

    def _problem(self, code: str, error: Exception) -> _Problem:
        return _Problem(code, f"Line {self.number}: {error}", self.number)


def _response(status: int, body: bytes) -> _Response:
    return _Response(status, secrets.token_hex(16), msgspec.Raw(body))
