"""The files that transformers keeps beside a model's weights, made from a GGUF file's metadata."""

from typing import Any

from engine_core.models.gguf.header import Metadata
from engine_core.models.gguf.tokenizer import build_tokenizer, read_recipe
from engine_core.models.gguf.vocabulary import Vocabulary, setting
from engine_core.proto.model_files import OPENS_CHAT_WITH_BOS

Json = dict[str, Any]

_TEMPLATE = "tokenizer.chat_template"

_SAMPLING = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
}


def has_tokenizer(metadata: Metadata) -> bool:
    return metadata.length("tokenizer.ggml.tokens") > 0


def tokenizer_files(metadata: Metadata) -> dict[str, Json]:
    if not has_tokenizer(metadata):
        return {}
    recipe, vocabulary = read_recipe(metadata), Vocabulary(metadata)
    tokenizer = build_tokenizer(vocabulary, recipe)
    # To name an ordinary word, as some files do for padding, would make a special token of it.
    added = {each["id"]: each["content"] for each in tokenizer["added_tokens"]}
    settings: Json = {
        f"{role}_token": added[each] for role, each in vocabulary.roles.items() if each in added
    }
    settings["add_eos_token"] = setting(metadata, "tokenizer.ggml.add_eos_token", bool, False)
    # llama.cpp adds it to a chat as to any text, so makers of files take it out of templates.
    settings[OPENS_CHAT_WITH_BOS] = recipe.adds_bos
    if templates := _chat_templates(metadata):
        settings["chat_template"] = templates
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": settings}


def _chat_templates(metadata: Metadata) -> dict[str, str]:
    keys = (key for key in metadata if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."))
    found = {
        key[len(_TEMPLATE) + 1 :] or "default": setting(metadata, key, str, "") for key in keys
    }
    return {name: source for name, source in found.items() if source}


def generation_config(metadata: Metadata) -> Json:
    settings: Json = {
        name: setting(metadata, key, kind, 0)
        for suffix, (name, kind) in _SAMPLING.items()
        if (key := f"general.sampling.{suffix}") in metadata
    }
    if stop_ids := Vocabulary(metadata).stop_ids:
        settings["eos_token_id"] = stop_ids
    return settings
