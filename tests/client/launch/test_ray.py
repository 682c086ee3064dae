"""`data_parallel_backend="ray"`, with real cores. `make test-ray` runs these on real Ray."""

import os
import sys

import pytest

from engine_core import LLM, ConfigError, EngineDeadError, LLMEngine, SamplingParams
from engine_core.client.launch import ray as supervisor
from engine_core.client.launch.ray import plan_resources
from engine_core.proto.config import make_config
from tests.client.launch import real_ray
from tests.client.launch.ray_stand_in import NODES, StandIn, listener
from tests.frontend.http.servers import Server, on_core
from tests.frontend.http.test_workers import frozen, is_gone, workers
from tests.processes import ROOT, wait_until

HEAD, OTHER = NODES
ON_RAY = {"data_parallel_backend": "ray", "threads": 1}
PARAMS = SamplingParams(max_tokens=200, ignore_eos=True, seed=3, logprobs=1)


def host(address):
    return address.removeprefix("tcp://").partition(":")[0]


def ready_hosts(engine):
    return [host(core.address) for core in engine.get_cores() if core.state == "ready"]


def run_all(engine, ranks, midway=lambda: None):
    """`midway` is called once a request on the last of the ranks has some of its tokens."""
    names = [str(index) for index in range(3 * len(ranks))]
    for name, rank in zip(names, ranks * 3, strict=True):
        engine.add_request(name, "hello " * int(name) + "!", PARAMS, data_parallel_rank=rank)
    finals = {}
    while names[len(ranks) - 1] not in finals:
        finals |= {output.request_id: output.outputs for output in engine.step()}
    midway()
    while engine.has_unfinished_requests():
        finals |= {output.request_id: output.outputs for output in engine.step()}
    return finals


def test_killing_a_node_loses_no_request_and_its_core_moves(ray_cluster, tiny_model, tiny_core):
    with LLMEngine.connect(tiny_core.address) as engine:
        undisturbed = run_all(engine, [0, 0])
    with LLMEngine(tiny_model, data_parallel_size=2, max_num_seqs=1, **ON_RAY) as engine:
        before = ready_hosts(engine)
        assert sorted(before) == [HEAD, OTHER]
        ranks = [before.index(HEAD), before.index(OTHER)]
        assert run_all(engine, ranks, lambda: ray_cluster.kill_node(OTHER)) == undisturbed
        wait_until(lambda: ready_hosts(engine) == [HEAD, HEAD])
        assert run_all(engine, ranks) == undisturbed
        processes = [listener(core.address) for core in engine.get_cores()]
    wait_until(lambda: all(map(is_gone, processes)) and ray_cluster.cpus_in_use() == 0)


def test_a_core_admits_only_its_launcher_and_is_replaced_if_it_freezes(
    ray_cluster, tiny_model, monkeypatch
):
    monkeypatch.chdir(tiny_model.parent)
    monkeypatch.setenv("ENGINE_CORE_SECRET", "not the one that was made for the launch")
    with LLMEngine(tiny_model.name, recovery_timeout=60, **ON_RAY) as engine:
        [core] = engine.get_cores()
        with pytest.raises(EngineDeadError, match="another secret"):
            LLM.connect(core.address)
        expected = engine.generate("hello", PARAMS).outputs
        process = listener(core.address)
        process.suspend()
        assert engine.generate("hello", PARAMS).outputs == expected
        wait_until(lambda: is_gone(process))


def test_server_processes_follow_a_core_that_moves_and_it_ends_with_them(
    ray_cluster, tiny_model, tmp_path
):
    def core():
        [row] = server.get("/status").json["cores"]
        return row["state"] == "ready" and row["address"]

    environment = dict(os.environ)
    if isinstance(ray_cluster, StandIn):
        lines = [f"from {StandIn.__module__} import StandIn", f"StandIn({NODES}).install()"]
        (tmp_path / "sitecustomize.py").write_text("\n".join(lines))
        environment["PYTHONPATH"] = f"{tmp_path}:{ROOT}"
    flags = ["--model", tiny_model, "--data-parallel-backend", "ray", "--api-server-count", 2]
    with Server(*flags, env=environment) as server:
        first = core()
        listener(first).kill()
        for idle in workers(server):
            with frozen(idle):
                wait_until(lambda: core() not in (False, first))
                assert server.post("/v1/completions", {"prompt": "a"}, on_core(0)).status == 200
        process = listener(core())
        server.kill()
        wait_until(lambda: is_gone(process) and ray_cluster.cpus_in_use() == 0)


def test_a_core_that_cannot_start_or_be_placed_says_why(ray_cluster, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match=r"config\.json"):
        LLM(tmp_path, **ON_RAY)
    monkeypatch.setattr(supervisor, "PLACEMENT_SECONDS", 0.2)
    with pytest.raises(ConfigError, match="no node with 3 CPUs to spare"):
        LLM(tmp_path, **ON_RAY | {"threads": 3})
    wait_until(lambda: ray_cluster.cpus_in_use() == 0)


@pytest.mark.parametrize(
    ("ray", "advice"), [(None, "with its `ray` extra"), (StandIn({}), "ray start --head")]
)
def test_without_ray_or_a_cluster_the_error_says_what_to_do(monkeypatch, ray, advice):
    monkeypatch.setitem(sys.modules, "ray", ray)
    with pytest.raises(ConfigError, match=advice):
        LLM("any", **ON_RAY)


CPU_NODES = [{"CPU": 16.0}, {"CPU": 8.0}, {"memory": 1.0}]
GPU_NODES = [{"CPU": 4.0}, {"CPU": 64.0, "GPU": 8.0}]


@pytest.mark.parametrize(
    ("nodes", "size", "options", "claim"),
    [
        (CPU_NODES, 1, {}, (16, 0)),
        (CPU_NODES, 3, {}, (8, 0)),
        (CPU_NODES, 4, {}, (5, 0)),
        (CPU_NODES, 99, {}, (1, 0)),
        (CPU_NODES, 2, {"threads": 3}, (3, 0)),
        (CPU_NODES, 2, {"device": "cuda"}, (1, 1)),
        (GPU_NODES, 2, {}, (8, 1)),
        (GPU_NODES, 2, {"device": "cpu"}, (32, 0)),
        (GPU_NODES, 2, {"backend": "cpu"}, (32, 0)),
    ],
)
def test_a_core_claims_its_share_of_the_cpus_and_a_gpu_if_there_are_any(
    nodes, size, options, claim
):
    assert plan_resources(make_config(model="any", **options), size, nodes) == claim


@pytest.mark.parametrize(("ranks", "words"), [(1, "8 CPUs and a GPU"), (2, "16 CPUs and 2 GPUs")])
def test_a_claim_counts_its_gpus(ranks, words):
    config = make_config(model="any", tensor_parallel_size=ranks)
    assert str(plan_resources(config, 2, GPU_NODES)) == words


def test_a_gpu_cannot_be_named():
    with pytest.raises(ConfigError, match="Ray picks each core's GPU"):
        plan_resources(make_config(model="any", device="cuda:1"), 1, GPU_NODES)


def test_real_ray_is_not_started_beside_a_network(monkeypatch):
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "ray._private.node", None)
    with pytest.raises(SystemExit, match="eth0"):
        real_ray.RealCluster(NODES)
