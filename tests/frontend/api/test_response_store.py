import asyncio
import contextlib
import random
import sqlite3
from types import SimpleNamespace

import msgspec
import pytest

from engine_core.frontend.api import response_store
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.response_store import Record, ResponseStore

KIB = 2**10


def record(name, previous=None, size=10, history=()):
    response = {"id": name, "previous_response_id": previous, "output": [{"id": f"{name}.out"}]}
    return Record(response, list(history), [{"id": f"{name}.in", "text": "x" * size}])


class Store:
    def __init__(self, max_bytes=2**30, path=None):
        self.clock = SimpleNamespace(now=1000)
        self.real = ResponseStore(max_bytes, 100, path, lambda: self.clock.now)

    def call(self, method, *arguments, owner="a"):
        with self.real.transaction(owner) as responses:
            return getattr(responses, method)(*arguments)

    def add(self, *arguments, owner="a", **options):
        self.clock.now += 0.001
        self.call("add", record(*arguments, **options), owner=owner)

    def ids(self, name, owner="a"):
        items = self.call("conversation", name, owner=owner)
        return items and [item["id"] for item in items]


@pytest.fixture
def new_store():
    with contextlib.ExitStack() as stack:

        def new(*arguments, **options):
            store = Store(*arguments, **options)
            stack.callback(store.real.close)
            return store

        yield new


def test_each_branch_of_a_conversation_has_its_own_items(new_store):
    store = new_store()
    store.add("root")
    store.add("left", "root")
    store.add("right", "root")
    assert store.ids("left") == ["root.in", "root.out", "left.in", "left.out"]
    assert store.ids("right") == ["root.in", "root.out", "right.in", "right.out"]
    stored = msgspec.json.encode(store.call("get", "left"))
    assert msgspec.json.decode(stored) == record("left", "root").response


def test_another_owner_can_do_nothing_with_a_response(new_store):
    store = new_store()
    store.add("mine")
    assert store.call("get", "mine", owner="b") is store.ids("mine", "b") is None
    assert store.call("items", ["mine.out"], owner="b") == [None]
    assert not store.call("delete", "mine", owner="b")
    store.add("theirs", "mine", owner="b")
    assert store.ids("theirs", "b") == ["theirs.in", "theirs.out"]
    assert store.call("items", ["mine.out"]) == [{"id": "mine.out"}]


def test_a_chain_takes_space_in_proportion_to_its_length(new_store, tmp_path):
    store, history = new_store(path=tmp_path / "store"), []
    for number in range(100):
        store.add(str(number), str(number - 1), size=10 * KIB, history=history)
        history = store.call("conversation", str(number))
    assert len(history) == 200
    assert (tmp_path / "store").stat().st_size < 1.3 * 100 * 10 * KIB


@pytest.mark.parametrize("how", ["expires", "is deleted"])
def test_a_response_that_is_gone_is_still_part_of_a_later_one(new_store, tmp_path, how):
    store = new_store(path=tmp_path / "store")
    store.add("first", size=KIB)
    store.clock.now += 60
    store.add("second", "first")
    if how == "expires":
        store.clock.now += 60
    else:
        assert store.call("delete", "first")
    store.add("other")
    assert store.ids("first") is store.call("get", "first") is None
    assert store.call("items", ["first.in"]) == [None]
    assert store.ids("second") == ["first.in", "first.out", "second.in", "second.out"]
    assert store.call("delete", "second")
    assert b"x" * 100 not in (tmp_path / "store").read_bytes()


def test_a_response_whose_parent_went_meanwhile_keeps_the_whole_conversation(new_store):
    store = new_store()
    store.add("child", "gone", history=record("gone").conversation)
    assert store.ids("child") == ["gone.in", "gone.out", "child.in", "child.out"]


def test_the_least_recently_continued_chain_goes_first(new_store):
    store = new_store(40 * KIB)
    store.add("old", size=10 * KIB)
    store.add("idle", size=10 * KIB)
    store.add("continued", "old", size=10 * KIB)
    store.add("new", size=10 * KIB)
    assert [bool(store.ids(name)) for name in ("old", "idle", "continued", "new")] == [1, 0, 1, 1]


def test_one_owners_flood_does_not_push_out_anothers_share(new_store):
    store = new_store(100 * KIB)
    store.add("quiet", size=30 * KIB, owner="b")
    for number in range(50):
        store.add(str(number), size=10 * KIB)
    assert store.ids("quiet", "b") and store.ids("49") and not store.ids("0")


def test_whatever_happens_it_stays_bounded_and_a_conversation_is_whole(new_store, tmp_path):
    store, rng, whole = new_store(300 * KIB, tmp_path / "store"), random.Random(0), {}
    for number in range(600):
        name, owner = str(number), rng.choice("abc")
        previous = str(number - rng.randint(1, 6))
        if history := store.call("conversation", previous, owner=owner):
            assert history == whole[previous]
        if rng.random() < 0.2:
            store.call("delete", str(number - rng.randint(1, 6)), owner=owner)
        store.clock.now += rng.choice([0, 0, 1, 20])
        added = record(name, history and previous, rng.randint(0, 20 * KIB), history or ())
        store.call("add", added, owner=owner)
        whole[name] = added.conversation
        assert store.call("conversation", name, owner=owner) == whole[name]
    assert (tmp_path / "store").stat().st_size < 450 * KIB


def test_a_conversation_that_cannot_fit_is_not_kept_and_pushes_nothing_out(new_store, caplog):
    store = new_store(20 * KIB)
    store.add("first", size=10 * KIB)
    assert not asyncio.run(store.real.save("a", record("second", "first", size=10 * KIB)))
    assert store.ids("first") and not store.ids("second")
    assert f"the limit is {20 * KIB}" in caplog.text


def test_references_cannot_multiply_an_item_without_bound(new_store, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_CONVERSATION_BYTES", 100 * KIB)
    store = new_store()
    store.add("large", size=10 * KIB)
    with pytest.raises(StatusError, match=f"more than {100 * KIB} bytes"):
        store.call("items", ["large.in"] * 11)


def test_a_process_that_froze_in_mid_write_costs_no_answer(new_store, tmp_path, monkeypatch):
    monkeypatch.setattr(response_store, "LOCK_SECONDS", 0)
    store = new_store(path=tmp_path / "store")
    with contextlib.closing(sqlite3.connect(tmp_path / "store")) as frozen:
        frozen.execute("BEGIN IMMEDIATE")
        assert not asyncio.run(store.real.save("a", record("first")))
        with pytest.raises(StatusError, match="locked") as caught:
            store.ids("first")
    assert caught.value.status == 503
    assert asyncio.run(store.real.save("a", record("first")))
