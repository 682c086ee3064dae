"""Writes into a tokenizer.json what the files beside it say of the tokenizer.

Only what those files state is applied. transformers 5 also replaces a tokenizer's parts with those
of its class, which loses SmolLM2's splitting of digits, for one. That is not done here.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, models, processors

from engine_core.proto.errors import ConfigError
from engine_core.proto.model_files import read_json, read_text, special_tokens, tokenizer_settings

Json = dict[str, Any]

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# transformers adds these in this order, which decides the ids of those that are new.
_USUAL_NAMES = tuple(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))

# Models were trained with add_bos_token only if their tokenizer's class read it.
_READ_ADD_BOS = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")
_READ_ADD_PREFIX_SPACE = ("GPT2", "Roberta", "GPTNeoX")

# These models name Llama's tokenizer class, but transformers takes their tokenizer.json as it is.
_NOT_SPACED_AS_LLAMA = (
    *("ernie4_5", "ernie4_5_moe", "glm4_moe", "glm4_moe_lite", "granite", "internlm3", "jamba"),
    *("minicpm3", "ministral", "ministral3", "mistral", "mistral3", "mixtral", "phi3", "phimoe"),
)

_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def complete_tokenizer(files: dict[str, bytes], pools: bool) -> bytes:
    settings, text = tokenizer_settings(files), read_text(files, "tokenizer.json")
    kind = str(settings.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
    model_type = read_json(files, "config.json").get("model_type")
    try:
        # The vocabulary is most of the file, and is left unparsed.
        unparsed = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        stored: Json = {
            name: part if name == "model" else msgspec.json.decode(part)
            for name, part in unparsed.items()
        }
        parts = stored | _text_handling(stored, settings, kind, model_type)
        if read_json(files, "sentence_bert_config.json").get("do_lower_case"):
            parts |= _lowercasing(parts.get("normalizer"))
        parts |= _added_tokens(parts, files, settings)
        parts |= _ends(parts, special_tokens(files), _wanted_ends(settings, kind, pools))
    except ConfigError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise ConfigError(
            f"Cannot read the model's tokenizer.json with its tokenizer_config.json: {error}"
        ) from None
    return files["tokenizer.json"] if parts == stored else msgspec.json.encode(parts)


def _text_handling(parts: Json, settings: Json, kind: str, model_type: object) -> Json:
    """The parts that a tokenizer's class builds from its settings."""
    normalizer, splitter = parts.get("normalizer") or {}, parts.get("pre_tokenizer") or {}
    prefix_space = settings.get("add_prefix_space")
    if kind in ("Bert", "DistilBert", "MPNet") and normalizer.get("type") == "BertNormalizer":
        stated = {ours: settings[name] for name, ours in _BERT_SETTINGS.items() if name in settings}
        return {"normalizer": normalizer | stated}
    if kind in _READ_ADD_PREFIX_SPACE and splitter.get("type") == "ByteLevel":
        stated = {} if prefix_space is None else {"add_prefix_space": prefix_space}
        return {"pre_tokenizer": splitter | stated}
    if kind == "Llama" and model_type not in _NOT_SPACED_AS_LLAMA:
        if prefix_space is False:
            return _spaced(parts, "never")
        if settings.get("legacy") is False:
            return _spaced(parts, "first")
    return {}


def _spaced(parts: Json, scheme: str) -> Json:
    """SentencePiece opens a text with a space. An older tokenizer.json does that with a normalizer,
    which also puts one after each special token."""
    splitter = parts.get("pre_tokenizer") or {}
    steps = (parts.get("normalizer") or {}).get("normalizers", [])
    changed: Json = {}
    if not splitter and [step["type"] for step in steps] == ["Prepend", "Replace"]:
        splitter = {"type": "Metaspace", "replacement": "▁", "split": False}
        changed["normalizer"] = None
    if splitter.get("type") != "Metaspace":
        return {}
    changed["pre_tokenizer"] = splitter | {"prepend_scheme": scheme}
    if scheme == "never" and (steps := (parts.get("decoder") or {}).get("decoders")):
        kept = [step for step in steps if step["type"] != "Strip"]
        changed["decoder"] = parts["decoder"] | {"decoders": kept}
    return changed


def _lowercasing(normalizer: Json | None) -> Json:
    """As sentence-transformers does it, which leaves special tokens as they are."""
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    if {"type": "Lowercase"} in steps:
        return {}
    return {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}}


def _added_tokens(parts: Json, files: dict[str, bytes], settings: Json) -> Json:
    known = {each["content"]: _token(each) for each in parts.get("added_tokens", ())}
    named = list(_special_tokens(settings, special_tokens(files)))
    wanted = {
        token.content: token
        for token in _numbered_tokens(files, settings, known, {each.content for each in named})
        if token.content not in known or _state(token) != _state(known[token.content])
    }
    for token in named:
        if token.content not in known:
            wanted.setdefault(token.content, token)
    if not wanted:
        return {}
    tokenizer = Tokenizer.from_buffer(msgspec.json.encode(parts))
    tokenizer.add_tokens(list(wanted.values()))
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    return {"added_tokens": [{"id": token_id} | _state(token) for token_id, token in added]}


def _numbered_tokens(
    files: dict[str, bytes], settings: Json, known: dict[str, AddedToken], special: set[str]
) -> list[AddedToken]:
    """Those that are listed with an id, in its order."""
    if (listed := settings.get("added_tokens_decoder")) is not None:
        return [_token(listed[token_id]) for token_id in sorted(listed, key=int)]
    ids = read_json(files, "added_tokens.json")
    new = sorted(ids.keys() - known.keys(), key=ids.__getitem__)
    return [AddedToken(text, special=text in special) for text in new]


def _special_tokens(settings: Json, named: dict[str, str]) -> Iterator[AddedToken]:
    names = [name for name in dict.fromkeys([*_USUAL_NAMES, *named]) if name in named]
    listed = [settings.get(name) or named[name] for name in names]
    for name in ("extra_special_tokens", "additional_special_tokens"):
        if isinstance(settings.get(name), list):
            listed += settings[name]
    for each in filter(None, listed):
        yield _token((each if isinstance(each, dict) else {"content": each}) | {"special": True})


def _token(described: Json) -> AddedToken:
    flags = {flag: described[flag] for flag in _FLAGS if flag in described}
    return AddedToken(described["content"], **flags)


def _state(token: AddedToken) -> Json:
    return {name: getattr(token, name) for name in ("content", *_FLAGS)}


def _wanted_ends(settings: Json, kind: str, pools: bool) -> dict[str, bool]:
    """Whether a text opens with the BOS and closes with the EOS, where the settings decide it."""
    wanted = {}
    if kind in _READ_ADD_BOS and settings.get("add_bos_token") is not None:
        wanted["bos_token"] = bool(settings["add_bos_token"])
    # An embedder pools its EOS. After a prompt to continue, one is a leftover from training.
    if pools and settings.get("add_eos_token"):
        wanted["eos_token"] = True
    return wanted


def _ends(parts: Json, named: dict[str, str], wanted: dict[str, bool]) -> Json:
    """The post-processor, if it does not put the wanted tokens around a text."""
    if not wanted:
        return {}
    probe = Tokenizer(models.WordLevel({"$A": 0}, "$A"))
    described = msgspec.json.decode(probe.to_str())
    described["post_processor"] = parts.get("post_processor")
    stored = Tokenizer.from_buffer(msgspec.json.encode(described)).encode("$A").tokens
    at = stored.index("$A")
    ends = {"bos_token": stored[:at], "eos_token": stored[at + 1 :]}
    for name in wanted.keys() & named.keys():
        if wanted[name] != (named[name] in ends[name]):
            ends[name] = [*ends[name], named[name]] if wanted[name] else []
    before, after = ends.values()
    if (single := [*before, "$A", *after]) == stored:
        return {}
    ids = {each["content"]: each["id"] for each in parts["added_tokens"]}
    probe.post_processor = processors.TemplateProcessing(
        single=single,
        pair=[*single, *(f"{piece}:1" for piece in (*before, "$B", *after))],
        special_tokens=[(token, ids[token]) for token in (*before, *after)],
    )
    return {"post_processor": msgspec.json.decode(probe.to_str())["post_processor"]}
