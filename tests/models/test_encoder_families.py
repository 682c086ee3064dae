"""MPNet, DistilBERT and ModernBERT compute what transformers does, and do all that BERT does."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

from engine_core import LLMEngine
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.models.encoder_families import ENCODERS
from engine_core.proto.errors import ConfigError
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, edit_json, random_prompts, weights_of
from tests.models.test_pooling import EXACT, outputs, unit
from tests.models.test_sentence_transformers import pool
from tests.tiny_encoders import LABELS, write_tiny

FAMILIES = ["distilbert", "mpnet", "modernbert"]
PROMPTS = random_prompts(1, 7, 33, 300)
PROMPTS[1][3] = 1  # MPNet's padding token, which has no position
CLASSIFIER = AutoModelForSequenceClassification

BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
OTHERWISE = {"classifier_pooling": "mean", "classifier_activation": "silu", "local_attention": 257}


@pytest.mark.parametrize("family", ENCODERS)
def test_the_defaults_agree_with_transformers(family):
    read = ENCODERS[family]
    assert read({}) == read(AutoConfig.for_model(family).to_dict())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("distilbert", {"activation": "relu", "sinusoidal_pos_embds": True}),
        ("mpnet", {"layer_norm_eps": 0.01, "pad_token_id": 0}),
        ("modernbert", BIASES | OTHERWISE | {"global_attn_every_n_layers": 2}),
        ("modernbert", {}),
    ],
)
def test_it_embeds_and_classifies_as_transformers_does(tmp_path, family, settings):
    bare = write_tiny(tmp_path / "bare", family, **settings)
    masked = write_tiny(tmp_path / "masked", family, AutoModelForMaskedLM, **settings)
    headed = write_tiny(tmp_path / "headed", family, CLASSIFIER, **LABELS | settings)
    embeddings = unit([states.mean(axis=0) for states in outputs(bare, prompts=PROMPTS)])
    logits = outputs(headed, CLASSIFIER, PROMPTS)
    for backend in ("cpu", "reference"):
        embedder, classifier = (Model(each, backend=backend, **EXACT) for each in (bare, headed))
        assert_allclose(embedder.pooled(PROMPTS), embeddings, atol=1e-5)
        assert_allclose(classifier.pooled(PROMPTS, activation=False), logits, atol=1e-4)
    assert embedder.description.max_model_len == (510 if family == "mpnet" else 512)
    with torch.no_grad():
        states = AutoModel.from_pretrained(masked)(torch.tensor(PROMPTS[2:3]))[0].numpy()
    assert_allclose(Model(masked, **EXACT).pooled(PROMPTS[2:3]), unit(states.mean(1)), atol=1e-5)


def test_modernberts_older_config_means_the_same(tmp_path):
    """The hub's copies were written by transformers 4."""
    path = write_tiny(tmp_path, "modernbert") / "config.json"
    expected, config = Model(tmp_path).pooled(PROMPTS), json.loads(path.read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {"global_attn_every_n_layers": 3, "position_embedding_type": "absolute"}
    path.write_text(json.dumps(config | {"global_rope_theta": 2000.0, "local_rope_theta": 50.0}))
    assert_same_bits(Model(tmp_path).pooled(PROMPTS), expected)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_has_the_same_bits_in_any_batch(tmp_path, family, quantization):
    folder = write_tiny(tmp_path, family, CLASSIFIER, **LABELS)
    alone, together = (Model(folder, threads=n, quantization=quantization) for n in (1, 2))
    expected = np.vstack([alone.pooled([prompt]) for prompt in PROMPTS])
    assert_same_bits(together.pooled(PROMPTS), expected)
    assert_same_bits(together.pooled(PROMPTS[::-1]), expected[::-1])
    assert_same_bits(together.pooled(PROMPTS[-1:]), expected[-1:])  # threads share one prompt


@pytest.mark.parametrize("family", FAMILIES)
def test_quantized_weights_give_nearly_the_same_vectors(tmp_path, family):
    folder = write_tiny(tmp_path, family)
    exact, rounded = (Model(folder, quantization=each).pooled(PROMPTS) for each in (None, "int8"))
    assert (exact * rounded).sum(axis=1).min() > 0.99
    assert not np.allclose(exact, rounded, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapter_acts_as_in_peft(tmp_path, family):
    folder = write_tiny(tmp_path / "base", family)
    config = LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    theirs = get_peft_model(AutoModel.from_pretrained(folder), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    with torch.no_grad():
        expected = unit(theirs(input_ids=torch.tensor(PROMPTS[2:3]))[0].mean(1).numpy())
    model = Model(folder, enable_lora=True, **EXACT)
    model.loaded.adapters.install(0, model.loaded.adapters.read(str(tmp_path / "adapter")))
    adapted, plain = model.pooled([PROMPTS[2]] * 2, slots=[0, -1])
    assert_allclose(adapted, expected[0], atol=1e-5)
    assert_same_bits(plain, Model(folder, **EXACT).pooled(PROMPTS[2:3])[0])
    assert not np.allclose(adapted, plain, atol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_sleeps_and_takes_new_weights(tmp_path, family):
    old, new = (write_tiny(tmp_path / str(n), family, CLASSIFIER, seed=n) for n in (0, 1))
    before, after = (Model(each).pooled(PROMPTS) for each in (old, new))
    with LLMEngine.in_process(old, threads=1, kv_cache_memory_bytes=2**22) as engine:
        engine.sleep(1)
        engine.wake_up()
        assert_same_bits(np.array(pool(engine, PROMPTS, task="classify")), before)
        engine.sleep(2)
        engine.wake_up(tags=["weights"])
        engine.update_weights(weights_of(new).items())
        engine.wake_up()
        assert_same_bits(np.array(pool(engine, PROMPTS, task="classify")), after)


@pytest.mark.parametrize(("family", "need"), [("mpnet", "position bias"), ("modernbert", "window")])
def test_a_backend_refuses_what_its_attention_lacks(tmp_path, monkeypatch, family, need):
    monkeypatch.setattr(CpuBackend, "features", frozenset())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(ConfigError, match=f"backend has no .*{need}"):
        LLMEngine.in_process(tmp_path, load_format="dummy", device="cpu")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("distilbert", {"dim": 0}, "dim"),
        ("distilbert", {"n_heads": 5}, "not a multiple"),
        ("mpnet", {"relative_attention_num_buckets": 16}, "relative_attention_num_buckets"),
        ("modernbert", {"layer_types": ["full_attention"]}, "layer_types has 1 entries"),
        ("modernbert", {"classifier_pooling": "max"}, "classifier_pooling"),
        ("modernbert", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("modernbert", {"architectures": ["ModernBertForTokenClassification"]}, "or classify"),
    ],
)
def test_a_config_that_cannot_run_is_refused(tmp_path, family, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(ConfigError, match=message):
        Model(tmp_path, load_format="dummy")
