"""Whole cores start at the shapes of `make bench-gpu`, with their kernels compiled for an H100.

The self-check has kernels of its own shapes, and a core whose self-check fails to compile would
not start.
"""

import json

import pytest

from engine_core.backends.cuda import self_check, tiles
from engine_core.backends.cuda.linear import PackedUse
from engine_core.backends.cuda.matrix_trials import by_each_tile
from engine_core.backends.interface.encodings import integers
from engine_core.models.tensor_sources import DummyTensor
from scripts.bench.gpu_models import LLAMA_8B, QWEN3_5_9B, QWEN3_30B_A3B
from tests.backends.cuda.compiler import Compiler
from tests.runner.driving import request

pytestmark = pytest.mark.exhaustive

CORES = {
    "llama": (LLAMA_8B, {}),
    "llama with cuBLAS": (LLAMA_8B, {"batch_invariant": False}),
    "llama in 8 bits": (LLAMA_8B, {"quantization": "int8"}),
    "hybrid": (QWEN3_5_9B | {"full_attention_interval": 2}, {}),
    "experts": (QWEN3_30B_A3B, {}),
}


@pytest.fixture
def device():
    return Compiler(90)


@pytest.mark.parametrize(("config", "options"), CORES.values(), ids=CORES)
def test_a_core_starts_and_then_compiles_nothing(
    drive, device, tmp_path, monkeypatch, config, options
):
    check_kernels = self_check.check_kernels

    def against_itself(backend, dtype):
        monkeypatch.setattr(self_check, "ReferenceBackend", lambda *_: backend)
        check_kernels(backend, dtype)

    monkeypatch.setattr(self_check, "check_kernels", against_itself)
    monkeypatch.setattr(DummyTensor, "runs", lambda _: iter(()))
    # The other files compile every tile.
    monkeypatch.setattr(tiles, "_TENSOR_CORE_TILES", tiles._TENSOR_CORE_TILES[1::5])
    monkeypatch.setattr(tiles, "_PACKED_TILES", tiles._PACKED_TILES[:1])
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    core = drive(tmp_path, load_format="dummy", **options)

    compiled = set(device.kernels)
    requests = [
        request([1] * 5000, max_tokens=30),  # it repeats itself, and so guesses
        request(range(700), max_tokens=3, prompt_logprobs=1, top_k=20, repetition_penalty=1.2),
        request([7], max_tokens=2, temperature=0),
    ]
    answers = core.together(requests) + core.alone_and_cold(requests)
    assert [len(each.token_ids) for each in answers] == [30, 3, 2] * 2
    assert [each.name for key, each in device.kernels.items() if key not in compiled] == []


@pytest.mark.parametrize("format", ["bfloat16", integers(4, 128, "bfloat16")], ids=str)
def test_the_self_check_of_every_tile_compiles(backend, device, format):
    ways = by_each_tile(backend, PackedUse((format,), False, "bfloat16"))
    assert sum(each.name == "_linear" for each in device.kernels.values()) == len(ways) > 5
