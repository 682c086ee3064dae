import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.errors import ConfigError
from scripts.peers.random_checkpoint import padded_tokenizer, read_config, write
from tests.models.decoding import Model, random_prompts
from tests.tiny_models import TINY_FAMILIES, TINY_LLAMA


@pytest.fixture
def source(tiny_model):
    return Checkpoint.open(str(tiny_model), None, with_weights=False)


def test_a_cut_model_runs_with_logits_of_a_trained_size(source, tmp_path):
    text = TINY_LLAMA | TINY_FAMILIES["qwen3_5_moe_text"][1]
    text |= {"model_type": "qwen3_5_moe_text", "vocab_size": 700, "num_hidden_layers": 4}
    text["layer_types"] = ["linear_attention", "full_attention"] * 2
    path, folder = tmp_path / "config.json", tmp_path / "model"
    path.write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text}))
    with pytest.raises(ConfigError, match="only 4"):
        read_config(path, 5)

    write(read_config(path, 2), source, folder, seed=0)
    model = Model(folder)
    assert model.checkpoint.read_json("config.json")["layer_types"] == text["layer_types"][:2]
    assert np.std(model.logits(random_prompts(20))) == pytest.approx(1, abs=0.2)


def test_a_padded_tokenizer_splits_text_as_before(source):
    before = Tokenizer.from_str(json.dumps(source.read_json("tokenizer.json")))
    after = Tokenizer.from_str(json.dumps(padded_tokenizer(source, 700)))
    assert (after.get_vocab_size(), after.decode([699])) == (700, "word699")
    assert after.encode("A word699 é").ids == before.encode("A word699 é").ids
    with pytest.raises(ConfigError, match="--tokenizer"):
        padded_tokenizer(source, 10)
