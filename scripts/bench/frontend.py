"""Measures one HTTP frontend over a model that costs nothing.

    python scripts/bench_frontend.py speed     tokens a second over many streams
    python scripts/bench_frontend.py memory    resident memory over many short requests

It starts a real core around a runner that only counts, a real `engine-core serve`, and the clients.
All three share this machine, so the server's CPU time is reported beside the rate.
"""

import argparse
import asyncio
import contextlib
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
import psutil
import uvloop
from huggingface_hub import snapshot_download

from engine_core.core.engine import EngineCore
from engine_core.core.loop import run_core
from engine_core.models.text_files import read_model_files
from engine_core.proto.config import EngineConfig, resolve_defaults
from engine_core.proto.messages import CoreInfo, EngineCoreRequest
from engine_core.proto.model_files import MODEL_FILE_NAMES
from engine_core.scheduling.plan import ChunkResult, Plan, SequenceKey
from engine_core.scheduling.scheduler import Scheduler

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 49152
BLOCK_SIZE, NUM_BLOCKS, CONTEXT = 16, 2**16, 2048


class FreeRunner:
    """Its steps start at least `step_seconds` apart."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds = step_seconds
        self._next_step = 0.0
        self._count = 0

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> None:
        pass

    def forget(self, key: SequenceKey) -> None:
        pass

    def submit(self, plan: Plan) -> None:
        self._plan = plan

    def result(self) -> list[ChunkResult]:
        time.sleep(max(0, self._next_step - time.monotonic()))
        self._next_step = time.monotonic() + self._step_seconds
        return [ChunkResult([self._token()] if each.samples else []) for each in self._plan.chunks]

    def _token(self) -> int:
        self._count += 1
        return 1000 + self._count % 30000


def free_engine(config: EngineConfig, step_seconds: float) -> EngineCore:
    config = resolve_defaults(config, gpu=False)
    info = CoreInfo(
        boot_id="free",
        model="free",
        fingerprint={},
        supported_tasks=("generate",),
        vocab_size=VOCAB_SIZE,
        eos_token_ids=(),
        max_model_len=CONTEXT,
        max_logprobs=config.max_logprobs,
        max_num_seqs=config.max_num_seqs,
        block_size=BLOCK_SIZE,
        num_blocks=NUM_BLOCKS,
        enable_prefix_caching=True,
        max_backlog_bytes=config.max_client_backlog_bytes,
    )
    scheduler = Scheduler(
        config,
        num_blocks=NUM_BLOCKS,
        block_size=BLOCK_SIZE,
        max_model_len=CONTEXT,
        eos_token_ids=frozenset(),
    )
    files = read_model_files(Path(config.model))
    return EngineCore(info, scheduler, FreeRunner(step_seconds), files)


@contextlib.contextmanager
def running_server(seats: int, step_seconds: float) -> Iterator[tuple[int, psutil.Process]]:
    """Its port and its process."""
    model = snapshot_download(TOKENIZER, allow_patterns=list(MODEL_FILE_NAMES))
    config = EngineConfig(model=model, max_num_seqs=seats, max_num_batched_tokens=CONTEXT)
    with contextlib.ExitStack() as stack:
        address = f"ipc://{stack.enter_context(tempfile.TemporaryDirectory(dir='/tmp'))}/core"
        core = multiprocessing.get_context("fork").Process(
            target=run_core,
            args=(config, address, lambda _: free_engine(config, step_seconds), lambda _: None),
        )
        core.start()
        stack.callback(core.kill)
        command = [str(Path(sys.executable).with_name("engine-core")), "serve", "--port", "0"]
        server = subprocess.Popen([*command, "--connect", address], stdout=subprocess.PIPE)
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
        self.events += len(events[1:])  # the first has only the role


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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("--connections", type=int, default=256)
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
