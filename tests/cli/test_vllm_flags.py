"""A `vllm serve` line is read as vLLM reads it, or refused with the reason."""

import re
import shlex

import pytest

from engine_core.cli import serve
from engine_core.cli.main import main
from engine_core.cli.parser import Parser, flag_of
from engine_core.frontend.api.config import ModelOptions
from engine_core.proto import vllm_options
from engine_core.proto.errors import ConfigError
from tests.processes import ROOT


def parser():
    serve.add_arguments(made := Parser("serve"))
    return made


def read(line):
    args = parser().read(shlex.split(line))
    return {name: value for name, value in vars(args).items() if value and name != "config"}


@pytest.fixture
def refusal(capsys):
    def refusal(line):
        with pytest.raises(SystemExit, match="2"):
            read(line)
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("M -tp 2 -dp=4", {"tensor_parallel_size": 2, "data_parallel_size": 4}),
        ("--enable-lora M --max_num_seqs=8", {"enable_lora": True, "max_num_seqs": 8}),
        ("--port 1 M --model M", {"port": 1}),
        ("M --dtype half --model-impl vllm", {"dtype": "float16", "model_impl": "native"}),
        ("M --kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("M --max-model-len 32k", {"max_model_len": 32_000}),
        ("M --max-model-len 32K", {"max_model_len": 32_768}),
        ("M --max-model-len 4.02k", {"max_model_len": 4020}),
        ("M --max-model-len auto", {}),
        ("M --max-model-len -1", {}),
        ("M --kv-cache-memory-bytes 1G", {"kv_cache_memory_bytes": 2**30}),
        ("M --api-key a b --api-key c_d", {"api_key": ["a", "b", "c_d"]}),
        ("--served-model-name a b --model M", {"served_model_name": ["a", "b"]}),
        ("--served-model-name=a M", {"served_model_name": ["a"]}),
        ("""M --allowed-origins '["a","b"]' --allowed-origins c""", {"allowed_origins": [*"abc"]}),
        ("M --task embed", {"runner": "pooling"}),
        ("M --language-model-only", {"language_model_only": True}),
        (
            "M --limit_mm_per_prompt.image 4 --limit-mm-per-prompt.video=0",
            {"limit_mm_per_prompt": {"image": 4, "video": 0}},
        ),
        (
            """M --hf-overrides '{"a":{"b":1}}' --hf-overrides.a.c_d x.y --hf-overrides.e+ f,g""",
            {"hf_overrides": {"a": {"b": 1, "c_d": "x.y"}, "e": ["f", "g"]}},
        ),
        (
            """M --rope-scaling '{"factor":4}' --rope-theta 5e5""",
            {"hf_overrides": {"rope_scaling": {"factor": 4}, "rope_theta": 5e5}},
        ),
        (
            "M -sc.model D -sc.num_speculative_tokens 3 --async-scheduling",
            {"draft_model": "D", "num_speculative_tokens": 3, "async_scheduling": True},
        ),
        (
            """M --speculative-config '{"method":"ngram","num_speculative_tokens":2}'""",
            {"speculative_method": "ngram", "num_speculative_tokens": 2},
        ),
        ("M -sc.method deepseek_mtp", {"speculative_method": "mtp"}),
        ("--enable-expert-parallel M -O3 -cc.a=1 -cc.b 2 -pp 1 --no-enable-prompt-embeds", {}),
    ],
)
def test_a_line_gives_our_options(line, options):
    assert read(line) == {"model": "M"} | options


def test_a_switch_has_both_of_vllms_spellings_for_off():
    for flag in ("--no-enable_prefix_caching", "--disable-prefix-caching"):
        assert parser().read(["M", flag]).enable_prefix_caching is False


def test_ignored_flags_share_one_log_line(caplog):
    read("M --port 1")
    assert not caplog.messages
    read("M --enable-auto-tool-choice --block-size 16 --tokenizer-mode auto")
    [line] = caplog.messages
    assert line.endswith(": --enable-auto-tool-choice, --block-size, --tokenizer-mode.")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("M -pp 2", "--pipeline-parallel-size '2' is not supported: a model is divided only"),
        ("M --kv-cache-dtype fp8_e5m2", "'fp8_e5m2' is not supported. Choose from auto, float16"),
        ("M --tool-call-parser glm9", "'glm9' is not supported. Choose from apertus, cohere"),
        ("M -sc.method eagle", "--speculative-config with the method 'eagle' is not supported"),
        ("M -sc.method draft_model", "needs a model"),
        ("M -sc.model A --draft-model B", "--speculative-config and --draft-model disagree"),
        ("M -sc.model A -sc.revision b", "with 'revision' is not supported"),
        ("M --task reward", "--task 'reward' is not supported"),
        ("M --max-model-length 8", "--max-model-length. Did you mean --max-model-len?"),
        ("M --enable-chunked", "unrecognized arguments: --enable-chunked."),
        ("M -t 2", "unrecognized arguments: -t."),
        ("M --hf-overides.a 1", "unrecognized arguments: --hf-overides.a."),
        ("M --port.a 1", "--port: has no keys"),
        ("M --max-model-len 1.5K", "such as 32k"),
        ("M --hf-overrides {a:1}", "takes a JSON object"),
        ("M --hf-overrides.a", "expected one argument"),
        ("M --allowed-origins [a]", "a JSON list"),
        ("M --model N", "both 'M' and 'N'"),
        ("--api-key hush M", "--api-key took every word after it"),
        ("--served-model-name a M", "Put the model first"),
        ("M --hf-token hush", "$HF_TOKEN"),
        ("M --api-keys hush", "Did you mean --api-key?"),
    ],
)
def test_a_refusal_gives_the_cause_and_no_secret(refusal, line, cause):
    said = refusal(line)
    assert cause in said and "hush" not in said


def test_every_refusal_of_a_line_comes_at_once(refusal):
    said = refusal("M --omni --quantization hqq --reasoning-parser glm9 --typo")
    assert all(name in said for name in ("--omni", "'hqq'", "'glm9'", "--typo"))


def test_repeated_flags_still_serve_the_running_core():
    assert read("--api-key a --api-key b") == {"api_key": ["a", "b"]}


def test_an_adapter_may_be_named_in_json():
    args = read("""M --lora-modules a=b '{"name": "c", "path": "d=e", "base_model_name": "M"}'""")
    options = ModelOptions(lora_modules=args["lora_modules"])
    assert options.adapter_paths() == {"a": "b", "c": "d=e"}


def test_an_empty_key_variable_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(ConfigError, match="VLLM_API_KEY is empty"):
        serve.run(parser().read(["M"]))


def test_run_batch_is_batch(monkeypatch):
    runs = []
    monkeypatch.setattr("engine_core.cli.batch.run", runs.append)
    for command in ("batch", "run-batch"):
        monkeypatch.setattr("sys.argv", ["", command, "-i", "a", "-o", "b", "--model", "M"])
        assert main() == 0
    assert runs[0] == runs[1]


CONFIG = """\
# A comment
model: from/file
max_model_len: 32k
tp: 2
api-key: [0123, "b"]
served-model-name: 1.10
enable-prefix-caching: false
trust-remote-code: "True"
quantization:
block-size: 16
hf-overrides:
  rope_scaling: {factor: 4e0}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_with_their_values_as_typed(tmp_path, encoding):
    (path := tmp_path / "a.yaml").write_text(CONFIG, encoding, newline="\r\n")
    assert read(f"--config {path}") == {
        "model": "from/file",
        "max_model_len": 32_000,
        "tensor_parallel_size": 2,
        "api_key": ["0123", "b"],
        "served_model_name": ["1.10"],
        "trust_remote_code": True,
        "hf_overrides": {"rope_scaling": {"factor": 4.0}},
    }
    assert parser().read([f"--config={path}"]).enable_prefix_caching is False


def test_the_command_line_beats_the_file(tmp_path):
    (path := tmp_path / "a.yaml").write_text(CONFIG)
    got = read(f"M -tp 4 --config {path} --enable-prefix-caching --api-key c")
    assert (got["model"], got["tensor_parallel_size"], got["api_key"]) == ("M", 4, ["c"])
    assert got["enable_prefix_caching"] and got["max_model_len"] == 32_000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        (b"port: 1\nmax-model-length: 8", "line 2: there is no option 'max-model-length'. Did"),
        (b"port: 1\n\tapi-key: hush", "not valid YAML: on line 2"),
        (b"# nothing", "is empty"),
        (b"- port", "must have lines such as"),
        (b"host: caf\xe9", "not UTF-8"),
        (b"enforce-eager: maybe", "line 1: enforce-eager must be true or false"),
        (b"api-key:", "api-key is empty"),
        (b"port: 1\nport: 2", "both '1' and '2'"),
        (b"port: &a [*a]", "cannot be read"),
        (b"omni: true", "--omni is not supported"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(tmp_path, refusal, content, cause):
    if content:
        (tmp_path / "a.yaml").write_bytes(content)
    said = refusal(f"M --config {tmp_path}/a.yaml")
    assert cause in said and "hush" not in said


def test_no_flag_of_ours_is_in_vllms_tables():
    assert parser()._own & vllm_options.OPTIONS.keys() == {"served_model_name"}


def test_the_page_lists_each_table():
    page = (ROOT / "docs/vllm.md").read_text()

    def listed(heading):
        section = page.split(f"## {heading}\n")[1].split("\n#")[0]
        cells = re.findall(r"^\| (`--.*?) \|", section, re.MULTILINE)
        return set(re.findall(r"`(--[\w-]+)`", " ".join(cells)))

    rewritten = vllm_options.REWRITTEN.replace("=", "").split()
    assert listed("Flags that are ignored") == set(map(flag_of, vllm_options.IGNORED_OPTIONS))
    assert listed("Flags that are refused") == set(map(flag_of, vllm_options.REFUSED_OPTIONS))
    assert listed("Flags that become ours") >= set(map(flag_of, rewritten))
    values = (value for renamed in vllm_options.RENAMED_VALUES.values() for value in renamed)
    assert [each for each in (*vllm_options.SHORT_FLAGS, *values) if f"`{each}`" not in page] == []
