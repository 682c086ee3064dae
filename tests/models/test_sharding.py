"""The shares of a model add up to the whole. Here the ranks are threads, and need no sockets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

from engine_core.backends.select import create_backend
from engine_core.core.ranks.sums import OrderedSums
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.config import make_config
from engine_core.proto.errors import ConfigError
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, random_prompts
from tests.pools import Pool
from tests.processes import PATIENCE
from tests.tiny_models import (
    TINY_FAMILIES,
    write_pooling,
    write_tiny_adapter,
    write_tiny_encoder,
    write_tiny_llama,
    write_tiny_model,
)

PROMPTS = random_prompts(3, 21)
BIASED = {"attention_bias": True, "mlp_bias": True}
INDIVISIBLE = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), "gated delta layers"),
    **dict.fromkeys(("qwen4_text", "qwen4_exp_text"), "gated delta layers"),
    **dict.fromkeys(("lfm2", "lfm2_moe"), "short convolutions"),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), "latent attention"),
    **dict.fromkeys(("gemma4_text", "gemma4_unified_text"), "norms of attention's values"),
    "nemotron_h": "Mamba-2 layers",
    "gpt_oss": "attention sinks",
}


class Divided(Model):
    def __init__(self, folder, size, **options):
        config = make_config(model=str(folder), threads=1, tensor_parallel_size=size, **options)
        description = open_model(Checkpoint.open(config.model, None, with_weights=True), config)
        self._parts, self._barrier = [None] * size, threading.Barrier(size, timeout=PATIENCE)
        backends = [create_backend(config) for _ in range(size)]
        self.shares = []
        for rank, backend in enumerate(backends):
            gather = partial(self._gather, rank)
            sums = OrderedSums(backend, description.hidden_size, rank, size, gather)
            self.shares.append(description.load_share(backend, sums))
        self.backend, self.loaded = backends[0], _InStep(self.shares)
        self._backends, self.context = backends, description.max_model_len
        self.reserve()

    def reserve(self, sequences=4, length=256):
        largest = list(map(max, zip(*(share.caches for share in self.shares), strict=True)))
        for backend, share in zip(self._backends, self.shares, strict=True):
            self.pool, self._room = Pool(backend, largest, sequences, length), (sequences, length)
            share.reserve(self.pool.places, self.context)

    def _gather(self, rank, part):
        self._parts[rank] = part
        self._barrier.wait()
        parts = torch.stack(self._parts)
        self._barrier.wait()
        return parts


class _InStep:
    def __init__(self, shares):
        self._shares, self.logits, self.pooler = shares, shares[0].logits, shares[0].pooler

    def forward(self, *arguments):
        with ThreadPoolExecutor(len(self._shares)) as threads:
            first, *_ = threads.map(lambda share: share.forward(*arguments), self._shares)
        return first


@pytest.mark.parametrize("family", [each for each in TINY_FAMILIES if each not in INDIVISIBLE])
def test_every_family_matches_transformers_on_two_ranks_and_on_three(tmp_path, family):
    folder = write_tiny_model(tmp_path, family)
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        expected = torch.cat([theirs(torch.tensor([each])).logits[0] for each in PROMPTS])
    for size in (2, 3):
        divided = Divided(folder, size, kv_cache_dtype="float32")
        assert_allclose(divided.logits(PROMPTS), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "held"),
    [
        (9, 3, 2, [1, 2]),
        (9, 3, 4, [1, 1, 1, 1]),
        (5, 1, 2, [1, 1]),
        (5, 5, 3, [1, 2, 2]),
        (6, 2, 6, [1] * 6),
    ],
)
def test_heads_need_not_divide_evenly_and_biases_count_once(tmp_path, heads, kv_heads, size, held):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 16}
    folder = write_tiny_llama(tmp_path, **sizes, **BIASED)
    whole = Model(folder, kv_cache_dtype="float32")
    divided = Divided(folder, size, kv_cache_dtype="float32")
    assert_allclose(divided.logits(PROMPTS), whole.logits(PROMPTS), atol=1e-4)
    one_head = whole.loaded.caches[0].block_bytes // kv_heads
    assert [share.caches[0].block_bytes // one_head for share in divided.shares] == held
    assert {share.weights_digest for share in divided.shares} == {whole.loaded.weights_digest}


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_bits_do_not_depend_on_batches_or_chunks(tmp_path, family):
    divided = Divided(write_tiny_model(tmp_path, family), 3)
    assert_same_bits(divided.logits(PROMPTS, most_chunk=7), divided.logits(PROMPTS))


def test_int8_weights_are_quantized_as_they_are_when_whole(tmp_path):
    """One layer and one token, since a rounded activation magnifies the last bit of a sum."""
    folder = write_tiny_llama(tmp_path, head_dim=32, intermediate_size=192, num_hidden_layers=1)
    whole = Model(folder, quantization="int8").logits([[5]])
    assert_allclose(Divided(folder, 2, quantization="int8").logits([[5]]), whole, atol=1e-3)
    assert abs(Model(folder).logits([[5]]) - whole).max() > 1e-2


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen3_moe"])
def test_int4_weights_are_as_close_to_the_original_as_when_whole(tmp_path, family):
    """A rank measures the columns of its own share, so it rounds differently."""
    folder = write_tiny_model(tmp_path, family, head_dim=32, intermediate_size=192)
    exact = Model(folder).logits(PROMPTS)
    models = Model(folder, quantization="int4"), Divided(folder, 2, quantization="int4")
    whole, divided = (np.median(abs(model.logits(PROMPTS) - exact)) for model in models)
    assert 0 < divided < 1.2 * whole


@pytest.mark.parametrize("family", ["llama", "phi3", "gemma2"])
def test_an_adapter_is_divided_with_its_layers(tmp_path, family):
    folder = write_tiny_model(tmp_path, family)
    options = {"enable_lora": True, "kv_cache_dtype": "float32"}
    whole, divided = Model(folder, **options), Divided(folder, 3, **options)
    write_tiny_adapter(tmp_path / "lora", folder, head=True)
    adapter = whole.loaded.adapters.read(str(tmp_path / "lora"))
    for model in (whole.loaded, *divided.shares):
        assert model.adapters.read(str(tmp_path / "lora")).digest == adapter.digest
        model.adapters.install(0, adapter)
    expected = whole.logits(PROMPTS, slots=[-1, 0])
    assert_allclose(divided.logits(PROMPTS, most_chunk=9, slots=[-1, 0]), expected, atol=1e-4)
    assert abs(whole.logits(PROMPTS) - expected).max() > 0.1


def test_a_decoder_that_embeds_is_divided_on_the_reference_backend_too(tmp_path):
    folder = write_pooling(write_tiny_model(tmp_path, "qwen3"), dense=10)
    divided = Divided(folder, 2, backend="reference", kv_cache_dtype="float32")
    expected = Model(folder, kv_cache_dtype="float32").pooled(PROMPTS)
    assert_allclose(divided.pooled(PROMPTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("write", "options", "reason"),
    [
        (write_tiny_llama, {}, "is 5, but the model has 4 attention heads"),
        (write_tiny_encoder, {}, "is an encoder"),
        (write_tiny_llama, {"model_impl": "transformers"}, "transformers' modules"),
    ],
)
def test_what_cannot_be_divided_is_refused(tmp_path, write, options, reason):
    with pytest.raises(ConfigError, match=reason):
        Divided(write(tmp_path), 5, **options)


@pytest.mark.parametrize("family", INDIVISIBLE)
def test_a_layer_that_cannot_be_divided_is_named(tmp_path, family):
    with pytest.raises(ConfigError, match=f"is 2, but the model has {INDIVISIBLE[family]}, which"):
        Divided(write_tiny_model(tmp_path, family), 2)
