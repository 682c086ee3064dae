import os
import pty
import subprocess
import sys

import pytest

from engine_core import LLM, SamplingParams
from engine_core.cli.main import COMMANDS
from tests.processes import COMMAND, PATIENCE, Core


def run(*words, **options):
    command = [COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_loads_no_model_library(command):
    done = run(*command.split(), "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "engine_core" in imported) == (0, True)
    assert not imported & {"torch", "transformers"}


def test_a_cpu_core_never_imports_torch(tiny_model):
    code = (
        "import sys, engine_core; engine_core.LLMEngine.in_process(sys.argv[1]).generate('a'); "
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tiny_model], check=True)


def test_generate_applies_the_template_unless_raw(tiny_core, tiny_model):
    params = SamplingParams(temperature=0.7, seed=3, max_tokens=9, ignore_eos=True)
    flags = ["--temperature", "0.7", "--seed", "3", "--max-tokens", "9", "--ignore-eos"]
    messages = [{"role": "system", "content": "cat"}, {"role": "user", "content": "hello"}]
    with LLM.connect(tiny_core.address) as llm:
        chatted, raw = llm.generate([llm.render_chat(messages), "hello"], params)

    def printed(*words):
        return subprocess.check_output([COMMAND, "generate", "hello", *flags, *words]).decode()

    assert printed("--model", tiny_model, "--system", "cat") == chatted.outputs[0].text + "\n"
    assert printed("--connect", tiny_core.address, "--raw") == raw.outputs[0].text + "\n"


def test_a_core_and_a_frontend_find_each_other_with_no_address(tiny_model, own_sockets):
    with Core([COMMAND, "--model", tiny_model]) as core:
        assert core.address.startswith(f"ipc://{own_sockets}")
        assert run("generate", "--raw", "hello", "--max-tokens", 1).returncode == 0


def test_chat_remembers_until_cleared_and_survives_a_turn_that_is_too_long(fake_core):
    # The fake model repeats the last thing that it was told to say, wherever in the history.
    lines = ["<|say|>hello<|say|>", "", "again", "x" * 5000, "again", "/clear", "again"]
    done = run(
        "chat",
        "--connect",
        fake_core.address,
        "--max-tokens",
        9,
        "--seed",
        0,
        input="\n".join(lines),
    )
    assert done.stdout.startswith("hello\n" * 3)
    assert not done.stdout.startswith("hello\n" * 4)
    assert "maximum context length" in done.stderr
    assert done.returncode == 0


def test_escape_codes_in_an_answer_do_not_reach_a_terminal(fake_core):
    reader, writer = pty.openpty()
    prompt = "<|say|>a\x1b[2Jb<|say|>"
    command = [COMMAND, "generate", "--raw", prompt, "--connect", fake_core.address]
    with open(reader, "rb") as screen, open(writer, "wb") as terminal:
        subprocess.run(command, stdout=terminal, check=True)
        assert screen.readline() == b"a[2Jb\r\n"


def test_a_reader_that_leaves_ends_generate_quietly(fake_core):
    command = [COMMAND, "generate", "--raw", "<|pause|>", "--connect", fake_core.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == b""
    fake_core.wait_until_idle()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "--model"),
        (["--model", "/no/such/folder"], "/no/such/folder"),
        (["--model", "m", "--max-num-seqs", "0"], "max_num_seqs"),
        (["--model", "m", "--address", "8000"], "not an address"),
        (["generate", ""], "PROMPT"),
        (["generate", "a", "--connect", "ADDRESS", "--temperature", "nan"], "temperature"),
        (["generate", "a", "--connect", "ADDRESS", "--threads", "1"], "--threads"),
        (["generate", "\udcff", "--raw", "--connect", "ADDRESS"], "not valid Unicode"),
    ],
    ids=ascii,
)
def test_a_mistake_gets_one_line_and_no_traceback(fake_core, own_sockets, words, cause):
    done = run(*(word.replace("ADDRESS", fake_core.address) for word in words))
    [line] = done.stderr.splitlines()
    assert (done.returncode, cause in line) == (1, True)


def test_generate_fails_when_another_client_cuts_its_answer_off(new_address):
    with Core.fake(new_address()) as core, LLM.connect(core.address) as other:
        command = [COMMAND, "generate", "--raw", "<|pause|>", "--max-tokens", "4000", "--connect"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*command, core.address], **pipes) as process:
            process.stdout.read(1)
            other.pause_generation()
            assert b"cut off: another client" in process.communicate()[1]
    assert process.returncode == 1
