"""The class for Ray Data's `map_batches`."""

import os
import re

import numpy as np
import pytest

from engine_core import (
    LLM,
    BatchGenerator,
    ConfigError,
    LLMEngine,
    SamplingParams,
    StructuredOutputsParams,
)
from engine_core.frontend import ray_data
from tests.client.launch import real_ray
from tests.tiny_tokenizers import EOS, SPECIALS

PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, seed=5)
HELLO = [{"role": "user", "content": "hello"}]
GOOD = [
    {"prompt": "hello"},
    {"messages": HELLO},
    {"prompt_token_ids": [20, 21, 22]},
    {"prompt": "hello", "sampling_params": {"max_tokens": 3, "temperature": 0.5}},
    {"prompt": "hello", "sampling_params": {"structured_outputs": {"regex": "[0-9]{3}"}}},
]
BAD = [
    ({}, "one of messages, prompt, prompt_token_ids"),
    ({"prompt": "a", "prompt_token_ids": [20]}, "one of messages, prompt, prompt_token_ids"),
    ({"prompt": ""}, "empty"),
    ({"prompt": "long " * 9999}, "tokens"),
    ({"prompt_token_ids": [-1]}, "got -1"),
    ({"messages": [{"content": "whose?"}]}, "role"),
    ({"prompt": "a", "sampling_params": {"temperature": -1.0}}, "temperature"),
    ({"prompt": "a", "sampling_params": {"warmth": 1}}, "warmth"),
    ({"prompt": "a", "sampling_params": {"n": 2}}, "repeat the row"),
    ({"prompt": "a", "sampling_params": {"structured_outputs": {"regex": "("}}}, "regex"),
]
COLUMNS = ("prompt", "messages", "prompt_token_ids", "sampling_params")
ROWS = [
    {"id": index} | dict.fromkeys(COLUMNS) | row
    for index, row in enumerate([*(row for row, _ in BAD), *GOOD])
]


@pytest.fixture(scope="module")
def expected(tiny_core):
    with LLM.connect(tiny_core.address) as llm:
        prompts = ["hello", llm.render_chat(HELLO), [20, 21, 22], "hello", "hello"]
        digits = PARAMS.clone(structured_outputs=StructuredOutputsParams(regex="[0-9]{3}"))
        params = [PARAMS] * 3 + [PARAMS.clone(max_tokens=3, temperature=0.5), digits]
        return llm.generate(prompts, params, use_tqdm=False)


def check(rows, expected):
    assert [row["id"] for row in rows] == list(range(len(ROWS)))
    for row, (_, problem) in zip(rows, BAD, strict=False):
        assert row["finish_reason"] == "error" and re.search(problem, row["error"]), row["error"]
    for row, output in zip(rows[len(BAD) :], expected, strict=True):
        [completion] = output.outputs
        assert (row["error"], row["finish_reason"]) == ("", completion.finish_reason)
        assert row["generated_text"] == completion.text
        assert row["num_input_tokens"] == len(output.prompt_token_ids)
        assert row["num_generated_tokens"] == len(completion.token_ids)


def as_column(values):
    """As Ray gives one: an array of objects, in which lists are arrays."""
    column = np.empty(len(values), object)
    for index, value in enumerate(values):
        column[index] = np.array(value) if isinstance(value, list) else value
    return column


def test_a_bad_row_gets_an_error_and_the_rest_their_answers(tiny_model, expected):
    generator = BatchGenerator(tiny_model, PARAMS, threads=1)
    answered = generator({name: as_column([row[name] for row in ROWS]) for name in ROWS[0]})
    rows = zip(*answered.values(), strict=True)
    check([dict(zip(answered, row, strict=True)) for row in rows], expected)

    odd = {"prompt": [7, b"a", "a", "a", float("nan")], "messages": [None] * 4 + ["a"]}
    odd["sampling_params"] = [None, None, "hot", {"top_k": None, "max_tokens": 2.0}, None]
    assert [bool(error) for error in generator(odd)["error"]] == [True, True, True, False, True]
    assert generator({"prompt": []})["generated_text"] == []
    with pytest.raises(ConfigError, match=r"one of the columns .* but have \['text'\]"):
        generator({"text": ["hello"]})
    generator.close()


def test_control_tokens_in_a_message_are_text_unless_they_are_allowed(fake_core, monkeypatch):
    monkeypatch.setattr(
        ray_data, "LLMEngine", lambda *_, **__: LLMEngine.connect(fake_core.address)
    )
    counts = []
    for options in ({}, {"allow_control_tokens": True}):
        generator = BatchGenerator("fake", PARAMS, **options)
        answered = generator({"messages": [[{"role": "user", "content": SPECIALS[EOS]}]]})
        generator.close()
        counts += answered["num_input_tokens"]
    assert counts[0] > counts[1] > 0


def test_a_row_that_is_cut_off_is_an_error_and_no_answer(fake_core, monkeypatch):
    engine = LLMEngine.connect(fake_core.address)
    monkeypatch.setattr(ray_data, "LLMEngine", lambda *_, **__: engine)
    generator, step = BatchGenerator("fake", SamplingParams(max_tokens=4000)), engine.step

    def step_after_a_pause():
        engine.pause_generation()
        engine.resume_generation()
        return step()

    monkeypatch.setattr(engine, "step", step_after_a_pause)
    answered = generator({"prompt": ["<|pause|>"]})
    generator.close()
    assert (answered["finish_reason"], answered["generated_text"]) == (["error"], [""])
    assert "cut off" in answered["error"][0]


@pytest.mark.skipif(real_ray.VARIABLE not in os.environ, reason="`make test-ray` runs it")
def test_ray_data_maps_it_over_a_dataset(ray_cluster, tiny_model, expected, tmp_path):
    import pyarrow
    import ray.data
    from pyarrow import parquet

    ray.init(address=ray_cluster.address)
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "in.parquet")
    dataset = ray.data.read_parquet(str(tmp_path / "in.parquet")).map_batches(
        BatchGenerator,
        fn_constructor_kwargs={"model": tiny_model, "sampling_params": PARAMS},
        batch_size=8,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,
    )
    dataset.write_parquet(str(tmp_path / "out"))
    rows = [row for each in tmp_path.glob("out/*") for row in parquet.read_table(each).to_pylist()]
    rows.sort(key=lambda row: row["id"])
    check(rows, expected)
    assert rows[len(BAD) + 1]["messages"] == HELLO
