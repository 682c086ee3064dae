"""A chat's whole path with no model: its prompt, the core's masks, and the reading of its reply."""

import functools
import itertools
import json
import re
from types import SimpleNamespace

import numpy as np

from engine_core import SamplingParams
from engine_core.frontend.chat.conversation import Chat, Tool
from engine_core.frontend.chat.turn import ChatModel
from engine_core.frontend.pipeline.input_processor import InputProcessor, RawRequest
from engine_core.frontend.pipeline.prompts import PromptReader
from engine_core.frontend.pipeline.request_state import Completion
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.proto.messages import EngineCoreOutput
from engine_core.runner.grammars.cache import Grammars
from tests.frontend.chat.call_templates import FORMATS
from tests.tiny_tokenizers import EOS, byte_level, tokenizer_files

QUESTION = [{"role": "user", "content": "Go"}]

_TAG = re.compile(r"<[^<>\s{}=]+>|\[[A-Z_]+\]")
_JOINED = ['">', '"}', "}}", '{"', '":', '",', ">\n", ">{", ">S", "=S", "\n\n", "</", ".<", "})"]
_keys = itertools.count()


def tool(name, strict=False, required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return Tool.function(name, "It helps.", schema, strict)


@functools.cache
def tokenizer(tags_are_tokens):
    """Some of its tokens run across the end of a marker, as those of real tokenizers do."""
    described = json.loads(byte_level().to_str())
    for text in _JOINED:
        first, second = text.replace("\n", "Ċ")
        described["model"]["vocab"][first + second] = len(described["model"]["vocab"])
        described["model"]["merges"].append([first, second])
    made = type(byte_level()).from_str(json.dumps(described))
    if tags_are_tokens:
        tags = {tag for each in FORMATS.values() for tag in _TAG.findall(each.template)}
        made.add_tokens(ordinary := ["<think>", "</think>", "<tool_call>", "</tool_call>"])
        made.add_special_tokens(sorted(tags - {"</parameter>", "</function>", *ordinary}))
    return made


@functools.cache
def grammars(tags_are_tokens):
    made = tokenizer(tags_are_tokens)
    return Grammars(tokenizer_files(made), made.get_vocab_size(), frozenset([EOS]))


class Model:
    def __init__(self, template, tags_are_tokens=True, *parsers, **config):
        self.tags_are_tokens = tags_are_tokens
        made = tokenizer(tags_are_tokens)
        files = tokenizer_files(made, chat_template=template, **config)
        info = SimpleNamespace(
            supported_tasks=("generate",),
            max_model_len=2**20,
            eos_token_ids=(EOS,),
            vocab_size=made.get_vocab_size(),
            image_token_id=None,
            pad_token_id=None,
        )
        self.tokenizer = load_tokenizer(files)
        prompts = PromptReader(info, files, self.tokenizer)
        self.chat = ChatModel(prompts, None, False, *parsers)
        self._inputs = InputProcessor(info, prompts, {})

    def turn(self, messages=QUESTION, params=None, **chat):
        prompt = self.chat.prompt(Chat(messages=messages, **chat))
        raw = RawRequest("r", prompt, SamplingParams(max_tokens=None, **params or {}))
        return Turn(self, self._inputs.prepare(raw))

    def written(self, reasoning="", text="", calls=(), **chat):
        """What the template makes of a reply, from where its generation prompt ends."""
        calls = [
            {
                "id": f"call0000{at}",
                "type": "function",
                "function": {"name": name, "arguments": given},
            }
            for at, (name, given) in enumerate(calls)
        ]
        reply = {"role": "assistant", "content": text, "reasoning_content": reasoning}
        render = functools.partial(self.chat.template.render, variables=chat.get("variables"))
        whole = render([*QUESTION, reply | {"tool_calls": calls}], add_generation_prompt=False)
        prompt = render(QUESTION)
        assert whole.startswith(prompt)
        return whole.removeprefix(prompt).removesuffix("</s>")


@functools.cache
def model(name, tags_are_tokens=True):
    return Model(FORMATS[name].template, tags_are_tokens)


class Turn:
    def __init__(self, model, prepared):
        self.model, self.prepared, self.request = model, prepared, prepared.request
        self.prompt = prepared.prompt

    def encode(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False)

    def output(self, reply, finish="stop"):
        """For a text or its tokens, as an unstreamed caller gets it."""
        completion = self._completion()
        token_ids = self.encode(reply) if isinstance(reply, str) else reply
        ending = [EOS] * (finish == "stop")
        completion.update(EngineCoreOutput(0, 0, token_ids + ending, None, finish))
        return completion.take(delta=False)

    def read(self, reply, finish="stop"):
        return summary(self.output(reply, finish).parts)

    def read_pieces(self, pieces, stops=None):
        """The parts of a stream whose text comes in these pieces, and the model's own text."""
        reader, parts, shown = self.prepared.reading.new_reader(stops), [], ""
        for piece in [*pieces, None]:
            text, stop = reader.flush(False) if piece is None else reader.push(piece, True)
            parts += reader.take(delta=True)
            shown += text
            if stop:
                break
        assert all(part.text for part in parts if part.kind != "call")
        return parts, shown

    def core(self):
        return Core(grammars(self.model.tags_are_tokens), self.request)

    def _completion(self):
        prepared = self.prepared
        return Completion(
            0, self.request, self.model.tokenizer, prepared.new_turn, prepared.reading
        )


def summary(parts):
    """The reasoning, the text, and each call's name and arguments."""
    texts, calls = {"reasoning": "", "text": ""}, {}
    for part in parts:
        if part.kind == "call":
            calls[part.index] = part.name, calls.get(part.index, ("", ""))[1] + part.text
        else:
            texts[part.kind] += part.text
    return texts["reasoning"], texts["text"], list(calls.values())


class Core:
    """What a core allows of one reply."""

    def __init__(self, grammars, request):
        self._grammars, self._key = grammars, (b"", next(_keys))
        if prepared := grammars.prepare(self._key, request):
            prepared.result()
        self._mask = grammars.mask(self._key, request)
        self._token_ids = list(request.prompt_token_ids)
        self.output = []

    def allowed(self):
        """None if there is no mask."""
        if not (edits := self._mask.edits(self._token_ids + self.output) if self._mask else []):
            return None
        bits = np.unpackbits(edits[0].bitmask.view(np.uint8), bitorder="little")
        return np.flatnonzero(bits).tolist()

    def write(self, token_ids):
        """Whether each is allowed in its turn."""
        for token_id in token_ids:
            if (allowed := self.allowed()) is not None and token_id not in allowed:
                return False
            self.output.append(token_id)
        return True

    def check(self):
        """It raises if the finished output breaks a schema."""
        if verdict := self._grammars.check(self._key):
            verdict.result()
