"""Reads a streamed /v1/completions response from its bytes, and notes when each piece came."""

from typing import Any

import msgspec

from engine_core.frontend.telemetry.terminal import printable
from engine_core.tools.bench.target import Answer, BenchError, Prompt
from engine_core.tools.bench.timing import Chunk

MAX_LINE_BYTES = 2**24


class _Choice(msgspec.Struct):
    text: str | None = None
    token_ids: list[int] | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class EventStream:
    def __init__(self) -> None:
        self._unfinished_line = b""
        self._chunks: list[Chunk] = []
        self._choices: list[_Choice] = []
        self._output_len: int | None = None
        self._cached_len: int | None = None

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        if len(self._unfinished_line) > MAX_LINE_BYTES:
            raise BenchError(f"The server sent a line of more than {MAX_LINE_BYTES} bytes.")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                self._take(payload, now)

    def finish(self) -> Answer:
        if not self._chunks:
            raise BenchError("The server streamed no tokens. It must support `stream: true`.")
        if self._output_len is None:
            raise BenchError(
                "The stream ended with no count of its tokens. Either it was cut off, or the "
                "server does not support `stream_options.include_usage`."
            )
        token_ids = [token for choice in self._choices for token in choice.token_ids or ()]
        text = "".join(choice.text or "" for choice in self._choices)
        content: Prompt = token_ids if len(token_ids) == self._output_len else [text]
        return Answer(self._chunks, self._output_len, content, self._cached_len)

    def _take(self, payload: bytes, now: float) -> None:
        try:
            event = _decode(payload)
        except (ValueError, RecursionError):
            raise BenchError(f"The server sent a malformed event: {complaint(payload)}") from None
        if event.error:
            raise BenchError(f"The server failed in mid-stream: {complaint(payload)}")
        total = event.usage.completion_tokens if event.usage else None
        if total is not None:
            self._output_len = total
        if event.usage and event.usage.prompt_tokens_details:
            self._cached_len = event.usage.prompt_tokens_details.cached_tokens
        if event.choices:
            self._choices.append(event.choices[0])
            self._chunks.append(Chunk(now, total, bool(event.choices[0].text)))


def complaint(body: bytes) -> str:
    """The message of an error in OpenAI's shape, or else the start of whatever was sent."""
    try:
        return printable(str(msgspec.json.decode(body)["error"]["message"]))
    except (ValueError, RecursionError, LookupError, TypeError):
        return printable(body.decode(errors="replace"))
