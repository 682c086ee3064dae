"""The spare process, which a command starts before it reads its flags."""

import subprocess
import sys

import psutil
import pytest

from engine_core import LLM
from engine_core.cli import main
from engine_core.client.launch import process
from tests.processes import wait_until


@pytest.fixture
def new_children():
    before = set(psutil.Process().children())
    return lambda: {each.pid for each in set(psutil.Process().children()) - before}


def test_the_first_core_is_the_spare_and_outlives_the_block(tiny_model, new_children):
    with process.spare_core():
        [spare] = new_children()
        llm = LLM(tiny_model, threads=1)
    with llm:
        assert llm.generate("a")[0].finished
        assert llm.get_cores()[0].pid == spare
    assert not new_children()


def test_a_spare_that_nobody_takes_ends_with_the_block_or_in_time(new_children, monkeypatch):
    with process.spare_core():
        assert new_children()
    assert not new_children()
    monkeypatch.setattr(process, "SPARE_SECONDS", 0)
    with process.spare_core():
        wait_until(lambda: not new_children())


def test_a_core_that_must_inherit_a_file_is_not_the_spare(new_children, tmp_path):
    with process.spare_core(), (tmp_path / "board").open("w") as board:
        [spare] = new_children()
        with process.take_core([board.fileno()]) as core:
            assert core.pid != spare
            core.kill()


@pytest.mark.parametrize(
    ("line", "launches"),
    [
        ("serve M --port 1", True),
        ("generate --model=M hello", True),
        ("batch --config file.yaml", True),
        ("serve --port 1", False),
        ("generate hello", False),
        ("chat --model M --help", False),
        ("serve --connect A --config file.yaml", False),
        ("bench --model M", False),
    ],
)
def test_only_a_command_that_seems_to_launch_a_core_has_a_spare(line, launches):
    command, *words = line.split()
    assert main._launches_core(command, words) == launches


def test_neither_side_imports_early_what_can_wait():
    script = (
        "import sys, engine_core.cli.main, engine_core.client.launch.process;"
        "assert not {'msgspec', 'zmq', 'asyncio'} & sys.modules.keys();"
        "import engine_core.core.__main__;"
        "assert not {'llguidance', 'gguf', 'asyncio'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
