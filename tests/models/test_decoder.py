import dataclasses
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, Gemma3ForConditionalGeneration

from engine_core.backends.interface import Clamp
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.families import FAMILIES
from engine_core.models.interface import EncodedImage, Extras
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, random_prompts, rename, weights_of
from tests.tiny_models import TINY_FAMILIES, WINDOW, write_tiny_llama, write_tiny_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A lighthouse keeper on the northern coast kept a log of every ship that passed. In the winter "
    "of 1887 he counted 412 of them, most carrying timber or coal. When the lamp was electrified, "
    "he wrote a single line: 'It is brighter now, and I have less to do.'\n\ndef count(ships):\n"
    "    return sum(1 for ship in ships if ship.passed)\n"
)

ORIGINAL = {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 16.0, **ORIGINAL}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + i / 8 for i in range(8)],
    "long_factor": [1.0 + i for i in range(8)],
}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "plain": {},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "one kv head": {"num_key_value_heads": 1, "head_dim": 48},
    "odd sizes": {
        "vocab_size": 503,
        "hidden_size": 51,
        "intermediate_size": 77,
        "num_attention_heads": 3,
        "num_key_value_heads": None,
        "head_dim": 14,
        "mlp_bias": True,
        "dtype": "bfloat16",
    },
    "theta": {"rope_theta": 300.0},
    "new theta": {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 4.0}},
    "llama3": {"rope_theta": 500.0, "rope_scaling": LLAMA3 | ORIGINAL},
    "yarn": {"rope_parameters": YARN | {"rope_theta": 100.0}},
    "yarn, tuned": {
        "rope_scaling": YARN
        | {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False}
        | {"mscale": 1.5, "mscale_all_dim": 0.5}
    },
    "yarn, amplitude": {"rope_scaling": YARN | {"attention_factor": 0.8}},
    "longrope": {"rope_scaling": LONGROPE, **ORIGINAL},
}

ODD = {"vocab_size": 503, "hidden_size": 54, "intermediate_size": 77, "dtype": "bfloat16"}
ODD |= {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 24}
SLIDING, FULL = "sliding_attention", "full_attention"
# Each family as it is, and again with odd sizes and its other settings.
FAMILY_VARIANTS = [(family, {}) for family in TINY_FAMILIES if family != "llama"] + [
    ("mistral", ODD | {"layer_types": [SLIDING, FULL], "hidden_act": "gelu"}),
    ("qwen2", ODD | {"use_sliding_window": False, "rope_scaling": YARN}),
    ("qwen3", ODD | {"layer_types": [SLIDING, FULL], "attention_bias": True}),
    ("gemma2", ODD | {"layer_types": [FULL, SLIDING], "attention_bias": True}),
    (
        "gemma3_text",
        ODD
        | {"rope_scaling": None, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0}
        | {
            "rope_parameters": {
                SLIDING: {"rope_type": "default", "rope_theta": 20.0},
                FULL: {"rope_type": "linear", "factor": 2.0, "rope_theta": 700.0},
            }
        },
    ),
    (
        "phi3",
        ORIGINAL
        | {"partial_rotary_factor": 0.5, "sliding_window": None, "tie_word_embeddings": True}
        | {"rope_scaling": {"type": "su", "short_factor": [1] * 4, "long_factor": [1, 2, 5, 9]}},
    ),
    ("mixtral", ODD | {"num_experts_per_tok": 1, "sliding_window": None}),
    (
        "qwen3_moe",
        ODD
        | {"moe_intermediate_size": 21, "norm_topk_prob": True, "decoder_sparse_step": 2}
        | {"mlp_only_layers": [], "use_sliding_window": True, "sliding_window": 20},
    ),
    ("smollm3", ODD | {"no_rope_layers": [0, 1], "attention_bias": True, "mlp_bias": True}),
    ("granite", ODD | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    (
        "qwen3_5_text",
        ODD
        | {"layer_types": [FULL, "linear_attention", "linear_attention"], "attention_bias": True}
        | {"linear_num_key_heads": 3, "linear_num_value_heads": 3, "linear_conv_kernel_dim": 2}
        | {"linear_key_head_dim": 7, "linear_value_head_dim": 19, "tie_word_embeddings": True},
    ),
    (
        "qwen4_exp_text",
        ODD
        | {"model_type": "qwen4_moe_text", "architectures": ["Qwen4MoeForCausalLM"]}
        | {"layer_types": [FULL, "linear_attention", "qwen_sparse_attention"], "hc_count": 2}
        | {"indexer_head_dim": 13, "indexer_compress_ratio": 2, "indexer_budget": 22}
        | {"ple_layer_ids": [2], "ple_embed_dim": None, "ngram_size": 4, "heads_per_ngram": 1}
        | {"ple_conv_kernel_size": 3, "seed": 5, "eos_token_id": [236, 2], "attention_bias": True}
        | {"output_gate_type": None, "norm_topk_prob": False, "tie_word_embeddings": True},
    ),
    ("qwen3_next", ODD | {"norm_topk_prob": False, "mlp_only_layers": [], "num_experts": 3}),
    ("lfm2", ODD | {"block_auto_adjust_ff_dim": False, "conv_bias": False, "conv_L_cache": 5}),
    ("lfm2_moe", ODD | {"use_expert_bias": False, "norm_topk_prob": False}),
    (
        "nemotron_h",
        ODD
        | {"hybrid_override_pattern": "EM*M", "moe_latent_size": 21, "mlp_bias": True}
        | {"use_bias": True, "use_conv_bias": False, "time_step_limit": [0.3, 0.9]}
        | {"mamba_head_dim": 7, "ssm_state_size": 5, "n_groups": 1},
    ),
    (
        "gemma4_text",
        ODD
        | {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "attention_bias": True}
        | {"attention_k_eq_v": False, "enable_moe_block": False},
    ),
    ("gpt_oss", ODD | {"attention_bias": False, "swiglu_alpha": 1.2, "num_experts_per_tok": 1}),
    (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "rope_scaling": None, "hidden_size": 54}
        | {"kv_lora_rank": 21, "qk_nope_head_dim": 7, "v_head_dim": 9, "attention_bias": True}
        | {"norm_topk_prob": False, "dtype": "bfloat16"},
    ),
    ("glm4_moe", ODD | {"use_qk_norm": False, "attention_bias": False}),
]


def logprobs(logits):
    return torch.as_tensor(logits).log_softmax(dim=-1).numpy()


def transformers_model(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model, faults = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **eager
    )
    assert not any(faults.values())
    return model


def transformers_logprobs(folder, prompts):
    model = transformers_model(folder)
    with torch.no_grad():
        return logprobs(
            torch.cat([model(torch.tensor([ids]), use_cache=False).logits[0] for ids in prompts])
        )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tiny_model_matches_transformers(tmp_path, variant):
    folder, prompts = write_tiny_llama(tmp_path, **VARIANTS[variant]), random_prompts(33, 70, 300)
    expected = transformers_logprobs(folder, prompts)
    for backend in ("cpu", "reference"):
        model = Model(folder, backend=backend, kv_cache_dtype="float32", max_model_len=300)
        assert_allclose(logprobs(model.logits(prompts, most_chunk=100)), expected, atol=1e-3)


@pytest.mark.parametrize(("family", "settings"), FAMILY_VARIANTS)
def test_a_family_matches_transformers_and_keeps_its_bits(tmp_path, family, settings):
    folder, prompts = write_tiny_model(tmp_path, family, **settings), random_prompts(33, 40, 150)
    load = partial(Model, folder, max_model_len=150)
    expected = transformers_logprobs(folder, prompts)
    for backend in ("cpu", "reference"):
        model = load(backend=backend, kv_cache_dtype="float32")
        assert_allclose(logprobs(model.logits(prompts, most_chunk=60)), expected, atol=1e-3)
    for quantization in (None, "int4"):
        alone = load(threads=1, quantization=quantization).logits(prompts)
        model = load(threads=2, quantization=quantization)
        assert_same_bits(model.logits(prompts, most_chunk=45, seed=1), alone)


def attending(**changes):
    """Changes each attention, and with `scale`, `window` or `softcap`, its settings."""

    def change(old):
        inner = {name: changes[name] for name in changes.keys() & old.attention._fields}
        own = {name: changes[name] for name in changes.keys() - inner.keys()}
        return dataclasses.replace(old, attention=old.attention._replace(**inner), **own)

    return lambda spec: spec.with_attention(change)


def having(**changes):
    return lambda spec: dataclasses.replace(spec, **changes)


def roping(**changes):
    replace = dataclasses.replace
    return lambda spec: spec.with_attention(
        lambda old: replace(old, rope=replace(old.rope, **changes))
    )


def with_mlps(change):
    def spoil(spec):
        layers = (
            dataclasses.replace(each, mlp=each.mlp and change(each.mlp)) for each in spec.layers
        )
        return dataclasses.replace(spec, layers=tuple(layers))

    return spoil


def with_experts(field, change):
    def spoil(mlp):
        old = getattr(mlp, field, None)
        return dataclasses.replace(mlp, **{field: change(old)}) if old else mlp

    return with_mlps(spoil)


@pytest.mark.parametrize(
    ("family", "spoil"),
    [
        *((each, attending(window=None)) for each in ("mistral", "phi3", "gemma4_text", "gpt_oss")),
        *((each, attending(window=WINDOW)) for each in ("qwen2", "gemma2")),
        ("mixtral", attending(window=WINDOW + 1)),
        ("gemma2", attending(softcap=None)),
        ("gemma2", having(logit_softcap=None)),
        ("gemma2", attending(scale=24**-0.5)),
        ("gemma2", having(embedding_scale=1.0)),
        ("gemma2", having(norm_offset=0.0)),
        ("gemma2", with_mlps(partial(dataclasses.replace, activation="silu"))),
        ("gemma3_text", lambda spec: attending(rope=spec.ropes[0])(spec)),
        ("smollm3", lambda spec: attending(rope=spec.ropes[0])(spec)),
        ("phi3", roping(width=16)),
        ("ministral3", roping(query_growth=0.0)),
        ("deepseek_v3", roping(interleaved=False)),
        ("gemma4_text", attending(value_norms=False)),
        ("mixtral", with_experts("shape", lambda old: old._replace(normalize=False))),
        ("gpt_oss", with_experts("shape", lambda old: old._replace(clamp=Clamp(99, 1.702)))),
        ("deepseek_v3", with_experts("routing", partial(dataclasses.replace, chosen_groups=4))),
    ],
)
def test_a_tiny_model_shows_each_feature(tmp_path, monkeypatch, family, spoil):
    folder, prompts = write_tiny_model(tmp_path, family), random_prompts(40)
    before, right = Model(folder), FAMILIES[family]
    monkeypatch.setitem(FAMILIES, family, lambda raw: spoil(right(raw)))
    after = Model(folder)
    assert abs(logprobs(after.logits(prompts)) - logprobs(before.logits(prompts))).max() > 0.05
    assert after.loaded.weights_digest != before.loaded.weights_digest


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_load_as_transformers_saves_them(tmp_path, family, stacked):
    folder, saved, prompts = write_tiny_model(tmp_path, family), tmp_path / "s", random_prompts(20)
    transformers_model(folder).save_pretrained(saved, save_original_format=not stacked)
    assert any(tensor.ndim == 3 for tensor in weights_of(saved).values()) == stacked
    assert_same_bits(Model(saved).logits(prompts), Model(folder).logits(prompts))


def test_the_text_half_of_a_multimodal_gemma_3_runs(tmp_path):
    text, prompts = write_tiny_model(tmp_path, "gemma3_text"), random_prompts(40)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=AutoConfig.from_pretrained(text),
        vision_config=sizes | {"num_attention_heads": 1, "image_size": 4, "patch_size": 2},
        mm_tokens_per_image=4,
    )
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(transformers_model(text).model.state_dict())
    expected = Model(text).logits(prompts)
    for original in (True, False):
        whole.save_pretrained(folder := tmp_path / str(original), save_original_format=original)
        assert_same_bits(Model(folder).logits(prompts), expected)
    rename(folder, lambda name: name.replace("model.language_model", "language_model.model"))
    assert_same_bits(Model(folder).logits(prompts), expected)


def test_image_rows_replace_embeddings_and_deepstack_adds_to_early_layers(tmp_path):
    folder, (prompt,) = write_tiny_model(tmp_path, "qwen3"), random_prompts(9)
    features = np.random.default_rng(0).normal(size=(2, 6, 64)).astype(np.float32)
    theirs, added = transformers_model(folder), torch.zeros(1, 9, 64)
    with torch.no_grad():
        embeddings = theirs.model.embed_tokens(torch.tensor([prompt]))
        embeddings[0, 2:6], added[0, 2:6] = torch.from_numpy(features[:, 1:5])
        theirs.model.layers[0].register_forward_hook(lambda module, inputs, out: out + added)
        expected = theirs(inputs_embeds=embeddings).logits[0]

    model = Model(folder, kv_cache_dtype="float32")
    tensors = [model.backend.empty(6, 64) for _ in features]
    for tensor, values in zip(tensors, features, strict=True):
        model.backend.write(tensor, values)

    def run(*images):
        hidden = model.loaded.forward(model.pool.batch([(0, prompt, 0)]), Extras(images))
        return model.backend.read(model.loaded.logits(hidden, range(9)))

    text = model.logits([prompt])
    image = EncodedImage(tensors[0], tensors[1:])
    assert_allclose(run((range(2, 4), image[1:3]), (range(4, 6), image[3:5])), expected, atol=1e-3)
    assert_same_bits(run(), text)


def test_a_second_pool_replaces_the_first_in_recorded_passes(tmp_path):
    model, prompts = Model(write_tiny_llama(tmp_path)), random_prompts(100)
    before = model.logits(prompts, most_chunk=8)
    model.reserve(5, 300)
    assert_same_bits(model.logits(prompts, most_chunk=60), before)


@pytest.mark.parametrize("asked", [None, 32])
def test_longrope_keeps_its_short_factors_unless_a_longer_context_is_asked_for(tmp_path, asked):
    folder, prompts = write_tiny_llama(tmp_path, **VARIANTS["longrope"]), random_prompts(32)
    model = Model(folder, max_model_len=asked, kv_cache_dtype="float32")
    assert model.description.max_model_len == 32
    expected = transformers_logprobs(folder, prompts)
    assert_allclose(logprobs(model.logits(prompts)), expected, atol=1e-3)
    assert model.loaded.weights_digest != Model(folder, max_model_len=33).loaded.weights_digest


def test_longropes_factors_do_not_follow_the_context_that_the_pool_allows(tmp_path):
    model = Model(write_tiny_llama(tmp_path, **VARIANTS["longrope"]), max_model_len=300)
    before = model.logits(prompts := random_prompts(16))
    model.loaded.reserve(model.pool.places, 16)
    assert_same_bits(model.logits(prompts), before)


def test_a_tiny_models_next_token_depends_on_its_context(tmp_path):
    prompts = [[*prompt, 7] for prompt in random_prompts(*[9] * 20)]
    assert len(set(Model(write_tiny_llama(tmp_path)).logits(prompts)[9::10].argmax(axis=1))) > 10


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("variant", ["plain", "odd sizes"])
def test_logits_keep_their_bits_however_they_are_computed(tmp_path, variant, quantization):
    folder, prompts = (
        write_tiny_llama(tmp_path, **VARIANTS[variant]),
        random_prompts(1, 40, 90, 400),
    )
    alone = Model(folder, threads=1, quantization=quantization).logits(prompts)
    for threads, most_chunk in [(1, 8), (2, 150), (3, 30)]:
        model = Model(folder, threads=threads, quantization=quantization)
        assert_same_bits(model.logits(prompts, most_chunk, seed=threads), alone)


def test_the_default_path_imports_neither_torch_nor_transformers(tmp_path, pytestconfig):
    script = (
        "import sys; from tests.models.decoding import Model; Model(sys.argv[1]).logits([[1, 2]]);"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    command = [sys.executable, "-c", script, write_tiny_llama(tmp_path, dtype="bfloat16")]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)


@pytest.fixture(scope="module")
def real_prompts():
    folder = Checkpoint.open(REAL_MODEL, None, with_weights=True).folder
    token_ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    prompts = [token_ids, token_ids[19:40]]
    return prompts, transformers_logprobs(folder, prompts)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"kv_cache_dtype": "float32"}, 1e-3),
        ({"kv_cache_dtype": "float32", "backend": "reference"}, 1e-3),
        ({"dtype": "bfloat16"}, 0.05),
    ],
)
def test_the_real_model_matches_transformers(real_prompts, options, tolerance):
    prompts, expected = real_prompts
    actual = Model(REAL_MODEL, **options).logits(prompts, most_chunk=60)
    assert_allclose(logprobs(actual), expected, atol=tolerance)


def test_the_default_is_closer_to_float32_than_bfloat16_inputs_are(real_prompts):
    (prompt, _), expected = real_prompts
    expected, theirs = expected[: len(prompt)], transformers_model(REAL_MODEL)
    for linear in (each for each in theirs.modules() if isinstance(each, torch.nn.Linear)):
        linear.register_forward_pre_hook(lambda _, x: x[0].bfloat16().float())
    with torch.no_grad():
        narrowed = theirs(torch.tensor([prompt])).logits[0]
    ours, baseline = (
        (np.exp(expected) * (expected - logprobs(logits))).sum(axis=1).mean()
        for logits in (Model(REAL_MODEL).logits([prompt]), narrowed)
    )
    assert ours < baseline / 2


@pytest.mark.parametrize(("quantization", "most_nats"), [("int8", 0.005), ("int4", 0.08)])
def test_the_quantized_real_model_stays_close(real_prompts, quantization, most_nats):
    prompts, expected = real_prompts
    model = Model(REAL_MODEL, quantization=quantization)
    divergence = (np.exp(expected) * (expected - logprobs(model.logits(prompts)))).sum(axis=1)
    assert 1e-5 < divergence.mean() < most_nats
