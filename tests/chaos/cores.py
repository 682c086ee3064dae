"""Mixed load on three launched cores while they are killed, frozen, stopped and replaced.

    python -m tests.chaos.cores [--requests 5000] [--faults 100] [--seed 0]

Free memory caps the context, and differs for every core. Every request must give what it gives on
one undisturbed core, and nothing may be left over.
"""

import argparse
import asyncio
import gc
import hashlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import uvloop
import zmq

from engine_core import AsyncLLM, RequestOutputKind, SamplingParams, StructuredOutputsParams
from engine_core.proto.address import socket_folder
from tests.processes import RawClient, wait_until, wavering_memory
from tests.tiny_models import write_tiny_llama
from tests.tiny_tokenizers import BOS, EOS, write_tokenizer

STREAMS = 24
FAULTS = ["kill", "freeze", "stall", "drain", "replace", "client death"]
KINDS = [
    {"temperature": 0},
    {"max_tokens": None, "ignore_eos": True},  # it fills the context
    {"n": 3, "top_p": 0.9, "logprobs": 2},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5, "prompt_logprobs": 1},
    {"stop": ["the", "e ", "at"], "min_tokens": 10, "logprobs": 0},
    {"structured_outputs": StructuredOutputsParams(regex=r"([a-z]{2,5},){12}[0-9]{3}")},
]
NEIGHBOUR = """
import sys
from engine_core import LLM, SamplingParams
params = SamplingParams(n=8, max_tokens=None, ignore_eos=True)
for _ in LLM.connect(sys.argv[1]).stream("a", params):
    print(flush=True)
"""


def make_request(seed, index):
    rng = random.Random(f"{seed} {index}")
    shared = random.Random(rng.randrange(5)).choices(range(10, 300), k=rng.randrange(100))
    kind = {"max_tokens": rng.randint(10, 120)} | rng.choice(KINDS)
    params = SamplingParams(seed=index, output_kind=RequestOutputKind.DELTA, **kind)
    return shared + rng.choices(range(10, 300), k=rng.randint(1, 20)), params


async def digest(llm, prompt, params):
    """Of all that a reader sees, however it was cut into outputs."""
    texts, tokens, scores = [""] * params.n, [[] for _ in range(params.n)], []
    ends = [None] * params.n
    async for output in llm.generate(prompt, params):
        scores += output.prompt_logprobs or ()
        for part in output.outputs:
            texts[part.index] += part.text
            logprobs = part.logprobs or [None] * len(part.token_ids)
            tokens[part.index] += zip(part.token_ids, logprobs, strict=True)
            ends[part.index] = part.finish_reason, part.stop_reason, part.cumulative_logprob
    return hashlib.sha256(repr((texts, tokens, scores, ends)).encode()).digest()


async def run_load(llm, seed, count, before_each=None):
    digests, seats = [None] * count, asyncio.Semaphore(STREAMS)

    async def one(index):
        digests[index] = await digest(llm, *make_request(seed, index))
        seats.release()

    async with asyncio.TaskGroup() as group:
        for index in range(count):
            await seats.acquire()
            group.create_task(one(index))
            if before_each:
                await before_each(index)
    return digests


class Saboteur:
    def __init__(self, llm, seed, requests, faults):
        self.llm, self.rng = llm, random.Random(seed)
        self.due = {
            requests * (n + 1) // (faults + 1): FAULTS[n % len(FAULTS)] for n in range(faults)
        }
        self.done = Counter()
        self.interrupted = 0
        self.struck = set()
        self.errands = []
        self.resident = []

    async def before(self, index):
        if fault := self.due.get(index):
            core = await self.victim()
            if fault not in ("stall", "client death"):
                self.struck.add(core.pid)
                self.interrupted += self.dispatcher.router.num_requests(core.rank)
            await getattr(self, fault.replace(" ", "_"))(core)
            self.done[fault] += 1
            self.resident.append(psutil.Process().memory_info().rss)

    @property
    def dispatcher(self):
        return self.llm._pipeline.client._dispatcher

    async def victim(self):
        """Any ready core, but one that is trying a suspect: its death would be a fair verdict."""
        while True:
            cores = await self.llm.get_cores()
            spared = self.dispatcher._trial and self.dispatcher._trial.rank
            ready = [c for c in cores if c.state == "ready" and c.pid and c.pid not in self.struck]
            if ready := [core for core in ready if core.rank != spared]:
                return self.rng.choice(ready)
            await asyncio.sleep(0.01)

    async def kill(self, core):
        os.kill(core.pid, signal.SIGKILL)

    async def freeze(self, core):
        os.kill(core.pid, signal.SIGSTOP)

    async def stall(self, core):
        os.kill(core.pid, signal.SIGSTOP)
        await asyncio.sleep(0.3)  # too short to be taken for death
        os.kill(core.pid, signal.SIGCONT)

    async def drain(self, core):
        os.kill(core.pid, signal.SIGTERM)

    async def replace(self, core):
        await asyncio.gather(*self.errands)  # so that it is never the last core
        await self.llm.remove_core(core.rank)
        self.errands.append(asyncio.create_task(self.llm.add_core()))

    async def client_death(self, core):
        def visit():
            command = [sys.executable, "-c", NEIGHBOUR, core.address]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as neighbour:
                assert neighbour.stdout.readline()
                neighbour.kill()

        await asyncio.to_thread(visit)


async def check_nothing_is_held(llm, saboteur):
    await asyncio.gather(*saboteur.errands)
    while any(c.state != "ready" or c.pid in saboteur.struck for c in await llm.get_cores()):
        await asyncio.sleep(0.01)
    cores = await llm.get_cores()
    assert [core.info.max_model_len for core in cores] == [llm.max_model_len] * 3
    assert saboteur.dispatcher.entries == llm._pipeline.outputs.requests == {}
    for core in cores:
        assert saboteur.dispatcher.router.num_requests(core.rank) == 0
        with RawClient(core.address) as client:
            wait_until(lambda c=client: c.call("get_stats")["num_clients"] == 2)  # it and us
            stats = client.call("get_stats")
        assert (
            stats["num_running_reqs"] == stats["num_waiting_reqs"] == stats["kv_cache_usage"] == 0
        )


async def run_chaos(model, seed, requests, faults):
    options = {"threads": 1, "max_num_seqs": 8, "data_parallel_size": 3, "recovery_timeout": 120}
    # The raw clients' context opens descriptors with its first socket, and keeps them. That socket
    # stays open, since another thread would close its descriptor at some later moment.
    first_socket = zmq.Context.instance().socket(zmq.DEALER)
    gc.collect()
    me = psutil.Process()
    before = me.children(), me.num_fds()

    with tempfile.TemporaryDirectory() as folder, wavering_memory(Path(folder), 400_000, 600_000):
        async with AsyncLLM(model, **options) as llm:
            saboteur = Saboteur(llm, seed, requests, faults)
            seen = await run_load(llm, seed, requests, saboteur.before)
            await check_nothing_is_held(llm, saboteur)
    async with AsyncLLM(model, threads=1, max_model_len=llm.max_model_len) as calm:
        expected = await run_load(calm, seed, requests)

    assert llm.max_model_len < 512  # the model's own
    assert [index for index in range(requests) if seen[index] != expected[index]] == []
    assert saboteur.done.total() == faults
    assert saboteur.interrupted > 0
    assert (after := (me.children(), me.num_fds())) == before, (before, after)
    first_socket.close()
    assert list(socket_folder().iterdir()) == []
    return {
        "requests": requests,
        "max_model_len": llm.max_model_len,
        "faults": dict(saboteur.done),
        "sequences_interrupted": saboteur.interrupted,
        "frontend_mb": [rss // 10**6 for rss in saboteur.resident[:: max(1, faults // 5)]],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("--requests", 5000), ("--faults", 100), ("--seed", 0):
        parser.add_argument(name, type=int, default=default)
    args = parser.parse_args()
    logging.getLogger("engine_core").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.environ["XDG_RUNTIME_DIR"] = scratch
        tiny = write_tiny_llama(Path(scratch, "model"), bos_token_id=BOS, eos_token_id=EOS)
        report = uvloop.run(run_chaos(write_tokenizer(tiny), args.seed, args.requests, args.faults))
    print(json.dumps(report))
