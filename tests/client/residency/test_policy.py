"""The policy against a simulated server: stated cases, and seeded loads of many shapes."""

import heapq
import itertools
import math
import random

import pytest

from engine_core.client.residency.budget import fit
from engine_core.client.residency.policy import (
    LINGER_SECONDS,
    Grant,
    Load,
    Refuse,
    ResidencyPolicy,
    Unload,
)

UNLOAD_SECONDS = 0.05


class Simulation:
    """It keeps its own account of memory and of holds, and checks each action against that."""

    def __init__(self, capacity, needs, loaded=(), load_seconds=2.0):
        self.capacity, self.needs = (
            {"cpu": capacity} if isinstance(capacity, int) else capacity,
            [{"cpu": each} if isinstance(each, int) else each for each in needs],
        )
        named = [(f"m{model}", each) for model, each in enumerate(self.needs)]
        self.policy = ResidencyPolicy(self.capacity, named)
        self.now, self.load_seconds, self.broken = 0.0, load_seconds, set()
        self.in_memory, self.ready = set(loaded), set(loaded)
        self.waiting, self.running = {}, {}
        self.waits, self.refusals, self.log = [[] for _ in needs], [], []
        self._events, self._numbers = [], itertools.count()
        for model in loaded:
            self.policy.preloaded(model)

    def at(self, time, event):
        heapq.heappush(self._events, (time, next(self._numbers), event))

    def request(self, time, model, seconds=0.1, patience=math.inf, urgent=False, then=None):
        ticket = object()

        def arrive():
            self.waiting[ticket] = model, self.now, seconds, then
            self.policy.want(model, ticket, urgent)

        def hang_up():
            if self.waiting.pop(ticket, None):
                self.policy.release(ticket, self.now)

        self.at(time, arrive)
        if patience < math.inf:
            self.at(time + patience, hang_up)

    def client(self, model, seconds, until, gap=0.001):
        """It sends each request as soon as it has the last one's answer."""

        def send():
            if self.now < until:
                self.request(self.now + gap, model, seconds(), then=send)

        send()

    def run(self):
        while self._events or self.policy.next_timer < math.inf:
            if not self._events or self.policy.next_timer < self._events[0][0]:
                assert self.policy.next_timer > self.now
                self.now = self.policy.next_timer
            else:
                self.now, _, event = heapq.heappop(self._events)
                event()
            for action in self.policy.decide(self.now):
                self._carry_out(action)
        assert not self.waiting and not self.running
        return [f"{verb} {model}" for verb, model, _ in self.log]

    def _carry_out(self, action):
        match action:
            case Load(model):
                assert model not in self.in_memory
                self.in_memory.add(model)
                assert fit(self.capacity, (self.needs[each] for each in self.in_memory))
                self.log.append(("load", model, self.now))
                self.at(self.now + self.load_seconds, lambda: self._end_load(model))
            case Unload(model):
                assert model not in self.running.values()
                self.ready.remove(model)
                self.log.append(("unload", model, self.now))
                self.at(self.now + UNLOAD_SECONDS, lambda: self._end_unload(model))
            case Grant(ticket):
                model, since, seconds, then = self.waiting.pop(ticket)
                assert model in self.ready
                self.running[ticket] = model
                self.waits[model].append(self.now - since)
                self.at(self.now + seconds, lambda: self._finish(ticket, then))
            case Refuse(ticket, reason):
                self.refusals.append((self.waiting.pop(ticket)[0], reason))

    def _end_load(self, model):
        if model in self.broken:
            self.in_memory.remove(model)
            self.policy.failed(model, "its files are gone.", self.now)
        else:
            self.ready.add(model)
            self.policy.loaded(model, self.now)

    def _end_unload(self, model):
        self.in_memory.remove(model)
        self.policy.unloaded(model)

    def _finish(self, ticket, then):
        del self.running[ticket]
        self.policy.release(ticket, self.now)
        if then:
            then()


def test_the_least_recently_used_idle_model_leaves():
    server = Simulation(30, [10] * 4, loaded=[0, 1, 2])
    for time, model in enumerate([2, 0, 1, 2, 3]):
        server.request(time, model)
    assert server.run() == ["unload 0", "load 3"]


def test_as_many_leave_as_the_memory_needs_and_none_that_need_not():
    server = Simulation(30, [1, 10, 10, 9, 20], loaded=[0, 1, 2, 3])
    for model in range(5):
        server.request(model, model)
    assert server.run() == ["unload 1", "unload 2", "load 4"]


def test_a_model_on_another_device_stays():
    needs = [{"cuda:1": 10}, {"cuda:0": 10}, {"cuda:0": 10}]
    server = Simulation({"cuda:0": 10, "cuda:1": 10}, needs, loaded=[0, 1])
    server.request(0, 1)
    server.request(1, 2)
    assert server.run() == ["unload 1", "load 2"]


def test_an_idle_model_leaves_before_a_busy_one_that_was_asked_for_longer_ago():
    server = Simulation(20, [10] * 3, loaded=[0, 1])
    server.request(0, 0, seconds=100)
    server.request(1, 1)
    server.request(2, 2)
    assert server.run() == ["unload 1", "load 2"]


def test_a_stream_ends_before_its_model_leaves_and_later_requests_wait_behind_the_other_model():
    server = Simulation(10, [10, 10], loaded=[0])
    server.request(0, 0, seconds=100)
    server.request(1, 1)
    server.request(2, 0)
    server.request(3, 0, urgent=True)
    assert server.run() == ["unload 0", "load 1", "unload 1", "load 0"]
    assert server.log[0][2] == 100
    assert server.waits[0][:2] == [0, 0] and server.waits[0][2] > 100


def test_nothing_leaves_for_a_client_that_has_hung_up():
    server = Simulation(20, [10, 10, 20], loaded=[0, 1])
    server.request(0, 0, seconds=100)
    server.request(1, 2, patience=5)
    server.request(2, 0)
    assert server.run() == []
    assert server.waits[0] == [0, 4]


def test_a_small_model_loads_past_one_that_waits_unless_it_would_take_that_ones_room():
    for size, order in (2, ["load 2", "unload 0", "load 1"]), (4, ["unload 0", "load 1"]):
        server = Simulation(14, [10, 12, size], loaded=[0])
        server.request(0, 0, seconds=100)
        server.request(1, 1)
        server.request(2, 2)
        assert server.run()[: len(order)] == order


def test_a_model_that_falls_idle_gives_up_the_rest_of_its_turn():
    server = Simulation(10, [10, 10], load_seconds=30)
    server.request(0, 0, seconds=1)
    server.request(1, 1)
    server.run()
    assert server.log[1] == ("unload", 0, 31 + LINGER_SECONDS)


@pytest.mark.parametrize("clients", [1, 4])
def test_under_steady_load_on_both_each_is_served_and_most_of_the_time_goes_to_serving(clients):
    server, rng = Simulation(10, [10, 10], loaded=[0]), random.Random(0)
    for model in [0, 1] * clients:
        server.client(model, lambda: rng.uniform(0.1, 0.5), until=200)
    loads = sum(line.startswith("load") for line in server.run())
    assert loads * server.load_seconds < 200 / 3 + 5
    assert 0.9 < len(server.waits[0]) / len(server.waits[1]) < 1.1
    assert max(map(max, server.waits)) < 10  # two loads, a turn and two drains


def test_a_broken_model_is_refused_with_its_cause_and_seldom_drives_out_a_sound_one():
    server = Simulation(10, [10, 10], loaded=[0])
    server.broken.add(1)
    server.client(0, lambda: 1, until=700)
    server.at(600, server.broken.clear)
    for time in range(700):
        server.request(time, 1)
    server.run()
    assert set(server.refusals) == {(1, "m1 could not be loaded: its files are gone.")}
    assert sum(verb == "unload" and time < 600 for verb, _, time in server.log) <= 15
    assert len(server.waits[1]) > 30  # once it was mended


def test_a_model_whose_weights_are_only_in_memory_stays_and_what_cannot_fit_beside_it_is_told():
    server = Simulation(15, [10, 10, 5, 5], loaded=[0, 2])
    server.policy.models[0].is_pinned = True
    server.request(0, 1)
    server.request(1, 3)
    assert server.run() == ["unload 2", "load 3"]
    [(model, reason)] = server.refusals
    assert model == 1 and reason.startswith("m1 does not fit beside m0, whose updated weights")


@pytest.mark.parametrize("seed", range(25))
def test_under_any_load_memory_suffices_no_stream_is_cut_and_nobody_starves(seed):
    rng, count, longest = random.Random(seed), 2 + seed % 5, 3.0
    devices = ["cpu", "cuda:0"][: 1 + seed % 2]
    needs = [{each: rng.choice([1, 3, 5, 7, 10]) for each in devices} for _ in range(count)]
    server = Simulation(dict.fromkeys(devices, 10), needs, load_seconds=rng.uniform(0.1, 2))
    for model in range(count):
        for _ in range(rng.randrange(3)):
            server.client(model, lambda: rng.uniform(0, longest), 200, gap=rng.choice([0.01, 0.5]))
    for _ in range(100):
        patience, urgent = rng.choice([math.inf, 0.1, 3]), rng.random() < 0.05
        seconds = 0.01 if urgent else rng.uniform(0, longest)
        server.request(rng.uniform(0, 200), rng.randrange(count), seconds, patience, urgent)
    server.run()
    turn = max(1, 2 * server.load_seconds)
    each_in_turn = count * (server.load_seconds + turn + longest + UNLOAD_SECONDS)
    assert max(itertools.chain(*server.waits)) <= each_in_turn + longest
    assert not server.refusals
