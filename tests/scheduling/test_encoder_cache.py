"""Encodings that take many steps, and images whose tokens see each other."""

import pytest

from engine_core.scheduling.encoder_cache import MAX_UNFINISHED, ImageTerms
from tests.scheduling.bench import Bench, prompt
from tests.scheduling.test_deadline_policy import core, gaps, streaming, wait

SLICED = ImageTerms(lambda feature: range(0, 801, 10))  # 80 slices, like 800 tokens in all
WHOLE = ImageTerms(whole=True)


def add(bench, name, pixels=b"a", **params):
    bench.add(name, prompt(10 + name, 8), images=[(2, 4, pixels)], **params)


@pytest.mark.parametrize("options", [{}, {"async_scheduling": True}])
@pytest.mark.parametrize("per_encoded_token", [1e-3, 1e-2])
def test_a_stream_keeps_its_deadline_beside_an_image_whose_cost_is_learned(
    options, per_encoded_token
):
    bench = core(images=SLICED, **options)
    bench.per_encoded_token = per_encoded_token
    streaming(bench, 0, tbt_deadline_ms=250)
    add(bench, 1)
    bench.run()
    assert max(gaps(bench, 0)) <= 0.25
    assert wait(bench, 1) < 1.3 * 800 * per_encoded_token + 0.3
    learned = bench.scheduler.step_times.model.per_encoded_token
    assert learned == pytest.approx(per_encoded_token, rel=0.1)


def test_without_a_deadline_a_step_encodes_as_much_as_it_may_read():
    bench = Bench(images=SLICED, max_num_batched_tokens=200)
    add(bench, 0)
    assert [bench.step() for _ in range(4)] == [{0: 2}, {}, {}, {0: 6}]


def test_an_abort_drops_an_unfinished_encoding_unless_another_request_waits_for_it():
    bench = Bench(images=SLICED, max_num_encoder_tokens=100)
    add(bench, 0)
    add(bench, 1)
    bench.step()
    bench.abort(0)
    assert bench.run().runner.num_encoded == 1
    add(bench, 2, b"b")
    bench.step()
    bench.abort(2)
    bench.add(3, prompt(10, 3))
    assert list(bench.run().runner.encoded.values()) == [80]


def test_only_a_few_encodings_are_unfinished_however_often_they_are_overtaken():
    bench = Bench(images=SLICED, max_num_encoder_tokens=100, scheduling_policy="deadline")
    most = 0
    for name in range(12):
        add(bench, name, bytes([name]), priority=-name)
        bench.step()
        most = max(most, sum(done < 80 for done in bench.runner.encoded.values()))
    assert most == MAX_UNFINISHED
    assert bench.run().runner.num_encoded == 12


def test_no_chunk_ends_inside_an_image_whose_tokens_see_each_other():
    bench = Bench(images=WHOLE, max_num_batched_tokens=3)
    bench.add(0, prompt(10, 20), images=[(2, 7, b"a"), (12, 7, b"a")])
    assert [bench.step()[0] for _ in range(4)] == [9, 3, 7, 1]
