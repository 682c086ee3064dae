"""What a GGUF file lists must be what the checkpoint held before it was converted."""

import pickle

import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.interface import widened
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.families import read_spec
from engine_core.models.gguf.file import GgufFile
from engine_core.models.gguf.source import open_gguf_source
from engine_core.models.tensor_sources import list_tensors
from tests.tiny_gguf import ARCHITECTURES, write_tiny_gguf


def original_tensors(folder):
    checkpoint = Checkpoint.open(str(folder), None, with_weights=True)
    named = read_spec(checkpoint).names.apply(list_tensors(checkpoint).values())
    tensors = {name: tensor.read() for name, tensor in named.items()}
    if checkpoint.read_json("config.json")["model_type"] == "gpt_oss":
        for name in [name for name in tensors if ".experts." in name and name.endswith("weight")]:
            tensors[name] = rows = tensors[name].T
            if "gate_up" in name:
                del tensors[name]
                tensors[name.replace("gate_up", "gate")] = rows[::2]
                tensors[name.replace("gate_up", "up")] = rows[1::2]
    return tensors


def assert_lists_the_original(path):
    listed = pickle.loads(pickle.dumps(open_gguf_source(GgufFile.open(path)).tensors))
    original = original_tensors(path.parent)
    assert listed.keys() == original.keys()
    for name, expected in original.items():
        tensor = listed[name]
        assert tensor.shape == expected.shape, name
        if expected.ndim == 2:
            assert_array_equal(tensor.read(), expected, name)
            rows = widened(tensor.read_rows(first := len(expected) // 3, len(expected)))
            assert_array_equal(rows, expected[first:], name)
        else:  # the converter rounds when it adds 1, or takes an exponential
            assert_allclose(tensor.read(), expected, atol=2e-7, err_msg=name)
    return listed


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_every_tensor_has_its_original_name_shape_and_values(tmp_path, family):
    listed = assert_lists_the_original(write_tiny_gguf(tmp_path, family, "Q4_1"))
    for name, tensor in listed.items():
        if tensor.stored_type == "Q4_1" and "kv_b_proj" not in name:
            assert str(tensor.encoding) == "Q4_1", name
