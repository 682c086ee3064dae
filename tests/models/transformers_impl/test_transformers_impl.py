"""Decoders that run through transformers' modules, and those that are refused."""

import json
from types import SimpleNamespace

import ml_dtypes
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

from engine_core import ConfigError, LLMEngine, SamplingParams
from engine_core.backends.cpu.backend import CpuBackend
from tests.models.decoding import Model, edit_json, rewrite, weights_of
from tests.tiny_models import write_tiny_llama

SIZES = {
    "vocab_size": 203,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 72}
EXPERTS = GROUPED | {"num_experts_per_tok": 2, "sliding_window": 24}
FAMILIES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "opt": {"ffn_dim": 72, "word_embed_proj_dim": 32, "init_std": 0.2},
    "gpt_neox": {"intermediate_size": 72, "rotary_pct": 0.5},
    "cohere": GROUPED,  # its head scales the logits
    "gemma2": GROUPED | {"head_dim": 16, "sliding_window": 24, "attn_logit_softcapping": 2.0},
    # Neither of these tells its attention function of its window.
    "phimoe": EXPERTS | {"num_local_experts": 4},
    "qwen2_moe": EXPERTS
    | {"num_experts": 4, "use_sliding_window": True, "max_window_layers": 2}
    | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "deepseek_v3": {"intermediate_size": 72, "num_key_value_heads": 4}
    | {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    | {"v_head_dim": 12},
}
PROMPTS = [list(range(3, 60)), [7], list(range(150, 120, -1))]
PARAMS = SamplingParams(seed=0, max_tokens=8, ignore_eos=True, logprobs=5, prompt_logprobs=5)


def write(folder, kind, dtype=torch.float32, **settings):
    torch.manual_seed(1)
    config = AutoConfig.for_model(kind, **SIZES | FAMILIES.get(kind, {}) | settings)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def run(folder, **options):
    defaults = {"model_impl": "transformers", "kv_cache_dtype": "float32", "threads": 1}
    with LLMEngine.in_process(folder, max_num_batched_tokens=13, **defaults | options) as engine:
        for index, prompt in enumerate(PROMPTS):
            engine.add_request(str(index), prompt, PARAMS)
        latest = {}
        while engine.has_unfinished_requests():
            latest |= {output.request_id: output for output in engine.step()}
    return [latest[request_id] for request_id in sorted(latest)]


def worst_difference(folder, outputs):
    reference = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    differences = []
    for output in outputs:
        [completion] = output.outputs
        with torch.no_grad():
            logits = reference(
                torch.tensor([output.prompt_token_ids + completion.token_ids])
            ).logits
        ours = output.prompt_logprobs[1:] + completion.logprobs
        rows = zip(logits[0, :-1].log_softmax(-1), ours, strict=True)
        differences += (abs(row[at] - top[at].logprob) for row, top in rows for at in top)
    return max(differences)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gpt2"), "gpt2", torch.bfloat16)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_agrees_with_transformers_chunked_batched_and_past_its_window(tmp_path, kind):
    assert worst_difference(tmp_path, run(write(tmp_path, kind))) < 1e-3


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"model_impl": "auto"}, 1e-3),
        ({"async_scheduling": True}, 1e-3),
        ({"backend": "reference"}, 1e-3),
        ({"quantization": "int8", "kv_cache_dtype": "float16"}, 0.3),
    ],
    ids=["auto", "two in flight", "reference", "int8"],
)
def test_16_bit_weights_run_under_every_option(gpt2, options, tolerance):
    assert worst_difference(gpt2, run(gpt2, **options)) < tolerance


def test_made_up_weights_are_the_same_each_time(gpt2):
    first, second = (run(gpt2, load_format="dummy")[0].outputs for _ in range(2))
    assert first == second != run(gpt2)[0].outputs


@pytest.mark.parametrize("kind", ["phi3", "phimoe"])
@pytest.mark.slow
def test_longrope_is_short_unless_a_longer_context_is_asked_for(tmp_path, kind):
    def longrope(name, short, long):
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 80}
        rope |= {"short_factor": [short] * 6, "long_factor": [long] * 6}
        rope |= {"short_mscale": short**0.1, "long_mscale": long**0.1} if kind == "phimoe" else {}
        settings = {"rope_parameters": rope, "original_max_position_embeddings": 80}
        return write(tmp_path / name, kind, **GROUPED | settings)

    folder, always_long = longrope("model", 1.0, 4.0), longrope("long", 4.0, 4.0)
    assert worst_difference(folder, run(folder)) < 1e-3
    assert worst_difference(always_long, run(folder, max_model_len=81)) < 1e-3

    options = {"model_impl": "transformers", "kv_cache_dtype": "float32"}
    models = [Model(folder, max_model_len=length, **options) for length in (None, 80, 81)]
    assert [each.description.max_model_len for each in models] == [80, 80, 128]
    default, short, long = (each.loaded.weights_digest for each in models)
    assert default == short != long

    # A pool that caps the context at the original length does not bring back the short factors.
    block_bytes = sum(each.block_bytes for each in models[0].loaded.caches)
    capped = {"max_model_len": 128, "kv_cache_memory_bytes": 5 * block_bytes}
    assert worst_difference(always_long, run(folder, **capped)) < 1e-3


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}, "conv layers keep state"),
        ("mamba", {}, "keeps? state outside attention"),
        (
            "gemma4_text",
            {"num_hidden_layers": 8, "num_kv_shared_layers": 1},
            "another layer's keys",
        ),
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gpt_oss", EXPERTS | {"num_local_experts": 4, "head_dim": 16}, "sinks"),
        ("roberta", {"intermediate_size": 72}, "no decoder"),
        ("t5", {}, "encoder-decoder"),
        ("vit", {}, "not a causal language model"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused(tmp_path, kind, settings, reason):
    AutoConfig.for_model(kind, **SIZES | settings).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=f"of type '{kind}', cannot be run: .*{reason}"):
        run(tmp_path, load_format="dummy")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda weights: weights.pop("transformer.ln_f.weight"), "missing"),
        (lambda weights: weights.update({"extra.weight": torch.ones(2)}), "unused"),
        (lambda weights: weights.update({"transformer.ln_f.bias": torch.ones(2)}), "misshapen"),
    ],
)
def test_weights_that_do_not_match_are_refused(gpt2, tmp_path, change, reason):
    change(weights := load_file(gpt2 / "model.safetensors"))
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((gpt2 / "config.json").read_bytes())
    with pytest.raises(ConfigError, match=f"1 of its weights are {reason}"):
        run(tmp_path)


def test_weights_that_memory_cannot_hold_are_refused(gpt2, monkeypatch):
    monkeypatch.setattr("engine_core.backends.host.free_memory", lambda: 1000)
    with pytest.raises(ConfigError, match="its weights need"):
        run(gpt2)


CUSTOM = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()

class Config(LlamaConfig):
    model_type = "custom"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def test_a_repositorys_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    modules = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    write_tiny_llama(tmp_path, model_type="custom", auto_map=auto_map)
    (tmp_path / "custom.py").write_text(CUSTOM.format(marker=str(tmp_path / "ran")))
    with pytest.raises(ConfigError, match="pass trust_remote_code"):
        run(tmp_path, model_impl="auto")
    assert not (tmp_path / "ran").exists()
    outputs = run(tmp_path, model_impl="auto", trust_remote_code=True)
    assert (tmp_path / "ran").exists()
    assert worst_difference(write_tiny_llama(tmp_path / "plain"), outputs) < 1e-3


@pytest.mark.slow
def test_a_model_that_magnifies_rounding_is_not_refused_for_being_quantized(tmp_path):
    folder = write(tmp_path, "smollm3", **GROUPED, num_hidden_layers=8)
    outputs = run(folder, quantization="int4", kv_cache_dtype="float16")
    assert [len(each.outputs[0].token_ids) for each in outputs] == [8] * 3
    assert outputs[0].outputs != run(folder, kv_cache_dtype="float16")[0].outputs


def test_a_model_that_overflows_float16_in_the_trial_is_told_the_remedy(tmp_path):
    name, folder = "model.layers.0.self_attn.v_proj.weight", write_tiny_llama(tmp_path)
    rewrite(folder, {name: 1e5 * weights_of(folder)[name]})
    with pytest.raises(ConfigError, match="Use --kv-cache-dtype float32"):
        run(folder, kv_cache_dtype="auto")
    assert worst_difference(folder, run(folder)) < 1e-3


@pytest.mark.parametrize("options", [{}, {"quantization": "int4"}, {"dtype": "bfloat16"}], ids=str)
def test_the_trial_finds_state_that_nothing_declares(tmp_path, monkeypatch, options):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: forward(mlp, x + 0.01 * x.cumsum(1)))
    with pytest.raises(ConfigError, match="differ from eager transformers'"):
        run(write_tiny_llama(tmp_path), **options)


class Fp8Backend:
    """The cpu backend, with keys and values rounded as in a GPU's FP8 cache."""

    def __init__(self, kv_cache_dtype):
        self._own, self.kv_cache_dtype = CpuBackend(1, "float32"), kv_cache_dtype

    def __getattr__(self, name):
        return getattr(self._own, name)

    def new_kv_cache(self, place, kv_heads, head_dim):
        def rope_and_store(batch, qkv, rotation):
            stored = qkv[:, -2 * kv_heads * head_dim :]
            stored[:] = stored.astype(ml_dtypes.float8_e4m3fn)
            cache.rope_and_store(batch, qkv, rotation)

        cache = self._own.new_kv_cache(place, kv_heads, head_dim)
        return SimpleNamespace(rope_and_store=rope_and_store, attend=cache.attend)


def test_the_trial_allows_for_an_fp8_cache_and_still_finds_state(tmp_path, monkeypatch):
    load = Model(write(tmp_path, "llama", **GROUPED), model_impl="transformers").description.load
    load(Fp8Backend("fp8"))
    with pytest.raises(ConfigError, match="where rounding explains 2%"):
        load(Fp8Backend("float32"))
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda mlp, x: forward(mlp, x + 0.1 * x.cumsum(1)))
    with pytest.raises(ConfigError, match="where rounding explains 25%"):
        load(Fp8Backend("fp8"))


def test_the_digest_covers_the_settings_and_the_stored_buffers(tmp_path):
    def digest():
        return Model(tmp_path, model_impl="transformers").loaded.weights_digest

    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    write(tmp_path, "deepseek_v3", first_k_dense_replace=1, moe_intermediate_size=16, **experts)
    digests = [digest(), digest()]
    edit_json(tmp_path / "config.json", rms_norm_eps=0.01)
    digests.append(digest())
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    rewrite(tmp_path, {name: weights_of(tmp_path)[name] + 1})
    assert digests[0] == digests[1] and len({*digests, digest()}) == 3


def test_an_unknown_model_type_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "unheard_of"}))
    with pytest.raises(ConfigError, match="does not know that model_type"):
        run(tmp_path, load_format="dummy")
