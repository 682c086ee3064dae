"""A folder's ids and templates, against those that transformers reads from it."""

import io
import json
import random
from functools import cache

import pytest
import sentencepiece as spm
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from engine_core import ConfigError, InvalidRequestError
from engine_core.frontend.chat.template import ChatTemplate
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.models.families import FAMILIES
from engine_core.models.text_files import read_model_files
from engine_core.proto.model_files import eos_token_ids
from tests.tiny_tokenizers import (
    BOS,
    EOS,
    WORDS,
    byte_level,
    sentencepiece,
    wordpiece,
    write_tokenizer,
)

NEW = ["<|end|>", "<|turn|>", "<tool>", "<img>", "Zebra"]
PIECES = [
    *WORDS,
    *NEW,
    "<s>",
    "</s>",
    "[SEP]",
    "The",
    "zebra",
    " ",
    " ",
    "  ",
    "\n",
    "é",
    "€",
    "12",
]
TEMPLATE = (
    "{{ bos_token }}NAME{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{{ m.content }}{{ eos_token }}{{ image_token }}{% endfor %}{{ tools | tojson }}"
)
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


def write_json(path, content):
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


@cache
def sentencepiece_model():
    model = io.BytesIO()
    spm.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(WORDS)]),
        model_writer=model,
        model_type="bpe",
        vocab_size=300,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return model.getvalue()


def vocabulary(tokenizer):
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def new_tokenizer(draw):
    """The model's type, and a tokenizer of transformers' with drawn settings."""

    def flags(*names):
        return {name: draw.random() < 0.5 for name in names if draw.random() < 0.7}

    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    adding = flags("add_bos_token", "add_eos_token")
    match draw.choice(["llama", "gemma2", "qwen2", "gpt2", "bert", "any"]):
        case "llama":
            spacing = flags("legacy", "add_prefix_space")
            made = transformers.LlamaTokenizer(**vocabulary(sentencepiece()), **adding, **spacing)
            return draw.choice(["llama", "mistral", "phi3"]), made
        case "gemma2":
            return "gemma2", transformers.GemmaTokenizer(**vocabulary(sentencepiece()), **adding)
        case "qwen2":
            return "qwen2", transformers.Qwen2Tokenizer(**vocabulary(byte_level()), **ends)
        case "gpt2":
            settings = adding | flags("add_prefix_space")
            return "gpt2", transformers.GPT2Tokenizer(**vocabulary(byte_level()), **settings)
        case "bert":
            settings = flags("do_lower_case", "strip_accents")
            return "bert", transformers.BertTokenizer(wordpiece().get_vocab(), **settings)
    backend = draw.choice([byte_level, sentencepiece])()
    settings = ends | adding | flags("split_special_tokens")
    return "llama", transformers.TokenizersBackend(tokenizer_object=backend, **settings)


def save(folder, draw):
    """As transformers saves a drawn tokenizer today. Returns it, and its added tokens."""
    model_type, tokenizer = new_tokenizer(draw)
    size = len(tokenizer)
    for text in draw.sample(NEW, draw.randrange(len(NEW) + 1)):
        flags = {name: draw.random() < 0.3 for name in ("lstrip", "rstrip", "normalized")}
        token = AddedToken(text, **flags)
        match draw.choice(["eos_token", "pad_token", "extra", "plain"]):
            case "plain":
                tokenizer.add_tokens([token])
            case "extra":
                tokenizer.add_special_tokens({"extra_special_tokens": [token]}, False)
            case name:
                tokenizer.add_special_tokens({name: token})
    names = draw.choice([["default"], ["default", "tool_use"], ["rag", "default"]])
    templates = {name: TEMPLATE.replace("NAME", name) for name in names}
    tokenizer.chat_template = templates if len(names) > 1 else templates["default"]
    tokenizer.save_pretrained(folder, save_jinja_files=draw.random() < 0.6)
    write_json(folder / "config.json", {"model_type": model_type})
    added = tokenizer.added_tokens_decoder
    return tokenizer, {token_id: added[token_id] for token_id in added if token_id >= size}


def move_added_tokens(folder, added, draw):
    """From tokenizer.json to one of the places where older versions and people put them."""
    stored = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=[t for t in stored if t["id"] not in added])
    config, texts = folder / "tokenizer_config.json", list(map(str, added.values()))
    match draw.randrange(5):
        case 0:
            edit_json(config, added_tokens_decoder={each.pop("id"): each for each in stored})
        case 1:
            write_json(folder / "added_tokens.json", {str(t): id for id, t in added.items()})
        case 2:
            edit_json(config, extra_special_tokens=None, additional_special_tokens=texts)
        case 3:
            write_json(folder / "special_tokens_map.json", {"eos_token": {"content": "<|end|>"}})
        case 4:
            edit_json(config, extra_special_tokens={"image_token": "<img>"})


def make_slow(folder):
    """With the vocabulary in the files that came before tokenizer.json, if its class has such."""
    kind = json.loads((folder / "tokenizer_config.json").read_text())["tokenizer_class"]
    if kind == "LlamaTokenizer":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    elif kind in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        byte_level().model.save(str(folder))
    elif kind == "BertTokenizer":
        wordpiece().model.save(str(folder))
    else:
        return
    (folder / "tokenizer.json").unlink()


def parts(tokenizer):
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    return described["added_tokens"], described["pre_tokenizer"]


def assert_reads_like(theirs, folder, draw):
    files = read_model_files(folder)
    ours, template = load_tokenizer(files), ChatTemplate(files)
    for _ in range(20):
        text = "".join(draw.choices(PIECES, k=draw.randrange(1, 8)))
        for with_ends in (True, False):
            assert ours.encode(text, with_ends) == theirs.encode(text, add_special_tokens=with_ends)
    assert eos_token_ids(files) == {theirs.eos_token_id} - {None}
    for tools in (None, TOOLS):
        chat = [{"role": "user", "content": text}]
        expected = theirs.apply_chat_template(chat, tools=tools, tokenize=False)
        assert template.render(chat, tools=tools) == expected


def check_a_saved_folder(folder, seed):
    draw = random.Random(seed)
    saved, added = save(folder, draw)
    if parts(transformers.AutoTokenizer.from_pretrained(folder)) != parts(saved):
        # It forgets `legacy=True`, and some tokens' flags. The model learnt from the saved one.
        assert_reads_like(saved, folder, draw)
        return
    if draw.random() < 0.6:
        move_added_tokens(folder, added, draw)
    if draw.random() < 0.3:
        make_slow(folder)
    assert_reads_like(transformers.AutoTokenizer.from_pretrained(folder), folder, draw)


@pytest.mark.parametrize("seed", range(80))
def test_ids_and_templates_equal_transformers_however_a_folder_was_saved(tmp_path, seed):
    check_a_saved_folder(tmp_path, seed)


# For these, transformers puts Qwen's byte-level parts around any vocabulary.
@pytest.mark.parametrize(
    "model_type", [each for each in FAMILIES if not each.startswith(("qwen2", "qwen3_5", "qwen4"))]
)
@pytest.mark.parametrize("settings", [{"legacy": False}, {"add_prefix_space": False}], ids=str)
def test_llama_2s_tokenizer_is_spaced_as_its_settings_say(tmp_path, model_type, settings):
    write_tokenizer(tmp_path, sentencepiece(), tokenizer_class="LlamaTokenizer", **settings)
    write_json(tmp_path / "config.json", {"model_type": model_type})
    ours = load_tokenizer(read_model_files(tmp_path))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("the cat</s>sat", "<s>the cat", " the</s> cat"):
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)[1:]) == theirs.decode(ours.encode(text)[1:])


def test_a_complete_tokenizer_keeps_its_bytes_and_its_own_way_of_splitting(tmp_path):
    stored = byte_level()
    digits = pre_tokenizers.Digits(individual_digits=True)
    stored.pre_tokenizer = pre_tokenizers.Sequence([digits, stored.pre_tokenizer])
    write_tokenizer(tmp_path, stored, tokenizer_class="GPT2Tokenizer", add_prefix_space=False)
    saved = (tmp_path / "tokenizer.json").read_bytes()
    assert read_model_files(tmp_path)["tokenizer.json"] == saved


@pytest.mark.parametrize(
    ("settings", "pools", "before", "after"),
    [
        ({"add_eos_token": True}, True, [BOS], [EOS]),
        ({"add_eos_token": True}, False, [BOS], []),
        ({"add_bos_token": False}, False, [BOS], []),
        ({"add_bos_token": False, "tokenizer_class": "LlamaTokenizerFast"}, False, [], []),
    ],
)
def test_the_tokens_around_a_text(tmp_path, settings, pools, before, after):
    tokenizer = load_tokenizer(read_model_files(write_tokenizer(tmp_path, **settings), pools=pools))
    assert tokenizer.encode("cat") == [*before, *tokenizer.encode("cat", False), *after]


def test_a_bos_that_only_the_settings_ask_for_is_added_once(tmp_path):
    stored = byte_level()
    for post_processor in (stored.post_processor, None):
        stored.post_processor = post_processor
        write_tokenizer(tmp_path, stored, tokenizer_class="LlamaTokenizerFast", add_bos_token=True)
        assert load_tokenizer(read_model_files(tmp_path)).encode("") == [BOS]


def test_berts_settings_go_on_top_of_its_normalizer(tmp_path):
    stored = wordpiece()
    stored.normalizer = normalizers.BertNormalizer(lowercase=False)
    write_tokenizer(tmp_path, stored, tokenizer_class="BertTokenizer", do_lower_case=True)
    assert load_tokenizer(read_model_files(tmp_path)).encode("CAT") == stored.encode("cat").ids[:3]


def test_an_embedder_that_lowercases_keeps_its_special_tokens(tmp_path):
    write_tokenizer(tmp_path, additional_special_tokens=["[SEP]"])
    cased = load_tokenizer(read_model_files(tmp_path))
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    assert load_tokenizer(read_model_files(tmp_path)).encode("CAT[SEP]") == cased.encode("cat[SEP]")


def test_named_templates_without_a_default_are_listed_and_can_be_chosen(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "rag.jinja").write_text("with documents")
    files, chat = read_model_files(write_tokenizer(tmp_path)), [{"role": "user", "content": "Hi"}]
    with pytest.raises(InvalidRequestError, match="no chat template by default, only rag"):
        ChatTemplate(files).render(chat)
    assert ChatTemplate(files, "rag").render(chat) == "with documents"


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (
            {"tokenizer.model": "version https://git-lfs"},
            r"none can be made from its tokenizer\.model",
        ),
        ({"vocab.txt": "a\nb"}, "LlamaTokenizer finds no vocabulary"),
        ({"tokenizer.json": "{"}, r"Cannot read the model's tokenizer\.json"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_is_refused_with_the_cause(tmp_path, contents, cause):
    write_json(tmp_path / "config.json", {"model_type": "llama"})
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    for name, content in contents.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=cause):
        read_model_files(tmp_path)
