"""A resolver that a test controls, in this process or in others. It asks the system's only about
numeric addresses, so no look-up leaves the machine."""

import json
import os
import socket
import threading
import time
from pathlib import Path

from tests.processes import ROOT, wait_until

_real = socket.getaddrinfo


class Resolver:
    """It knows one name. Its answer is a list of hosts, "fail" or "hang"."""

    def __init__(self, folder, name):
        self.folder, self.name = Path(folder), name
        self.num_look_ups = 0
        self.hanging = threading.Event()

    def answer(self, answer):
        (self.folder / "next.json").write_text(json.dumps(answer))
        (self.folder / "next.json").replace(self.folder / "answer.json")

    def await_look_ups(self):
        """Until the present answer has been acted on."""
        wanted = self.num_look_ups + 2
        wait_until(lambda: self.num_look_ups >= wanted)

    def getaddrinfo(self, host, port, family=0, type=0, proto=0, flags=0):
        hosts = [host]
        if host == self.name:
            self.num_look_ups += 1
            while (hosts := json.loads((self.folder / "answer.json").read_text())) == "hang":
                self.hanging.set()
                time.sleep(0.01)
        if hosts == "fail":
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        if not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        flags |= socket.AI_NUMERICHOST
        return [found for each in hosts for found in _real(each, port, family, type, proto, flags)]

    def environment(self):
        """With it, every Python process uses this resolver."""
        (self.folder / "sitecustomize.py").write_text(
            "import socket, engine_core.client.discovery as discovery\n"
            f"from {__name__} import Resolver\n"
            f"socket.getaddrinfo = Resolver({str(self.folder)!r}, {self.name!r}).getaddrinfo\n"
            "discovery.LOOK_UP_SECONDS = 0.05\n"
        )
        return os.environ | {"PYTHONPATH": f"{self.folder}:{ROOT}"}


def free_port():
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return trial.getsockname()[1]
