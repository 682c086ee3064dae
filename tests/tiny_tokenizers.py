"""Tokenizers made on the spot: like GPT-2's, like Llama's and like BERT's."""

import json

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

SPECIALS = ["<s>", "</s>", "<|say|>", "<|pause|>", "<|hang|>", "<|fail|>"]
BOS, EOS, SAY, PAUSE, HANG, FAIL = range(len(SPECIALS))
WORDS = ["the", "cat", "sat", "on", "mat", "stop", "here", "hello", "world"]

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def _bpe(alphabet, space, **options):
    vocab = {token: index for index, token in enumerate([*SPECIALS, *alphabet])}
    merges = []
    for word in (space + word for word in WORDS):
        for length in range(2, len(word) + 1):
            if word[:length] not in vocab:
                vocab[word[:length]] = len(vocab)
                merges.append((word[: length - 1], word[length - 1]))
    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))
    tokenizer.add_special_tokens(SPECIALS[:SAY])
    # These direct the fake core. Were they special, a chat message could not hold them.
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in SPECIALS[SAY:]])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def byte_level():
    tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentencepiece():
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyzé"]
    tokenizer = _bpe(alphabet, "▁", byte_fallback=True)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


def wordpiece():
    """It stores padding and truncation, as MiniLM's does."""
    specials, letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"], "abcdefghijklmnopqrstuvwxyz"
    pieces = [*specials, *WORDS, *letters, *("##" + letter for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.enable_padding(length=8)
    tokenizer.enable_truncation(8)
    return tokenizer


def write_wordpiece(folder):
    """With no chat template and no EOS."""
    wordpiece().save(str(folder / "tokenizer.json"))
    return folder


def tokenizer_files(tokenizer=None, **config):
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE} | config
    return {
        "tokenizer.json": (tokenizer or byte_level()).to_str().encode(),
        "tokenizer_config.json": json.dumps(config).encode(),
        "generation_config.json": json.dumps({"eos_token_id": EOS}).encode(),
    }


def write_tokenizer(folder, tokenizer=None, **config):
    for name, content in tokenizer_files(tokenizer, **config).items():
        (folder / name).write_bytes(content)
    return folder
