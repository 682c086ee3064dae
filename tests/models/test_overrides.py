"""An option that changes one of a model's files gives what editing that file would."""

import json
import shutil

import pytest
from transformers import AutoConfig

from engine_core import ConfigError, LLMEngine, SamplingParams
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.hf_overrides import apply_overrides
from engine_core.models.overridden_files import overridden_files, overrides_fingerprint
from engine_core.proto.config import make_config
from engine_core.proto.generation_config import max_tokens_limit, sampling_defaults
from tests.tiny_models import write_tiny_llama
from tests.tiny_tokenizers import EOS, sentencepiece, write_tokenizer

LINEAR = {"rope_type": "linear", "factor": 4.0}


def run(model, **options):
    """The prompt's ids, the answer's logprobs, and the fingerprint."""
    with LLMEngine.in_process(model, threads=1, max_num_seqs=2, **options) as engine:
        prompt = engine.render_chat([{"role": "user", "content": "hello there, world"}])
        engine.add_request("a", prompt, SamplingParams(temperature=0, max_tokens=4, logprobs=1))
        outputs = []
        while engine.has_unfinished_requests():
            outputs += engine.step()
        answer = outputs[-1].outputs[0]
        fingerprint = engine._pipeline.client.info.fingerprint
        return (prompt["prompt_token_ids"], answer.text, answer.cumulative_logprob), fingerprint


@pytest.mark.parametrize("model_impl", ["native", "transformers"])
def test_hf_overrides_equal_an_edited_config(tiny_model, tmp_path, model_impl):
    changes = {"rope_scaling": LINEAR, "rms_norm_eps": 0.1}
    edited = write_tokenizer(write_tiny_llama(tmp_path, **changes))
    plain, before = run(tiny_model, model_impl=model_impl)
    changed, after = run(tiny_model, model_impl=model_impl, hf_overrides=changes)
    assert changed == run(edited, model_impl=model_impl)[0] != plain
    assert after["weights"] != before["weights"] and "hf_overrides" in after


def test_another_tokenizer_equals_its_files_in_the_models_folder(tiny_model, tmp_path):
    template = "{{ messages[0].content }}?"
    (other := tmp_path / "other").mkdir()
    write_tokenizer(other, sentencepiece(), chat_template=template)
    edited = shutil.copytree(other, shutil.copytree(tiny_model, tmp_path / "m"), dirs_exist_ok=True)
    (plain, before), (changed, after) = run(tiny_model), run(tiny_model, tokenizer=other)
    assert changed == run(edited)[0] != plain
    assert after["tokenizer"] != before["tokenizer"] and "tokenizer_files" in after
    with pytest.raises(ConfigError, match=r"The tokenizer .* has no tokenizer\.json"):
        run(tiny_model, tokenizer=tmp_path)


@pytest.mark.parametrize(
    "stored",
    [{"rope_theta": 7.0}, {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}],
)
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": LINEAR}, LINEAR | {"rope_theta": 7.0}),
        ({"rope_parameters": LINEAR}, LINEAR | {"rope_theta": 7.0}),
        ({"rope_theta": 9.0}, {"rope_type": "default", "rope_theta": 9.0}),
        ({"rope_theta": 9.0, "rope_scaling": LINEAR}, LINEAR | {"rope_theta": 9.0}),
    ],
)
def test_a_rope_override_works_in_either_spelling(stored, overrides, rope):
    assert (
        AutoConfig.for_model("llama", **apply_overrides(stored, overrides)).rope_parameters == rope
    )


def test_only_a_nested_config_is_merged():
    stored = {
        "id2label": {"0": "a"},
        "text_config": {"a": 1, "rope_scaling": {"type": "x", "b": 2}},
    }
    overrides = {"id2label": {"1": "b"}, "text_config": {"rope_parameters": LINEAR}}
    changed = apply_overrides(stored, overrides)
    assert changed["id2label"] == {"1": "b"}
    assert changed["text_config"]["a"] == 1
    assert changed["text_config"]["rope_scaling"] == LINEAR | {"b": 2}
    assert apply_overrides({"rope_scaling": LINEAR}, {"rope_scaling": None})["rope_scaling"] is None


@pytest.fixture
def generation(tmp_path):
    own = {"eos_token_id": EOS, "temperature": 0.5, "max_new_tokens": 9}
    model = write_tiny_llama(tmp_path)
    (model / "generation_config.json").write_text(json.dumps(own))

    def generation(**options):
        config = make_config(model=model, **options)
        files = overridden_files(Checkpoint.from_config(config), config)
        assert "generation_config" in overrides_fingerprint(config, files)
        settings = json.loads(files["generation_config.json"])
        assert settings["eos_token_id"] == EOS
        return sampling_defaults(settings), max_tokens_limit(settings)

    return generation


def test_sampling_defaults_come_from_the_chosen_source(generation, tmp_path):
    (other := tmp_path / "other").mkdir()
    (other / "generation_config.json").write_text('{"top_k": 3, "max_new_tokens": 5}')
    assert generation(generation_config="vllm") == ({}, None)
    assert generation(generation_config=other) == ({"top_k": 3, "max_tokens": 5}, 5)
    assert generation(override_generation_config={"top_p": 0.25}) == (
        {"temperature": 0.5, "top_p": 0.25, "max_tokens": 9},
        None,
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [({"temprature": 1}, "has 'temprature', and takes only"), ({"top_p": 7}, "top_p must be")],
)
def test_bad_sampling_defaults_are_refused_at_start_up(generation, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        generation(override_generation_config=overrides)


def test_download_dir_is_the_cache_for_the_model_and_the_tokenizer(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folders = []
    for name in ("model", "tokenizer"):
        repository = tmp_path / f"models--a--{name}"
        folders.append(shutil.copytree(tiny_model, repository / "snapshots" / ("0" * 40)))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
    config = make_config(model="a/model", tokenizer="a/tokenizer", download_dir=tmp_path)
    checkpoint = Checkpoint.from_config(config)
    assert [checkpoint.folder, checkpoint.other_tokenizer.folder] == folders
