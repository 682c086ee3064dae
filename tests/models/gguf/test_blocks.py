import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from engine_core.models.gguf.tensors import QUANTIZED_TYPES
from tests.tiny_gguf import quantize


def decodes(kind):
    length, size = gguf.GGML_QUANT_SIZES[kind]
    try:
        return length > 1 and gguf.dequantize(np.zeros(size, np.uint8), kind) is not None
    except NotImplementedError:
        return False


@pytest.mark.parametrize("name", QUANTIZED_TYPES)
def test_unpacked_blocks_have_the_values_that_the_gguf_package_decodes(name):
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(0)
    trained = quantize(np.float32(random.normal(0, 0.02, (5, 768))), kind, random)
    # Any bytes are a block, and only these reach every code and the extremes of every scale.
    for rows in trained, random.integers(256, size=(64, trained.shape[1]), dtype=np.uint8):
        if name == "MXFP4":
            rows[:, ::17] = rows[:, ::17].clip(0, 254)  # 255 means NaN
        if name == "NVFP4":
            rows.reshape(-1, 36)[:, :4] &= 127
        with np.errstate(invalid="ignore", over="ignore"):
            expected = gguf.dequantize(rows, kind)
            found = QUANTIZED_TYPES[name].unpack(rows.copy()).dequantize()
        finite = np.isfinite(expected)
        assert finite.mean() > 0.8
        assert_array_equal(found[finite], expected[finite])


def test_every_type_that_the_package_decodes_is_read_in_less_than_five_bits_or_its_own_size():
    for kind in filter(decodes, gguf.GGMLQuantizationType):
        length, size = gguf.GGML_QUANT_SIZES[kind]
        held = QUANTIZED_TYPES[kind.name].encoding.row_bytes(4096) * 8 / 4096
        assert held <= max(8 * size / length + 0.01, 4.5), kind.name
