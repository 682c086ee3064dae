"""A launched core lives exactly as long as its launcher wants it."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from engine_core import LLM, ConfigError, EngineDeadError, LLMEngine, SamplingParams
from tests.processes import PATIENCE, wait_until


def cores_of(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if alive(child) and "engine_core.core" in child.cmdline()]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def script(tmp_path, body, model, **options):
    """Run a script that has no `if __name__ == "__main__"` guard."""
    path = tmp_path / "script.py"
    header = f"import os, sys\nfrom engine_core import *\nMODEL = {str(model)!r}\n"
    path.write_text(header + textwrap.dedent(body))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, path], text=True, **pipes, **options)


def test_an_unguarded_script_runs_once_and_leaves_nothing(tmp_path, tiny_model, own_sockets):
    long_tmpdir = tmp_path / ("t" * 120)
    long_tmpdir.mkdir()
    body = """
        print("ran")
        llm = LLM(MODEL)
        print(llm.generate("hello", use_tqdm=False)[0].finished)
    """
    env = os.environ | {"TMPDIR": str(long_tmpdir)}
    with script(tmp_path, body, tiny_model, env=env, stderr=subprocess.PIPE) as launcher:
        assert launcher.communicate(timeout=PATIENCE) == ("ran\nTrue\n", "")
    assert [*own_sockets.iterdir(), *long_tmpdir.iterdir()] == []


@pytest.mark.parametrize("state", ["idle", "streaming"])
def test_a_killed_launchers_core_exits(tmp_path, tiny_model, own_sockets, state):
    body = f"""
        llm = LLM(MODEL)
        params = SamplingParams(n=500, max_tokens=None, ignore_eos=True)
        if {state == "streaming"}:
            stream = llm.stream("hello", params)
            next(stream)
        print("ready", flush=True)
        input()
    """
    with script(tmp_path, body, tiny_model) as launcher:
        assert launcher.stdout.readline() == "ready\n"
        [core] = cores_of(launcher.pid)
        launcher.kill()
    wait_until(lambda: not alive(core))
    assert list(own_sockets.iterdir()) == []


def test_a_core_exits_with_its_launcher_even_while_loading(tmp_path, own_sockets):
    # Stand in for a slow load by wrapping it in the launched interpreter.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, threading\n"
        "if 'engine_core.core' in sys.orig_argv:\n"
        "    from engine_core.core import assembly\n"
        "    assembly.assemble_engine = lambda *_, **__: threading.Event().wait()\n"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    with script(tmp_path, "LLM(MODEL)", "any", env=env) as launcher:
        wait_until(lambda: list(own_sockets.glob("*.sock")))
        [core] = cores_of(launcher.pid)
        launcher.kill()
    wait_until(lambda: not alive(core))
    assert list(own_sockets.iterdir()) == []


def test_ctrl_c_aborts_the_request_and_spares_the_engine(tmp_path, tiny_model):
    body = """
        class Once:
            def record(self, load, stats):
                if not hasattr(self, "load"):
                    os.killpg(0, 2)  # what a terminal does
                self.load = load

        llm = LLM(MODEL, stat_logger=(logger := Once()))
        try:
            llm.generate("hello", SamplingParams(n=500, max_tokens=None, ignore_eos=True))
        except KeyboardInterrupt:
            logger.load = None
            finished = llm.generate("hello")[0].finished
            print(finished, logger.load.num_running_reqs + logger.load.num_waiting_reqs)
    """
    with script(tmp_path, body, tiny_model, start_new_session=True) as launcher:
        assert launcher.communicate(timeout=PATIENCE)[0] == "True 0\n"


def test_a_forked_child_that_exits_leaves_its_parents_core_alone(tmp_path, tiny_model):
    body = """
        llm = LLM(MODEL)
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(llm.generate("hello")[0].finished)
    """
    with script(tmp_path, body, tiny_model) as launcher:
        assert launcher.communicate(timeout=PATIENCE)[0] == "True\n"


def test_twenty_starts_and_stops_leave_nothing(tiny_model, own_sockets):
    def resources():
        me = psutil.Process()
        return me.num_fds(), me.children()

    LLM(tiny_model).close()
    gc.collect()
    before = resources()
    for _ in range(20):
        with LLM(tiny_model) as llm:
            assert llm.generate("hello", use_tqdm=False)[0].finished
    assert resources() == before
    assert list(own_sockets.iterdir()) == []


def test_a_frontend_that_is_dropped_takes_its_core_along(tiny_model):
    engine = LLMEngine(tiny_model)
    engine.add_request("unfinished", "hello")
    [core] = cores_of()
    del engine
    assert not alive(core)


def test_a_core_that_cannot_restart_backs_off_and_its_waiters_learn_why(
    tiny_model, tmp_path, own_sockets, caplog
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with LLM(folder, recovery_timeout=6) as llm:
        stream = llm.stream("hello", SamplingParams(n=500, max_tokens=None, ignore_eos=True))
        next(stream)
        (folder / "config.json").unlink()
        cores_of()[0].send_signal(signal.SIGKILL)
        with pytest.raises(EngineDeadError, match=r"within 6 s.*did not start again.*config\.json"):
            list(stream)
    assert "Restarting a core in 0.1 s: it was killed by SIGKILL" in caplog.text
    assert "Restarting a core in 0.2 s" in caplog.text
    assert list(own_sockets.iterdir()) == []


def test_a_core_that_cannot_load_gives_the_cause(tiny_model, tmp_path, own_sockets):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match=r"model\.safetensors"):
        LLM(broken)
    assert cores_of() == []
    assert list(own_sockets.iterdir()) == []


@pytest.mark.parametrize(
    "options",
    [{"max_num_seqs": 0}, {"dtype": "int3"}, {"swap_spice": 4}, {"step_timeout": float("nan")}],
)
def test_a_bad_option_is_named_before_anything_starts(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        LLM("any", **options)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has NUMA nodes")
def test_each_core_keeps_to_its_numa_node_through_a_restart(tiny_model, tmp_path, monkeypatch):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("it needs two processors")
    for number, cpu in enumerate(cpus):
        (node := tmp_path / f"sys/devices/system/node/node{number}").mkdir(parents=True)
        (node / "cpulist").write_text(f"{cpu}\n")
        (node / "meminfo").write_text(f"Node {number} MemTotal: 1000000 kB\n")
    (tmp_path / "sitecustomize.py").write_text(
        f"from engine_core.backends import host\nhost.ROOT /= {str(tmp_path)!r}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    with LLMEngine(tiny_model, data_parallel_size=2) as engine:
        first, lost = (core.pid for core in engine.get_cores())
        assert [psutil.Process(pid).cpu_affinity() for pid in (first, lost)] == [cpus[:1], cpus[1:]]
        os.kill(lost, signal.SIGKILL)

        def restarted():
            core = engine.get_cores()[1]
            return core.state == "ready" and core.pid not in (None, lost) and core.pid

        # The pid may change before the client has seen the loss, and so before the core is placed.
        pid = wait_until(restarted)
        wait_until(lambda: psutil.Process(pid).cpu_affinity() == cpus[1:])
