from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.interface import DTYPES
from engine_core.models import quantizer
from engine_core.models.formats import ROUNDINGS
from engine_core.proto.errors import ConfigError
from tests.models.decoding import Model, random_prompts
from tests.tiny_models import write_tiny_llama, write_tiny_model


class Tensor:
    """Keeps what a matrix would be given."""

    def __init__(self, shape, format="int4", threads=1):
        self._runs = {}
        backend = CpuBackend(threads, "float16")
        self._write = quantizer.row_writer(backend, format, shape, self._runs.__setitem__)

    def write(self, weights, edges=()):
        self._runs.clear()
        for first, end in pairwise([0, *edges, len(weights)]):
            self._write(first, weights[first:end])
        return self

    def held(self):
        firsts, runs = zip(*self._runs.items(), strict=True)
        assert list(firsts) == [0, *np.cumsum(list(map(len, runs[:-1])))]
        return np.concatenate([run.dequantize() for run in runs])


def held(weights, format="int4"):
    return Tensor(weights.shape, format).write(weights.astype(np.float32)).held()


def relative_error(actual, expected):
    return np.square(actual - expected).sum() / np.square(expected).sum()


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("held_rows", [1, 800, 2000])
def test_weights_depend_on_their_values_and_not_on_how_they_come(monkeypatch, random, held_rows):
    monkeypatch.setattr(quantizer, "_HELD_WEIGHTS", held_rows * 64)
    monkeypatch.setattr(quantizer, "_RUN", 300 * 64)
    weights, other = random.standard_t(3, (2, 1000, 64)).astype(DTYPES["bfloat16"])
    expected, tensor = held(weights), Tensor(weights.shape, threads=3)
    for edges in ([1, 2, 3, 500], [799, 800, 801], range(7, 1000, 7), []):
        tensor.write(other[: random.integers(1, 1000)])  # an update that is given up
        assert_array_equal(tensor.write(weights, edges).held(), expected)
    assert_array_equal(held(np.asfortranarray(weights)), expected)


@pytest.mark.parametrize("inputs", [200, 576])
def test_huge_inputs_that_meet_small_weights_cost_no_more_than_others(random, inputs):
    sizes = np.where(np.arange(inputs) % 50, 1, 25)
    weights, x = random.standard_normal((2, 300, inputs))
    weights, x = weights / sizes, x * sizes
    assert relative_error(x @ held(weights).T, x @ weights.T) < 0.0055


def test_a_weight_that_stands_out_is_spread_over_its_neighbours(random):
    weights = random.standard_t(3, (300, 256))
    assert relative_error(held(weights), weights) < 0.0055


@pytest.mark.parametrize("pruned", ["weights", "columns", "rows"])
def test_a_pruned_matrix_loses_no_more_than_a_full_one(random, pruned):
    shape = {"weights": (300, 320), "columns": (1, 320), "rows": (300, 1)}[pruned]
    weights = random.standard_normal((300, 320)) * (random.random(shape) < 0.5)
    assert relative_error(held(weights), weights) < 0.0055


def test_zeros_stay_zero():
    assert_array_equal(held(np.zeros((3, 70))), 0)


def test_the_largest_weights_fit_even_in_columns_that_were_measured_as_empty(monkeypatch):
    monkeypatch.setattr(quantizer, "_HELD_WEIGHTS", 128)
    weights = np.zeros((2, 128))
    weights[0, 64:], weights[1, :64] = 1, -ROUNDINGS["int4"].largest
    assert relative_error(held(weights), weights) < 0.0055


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("weight", [np.nan, np.inf, -2e4])
def test_a_weight_that_cannot_be_held_is_refused(monkeypatch, row, weight):
    monkeypatch.setattr(quantizer, "_HELD_WEIGHTS", 64)
    weights = np.ones((2, 64))
    weights[row, 5] = weight
    with pytest.raises(ConfigError, match="NaN or beyond the 10000 that int4 can hold"):
        held(weights)


def test_keys_values_and_the_last_layer_get_a_fifth_bit(tmp_path):
    model = Model(write_tiny_llama(tmp_path, num_hidden_layers=2), quantization="int4")
    formats = {name: slot.format for name, slot in model.loaded.weights.slots.items()}
    first = {name.split(".")[-2]: format for name, format in formats.items() if ".0." in name}
    assert {name for name, format in first.items() if format == "int5"} == {"k_proj", "v_proj"}
    assert first["q_proj"] == first["down_proj"] == "int4"
    assert {format for name, format in formats.items() if ".1." in name} == {"int5", None}
    assert formats["model.embed_tokens.weight"] == "int8"


@pytest.mark.parametrize("family", ["phi3", "gpt_oss", "qwen3_next", "deepseek_v3"])
def test_fused_transposed_and_reordered_tensors_reach_their_places(tmp_path, family):
    folder, prompts = write_tiny_model(tmp_path, family), random_prompts(40)
    quantized, plain = Model(folder, quantization="int4"), Model(folder)
    actual, original = quantized.logits(prompts), plain.logits(prompts)
    table = quantized.loaded.weights
    for name, tensor in table.place_checkpoint(quantized.checkpoint):
        if (format := table.slots[name].format) in ("int4", "int5"):
            turn = np.transpose if family == "gpt_oss" and ".experts." in name else np.asarray
            plain.loaded.weights.slots[name].write(0, turn(held(turn(tensor.read()), format)))
    # What is left is the rounding of activations, which a random model magnifies.
    assert relative_error(actual, plain.logits(prompts)) < relative_error(actual, original) / 4
