import pickle
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from engine_core.models.gguf.file import GgufFile
from engine_core.proto.errors import ConfigError
from tests.gguf_headers import write_header

VALUES = np.random.default_rng(0).standard_normal((2, 3, 64), np.float32)
TENSORS = {
    "vector": VALUES[0, 0, :5].copy(),
    "matrix": VALUES[0].astype(np.float16),
    "stack": (gguf.quantize(VALUES, Type.Q4_0), Type.Q4_0),
}
METADATA = {
    "text": "é\n",
    "flag": True,
    "negative": -3,
    "epsilon": 1e-5,
    "words": ["a", "", "猫"],
    "numbers": [3, -1],
    "fractions": [0.5, -2.0],
    "flags": [True, False],
}


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 1}, {"small_first_shard": True}])
def test_any_part_gives_what_the_library_reads_in_all_parts(tmp_path, options):
    write_header(tmp_path / "m.gguf", METADATA, TENSORS, **options)
    paths = sorted(tmp_path.iterdir())
    file = pickle.loads(pickle.dumps(GgufFile.open(paths[-1])))
    assert list(file.paths) == paths and file.architecture == "llama"
    assert {key: file.metadata[key] for key in METADATA} == METADATA
    lengths = map(file.metadata.length, ("words", "numbers", "text", "absent"))
    assert list(lengths) == [3, 2, 0, 0]
    assert list(file.tensors) == list(TENSORS) and file.tensors["stack"].shape == VALUES.shape
    for path in paths:
        for theirs in gguf.GGUFReader(path).tensors:
            ours = file.tensors[theirs.name]
            assert (ours.path, ours.type) == (path, theirs.tensor_type)
            assert path.read_bytes()[ours.offset :][: ours.size] == theirs.data.tobytes()


def test_a_files_own_alignment_places_its_tensors(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(4096)
    writer.add_tensor("a", VALUES)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert GgufFile.open(path).tensors["a"].offset == 4096


def test_a_file_cut_anywhere_is_refused_with_its_size(tmp_path):
    whole = (path := write_header(tmp_path / "m.gguf", METADATA, TENSORS)).read_bytes()
    last = GgufFile.open(path).tensors["stack"]
    for size in range(0, end := last.offset + last.size, 3):
        path.write_bytes(whole[:size])
        with pytest.raises(ConfigError, match=r"bytes.* Download it again"):
            GgufFile.open(path)
    path.write_bytes(whole[: end - 1])
    with pytest.raises(ConfigError, match=f"has {end - 1:,} bytes, and its tensors need {end:,}"):
        GgufFile.open(path)
    assert GgufFile.open(path, with_weights=False).tensors["stack"] == last


def after(mark, skip, layout, value):
    def change(data):
        struct.pack_into(layout, data, data.index(mark) + len(mark) + skip, value)
        return data

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer of 43 bytes"),
        (lambda _: b"<!doctype html>", "not a GGUF file, since it starts with b'<!doctype"),
        (lambda data: b"tjgg" + data[4:], "GGML format"),
        (after(b"GGUF", 0, "<I", 1), "version 1 of GGUF"),
        (after(b"GGUF", 0, "<I", 4), "version 4 of GGUF"),
        (after(b"GGUF", 4, "<Q", 2**60), f"counts {2**60:,} tensors"),
        (after(b"GGUF", 12, "<Q", 2**40), f"counts {2**40:,} keys"),
        (after(b"words", 8, "<Q", 2**40), f"'words' counts {2**40:,} strings"),
        (after(b"words", 16, "<Q", 2**64 - 1), "'words' needs at least"),
        (after(b"numbers", 8, "<Q", 2**40), f"'numbers' counts {2**40:,} numbers"),
        (after(b"negative", 0, "<I", 13), "'negative' holds values of type 13"),
        (after(b"vector", 0, "<I", 9), "'vector' has 9 dimensions"),
        (after(b"vector", 4, "<Q", 2**50), "its tensors need 4,503,599"),
        (after(b"vector", 12, "<I", 31), "type 31, which llama.cpp has withdrawn"),
        (after(b"vector", 12, "<I", 90), "type 90, and the installed gguf package knows"),
        (after(b"vector", 12, "<I", 139), "type 139, .* ik_llama.cpp"),
        (after(b"vector", 12, "<I", 12), "rows of 5, and its type Q4_K needs a multiple of 256"),
        (lambda data: data.replace(b"matrix", b"vector"), "repeats the tensor vector"),
        (lambda data: data.replace(b"flags", b"words"), "has the key 'words' twice"),
        (lambda data: data.replace(b"general.arch", b"general.ARCH"), "no general.architecture"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, change, cause):
    path = write_header(tmp_path / "m.gguf", METADATA, TENSORS)
    path.write_bytes(change(bytearray(path.read_bytes())))
    with pytest.raises(ConfigError, match=rf"m\.gguf.*{cause}"):
        GgufFile.open(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"architecture": "clip"}, r"not a model\. It is a projector"),
        ({"metadata": {"general.type": "adapter"}}, "LoRA adapter"),
        ({"metadata": {"general.type": "imatrix"}}, "importance matrix"),
        ({"metadata": {"general.alignment": 0}}, "alignment is 0"),
    ],
)
def test_another_kind_of_gguf_file_is_named(tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        GgufFile.open(write_header(tmp_path / "m.gguf", **options))


def test_parts_that_are_missing_renamed_or_mixed_up_are_named(tmp_path):
    write_header(tmp_path / "m.gguf", {}, TENSORS, split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    moved = second.rename(tmp_path / "moved.gguf")
    with pytest.raises(ConfigError, match=f"one of 3 parts, .* lacks 1 of them: {second.name}"):
        GgufFile.open(first)
    with pytest.raises(ConfigError, match=r"must end as in -00001-of-00003\.gguf"):
        GgufFile.open(moved)
    third.rename(second), moved.rename(third)
    with pytest.raises(ConfigError, match=r"its name makes split\.no 1, and it holds 2"):
        GgufFile.open(first)
