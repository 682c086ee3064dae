"""The model's tokenizer as an object of transformers, for a program's own use.

It is built from the files that a core sent, so it gives the ids that the engine gives. It is always
of the generic class: `AutoTokenizer` would import torch, and files can name code for it to run.
"""

from typing import TYPE_CHECKING, Any

import tokenizers

from engine_core.frontend.pipeline.sandbox import render_template
from engine_core.proto.model_files import (
    OPENS_CHAT_WITH_BOS,
    chat_templates,
    read_json,
    read_text,
    special_tokens,
    tokenizer_settings,
    unnamed_special_tokens,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_SETTINGS = (
    "model_input_names",
    "model_max_length",
    "padding_side",
    "response_template",
    "split_special_tokens",
    "truncation_side",
)
"""Those of tokenizer_config.json that its tokenizer.json does not hold. With no
`clean_up_tokenization_spaces`, `decode` gives the text that the engine gives."""


def hf_tokenizer(files: dict[str, bytes], model: str) -> "PreTrainedTokenizerFast":
    from transformers import PreTrainedTokenizerFast  # it takes a second to import

    backend = tokenizers.Tokenizer.from_str(read_text(files, "tokenizer.json"))
    backend.no_padding()
    backend.no_truncation()
    settings, templates = tokenizer_settings(files), chat_templates(files)
    options = {name: settings[name] for name in _SETTINGS if settings.get(name) is not None}
    options |= _special_tokens(files, backend)
    if str(settings.get("tokenizer_class")).startswith("Bert"):
        options.setdefault("model_input_names", ["input_ids", "token_type_ids", "attention_mask"])
    if settings.get(OPENS_CHAT_WITH_BOS) and (bos := options.get("bos_token")):
        named = special_tokens(files)
        templates = {name: _opening_with(bos, each, named) for name, each in templates.items()}
    if templates:
        only_one = templates.keys() == {"default"}
        options["chat_template"] = templates["default"] if only_one else templates
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **options)  # type: ignore[no-untyped-call]
    tokenizer.name_or_path = model  # only now, or transformers might look the name up on the hub
    return tokenizer


def _opening_with(bos: str, template: str, named: dict[str, Any]) -> str:
    """The template, with the BOS in front if a sample chat shows that it writes none."""
    chat = [{"role": "user", "content": "Hi"}]
    try:
        text = render_template(template, chat, **named)
    except Exception:  # a template is a program, and may raise anything
        return template
    return template if text.lstrip().startswith(bos) else "{{ bos_token }}" + template


def _special_tokens(files: dict[str, bytes], backend: tokenizers.Tokenizer) -> dict[str, Any]:
    """Older models, such as GPT-2, leave them to their class, and have only ids in config.json."""
    config = read_json(files, "config.json")
    added = backend.get_added_tokens_decoder()
    named: dict[str, Any] = special_tokens(files) or {
        name: added[token_id].content
        for name in ("bos_token", "eos_token", "pad_token")
        if isinstance(token_id := config.get(f"{name}_id"), int) and token_id in added
    }
    if unnamed := unnamed_special_tokens(files):
        named["extra_special_tokens"] = unnamed
    return named
