import re

import pytest

from engine_core.models.gguf.finding import split_name
from engine_core.models.gguf.names import choose
from engine_core.proto.errors import ConfigError

SPLIT = [f"BF16/Qwen3-8B-BF16-0000{part}-of-00002.gguf" for part in (1, 2)]
NAMES = [
    *(f"Qwen3-8B-{tag}.gguf" for tag in ("Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_0", "Q4_0_4_4")),
    *("Qwen3-8B.IQ4_XS.gguf", "qwen3_8b_f16.GGUF", "Qwen3-8B-Q2_K-imatrix.gguf", *SPLIT),
    *("a/Qwen3-8B-Q8_0.gguf", "b/Qwen3-8B-Q8_0.gguf", "Q6_K/model.gguf"),
    *("q5_0.gguf", "q5_0-00001-of-00002.gguf", "q5_0-00002-of-00002.gguf"),
    *("mmproj-F16.gguf", "Qwen3-8B.mmproj-Q4_0.gguf", "mtp-Qwen3-8B-Q4_0.gguf", "imatrix.gguf"),
    *("._Qwen3-8B-Q4_0.gguf", "README.md"),
]
SIZES = dict.fromkeys(NAMES, 2 * 10**9)


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        ("q4_k_m", ["Qwen3-8B-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["Qwen3-8B-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["Qwen3-8B-UD-Q4_K_XL.gguf"]),
        ("Q4_0", ["Qwen3-8B-Q4_0.gguf"]),
        ("IQ4_XS", ["Qwen3-8B.IQ4_XS.gguf"]),
        ("F16", ["qwen3_8b_f16.GGUF"]),
        ("Q2_K", ["Qwen3-8B-Q2_K-imatrix.gguf"]),
        ("Q6_K", ["Q6_K/model.gguf"]),
        ("Q5_0", ["q5_0.gguf"]),
        ("bf16", SPLIT),
        ("Qwen3-8B-BF16-00002-of-00002.gguf", SPLIT),
        ("b/Qwen3-8B-Q8_0.gguf", ["b/Qwen3-8B-Q8_0.gguf"]),
    ],
)
def test_a_tag_chooses_one_model(tag, parts):
    assert choose("a/b", SIZES, tag) == parts


@pytest.mark.parametrize(
    ("tag", "opening", "count"),
    [
        (None, "has 13 GGUF files.", 13),
        ("Q4_K", "has no GGUF file with the tag 'Q4_K'.", 13),
        ("Q8_0", "has 2 GGUF files with the tag 'Q8_0'.", 2),
    ],
)
def test_otherwise_the_models_are_listed_under_names_that_choose_them(tag, opening, count):
    with pytest.raises(ConfigError, match=re.escape(opening)) as refusal:
        choose("a/b", SIZES, tag)
    listed = re.findall(r"^  a/b:(\S+)  \((.*) GB\)$", str(refusal.value), re.MULTILINE)
    chosen = {tuple(choose("a/b", SIZES, tag)): size for tag, size in listed}
    assert len(chosen) == count
    assert all(float(size) == 2 * len(parts) for parts, size in chosen.items())


def test_one_model_beside_its_companions_needs_no_tag():
    assert choose("a/b", dict.fromkeys([*SPLIT, "mmproj-F16.gguf"], 1), None) == SPLIT
    with pytest.raises(ConfigError, match=r"no GGUF file of a model, only mmproj-F16\.gguf"):
        choose("a/b", {"mmproj-F16.gguf": 1}, None)


@pytest.mark.parametrize(
    ("name", "place", "tag"),
    [
        ("a/b", "a/b", None),
        ("a/b:Q4_0", "a/b", "Q4_0"),
        ("hf.co/a/b:latest", "a/b", None),
        ("a/b/c/d.gguf", "a/b", "c/d.gguf"),
        ("here/c/d.gguf", "here/c/d.gguf", None),
        ("here:Q4_0", "here", "Q4_0"),
        ("with:colon", "with:colon", None),
    ],
)
def test_a_name_is_a_place_and_a_tag(tmp_path, monkeypatch, name, place, tag):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    (tmp_path / "with:colon").mkdir()
    assert split_name(name) == (place, tag)
