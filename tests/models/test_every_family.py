"""What must work with every family, beside giving transformers' logits."""

import dataclasses
import json
import re
from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peft import LoraConfig, get_peft_model

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.interface import DTYPES
from engine_core.core.weight_update import CheckpointUpdate, SentUpdate
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.config import make_config
from engine_core.proto.errors import ConfigError
from engine_core.proto.messages import TensorSpec
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, edit_json, random_prompts, rename, rewrite, weights_of
from tests.models.test_decoder import transformers_model
from tests.tiny_families import LATER_FAMILIES
from tests.tiny_models import write_tiny_model

PROMPTS = random_prompts(5, 40)
every_family = pytest.mark.parametrize("family", LATER_FAMILIES)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A family's folder, which tests share and leave as it is."""
    return cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def expected(tiny):
    return cache(lambda family: Model(tiny(family)).logits(PROMPTS))


@every_family
def test_an_adapter_of_every_linear_layer_gives_what_peft_gives(tmp_path, tiny, family):
    base = transformers_model(tiny(family))
    linears = [name for name, each in base.named_modules() if isinstance(each, torch.nn.Linear)]
    left = r"router|lm_head|mixer\.out_proj"  # PEFT will not adapt the last
    targets = [name for name in linears if not re.search(left, name)]
    torch.manual_seed(0)
    settings = LoraConfig(target_modules=targets, r=3, lora_alpha=2, init_lora_weights=False)
    theirs = get_peft_model(base, settings).eval()
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    with torch.no_grad():
        adapted = torch.cat([theirs(torch.tensor([ids])).logits[0] for ids in PROMPTS]).numpy()
    for backend in ("reference", "cpu"):
        model = Model(tiny(family), enable_lora=True, backend=backend, kv_cache_dtype="float32")
        plain = model.logits(PROMPTS)
        model.loaded.adapters.install(0, model.loaded.adapters.read(str(tmp_path)))
        assert_allclose(model.logits(PROMPTS, 20, slots=[0, 0]), adapted, atol=1e-3)
    assert abs(plain - adapted).max() > 0.1
    assert_same_bits(model.logits(PROMPTS, 20, slots=[0, -1])[5:], plain[5:])


@every_family
def test_made_up_weights_give_way_to_sent_ones_and_those_to_a_folders(tiny, expected, family):
    model, tensors = Model(tiny(family), load_format="dummy"), weights_of(tiny(family))
    made_up, table = model.logits(PROMPTS), model.loaded.weights
    assert np.isfinite(made_up).all() and abs(made_up - expected(family)).max() > 0.1

    update = SentUpdate(table, [TensorSpec(k, "float32", x.shape) for k, x in tensors.items()])
    for name, tensor in tensors.items():
        for first in range(0, len(tensor), 27):
            rows = tensor[first : first + 27]
            # A stack is sent as the rows of its matrices.
            start = first * (tensor.shape[1] if tensor.ndim == 3 else 1)
            update.write(name, start, rows.tobytes())
    assert table.model_digest(update.digests()) == Model(tiny(family)).loaded.weights_digest
    assert_same_bits(model.logits(PROMPTS), expected(family))

    model.backend.weight_memory.release(keep=False)  # as the deepest sleep does
    model.backend.weight_memory.restore()
    folder = Checkpoint.open(str(tiny(family)), None, with_weights=True)
    update = CheckpointUpdate(table, table.place_checkpoint(folder))
    while update.read_next():
        pass
    assert_same_bits(model.logits(PROMPTS), expected(family))


@every_family
def test_8_bit_weights_stay_close(tiny, expected, family):
    errors = abs(Model(tiny(family), quantization="int8").logits(PROMPTS) - expected(family))
    assert 0 < np.median(errors) < 0.1 * expected(family).std()


@every_family
def test_an_8_bit_cache_stays_close_or_is_refused(tiny, expected, family):
    if family.startswith(("deepseek", "glm4_moe_lite", "qwen4")):
        with pytest.raises(ConfigError, match=r"whose cache holds only floats\. Use float16"):
            Model(tiny(family), kv_cache_dtype="int8")
        return
    model = Model(tiny(family), kv_cache_dtype="int8")
    errors = abs((whole := model.logits(PROMPTS)) - expected(family))
    assert 0 < np.median(errors) < 0.03 * expected(family).std()
    assert_same_bits(model.logits(PROMPTS, 7), whole)


@every_family
def test_rows_that_are_not_read_still_leave_all_that_later_ones_need(tiny, expected, family):
    model, prompt = Model(tiny(family)), PROMPTS[1]
    batch = model.pool.batch([(0, PROMPTS[0][:3], 0), (1, prompt[:38], 0)])
    hidden = model.loaded.forward(dataclasses.replace(batch, read_rows=np.int32([2, 39, 40])))
    first = model.backend.read(model.loaded.logits(hidden, [2, 39, 40]))
    hidden = model.loaded.forward(model.pool.batch([(0, PROMPTS[0][3:], 3), (1, prompt[38:], 38)]))
    rest = model.backend.read(model.loaded.logits(hidden, range(4)))
    assert_same_bits(np.vstack([first, rest]), expected(family)[[2, 41, 42, 3, 4, 43, 44]])


@every_family
def test_it_embeds_and_loads_as_transformers_saves_it(tmp_path, tiny, expected, family):
    theirs = transformers_model(tiny(family))
    for original in (True, False):
        theirs.save_pretrained(folder := tmp_path / str(original), save_original_format=original)
        assert_same_bits(Model(folder).logits(PROMPTS), expected(family))
    theirs.model.save_pretrained(tmp_path / "bare")
    with torch.no_grad():
        states = [theirs.model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in PROMPTS]
    model = Model(tmp_path / "bare", kv_cache_dtype="float32")
    assert_allclose(model.pooled(PROMPTS, activation=False), states, atol=1e-3)


def inside(name):
    return name.replace("model.", "model.language_model.", 1)


GEMMA4_OTHERS = ["model.audio_tower.output_proj.weight", "model.embed_vision.projection.weight"]
GEMMA4_OTHERS += [
    f"model.language_model.layers.3.self_attn.{m}.weight" for m in ("k_proj", "k_norm")
]
QWEN_OTHERS = [
    "mtp.fc.weight",
    "mtp.layers.0.mlp.experts.down_proj",
    "model.visual.pos_embed.weight",
]


@pytest.mark.parametrize(
    ("family", "wrapper", "new_name", "others"),
    [
        ("qwen3_5_text", "qwen3_5", inside, QWEN_OTHERS),
        ("qwen3_5_moe_text", "qwen3_5_moe", inside, QWEN_OTHERS),
        ("qwen4_text", "qwen4", inside, QWEN_OTHERS),
        ("qwen4_exp_text", "qwen4_exp", inside, QWEN_OTHERS),
        ("qwen4_exp_text", "qwen4_moe", inside, QWEN_OTHERS),
        ("gemma4_text", "gemma4", inside, GEMMA4_OTHERS),
        ("gemma4_unified_text", "gemma4_unified", inside, ["model.vision_embedder.pos_embedding"]),
        ("ministral3", "mistral3", "language_model.{}".format, ["vision_tower.ln_pre.weight"]),
        ("qwen3_next", None, str, ["mtp.layers.0.self_attn.q_proj.weight"]),
        ("nemotron_h", None, str, ["mtp.layers.0.eh_proj.weight"]),
        ("deepseek_v3", None, str, ["model.layers.2.eh_proj.weight"]),
        ("glm4_moe", None, str, ["model.layers.2.shared_head.norm.weight"]),
    ],
)
def test_the_text_model_is_found_among_all_that_the_hub_stores(
    tmp_path, expected, family, wrapper, new_name, others
):
    folder = rename(write_tiny_model(tmp_path, family), new_name)
    rewrite(folder, dict.fromkeys(others, np.ones((2, 2), np.float16)))
    if wrapper:
        text = json.loads((folder / "config.json").read_text())
        config = {"model_type": wrapper, "text_config": text}
        (folder / "config.json").write_text(json.dumps(config))
    assert_same_bits(Model(folder).logits(PROMPTS), expected(family))


def test_a_router_and_filters_in_float32_leave_the_model_its_own_type(tmp_path):
    folder = write_tiny_model(tmp_path, "nemotron_h", dtype="bfloat16")
    before = Model(folder).logits(PROMPTS)
    small = {k: x for k, x in weights_of(folder).items() if re.search(r"\.(gate|conv1d)\.", k)}
    model = Model(rewrite(folder, {k: x.astype(DTYPES["float32"]) for k, x in small.items()}))
    assert model.loaded.dtype == "bfloat16"
    assert_same_bits(model.logits(PROMPTS), before)


def test_latent_attention_caches_only_the_latent_and_a_sharing_layer_nothing(tmp_path, tiny):
    model = Model(write_tiny_model(tmp_path, "deepseek_v3", kv_lora_rank=64, qk_rope_head_dim=64))
    assert [each.block_bytes for each in model.loaded.caches] == [2 * 16 * (64 + 64)] * 2
    assert [each.window for each in Model(tiny("gemma4_text")).loaded.caches] == [12, None]


class PlainBackend(CpuBackend):
    name, features = "plain", frozenset()


def open_on_a_plain_backend(folder, **options):
    config = make_config(model=str(folder), **options)
    return open_model(Checkpoint.from_config(config), config, PlainBackend(1, "float16"))


@pytest.mark.parametrize(
    ("family", "implementation"),
    [("smollm3", "native"), ("granite", "transformers"), ("deepseek_v3", "transformers")],
)
def test_a_backend_that_lacks_an_operation_leaves_a_model_to_transformers(
    tiny, family, implementation
):
    assert open_on_a_plain_backend(tiny(family)).implementation == implementation


@pytest.mark.parametrize(
    ("family", "options", "lack"),
    [
        ("qwen3_5_text", {}, "recurrent or convolutional layers"),
        ("qwen4_text", {}, "attention over the tokens that an index selects"),
        ("qwen4_exp_text", {}, "n-gram embeddings"),
        ("gpt_oss", {}, "attention sinks"),
        ("gemma4_text", {}, "attention over another layer's cache"),
        ("granite", {"enable_lora": True}, "elementwise gates"),
        ("deepseek_v3", {"model_impl": "native"}, "latent attention"),
    ],
)
def test_or_else_says_what_it_lacks(tiny, family, options, lack):
    with pytest.raises(ConfigError, match=f"the plain backend has no .*{lack}.*--device cpu"):
        open_on_a_plain_backend(tiny(family), **options)


def test_a_hybrid_with_a_setting_that_it_lacks_is_refused_for_that_setting(tmp_path):
    edit_json(write_tiny_model(tmp_path, "qwen3_5_text") / "config.json", hidden_act="mish")
    with pytest.raises(ConfigError, match=r"the activation is 'mish'.*keep state outside"):
        Model(tmp_path)
