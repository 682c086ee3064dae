"""Routing and resuming against real engines on a virtual clock, with no process or socket."""

import math
import random
import re
from collections import Counter, defaultdict

import pytest
from msgspec.structs import replace

from engine_core import Array, EngineCoreRequest, MultiModalFeature, SamplingParams
from engine_core.client.dispatcher import Dispatcher
from engine_core.core.sessions import Sessions
from engine_core.proto import wire
from engine_core.proto.config import make_config
from engine_core.proto.messages import (
    AdapterRef,
    Add,
    ControlState,
    EngineCoreOutputs,
    Hello,
    SchedulerStats,
)
from tests.fake_core import fake_engine

POISON = 499
STEP_SECONDS = 0.001


class Cluster:
    def __init__(self, size, **options):
        self.config = make_config(**{"model": "fake"} | options)
        self.dispatcher = Dispatcher()
        self.cores, self.engines, self.inboxes = {}, {}, {}
        self.outputs = defaultdict(list)
        self.placed = defaultdict(list)
        self.deaths = self.now = 0
        for rank in range(size):
            self.start(rank)

    def start(self, rank, image_fingerprint="", **options):
        inbox = self.inboxes[rank] = []
        self.engines[rank] = fake_engine(replace(self.config, **options))
        self.engines[rank].clock = lambda: self.now
        self.cores[rank] = Sessions(self.engines[rank], lambda _, frame: not inbox.append(frame))
        self.cores[rank].receive(b"us", [wire.encode(Hello())])
        info = replace(self.engines[rank].info, image_fingerprint=image_fingerprint)
        self.dispatcher.core_joined(rank, info)

    def lose(self, rank, died=True):
        """What it had sent and we had not read is lost with it."""
        del self.cores[rank]
        self.deaths += died
        for output in self.dispatcher.core_left(rank, died):
            self.outputs[output.handle].append(output)

    def add(self, handle, prompt, rank=None, **params):
        params = SamplingParams(**{"seed": handle, "max_tokens": 20} | params)
        request = EngineCoreRequest("r", prompt, params, data_parallel_rank=rank)
        self.dispatcher.add(handle, request, self.config.max_model_len or 4096)
        self.send(self.dispatcher.place(0))

    def send(self, sends):
        for rank, message in sends:
            if isinstance(message, Add):
                self.placed[message.handle].append(rank)
            self.cores[rank].receive(b"us", [wire.encode(message)])

    def step(self):
        self.now += STEP_SECONDS
        for rank, core in list(self.cores.items()):
            frames, self.inboxes[rank][:] = self.inboxes[rank][:], []
            for message in map(wire.decode_to_client, frames):
                if isinstance(message, EngineCoreOutputs):
                    self.dispatcher.received(rank, message, 0)
                    for output in message.outputs:
                        self.outputs[output.handle].append(output)
            held = self.engines[rank].scheduler.sequences.values()
            if any(each.token_ids[0] == POISON for each in held):
                self.lose(rank)
                self.start(rank)
            elif core.has_work:
                core.step()
        self.send(self.dispatcher.place(0))

    def restart(self, rank, **options):
        self.lose(rank)
        self.start(rank, **options)
        self.send(self.dispatcher.place(0))

    def run(self):
        for _ in range(20_000):
            if not self.dispatcher.entries:
                return self
            self.step()
        raise AssertionError("a request never ended")

    def tokens(self, handle):
        return [token for output in self.outputs[handle] for token in output.new_token_ids]

    def spread(self):
        return Counter(ranks[0] for ranks in self.placed.values())


def text(rng, length):
    return [rng.randrange(10, 400) for _ in range(length)]


@pytest.mark.parametrize("seed", range(40))
def test_no_token_is_lost_or_repeated_whatever_happens_to_the_cores(seed):
    rng = random.Random(seed)
    size = rng.randint(1, 3)
    shaken, calm = Cluster(size, max_num_seqs=4), Cluster(1)
    aborted = set()
    for handle in range(25):
        request = {"prompt": text(rng, rng.randint(1, 40)), "prompt_logprobs": 0}
        shaken.add(handle, **request, rank=rng.choice([None, 0]))
        calm.add(handle, **request)
        for _ in range(rng.randrange(6)):
            shaken.step()
            rank = rng.randrange(size)
            if rank not in shaken.cores:
                shaken.start(rank)
            elif rng.random() < 0.2:
                # A death before a suspect's first token would rightly convict it.
                entries = shaken.dispatcher.entries.values()
                risky = any(e.deaths >= 3 and e.rank == rank and not e.answered for e in entries)
                shaken.lose(rank, died=not risky and rng.random() < 0.8)
            elif rng.random() < 0.05:
                aborted.add(victim := rng.randint(0, handle))
                shaken.send(shaken.dispatcher.abort([victim]))
    for rank in set(range(size)) - set(shaken.cores):
        shaken.start(rank)
    shaken.run()
    calm.run()

    for handle in set(range(25)) - aborted:
        assert shaken.tokens(handle) == calm.tokens(handle)
        [report] = [output.prefill for output in shaken.outputs[handle] if output.prefill]
        assert report.prompt_logprobs == calm.outputs[handle][0].prefill.prompt_logprobs
    assert [shaken.dispatcher.router.num_requests(rank) for rank in range(size)] == [0] * size


@pytest.mark.parametrize("size", [1, 2])
def test_a_request_that_kills_cores_fails_at_the_fourth_and_takes_nobody_along(size):
    cluster = Cluster(size)
    for handle in range(6):
        cluster.add(handle, [POISON if handle == 2 else 10 + handle])
    cluster.run()
    assert cluster.deaths == 4
    assert "kill cores" in cluster.outputs[2][0].failure.message
    assert [len(cluster.tokens(handle)) for handle in range(6)] == [20, 20, 0, 20, 20, 20]


def test_a_core_that_was_already_silent_does_not_convict_a_suspect():
    cluster = Cluster(1)
    cluster.add(0, [10])
    for _ in range(6):  # each is lost before it has answered anything
        cluster.lose(0)
        cluster.start(0)
        cluster.send(cluster.dispatcher.place(0))
    assert len(cluster.run().tokens(0)) == 20


def test_cores_that_leave_in_good_order_make_no_suspect():
    cluster = Cluster(1)
    cluster.add(0, [10])
    for _ in range(6):
        cluster.lose(0, died=False)
        cluster.start(0)
        cluster.send(cluster.dispatcher.place(0))
    assert len(cluster.placed[0]) == 7


@pytest.mark.parametrize("seats", [4, 64])
def test_requests_that_only_waited_through_deaths_run_side_by_side(seats):
    def steps_after(deaths):
        cluster = Cluster(1, max_num_seqs=seats)
        for handle in range(60):
            cluster.add(handle, [10 + handle], max_tokens=60)
        for _ in range(deaths):
            cluster.step()
            cluster.restart(0)
        stats = cluster.engines[0].scheduler.stats()
        assert cluster.dispatcher.num_waiting + stats.num_waiting_reqs == 60
        assert all(len(cluster.run().tokens(handle)) == 60 for handle in range(60))
        return cluster.now / STEP_SECONDS

    assert steps_after(3) < steps_after(0) + 3 * 60  # in turn, they would take 3,600


def test_a_token_clears_a_request():
    cluster = Cluster(1)
    for handle in range(5):
        cluster.add(handle, [10 + handle], max_tokens=100)
    for _ in range(6):
        for _ in range(3):
            cluster.step()
        cluster.restart(0)
        assert cluster.dispatcher.num_waiting == 0


def test_a_request_ends_at_the_same_length_on_cores_with_any_context():
    calm, mixed = Cluster(1, max_model_len=60), Cluster(0, max_model_len=60)
    for rank, context in enumerate([30, 45, 90]):
        mixed.start(rank, max_model_len=context)
    for handle, (length, rank) in enumerate([(10, 0), (10, 2), (29, 0), (30, 0), (50, 1)]):
        calm.add(handle, [10] * length, max_tokens=None, min_tokens=70)
        mixed.add(handle, [10] * length, rank, max_tokens=None, min_tokens=70)
    calm.run()
    mixed.run()
    for handle in range(5):
        assert mixed.tokens(handle) == calm.tokens(handle)
        assert [each.finish_reason for each in mixed.outputs[handle] if each.finish_reason] == [
            "length"
        ]
    assert (mixed.placed[0][0], mixed.placed[0][-1], mixed.placed[4]) == (0, 2, [2])
    assert 0 not in mixed.placed[3]


def test_an_answer_about_images_moves_only_to_a_like_core_and_text_to_any(tmp_path):
    (tmp_path / "config.json").write_text('{"image_token_id": 9}')
    cluster = Cluster(0, model=str(tmp_path))
    cluster.start(0, "wide")
    image = MultiModalFeature(1, 4, {"pixels": Array("uint8", (1,), b"x")})

    def add_with_image(handle):
        params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
        request = EngineCoreRequest("r", [10, 9, 9, 9, 9, 11], params, mm_features=[image])
        cluster.dispatcher.add(handle, request, 4096)

    for handle in (0, 1):
        add_with_image(handle)
    cluster.add(2, [10], ignore_eos=True)
    while not all(map(cluster.tokens, range(3))):
        cluster.step()
    add_with_image(3)
    cluster.send(cluster.dispatcher.place(0))  # it has no token yet, so it may start again anywhere
    cluster.start(1, "narrow")
    cluster.lose(0)
    cluster.send(cluster.dispatcher.place(0))
    assert [cluster.placed[handle] for handle in range(4)] == [[0], [0], [0, 1], [0, 1]]

    cluster.start(2, "wide")
    cluster.dispatcher.abort([1])
    assert cluster.run().placed[0] == [0, 2]
    assert cluster.tokens(0) == cluster.tokens(3)

    cluster.lose(1)
    add_with_image(4)
    while not cluster.tokens(4):
        cluster.step()
    cluster.restart(2)
    [output] = cluster.dispatcher.give_up(0)
    assert output.failure.kind == "unavailable"
    assert "began on a core with wide" in output.failure.message


def test_a_request_that_no_core_can_hold_waits_for_one_or_is_given_up():
    cluster = Cluster(1, max_model_len=60)
    cluster.restart(0, max_model_len=30)
    for handle in range(2):
        cluster.add(handle, [10] * 40)
    cluster.add(2, [10])
    assert (cluster.dispatcher.num_waiting, cluster.dispatcher.stranded_since) == (2, 0)
    assert cluster.dispatcher.give_up(-1) == []
    cluster.restart(0)
    assert [len(cluster.run().tokens(handle)) for handle in range(3)] == [20] * 3

    cluster.restart(0, max_model_len=30)
    cluster.add(3, [10] * 40)
    [output] = cluster.dispatcher.give_up(0)
    assert re.search("40 tokens.* 30.* 60", output.failure.message)
    assert (cluster.dispatcher.entries, cluster.dispatcher.stranded_since) == ({}, math.inf)


@pytest.mark.parametrize("size", [1, 2])
def test_a_prompt_is_sent_once_for_the_samples_that_a_core_gets(size):
    shaken, calm = Cluster(size, max_num_seqs=4), Cluster(1)
    for cluster in (shaken, calm):
        cluster.add(0, [10] * 40, n=40, prompt_logprobs=0)
    assert list(shaken.placed) == [0, 20][:size]
    for _ in range(5):
        shaken.step()
    shaken.send(shaken.dispatcher.abort([10]))
    shaken.restart(0)
    assert sum(map(len, shaken.placed.values())) <= 4 + 3 * size
    shaken.run()
    calm.run()
    for handle in set(range(40)) - {10}:
        assert shaken.tokens(handle) == calm.tokens(handle)
        scored = shaken.outputs[handle][0].prefill.prompt_logprobs
        assert bool(scored) == (handle == 0)


def test_only_a_kept_request_may_resume_on_newer_weights():
    def allowed_after(state):
        cluster = Cluster(2)
        cluster.add(0, [10], rank=0)
        while not cluster.tokens(0):
            cluster.step()
        cluster.dispatcher.received(0, EngineCoreOutputs([], SchedulerStats(), state), 0)
        cluster.lose(0)
        [(_, add)] = cluster.dispatcher.place(0)
        return add.max_weights_version

    assert allowed_after(ControlState()) == 0
    assert allowed_after(ControlState(paused=True)) is None
    assert allowed_after(ControlState(asleep=("scheduling",))) is None


def test_a_request_kept_across_an_update_outlasts_a_death_before_its_next_token():
    cluster = Cluster(2)
    for rank in range(2):
        cluster.add(rank, [10], rank=rank)
    while not (cluster.tokens(0) and cluster.tokens(1)):
        cluster.step()
    updated = ControlState(weights_version=1)
    for state in (ControlState(paused=True), replace(updated, paused=True), updated):
        cluster.dispatcher.received(0, EngineCoreOutputs([], SchedulerStats(), state), 0)
    for rank in range(2):
        cluster.lose(rank)
    cluster.start(0)
    allowed = {add.handle: add.max_weights_version for _, add in cluster.dispatcher.place(0)}
    assert allowed == {0: 1, 1: 0}  # the second one's core had no update


def test_a_burst_is_spread_before_any_core_has_reported():
    cluster, rng = Cluster(4), random.Random(0)
    for handle in range(32):
        cluster.add(handle, text(rng, 50))
    assert cluster.spread() == dict.fromkeys(range(4), 8)


def test_short_prompts_avoid_the_core_that_is_reading_a_long_one():
    cluster, rng = Cluster(2), random.Random(0)
    for handle, length in enumerate([3000, 20, 20, 20]):
        cluster.add(handle, text(rng, length))
    assert [cluster.placed[handle] for handle in range(4)] == [[0], [1], [1], [1]]


def test_another_frontends_load_counts_once_it_is_reported():
    cluster = Cluster(2)
    for handle in range(10):
        cluster.engines[0].add((b"them", handle), EngineCoreRequest("r", [10] * 200))
    cluster.dispatcher.received(0, EngineCoreOutputs([], cluster.engines[0].scheduler.stats()), 0)
    for handle in range(5):
        cluster.add(handle, [10])
    assert cluster.spread() == {1: 5}


@pytest.mark.parametrize("steps_between", [0, 3, 30])
def test_one_system_prompt_does_not_pile_everything_on_one_core(steps_between):
    cluster, rng = Cluster(2), random.Random(0)
    system = text(rng, 1000)
    for handle in range(60):
        cluster.add(handle, system + text(rng, 20), max_tokens=40)
        for _ in range(steps_between):
            cluster.step()
    assert min(cluster.spread()[rank] for rank in range(2)) >= 20


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.slow
def test_conversations_stay_with_their_history(size):
    cluster, rng = Cluster(size), random.Random(0)
    system, users = text(rng, 100), 8 * size
    talks = {user: (system + text(rng, 40), 1) for user in range(users)}
    for user, (prompt, _) in talks.items():
        cluster.add(user, prompt, max_tokens=rng.randint(20, 60))
    history, handles = {}, iter(range(users, 10_000))
    while talks:
        cluster.step()
        for handle in [each for each in talks if each not in cluster.dispatcher.entries]:
            prompt, turn = talks.pop(handle)
            if turn < 8:
                said, following = prompt + cluster.tokens(handle), next(handles)
                history[following] = len(said)
                talks[following] = said + text(rng, 30), turn + 1
                cluster.add(following, talks[following][0], max_tokens=rng.randint(20, 60))
    hits = sum(cluster.outputs[handle][0].prefill.num_cached_tokens for handle in history)
    assert hits / sum(history.values()) >= 0.85
    assert max(cluster.spread().values()) <= 1.2 * min(cluster.spread().values())


def test_a_pinned_request_goes_to_its_core_while_that_is_ready():
    cluster = Cluster(2)
    for handle in range(5):
        cluster.add(handle, [10], rank=1)
    cluster.lose(1)
    assert set(map(tuple, cluster.run().placed.values())) == {(1, 0)}


def test_a_prefix_pulls_only_requests_with_its_adapter_and_images():
    def image(pixel):
        return [MultiModalFeature(20, 4, {"pixels": Array("uint8", (1,), bytes([pixel]))})]

    def uncached(first, second):
        router = Cluster(2).dispatcher.router
        request = EngineCoreRequest("r", list(range(64)))
        rank, _ = router.pick(replace(request, **first), [0], 0)
        return router.pick(replace(request, **second), [rank], 0)[1]

    one = {"adapter": AdapterRef("path", "one")}
    assert uncached(one, {"adapter": AdapterRef("a copy", "one")}) == 0
    assert uncached(one, {"adapter": AdapterRef("path", "two")}) == uncached(one, {}) == 64
    assert uncached({"mm_features": image(1)}, {"mm_features": image(1)}) == 0
    assert uncached({"mm_features": image(1)}, {"mm_features": image(2)}) == 48
