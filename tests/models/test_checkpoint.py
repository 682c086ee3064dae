import json
import re

import pytest

from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.config import make_config
from engine_core.proto.errors import ConfigError
from tests.mock_hub import mock_hub

DESCRIPTIONS = ["chat_template.jinja", "config.json", "generation_config.json", "modules.json"]
DESCRIPTIONS += ["tokenizer.json"]
WEIGHTS = ["a.safetensors", "b.safetensors", "model.safetensors.index.json"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
UNNEEDED = [
    ".gitattributes",
    "README.md",
    "consolidated.safetensors",
    "merges.txt",
    "onnx/config.json",
    "model.bin",
]
FILES = {name: json.dumps({"file": name}).encode() for name in DESCRIPTIONS + WEIGHTS + UNNEEDED}
FILES |= dict.fromkeys(ADAPTER, b"{}")
FILES[WEIGHTS[2]] = json.dumps({"weight_map": {"x": WEIGHTS[0], "y": WEIGHTS[1]}}).encode()

OPEN = """
import sys
from huggingface_hub import constants, errors, hf_hub_download
from engine_core.models.adapters import find_adapter
from engine_core.models.checkpoint import Checkpoint, ConfigError
for argument in sys.argv[1:]:
    if argument in ("online", "offline"):
        constants.HF_HUB_OFFLINE = argument == "offline"
        continue
    model, revision, weights, *needed = argument.split(",")
    if weights == "leave":  # as transformers does: one file at a time, and no listing
        for name in needed:
            try:
                hf_hub_download(model, name)
            except errors.EntryNotFoundError:
                pass
        continue
    try:
        if weights == "adapter":
            folder = find_adapter(model)
        else:
            checkpoint = Checkpoint.open(model, revision or None, with_weights=bool(weights))
            checkpoint.fetch(needed)
            folder = checkpoint.folder
        print(*sorted(path.name for path in folder.iterdir()))
    except ConfigError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    with mock_hub(FILES, tmp_path, OPEN) as server:
        yield server


def test_only_needed_files_are_fetched_and_only_once(hub):
    without_weights, with_weights, with_adapter = hub.open_models(
        "org/tiny,,", "org/tiny,,weights", "org/tiny,,adapter"
    )
    assert without_weights.split() == DESCRIPTIONS
    assert with_weights.split() == sorted(DESCRIPTIONS + WEIGHTS)
    assert with_adapter.split() == sorted(DESCRIPTIONS + WEIGHTS + ADAPTER)
    hub.paths.clear()
    assert hub.open_models("org/tiny,,weights", "org/tiny,,adapter") == [with_adapter] * 2
    assert hub.paths == []


BY_MODEL = ["config.json", "model.safetensors", *WEIGHTS]
BY_TOKENIZER = ["config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"]
LEFTOVERS = {
    "model": [*BY_MODEL, "generation_config.json"],
    "tokenizer": BY_TOKENIZER,
    "bare": BY_MODEL + BY_TOKENIZER,
    "both": [*BY_MODEL, *BY_TOKENIZER, "generation_config.json"],
    "whole": list(FILES),
}


def test_a_cache_that_others_half_filled_is_completed_or_refused(hub):
    left = [f"org/tiny-{name},,leave,{','.join(files)}" for name, files in LEFTOVERS.items()]
    opened = [f"org/tiny-{name},,weights,generation_config.json" for name in LEFTOVERS]
    pooled = "org/tiny-both,,weights,modules.json"
    lines = hub.open_models(*left, "offline", pooled, *opened, "online", *opened)
    embedder, model, tokenizer, bare, both, whole, *online = lines
    assert re.search(r"without modules\.json\. Start once with the hub in reach", embedder)
    assert "without tokenizer_config.json, tokenizer.json" in model
    assert "without model.safetensors" in tokenizer
    assert "without generation_config.json" in bare
    assert set(both.split()) == set(DESCRIPTIONS + WEIGHTS) - {"modules.json"}
    assert [each.split() for each in online[:-1]] == [sorted(DESCRIPTIONS + WEIGHTS)] * 4
    assert online[-1] == whole and set(whole.split()) > set(DESCRIPTIONS + WEIGHTS)
    hub.paths.clear()
    assert hub.open_models(*opened) == online
    assert hub.paths == []


def test_an_unsupported_quantization_is_refused_before_its_weights_are_fetched(hub, monkeypatch):
    monkeypatch.setitem(FILES, "config.json", b'{"quantization_config": {"quant_method": "exl2"}}')
    [refusal] = hub.open_models("org/tiny,,weights")
    assert "the weights are quantized by 'exl2', which is not supported" in refusal
    assert not any("safetensors" in path for path in hub.paths)


def test_so_is_one_whose_settings_lie_in_a_file_of_their_own(hub, monkeypatch):
    monkeypatch.setitem(FILES, "quantize_config.json", b'{"bits": 4, "is_marlin_format": true}')
    [refusal] = hub.open_models("org/tiny,,weights")
    assert "In its quantize_config.json: is_marlin_format is set" in refusal
    assert not any("safetensors" in path for path in hub.paths)


@pytest.mark.parametrize("key", ["quantization_config", "quantization"])
def test_an_override_takes_out_the_quantization_that_a_converted_model_still_names(tmp_path, key):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {key: {"bits": 4}}}))
    options = {"model": str(tmp_path), "load_format": "dummy"}
    with pytest.raises(ConfigError, match="the weights are quantized by"):
        Checkpoint.from_config(make_config(**options))
    Checkpoint.from_config(make_config(**options, hf_overrides={"text_config": {key: None}}))


def test_the_hubs_refusals_are_explained(hub):
    unknown, invalid, gated, revision = hub.open_models(
        "org/none,,", "a/b/c,,", "org/gated,,", "org/tiny,v9,"
    )
    assert "'org/none': there is no such folder, and no such model" in unknown
    assert "'a/b/c': there is no such folder" in invalid
    assert "it is gated" in gated
    assert "no revision 'v9'" in revision


def test_a_folder_that_is_no_model_is_refused(tmp_path):
    for name in (str(tmp_path / "absent"), str(tmp_path / ("x" * 300)), "~nobody-at-all/x"):
        with pytest.raises(ConfigError, match="is not a folder"):
            Checkpoint.open(name, None, with_weights=False)
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        Checkpoint.open(str(tmp_path), None, with_weights=False)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ConfigError, match=r"has no model\.safetensors"):
        Checkpoint.open(str(tmp_path), None, with_weights=True)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../elsewhere"}}')
    with pytest.raises(ConfigError, match="names files beside it"):
        Checkpoint.open(str(tmp_path), None, with_weights=True)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (["config.json", "pytorch_model-00001-of-00002.bin"], "pickled"),
        (["model-Q4_K_M.gguf"], "it is not a GGUF file"),
        (["params.json", "consolidated.safetensors"], "own layout"),
        (["adapter_config.json"], "It is an adapter"),
    ],
)
def test_another_format_is_refused_by_name(tmp_path, files, reason):
    for name in files:
        (tmp_path / name).write_text("{}")
    with pytest.raises(ConfigError, match=reason):
        Checkpoint.open(str(tmp_path), None, with_weights=True)


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"a": "\xff"}', b"[" * 100_000], ids=len)
def test_json_that_cannot_be_read_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    assert Checkpoint("model", tmp_path).read_json("absent.json") == {}
    with pytest.raises(ConfigError, match=r"config\.json"):
        Checkpoint.open(str(tmp_path), None, with_weights=False)
