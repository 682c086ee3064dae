"""Tiny checkpoints with an MTP head, named as on the hub, and such a head in torch."""

import json

import numpy as np
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.models.decoding import rewrite, weights_of
from tests.models.test_decoder import transformers_model
from tests.tiny_models import write_tiny_model
from tests.tiny_tokenizers import write_tokenizer

_ATTENDS = {"full_attention_interval": 1}
# What makes a model of one layer like the head's.
MTP_FAMILIES = {
    "qwen3_next": _ATTENDS | {"mlp_only_layers": []},
    "qwen3_5_text": _ATTENDS,
    "qwen3_5_moe_text": _ATTENDS,
    "deepseek_v3": {"first_k_dense_replace": 0},
    "glm4_moe": {"first_k_dense_replace": 0},
    "glm4_moe_lite": {"mlp_layer_types": ["sparse"]},
}
WIDTH = 64


def write_with_random_head(folder, family):
    """The head's layer and last norm are also kept as a model of one layer, for `TorchHead`."""
    sparse_last = {"mlp_layer_types": ["dense", "sparse"]} if family == "glm4_moe_lite" else {}
    write_tokenizer(write_tiny_model(folder, family, **sparse_last))
    own = {"seed": 1, "num_hidden_layers": 1} | MTP_FAMILIES[family]
    lent = weights_of(write_tiny_model(folder / "head", family, **own))
    layer, (embedding, hidden, projection, final) = _names(folder)
    random, offset = np.random.default_rng(2), family.startswith("qwen")
    head = _moved(lent, "model.layers.0.", layer) | {final: lent["model.norm.weight"]}
    head[projection] = random.normal(0, 0.1, (WIDTH, 2 * WIDTH))
    head |= {name: random.uniform(0.5, 1.5, WIDTH) - offset for name in (embedding, hidden)}
    if not offset:
        main = weights_of(folder)
        head[f"{layer}embed_tokens.weight"] = main["model.embed_tokens.weight"]
        head[f"{layer}shared_head.head.weight"] = main["lm_head.weight"]
    return rewrite(folder, {name: each.astype(np.float32) for name, each in head.items()})


def write_with_stream_head(folder):
    """A Qwen4, of the one type whose head transformers loads, if its last layer attends."""
    own = {"model_type": "qwen4_moe_text", "architectures": ["Qwen4MoeForCausalLM"]}
    own |= {"num_hidden_layers": 2, "ple_layer_ids": [1], "mtp_num_hidden_layers": 1}
    write_tokenizer(write_tiny_model(folder, "qwen4_exp_text", **own))
    own = {"seed": 1, "num_hidden_layers": 1, "ple_layer_ids": []} | _ATTENDS
    lent = weights_of(write_tiny_model(folder / "head", "qwen4_exp_text", **own))
    head, random = _moved(lent, "model.", "mtp."), np.random.default_rng(2)
    del head["mtp.embed_tokens.weight"]
    for name, width in {"embedding": WIDTH, "hidden": 3 * WIDTH}.items():
        head[f"mtp.pre_fc_norm_{name}.weight"] = random.uniform(-0.5, 0.5, width)
        head[f"mtp.fc_{name}.weight"] = random.normal(0, 0.1, (WIDTH, WIDTH))
    return rewrite(folder, {name: each.astype(np.float32) for name, each in head.items()})


def write_with_good_head(folder):
    """A Qwen3.5 in which only the last layer counts, and whose head is a copy of that layer.

    The head is fed the bare embeddings. So it is the model itself, but for the text's first token,
    and is mostly right as long as what it has cached is.
    """
    write_tokenizer(write_tiny_model(folder, "qwen3_5_text", num_hidden_layers=2))
    main, zeros = weights_of(folder), np.zeros(WIDTH, np.float32)
    for name in ("linear_attn.out_proj", "mlp.down_proj"):
        main[f"model.layers.0.{name}.weight"] *= 0
    main["model.layers.1.self_attn.o_proj.weight"] *= 8
    main["lm_head.weight"] *= 3
    embeddings = main["model.embed_tokens.weight"]
    embeddings /= np.sqrt((embeddings**2).mean(1, keepdims=True))
    layer, (embedding, hidden, projection, final) = _names(folder)
    head = {embedding: zeros, hidden: zeros, final: main["model.norm.weight"]}
    head[projection] = np.eye(WIDTH, 2 * WIDTH, dtype=np.float32)
    return rewrite(folder, main | head | _moved(main, "model.layers.1.", layer))


class TorchHead:
    """It caches nothing: each guess runs the whole text through transformers' own layer."""

    def __init__(self, folder):
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        self._model = AutoModelForCausalLM.from_pretrained(
            folder, **eager
        ).model  # without the head
        self._lm_head = torch.tensor(weights_of(folder)["lm_head.weight"])
        self._layer = transformers_model(folder / "head").model
        tensors, (_, names) = weights_of(folder), _names(folder)
        *self._gains, self._projection, _ = (torch.tensor(tensors[name]) for name in names)
        if self._model.config.model_type.startswith("qwen"):
            self._gains = [1 + gain for gain in self._gains]

    @torch.no_grad()
    def hidden_states(self, token_ids):
        return self._model(torch.tensor([token_ids]), use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def logits(self, token_ids, hidden_states, guesses):
        """Of each of several greedy guesses."""
        following, states, found = token_ids[1:], hidden_states[: len(token_ids) - 1], []
        for _ in range(guesses):
            halves = self._model.embed_tokens(torch.tensor(following)), states
            normed = [
                torch.nn.functional.rms_norm(x, [WIDTH], gain, self._model.config.rms_norm_eps)
                for x, gain in zip(halves, self._gains, strict=True)
            ]
            rows = torch.cat(normed, 1) @ self._projection.T
            last = self._layer(inputs_embeds=rows[None], use_cache=False).last_hidden_state[0, -1:]
            found.append(last @ self._lm_head.T)
            following, states = [*following, found[-1].argmax().item()], torch.cat([states, last])
        return torch.cat(found).numpy()


class TorchStreamHead:
    """Transformers' own head, which caches nothing here. Hooks see the streams before a mixer."""

    def __init__(self, folder):
        self._model = transformers_model(folder)
        self._head = MtpModel.from_pretrained(self._model)
        for each in (self._model.model, self._head.layers[0]):
            each.hyper_connection_mixer.register_forward_pre_hook(self._keep)

    def _keep(self, _, inputs):
        self._streams = inputs[0][0]

    @torch.no_grad()
    def hidden_states(self, token_ids):
        self._model(torch.tensor([token_ids]), use_cache=False)
        return self._streams

    @torch.no_grad()
    def logits(self, token_ids, hidden_states, guesses):
        following, states, found = token_ids[1:], hidden_states[: len(token_ids) - 1], []
        for _ in range(guesses):
            positions = torch.arange(len(following))[None]
            guess, logits, _ = self._head(
                torch.tensor([following]), states[None], None, positions, None
            )
            found.append(logits[0])
            following, states = [*following, guess.item()], torch.cat([states, self._streams[-1:]])
        return torch.cat(found).numpy()


def _names(folder):
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"].startswith("qwen"):
        modules = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
        return "mtp.layers.0.", [f"mtp.{module}.weight" for module in modules]
    layer = f"model.layers.{config['num_hidden_layers']}."
    modules = "enorm", "hnorm", "eh_proj", "shared_head.norm"
    return layer, [f"{layer}{module}.weight" for module in modules]


def _moved(tensors, old, new):
    return {name.replace(old, new): x for name, x in tensors.items() if name.startswith(old)}
