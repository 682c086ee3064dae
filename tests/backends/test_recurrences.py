"""Convolutions, the gated delta rule and Mamba-2, and the slots that hold their state."""

import dataclasses
import functools
from itertools import chain

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.batch import StateMoves
from engine_core.backends.interface import Decay, StateShape
from engine_core.backends.pages import StatePlace
from tests.backends.batches import Chunk, interleave, make_batch
from tests.backends.definitions import ACTIVATIONS
from tests.backends.operations import (
    assert_same_bits,
    empty_columns,
    normal,
    upload,
    upload_columns,
)

SLOTS = 6
sigmoid = ACTIVATIONS["sigmoid"]


class Weighted:
    @functools.cached_property
    def held(self):
        """Uploads each of its weights once, since a recorded pass may not."""
        return functools.cache(lambda backend, name: upload(backend, getattr(self, name)))


class Convolution(Weighted):
    def __init__(self, random, channels, taps, activation, dilation=1):
        self.shape, self.activation = StateShape(channels, taps, dilation=dilation), activation
        self.inputs = self.outputs = channels
        self.weights, self.bias = normal(random, taps, channels), normal(random, channels)
        self.bias *= activation is not None

    def run(self, backend, cache, batch, x, out):
        bias = self.held(backend, "bias") if self.activation else None
        weights = self.held(backend, "weights")
        cache.convolve(batch, x, weights, out, bias=bias, activation=self.activation)

    def expected(self, x):
        spread = np.kron(self.weights[::-1], np.eye(self.shape.dilation, 1))
        channels = zip(x.T, spread.T, strict=True)
        sums = np.transpose([np.convolve(own, taps)[: len(x)] for own, taps in channels])
        return ACTIVATIONS[self.activation](sums + self.bias)


class Recurrence(Weighted):
    """An input is what the operation reads first, then steps, then strengths."""

    def __init__(self, random, groups, heads, key_dim, value_dim, limits=(0, np.inf)):
        self.shape, self.groups = StateShape(1, 2, heads, key_dim, value_dim), groups
        self.outputs = heads * value_dim
        self.width = self.outputs + 2 * groups * key_dim
        self.inputs, self.limits = self.width + 2 * heads, limits
        self.log_rate, self.step_bias, self.skip = 2 * normal(random, 3, heads) - 1

    def operands(self, backend, x):
        decay = Decay(self.held(backend, "log_rate"), self.held(backend, "step_bias"), self.limits)
        heads = self.shape.heads
        return x[:, : self.width], x[:, self.width : -heads], x[:, -heads:], decay

    def steps(self, x):
        steps = np.logaddexp(0, x[:, self.width : -self.shape.heads] + self.step_bias)
        steps = steps.clip(*self.limits)
        return steps, -np.exp(self.log_rate.astype(np.float64)) * steps

    def by_head(self, x):
        halves = x.reshape(len(x), 2, self.groups, -1).swapaxes(0, 1)
        return halves.repeat(self.shape.heads // self.groups, axis=2)


class DeltaRule(Recurrence):
    def run(self, backend, cache, batch, x, out):
        cache.delta_rule(batch, *self.operands(backend, x), out)

    def expected(self, x):
        """In the paper's form: S = decay * (I - strength * k k') S + strength * k v'."""
        heads, key_dim, value_dim = self.shape[2:5]
        both = self.by_head(x[:, : self.width - self.outputs])
        queries, keys = both / np.sqrt(np.square(both).sum(axis=-1, keepdims=True) + 1e-6)
        values = x[:, self.width - self.outputs : self.width].reshape(len(x), heads, 1, -1)
        decays, strengths = np.exp(self.steps(x)[1]), sigmoid(x[:, -heads:])
        state, results = np.zeros((heads, key_dim, value_dim)), []
        for q, k, v, decay, strength in zip(queries, keys, values, decays, strengths, strict=True):
            written = strength[:, None, None] * k[:, :, None]
            kept = decay[:, None, None] * (np.eye(key_dim) - written * k[:, None])
            state = kept @ state + written * v
            results.append(np.einsum("hk,hkv->hv", q, state).ravel() / np.sqrt(key_dim))
        return np.array(results)


class Mamba2(Recurrence):
    def run(self, backend, cache, batch, x, out):
        xbc, steps, _, decay = self.operands(backend, x)
        cache.mamba2(batch, xbc, steps, decay, self.held(backend, "skip"), out)

    def expected(self, x):
        """In its dual form, as attention with no softmax and no state."""
        values = x[:, : self.outputs].reshape(len(x), self.shape.heads, -1)
        (b, c), (steps, logs) = self.by_head(x[:, self.outputs : self.width]), self.steps(x)
        totals = logs.cumsum(axis=0).T
        kept = np.tril(np.exp((totals[:, :, None] - totals[:, None]).clip(max=0)))
        weights = np.einsum("thk,shk->hts", c, b) * kept * steps.T[:, None]
        results = np.einsum("hts,shv->thv", weights, values) + self.skip[:, None] * values
        return results.reshape(len(x), -1)


@pytest.fixture(
    params=[
        (Convolution, 600, 4, "silu"),
        (Convolution, 7, 2, None),
        (Convolution, 21, 4, "silu", 3),
        (DeltaRule, 1, 2, 128, 64),
        (DeltaRule, 3, 3, 7, 37),
        (Mamba2, 2, 18, 16, 32),
        (Mamba2, 1, 3, 5, 21, (0.1, 0.9)),
    ],
    ids=lambda param: "-".join([param[0].__name__, *map(str, param[1:5])]),
)
def layer(request, random):
    return request.param[0](random, *request.param[1:])


class Slots:
    """A layer's state in scattered pages, two pieces to a page, all of them NaN at first."""

    def __init__(self, backend, layer, random):
        self.backend, self.layer = backend, layer
        room = max(-(-floats // 16) * 64 for _, floats in layer.shape.sizes)
        spots = np.int32([divmod(i, 2) for i in range(1 + layer.shape.heads)]) * np.int32([1, room])
        self.pages = random.permutation(SLOTS * len(spots)).astype(np.int32).reshape(SLOTS, -1)
        self.memory = backend.new_pages(self.pages.size, 2 * room)
        self.memory[:] = 255
        pieces = zip((spots[:1], spots[1:]), layer.shape.sizes, strict=False)
        places = [StatePlace(self.memory, own, floats) for own, (_, floats) in pieces]
        self.cache = backend.new_state_cache(places, layer.shape)

    def bytes_of(self, slots):
        pages = self.memory[self.pages[slots].ravel().tolist()]
        return np.asarray(pages.cpu() if hasattr(pages, "cpu") else pages)

    def batch(self, reads, writes):
        batch = make_batch(*(Chunk([0] * len(own), 0, [0]) for own in writes))
        moves = StateMoves(self.pages, np.int32(reads), np.int32(list(chain(*writes))))
        return dataclasses.replace(batch, states=moves)

    def run(self, *chunks):
        """Of (rows, the slot to read, the slot to write after each). A spare row follows them."""
        rows, reads, writes = zip(*chunks, strict=True)
        batch, x = self.batch(reads, writes), np.vstack([*rows, rows[0][:1] * np.nan])
        out = empty_columns(self.backend, len(x), self.layer.outputs)
        self.layer.run(self.backend, self.cache, batch, upload_columns(self.backend, x), out)
        return np.split(self.backend.read(out)[:-1], batch.row_starts[1:-1])

    def run_steps(self, sequences, steps):
        results = [[] for _ in sequences]
        for step in steps:
            chunks = [
                (sequences[i][at:end], i if at else -1, [-1] * (end - at - 1) + [i])
                for i, at, end in step
            ]
            for (index, _, _), piece in zip(step, self.run(*chunks), strict=True):
                results[index].append(piece)
        return np.vstack(list(chain(*results)))


def test_a_layer_computes_its_definition(backend, traits, layer, random):
    lengths = traits.size([1, 2, 45], [1, 2, 12])
    sequences = [2 * normal(random, length, layer.inputs) for length in lengths]
    actual = Slots(backend, layer, random).run_steps(sequences, interleave(lengths, 20, random))
    expected = np.vstack([layer.expected(x.astype(np.float64)) for x in sequences])
    assert_allclose(actual, expected, atol=2e-6 * abs(expected).max())


def test_bits_depend_on_no_chunk_company_slot_or_thread(
    make_invariant_backend, traits, layer, random
):
    lengths = traits.size([3, 20, 70], [3, 6])
    sequences = [normal(random, length, layer.inputs) for length in lengths]
    whole = [[(index, 0, length)] for index, length in enumerate(lengths)]
    alone = Slots(make_invariant_backend(1), layer, random).run_steps(sequences, whole)
    for threads, most in traits.size([(1, 1), (2, 5), (5, 40)], [(1, 3)]):
        slots = Slots(make_invariant_backend(threads), layer, random)
        assert_same_bits(slots.run_steps(sequences, interleave(lengths, most, random)), alone)


def test_a_sequence_goes_on_from_any_row_that_wrote_a_slot(backend, layer, random):
    x, slots = normal(random, 12, layer.inputs), Slots(backend, layer, random)
    expected = layer.expected(x.astype(np.float64))
    slots.run((x[:3], -1, [-1, -1, 0]))
    slots.run((x[3:9], 0, [0, 1, -1, 2, -1, -1]))  # its own slot first, and its last row none
    before = slots.bytes_of(slice(3))
    starts = {0: 4, 1: 5, 2: 7}
    chunks = [(x[at:], slot, [-1] * (11 - at) + [3 + slot]) for slot, at in starts.items()]
    results = slots.run(*chunks, (x[4:], 0, [-1] * 8))  # two sequences read one snapshot
    for actual, at in zip(results, [*starts.values(), 4], strict=True):
        assert_allclose(actual, expected[at:], atol=2e-6 * abs(expected).max())
    assert_array_equal(slots.bytes_of(slice(3)), before)


def test_nan_reaches_no_earlier_row_and_no_other_sequence(make_invariant_backend, layer, random):
    x, other = normal(random, 2, 9, layer.inputs)
    slots, writes = Slots(make_invariant_backend(), layer, random), [-1] * 9
    healthy = slots.run((x, -1, writes), (other, -1, writes))
    x[5] = np.nan
    broken, beside = slots.run((x, -1, writes), (other, -1, writes))
    assert_same_bits(broken[:5], healthy[0][:5])
    assert_same_bits(beside, healthy[1])
    assert np.isnan(broken[[5, 5 + layer.shape.dilation]]).all()


def test_a_recorded_pass_follows_the_batchs_slots(backend, layer, random):
    x, slots = normal(random, 3, layer.inputs), Slots(backend, layer, random)
    row, out = backend.empty(1, layer.inputs), backend.empty(1, layer.outputs)
    replay = backend.record(lambda batch: layer.run(backend, slots.cache, batch, row, out))
    for index, (read, write) in enumerate([(-1, 4), (4, 2), (2, 2)]):
        backend.write(row, x[index, None])
        replay(slots.batch([read], [[write]]))
    expected = layer.expected(x.astype(np.float64))
    assert_allclose(backend.read(out), expected[2:], atol=2e-6 * abs(expected).max())


@pytest.mark.parametrize("size", [-100, -12, 30, 1e6])
def test_tiny_and_huge_steps_keep_their_digits(backend, random, size):
    layer, x = Mamba2(random, 1, 1, 4, 3), abs(normal(random, 4, 13))
    layer.skip[:], x[:, -2] = 0, size
    (actual,) = Slots(backend, layer, random).run((x, -1, [-1] * 4))
    assert_allclose(actual, layer.expected(x.astype(np.float64)), rtol=1e-5, atol=1e-30)


def test_operands_that_do_not_fit_raise(make_invariant_backend, layer, random):
    backend = make_invariant_backend()
    slots, empty = Slots(backend, layer, random), backend.empty
    batch, x, out = slots.batch([-1], [[-1, 0]]), empty(2, layer.inputs), empty(2, layer.outputs)
    for mistake in [
        (dataclasses.replace(batch, states=None), x, out),
        (slots.batch([SLOTS], [[-1, 0]]), x, out),
        (batch, x[:1], out[:1]),
        (batch, x, out[:, 1:]),
        (batch, x[:, 1:], out),
    ]:
        with pytest.raises(ValueError):
            layer.run(backend, slots.cache, *mistake)
