"""A model's tokenizer, built from the files that its core sent. No code in them is ever run."""

import contextlib
import re
import secrets
from collections.abc import Collection, Iterable

import tokenizers

from engine_core.proto.errors import ConfigError
from engine_core.proto.model_files import read_text, tokenizer_settings

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # A tokenizer.json may store padding and truncation, which would change prompts silently.
        backend.no_padding()
        backend.no_truncation()
        self._backend = backend
        self._token_bytes: dict[int, bytes] = {}
        self._anchor = self.encode("a", add_special_tokens=False)[-1:]
        added = backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {each: token.content for each, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Without special tokens."""
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def shorten(self, text: str, num_tokens: int) -> str:
        """The start of a text, up to its first `num_tokens` tokens or the character before."""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
        if len(spans := encoding.offsets) <= num_tokens:
            return text
        # Tokens that share a character all have its span.
        return text[: min(spans[num_tokens - 1][1], spans[num_tokens][0])]

    def lay_out(self, first: str, second: str | None = None) -> list[tuple[int, int, int | None]]:
        """For each token of a text or a pair, with its special tokens: its id, its type id, and
        which of the texts it is from (None for a special token)."""
        encoding = self._backend.encode(first, second)
        return list(zip(encoding.ids, encoding.type_ids, encoding.sequence_ids, strict=True))

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """The ids, inside the special tokens that `encode` puts around a text."""
        layout = self.lay_out("a")
        inside = [at for at, (_, _, text) in enumerate(layout) if text is not None]
        around = [token_id for token_id, _, _ in layout]
        return [*around[: inside[0]], *token_ids, *around[inside[-1] + 1 :]]

    def literal_encoder(self, control_ids: Collection[int]) -> "LiteralEncoder":
        return LiteralEncoder(self._backend, control_ids)

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

    def spelling(self, token_id: int) -> str:
        """A token as the vocabulary writes it, such as "▁cat"."""
        return self._backend.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be a part of a character, and it is
        empty for an id that the model has and the tokenizer lacks."""
        if (known := self._token_bytes.get(token_id)) is None:
            known = self._token_bytes[token_id] = self._find_bytes(token_id)
        return known

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _find_bytes(self, token_id: int) -> bytes:
        # Decoders treat a text's first token differently, so put another in front.
        text = self.decode([*self._anchor, token_id])[len(self.decode(self._anchor)) :]
        if "\ufffd" in text:
            spelling = self.spelling(token_id)
            if fallback := _BYTE_FALLBACK.fullmatch(spelling):
                return bytes.fromhex(fallback[1])
            if all(char in _BYTE_OF for char in spelling):
                return bytes(_BYTE_OF[char] for char in spelling)
        return text.encode()


class LiteralEncoder:
    """Encodes a text in which some added tokens, the controls, are given by id and never spelled.

    Encoding the stretches between them one by one would get SentencePiece's spaces wrong, and the
    spaces that a token strips. So a twin of the tokenizer reads the whole text. It shares the
    vocabulary, and knows each control only by a secret alias.
    """

    def __init__(self, backend: tokenizers.Tokenizer, control_ids: Collection[int]) -> None:
        secret = secrets.token_hex(16)
        self._aliases = {each: f"\uffff{secret}{each}\uffff" for each in control_ids}
        added = backend.get_added_tokens_decoder()
        for token_id, alias in self._aliases.items():
            strips = {side: getattr(added[token_id], side) for side in ("lstrip", "rstrip")}
            added[token_id] = tokenizers.AddedToken(alias, normalized=False, **strips)
        twin = self._twin = tokenizers.Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        twin.add_tokens([added[token_id] for token_id in sorted(added)])

        # A vocabulary may hold a control as a word like any other, as a Unigram model's does.
        model, unknown = backend.model, set()
        with contextlib.suppress(Exception):  # from a model that has no token for the unknown
            unknown = {token.id for token in model.tokenize("\uffff")}
        self._real_ids = {
            token_id: [token.id for char in word for token in model.tokenize(char)]
            for token_id in set(control_ids) - unknown
            if (word := model.id_to_token(token_id))
        }
        real_ids = {token.content: token_id for token_id, token in added.items()}
        for twin_id, token in twin.get_added_tokens_decoder().items():
            self._real_ids[twin_id] = [real_ids[token.content]]

    def encode(self, pieces: Iterable[str | int]) -> list[int]:
        """Texts and controls, without special tokens around them."""
        text = "".join(each if isinstance(each, str) else self._aliases[each] for each in pieces)
        [encoding] = self._twin.encode_batch_fast([text], add_special_tokens=False)
        return [real for each in encoding.ids for real in self._real_ids.get(each, (each,))]


def load_tokenizer(files: dict[str, bytes]) -> Tokenizer | None:
    """None for a model that has no tokenizer. It can still be given token ids."""
    if "tokenizer.json" not in files:
        return None
    try:
        backend = tokenizers.Tokenizer.from_str(read_text(files, "tokenizer.json"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise ConfigError(f"Cannot read the model's tokenizer.json: {error}") from None
    # The one setting of a tokenizer that its file has no place for.
    backend.encode_special_tokens = bool(tokenizer_settings(files).get("split_special_tokens"))
    return Tokenizer(backend)
