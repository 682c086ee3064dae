"""Packed weights: the conformance suite, which is in float32, and the same weights in 16 bits."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core import ConfigError
from engine_core.backends.cuda import linear as cuda_linear
from engine_core.backends.cuda import self_check, weights
from engine_core.backends.cuda.layouts import INT8, lay_out
from engine_core.backends.cuda.linear import PackedUse
from engine_core.backends.cuda.matrix_trials import by_each_tile, distinct
from engine_core.backends.interface import ExpertsShape, MatrixShape, Routing
from engine_core.backends.interface.encodings import Q4_K, Q6_K, fp8, integers
from engine_core.models.gguf.tensors import QUANTIZED_TYPES
from tests.backends.cuda.conftest import EXHAUSTIVE
from tests.backends.encoded import ENCODINGS, random_rows
from tests.backends.operations import assert_same_bits, linear, normal, pack, upload
from tests.backends.test_encodings import (  # noqa: F401
    test_a_rows_bits_depend_on_no_other_row_or_thread,
    test_each_expert_has_its_own_orders_and_each_matrix_its_own_encoding,
    test_every_8_bit_float_is_held_exactly,
    test_inputs_are_rounded_no_more_than_the_encoding_allows,
    test_parts_act_as_one_matrix,
    test_rows_that_do_not_fit_an_encoded_matrix_are_refused,
    test_the_product_is_that_of_the_weights_values,
    test_weights_keep_their_values_through_any_writes,
)
from tests.backends.test_quantization import (  # noqa: F401
    test_a_row_is_fitted_by_itself,
    test_fitted_levels_are_closer_than_levels_that_span_each_run,
    test_int8_is_within_half_a_step_of_each_weight,
    test_what_cannot_be_fitted_is_refused,
    test_zeros_stay_zero,
)

USUAL = (
    "test_weights_are_rounded_once_to_the_type_of_the_inputs",
    "test_every_tile_and_widening_ahead_give_the_same_bits[W4 and Q6_K]",
    "test_a_large_batch_is_widened_ahead_and_keeps_its_bits",
    "test_each_expert_has_its_own_orders_and_each_matrix_its_own_encoding",
    "test_parts_act_as_one_matrix[1-ragged]",
    "test_rows_that_do_not_fit_an_encoded_matrix_are_refused",
    "test_a_row_is_fitted_by_itself[64-64]",
    "test_int8_is_within_half_a_step_of_each_weight",
    "test_a_matrix_takes_about_the_bytes_of_its_file",
    "test_the_self_check_tries_every_format_and_one_pair_of_halves",
    "test_a_table_that_no_kernel_reads_is_refused",
)

# Each pairing of levels and scales that is multiplied in 16 bits, and some that only nearly are.
UNTRANSFORMED = {name: each for name, each in ENCODINGS.items() if not each.transforms_inputs} | {
    "int8": INT8,
    "IQ1_M": QUANTIZED_TYPES["IQ1_M"].encoding,
    "W6": integers(6, 16, "bfloat16", zero_points=True),
    "W7": integers(7, 32, "bfloat16"),
    "FP8-float16": fp8(128, "float16"),
    "MXFP8": fp8(32, "float8_e8m0fnu"),
}


@pytest.mark.parametrize(
    "dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.exhaustive)]
)
@pytest.mark.parametrize("encoding", UNTRANSFORMED.values(), ids=UNTRANSFORMED)
def test_weights_are_rounded_once_to_the_type_of_the_inputs(make_backend, random, encoding, dtype):
    backend, inputs = make_backend(packed_dtype=dtype), 600 if EXHAUSTIVE else 300
    rows, x = random_rows(random, encoding, 21, inputs), normal(random, 2, inputs)
    packed, floats = (pack(backend, rows, format) for format in (encoding, dtype))
    assert_same_bits(linear(backend, packed, x, 21), linear(backend, floats, x, 21))


W4, INT4 = ENCODINGS["W4"], replace(Q4_K, column_scales=True, rotation=64)
USES = {
    "W4 and Q6_K": PackedUse((W4, Q6_K), False, "bfloat16"),
    "two transforms": PackedUse((INT4, ENCODINGS["W4-ordered"]), True, "float16"),
    "floats among them": PackedUse(("float16", INT4, "int8"), False, "bfloat16"),
    "float32": PackedUse((Q4_K,), False, "float32"),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_every_tile_and_widening_ahead_give_the_same_bits(backend, use):
    first, *others = by_each_tile(backend, use)
    assert others
    for other in others:
        assert_same_bits(other, first)


def test_a_large_batch_is_widened_ahead_and_keeps_its_bits(make_backend, random, monkeypatch):
    monkeypatch.setattr(cuda_linear, "WIDENED_ROWS", 20)
    backend, widen, widened = make_backend(packed_dtype="float16"), weights.Weights.widen, []

    def counted(*arguments, only_compile):
        widened.append(not only_compile)
        widen(*arguments, only_compile=only_compile)

    monkeypatch.setattr(weights.Weights, "widen", counted)
    matrix, x = pack(backend, random_rows(random, W4, 40, 70), W4, True), normal(random, 20, 70)
    few = linear(backend, matrix, x[:19], 20)
    assert not any(widened)
    assert_same_bits(linear(backend, matrix, x, 20)[:19], few)
    assert sum(widened) == 1


@pytest.mark.parametrize("name", [name for name in ENCODINGS if name != "no-kernel"])
def test_a_matrix_takes_about_the_bytes_of_its_file(name):
    """Factors of 6 bits take 8, and Q3_K has the most of those for its size."""
    layout = lay_out(MatrixShape(1024, 3072), encoding := ENCODINGS[name])
    of_columns = 4 * 3072 * (encoding.ordered + encoding.column_scales)
    assert 4 * layout.words <= 1.04 * 1024 * encoding.row_bytes(3072) + of_columns


def test_the_self_check_tries_every_format_and_one_pair_of_halves():
    plain, mixed = (PackedUse(each, False, "float16") for each in [(Q4_K,), (Q4_K, Q6_K)])
    head, halves = PackedUse((W4,), False, "float16"), PackedUse((Q4_K, Q4_K), True, "float16")
    assert distinct([plain, head, mixed]) == [mixed, head]
    assert distinct([plain, halves, mixed]) == [halves, mixed]


def test_a_table_that_no_kernel_reads_is_refused(backend):
    assert all(backend.packs(each.encoding) for each in QUANTIZED_TYPES.values())
    thirds = replace(ENCODINGS["IQ4_NL"], name="thirds", table=tuple(np.arange(16) / 3))
    assert not backend.packs(thirds)
    with pytest.raises(ConfigError, match="cannot hold a matrix in thirds"):
        backend.new_matrix(MatrixShape(16, 32), thirds)


def test_fitting_is_as_close_as_the_cpus(backend, random):
    from engine_core.backends.cpu.backend import CpuBackend

    floats, scales = normal(random, 32, 320), random.uniform(0.1, 1, 320).astype(np.float32)
    ours, theirs = (
        np.square(each.quantize(floats, INT4, scales).dequantize() - floats).mean()
        for each in (backend, CpuBackend(1, "float16"))
    )
    assert_allclose(ours, theirs, rtol=1e-3)


@pytest.mark.parametrize(("name", "encoding"), [("Q6_K", Q6_K), ("Q4_K", Q4_K)])
def test_the_self_check_stops_an_encoding_that_is_read_wrongly(
    make_backend, random, monkeypatch, name, encoding
):
    """One is a matrix's, and the other the experts'."""
    backend, write_rows = make_backend(packed_dtype="float16"), weights.write_rows
    experts = backend.new_experts(ExpertsShape(2, 32, 32, 1, True, "silu"), Q4_K)
    x, logits = upload(backend, normal(random, 1, 32)), upload(backend, normal(random, 1, 2))
    experts.mix(x, logits, x, routing=Routing(sigmoid=True))
    backend.new_matrix(MatrixShape(32, 32), Q6_K).linear(x, x)
    self_check.check_kernels(backend, "float16")

    def misread(device, words, part, outputs, rows):
        codes = rows.codes ^ np.uint8(rows.encoding == encoding)
        write_rows(device, words, part, outputs, replace(rows, codes=codes))

    monkeypatch.setattr(weights, "write_rows", misread)
    with pytest.raises(ConfigError, match=f"a linear layer in {name} is off"):
        self_check.check_kernels(backend, "float16")
