"""From a Messages request to a `Chat`.

Content that the model cannot read, such as a PDF, is refused. In a tool's result it is replaced by
a note instead: an agent would send that result again with every later turn, and never recover.
"""

import base64
import contextlib
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from engine_core.frontend.api.anthropic import requests as blocks
from engine_core.frontend.api.anthropic.requests import (
    AssistantMessage,
    MessagesPrompt,
    SystemMessage,
    UserMessage,
)
from engine_core.frontend.api.anthropic.tools import Toolset
from engine_core.frontend.api.fields import Body, log_ignored
from engine_core.frontend.chat.conversation import Chat, past_call
from engine_core.proto.errors import InvalidRequestError

BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code opens its system prompt with such a line. It changes, and would defeat the cache."""

_SIGNATURE_PREFIX = "engine-core."

_EFFORTS = {"xhigh": "high", "max": "high"}  # templates know nothing above "high"


def read_chat(request: MessagesPrompt, takes_images: bool) -> Chat:
    history = _History(request, takes_images)
    offer = history.toolset.offer(request.tool_choice)
    shape = (request.output_config and request.output_config.format) or request.output_format
    return Chat(
        messages=history.messages,
        tools=offer.tools,
        callable_tools=offer.callable_tools,
        must_call=offer.must_call,
        several_calls=offer.several_calls,
        answer_schema=shape.schema if shape else None,
        reasoning_effort=_reasoning_effort(request),
        variables=request.chat_template_kwargs,
        add_generation_prompt=not history.is_prefill,
        continue_final_message=history.is_prefill,
        mm_processor_kwargs=request.mm_processor_kwargs,
    )


def signature(hidden_thought: str) -> str:
    """A thinking block's signature. It proves nothing. It carries a thought that the caller asked
    not to be shown, so that the model gets the thought back on the next turn."""
    return _SIGNATURE_PREFIX + base64.b64encode(hidden_thought.encode()).decode()


def _thought(block: blocks.Thinking | blocks.RedactedThinking) -> str:
    if isinstance(block, blocks.Thinking):
        if block.thinking or not block.signature:
            return block.thinking
        if block.signature.startswith(_SIGNATURE_PREFIX):
            with contextlib.suppress(ValueError):
                return base64.b64decode(block.signature.removeprefix(_SIGNATURE_PREFIX)).decode()
    log_ignored("thought that another server has encrypted, in a block of the type", "thinking")
    return ""


def _reasoning_effort(request: MessagesPrompt) -> str:
    """A caller who has asked for neither thinking nor an effort expects the answer in the first
    block, so gets no thought."""
    systems = (each for each in request.messages if isinstance(each, SystemMessage))
    configs = [request.output_config, *(each.output_config for each in systems)]
    efforts = [config.effort for config in configs if config and config.effort]
    thinks = request.thinking.type in ("enabled", "adaptive") if request.thinking else efforts
    if not thinks:
        return "none"
    return _EFFORTS.get(efforts[-1], efforts[-1]) if efforts else "medium"


class _History:
    """A request's messages in the shape that `Chat` takes. Anthropic's messages of one role in a
    row are one turn, and a user's turn holds the results of the tools."""

    def __init__(self, request: MessagesPrompt, takes_images: bool) -> None:
        self.messages: list[Body] = []
        self.toolset = Toolset(request.tools)
        self._takes_images = takes_images
        self._add_system(_blocks(request.system))
        for role, turn in groupby(_uncleared(request.messages), type):
            content = [block for message in turn for block in _blocks(message.content)]
            if role is UserMessage:
                self._add_user(content)
            elif role is AssistantMessage:
                self._add_assistant(content)
            else:
                self._add_system(content)
        self.is_prefill = self._settle_prefill()

    def _settle_prefill(self) -> bool:
        """Whether the reply continues a last message of the assistant's."""
        if not self.messages or (last := self.messages[-1])["role"] != "assistant":
            return False
        if last.get("tool_calls"):
            message = "messages ends with a tool_use block. Follow it with its tool_result."
            raise InvalidRequestError(message, "messages")
        if last["content"]:
            return True
        if last.get("reasoning_content"):
            message = "messages ends with a thinking block. Follow it with text, or leave it out."
            raise InvalidRequestError(message, "messages")
        del self.messages[-1]
        return False

    def _add_system(self, content: list[Any]) -> None:
        if parts := [_text(text) for block in content if (text := self._system_text(block))]:
            self.messages.append({"role": "system", "content": parts})

    def _system_text(self, block: blocks.Text | blocks.ToolAddition | blocks.ToolRemoval) -> str:
        if isinstance(block, blocks.Text):
            is_billing = block.text.startswith(BILLING_HEADER)
            return block.text.partition("\n")[2] if is_billing else block.text
        if isinstance(block.tool, blocks.InlineTool):
            return self.toolset.load(self.toolset.declare(block.tool.definition))
        if isinstance(block, blocks.ToolAddition):
            return self.toolset.load(block.tool.name)
        return self.toolset.remove(block.tool.name)

    def _add_assistant(self, content: list[Any]) -> None:
        texts, thoughts, calls = [], [], []
        for block in content:
            if isinstance(block, blocks.Text):
                texts.append(block.text)
            elif isinstance(block, blocks.ToolUse):
                calls.append(past_call(block.id, block.name, block.input))
            else:
                thoughts.append(_thought(block))
        message: Body = {"role": "assistant", "content": "\n".join(filter(None, texts))}
        if thought := "\n".join(filter(None, thoughts)):
            message["reasoning_content"] = thought
        if calls:
            message["tool_calls"] = calls
        self.messages.append(message)

    def _add_user(self, content: list[Any]) -> None:
        """The results go first, since templates want them right after the calls."""
        results = [block for block in content if isinstance(block, blocks.ToolResult)]
        rest = [block for block in content if not isinstance(block, blocks.ToolResult)]
        self.messages += map(self._result, results)
        if rest or not results:
            self.messages.append({"role": "user", "content": self._parts(rest, bool(results))})

    def _result(self, block: blocks.ToolResult) -> Body:
        parts = self._parts(_blocks(block.content or ""), from_tool=True)
        if block.is_error or block.status == "failed":
            parts.insert(0, _text("The tool call failed."))
        return {"role": "tool", "tool_call_id": block.tool_use_id, "content": parts}

    def _parts(self, content: Iterable[Any], from_tool: bool) -> list[Body]:
        return [part for block in content for part in self._parts_of(block, from_tool)]

    def _parts_of(
        self, block: blocks.Content | blocks.ToolReference, from_tool: bool
    ) -> list[Body]:
        match block:
            case blocks.Text():
                return [_text(block.text)]
            case blocks.ToolReference():
                return [_text(self.toolset.load(block.tool_name))]
            case blocks.Image(source=blocks.FileSource()):
                return _unreadable("an uploaded file", "Send the image as base64.", from_tool)
            case blocks.Image() if not self._takes_images:
                return _unreadable("an image", "Serve a model that takes images.", from_tool)
            case blocks.Image(source=blocks.Base64Source() as source):
                return [_image(f"data:{source.media_type};base64,{source.data}")]
            case blocks.Image(source=blocks.UrlSource(url=url)):
                return [_image(url)]
            case (
                blocks.Document(citations=blocks.Citations(enabled=True))
                | blocks.SearchResult(citations=blocks.Citations(enabled=True))
            ):
                message = "In messages, citations are not supported. Ask for quotations instead."
                raise InvalidRequestError(message, "messages")
            case blocks.SearchResult():
                parts = self._parts(block.content, from_tool)
                return _document(parts, Title=block.title, Source=block.source)
            case blocks.Document(
                source=blocks.TextSource(data=content) | blocks.ContentSource(content=content)
            ):
                parts = self._parts(_blocks(content), from_tool)
                return _document(parts, Title=block.title, Context=block.context)
        return _unreadable("a PDF or an uploaded file", "Send its text instead.", from_tool)


def _uncleared(messages: list[blocks.Message]) -> Iterable[blocks.Message]:
    """Without the system messages that were meant for an earlier turn only."""
    users = (at for at, message in enumerate(messages) if isinstance(message, UserMessage))
    last_user = max(users, default=0)
    for at, message in enumerate(messages):
        passing = isinstance(message, SystemMessage) and message.clear_at == "next_user_message"
        if not (passing and at < last_user):
            yield message


def _blocks(content: str | Sequence[Any]) -> list[Any]:
    return [blocks.Text(content)] if isinstance(content, str) else list(content)


def _text(text: str) -> Body:
    return {"type": "text", "text": text}


def _image(url: str) -> Body:
    return {"type": "image_url", "image_url": {"url": url}}


def _document(parts: list[Body], **about: str | None) -> list[Body]:
    head = ["<document>", *(f"{name}: {value}" for name, value in about.items() if value)]
    return [_text("\n".join(head)), *parts, _text("</document>")]


def _unreadable(what: str, remedy: str, from_tool: bool) -> list[Body]:
    if not from_tool:
        message = f"messages has {what}, which this model cannot read. {remedy}"
        raise InvalidRequestError(message, "messages")
    log_ignored("tool result that this model cannot read, which is", what)
    return [_text(f"[The tool returned {what}. It is left out, because you cannot read one.]")]
