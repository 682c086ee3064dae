"""`make test-ray`: the Ray tests on real Ray, in a network namespace that has loopback alone.

Left to itself, Ray asks cloud metadata services where it is, reports its usage, and finds its own
address by way of a public one. All that is switched off here before Ray is imported, by means that
were checked against one release, so no other is started.
"""

import fcntl
import glob
import importlib.metadata
import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

CHECKED_RELEASE = "2.61.0"
VARIABLE = "ENGINE_CORE_TEST_REAL_RAY"

SWITCHES = {
    VARIABLE: "1",
    "RAY_USAGE_STATS_ENABLED": "0",  # which also turns off Ray Data's
    "RAY_USAGE_STATS_REPORT_URL": "none",  # which is not a URL that anything can be sent to
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: take loopback as one's own address
    "AWS_EC2_METADATA_DISABLED": "true",  # for the S3 client in pyarrow
    "HF_HUB_OFFLINE": "1",
}
LAUNCHER_FILE = "ray_bootstrap_config.yaml"
"""In the home folder. Without it Ray asks three metadata services, even with statistics off."""


def check_machine():
    if (names := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        sys.exit(f"Ray is not started beside the interfaces {names}. Use `make test-ray`.")
    if glob.glob("/dev/accel*") or glob.glob("/dev/vfio/[0-9]*"):
        sys.exit("This machine may have a TPU, about which Ray would ask a metadata service.")
    found = next((each.version for each in importlib.metadata.distributions(name="ray")), None)
    if found != CHECKED_RELEASE:
        sys.exit(f"These tests need ray[data]=={CHECKED_RELEASE}, but found {found}.")


def num_unroutable():
    """How often something in this namespace has tried an address that it has no route to."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().split("\n")[:2])
    return int(counts[names.index("OutNoRoutes")])


def main():
    check_machine()
    with socket.socket() as control:
        control.connect_ex(("127.0.0.1", 1))  # loopback is still down, so this tries the counter
        if (before := num_unroutable()) == 0:
            sys.exit("The namespace is not a new one, or does not count unroutable connections.")
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        Path(home, LAUNCHER_FILE).write_text("provider: {type: local}\n")
        kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
        environment = kept | SWITCHES | {"HOME": home, "RAY_TMPDIR": home}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        tests = sorted(Path(__file__).parents[2].rglob("test_ray*.py"))
        status = subprocess.call(
            [sys.executable, "-m", "pytest", *tests, *sys.argv[1:]], env=environment
        )
    print(f"Attempts to reach beyond loopback: {num_unroutable() - before}")
    sys.exit(status or num_unroutable() > before)


class RealCluster:
    """Its first node is the head."""

    def __init__(self, resources):
        check_machine()
        assert SWITCHES.items() <= os.environ.items() and (Path.home() / LAUNCHER_FILE).is_file()
        self._nodes, self.address = {}, None
        for host, has in resources.items():
            self.add_node(host, has["CPU"])

    def add_node(self, host, cpus):
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        params = RayParams(
            node_ip_address=host,
            gcs_address=self.address,
            num_cpus=cpus,
            num_gpus=0,
            object_store_memory=100 * 2**20,
            include_dashboard=False,
            no_monitor=True,
            min_worker_port=0,
            max_worker_port=0,
            dashboard_agent_listen_port=0,
        )
        # Any other head reports to Ray's makers that usage statistics are off.
        head = self.address is None
        self._nodes[host] = Node(params, head=head, ray_init_cluster=head)
        self.address = self.address or self._nodes[host].gcs_address

    def kill_node(self, host):
        """Every process at once, as when a machine is lost."""
        node = self._nodes.pop(host)
        roots = [psutil.Process(each.process.pid) for [each] in node.all_processes.values()]
        for process in [each for root in roots for each in (root, *root.children(recursive=True))]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.kill_all_processes(check_alive=False, wait=True)

    def cpus_in_use(self):
        import ray

        if not ray.is_initialized():
            ray.init(address=self.address)
        return ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)

    def close(self):
        import ray

        ray.shutdown()
        for host in reversed(list(self._nodes)):
            self.kill_node(host)


if __name__ == "__main__":
    main()
