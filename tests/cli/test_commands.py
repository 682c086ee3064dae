import io
import os
import pty
import re
import subprocess
import sys

import pytest

from engine_core import LLM, SamplingParams
from engine_core.cli.main import COMMANDS, main
from tests.processes import COMMAND, PATIENCE, Core
from tests.thinking_template import THINKING_TEMPLATE
from tests.tiny_tokenizers import write_tokenizer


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


def test_chat_goes_on_when_text_does_not_fit_the_locales_encoding(fake_core):
    lines = b"caf\xe9\n<|say|>hello<|say|>"
    command = [COMMAND, "chat", "--connect", fake_core.address]
    command += ["--chat-template", "{{ messages[-1].content | replace('o', '\u263a') }}"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii:strict"}
    done = subprocess.run(command, input=lines, env=environment, capture_output=True, check=True)
    assert done.stdout == b"hell?\n" and b"not valid Unicode" in done.stderr


def test_escape_codes_in_an_answer_do_not_reach_a_terminal(fake_core):
    reader, writer = pty.openpty()
    prompt = "<|say|>a\x1b[2Jb<|say|>"
    command = [COMMAND, "generate", "--raw", prompt, "--connect", fake_core.address]
    with open(reader, "rb") as screen, open(writer, "wb") as terminal:
        subprocess.run(command, stdout=terminal, check=True)
        assert screen.readline() == b"a[2Jb\r\n"


@pytest.fixture(scope="module")
def thinker(new_address, tmp_path_factory):
    """The flags for a model that thinks."""
    folder = write_tokenizer(tmp_path_factory.mktemp("thinker"), chat_template=THINKING_TEMPLATE)
    with Core.fake(new_address(), model=str(folder)) as core:
        yield ["--connect", core.address]


def test_generate_keeps_the_thought_out_of_its_output_unless_raw(thinker):
    prompt = "<|say|><think>Hmm.</think>Yes.<|say|>"
    done = run("generate", prompt, *thinker)
    assert (done.stdout, done.stderr) == ("Yes.\n", "[thinking]\nHmm.\n\n")
    done = run("generate", prompt, "--raw", *thinker)
    assert (done.stdout, done.stderr) == ("<think>Hmm.</think>Yes.\n", "")


def test_chat_shows_a_thought_dim_and_as_text(thinker):
    reader, writer = pty.openpty()
    line = b"<|say|><think>a\x1b[2Jb</think>Yes.<|say|>"
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    with open(reader, "rb") as screen, open(writer, "wb") as terminal:
        outputs = {"stdout": terminal, "stderr": terminal}
        command = [COMMAND, "chat", *thinker]
        subprocess.run(command, input=line, env=environment, check=True, **outputs)
        shown = b"".join(screen.readline() for _ in range(5)).decode()
    dim = re.compile(r"\x1b\[2m(.*?)\x1b\[22m", re.DOTALL)
    assert "".join(dim.findall(shown)) == "[thinking]\r\na[2Jb"
    assert dim.sub("", shown).endswith("leaves.\r\n\r\n\r\nYes.\r\n")


def test_chat_remembers_a_thought_as_reasoning(thinker, monkeypatch):
    prompts, stream = [], LLM.stream

    def recording(llm, prompt, params):
        prompts.append(prompt["prompt"])
        return stream(llm, prompt, params)

    monkeypatch.setattr(LLM, "stream", recording)
    monkeypatch.setattr(sys, "argv", ["engine-core", "chat", *thinker])
    monkeypatch.setattr(sys, "stdin", io.StringIO("<|say|><think>Hmm.</think>Yes.<|say|>\nAnd?"))
    assert main() == 0
    assert "[assistant] <think>\nHmm.\n</think>\n\nYes.\n[user] And?" in prompts[1]


def test_generate_takes_a_template_and_its_variables(fake_core, monkeypatch, capsys):
    flags = ["--chat-template", "{{ messages[0].content }}<|say|>{{ word }}<|say|>"]
    flags += ["--default-chat-template-kwargs.word", "hello", "--connect", fake_core.address]
    monkeypatch.setattr(sys, "argv", ["engine-core", "generate", "a", *flags])
    assert (main(), capsys.readouterr().out) == (0, "hello\n")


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
        (["generate", "a", "--raw", "--chat-template", "{{ 1 }}"], "--raw turns off"),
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
