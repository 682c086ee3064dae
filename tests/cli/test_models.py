"""From flags and a file to the models that a command opens."""

import re
import shlex

import pytest

from engine_core.cli import core
from engine_core.cli.core_choice import models_opener
from engine_core.cli.parser import Parser
from engine_core.proto.errors import ConfigError, EngineDeadError
from tests.cli.test_vllm_flags import parser
from tests.processes import ROOT, Core


@pytest.fixture
def opener(tmp_path):
    def opener(line, file=None):
        if file:
            (tmp_path / "m.yaml").write_text(file)
            line += f" --config {tmp_path}/m.yaml"
        return models_opener(parser().read(shlex.split(line)))

    return opener


@pytest.fixture
def plans(opener):
    return lambda *given: opener(*given).args[0]


def test_flags_apply_to_every_model(plans):
    for found in (
        plans("--model A --model B --model A -dp 2 --threads 3"),
        plans("-dp 2", "model: [A, B]\nthreads: 3"),
    ):
        settings = [(p.engine.model, p.engine.threads, p.pool.data_parallel_size) for p in found]
        assert settings == [("A", 3, 2), ("B", 3, 2)]


def test_the_manuals_file_gives_each_model_its_options(plans):
    page = (ROOT / "docs/several-models.md").read_text()
    chat, embedder, reranker, large = plans("", re.search("```yaml\n(.*?)```", page, re.S)[1])
    assert [each.engine.max_num_seqs for each in (chat, embedder, reranker)] == [16, 64, 16]
    assert (chat.engine.max_model_len, chat.engine.quantization) == (4000, "int8")
    assert (embedder.engine.max_model_len, embedder.engine.quantization) == (None, None)
    assert chat.known_names == ["chat", "gpt-4o-mini"]
    assert reranker.known_names == ["cross-encoder/ms-marco-MiniLM-L6-v2"]
    assert (large.engine, len(large.addresses), large.known_names) == (None, 2, ["large"])


def test_a_flag_beats_an_item_which_beats_its_anchor_and_the_top(plans, caplog):
    file = """
        threads: 1
        enable-prefix-caching: false
        block-size: 16
        models:
          - &first {model: A, threads: 2, seed: 5, max-loras: 2, dtype: half}
          - <<: *first
            model: B
            threads: 3
            enable_prefix_caching: true
          - C
    """
    found = plans("--max-loras 9 --api-key a b", file)
    engines = [(e.threads, e.max_loras, e.enable_prefix_caching, e.dtype) for _, _, e, _ in found]
    assert engines == [(2, 9, False, "float16"), (3, 9, True, "float16"), (1, 9, False, "auto")]
    assert [each.options.seed for each in found] == [5, 5, None]
    assert len(caplog.messages) == 1  # about --block-size


@pytest.mark.parametrize(
    ("line", "file", "cause"),
    [
        ("", "models: []", "line 1: models must be a list"),
        ("", "models:\n  chat: {model: A}", "line 1: models must be a list"),
        ("", "models:\n- A\n- threads: 1", "line 3: each of the models needs either"),
        ("", "models:\n- {model: A, connect: b}", "line 2: each of the models needs either"),
        ("", "models:\n- model: [A, B]", "either one `model`"),
        ("", "models:\n- model: A\n  model: B", "either one `model`"),
        ("", "models:\n- A\n-", "each of the models needs"),
        ("", "models:\n- model: A\n  port: 1", "line 3: port is for all models at once"),
        ("", "models:\n- model: A\n  treads: 1", "line 3: there is no option 'treads'. Did you"),
        ("", "models:\n- A\n- {model: B, threads: many}", "line 3: argument --threads"),
        ("", "models:\n- A\n- {model: B, threads: 0}", "line 3: Bad engine option"),
        ("", "models:\n- {connect: a, threads: 1}", "line 2: Only a launched core takes --threads"),
        ("", "models:\n- {<<: A}", "<< needs a mapping"),
        ("", "models:\n- &a {<<: *a}", "cannot be read"),
        ("", "model: A\nmodels: [B]", "belong in that list"),
        ("A", "models: [B]", "belong in that list"),
        ("--connect a", "models: [B]", "belong in that list"),
        ("--model A --model B --served-model-name x", None, "Two models have the name 'x'"),
        ("--model A --model B --lora-modules x=y", None, "Two models have the name 'x'"),
        ("", "models: [A, {model: B, lora-modules: A=y}]", "Two models have the name 'A'"),
        ("", "models: [A, {model: B, chat-template: /none}]", "B: --chat-template /none cannot"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(opener, capsys, line, file, cause):
    with pytest.raises((SystemExit, ConfigError)) as caught, opener(line, file)():
        pass
    assert cause in capsys.readouterr().err + str(caught.value)


def test_a_command_of_one_model_refuses_a_list(tmp_path, capsys):
    (tmp_path / "m.yaml").write_text("models: [A, B]")
    core.add_arguments(of_core := Parser("engine-core"))
    with pytest.raises(SystemExit):
        of_core.read(["--config", str(tmp_path / "m.yaml")])
    assert "only serve and batch" in capsys.readouterr().err


def test_a_model_that_fails_to_start_is_named_and_the_others_are_stopped(
    opener, tiny_embedder, tmp_path, own_sockets
):
    line = f"--model {tmp_path} --model {tiny_embedder} --threads 1"
    with pytest.raises((ConfigError, EngineDeadError), match=f"^{tmp_path}: "), opener(line)():
        pass
    assert list(own_sockets.glob("*.sock")) == []


def test_running_cores_are_sorted_into_a_pool_for_each_model(
    opener, fake_core, embedder_core, tiny_embedder, new_address
):
    def connect(*cores):
        return " ".join(f"--connect {each.address}" for each in cores)

    with Core.fake(new_address(), model=str(tiny_embedder)) as namesake:
        with opener(connect(fake_core, embedder_core))() as models:
            assert [model.names for model in models] == [["fake"], [str(tiny_embedder)]]
        with opener(connect(fake_core, namesake))() as [model]:  # it has the same fingerprint
            assert len(model.client.cores()) == 2
        for line, cause in [
            (connect(embedder_core, namesake), "it would give other outputs"),
            (connect(fake_core, embedder_core) + " --served-model-name x", "Two models have"),
        ]:
            with pytest.raises(ConfigError, match=cause), opener(line)():
                pass
