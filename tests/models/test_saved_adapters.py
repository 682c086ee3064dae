"""What PEFT saves beside the layers' factors: a head, copies of weights, and unused parts."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    Gemma3ForConditionalGeneration,
)

from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import AdapterRef
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, weights_of
from tests.models.test_adapters import PROMPTS, WEIGHTS, adapted
from tests.runner.driving import Driver, request
from tests.tiny_models import write_tiny_adapter, write_tiny_encoder, write_tiny_model
from tests.tiny_vision import write_tiny_smolvlm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EXACT = {"kv_cache_dtype": "float32"}
HEAD = {"target_modules": ["q_proj", "lm_head"]}


def load(folder, kind=AutoModelForCausalLM, dtype=torch.float32):
    return kind.from_pretrained(folder, dtype=dtype, attn_implementation="eager")


def save(base, folder, trained="lora_", embeddings="auto", **settings):
    """Has PEFT save an adapter, after moving the trainable weights whose names hold `trained`."""
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(**{"target_modules": ["q_proj"]} | settings))
    for name, weight in model.named_parameters():
        if weight.requires_grad and trained in name:
            weight.data += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter", save_embedding_layers=embeddings)
    return folder / "adapter"


def assert_as_peft(folder, adapter, kind=AutoModelForCausalLM):
    theirs = PeftModel.from_pretrained(load(folder, kind), adapter)
    with torch.no_grad():
        expected = torch.cat([theirs(torch.tensor([ids])).logits[0] for ids in PROMPTS]).numpy()
    for backend in ("cpu", "reference"):
        model = adapted(folder, adapter, backend=backend, **EXACT)
        assert_allclose(model.logits(PROMPTS, 20, slots=[0, 0]), expected, atol=1e-3)
    assert abs(model.logits(PROMPTS) - expected).max() > 0.1


def holds(adapter, ending):
    return any(name.endswith(ending) for name in weights_of(adapter, WEIGHTS))


@pytest.mark.parametrize("family", ["llama", "gemma2"], ids=["untied", "tied and capped"])
@pytest.mark.parametrize(
    ("settings", "held"),
    [
        (HEAD, "lm_head.base_layer.weight"),
        ({"target_modules": ["lm_head"], "embeddings": False}, "lm_head.lora_B.weight"),
        ({"embeddings": True}, "embed_tokens.weight"),
        ({"modules_to_save": ["embed_tokens", "lm_head", "norm"]}, "lm_head.weight"),
    ],
    ids=["head", "head alone", "embeddings", "modules_to_save"],
)
def test_a_head_and_unchanged_copies_give_what_peft_gives(tmp_path, family, settings, held):
    folder = write_tiny_model(tmp_path, family)
    adapter = save(load(folder), tmp_path, **settings)
    assert holds(adapter, held)
    assert_as_peft(folder, adapter)


@pytest.mark.parametrize(
    "settings", [{"bias": "all"}, {"init_lora_weights": "mica"}, {"init_lora_weights": "nora"}]
)
def test_a_setting_that_leaves_the_base_weights_alone_is_taken(tmp_path, settings):
    folder = write_tiny_model(tmp_path, "qwen2")
    assert_as_peft(folder, save(load(folder), tmp_path, **settings))


@pytest.mark.parametrize(
    ("stored", "loaded", "saved"),
    [
        ("bfloat16", torch.float32, torch.float32),
        ("float32", torch.bfloat16, torch.bfloat16),
        ("float32", torch.float16, torch.float32),
    ],
)
def test_a_copy_in_another_type_is_unchanged(tmp_path, stored, loaded, saved):
    folder = write_tiny_model(tmp_path, "llama", dtype=stored)
    read = adapted(folder, quantization="int4").loaded.adapters.read
    with_copies, without = (
        read(str(save(load(folder, dtype=loaded).to(saved), tmp_path, embeddings=embeddings)))
        for embeddings in (True, False)
    )
    assert with_copies.digest == without.digest


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"modules_to_save": ["embed_tokens"]}, "embed_tokens.weight differs from the model's"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight differs from the model's"),
        ({"bias": "lora_only"}, "bias differs from the model's"),
        ({"target_modules": ["embed_tokens"]}, "embeddings cannot be adapted"),
        (HEAD | {"ensure_weight_tying": True}, "embeddings cannot be adapted"),
        ({"trainable_token_indices": [3]}, "training embeddings is not supported"),
    ],
)
def test_a_trained_weight_that_is_no_linear_layers_factor_is_refused(tmp_path, settings, reason):
    folder = write_tiny_model(tmp_path, "qwen2", tie_word_embeddings=True)
    with pytest.raises(InvalidRequestError, match=reason):
        adapted(folder, save(load(folder), tmp_path, trained="", **settings))


def test_one_changed_value_and_an_added_token_are_refused(tmp_path):
    folder = write_tiny_model(tmp_path, "llama")
    (base := load(folder)).model.embed_tokens.weight.data[-1, -1] *= 1.0001
    with pytest.raises(InvalidRequestError, match=r"differs from the model's.*merge_and_unload"):
        adapted(folder, save(base, tmp_path, embeddings=True))
    (base := load(folder)).resize_token_embeddings(513, mean_resizing=False)
    with pytest.raises(InvalidRequestError, match=r"\[513, 64\].*tokens were added"):
        adapted(folder, save(base, tmp_path))


def test_the_factors_of_gemma_3s_tower_are_left_out(tmp_path):
    text = AutoConfig.from_pretrained(write_tiny_model(tmp_path / "text", "gemma3_text"))
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=tower, mm_tokens_per_image=4
    )
    whole = Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(load(tmp_path / "text").model.state_dict())
    whole.save_pretrained(folder := tmp_path / "model")
    adapter = save(load(folder), tmp_path, target_modules="all-linear")
    assert holds(adapter, "mlp.fc1.lora_B.weight")
    assert_as_peft(folder, adapter)
    with pytest.raises(InvalidRequestError, match="no weights for any part of the model that runs"):
        adapted(folder, save(load(folder), tmp_path, target_modules=["fc1"]))


def test_the_factors_of_a_tower_that_runs_must_be_untrained(tmp_path):
    folder, kind = write_tiny_smolvlm(tmp_path), AutoModelForImageTextToText
    adapter = save(load(folder, kind), tmp_path, "text_model", target_modules="all-linear")
    assert holds(adapter, "mlp.fc1.lora_B.weight")
    assert all(".layers." in name for name in adapted(folder).loaded.adapters.read(str(adapter))[1])
    with pytest.raises(InvalidRequestError, match="which is in the vision tower"):
        adapted(folder, save(load(folder, kind), tmp_path, target_modules="all-linear"))


def test_an_embedder_leaves_out_the_pooler_that_it_never_runs(tmp_path):
    folder = write_tiny_encoder(tmp_path)
    adapter = save(load(folder, AutoModel), tmp_path, embeddings=True, target_modules="all-linear")
    assert holds(adapter, "pooler.dense.lora_B.weight") and holds(adapter, "word_embeddings.weight")
    theirs = PeftModel.from_pretrained(load(folder, AutoModel), adapter)
    with torch.no_grad():
        expected = [theirs(torch.tensor([ids]))[0][0].mean(dim=0) for ids in PROMPTS]
    actual = adapted(folder, adapter, **EXACT).pooled(PROMPTS, slots=[0, 0], activation=False)
    assert_allclose(actual, expected, atol=1e-4)


def test_a_decoder_that_embeds_leaves_out_the_head(tmp_path):
    folder = write_tiny_model(tmp_path, "llama")
    read = adapted(folder, runner="pooling").loaded.adapters.read
    assert all("q_proj" in name for name in read(str(save(load(folder), tmp_path, **HEAD))).updates)


def test_a_cross_encoders_trained_classifier_is_refused(tmp_path):
    folder = write_tiny_encoder(tmp_path, scores=True)
    base = load(folder, AutoModelForSequenceClassification)
    adapter = save(base, tmp_path, trained="", target_modules=["query"], task_type="SEQ_CLS")
    with pytest.raises(InvalidRequestError, match=r"classifier\.\w+ differs from the model's"):
        adapted(folder, adapter)


def test_the_folder_above_a_named_adapter_is_told_where_it_is(tmp_path):
    folder = write_tiny_model(tmp_path / "model", "llama")
    get_peft_model(load(folder), LoraConfig(), "sql").save_pretrained(tmp_path / "saved")
    with pytest.raises(InvalidRequestError, match=r"give one such as .*saved/sql"):
        adapted(folder, tmp_path / "saved")


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_quantized_head_gets_the_whole_update(tmp_path, quantization):
    """A head's update does not depend on the head's weights, only on its input."""
    folder = write_tiny_model(tmp_path, "llama", tie_word_embeddings=True, num_hidden_layers=1)
    adapter = write_tiny_adapter(tmp_path / "adapter", folder, targets="nothing", head=True)
    exact, rounded = (
        (model.logits(PROMPTS, slots=[0, 0]) - model.logits(PROMPTS)).ravel()
        for model in (adapted(folder, adapter), adapted(folder, adapter, quantization=quantization))
    )
    limit = {"int8": 0.05, "int4": 0.4}[quantization]
    assert np.linalg.norm(rounded - exact) < limit * np.linalg.norm(exact)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_adapted_heads_keep_their_bits_in_any_batch(tmp_path, quantization):
    folder = write_tiny_model(tmp_path, "llama", tie_word_embeddings=True, vocab_size=509)
    paths = [
        str(write_tiny_adapter(tmp_path / str(seed), folder, seed=seed, head=seed < 2))
        for seed in range(3)
    ]
    options = {"threads": 1, "quantization": quantization}
    core = Driver(folder, enable_lora=True, max_loras=2, max_num_batched_tokens=11, **options)
    adapters = [AdapterRef(path, core.engine.adapters.load(path).result()) for path in paths]
    requests = [
        request(
            [5, 6, 7] * (3 + index), adapter=each, max_tokens=6, prompt_logprobs=index % 2 or None
        )
        for index, each in enumerate([adapters[0], None, *adapters[1:], adapters[0]])
    ]
    together = core.together(requests)
    assert together == core.alone_and_cold(requests)
    assert together[1:2] == Driver(folder, **options).together(requests[1:2])


def test_a_slots_next_adapter_keeps_nothing_of_the_last_ones_head(tmp_path):
    folder = write_tiny_model(tmp_path, "llama")
    model = adapted(folder, write_tiny_adapter(tmp_path / "first", folder, head=True))
    second = write_tiny_adapter(tmp_path / "second", folder, seed=1)
    model.loaded.adapters.install(0, model.loaded.adapters.read(str(second)))
    expected = adapted(folder, second).logits(PROMPTS, slots=[0, -1])
    assert_same_bits(model.logits(PROMPTS, slots=[0, -1]), expected)
    assert_same_bits(expected[5:], Model(folder).logits(PROMPTS)[5:])
