"""What sets Qwen4 apart: its n-gram tables, and an index that drops tokens."""

import numpy as np
import pytest

from engine_core.models.families import FAMILIES
from engine_core.proto.errors import ConfigError
from tests.models.decoding import Model, edit_json, random_prompts, rewrite
from tests.tiny_models import write_tiny_model

TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"


def test_the_table_and_hashes_are_those_that_qwen3_8_flash_next_stores():
    text = {"hidden_size": 2560, "ple_layer_ids": [2], "split_ngram_parts": 128}
    spec = FAMILIES["qwen4_exp"]({"text_config": text | {"eos_token_id": 248044}})
    ngrams = spec.layers[1].ngrams
    assert (ngrams.shards, ngrams.head_dim) == ((2_500_012,) * 128, 160)
    assert ngrams.hashing.multipliers == (23703573157769, 20109073645365, 8052911324071)
    assert ngrams.hashing.sizes[:3] == (20000003, 20000023, 20000033)
    assert sum(ngrams.hashing.sizes) == 320_001_446


def test_stored_hashes_that_the_config_does_not_give_are_refused(tmp_path):
    edit_json(write_tiny_model(tmp_path, "qwen4_exp_text") / "config.json", seed=1)
    with pytest.raises(ConfigError, match=r"layer_multipliers differs from .* config\.json"):
        Model(tmp_path)


def test_a_whole_table_of_the_wrong_size_is_refused(tmp_path):
    shards = dict.fromkeys(f"{TABLE}.shard_{index}.weight" for index in range(3))
    whole = {f"{TABLE}.weight": np.zeros((7, 10), np.float32)}
    with pytest.raises(ConfigError, match=r"3 missing .*1 unused .*ngram_embedding\.weight"):
        Model(rewrite(write_tiny_model(tmp_path, "qwen4_exp_text"), shards | whole))


def test_the_index_changes_nothing_until_it_has_more_groups_than_its_budget(tmp_path):
    folder, prompts = write_tiny_model(tmp_path, "qwen4_text"), random_prompts(40)
    sparse = Model(folder).logits(prompts)
    edit_json(folder / "config.json", indexer_budget=512)
    errors = abs(Model(folder).logits(prompts) - sparse).max(axis=1)
    assert not errors[:19].any()
    assert errors[19:].min() > 0.01


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_parallel_size": 2}, "the tokens that an index selects.*cannot be divided"),
        ({"model_impl": "transformers"}, "indexed_attention layers"),
    ],
)
def test_indexed_attention_never_runs_as_plain_attention(tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        Model(write_tiny_model(tmp_path, "qwen4_text", full_attention_interval=1), **options)
