"""GGUF files that are little but a header, and tokenizers as a converter puts them into one."""

import json

import gguf
import numpy as np
from gguf import TokenType

_TINY_LLAMA = {
    "block_count": 1,
    "context_length": 64,
    "embedding_length": 32,
    "feed_forward_length": 32,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
_BLOCK = ("attn_norm", "attn_q", "attn_k", "attn_v", "attn_output")
_BLOCK += ("ffn_norm", "ffn_gate", "ffn_up", "ffn_down")
TENSORS = {
    f"{name}.weight": np.zeros(32 if "norm" in name else (32, 32), np.float32)
    for name in ("token_embd", "output_norm", *(f"blk.0.{each}" for each in _BLOCK))
}


def write_header(path, metadata=None, tensors=None, architecture="llama", **writer_options):
    """Returns the file, or its first part. A key given as None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    own = {f"{architecture}.{key}": value for key, value in _TINY_LLAMA.items()}
    for key, value in (own | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (TENSORS if tensors is None else tensors).items():
        values, kind = values if isinstance(values, tuple) else (values, None)
        writer.add_tensor(name, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def tokenizer_metadata(tokenizer, size=0, model="gpt2", **keys):
    """Of a BPE tokenizer of the `tokenizers` library, padded to `size` tokens."""
    described, added = json.loads(tokenizer.to_str()), tokenizer.get_added_tokens_decoder()
    tokens = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    types = [TokenType.BYTE if each.startswith("<0x") else TokenType.NORMAL for each in tokens]
    for token_id, token in added.items():
        types[token_id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    padding = range(len(tokens), size)
    stated = {
        "model": model,
        "tokens": tokens + [f"[PAD{each}]" for each in padding],
        "token_type": list(map(int, types + [TokenType.UNUSED] * len(padding))),
        "merges": list(map(" ".join, described["model"]["merges"])),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (stated | keys).items()}
