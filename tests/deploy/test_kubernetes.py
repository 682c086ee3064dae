"""The manifests' own command lines and probes, as local processes, through a rolling update.

A pod is a process on a loopback address of its own. Only the hosts, the ports, the model, the
secret's folder and one delay are changed.
"""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.frontend.http.servers import parse_events
from tests.processes import COMMAND, PATIENCE, REAL_MODEL, ROOT, wait_until
from tests.resolver import Resolver, free_port

BODY = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "seed": 1, "stream": True}


def manifest(role):
    text = (ROOT / f"deploy/kubernetes/{role}.yaml").read_text()
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


def pod_spec(role):
    return manifest(role)["Deployment"]["spec"]["template"]["spec"]


def mounts(role):
    [container] = pod_spec(role)["containers"]
    return {each["name"]: each["mountPath"] for each in container["volumeMounts"]}


class Pod(subprocess.Popen):
    def __init__(self, role, host, changes, environment):
        self.host = host
        [self.container] = pod_spec(role)["containers"]
        changes = {"0.0.0.0": host} | changes
        self.ports = {
            each["name"]: int(changes[str(each["containerPort"])])
            for each in self.container["ports"]
        }
        words = [changed(word, changes) for word in self.container["args"]]
        super().__init__([COMMAND, *words], env=environment, stdout=subprocess.DEVNULL)

    def get(self, port, path):
        connection = http.client.HTTPConnection(self.host, self.ports[port], PATIENCE)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()
        return None, b""

    def probe(self, kind):
        return self.get(**self.container[f"{kind}Probe"]["httpGet"])[0]

    def cores(self):
        rows = json.loads(self.get("http", "/status")[1])["cores"]
        return [row["address"][6:].partition(":")[0] for row in rows if row["state"] == "ready"]

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)


def changed(word, changes):
    """Each part of the word is changed at most once."""
    for old, new in changes.items():
        if old in word:
            return new.join(changed(part, changes) for part in word.split(old))
    return word


class Client:
    """It keeps its connection for as long as it is allowed to, and never tries anything twice."""

    def __init__(self, endpoint):
        self.endpoint = endpoint  # where the service sends a new connection
        self.answers = []
        self.stopping = threading.Event()

    def run(self):
        while not self.stopping.is_set():
            pod, closing = self.endpoint, False
            connection = http.client.HTTPConnection(pod.host, pod.ports["http"], PATIENCE)
            with contextlib.closing(connection):
                while not (closing or self.stopping.is_set()):
                    connection.request("POST", "/v1/completions", json.dumps(BODY))
                    response = connection.getresponse()
                    events, closing = parse_events(response.read()), response.will_close
                    self.answers.append((pod, "".join(e["choices"][0]["text"] for e in events)))

    def await_answers(self, running):
        wanted = len(self.answers) + 2
        wait_until(lambda: running.done() or len(self.answers) >= wanted)


@pytest.fixture
def names(tmp_path):
    resolver = Resolver(tmp_path, manifest("cores")["Service"]["metadata"]["name"])
    resolver.answer([])
    return resolver


@pytest.fixture
def start(tiny_model, tmp_path, names):
    (tmp_path / "secret").write_text("made for this test alone\n")
    with socket.create_server(("127.0.0.1", 0)) as held:  # so that the two differ
        engine, probes = held.getsockname()[1], free_port()
    changes = {"5555": str(engine), "5556": str(probes), "8000": str(probes)}
    changes |= {REAL_MODEL: str(tiny_model), mounts("cores")["secret"]: str(tmp_path)}
    changes["--shutdown-delay=15"] = "--shutdown-delay=600"  # a second signal ends it
    environment = names.environment()
    with contextlib.ExitStack() as pods:
        yield lambda role, host: pods.enter_context(Pod(role, host, changes, environment))


def test_a_rolling_update_of_cores_and_then_frontends_loses_no_request(start, names):
    def start_core(host):
        core = start("cores", host)
        wait_until(lambda: core.probe("liveness") == 200 and core.probe("readiness") == 200)
        return core

    old_frontend = start("frontends", "127.0.1.1")
    old_core = start_core("127.0.2.1")
    assert old_frontend.probe("startup") is None and old_frontend.poll() is None
    names.answer([old_core.host])
    new_frontend = start("frontends", "127.0.1.2")
    new_core = start_core("127.0.2.2")
    for frontend in (old_frontend, new_frontend):
        wait_until(lambda pod=frontend: pod.probe("startup") == 200)
        assert frontend.probe("readiness") == frontend.probe("liveness") == 200

    client = Client(old_frontend)
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as finally_:
        running = threads.submit(client.run)
        finally_.callback(client.stopping.set)
        client.await_answers(running)
        names.answer([new_core.host])
        # The core's preStop hook gives the frontends the time for this.
        wait_until(lambda: old_frontend.cores() == new_frontend.cores() == [new_core.host])
        old_core.terminate()
        client.await_answers(running)

        client.endpoint = new_frontend
        old_frontend.terminate()
        wait_until(lambda: running.done() or client.answers[-1][0] is new_frontend)
        old_frontend.terminate()
        client.await_answers(running)
    running.result()
    assert len({text for _, text in client.answers}) == 1
    assert old_core.wait(PATIENCE) == old_frontend.wait(PATIENCE) == 0


def test_a_frontend_that_has_found_no_core_stops_when_it_is_told_to(start, capfd):
    frontend = start("frontends", "127.0.1.1")
    wait_until(lambda: "has no IPv4 address" in capfd.readouterr().err)
    frontend.terminate()
    assert frontend.wait(PATIENCE) == 128 + signal.SIGINT  # by its own handler, as pid 1 must


@pytest.mark.parametrize("role", ["cores", "frontends"])
def test_a_manifests_parts_agree(role):
    parts, spec = manifest(role), pod_spec(role)
    labels = parts["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert parts["Service"]["spec"]["selector"] == labels
    assert parts["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    [container], [port] = spec["containers"], parts["Service"]["spec"]["ports"]
    assert {"name": port["name"], "containerPort": port["port"]} in container["ports"]
    waits = [word.partition("=")[2] for word in container["args"] if "--shutdown-" in word]
    if hooks := container.get("lifecycle"):
        waits.append(hooks["preStop"]["exec"]["command"][1])
    assert 0 < sum(map(int, waits)) < spec["terminationGracePeriodSeconds"]


def test_a_core_has_shared_memory_for_nccl():
    [volume] = [each for each in pod_spec("cores")["volumes"] if each.get("emptyDir")]
    assert volume["emptyDir"]["medium"] == "Memory"
    assert mounts("cores")[volume["name"]] == "/dev/shm"


@pytest.mark.skipif(sys.platform != "linux", reason="the image is Linux")
def test_the_image_finds_a_driver_that_is_mounted_as_on_gke(tmp_path):
    """`tmp_path` stands for the container's root."""
    (folder := tmp_path / "usr/local/nvidia/lib64").mkdir(parents=True)
    driver = "int cuInit(int f) { return 0; } int cuDeviceGetCount(int *n) { *n = 37; return 0; }"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(build, input=driver, text=True, check=True)
    [path] = re.findall(r"\bLD_LIBRARY_PATH=(\S+)", (ROOT / "deploy/Dockerfile").read_text())
    rooted = {"LD_LIBRARY_PATH": ":".join(f"{tmp_path}{each}" for each in path.split(":"))}
    code = "from engine_core.backends.select import count_gpus; print(count_gpus())"
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ | rooted) == b"37\n"
