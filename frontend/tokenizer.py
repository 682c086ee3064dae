"""A model's tokenizer, built from the files that its core sent. No code in them is ever run."""

import re
import tempfile
from pathlib import Path

import tokenizers

from engine_core.proto.errors import ConfigError
from engine_core.proto.model_files import SLOW_TOKENIZER_FILE_NAMES, read_text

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
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call releases the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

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
            spelling = self._backend.id_to_token(token_id) or ""
            if fallback := _BYTE_FALLBACK.fullmatch(spelling):
                return bytes.fromhex(fallback[1])
            if all(char in _BYTE_OF for char in spelling):
                return bytes(_BYTE_OF[char] for char in spelling)
        return text.encode()


def load_tokenizer(files: dict[str, bytes]) -> Tokenizer | None:
    """None for a model that has no tokenizer. It can still be given token ids."""
    try:
        if "tokenizer.json" in files:
            return Tokenizer(tokenizers.Tokenizer.from_str(read_text(files, "tokenizer.json")))
        if any(name in files for name in SLOW_TOKENIZER_FILE_NAMES):
            return Tokenizer(_convert_slow_tokenizer(files))
    except Exception as error:  # tokenizers raises nothing narrower
        raise ConfigError(f"Cannot read the model's tokenizer: {error}") from None
    return None


def _convert_slow_tokenizer(files: dict[str, bytes]) -> tokenizers.Tokenizer:
    from transformers import AutoTokenizer  # it takes seconds to import

    names = ("config.json", "tokenizer_config.json", "special_tokens_map.json")
    with tempfile.TemporaryDirectory() as folder:
        for name in files.keys() & {*names, *SLOW_TOKENIZER_FILE_NAMES}:
            Path(folder, name).write_bytes(files[name])
        converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    backend: tokenizers.Tokenizer = converted.backend_tokenizer
    return backend
