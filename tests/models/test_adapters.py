import dataclasses
import shutil

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM

from engine_core.proto.errors import InvalidRequestError
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, edit_json, random_prompts, rename, rewrite, weights_of
from tests.tiny_models import (
    write_tiny_adapter,
    write_tiny_encoder,
    write_tiny_llama,
    write_tiny_model,
)

PROMPTS = random_prompts(5, 40)
WEIGHTS = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.1.self_attn.q_proj"
DOWN, UP = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"


def adapted(folder, *adapters, **options):
    model = Model(folder, enable_lora=True, **options)
    for slot, adapter in enumerate(adapters):
        model.loaded.adapters.install(slot, model.loaded.adapters.read(str(adapter)))
    return model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def read(llama):
    adapters = adapted(llama, max_lora_rank=8).loaded.adapters
    return lambda folder: adapters.read(str(folder))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "r": 5, "lora_alpha": 3}),
        ("qwen2", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
        ("gemma2", {"target_modules": "all-linear", "use_rslora": True, "lora_alpha": 2}),
        ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("mixtral", {"target_modules": ["k_proj", "o_proj"]}),
        (
            "qwen3",
            {"target_modules": "all-linear", "rank_pattern": {"q_proj": 3, r"1\.mlp\..*": 17}}
            | {"alpha_pattern": {"^model.layers.0.self_attn.q_proj": 1, "down_proj": 20}},
        ),
    ],
)
def test_an_adapter_that_peft_saved_gives_what_peft_gives(tmp_path, family, settings):
    folder = write_tiny_model(tmp_path, family)
    base = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    torch.manual_seed(0)
    theirs = get_peft_model(base, LoraConfig(init_lora_weights=False, **settings)).eval()
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with torch.no_grad():
        expected = torch.cat([theirs(torch.tensor([ids])).logits[0] for ids in PROMPTS]).numpy()
    for backend in ("cpu", "reference"):
        model = adapted(folder, tmp_path / "adapter", backend=backend, kv_cache_dtype="float32")
        assert_allclose(model.logits(PROMPTS, 20, slots=[0, 0]), expected, atol=1e-3)
    assert abs(model.logits(PROMPTS) - expected).max() > 0.1


def test_an_encoders_adapter_gives_what_peft_gives(tmp_path):
    folder = write_tiny_encoder(tmp_path)
    adapter = write_tiny_adapter(tmp_path / "adapter", folder)
    theirs = PeftModel.from_pretrained(AutoModel.from_pretrained(folder), adapter)
    with torch.no_grad():
        expected = [theirs(torch.tensor([ids]))[0][0].mean(dim=0) for ids in PROMPTS]
    model = adapted(folder, adapter, kv_cache_dtype="float32")
    assert_allclose(model.pooled(PROMPTS, slots=[0, 0], activation=False), expected, atol=1e-4)


def test_each_row_of_a_mixed_batch_keeps_the_bits_that_it_has_alone(tmp_path, llama):
    first = write_tiny_adapter(tmp_path / "first", llama, dtype="bfloat16")
    second = write_tiny_adapter(tmp_path / "second", llama, targets="v_proj", rank=9, seed=1)
    prompts = random_prompts(30, 50, 20)
    alone = [
        adapted(llama, second).logits(prompts[:1], slots=[0]),
        Model(llama).logits(prompts[1:2]),
        adapted(llama, first).logits(prompts[2:], slots=[0]),
    ]
    model = adapted(llama, first, second)
    assert_same_bits(model.logits(prompts, 12, slots=[1, -1, 0]), np.vstack(alone))

    # The passes are recorded by now, and the second adapter leaves most matrices alone.
    model.loaded.adapters.install(0, model.loaded.adapters.read(str(second)))
    assert_same_bits(model.logits(prompts[:1], 12, slots=[0]), alone[0])


@pytest.mark.parametrize("family", ["llama", "gemma2", "mixtral"])
def test_sparing_the_unread_rows_changes_no_bit_of_what_is_read(tmp_path, family):
    folder = write_tiny_model(tmp_path, family)
    model = adapted(folder, write_tiny_adapter(tmp_path / "adapter", folder))
    prompts = random_prompts(1, 50, 30)
    ends = [(index, [9], len(prompt)) for index, prompt in enumerate(prompts)]
    read, unread = np.array([0, 48, 49, 50, 80], np.int32), [1, 47, 79]

    def logits(chunks, rows, read_rows=None):
        slots = np.array([0, -1, 0], np.int32)
        batch = dataclasses.replace(
            model.pool.batch(chunks), adapter_slots=slots, read_rows=read_rows
        )
        return model.backend.read(model.loaded.logits(model.loaded.forward(batch), rows)).copy()

    chunks = [(index, prompt, 0) for index, prompt in enumerate(prompts)]
    spared, spared_next = logits(chunks, [*read, *unread], read), logits(ends, range(3))
    whole, whole_next = logits(chunks, [*read, *unread]), logits(ends, range(3))
    assert_same_bits(spared[:5], whole[:5])
    assert_same_bits(spared_next, whole_next)
    assert (spared[5:] != whole[5:]).any(axis=1).all()


def test_the_digest_follows_the_effect_and_nothing_else(tmp_path, llama, read):
    folder = write_tiny_adapter(tmp_path / "adapter", llama)
    digests = [read(folder).digest]
    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "adapter_config.json", base_model_name_or_path="other", lora_dropout=0.5)
    rename(copy, lambda name: name.replace("model.layers", "layers"), WEIGHTS)
    assert read(copy).digest == digests[0]

    for change in ({"lora_alpha": 9}, {"use_rslora": True}, {"alpha_pattern": {"k_proj": 1}}):
        edit_json(folder / "adapter_config.json", **change)
        digests.append(read(folder).digest)
    for name in (DOWN, UP):
        digests.append(
            read(rewrite(folder, {name: -weights_of(folder, WEIGHTS)[name]}, WEIGHTS)).digest
        )
    assert len(set(digests)) == 6


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("settings", "tensors", "reason"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3'"),
        ({"use_dora": True}, {}, "DoRA is not supported"),
        ({"target_parameters": ["experts.down_proj"]}, {}, "adapting experts"),
        ({"bias": "all"}, {f"{QUERY}.base_layer.bias": ones(64)}, "no weight of this model"),
        ({}, {"lm_head.weight": np.ones((512, 64), np.int8)}, "type I8"),
        ({"init_lora_weights": "pissa"}, {}, "changes the base model's weights"),
        ({"lora_alpha": float("nan")}, {}, "lora_alpha"),
        ({"r": "four"}, {}, "adapter_config.json: Expected `int`"),
        ({"r": 5}, {}, r"is \[4, \d+\], where this model and rank 5 need"),
        ({"rank": 9}, {}, "is 9, and max_lora_rank is 8"),
        ({"rank_pattern": {"(": 2}}, {}, "rank_pattern or alpha_pattern"),
        ({"targets": "nothing"}, {}, "holds no weights"),
        ({}, {UP: ones(96, 4)}, r"\[96, 4\].*need \[64, 4\]\. Is it for another base model"),
        ({}, {UP: None}, "lacks lora_B"),
        ({}, {UP: np.nan * ones(64, 4)}, "NaN"),
        ({}, {UP: np.ones((64, 4), np.int8)}, "type I8"),
        ({}, {DOWN.replace(".1.", ".2."): ones(4, 64)}, r"changes model\.layers\.2"),
        ({}, {f"{QUERY}.lora_magnitude_vector": ones(64)}, "no linear layer's LoRA"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, llama, read, settings, tensors, reason):
    folder = rewrite(write_tiny_adapter(tmp_path, llama, **settings), tensors, WEIGHTS)
    with pytest.raises(InvalidRequestError, match=f"Cannot load the adapter .*{reason}"):
        read(folder)


def test_an_adapter_of_experts_is_refused(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen3_moe")
    with pytest.raises(InvalidRequestError, match=r"experts\.0\.up_proj, which is not among"):
        adapted(folder, write_tiny_adapter(tmp_path / "a", folder, targets=r"\.0\.up_proj"))


def test_an_adapter_that_cannot_be_read_is_refused(tmp_path, llama, read):
    folder = write_tiny_adapter(tmp_path, llama)
    for path in (folder / "absent", folder / WEIGHTS, "/nul\0", "/\ud800"):
        with pytest.raises(InvalidRequestError, match="is not a folder"):
            read(path)
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1])
    with pytest.raises(InvalidRequestError, match="may be cut short"):
        read(folder)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(InvalidRequestError, match=f"has no {WEIGHTS}"):
        read(folder)
