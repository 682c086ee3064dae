"""A response's output items, and the events that tell of them, from the parts of a reply.

An unstreamed response is made in the same way, and its events are dropped.

A thought streams as its item's summary. OpenAI's SDKs and Open Responses have different names for
the events of raw reasoning, and the same ones for a summary's. The finished item has the thought
as its content too.
"""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from engine_core.frontend.api.fields import Body
from engine_core.frontend.api.response_store import Item
from engine_core.frontend.api.responses.custom_input import CustomInputReader
from engine_core.frontend.api.responses.items import new_item
from engine_core.frontend.api.responses.tools import Toolset
from engine_core.frontend.outputs import ReplyPart

Event = Body
"""It has no sequence number yet."""


class _ItemWriter(ABC):
    """Writes one item. Events are encoded later, so nothing that they hold is changed."""

    def __init__(self, index: int, empty: Item) -> None:
        self._index = index
        self._empty = empty | {"status": "in_progress"}
        self._pieces: list[str] = []

    def item(self, status: str) -> Item:
        return self._empty | self._contents("".join(self._pieces)) | {"status": status}

    def begin(self) -> list[Event]:
        return [self._item_event("added", self._empty)]

    def add(self, text: str) -> list[Event]:
        self._pieces.append(text)
        return [self._delta(text)] if text else []

    def end(self, status: str) -> list[Event]:
        """The last event holds the finished item."""
        item = self.item(status)
        return [*self._last_events(item), self._item_event("done", item)]

    @abstractmethod
    def _contents(self, text: str) -> Body: ...

    @abstractmethod
    def _delta(self, text: str) -> Event: ...

    @abstractmethod
    def _last_events(self, item: Item) -> list[Event]: ...

    def _event(self, kind: str, **fields: Any) -> Event:
        place = {"item_id": self._empty["id"], "output_index": self._index}
        return {"type": f"response.{kind}", **place, **fields}

    def _item_event(self, stage: str, item: Item) -> Event:
        return {"type": f"response.output_item.{stage}", "output_index": self._index, "item": item}


class _Message(_ItemWriter):
    def __init__(self, index: int) -> None:
        super().__init__(index, new_item("message", role="assistant", content=[]))
        self.new_logprobs: list[msgspec.Raw] = []  # for the next delta
        self._logprobs: list[msgspec.Raw] = []

    def begin(self) -> list[Event]:
        [part] = self._contents("")["content"]
        return [*super().begin(), self._event("content_part.added", content_index=0, part=part)]

    def _contents(self, text: str) -> Body:
        part = {"type": "output_text", "text": text, "annotations": []}
        return {"content": [part | {"logprobs": list(self._logprobs)}]}

    def _delta(self, text: str) -> Event:
        self._logprobs += (entries := self.new_logprobs)
        return self._event("output_text.delta", content_index=0, delta=text, logprobs=entries)

    def _last_events(self, item: Item) -> list[Event]:
        [part] = item["content"]
        text = {"text": part["text"], "logprobs": part["logprobs"]}
        return [
            self._event("output_text.done", content_index=0, **text),
            self._event("content_part.done", content_index=0, part=part),
        ]


class _Reasoning(_ItemWriter):
    def __init__(self, index: int) -> None:
        super().__init__(index, new_item("reasoning", summary=[]))

    def begin(self) -> list[Event]:
        [part] = self._contents("")["summary"]
        added = self._event("reasoning_summary_part.added", summary_index=0, part=part)
        return [*super().begin(), added]

    def _contents(self, text: str) -> Body:
        return {
            "summary": [{"type": "summary_text", "text": text}],
            "content": [{"type": "reasoning_text", "text": text}],
        }

    def _delta(self, text: str) -> Event:
        return self._event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _last_events(self, item: Item) -> list[Event]:
        [part] = item["summary"]
        return [
            self._event("reasoning_summary_text.done", summary_index=0, text=part["text"]),
            self._event("reasoning_summary_part.done", summary_index=0, part=part),
        ]


class _FunctionCall(_ItemWriter):
    def __init__(self, index: int, head: Body) -> None:
        super().__init__(index, new_item("function_call", **head, arguments=""))

    def _contents(self, text: str) -> Body:
        return {"arguments": text}

    def _delta(self, text: str) -> Event:
        return self._event("function_call_arguments.delta", delta=text)

    def _last_events(self, item: Item) -> list[Event]:
        whole = {"name": item["name"], "arguments": item["arguments"]}
        return [self._event("function_call_arguments.done", **whole)]


class _CustomCall(_ItemWriter):
    def __init__(self, index: int, head: Body) -> None:
        super().__init__(index, new_item("custom_tool_call", **head, input=""))
        self._reader = CustomInputReader()

    def add(self, text: str) -> list[Event]:
        return super().add(self._reader.read(text))

    def end(self, status: str) -> list[Event]:
        return super().add(self._reader.finish()) + super().end(status)

    def _contents(self, text: str) -> Body:
        return {"input": text}

    def _delta(self, text: str) -> Event:
        return self._event("custom_tool_call_input.delta", delta=text)

    def _last_events(self, item: Item) -> list[Event]:
        return [self._event("custom_tool_call_input.done", input=item["input"])]


class OutputWriter:
    def __init__(self, tools: Toolset) -> None:
        self.finished: list[Item] = []
        self._tools = tools
        self._open: _ItemWriter | None = None
        self._open_part = -1

    def so_far(self) -> list[Item]:
        return self.finished + ([self._open.item("incomplete")] if self._open else [])

    def add(self, part: ReplyPart, logprobs: list[msgspec.Raw]) -> list[Event]:
        events = []
        if self._open is None or part.index != self._open_part:
            events = self.end("completed")
            self._open, self._open_part = self._writer_for(part), part.index
            events += self._open.begin()
        if isinstance(self._open, _Message):
            self._open.new_logprobs = logprobs
        return events + self._open.add(part.text)

    def end(self, status: str) -> list[Event]:
        """End the item that is being written, if there is one."""
        if self._open is None:
            return []
        events, self._open = self._open.end(status), None
        self.finished.append(events[-1]["item"])
        return events

    def _writer_for(self, part: ReplyPart) -> _ItemWriter:
        index = len(self.finished)
        if part.kind == "reasoning":
            return _Reasoning(index)
        if part.kind == "text":
            return _Message(index)
        target = self._tools.target(part.name or "")
        head = {"call_id": part.call_id, "name": target.name}
        if target.namespace:
            head["namespace"] = target.namespace
        return (_CustomCall if target.is_custom else _FunctionCall)(index, head)
