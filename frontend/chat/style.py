"""Settles a model's reply format, from the operator's options, its template and its tokenizer."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from engine_core.frontend.chat import formats
from engine_core.frontend.chat.formats import HERMES, CallFormats
from engine_core.frontend.chat.history import HistoryRenderer
from engine_core.frontend.chat.probe import PROBE_CALL, PROBE_TOOLS, Probe, Render
from engine_core.frontend.chat.reader import FormatReader
from engine_core.frontend.chat.reply import Reader, Reply
from engine_core.frontend.chat.response_template import ResponseTemplate, TemplateReader
from engine_core.frontend.outputs import ReplyPart
from engine_core.frontend.pipeline.prompts import PromptReader
from engine_core.proto.limits import MAX_MARKER_TOKENS
from engine_core.proto.model_files import read_json
from engine_core.proto.reply_format import ReplyFormat, plain

_TAG_LIKE = re.compile(r"[^\w\s].+[^\w\s]")


@dataclass(frozen=True, slots=True)
class ReplyStyle:
    format: ReplyFormat  # it has no calls if the template writes some that we cannot make out
    response_template: ResponseTemplate | None  # the tokenizer's, if it disagrees with `format`
    markers: dict[int, str]  # the added tokens that either of those looks for
    special_ids: frozenset[int]
    vocab_size: int


def learn_style(
    render: Render,
    history: HistoryRenderer,
    source: str,
    prompts: PromptReader,
    named_calls: CallFormats | None,
    named_thought: ReplyFormat | None,
) -> ReplyStyle:
    """`source` is the template's. What is named overrides what is learned."""
    tokenizer, info = prompts.tokenizer, prompts.info
    added = tokenizer.added_tokens if tokenizer else {}
    probe = Probe(render, [added[each] for each in info.eos_token_ids if each in added])
    form = probe.thought(source)
    if named_thought and not _same_thought(named_thought, form):
        form = (
            named_thought if named_thought.markup else replace(form, thought=named_thought.thought)
        )

    calls = probe.calls(form.thought) if history.shows_calls else ()
    if not calls and history.shows_tools:
        calls = formats.unwritten_calls(probe.instructions, added.values(), source)
    if not calls and not history.shows_calls:
        calls = HERMES  # the one that a model with no format of its own has most likely seen
    if named_calls and not formats.same_markers(named_calls, calls):
        calls = named_calls
    form = replace(form, calls=calls)

    own = None
    described = read_json(prompts.files, "tokenizer_config.json").get("response_template")
    if described and not (named_calls or named_thought):
        own = ResponseTemplate(described)
        own = None if _agree(own, form) else own
    looked_for = "\n".join(
        [*form.frames(), *ReplyFormat(HERMES).frames(), own.source if own else ""]
    )
    markers = [
        (token_id, text)
        for token_id, text in added.items()
        if text in looked_for and _TAG_LIKE.fullmatch(text)
        if token_id < info.vocab_size and token_id not in info.eos_token_ids
    ]
    special_ids = tokenizer.special_ids if tokenizer else frozenset()
    return ReplyStyle(form, own, dict(markers[:MAX_MARKER_TOKENS]), special_ids, info.vocab_size)


def _same_thought(first: ReplyFormat, second: ReplyFormat) -> bool:
    """The learned one is then kept, since it has the template's own whitespace."""
    return bool(
        first.thought and second.thought and first.thought.opening == second.thought.opening
    )


def _agree(own: ResponseTemplate, form: ReplyFormat) -> bool:
    """Whether both read a reply alike. Only the format has a grammar, and streams arguments."""
    if not form.calls or own.has_reasoning != bool(form.thought):
        return False
    thought = form.thought and f"{plain(form.thought.opening)}\nHm.{plain(form.thought.closing)}"
    text = (thought or "") + formats.write_calls(form.calls[0], [PROBE_CALL])

    def read(new_reader: Callable[[Reply], Reader]) -> list[ReplyPart]:
        reply = Reply(new_reader)
        reply.push(text, armed=False)
        reply.flush(cut_short=False)
        return reply.take(delta=False)

    schemas = {tool.name: tool.parameters for tool in PROBE_TOOLS}
    ours = read(partial(FormatReader, form, schemas, False))
    return ours == read(partial(TemplateReader, own, "", PROBE_TOOLS))
