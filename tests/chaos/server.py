"""Mixed load on a server of two models with one block store, while both cores and store are harmed.

    python -m tests.chaos.server [--requests 20000] [--faults 408] [--seed 0] [--take-turns]

Each model has two cores, whose KV pools are too small to keep the prefixes that requests share. So
most hits come from the store. With --take-turns the memory holds only one of the models. Every
answer must be what an undisturbed server with no cache gives.
"""

import argparse
import hashlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import zmq

from engine_core.proto.address import socket_folder
from tests.chaos import damage
from tests.frontend.http.servers import Server, on_core
from tests.processes import PATIENCE, RawClient, wait_until
from tests.tiny_models import write_tiny_model
from tests.tiny_tokenizers import BOS, EOS, write_tokenizer

FAMILIES = {"dense": "llama", "hybrid": "lfm2"}
STREAMS = 16
CORE_FAULTS = ["kill", "kill in mid-write", "kill both", "drain", "stall", "freeze"]
FAULTS = [*CORE_FAULTS, "kill in mid-write", *damage.DAMAGES]
KINDS = [
    {"temperature": 0},
    {"n": 2, "top_p": 0.9},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"stop": ["the", "e ", "at"], "min_tokens": 5},
    {"cache_salt": "a tenant"},
]
ROOM_FOR_ONE = 300 * 10**6
STORE_COUNTS = "external_prefix_cache_hits", "kv_store_saved_bytes", "kv_store_errors"


def make_request(seed, index, prefixes):
    """Both models get the same prefixes, and must never get each other's blocks."""
    rng = random.Random(f"{seed} {index}")
    shared = random.Random(rng.randrange(prefixes))
    prompt = shared.choices(range(10, 300), k=shared.randrange(32, 130))
    prompt += rng.choices(range(10, 300), k=rng.randint(1, 40))
    body = {"model": rng.choice(list(FAMILIES)), "prompt": prompt, "seed": abs(index)}
    return body | {"max_tokens": rng.randint(8, 40), "logprobs": 1} | rng.choice(KINDS)


def digest(server, body, headers=None):
    """Of all that a reader sees, however it was cut into events. An error is given whole."""
    reply = server.post("/v1/completions", body | {"stream": True}, headers)
    if reply.status != 200 or any("error" in event for event in reply.events):
        return reply.raw[-500:]
    seen = defaultdict(list)
    for choice in (choice for event in reply.events for choice in event["choices"]):
        seen[choice["index"], "text"] += choice["text"]
        seen[choice["index"], "end"] += filter(None, [choice["finish_reason"]])
        for name in "tokens", "token_logprobs", "top_logprobs":
            seen[choice["index"], name] += (choice["logprobs"] or {}).get(name, ())
    assert seen[0, "token_logprobs"] and seen[0, "end"], reply.raw
    return hashlib.sha256(repr(sorted(seen.items())).encode()).hexdigest()


class Load(ThreadPoolExecutor):
    def __init__(self, server):
        super().__init__(STREAMS)
        self.server, self.sent = server, []
        self._seats = threading.Semaphore(STREAMS)

    def send(self, body, headers=None):
        self._seats.acquire()
        self.sent.append((body, answer := self.submit(digest, self.server, body, headers)))
        answer.add_done_callback(lambda _: self._seats.release())
        return answer

    def in_flight(self, model):
        return sum(
            body["model"] == model and not a.done() for body, a in self.sent[-50 * STREAMS :]
        )


class Saboteur:
    def __init__(self, load, folder, seed, make):
        self.load, self.server, self.folder, self.make = load, load.server, folder, make
        self.rng, self.store = random.Random(seed), folder / "store"
        self.done, self.counts = Counter(), Counter()
        self.struck, self.stats = set(), {}

    def cores(self):
        """The ready ones that have not been struck, each with its process."""
        owners = {}
        for child in psutil.Process(self.server.pid).children():
            with suppress(psutil.Error):  # a core holds the lock beside its socket
                owners |= {file.path: child for file in child.open_files()}
        cores = [core for core in self.server.get("/status").json["cores"] if core["load"]]
        for core in cores:
            core["process"] = owners.get(core["address"].removeprefix("ipc://") + ".lock")
        return [core for core in cores if core["process"] and core["process"] not in self.struck]

    def await_victims(self):
        """Both cores of some model, so that no request meets so many deaths in a row that it is
        taken for their cause."""

        def whole_model():
            cores = self.cores()
            owned = ([core for core in cores if core["model"] == name] for name in FAMILIES)
            return [own for own in owned if len(own) == 2]

        return self.rng.sample(self.rng.choice(wait_until(whole_model)), 2)

    def read_stats(self, cores):
        """A core's counts end with it, so the totals miss what came after the last reading."""
        for core in cores:
            with suppress(zmq.Again), RawClient(core["address"], patience=1) as client:
                self.stats[core["process"]] = client.call("get_stats")

    def strike(self, fault, victims):
        if fault in damage.DAMAGES:
            self.counts["entries_damaged"] += damage.damage(self.store, fault, self.rng)
        else:
            self.counts["requests_in_flight_at_faults"] += self.load.in_flight(victims[0]["model"])
            try:
                getattr(self, fault.replace(" ", "_").replace("-", "_"))(*victims)
            except psutil.NoSuchProcess:  # its model has just been unloaded
                return self.strike(fault, self.await_victims())
        self.done[fault] += 1

    def signal(self, core, number):
        core["process"].send_signal(number)
        self.struck.add(core["process"])

    def kill(self, core, sibling):
        self.signal(core, signal.SIGKILL)

    def kill_both(self, core, sibling):
        self.signal(core, signal.SIGKILL)
        self.signal(sibling, signal.SIGKILL)

    def drain(self, core, sibling):
        self.signal(core, signal.SIGTERM)

    def freeze(self, core, sibling):
        self.signal(core, signal.SIGSTOP)

    def stall(self, core, sibling):
        core["process"].suspend()
        time.sleep(0.1)  # too short to be taken for death
        core["process"].resume()

    def kill_in_mid_write(self, core, sibling):
        """It sends the core new prompts until it dies of saving one."""
        before, deadline = damage.half_written(self.store), time.monotonic() + PATIENCE
        marker = damage.doom(self.folder, core["process"].pid)
        while core["process"].is_running():
            assert time.monotonic() < deadline, "the core saved nothing"
            self.counts["extra_requests"] += 1
            body = self.make(-self.counts["extra_requests"]) | {"model": core["model"]}
            self.load.send(body, on_core(core["rank"])).result()
        marker.unlink()
        self.struck.add(core["process"])
        if not damage.half_written(self.store) - before:
            raise psutil.NoSuchProcess(core["process"].pid)
        self.counts["entries_left_half_written"] += 1


def serve(folder, *flags, **options):
    models = [{"model": str(folder / name), "served-model-name": name} for name in FAMILIES]
    (config := folder / "models.yaml").write_text(json.dumps({"models": models}))
    return Server("--config", config, "--threads", 1, *flags, **options)


def run_faults(folder, seed, requests, faults, take_turns):
    def make(index):
        return make_request(seed, index, prefixes=max(5, min(requests // 30, 100)))

    flags = ["--kv-store", folder / "store", "--kv-store-loads", "always"]
    flags += ["--kv-store-bytes", 20 * 10**6, "--kv-cache-memory-bytes", 300_000]
    flags += ["--data-parallel-size", 2, "--recovery-timeout", 120]
    flags += ["--model-memory-bytes", ROOM_FOR_ONE] * take_turns
    due = {requests * (n + 1) // (len(faults) + 1): fault for n, fault in enumerate(faults)}
    with serve(folder, *flags, env=damage.with_mortal_writers(folder)) as server:
        with Load(server) as load:
            saboteur = Saboteur(load, folder, seed, make)
            for index in range(requests):
                if due.get(index + STREAMS // 2) in CORE_FAULTS:  # which then meets a full load
                    saboteur.read_stats(victims := saboteur.await_victims())
                load.send(make(index))
                if fault := due.get(index):
                    saboteur.strike(fault, victims if fault in CORE_FAULTS else None)
                    print(f"{index} requests, {saboteur.done.total()} faults", file=sys.stderr)
        wait_until(lambda: len(saboteur.cores()) == (2 if take_turns else 4))
        saboteur.read_stats(cores := saboteur.cores())
        for stats in (saboteur.stats[core["process"]] for core in cores):
            assert not (stats["num_running_reqs"] or stats["num_waiting_reqs"])
        assert server.get("/status").json["waiting"] == 0
        server.terminate()
        assert server.wait() == 0
        assert not any(core["process"].is_running() for core in cores)
        saboteur.counts["loads_on_demand"] = server.log.count(" is ready after ")
    assert list(socket_folder().iterdir()) == []
    counts = {name: sum(each[name] for each in saboteur.stats.values()) for name in STORE_COUNTS}
    return load.sent, {"faults": dict(saboteur.done), **saboteur.counts, **counts}


def run_soak(folder, seed, requests, faults, take_turns=False):
    """`faults` is a list of their names, in order."""
    for name, family in FAMILIES.items():
        write_tokenizer(write_tiny_model(folder / name, family, bos_token_id=BOS, eos_token_id=EOS))
    sent, report = run_faults(folder, seed, requests, faults, take_turns)
    with serve(folder, "--no-enable-prefix-caching") as calm, Load(calm) as load:
        expected = [load.send(body) for body, _ in sent]
    answers = [(seen.result(), own.result()) for (_, seen), own in zip(sent, expected, strict=True)]
    lost = [pair for pair in answers if bytes in map(type, pair)]
    different = [place for place, (seen, own) in enumerate(answers) if seen != own]
    assert not lost and not different, (len(lost), lost[:5], len(different), different[:20], report)
    assert report["faults"] == Counter(faults)
    assert report["entries_left_half_written"] == faults.count("kill in mid-write")
    assert report["external_prefix_cache_hits"] and report["kv_store_errors"], report
    assert bool(report["loads_on_demand"]) == take_turns
    prompts = sum(len(body["prompt"]) for body, _ in sent)
    return {"requests": len(sent), "prompt_tokens": prompts, **report}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("--requests", 20_000), ("--faults", 408), ("--seed", 0):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--take-turns", action="store_true")
    args = parser.parse_args()
    order = random.Random(args.seed).sample(FAULTS, len(FAULTS))
    chosen = [order[n % len(order)] for n in range(args.faults)]
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        os.environ["XDG_RUNTIME_DIR"] = scratch
        print(
            json.dumps(run_soak(Path(scratch), args.seed, args.requests, chosen, args.take_turns))
        )
