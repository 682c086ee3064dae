"""Updates of one core's weights."""

import re
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from engine_core import EngineUnavailableError, InvalidRequestError, PoolingParams
from engine_core.client.control import weights
from tests.client.control.engines import (
    PARAMS,
    PROMPT,
    answers,
    bits,
    finish,
    open_engine,
    start,
    tensors_of,
)
from tests.processes import ROOT
from tests.tiny_models import write_pooling, write_tiny_encoder, write_tiny_model

NORM, DOWN = "model.norm.weight", "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that every matrix is larger than a message, and is cut at odd rows."""
    monkeypatch.setattr(weights, "PIECE_BYTES", 7000)


def test_a_checkpoint_replaces_the_weights_and_the_cache(engine, trained, old, new):
    assert answers(engine) == old
    assert engine.update_weights(trained, version=7)[0].weights_version == 7
    output = engine.generate(PROMPT, PARAMS)
    assert (bits(output), output.num_cached_tokens) == (new, 0)
    assert (output.first_weights_version, output.weights_version) == (7, 7)
    with pytest.raises(InvalidRequestError, match="version must be an integer from 8"):
        engine.update_weights(trained, version=7)


def test_a_trainers_cycle_one_tensor_at_a_time(engine, trained, new):
    engine.sleep(2)
    engine.wake_up(tags=["weights"])
    *most, last = tensors_of(trained).items()
    for pair in most:
        engine.update_weights([pair])
    engine.reset_prefix_cache()
    engine.wake_up(tags=["kv_cache"])
    with pytest.raises(EngineUnavailableError, match=f"lacks 1 .*{last[0]}"):
        answers(engine)
    engine.update_weights([last])
    assert answers(engine) == new


@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("gemma2", "bfloat16", {}),
        ("qwen3_moe", "float16", {}),
        ("mixtral", "float32", {"quantization": "int8"}),
        ("phi3", "bfloat16", {"quantization": "int4"}),
    ],
)
def test_a_transformers_models_parameters_give_the_bits_of_its_checkpoint(
    tmp_path, family, dtype, options
):
    base, tuned = (write_tiny_model(tmp_path / str(s), family, dtype=dtype, seed=s) for s in (0, 1))
    model = AutoModelForCausalLM.from_pretrained(tuned, dtype="auto")
    engine, expected = open_engine(base, **options), answers(open_engine(tuned, **options))
    for tensors in (model.named_parameters(), model.float().state_dict()):  # a tied head, or not
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(tensors)
        assert answers(engine) == expected


def test_an_embedder_takes_its_poolers_weights_too(tmp_path):
    base, tuned = (
        write_pooling(write_tiny_encoder(tmp_path / str(seed), seed=seed), dense=8)
        for seed in (0, 1)
    )

    def embed(engine):
        engine.add_request("r", PROMPT, PoolingParams())
        return finish(engine)["r"]

    engine = open_engine(base)
    engine.sleep(2)
    engine.wake_up()
    engine.update_weights(tuned)
    assert embed(engine).outputs == embed(open_engine(tuned)).outputs
    assert embed(engine).weights_version == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model.nrom.weight": np.ones(64, "f4")}, r"1 unknown \(model.nrom.weight\)"),
        ({NORM: np.ones(65, "f4")}, r"is \[65\], not \[64\]"),
        ({NORM: np.ones((), "f4")}, r"is \[\], not \[64\]"),
        ({NORM: np.ones(64, "i4")}, "of type bfloat16"),
        ({NORM: torch.ones(64, device="meta")}, "holds its values"),
        ({NORM: [1.0] * 64}, "torch or numpy"),
    ],
)
def test_one_wrong_tensor_refuses_them_all(engine, trained, old, change, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        engine.update_weights(tensors_of(trained) | change)
    output = engine.generate(PROMPT, PARAMS)
    assert (bits(output), output.weights_version) == (old, 0)


def test_a_wrong_folder_is_refused(engine, trained, old, tmp_path):
    cut = shutil.copytree(trained, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((trained / "model.safetensors").read_bytes()[:-9])
    shallow = write_tiny_model(tmp_path / "shallow", "llama", num_hidden_layers=1)
    for folder, reason in [("some/name", "folder"), (cut, "cut short"), (shallow, "9 missing")]:
        with pytest.raises(InvalidRequestError, match=reason):
            engine.update_weights(folder)
    assert answers(engine) == old


def test_an_update_that_fails_midway_leaves_nothing_serving(tiny_model, trained):
    engine = open_engine(tiny_model, quantization="int8")
    before, tensors = answers(engine), tensors_of(trained)
    with pytest.raises(InvalidRequestError, match="NaN"):
        engine.update_weights(tensors | {DOWN: tensors[DOWN] * np.nan})
    engine.update_weights({DOWN: tensors[DOWN]})
    with pytest.raises(EngineUnavailableError, match="lacks 20 of its weights"):
        answers(engine)
    engine.update_weights()
    assert answers(engine) == before


def test_a_tied_head_must_equal_the_embedding(tmp_path):
    engine = open_engine(folder := write_tiny_model(tmp_path, "gemma2"))
    table = tensors_of(folder)["model.embed_tokens.weight"]
    with pytest.raises(InvalidRequestError, match="tied"):
        engine.update_weights({"model.embed_tokens.weight": table, "lm_head.weight": -table})


def test_a_running_request_ends_on_the_weights_that_it_began_with(engine, trained, old, new):
    start(engine)
    engine.update_weights(trained)
    output = finish(engine)["r"]
    assert (bits(output), output.weights_version, answers(engine)) == (old, 0, new)


def test_a_request_that_is_kept_across_an_update_says_so(engine, trained):
    start(engine)
    engine.pause_generation("keep", clear_cache=False)
    engine.update_weights(trained)
    made = engine.get_cores()[0].stats.num_generation_tokens
    engine.resume_generation()
    output = finish(engine)["r"]
    assert (output.first_weights_version, output.weights_version) == (0, 1)

    token_ids = output.outputs[0].token_ids
    longer = {"prompt_token_ids": PROMPT["prompt_token_ids"] + token_ids[:made]}
    assert answers(open_engine(trained), longer)[0][: 12 - made] == token_ids[made:]


def test_a_model_run_through_transformers_sleeps_lightly_and_takes_no_update(tmp_path):
    config = GPT2Config(vocab_size=128, n_positions=64, n_embd=32, n_layer=1, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    engine = open_engine(tmp_path)
    before = answers(engine)
    for call in (lambda: engine.update_weights(tmp_path), lambda: engine.sleep(2)):
        with pytest.raises(InvalidRequestError, match="transformers' modules"):
            call()
    engine.sleep(1)
    engine.wake_up()
    assert answers(engine) == before


def test_the_training_loop_samples_with_the_trainers_logprobs(tiny_model, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/control.md").read_text(), re.S)
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny_model)), {})
    lines = re.findall(r"version (\d), .* gap (\S+)", capsys.readouterr().out)
    assert [int(version) for version, _ in lines] == [0, 1, 2]
    assert max(float(gap) for _, gap in lines) < 1e-3
