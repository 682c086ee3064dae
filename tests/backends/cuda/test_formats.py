"""Tiny models in each kind of quantized file, against the reference backend."""

import threading
from functools import partial
from itertools import cycle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core.backends.cuda import self_check
from engine_core.backends.interface import Encoding
from engine_core.models.gguf.tensors import QUANTIZED_TYPES
from engine_core.proto.messages import AdapterRef
from tests.backends.cuda.conftest import EXHAUSTIVE
from tests.backends.cuda.test_engine import SMALL, TWO_HEADS, logprobs, reference, tokens
from tests.backends.operations import assert_same_bits
from tests.models.decoding import Model, random_prompts
from tests.models.quantized import writers
from tests.models.quantized.test_formats import AWQ, FORMATS
from tests.models.quantized.writers import LINEARS
from tests.models.test_sharding import Divided
from tests.runner.driving import request
from tests.tiny_gguf import write_tiny_gguf
from tests.tiny_models import write_tiny_adapter, write_tiny_model

USUAL = (
    "test_a_gguf_core_runs_in_bfloat16_with_graphs_an_adapter_and_sleep",
    "test_a_checkpoint_matches_the_reference[gptq, zero points]",
)

PROMPTS = random_prompts(5)
ONE_LAYER = TWO_HEADS | {"num_hidden_layers": 1, "intermediate_size": 64}
WHOLE_BLOCKS = ONE_LAYER | {"hidden_size": 256, "intermediate_size": 256}
EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}
KINDS = [
    *("awq", "awq, in part", "gptq, zero points", "gptq, overrides", "W4A16 and W8A16", "W8A8"),
    *("FP8_BLOCK and NVFP4", "MXFP8 and MXFP4", "fp8 as DeepSeek's"),
    *("auto-round", "modelopt"),
]
GGUF_TYPES = [list(QUANTIZED_TYPES)[first::3] for first in range(3)]  # a tiny Llama has 9 matrices


@pytest.fixture
def on_cuda(drive):
    """`drive` puts the interpreter in a GPU's place."""
    return partial(Model, device="cuda", enforce_eager=True)


def quantized(folder, family, settings, writer):
    plain = write_tiny_model(folder / "plain", family, **ONE_LAYER)
    by_name = writer if isinstance(writer, dict) else {LINEARS: writer}
    return writers.quantize(plain, folder / "quantized", settings, by_name)


def assert_as_the_reference(on_cuda, model):
    """Returns the formats in which the GPU holds it."""
    ours = on_cuda(model, **EXACT)
    formats = {slot.format for slot in ours.loaded.weights.slots.values()}
    assert any(isinstance(format, Encoding) for format in formats)
    expected = Model(model, backend="reference", **EXACT).logits(PROMPTS)
    assert_allclose(ours.logits(PROMPTS), expected, atol=1e-4 * np.abs(expected).max())
    return formats


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_matches_the_reference(on_cuda, tmp_path, kind):
    assert_as_the_reference(on_cuda, quantized(tmp_path, "llama", *FORMATS[kind]))


def test_experts_with_orders_of_their_own_match_the_reference(on_cuda, tmp_path):
    assert_as_the_reference(on_cuda, quantized(tmp_path, "mixtral", *FORMATS["gptq, zero points"]))


def test_gpt_oss_as_openai_stores_it_matches_the_reference(on_cuda, tmp_path):
    plain = write_tiny_model(tmp_path / "plain", "gpt_oss", **ONE_LAYER)
    model = writers.quantize_stacks(plain, tmp_path, {"quant_method": "mxfp4"}, writers.mxfp4)
    assert_as_the_reference(on_cuda, model)


@pytest.mark.parametrize("types", GGUF_TYPES, ids=" ".join)
def test_every_gguf_type_matches_the_reference(on_cuda, tmp_path, types):
    turns = cycle(types)
    file = write_tiny_gguf(tmp_path, "llama", lambda _: next(turns), **WHOLE_BLOCKS)
    assert assert_as_the_reference(on_cuda, file) >= {QUANTIZED_TYPES[t].encoding for t in types}


@pytest.mark.parametrize(
    ("family", "types"),
    [
        ("llama", lambda name: "Q6_K" if "attn_v" in name or "down" in name else "Q4_K"),
        ("mixtral", "MXFP4"),
    ],
)
def test_a_gguf_file_matches_the_reference(on_cuda, tmp_path, family, types):
    assert_as_the_reference(on_cuda, write_tiny_gguf(tmp_path, family, types, **WHOLE_BLOCKS))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_floats_are_quantized_as_on_the_cpu(on_cuda, tmp_path, family, quantization):
    model = write_tiny_model(tmp_path, family, **ONE_LAYER)
    on_cpu = partial(Model, device="cpu")  # `drive` has made the GPU the default
    exact = on_cpu(model, **EXACT).logits(PROMPTS)
    ours, theirs = (
        load(model, quantization=quantization, **EXACT).logits(PROMPTS) - exact
        for load in (on_cuda, on_cpu)
    )
    assert 0 < ours.std() < 1.1 * theirs.std()
    assert (ours - theirs).std() < 0.5 * theirs.std()


def test_a_rows_bits_do_not_depend_on_its_company(on_cuda, tmp_path):
    model = write_tiny_model(tmp_path, "mixtral", dtype="bfloat16", **ONE_LAYER)
    ours, prompts = on_cuda(model, quantization="int4"), random_prompts(40, 3)
    assert_same_bits(ours.logits(prompts, most_chunk=20), ours.logits(prompts))


def test_ranks_divide_packed_weights(drive, device, tmp_path, monkeypatch):
    turn, launch = threading.Lock(), type(device).launch

    def in_turn(*arguments, **constants):  # the ranks are threads, and the interpreter is global
        with turn:
            launch(*arguments, **constants)

    monkeypatch.setattr(type(device), "launch", in_turn)
    model = quantized(tmp_path, "llama", AWQ, writers.awq())
    expected = Model(model, backend="reference", **EXACT).logits(PROMPTS)
    actual = Divided(model, 2, device="cuda", **EXACT).logits(PROMPTS)
    assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def test_a_gguf_core_runs_in_bfloat16_with_graphs_an_adapter_and_sleep(
    drive, tmp_path, monkeypatch
):
    if not EXHAUSTIVE:
        monkeypatch.setattr(self_check, "check_kernels", lambda *_: None)
    file = write_tiny_gguf(tmp_path / "model", "llama", "Q4_0", **ONE_LAYER)
    path = str(write_tiny_adapter(tmp_path / "adapter", file.parent, targets=r"[qv]_proj|up_proj"))
    options, results = SMALL | {"enable_lora": True, "max_loras": 1}, []
    for core in reference(file, **options), drive(file, **options):
        adapter = AdapterRef(path, core.engine.adapters.load(path).result())
        greedy = partial(request, [5, 6], max_tokens=2, temperature=0)
        results.append(core.together(requests := [greedy(), greedy(adapter=adapter)]))
    expected, actual = results
    assert core.engine.info.fingerprint["dtype"] == "bfloat16"
    assert tokens(actual) == tokens(expected)
    assert logprobs(actual[:1]) != logprobs(actual[1:])
    assert_allclose(logprobs(actual), logprobs(expected), atol=0.1)

    host = core.engine.host
    for level in (1, 2)[not EXHAUSTIVE :]:
        host.sleep(level)
        host.wake_weights()
        if level == 2:
            host.begin_update(None, False)
            while host.read_next():
                pass
            host.finish_update()
        host.wake_kv_cache()
        assert core.alone_and_cold(requests[1:]) == actual[1:]
