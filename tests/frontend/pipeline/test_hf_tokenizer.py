"""The tokenizer that a program gets is the one that transformers would load."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from engine_core.frontend.pipeline.hf_tokenizer import hf_tokenizer
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.models.text_files import read_model_files
from tests.processes import REAL_MODEL
from tests.tiny_tokenizers import BOS, EOS, byte_level, sentencepiece, tokenizer_files, wordpiece

TEXT = "Zoë's café , 🙂<|im_end|>\n\n  the cat"
MESSAGES = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": "It is"}]

MEMBERS = """
    bos_token eos_token pad_token unk_token bos_token_id eos_token_id pad_token_id unk_token_id
    all_special_ids special_tokens_map vocab_size chat_template model_max_length padding_side
    truncation_side is_fast"""


def everyday_results(tokenizer):
    ids = tokenizer.encode(TEXT)
    render = tokenizer.apply_chat_template
    return {name: getattr(tokenizer, name) for name in MEMBERS.split()} | {
        "vocabulary": (len(tokenizer), tokenizer.get_vocab(), tokenizer.get_added_vocab()),
        "ids": (ids, tokenizer.convert_tokens_to_ids("<|im_end|>")),
        "tokens": (tokenizer.tokenize(TEXT), tokenizer.convert_ids_to_tokens(ids)),
        "text": (tokenizer.decode(ids), tokenizer.batch_decode([ids], skip_special_tokens=True)),
        "batch": dict(tokenizer([TEXT, "a"], padding=True, truncation=True, max_length=8)),
        "chat text": render(MESSAGES[:1], tokenize=False, add_generation_prompt=True),
        "chat ids": dict(render(MESSAGES, continue_final_message=True)),
    }


def test_the_real_models_everyday_members_agree_with_transformers():
    folder = Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "*.jinja"]))
    ours = hf_tokenizer(read_model_files(folder), REAL_MODEL)
    assert everyday_results(ours) == everyday_results(AutoTokenizer.from_pretrained(folder))
    assert ours.name_or_path == REAL_MODEL


@pytest.mark.parametrize("make", [byte_level, sentencepiece, wordpiece])
def test_it_encodes_and_decodes_as_the_engine_does(make):
    backend = make()
    backend.enable_truncation(3)
    files = tokenizer_files(backend, clean_up_tokenization_spaces=True)
    ours, engines = hf_tokenizer(files, "m"), load_tokenizer(files)
    ids = engines.encode(TEXT)
    assert (ours.encode(TEXT), ours.decode(ids)) == (ids, engines.decode(ids))


def test_a_model_that_names_no_special_tokens_has_those_of_its_config():
    config = json.dumps({"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": -1}).encode()
    files = {"tokenizer.json": byte_level().to_str().encode(), "config.json": config}
    tokenizer = hf_tokenizer(files, "m")
    assert tokenizer.special_tokens_map == {"bos_token": "<s>", "eos_token": "</s>"}


def test_named_templates_are_chosen_as_in_transformers():
    files = tokenizer_files(chat_template={"default": "plain", "tool_use": "tools"})
    render = hf_tokenizer(files, "m").apply_chat_template
    assert render(MESSAGES, tokenize=False) == "plain"
    assert render(MESSAGES, tools=[{"type": "function"}], tokenize=False) == "tools"


def test_code_that_a_models_files_name_is_not_looked_for():
    remote = {"auto_map": {"AutoTokenizer": ["mine.Mine", None]}, "tokenizer_class": "Mine"}
    assert hf_tokenizer(tokenizer_files(**remote), "m").eos_token_id == EOS
