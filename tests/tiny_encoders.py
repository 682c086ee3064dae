"""Tiny encoders and classifiers that transformers itself builds and saves."""

import torch
from transformers import AutoConfig, AutoModel

_SIZES = {"hidden_size": 48, "intermediate_size": 100, "num_attention_heads": 4}
_LAYERS = {"num_hidden_layers": 2}

TINY_CONFIGS = {
    "bert": _SIZES | _LAYERS,
    "roberta": _SIZES | _LAYERS,
    "mpnet": _SIZES | _LAYERS,
    "distilbert": {"dim": 48, "hidden_dim": 100, "n_heads": 4, "n_layers": 2},
    "modernbert": _SIZES
    | {"num_hidden_layers": 4, "local_attention": 12, "max_position_embeddings": 512}
    | {"global_rope_theta": 2000.0, "local_rope_theta": 50.0}
    | {f"{kind}_token_id": 0 for kind in ("pad", "bos", "eos", "cls", "sep")},
    "qwen3": _SIZES
    | _LAYERS
    | {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512},
}
LABELS = {"id2label": {0: "bad", 1: "fair", 2: "good"}}


def write_tiny(folder, family, kind=AutoModel, *, seed=0, **settings):
    """Every gain and bias is random too, where transformers would start from ones and zeros."""
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **{"vocab_size": 512} | TINY_CONFIGS[family] | settings)
    model = kind.from_config(config)
    for name, weight in model.named_parameters():
        if "relative_attention_bias" in name:
            weight.data.normal_(0, 1)
        elif weight.ndim == 2:
            weight.data.normal_(0, 1.5 / weight.shape[1] ** 0.5)
        elif name.endswith("bias"):
            weight.data.normal_(0, 0.3)
        else:
            weight.data.uniform_(0.7, 1.3)
    model.save_pretrained(folder)
    return folder
