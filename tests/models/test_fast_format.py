"""By default the cpu backend holds 16-bit weights in 12 bits, and every feature works with them."""

import numpy as np
import pytest

from engine_core.backends.interface import DTYPES
from engine_core.proto.errors import ConfigError
from tests.backends.operations import assert_same_bits
from tests.client.control.engines import answers, open_engine, tensors_of
from tests.models.decoding import Model, random_prompts, rewrite, weights_of
from tests.models.quantized.writers import LINEARS, awq, quantize
from tests.models.test_formats import AWQ, held
from tests.models.test_sharding import Divided
from tests.tiny_gguf import write_tiny_gguf
from tests.tiny_models import (
    write_pooling,
    write_tiny_adapter,
    write_tiny_encoder,
    write_tiny_llama,
    write_tiny_model,
)
from tests.tiny_mtp import write_with_random_head

PROMPTS = random_prompts(5, 40)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("llama"), dtype="bfloat16")


def assert_rounded(actual, exact):
    assert 0 < np.median(abs(actual - exact)) < 0.002 * exact.std()


@pytest.mark.parametrize(
    ("options", "format", "rounding"),
    [
        ({}, "int12", "int12"),
        ({"kv_cache_dtype": "float16"}, "int12", "int12"),
        ({"load_format": "dummy"}, "int12", "int12"),
        ({"dtype": "bfloat16"}, "bfloat16", "none"),
        ({"kv_cache_dtype": "float32"}, "bfloat16", "none"),
        ({"backend": "reference"}, "bfloat16", "none"),
        ({"quantization": "int8"}, "int8", "none"),
    ],
)
def test_the_options_choose_the_format_and_the_fingerprint_names_it(
    llama, options, format, rounding
):
    assert set(held(Model(llama, **options)).values()) == {format}
    with open_engine(llama, **options) as engine:
        fingerprint = engine.get_cores()[0].info.fingerprint
    assert (fingerprint["dtype"], fingerprint["rounding"]) == ("bfloat16", rounding)


def test_float32_weights_and_models_that_pool_stay_exact(tmp_path):
    with open_engine(write_tiny_llama(tmp_path / "wide")) as engine:
        assert engine.get_cores()[0].info.fingerprint["rounding"] == "none"
    encoder = write_pooling(write_tiny_encoder(tmp_path / "encoder"))
    rewrite(encoder, {k: x.astype(np.float16) for k, x in weights_of(encoder).items()})
    decoder = write_tiny_llama(tmp_path / "decoder", dtype="float16")
    for model in (Model(encoder), Model(decoder, runner="pooling")):
        assert set(held(model).values()) == {"float16"}


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", "float16"),
        ("gemma4_text", "bfloat16"),
        ("qwen3_5_moe_text", "bfloat16"),
        ("deepseek_v3", "bfloat16"),
        ("gpt_oss", "bfloat16"),
    ],
)
def test_a_family_stays_close_and_keeps_its_bits(tmp_path, family, dtype):
    folder = write_tiny_model(tmp_path, family, dtype=dtype)
    model = Model(folder)
    routers = [format for name, format in held(model).items() if name.endswith(".gate.weight")]
    assert "int12" not in routers
    alone, exact = model.logits(PROMPTS), Model(folder, dtype=dtype).logits(PROMPTS)
    coarse = Model(folder, quantization="int8").logits(PROMPTS)
    assert 0 < np.median(abs(alone - exact)) < np.median(abs(coarse - exact)) / 5
    assert_same_bits(Model(folder, threads=2).logits(PROMPTS, most_chunk=9), alone)


def test_16_bit_tensors_are_rounded_in_any_container(tmp_path, llama):
    file = write_tiny_gguf(tmp_path / "gguf", types="F16")
    assert_rounded(Model(file).logits(PROMPTS), Model(file, dtype="float16").logits(PROMPTS))
    folder = quantize(write_tiny_llama(tmp_path / "plain"), tmp_path / "awq", AWQ, {LINEARS: awq()})
    head = weights_of(folder)["lm_head.weight"].astype(np.float16)
    formats = held(Model(rewrite(folder, {"lm_head.weight": head})))
    assert formats.pop("lm_head.weight") == "int12"
    assert set(formats.values()) == {"W4A16", "float32"}


def test_an_adapter_is_added_to_the_rounded_weights(tmp_path, llama):
    adapter = str(write_tiny_adapter(tmp_path, llama, head=True))
    models = [Model(llama, enable_lora=True, dtype=dtype) for dtype in ("auto", "bfloat16")]
    for model in models:
        model.loaded.adapters.install(0, model.loaded.adapters.read(adapter))
    assert_rounded(*(model.logits(PROMPTS, slots=[0, -1]) for model in models))


def test_ranks_round_their_own_shares(llama):
    assert_rounded(Divided(llama, 2).logits(PROMPTS), Model(llama, dtype="float32").logits(PROMPTS))


def test_drafts_are_rounded_too_and_change_no_bit(tmp_path, llama):
    with open_engine(llama, draft_model=str(llama), num_speculative_tokens=3) as engine:
        assert answers(engine) == answers(open_engine(llama))
    folder = write_with_random_head(tmp_path, "qwen3_5_text")
    rewrite(folder, {k: x.astype(DTYPES["bfloat16"]) for k, x in weights_of(folder).items()})
    model = Model(folder)
    head = model.description.load_mtp(model.backend, model.loaded)
    formats = {slot.format for slot in head.weights.slots.values()}
    assert formats == {"int12", "bfloat16", None}


def test_float32_updates_give_the_bits_of_the_16_bit_checkpoint_that_they_round_to(tmp_path, llama):
    wide = tensors_of(write_tiny_llama(tmp_path, seed=1))
    narrow = {name: x.astype(DTYPES["bfloat16"]) for name, x in wide.items()}
    with open_engine(llama) as engine:
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights({k: x if x.ndim > 1 else narrow[k] for k, x in wide.items()})
        assert answers(engine) == answers(open_engine(rewrite(tmp_path, narrow)))


def test_memory_is_judged_by_the_rounded_size(tmp_path, monkeypatch):
    write_tiny_llama(tmp_path, vocab_size=32_000, dtype="bfloat16")
    monkeypatch.setattr("engine_core.backends.host.free_memory", lambda: 7_000_000)
    with pytest.raises(ConfigError, match="need 8 MB, and 7 MB are free"):
        Model(tmp_path, dtype="bfloat16")
    assert "int12" in held(Model(tmp_path)).values()
