import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from gguf import TokenType

from engine_core.frontend.chat.template import ChatTemplate
from engine_core.frontend.pipeline.detokenizer import Detokenizer
from engine_core.frontend.pipeline.hf_tokenizer import hf_tokenizer
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from engine_core.proto.errors import ConfigError
from engine_core.proto.generation_config import sampling_defaults
from engine_core.proto.model_files import eos_token_ids, read_json, special_tokens
from engine_core.runner.grammars.vocabulary import Vocabulary
from tests import tiny_tokenizers
from tests.gguf_headers import tokenizer_metadata, write_header
from tests.processes import REAL_MODEL, ROOT

PROSE = (ROOT / "CONTRIBUTING.md").read_text()
PIECES = [*PROSE.split()[:200], *" " * 60, *"\n\n\t'.é猫🦙07", "   ", " " * 40, "\r\n", "12345"]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=seed)) for seed in range(100)]
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def files_of(tmp_path):
    def files_of(metadata, pools=False, **options):
        path = write_header(tmp_path / "m.gguf", metadata, **options)
        return Checkpoint.open(str(path), None, with_weights=True).text_files(pools=pools)

    return files_of


def byte_level(*, special=(), plain=(), size=0, **keys):
    tokenizer = tiny_tokenizers.byte_level()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(plain))
    usual = {"pre": "gpt-2", "bos_token_id": 0, "eos_token_id": 1}
    return tokenizer_metadata(tokenizer, size, **usual | keys)


def test_the_real_models_tokenizer_comes_back_from_a_file(files_of):
    original = load_tokenizer(Checkpoint.open(REAL_MODEL, None, with_weights=False).text_files())
    ours = load_tokenizer(files_of(tokenizer_metadata(original._backend, pre="smollm")))
    texts = [*TEXTS, PROSE, "<|im_start|>user\nHi<|im_end|>\n"]
    assert ours.encode_batch(texts) == original.encode_batch(texts)
    assert ours.special_ids == original.special_ids


@pytest.fixture(scope="module")
def pieces():
    """A SentencePiece model that is trained as Llama's was, and its metadata."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()),
        model_writer=model,
        vocab_size=1200,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["<b>"],
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(model.vocab_size())
    types = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, TokenType.USER_DEFINED]
    types += [TokenType.BYTE if model.is_byte(each) else TokenType.NORMAL for each in ids[4:]]
    return model, {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(map(model.id_to_piece, ids)),
        "tokenizer.ggml.scores": list(map(model.get_score, ids)),
        "tokenizer.ggml.token_type": list(map(int, types)),
    }


@pytest.mark.parametrize("scored", [True, False])
def test_scores_give_the_ids_of_sentencepiece(files_of, pieces, scored):
    model, metadata = pieces
    unscored = {"tokenizer.ggml.scores": [-1000.0] * model.vocab_size()}
    ours = load_tokenizer(files_of(metadata if scored else metadata | unscored))
    for text in [*TEXTS, PROSE]:
        assert (ids := ours.encode(text)) == model.encode(text, add_bos=True)
        stream = Detokenizer(ours, [], skip_special_tokens=True)
        assert "".join(map(stream.push, ids)) == text


def test_of_runs_of_spaces_with_one_score_the_leftmost_grows_first(files_of):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "▁▁", "▁▁▁▁", "▁▁▁", "▁a"]
    scores = [0.0] * 5 + [-1e9] * 3 + [-1.0]
    stated = {"model": "llama", "tokens": tokens, "scores": scores}
    ours = load_tokenizer(files_of({f"tokenizer.ggml.{k}": v for k, v in stated.items()}))
    assert [tokens[each] for each in ours.encode(" " * 7 + "a")] == ["<s>", "▁▁▁▁", "▁▁▁", "▁a"]


@pytest.mark.parametrize(
    ("keys", "spelled"),
    [
        ({}, "<s>▁a</s>▁▁a<b>▁a"),
        ({"tokenizer.ggml.metaspace.prepend_scheme": "first"}, "<s>▁a</s>▁a<b>a"),
        ({"tokenizer.ggml.add_space_prefix": False}, "<s>a</s>▁a<b>a"),
        ({"tokenizer.ggml.add_bos_token": False}, "▁a</s>▁▁a<b>▁a"),
        ({"general.name": "Phi 3"}, "<s>▁a</s>▁a<b>▁a"),
    ],
)
def test_the_file_says_where_sentencepiece_puts_a_space(files_of, pieces, keys, spelled):
    ours = load_tokenizer(files_of(pieces[1] | keys))
    assert "".join(map(ours.spelling, ours.encode("a</s> a<b>a"))) == spelled


def test_gemma_4_has_merges_of_pieces_and_always_a_bos(files_of):
    original = tiny_tokenizers.sentencepiece()
    original.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    original.add_tokens(['<|"|>', "<think>"])
    metadata = tokenizer_metadata(original, model="gemma4", bos_token_id=0, add_bos_token=False)
    ours = load_tokenizer(files_of(metadata))
    assert ours.encode(text := 'the cat\n<|"|> sat 猫') == original.encode(text).ids
    assert ours.decode(ours.encode(' a<|"|><think>'), skip_special_tokens=True) == " a<think>"


SPLITS = {
    "gpt-2": "He|'ll| getURL|(|12345|);|\n|/|a|\u0301| 猫b",
    "smollm": "He|'ll| getURL|(|1|2|3|4|5|);|\n|/|a|\u0301| 猫b",
    "llama-bpe": "He|'ll| getURL|(|123|45|);\n|/a|\u0301| 猫b",
    "qwen2": "He|'ll| getURL|(|1|2|3|4|5|);\n|/a|\u0301| 猫b",
    "qwen35": "He|'ll| getURL|(|1|2|3|4|5|);\n|/a\u0301| 猫b",
    "gpt-4o": "He'll| get|URL|(|123|45|);\n/|a\u0301| 猫b",
    "tekken": "He|'ll| get|URL|(|1|2|3|4|5|);\n/|a\u0301| 猫b",
    "tekken-num3": "He|'ll| get|URL|(|12|345|);\n/|a\u0301| 猫b",
    "minicpm5": "He|'ll| getURL|(|123|45|);\n|/a|\u0301| 猫b",
    "deepseek-v3": "He|'ll| getURL|(|123|45|);\n|/a|\u0301| |猫|b",
    "deepseek-llm": "He|'|ll| getURL|(|12345|);|\n|/|a|\u0301 |猫|b",
    "deepseek-coder": "He|'|ll| getURL|(|1|2|3|4|5|);|\n|/|a|\u0301| |猫|b",
}


def test_every_pre_tokenizer_splits_words_in_its_own_way(files_of):
    tested = {PRE_TOKENIZERS[name].patterns for name in SPLITS}
    assert tested == {each.patterns for each in PRE_TOKENIZERS.values()}
    for name, marked in SPLITS.items():
        built = tokenizers.Tokenizer.from_buffer(files_of(byte_level(pre=name))["tokenizer.json"])
        words = built.pre_tokenizer.pre_tokenize_str(text := marked.replace("|", ""))
        assert "|".join(text[start:end] for _, (start, end) in words) == marked, name


def test_a_text_is_composed_if_the_file_says_so(files_of):
    plain = load_tokenizer(files_of(byte_level()))
    composing = load_tokenizer(files_of(byte_level(**{"normalizer.nfc": True})))
    assert composing.encode("e\u0301") == plain.encode("é") != plain.encode("e\u0301")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "new"}, r"the pre-tokenizer 'new' is not known\. .* --tokenizer"),
        ({"pre": "default"}, r"does not name its pre-tokenizer.* --tokenizer"),
        ({"pre": None}, r"does not name its pre-tokenizer.* --tokenizer"),
        ({"model": "rwkv"}, r"model is 'rwkv', which is not known\. .* --tokenizer"),
        ({"merges": None}, r"merges is missing"),
        ({"token_type": [1, 1]}, r"token_type has 2 values for \d+ tokens"),
        ({"tokens": ["a", "b", "a"]}, "has 'a' 2 times"),
        ({"tokens": [1, 2]}, r"tokenizer\.ggml\.tokens is unusable"),
        ({"eos_token_id": "1"}, r"eos_token_id is unusable"),
    ],
)
def test_a_tokenizer_that_is_not_known_or_not_sound_is_refused(files_of, keys, cause):
    with pytest.raises(ConfigError, match=f"m.gguf'. In its metadata: .*{cause}"):
        files_of(byte_level(**keys))


def test_user_defined_tokens_are_text_and_padding_is_nothing(files_of):
    files = files_of(byte_level(special=["<|im_end|>"], plain=["<think>"], size=320))
    ours, grammars = load_tokenizer(files), Vocabulary(files, 320, frozenset(eos_token_ids(files)))
    think, end = ours.encode("<think><|im_end|>")
    assert ours.decode([think, end, 319], skip_special_tokens=True) == "<think>"
    assert len(ours.encode("[PAD319]")) == 8
    # A grammar names <think> as a token, and never spells a string with it.
    assert [grammars.token_bytes[each] for each in (think, end, 319)] == [b""] * 3
    assert grammars.token_bytes[ours.encode(" cat")[0]] == b" cat"


@pytest.mark.parametrize(
    ("tokens", "stops"),
    [
        ({"special": ["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"]}, "<|eot_id|> <|eom_id|>"),
        ({"special": ["<|end|>", "<|fim_pad|>"]}, "<|end|> <|fim_pad|>"),
        ({"special": ["<|return|>", "<|end|>", "<|call|>"]}, "<|return|> <|call|>"),
        ({"plain": ["<end_of_turn>", "<PAD>"]}, "<end_of_turn>"),
        ({"eot_token_id": 2, "eom_token_id": 3, "fim_sep_token_id": 9999}, "<|say|> <|pause|>"),
    ],
)
def test_stop_tokens_are_found_by_their_role_or_their_text(files_of, tokens, stops):
    ours = load_tokenizer(files := files_of(byte_level(**tokens)))
    assert set(map(ours.spelling, eos_token_ids(files))) == {"</s>", *stops.split()}
    assert eos_token_ids(files) <= ours.special_ids


def test_a_word_that_is_spelled_as_an_ending_or_named_for_padding_stays_a_word(files_of):
    metadata = byte_level(eos_token_id=0, padding_token_id=6)
    metadata["tokenizer.ggml.token_type"][1] = int(TokenType.NORMAL)
    ours = load_tokenizer(files := files_of(metadata))
    assert eos_token_ids(files) == ours.special_ids == {0}
    assert special_tokens(files) == {"bos_token": "<s>", "eos_token": "<s>"}


def test_only_a_model_that_pools_closes_a_text_with_its_eos(files_of):
    metadata = byte_level(add_bos_token=True, add_eos_token=True)
    assert load_tokenizer(files_of(metadata)).encode("") == [0]
    assert load_tokenizer(files_of(metadata, pools=True)).encode("") == [0, 1]


@pytest.mark.parametrize(
    ("keys", "opening", "rendered"),
    [
        ({"pre": "llama-bpe"}, "", "<s>Hi"),
        ({"pre": "llama-bpe"}, "{{ bos_token }}", "<s>Hi"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "", "Hi"),
        ({"pre": "qwen2"}, "", "Hi"),
    ],
)
def test_a_chat_opens_with_one_bos_if_the_file_adds_one(files_of, keys, opening, rendered):
    template = {"tokenizer.chat_template": opening + "{{ messages[0].content }}"}
    files = files_of(byte_level(**keys) | template)
    assert ChatTemplate(files).render(CHAT) == rendered
    assert hf_tokenizer(files, "m").apply_chat_template(CHAT, tokenize=False) == rendered


def test_named_templates_and_sampling_defaults_come_from_the_file(files_of):
    stated = {
        "tokenizer.chat_template": "usual{{ eos_token }}",
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "tools",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.penalty_repeat": 1.05,
    }
    files = files_of(byte_level() | stated)
    assert ChatTemplate(files).render(CHAT) == "usual</s>"
    assert ChatTemplate(files).render(CHAT, tools=[{"type": "function"}]) == "tools"
    defaults = sampling_defaults(read_json(files, "generation_config.json"))
    assert defaults == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05}
    assert json.loads(files["config.json"])["eos_token_id"] == 1
