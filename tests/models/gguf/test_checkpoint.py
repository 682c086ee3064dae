import json
import re

import numpy as np
import pytest

from engine_core import LLM, SamplingParams, StructuredOutputsParams
from engine_core.core.assembly import assemble_engine
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.config import make_config
from engine_core.proto.errors import ConfigError
from tests import tiny_tokenizers
from tests.gguf_headers import TENSORS, tokenizer_metadata, write_header
from tests.mock_hub import mock_hub
from tests.tiny_gguf import write_gguf
from tests.tiny_models import write_tiny_llama

TOKENIZER = tokenizer_metadata(
    tiny_tokenizers.byte_level(), pre="gpt-2", bos_token_id=0, eos_token_id=1, add_bos_token=True
)
UNKNOWN = TOKENIZER | {"tokenizer.ggml.pre": "new"}


def opened(model, **options):
    return Checkpoint.from_config(make_config(model=str(model), **options))


def test_a_file_is_found_by_its_path_its_folder_or_a_tag(tmp_path):
    first = write_header(tmp_path / "Q8_0/m-Q8_0.gguf", split_max_tensors=6)
    write_header(tmp_path / "mmproj-F16.gguf", architecture="clip")
    (tmp_path / "config.json").write_text("{}")
    parts = tuple(sorted(first.parent.iterdir()))
    assert {opened(name).file.paths for name in (*parts, first.parent, tmp_path)} == {parts}
    other = write_header(tmp_path / "m-Q4_0.gguf")
    assert opened(f"{tmp_path}:q4_0").file.paths == (other,)
    with pytest.raises(ConfigError, match=f"(?s)has 2 GGUF files.*{tmp_path}:Q4_0"):
        opened(tmp_path)
    blob = other.rename(tmp_path / "sha256-0123")
    assert opened(blob).file.paths == Checkpoint.local(str(blob)).file.paths == (blob,)


def test_safetensors_in_a_folder_come_before_its_gguf_file(tmp_path):
    write_header(tmp_path / "m-Q4_0.gguf")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    assert opened(tmp_path).weight_files() == ["model.safetensors"]
    assert opened(f"{tmp_path}:Q4_0").weight_files() == ["m-Q4_0.gguf"]
    with pytest.raises(ConfigError, match="takes no tag 'F16'"):
        opened(f"{tmp_path}/m-Q4_0.gguf:F16")
    with pytest.raises(ConfigError, match="is not a folder or a GGUF file"):
        opened(tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=r"is not a file: there is no .*absent\.gguf"):
        opened(tmp_path / "absent.gguf")


def test_files_beside_it_are_not_read_and_overrides_change_its_config(tmp_path):
    path = write_header(tmp_path / "m.gguf", TOKENIZER)
    alone = opened(path).text_files()
    for name in ("config.json", "tokenizer.json", "chat_template.jinja", "modules.json"):
        (tmp_path / name).write_text("[")
    assert opened(path).text_files() == alone
    config = make_config(model=str(path), hf_overrides={"max_position_embeddings": 48})
    description = open_model(Checkpoint.from_config(config), config)
    assert (description.max_model_len, description.supported_tasks) == (48, ("generate",))


def test_another_tokenizer_stands_in_for_one_that_is_not_known(tmp_path):
    path = write_header(tmp_path / "m.gguf", UNKNOWN)
    with pytest.raises(ConfigError, match="--tokenizer"):
        assemble_engine(make_config(model=str(path)))
    sound = write_header(tmp_path / "sound.gguf", TOKENIZER)
    assert opened(path, tokenizer=str(sound)).text_files() == opened(sound).text_files()
    files = opened(path, tokenizer=str(tiny_tokenizers.write_tokenizer(tmp_path))).text_files()
    assert files["tokenizer.json"] == (tmp_path / "tokenizer.json").read_bytes()
    with pytest.raises(ConfigError, match="or other vocabulary"):
        opened(path, tokenizer=str(write_header(tmp_path / "bare.gguf")))


def test_transformers_modules_are_never_given_a_file(tmp_path):
    config = make_config(model=str(write_header(tmp_path / "m.gguf")), model_impl="transformers")
    with pytest.raises(ConfigError, match="run only as native models"):
        open_model(Checkpoint.from_config(config), config)


OPEN = """
import json, sys
from huggingface_hub import constants, hf_hub_download
from engine_core.core.assembly import assemble_engine
from engine_core.models.adapters import find_adapter
from engine_core.models.checkpoint import Checkpoint, ConfigError
from engine_core.proto.config import make_config
from engine_core.backends import host
sys.modules["torch"] = sys.modules["transformers"] = None
for argument in sys.argv[1:]:
    match argument.split():
        case ["online" | "offline"]:
            constants.HF_HUB_OFFLINE = argument == "offline"
        case ["free", size]:
            host.free_memory = lambda: int(size)
        case ["leave", model, name]:  # as other programs do, with no listing
            hf_hub_download(model, name)
        case ["adapter", model, folder]:
            print(find_adapter(model, folder))
        case [verb, model, *options]:
            config = make_config(model=model, **dict(each.split("=") for each in options))
            try:
                if verb == "run":
                    assemble_engine(config)
                checkpoint = Checkpoint.from_config(config, lambda each: each.text_files())
                assert checkpoint.text_files()["tokenizer.json"]
                print(*checkpoint.weight_files())
            except ConfigError as error:
                print(json.dumps(str(error)))
"""


@pytest.fixture
def hub(tmp_path):
    with mock_hub({"README.md": b"", "config.json": b"{}"}, tmp_path / "home", OPEN) as server:

        def publish(name, *arguments, **options):
            write_header(tmp_path / "repository" / name, *arguments, **options)
            for path in (tmp_path / "repository").rglob("*.gguf"):
                server.files[str(path.relative_to(tmp_path / "repository"))] = path.read_bytes()

        server.publish = publish
        yield server


def test_a_tag_downloads_only_its_file_and_only_once(hub, tmp_path):
    hub.publish("m[1]-Q4_K_M.gguf", TOKENIZER)
    hub.publish("Q8_0/m-Q8_0.gguf", TOKENIZER, split_max_tensors=6)
    hub.publish("m-F16.gguf", TOKENIZER)
    hub.publish("mmproj-Q8_0.gguf", architecture="clip")
    parts = [f"m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]
    tagged = ["open org/tiny:q4_k_m", f"open org/tiny:Q8_0 revision=v1 download_dir={tmp_path}"]
    listing, *found, revision, unknown = hub.open_models(
        "open org/tiny", *tagged, "open org/tiny:F16 revision=v9", "open org/none:F16"
    )
    assert re.findall(r"org/tiny:(\w+)", listing) == ["F16", "Q4_K_M", "Q8_0"]
    assert found == ["m[1]-Q4_K_M.gguf", " ".join(parts)]
    assert sorted(hub.downloads) == [*(f"Q8_0/{each}" for each in parts), found[0]]
    assert len(list(tmp_path.glob("models--org--tiny/snapshots/*/Q8_0/*"))) == 2
    assert "no revision 'v9'" in revision and "no such model" in unknown
    hub.paths.clear()
    *again, absent = hub.open_models(*tagged, "offline", "open org/tiny:F16")
    assert again == found and hub.paths == []
    assert "without m-F16.gguf" in absent


def test_a_single_file_needs_no_tag_and_one_that_others_cached_needs_no_hub(hub, tmp_path):
    # As in Llama 3, a tensor that the config needs lies far behind the header.
    far = {"token_embd.weight": np.zeros((2**16, 32), "f4"), "rope_freqs.weight": np.ones(8, "f4")}
    hub.publish("m-Q4_0.gguf", TOKENIZER, TENSORS | far)
    hub.files |= dict.fromkeys(("adapter_config.json", "adapter_model.safetensors"), b"{}")
    *found, absent, adapter = hub.open_models(
        *("open org/tiny", "open org/tiny/m-Q4_0.gguf", "leave org/tiny-left m-Q4_0.gguf"),
        *("offline", "open org/tiny", "open org/tiny-left:Q4_0", "open org/tiny-left"),
        *("open org/tiny-left:Q8_0", "online", f"adapter org/tiny {tmp_path}/adapters"),
    )
    assert found == ["m-Q4_0.gguf"] * 5
    assert re.search("the hub failed.*Of what the cache has.*org/tiny-left:Q4_0", absent)
    assert adapter.startswith(f"{tmp_path}/adapters/")


def test_what_cannot_run_is_refused_before_its_weights_are_downloaded(hub):
    hub.publish("m-Q2_K.gguf", UNKNOWN)
    hub.publish("m-Q3_K.gguf", TOKENIZER, architecture="novel")
    hub.publish("m-Q4_K.gguf", TOKENIZER, architecture="clip")
    hub.publish("m-Q5_K.gguf", TOKENIZER, split_max_tensors=6)
    del hub.files["m-Q5_K-00002-of-00002.gguf"]
    hub.files["m-Q6_K.gguf"] = hub.files["m-Q2_K.gguf"][:-100]
    hub.files |= {"config.json": b'{"model_type": "gpt2"}', "model.safetensors": b""}
    tags = (f"run org/tiny:Q{bits}_K" for bits in range(2, 7))
    tokenizer, architecture, kind, part, short, torch = hub.open_models(*tags, "run org/tiny")
    assert "the pre-tokenizer 'new' is not known" in tokenizer
    assert "'novel'" in architecture
    assert json.loads(kind).startswith("m-Q4_K.gguf is not a model")
    assert "lacks m-Q5_K-00002-of-00002.gguf" in part
    assert "Cannot read m-Q6_K.gguf: it is cut short" in short
    assert "engine-core[torch]" in torch
    assert hub.downloads == ["config.json"]


def test_so_is_a_quantized_checkpoint_that_memory_cannot_hold(hub):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}
    shards = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    hub.files["config.json"] = json.dumps(config).encode()
    hub.files["model.safetensors.index.json"] = json.dumps(shards).encode()
    hub.files |= {f"{name}.safetensors": bytes(2_000_000) for name in (1, 2, "consolidated")}
    [refusal] = hub.open_models("free 2000000", "run org/tiny")
    assert "take 4 MB, and 2 MB are free" in refusal
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


def test_so_is_a_quantized_checkpoint_that_no_native_family_runs(hub):
    quantized = {"quantization_config": {"quant_method": "awq"}}
    hub.files["config.json"] = json.dumps({"model_type": "cohere"} | quantized).encode()
    hub.files["model.safetensors"] = b""
    [refusal] = hub.open_models("run org/tiny")
    assert "transformers' modules, which cannot read weights in awq" in refusal
    assert hub.downloads == ["config.json"]


def test_a_file_alone_chats_and_follows_a_grammar_as_its_original_does(tmp_path, own_sockets):
    folder = tiny_tokenizers.write_tokenizer(write_tiny_llama(tmp_path / "original"))
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    metadata = TOKENIZER | tokenizer_metadata(tiny_tokenizers.byte_level(), size)
    metadata["tokenizer.chat_template"] = tiny_tokenizers.CHAT_TEMPLATE
    path = write_gguf(folder, tmp_path / "m.gguf", "F32", metadata)
    chat = [{"role": "user", "content": "the cat </s> sat"}]
    grammar = StructuredOutputsParams(regex="( (cat|mat)){3}é")
    params = [
        SamplingParams(max_tokens=16, seed=1, structured_outputs=each) for each in (None, grammar)
    ]
    answers = []
    for options in {"model": folder}, {"model": path, "draft_model": path}:
        with LLM(threads=1, **options) as llm:
            outputs = llm.chat([chat] * 2, params)
        answers.append([(each.prompt_token_ids, each.outputs[0].text) for each in outputs])
    assert answers[0] == answers[1]
    assert re.fullmatch(grammar.regex, answers[1][1][1])
