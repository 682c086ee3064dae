"""Measures one HTTP frontend over a model that costs nothing.

    python -m scripts.bench.frontend speed     tokens a second over many streams
    python -m scripts.bench.frontend memory    resident memory over many short requests

It starts a real core around a runner that only counts, a real `engine-core serve`, and the clients.
All three share this machine, so the server's CPU time is reported beside the rate.
"""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httptools
import msgspec
import psutil
import uvloop
from huggingface_hub import snapshot_download

from engine_core.core.engine import EngineCore
from engine_core.core.loop import run_core
from engine_core.models.text_files import read_model_files
from engine_core.proto.config import EngineConfig, resolve_defaults
from engine_core.proto.model_files import MODEL_FILE_NAMES
from engine_core.scheduling.plan import ChunkResult
from engine_core.tools.simulation.profile import CoreProfile
from engine_core.tools.simulation.virtual_core import VirtualRunner, weightless_parts
from scripts.harness import COMMAND, SMOLLM2_135M, new_parser, positive

VOCAB_SIZE = 49152
PROFILE = CoreProfile(block_size=16, kv_cache_tokens=2**20, max_model_len=2048)


class FreeRunner(VirtualRunner):
    """A runner that makes up tokens. Its steps end at least `pace` seconds apart."""

    def __init__(self, pace: float) -> None:
        super().__init__(lambda _: 0)
        self._pace, self._next_step = pace, 0.0
        self._tokens = itertools.cycle(range(1000, 31000))

    def result(self) -> list[ChunkResult]:
        time.sleep(max(0, self._next_step - time.monotonic()))
        self._next_step = time.monotonic() + self._pace
        chunks = self._plans.popleft().chunks
        return [ChunkResult([next(self._tokens)] if each.samples else []) for each in chunks]


def free_engine(config: EngineConfig, pace: float) -> EngineCore:
    scheduler, info = weightless_parts(PROFILE, resolve_defaults(config, gpu=False))
    info = msgspec.structs.replace(info, boot_id="free", vocab_size=VOCAB_SIZE)
    return EngineCore(info, scheduler, FreeRunner(pace), read_model_files(Path(config.model)))


@contextlib.contextmanager
def running_server(max_num_seqs: int, pace: float) -> Iterator[tuple[int, psutil.Process]]:
    """Start a core and a server, and yield the server's port and process."""
    model = snapshot_download(SMOLLM2_135M, allow_patterns=list(MODEL_FILE_NAMES))
    config = EngineConfig(model=model, max_num_seqs=max_num_seqs, max_num_batched_tokens=2048)
    with contextlib.ExitStack() as stack:
        address = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory(dir='/tmp'))}/core"
        core = multiprocessing.get_context("fork").Process(
            target=run_core,
            args=(config, address, lambda _: free_engine(config, pace), lambda _: None),
        )
        core.start()
        stack.callback(core.kill)
        command = [COMMAND, "serve", "--port", "0", "--connect", address]
        server = subprocess.Popen(command, stdout=subprocess.PIPE)
        stack.enter_context(server)
        stack.callback(server.kill)
        assert server.stdout
        yield int(server.stdout.readline().rpartition(b":")[2]), psutil.Process(server.pid)


@dataclass
class Load:
    requests_left: int
    max_tokens: int
    mixed: bool  # both routes, streamed and not, or else only streamed chat
    tokens: int = 0
    events: int = 0

    def next_request(self) -> bytes:
        self.requests_left -= 1
        text = f"Tell me about the number {random.random()}."
        chat, stream = (not self.mixed or random.random() < 0.5 for _ in range(2))
        body = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        options = {"stream": stream, "stream_options": {"include_usage": True}}
        payload = json.dumps({**body, **options, "max_tokens": self.max_tokens}).encode()
        path = b"/v1/chat/completions" if chat else b"/v1/completions"
        return b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (path, len(payload), payload)

    def check_answer(self, body: bytes) -> None:
        """Tokens are counted as the server reports them, once their answer has arrived whole."""
        *events, last = body.removesuffix(b"\n\ndata: [DONE]\n\n").split(b"\n\n")
        count = json.loads(last.removeprefix(b"data: "))["usage"]["completion_tokens"]
        if count != self.max_tokens:
            raise RuntimeError(f"Asked for {self.max_tokens} tokens, and got {count}.")
        self.tokens += count
        self.events += len(events[1:])  # the first event has only the role


class Client(asyncio.Protocol):
    """One connection, which sends its next request when the last has been answered."""

    def __init__(self, load: Load) -> None:
        self.done = asyncio.get_running_loop().create_future()
        self._load = load
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()

    def start(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._send_next()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self.done.set_result(error)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._load.check_answer(bytes(self._body))
        self._body.clear()
        self._send_next()

    def _send_next(self) -> None:
        if self._load.requests_left:
            self._transport.write(self._load.next_request())
        else:
            self._transport.close()


async def drive(port: int, connections: int, load: Load) -> None:
    expected = load.requests_left * load.max_tokens
    clients = []
    for _ in range(connections):
        connecting = asyncio.get_running_loop().create_connection
        transport, client = await connecting(lambda: Client(load), "127.0.0.1", port)
        client.start(transport)
        clients.append(client.done)
    errors = [error for error in await asyncio.gather(*clients) if error]
    if load.tokens != expected:
        sys.exit(f"Only {load.tokens} of {expected} tokens arrived: {errors[:1]}")


def speed(port: int, server: psutil.Process, connections: int) -> None:
    for _ in range(3):
        load = Load(4 * connections, max_tokens=256, mixed=False)
        started, cpu_before = time.perf_counter(), sum(server.cpu_times()[:2])
        uvloop.run(drive(port, connections, load))
        seconds, cpu = time.perf_counter() - started, sum(server.cpu_times()[:2]) - cpu_before
        print(
            f"{load.tokens / seconds:,.0f} tokens/s in {load.events / seconds:,.0f} events/s; "
            f"the server used {cpu / seconds:.0%} CPU, {1e6 * cpu / load.tokens:.1f} µs a token"
        )


def memory(port: int, server: psutil.Process, connections: int) -> None:
    for done in range(5000, 50_001, 5000):
        uvloop.run(drive(port, connections, Load(5000, max_tokens=8, mixed=True)))
        print(f"{done:6} requests: {server.memory_info().rss / 2**20:.1f} MiB", flush=True)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("--connections", type=positive, default=256)
    parser.add_argument(
        "--step-ms",
        type=float,
        default=0,
        help="pace the core; unpaced, it runs ahead and several tokens share an event",
    )
    args = parser.parse_args()
    with running_server(args.connections, args.step_ms / 1000) as (port, server):
        (speed if args.measure == "speed" else memory)(port, server, args.connections)


if __name__ == "__main__":
    main()
