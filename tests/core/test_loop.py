"""A core's life as a process: its address, its signals and its watchdog."""

import signal
import subprocess
import sys

import psutil
import pytest

from engine_core import LLM, EngineDeadError, SamplingParams
from tests.processes import COMMAND, PATIENCE, Core, wait_until
from tests.tiny_tokenizers import HANG, PAUSE


def refused(model, address):
    command = [COMMAND, "--model", str(model), "--address", address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def answers(address):
    with LLM.connect(address) as llm:
        return llm.generate("hello", use_tqdm=False)[0].finished


def uses_no_cpu(core, seconds):
    process = psutil.Process(core.pid)
    before = process.cpu_times()
    with pytest.raises(subprocess.TimeoutExpired):
        core.wait(seconds)
    return process.cpu_times() == before


def test_a_second_core_on_one_address_is_refused_and_the_first_serves_on(tiny_core, tiny_model):
    assert "Another core is listening" in refused(tiny_model, tiny_core.address)
    assert answers(tiny_core.address)


def test_tcp_on_any_free_port(tiny_model):
    with Core.real(tiny_model, "tcp://127.0.0.1:0") as core:
        assert answers(core.address)
        assert "already in use" in refused(tiny_model, core.address)


def test_a_file_at_the_address_is_left_alone(tiny_model, runtime_folder):
    notes = runtime_folder / "notes.txt"
    notes.write_text("precious")
    assert "not a socket" in refused(tiny_model, f"ipc://{notes}")
    assert notes.read_text() == "precious"


def test_a_killed_cores_address_can_be_used_again(new_address):
    address = new_address()
    for _ in range(2):
        with Core.fake(address):
            assert answers(address)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_core_cleanly_and_its_clients_learn_why(runtime_folder, number):
    path = runtime_folder / f"signal{number}.sock"
    with Core.fake(f"ipc://{path}") as core, LLM.connect(core.address, recovery_timeout=0) as llm:
        stream = llm.stream([PAUSE], SamplingParams(max_tokens=None))
        next(stream)
        core.send_signal(number)
        with pytest.raises(EngineDeadError, match="told to stop"):
            list(stream)
        assert core.wait(PATIENCE) == 0
    assert list(runtime_folder.glob(f"{path.name}*")) == []


def test_a_step_that_never_ends_kills_the_core_and_shows_where(new_address):
    with Core.fake(new_address(), stderr=subprocess.PIPE, step_timeout=0.5) as core:
        with LLM.connect(core.address, recovery_timeout=0) as llm, pytest.raises(EngineDeadError):
            llm.generate([HANG], use_tqdm=False)
        assert "fake_core.py" in core.stderr.read()


def test_an_idle_core_sleeps_and_its_watchdog_with_it(tiny_model, new_address):
    with Core.real(tiny_model, new_address(), "--step-timeout", "1") as core:
        assert answers(core.address)
        wait_until(lambda: uses_no_cpu(core, 2))


def test_a_core_that_is_told_to_stop_waits_for_no_stuck_thread(new_address):
    program = (
        "import runpy, threading; threading.Thread(target=threading.Event().wait).start(); "
        "runpy.run_module('tests.fake_core', run_name='__main__')"
    )
    with Core([sys.executable, "-c", program, new_address()]) as core:
        core.terminate()
        assert core.wait(PATIENCE) == 0


def test_an_idle_core_sleeps_again_after_a_signal_that_other_code_handles(new_address):
    program = (
        "import runpy, signal; signal.signal(signal.SIGUSR1, lambda *_: print(flush=True)); "
        "runpy.run_module('tests.fake_core', run_name='__main__')"
    )
    with Core([sys.executable, "-c", program, new_address()]) as core:
        assert answers(core.address)
        core.send_signal(signal.SIGUSR1)
        assert core.stdout.readline() == "\n"
        wait_until(lambda: uses_no_cpu(core, 0.3))
