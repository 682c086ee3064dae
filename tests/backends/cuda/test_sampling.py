"""The conformance suite on the cuda backend, and the corners of its search for a top-k cut."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.backends.test_sampling import *  # noqa: F403
from tests.backends.test_sampling import PLAIN, positions, sample


@pytest.mark.parametrize(
    ("logits", "kept"),
    [
        ([-0.0, 0.0, -0.0, 0.0], {0, 1}),
        ([-3.0, -1.0, -3.0, -3.0], {0, 1}),
        ([-np.inf, -np.inf, 5.0, -np.inf], {2}),
    ],
)
def test_top_k_cuts_through_ties_at_any_sign(backend, logits, kept):
    draws = positions(replace(PLAIN, temperature=100.0, top_k=2), 6)
    assert set(sample(backend, logits, draws)) == kept


def test_top_k_keeps_tokens_that_share_a_place_in_their_pieces(backend):
    logits = np.zeros(2 * 4096 + 9, np.float32)
    logits[[5, 4096 + 5, 2 * 4096 + 5, 7]] = 4, 2, 3, 1
    draws = positions(replace(PLAIN, temperature=100.0, top_k=2), 6)
    assert set(sample(backend, logits, draws)) == {5, 2 * 4096 + 5}
