"""A real `engine-core serve`, and the few ways in which the tests talk to it."""

import contextlib
import http.client
import json
import socket
import subprocess
import tempfile
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import COMMAND, PATIENCE

SLOW = "<|pause|>"
"""In a prompt for the fake core: each step takes a while, so a long answer outlasts its test."""

ENDLESS = {"prompt": SLOW, "max_tokens": 4000}


def say(text):
    """A prompt that the fake core answers with `text`."""
    return f"<|say|>{text}<|say|>"


def on_core(rank):
    return {"X-data-parallel-rank": str(rank)}


def ask(text):
    return [{"role": "user", "content": text}]


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    raw: bytes

    @property
    def json(self):
        return strict_json(self.raw)

    @property
    def error(self):
        assert self.json["error"].keys() == {"message", "type", "param", "code"}
        return self.json["error"]

    @property
    def events(self):
        return parse_events(self.raw)


def strict_json(raw):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(raw.decode(), parse_constant=refuse)


def parse_events(raw):
    *events, done, nothing = (each for each in raw.split(b"\n\n") if each != b": keep-alive")
    assert (done, nothing) == (b"data: [DONE]", b"")
    assert all(event.startswith(b"data: {") and b"\n" not in event for event in events)
    return [strict_json(event[6:]) for event in events]


def request_bytes(path, body):
    payload = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(payload)}\r\n\r\n"
    return head.encode() + payload


class Server(subprocess.Popen):
    """Leaving the `with` block ends it, and fails if it logged a traceback."""

    def __init__(self, *flags, program=(COMMAND,), **options):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*program, "serve", "--port", "0", *map(str, flags)]
        super().__init__(command, stdout=subprocess.PIPE, stderr=self._log, text=True, **options)
        line = self.stdout.readline()
        assert line.startswith("Serving "), self.log
        self.model, _, self.url = line.removeprefix("Serving ").strip().rpartition(" on ")
        self.port = int(self.url.rpartition(":")[2])
        self.sdk = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self._clients = [self.sdk]

    @classmethod
    def on(cls, core, *flags, **options):
        return cls("--connect", core.address, *flags, **options)

    @cached_property
    def anthropic(self):
        from anthropic import Anthropic  # a slow import, which few tests need

        strict = {"_strict_response_validation": True}
        self._clients.append(Anthropic(base_url=self.url, api_key="none", max_retries=0, **strict))
        return self._clients[-1]

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE))

    def socket(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def request(self, method, path, body=None, headers=None):
        with self.connection() as connection:
            payload = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, payload, headers or {})
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, headers=headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def complete(self, **body):
        return self.post("/v1/completions", body)

    def chat(self, **body):
        return self.post("/v1/chat/completions", body)

    @contextlib.contextmanager
    def stream(self, headers=None, **body):
        """The response to a streamed completion, once it has begun. Leaving hangs up."""
        with self.connection() as connection:
            payload = json.dumps(body | {"stream": True})
            connection.request("POST", "/v1/completions", payload, headers or {})
            with connection.getresponse() as response:
                assert response.status == 200
                yield response

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").raw.decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        [value] = [
            sample.value
            for sample in self.samples()
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        return value

    def __exit__(self, *exception):
        for client in self._clients:
            client.close()
        self.kill()
        super().__exit__(*exception)
        with self._log:
            assert "Traceback" not in self.log, self.log
