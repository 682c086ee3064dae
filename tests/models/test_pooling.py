import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from tokenizers import Tokenizer
from transformers import AutoModel, AutoModelForSequenceClassification

from engine_core.proto.errors import ConfigError
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, edit_json, random_prompts, rename, rewrite, weights_of
from tests.tiny_models import write_pooling, write_tiny_encoder, write_tiny_model

PROMPTS = random_prompts(1, 7, 33, 150)
PROMPTS[1][3] = 1  # RoBERTa's padding token, which has no position
TYPES = [[int(place > len(prompt) // 2) for place in range(len(prompt))] for prompt in PROMPTS]
EXACT = {"kv_cache_dtype": "float32"}


def outputs(folder, kind=AutoModel, prompts=PROMPTS, types=None):
    """What transformers gives for each prompt: its hidden states, or its logits."""
    model, faults = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not faults["missing_keys"]
    extras = [{"token_type_ids": torch.tensor([ids])} for ids in types or []] or [{}] * len(prompts)
    with torch.no_grad():
        return [
            model(torch.tensor([ids]), **extra)[0][0].numpy()
            for ids, extra in zip(prompts, extras, strict=True)
        ]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def bert_states(tmp_path_factory):
    return outputs(write_tiny_encoder(tmp_path_factory.mktemp("bert")))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("bert", {}), ("roberta", {"hidden_act": "gelu_new"}), ("xlm-roberta", {"hidden_size": 44})],
)
def test_an_encoder_embeds_and_scores_as_transformers_does(tmp_path, family, settings):
    bare = write_tiny_encoder(tmp_path / "bare", family, **settings)
    cross = write_tiny_encoder(tmp_path / "cross", family, scores=True, **settings)
    embeddings = unit([states.mean(axis=0) for states in outputs(bare)])
    logits = np.array(outputs(cross, AutoModelForSequenceClassification, types=TYPES))
    for backend in ("cpu", "reference"):
        assert_allclose(
            Model(bare, backend=backend, **EXACT).pooled(PROMPTS), embeddings, atol=1e-5
        )
        scorer = Model(cross, backend=backend, **EXACT)
        assert_allclose(scorer.pooled(PROMPTS, TYPES, activation=False), logits, atol=1e-4)
        assert_allclose(scorer.pooled(PROMPTS, TYPES), 1 / (1 + np.exp(-logits)), atol=1e-4)
    assert scorer.description.supported_tasks == ("score",)
    assert scorer.description.max_model_len == (512 if family == "bert" else 510)


@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_prompt_is_pooled_to_the_same_bits_in_any_batch(tmp_path, scores, quantization):
    folder = write_tiny_encoder(tmp_path, "roberta", scores=scores)
    if not scores:
        write_pooling(folder, ["mean", "weightedmean"], dense=19)
    alone, together = (Model(folder, threads=n, quantization=quantization) for n in (1, 2))
    expected = np.vstack([alone.pooled([prompt]) for prompt in PROMPTS])
    assert_same_bits(together.pooled(PROMPTS), expected)
    assert_same_bits(together.pooled(PROMPTS[::-1]), expected[::-1])


@pytest.mark.parametrize(
    ("mode", "flag", "reduce"),
    [
        ("cls", "cls_token", lambda x: x[0]),
        ("lasttoken", "lasttoken", lambda x: x[-1]),
        ("max", "max_tokens", lambda x: x.max(axis=0)),
        ("mean", "mean_tokens", lambda x: x.mean(axis=0)),
        ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", lambda x: x.sum(axis=0) / len(x) ** 0.5),
        ("weightedmean", "weightedmean_tokens", lambda x: np.average(x, 0, range(1, len(x) + 1))),
    ],
)
def test_the_mode_follows_new_and_old_files(tmp_path, bert_states, mode, flag, reduce):
    folder = write_pooling(write_tiny_encoder(tmp_path), mode, normalize=False)
    actual = Model(folder, **EXACT).pooled(PROMPTS)
    assert_allclose(actual, list(map(reduce, bert_states)), atol=1e-4)
    flags = {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{flag}": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags), encoding="utf-8-sig")
    assert_same_bits(Model(folder, **EXACT).pooled(PROMPTS), actual)


def test_modes_are_joined_then_projected_then_cut_then_normalized(tmp_path, bert_states):
    model = Model(write_pooling(write_tiny_encoder(tmp_path), ["max", "cls"], dense=19), **EXACT)
    dense = weights_of(tmp_path / "2_Dense")
    joined = np.array([[*states.max(axis=0), *states[0]] for states in bert_states])
    projected = np.tanh(joined @ dense["linear.weight"].T + dense["linear.bias"])
    assert model.description.embedding_size == 19
    assert_allclose(model.pooled(PROMPTS), unit(projected), atol=1e-4)
    assert_allclose(model.pooled(PROMPTS, dimensions=5), unit(projected[:, :5]), atol=1e-4)
    assert_allclose(model.pooled(PROMPTS, activation=False), projected, atol=1e-4)


def test_a_saved_truncate_dim_cuts_the_vector(tmp_path, bert_states):
    folder = write_pooling(write_tiny_encoder(tmp_path))
    (folder / "config_sentence_transformers.json").write_text('{"truncate_dim": 7}')
    model = Model(folder, **EXACT)
    assert model.description.embedding_size == 7
    expected = unit([states.mean(axis=0) for states in bert_states])[:, :7]
    assert_allclose(model.pooled(PROMPTS), expected, atol=1e-4)
    assert_allclose(model.pooled(PROMPTS, activation=True), unit(expected), atol=1e-4)
    assert_allclose(model.pooled(PROMPTS, dimensions=7), unit(expected), atol=1e-4)


def test_an_embedder_with_a_class_of_its_own_is_refused_but_may_generate(tmp_path):
    folder = write_pooling(write_tiny_model(tmp_path, "qwen2", auto_map={"AutoModel": "my.Both"}))
    with pytest.raises(ConfigError, match=r"auto_map gives AutoModel as 'my\.Both'"):
        Model(folder)
    assert Model(folder, runner="generate").description.supported_tasks == ("generate",)


def test_the_pooling_files_are_part_of_the_digest(tmp_path):
    folder = write_tiny_encoder(tmp_path)
    setups = [{}, {"mode": "cls"}, {"normalize": False}]
    assert len({Model(write_pooling(folder, **s)).loaded.weights_digest for s in setups}) == 3


def test_the_tuned_length_is_only_the_default(tmp_path):
    folder = write_pooling(write_tiny_encoder(tmp_path), max_seq_length=100)
    assert Model(folder).description.max_model_len == 100
    assert Model(folder, max_model_len=300).description.max_model_len == 512
    write_pooling(folder)
    for declared, expected in [(200, 200), (10**30, 512)]:
        (folder / "tokenizer_config.json").write_text(json.dumps({"model_max_length": declared}))
        assert Model(folder).description.max_model_len == expected


@pytest.mark.parametrize(
    "setting",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}},
    ],
)
def test_a_cross_encoder_may_ask_for_raw_scores(tmp_path, setting):
    model = Model(write_tiny_encoder(tmp_path, scores=True, **setting))
    assert_same_bits(model.pooled(PROMPTS), model.pooled(PROMPTS, activation=False))
    assert not np.allclose(model.pooled(PROMPTS), model.pooled(PROMPTS, activation=True))


def test_an_old_masked_language_model_embeds(tmp_path):
    expected = Model(write_tiny_encoder(tmp_path, architectures=["BertForMaskedLM"])).pooled(
        PROMPTS
    )
    rename(tmp_path, lambda name: f"bert.{name}".replace("Norm.weight", "Norm.gamma"))
    rename(tmp_path, lambda name: name.replace("Norm.bias", "Norm.beta"))
    ids, bias = np.arange(512)[None], np.ones(512, np.float32)
    rewrite(tmp_path, {"bert.embeddings.position_ids": ids, "cls.predictions.bias": bias})
    assert_same_bits(Model(tmp_path).pooled(PROMPTS), expected)


def test_a_decoder_embeds_its_last_token_with_or_without_a_head(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen3")
    assert Model(folder).description.supported_tasks == ("generate",)
    model, states = Model(folder, runner="pooling", **EXACT), outputs(folder)
    expected = model.pooled(PROMPTS)
    assert_allclose(expected, unit([each[-1] for each in states]), atol=1e-5)
    assert (model.description.supported_tasks, model.description.whole_prompts) == (
        ("embed",),
        False,
    )

    rename(rewrite(folder, {"lm_head.weight": None}), lambda name: name.removeprefix("model."))
    edit_json(folder / "config.json", architectures=["Qwen3Model"])
    assert_same_bits(Model(folder, **EXACT).pooled(PROMPTS), expected)

    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    model = Model(write_pooling(folder, "mean"), **EXACT)
    assert model.description.whole_prompts
    assert_allclose(model.pooled(PROMPTS), unit([each.mean(axis=0) for each in states]), atol=1e-5)


def test_a_decoder_with_one_label_scores(tmp_path):
    settings = {"architectures": ["Qwen2ForSequenceClassification"], "id2label": {"0": "yes"}}
    folder = write_tiny_model(tmp_path, "qwen2", **settings)
    head = weights_of(folder)["lm_head.weight"][:1]
    rewrite(folder, {"lm_head.weight": None, "score.weight": head})
    expected = outputs(folder, AutoModelForSequenceClassification)
    assert_allclose(Model(folder, **EXACT).pooled(PROMPTS, activation=False), expected, atol=1e-4)


def modules(*kinds, path="1_Pooling"):
    first = {"type": "sentence_transformers.models.Transformer", "path": ""}
    return [first, *({"type": kind, "path": path} for kind in kinds)]


POOLING = "sentence_transformers.sentence_transformer.modules.pooling.Pooling"


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", modules(POOLING, "mine.Dense"), "Transformer, Pooling, mine.Dense"),
        ("modules.json", modules(), "the modules are Transformer. "),
        ("modules.json", modules(POOLING)[::-1], "first module must be a Transformer"),
        ("modules.json", modules(POOLING, path="../x"), "must name a folder beside it"),
        ("modules.json", modules(POOLING, path="gone"), "gone/config.json.*missing"),
        ("modules.json", {"a": 1}, "Expected `array`"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode is 'median'"),
        ("2_Dense/config.json", {"out_features": 3, "use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"out_features": 3, "activation_function": "x.ReLU"}, "ReLU"),
        (
            "2_Dense/config.json",
            {"out_features": 4},
            r"2_Dense.linear.weight is \[3, 48\], not \[4, 48\]",
        ),
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim"),
    ],
)
def test_pooling_that_we_would_get_wrong_is_refused(tmp_path, file, content, message):
    (write_pooling(write_tiny_encoder(tmp_path), dense=3) / file).write_text(json.dumps(content))
    with pytest.raises(ConfigError, match=message):
        Model(tmp_path)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"runner": "generate"}, "is an encoder, which cannot generate"),
        ({"position_embedding_type": "relative_key"}, {}, "position_embedding_type"),
        ({"is_decoder": True}, {}, "is_decoder"),
        ({"num_attention_heads": 5}, {}, "not a multiple"),
        ({"hidden_act": "mish"}, {}, "activation is 'mish'"),
        ({"model_type": "deberta"}, {}, "'deberta'.*encoders are bert"),
        ({"scores": True, "id2label": {}}, {}, "id2label"),
        ({"architectures": ["BertForTokenClassification"]}, {}, "must generate, embed, score or"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quantized by 'hqq'"),
    ],
)
def test_an_encoder_that_cannot_run_is_refused(tmp_path, settings, options, message):
    with pytest.raises(ConfigError, match=message):
        Model(write_tiny_encoder(tmp_path, **settings), **options)


QUESTION = "How many people live in Berlin?"
TEXTS = ["Berlin has about 3.7 million inhabitants.", "Zürich's trams are blue. " * 25, "ok"]


def encodings(model, inputs):
    tokenizer = Tokenizer.from_file(str(model.checkpoint.folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoded = tokenizer.encode_batch(inputs)
    return [each.ids for each in encoded], [each.type_ids for each in encoded]


def test_the_real_embedding_model_matches_transformers():
    model = Model("sentence-transformers/all-MiniLM-L6-v2")
    prompts, _ = encodings(model, TEXTS)
    states = outputs(model.checkpoint.folder, prompts=prompts)
    cosines = (model.pooled(prompts) * unit([each.mean(axis=0) for each in states])).sum(axis=1)
    assert_allclose(cosines, 1, atol=1e-5)
    assert (model.description.max_model_len, model.description.embedding_size) == (256, 384)


def test_the_real_cross_encoder_matches_transformers():
    model = Model("cross-encoder/ms-marco-MiniLM-L6-v2")
    prompts, types = encodings(model, [(QUESTION, text) for text in TEXTS])
    expected = outputs(model.checkpoint.folder, AutoModelForSequenceClassification, prompts, types)
    assert_allclose(model.pooled(prompts, types), expected, atol=0.01)
