"""Checks every chat template in a folder: is its own tool call read back, and is no message lost?

transformers renders a reply with calls. That text is then treated as a model's output: the core's
grammar must allow each token, and the frontend must return the calls, streamed and not. No model is
needed. The tokenizer is a stand-in, with a token for each byte and for each of the template's tags.
"""

import contextlib
import itertools
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from engine_core.backends.batch import Allow
from engine_core.frontend.chat.conversation import Chat, Message, Tool
from engine_core.frontend.chat.turn import ChatModel
from engine_core.frontend.outputs import ReplyPart
from engine_core.frontend.pipeline.input_processor import (
    InputProcessor,
    PreparedRequest,
    RawRequest,
)
from engine_core.frontend.pipeline.prompts import PromptReader
from engine_core.frontend.pipeline.request_state import Completion
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.proto.errors import EngineError
from engine_core.proto.messages import CoreInfo, EngineCoreOutput
from engine_core.proto.sampling_params import SamplingParams
from engine_core.runner.grammars.cache import Grammars
from scripts.harness import new_parser

Call = tuple[str, dict[str, Any]]

EOS = 1
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TAG = re.compile(r"""<[^<>\s{}'"=]{2,40}>|<\|"\|>|\[/?[A-Z_]{3,}\]""")

PARAMETERS = {"text": "string", "copies": "integer", "urgent": "boolean", "tags": "array"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in PARAMETERS.items()},
    "required": ["text"],
}
TOOLS = [Tool.function(name, "Keeps a note.", SCHEMA) for name in ("save_note", "send_note")]
CALLS: list[Call] = [
    ("save_note", {"text": 'Milk, "2"\n\tand {é}', "copies": 2, "urgent": True, "tags": ["a", 1]}),
    ("send_note", {"text": "7"}),
]
QUESTION: Message = {"role": "user", "content": "Note this down."}


def calling(calls: list[Call], as_text: bool = False, prefix: str = "abcdefgh") -> Message:
    written = [
        {"name": name, "arguments": json.dumps(given) if as_text else given}
        for name, given in calls
    ]
    tool_calls = [
        {"id": f"{prefix}{at}", "type": "function", "function": function}
        for at, function in enumerate(written)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls}


HISTORY: list[Message] = [
    {"role": "system", "content": "word0"},
    {"role": "developer", "content": "word1"},
    {"role": "user", "content": "word2"},
    calling([("save_note", {"text": "word3"}), ("send_note", {"text": "word4"})], True, "call_x")
    | {"content": "word5"},
    {"role": "tool", "tool_call_id": "call_x0", "content": "word6"},
    {"role": "tool", "tool_call_id": "call_x1", "content": "word7"},
    {"role": "developer", "content": "word8"},
    {"role": "assistant", "content": "word9"},
    QUESTION,
]


def own_reply(template: str, calls: list[Call]) -> str | None:
    """What the template writes for these calls after its generation prompt, if it writes them."""

    def after_question(*reply: Message) -> str:
        tools: list[Any] = [tool.definition for tool in TOOLS]
        options: dict[str, Any] = SPECIAL_TOKENS | {"add_generation_prompt": not reply}
        text = render_jinja_template([[QUESTION, *reply]], tools, None, template, **options)[0][0]
        return str(text).rpartition(QUESTION["content"])[2]

    for as_text, content in itertools.product((False, True), ("", None)):
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            asking = after_question()
            written = after_question(calling(calls, as_text) | {"content": content})
            same = max(n for n in range(len(asking) + 1) if written.startswith(asking[:n]))
            shared = re.sub(r"<[^<>]*\Z", "", asking[:same])
            header = "".join(TAG.findall(asking)[-1:])
            reply = written.removeprefix(shared)
            reply = reply.removeprefix(header) if "think" not in header.lower() else reply
            ending = after_question({"role": "assistant", "content": "§"}).partition("§")[2]
            start = reply.index(calls[-1][0])
            ends = [at for tag in TAG.findall(ending) if (at := reply.find(tag, start)) >= 0]
            return reply[: min(ends, default=None)]
    return None


class Model:
    """A frontend's and a core's handling of one template, with nothing between them."""

    def __init__(self, template: str) -> None:
        alphabet = [*SPECIAL_TOKENS.values(), *pre_tokenizers.ByteLevel.alphabet()]
        made = Tokenizer(models.BPE({text: at for at, text in enumerate(alphabet)}, []))
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder = decoders.ByteLevel()
        made.add_special_tokens([*SPECIAL_TOKENS.values(), *sorted(set(TAG.findall(template)))])
        config = json.dumps(SPECIAL_TOKENS | {"chat_template": template})
        files = {"tokenizer.json": made.to_str().encode(), "tokenizer_config.json": config.encode()}
        limits = ("max_logprobs", "max_num_seqs", "block_size", "num_blocks", "max_backlog_bytes")
        unused: dict[str, Any] = dict.fromkeys(limits, 1)
        info = CoreInfo(
            boot_id="",
            model="",
            fingerprint={},
            supported_tasks=("generate",),
            vocab_size=made.get_vocab_size(),
            eos_token_ids=(EOS,),
            max_model_len=2**20,
            enable_prefix_caching=False,
            **unused,
        )
        prompts = PromptReader(info, files, load_tokenizer(files))
        self._tokenizer = prompts.require_tokenizer("prompt")
        self._chat, self._inputs = ChatModel(prompts), InputProcessor(info, prompts, {})
        self._grammars = Grammars(files, info.vocab_size, frozenset([EOS]))

    def prepare(self, messages: list[Message]) -> PreparedRequest:
        prompt = self._chat.prompt(Chat(messages=messages, tools=TOOLS))
        return self._inputs.prepare(RawRequest("r", prompt, SamplingParams(max_tokens=None)))

    def fault(self, reply: str, calls: list[Call]) -> str | None:
        prepared = self.prepare([QUESTION])
        token_ids = [*self._tokenizer.encode(reply, add_special_tokens=False), EOS]
        for streamed in (False, True):
            parts = self._read(prepared, token_ids, streamed)
            if text := "".join(part.text for part in parts if part.kind != "call"):
                return f"returned {text[:60]!r} as text"
            groups = [list(group) for _, group in itertools.groupby(parts, lambda part: part.index)]
            found = [(each[0].name, json.loads("".join(p.text for p in each))) for each in groups]
            if found != calls:
                return f"returned {found}"
        return self._grammar_fault(prepared, token_ids)

    def _read(self, prepared: PreparedRequest, ids: list[int], streamed: bool) -> list[ReplyPart]:
        completion = Completion(0, prepared.request, self._tokenizer, True, prepared.reading)
        parts = []
        for step in [[each] for each in ids] if streamed else [ids]:
            completion.update(EngineCoreOutput(0, 0, step, None, "stop" if EOS in step else None))
            parts += completion.take(delta=True).parts
        return parts

    def _grammar_fault(self, prepared: PreparedRequest, token_ids: list[int]) -> str | None:
        key, request = (b"", 0), prepared.request
        if compiling := self._grammars.prepare(key, request):
            compiling.result()
        mask, num_held = self._grammars.mask(key, request), 0
        for at, token_id in enumerate(token_ids):
            for edit in mask.edits(request.prompt_token_ids + token_ids[:at]) if mask else ():
                num_held += 1
                if (
                    isinstance(edit, Allow)
                    and not edit.bitmask[token_id // 32] >> token_id % 32 & 1
                ):
                    return f"its grammar stops at {self._tokenizer.decode(token_ids[: at + 1])!r}"
        return None if num_held else "no grammar holds its call"


def check(template: str) -> tuple[str, str]:
    """What became of its calls, and of a conversation's messages."""
    model = Model(template)
    try:
        prompt = model.prepare(HISTORY).prompt or ""
        lost = [word for word in re.findall(r"word\d", repr(HISTORY)) if word not in prompt]
        messages = f"lost {', '.join(lost)}" if lost else "all kept"
    except EngineError as error:
        messages = f"refused: {error}"
    cases = [
        (reply, calls) for calls in (CALLS[:1], CALLS) if (reply := own_reply(template, calls))
    ]
    try:
        faults = (model.fault(*case) for case in cases)
        return next(filter(None, faults), "read back" if cases else "writes none"), messages
    except (EngineError, ValueError) as error:
        return f"failed: {error}", messages


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, help="of .jinja files")
    totals = Counter[str]()
    for path in sorted(parser.parse_args().folder.glob("*.jinja")):
        calls, messages = check(path.read_text(encoding="utf-8"))
        print(f"{path.stem}: calls: {calls}; messages: {messages}", flush=True)
        totals.update(["templates", calls, messages])
    print(
        f"Of {totals['templates']} templates, {totals['templates'] - totals['writes none']} write "
        f"a call, {totals['read back']} get it back, and {totals['all kept']} keep every message."
    )


if __name__ == "__main__":
    main()
