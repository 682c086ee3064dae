"""The conformance suite, on the cuda backend."""

from tests.backends.test_ngrams import *  # noqa: F403

USUAL = (
    "test_a_token_that_was_just_picked_is_hashed_and_kept",
    "test_a_root_score_keeps_its_sign_and_has_a_least_size",
)
