"""As much of Ray as the engine uses. Its actors are threads here, and their cores are real."""

import sys
import threading
from concurrent import futures
from contextlib import suppress
from types import SimpleNamespace

import psutil

NODES = {"127.0.0.1": {"CPU": 2}, "127.0.0.2": {"CPU": 2}}


class RayError(Exception):
    pass


class StandIn:
    """The `ray` module, and the controls that `RealCluster` has too."""

    exceptions = SimpleNamespace(RayError=RayError)

    def __init__(self, resources):
        self.resources = dict(resources)  # of the live nodes, by host
        self.actors = []
        self.changed = threading.Condition()
        self.here = threading.local()
        self.util = SimpleNamespace(get_node_ip_address=lambda: self.here.host)
        self._joined = False

    def install(self):
        sys.modules["ray"] = self

    def add_node(self, host, cpus):
        with self.changed:
            self.resources[host] = {"CPU": cpus}
            self.changed.notify_all()

    def kill_node(self, host):
        with self.changed:
            del self.resources[host]
        for actor in self.actors_on(host):
            actor.die()
            with suppress(AttributeError):
                actor.instance._process.kill()

    def cpus_in_use(self):
        return sum(actor.claim["CPU"] for host in self.resources for actor in self.actors_on(host))

    def actors_on(self, host):
        return [actor for actor in self.actors if actor.host == host and not actor.dead]

    def is_initialized(self):
        return self._joined

    def init(self, address):
        if not self.resources:
            raise ConnectionError("Could not find any running Ray instance.")
        self._joined = True

    def nodes(self):
        each = self.resources.items()
        return [{"NodeID": host, "Alive": True, "Resources": has} for host, has in each]

    def get_runtime_context(self):
        return SimpleNamespace(get_node_id=lambda: self.here.host)

    def remote(self, kind):
        def options(**chosen):
            return SimpleNamespace(remote=lambda: Actor(self, kind, **chosen))

        return SimpleNamespace(options=options)

    def wait(self, calls, timeout):
        return tuple(map(list, futures.wait(calls, timeout)))

    def get(self, call):
        return call.result()

    def kill(self, actor):
        actor.die()


class Actor:
    def __init__(self, ray, kind, num_cpus, num_gpus, scheduling_strategy, max_concurrency):
        self.ray, self.instance = ray, kind()
        self.claim = {"CPU": num_cpus, "GPU": num_gpus}
        self.host, self.dead = None, False
        self._spread = scheduling_strategy == "SPREAD"
        self._threads = futures.ThreadPoolExecutor(max_concurrency)
        ray.actors.append(self)

    def __getattr__(self, name):
        method = getattr(self.instance, name)
        return SimpleNamespace(remote=lambda *args: self._threads.submit(self._run, method, args))

    def die(self):
        """As when a process ends, its pipes close."""
        with self.ray.changed:
            self.dead = True
            self.ray.changed.notify_all()
        if process := getattr(self.instance, "_process", None):
            process.stdin.close()
            threading.Thread(target=process.wait, daemon=True).start()

    def _run(self, method, args):
        with self.ray.changed:
            self.ray.changed.wait_for(lambda: self.dead or self.host or self._find_room())
        self.ray.here.host = self.host
        result = None if self.dead else method(*args)
        if self.dead:
            raise RayError("The actor died.")
        return result

    def _find_room(self):
        def fits(host):
            claims = [self.claim, *(actor.claim for actor in self.ray.actors_on(host))]
            has = self.ray.resources[host]
            return all(
                sum(each[name] for each in claims) <= has.get(name, 0) for name in self.claim
            )

        hosts = list(filter(fits, self.ray.resources))
        if self._spread:
            hosts.sort(key=lambda host: len(self.ray.actors_on(host)))
        self.host = next(iter(hosts), None)
        return self.host


def listener(address):
    """The process, of those that this one started, that listens on a tcp address."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for each in process.net_connections("tcp4"):
                if (
                    each.status == "LISTEN"
                    and address == f"tcp://{each.laddr.ip}:{each.laddr.port}"
                ):
                    return process
    return None
