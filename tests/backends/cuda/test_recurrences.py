"""The conformance suite on the cuda backend, and that no program reads what another writes."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_core.backends.batch import StateMoves
from engine_core.backends.cuda.state_plan import EARLIER_ROWS, HEADER, RUN_FIELDS, plan_states
from tests.backends.batches import Chunk, make_batch
from tests.backends.cuda.conftest import ON_GPU
from tests.backends.operations import assert_same_bits, normal
from tests.backends.test_recurrences import *  # noqa: F403
from tests.backends.test_recurrences import Convolution, DeltaRule, Mamba2, Slots

USUAL = (
    "test_a_layer_computes_its_definition[DeltaRule-1-2-100-11]",
    "test_a_layer_computes_its_definition[Mamba2-2-4-5-21]",
    "test_a_sequence_goes_on_from_any_row_that_wrote_a_slot[Convolution-21-4-silu-3]",
    "test_a_long_chunk_may_overwrite_the_tail_that_it_starts_from",
    "test_only_the_run_that_reads_a_slot_writes_it",
)

if not ON_GPU:

    @pytest.fixture(
        params=[
            (Convolution, 600, 4, "silu"),
            (Convolution, 7, 2, None),
            (Convolution, 21, 4, "silu", 3),
            (DeltaRule, 1, 2, 100, 11),  # two tiles a head, both with a ragged edge
            (DeltaRule, 3, 3, 7, 37),
            (Mamba2, 2, 4, 5, 21, (0.1, 0.9)),
        ],
        ids=lambda param: "-".join([param[0].__name__, *map(str, param[1:5])]),
    )
    def layer(request, random):
        """With few heads, since the interpreter takes each through each token by itself."""
        return request.param[0](random, *request.param[1:])


def test_a_long_chunk_may_overwrite_the_tail_that_it_starts_from(backend, random):
    layer = Convolution(random, 5, 6, None, 3)  # the longest tail
    x, slots = normal(random, 45, 5), Slots(backend, layer, random)
    whole = slots.run_steps([x], [[(0, 0, 45)]])
    assert_same_bits(slots.run_steps([x], [[(0, 0, 2)], [(0, 2, 41)], [(0, 41, 45)]]), whole)
    np.testing.assert_allclose(whole, layer.expected(x), atol=1e-5)


@given(st.lists(st.tuples(st.integers(1, 50), st.booleans()), min_size=1, max_size=5), st.randoms())
def test_only_the_run_that_reads_a_slot_writes_it(sequences, random):
    batch = make_batch(*(Chunk([0] * rows, 0, [0]) for rows, _ in sequences))
    reads = np.int32([index if goes_on else -1 for index, (_, goes_on) in enumerate(sequences)])
    writes = np.full(len(batch.positions), -1, np.int32)
    for index, (rows, _) in enumerate(sequences):  # its own slot, and a snapshot
        for slot in index, 5 + index:
            writes[batch.row_starts[index] + random.randrange(rows)] = slot
    moves = StateMoves(np.arange(10, dtype=np.int32)[:, None], reads, writes)
    plan = plan_states(replace(batch, states=moves), 16)
    targets, covered, written = plan[plan[1] :], [], {}
    runs = plan[HEADER.value : plan[1]].reshape(plan[0], RUN_FIELDS.value).tolist()
    for first, end, source, late in runs:
        assert (source == EARLIER_ROWS.value) == (first not in batch.row_starts)
        own = {row: plan[targets[row]] for row in range(first, end) if targets[row] >= 0}
        own |= {late: plan[source]} if late >= 0 else {}
        assert all(source >= 0 and slot == plan[source] for slot in {*own.values()} & {*reads})
        covered, written = [*covered, *range(first, end)], written | own
    assert sorted(covered) == list(range(len(writes)))
    assert written == {row: slot for row, slot in enumerate(writes) if slot >= 0}
