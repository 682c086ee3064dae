"""Builds a tokenizer.json from a GGUF file's vocabulary.

It gives llama.cpp's ids. Where llama.cpp is known to differ from the tokenizer that the model was
trained with, and the file says enough to tell, it gives the original's: docs/gguf.md lists those.
"""

import re
from collections import Counter
from typing import Any, NamedTuple

import msgspec
from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from engine_core.models.gguf.header import Metadata
from engine_core.models.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from engine_core.models.gguf.vocabulary import Vocabulary, setting
from engine_core.proto.errors import ConfigError

_SPACE = "\u2581"
_LONGEST_PIECE = 512  # that SentencePiece will train
_REMEDY = "Give the original model's tokenizer with --tokenizer."

_ADDED = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED}
_PADDING = re.compile(r"\[PAD\d+\]")  # older converters gave these any type


class Recipe(NamedTuple):
    """All of a tokenizer but its vocabulary."""

    words: PreTokenizer | None  # None for SentencePiece's pieces, which spell a space as ▁
    has_merges: bool
    adds_bos: bool
    space_before: str = "never"  # or the "first" text, or "always", so also after an added token
    nfc: bool = False


def read_recipe(metadata: Metadata) -> Recipe:
    """Refuses a tokenizer that is not known."""
    model = setting(metadata, "tokenizer.ggml.model", str, "")
    name = setting(metadata, "tokenizer.ggml.pre", str, "default")
    nfc = setting(metadata, "tokenizer.ggml.normalizer.nfc", bool, False)

    def adds_bos(default: bool) -> bool:
        return setting(metadata, "tokenizer.ggml.add_bos_token", bool, default)

    if model == "llama":
        spaced = setting(metadata, "tokenizer.ggml.add_space_prefix", bool, True)
        scheme = setting(metadata, "tokenizer.ggml.metaspace.prepend_scheme", str, "always")
        if scheme not in ("always", "first", "never"):
            raise ConfigError(f"the prepend_scheme {scheme!r:.40} is not known. {_REMEDY}")
        return Recipe(None, False, adds_bos(True), scheme if spaced else "never", nfc)
    if model == "gemma4" or (model, name) == ("gpt2", "gemma4"):
        return Recipe(None, True, adds_bos=True, nfc=nfc)  # its first files wrongly say no BOS
    if model != "gpt2":
        raise ConfigError(f"tokenizer.ggml.model is {model!r:.40}, which is not known. {_REMEDY}")
    if name == "default":
        raise ConfigError(
            f"tokenizer.ggml.pre does not name its pre-tokenizer, as in old files. {_REMEDY}"
        )
    if (words := PRE_TOKENIZERS.get(name)) is None:
        raise ConfigError(f"the pre-tokenizer {name!r:.40} is not known. {_REMEDY}")
    return Recipe(words, True, adds_bos(words.adds_bos), nfc=nfc)


def build_tokenizer(vocabulary: Vocabulary, recipe: Recipe) -> dict[str, Any]:
    tokens = vocabulary.tokens[: _count_without_padding(vocabulary)]
    if len(vocabulary.ids) < len(vocabulary.tokens):
        [(token, count)] = Counter(tokens).most_common(1)
        if count > 1:
            raise ConfigError(f"the vocabulary has {token!r:.40} {count} times. {_REMEDY}")
    added = _added_tokens(vocabulary, len(tokens))
    # As in the originals, added tokens at the end are not words of the model, which is how
    # grammars tell Qwen's <think> from Gemma's <table>. Any other must be, to keep its id.
    size = len(tokens)
    while size - 1 in added:
        size -= 1
    words = dict(zip(tokens, range(size), strict=False))

    tokenizer = _byte_level(recipe.words) if recipe.words else _sentencepiece(recipe.space_before)
    if recipe.nfc:
        later = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *later])
    described: dict[str, Any] = msgspec.json.decode(tokenizer.to_str())
    if recipe.adds_bos and (bos := vocabulary.roles.get("bos")) is not None:
        described["post_processor"] = _opening_with(tokens[bos], bos)
    unknown = vocabulary.roles.get("unk", size)
    described["model"] |= {
        "unk_token": tokens[unknown] if unknown < size and not recipe.words else None,
        "vocab": words,
        "merges": (_stored_merges if recipe.has_merges else _derived_merges)(vocabulary, words),
    }
    return described | {"added_tokens": list(added.values())}


def _byte_level(words: PreTokenizer) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=words.whole_words))
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in words.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(space_before: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, fuse_unk=True))
    if space_before == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        opening = [normalizers.Prepend(_SPACE)] if space_before == "always" else []
        tokenizer.normalizer = normalizers.Sequence([*opening, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    stripping = [] if space_before == "never" else [decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence([*steps, *stripping])
    return tokenizer


def _opening_with(text: str, token_id: int) -> Any:
    # A template would misread a token that holds a space or a colon, so this one has an alias.
    processor = processors.TemplateProcessing(
        single="bos $A",
        pair="bos $A bos:1 $B:1",
        special_tokens=[{"id": "bos", "ids": [token_id], "tokens": [text]}],
    )
    holder = Tokenizer(models.BPE())
    holder.post_processor = processor
    return msgspec.json.decode(holder.to_str())["post_processor"]


def _count_without_padding(vocabulary: Vocabulary) -> int:
    """A converter makes up tokens for the embedding's spare rows. They have no text."""
    tokens, size = vocabulary.tokens, len(vocabulary.tokens)
    least = max([*vocabulary.roles.values(), *vocabulary.stop_ids, 0]) + 1
    while size > least and (
        vocabulary.types[size - 1] == TokenType.UNUSED or _PADDING.fullmatch(tokens[size - 1])
    ):
        size -= 1
    return size


def _added_tokens(vocabulary: Vocabulary, size: int) -> dict[int, dict[str, Any]]:
    """Those that are found in a text before it is split, by id."""
    metadata, roles = vocabulary.metadata, vocabulary.roles
    structural = {*vocabulary.stop_ids, *(roles[name] for name in ("bos", "eos") if name in roles)}
    model, architecture = metadata["tokenizer.ggml.model"], metadata["general.architecture"]
    # The file has no place for these two facts of the originals. Phi-3's tokens swallow the
    # spaces after them, and the converter takes the mark of a control token off some of Gemma 4's.
    names = f"{architecture} {metadata.get('general.name')}"
    is_phi3 = model == "llama" and re.search(r"(?i)\bphi[- ]?3", names) is not None
    added = {}
    for token_id, kind in enumerate(vocabulary.types[:size]):
        if (kind in _ADDED or token_id in structural) and (text := vocabulary.tokens[token_id]):
            unmarked = model == "gemma4" and (text.startswith("<|") or text.endswith("|>"))
            added[token_id] = {
                "id": token_id,
                "content": text,
                "single_word": False,
                "lstrip": False,
                "rstrip": is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>"),
                "normalized": False,
                "special": kind != TokenType.USER_DEFINED or token_id in structural or unmarked,
            }
    return added


def _stored_merges(vocabulary: Vocabulary, words: dict[str, int]) -> list[str]:
    """Without those that no word could use, which the library would refuse."""
    if "tokenizer.ggml.merges" not in vocabulary.metadata:
        raise ConfigError(f"tokenizer.ggml.merges is missing. {_REMEDY}")
    usable = []
    for merge in setting(vocabulary.metadata, "tokenizer.ggml.merges", list[str], []):
        left, _, right = merge.partition(" ")
        if left in words and right in words and left + right in words and " " not in right:
            usable.append(merge)
    return usable


def _derived_merges(vocabulary: Vocabulary, words: dict[str, int]) -> list[str]:
    """SentencePiece joins the two neighbours that make the piece with the best score. So each way
    to make a piece is a merge, ranked by the piece's score."""
    mergeable, types = (TokenType.NORMAL, TokenType.USER_DEFINED), vocabulary.types
    scores = vocabulary.per_token("scores", float, 0.0)
    pieces = {
        text: scores[token_id]
        for text, token_id in words.items()
        if types[token_id] in mergeable and " " not in text and len(text) <= _LONGEST_PIECE
    }
    if len(set(pieces.values())) == 1:
        # A tokenizer.json has no scores to convert. SentencePiece numbers its pieces from the best
        # down, but for runs of spaces, which it joins last.
        pieces = {text: -(words[text] if text.strip(_SPACE) else len(words)) for text in pieces}
    # Of equals it joins the leftmost. Those are the runs of spaces, where that is the longest.
    ranked = sorted(sorted(pieces, key=len, reverse=True), key=pieces.__getitem__, reverse=True)
    return [
        f"{piece[:cut]} {piece[cut:]}"
        for piece in ranked
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
