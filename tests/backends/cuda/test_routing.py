"""The conformance suite for experts that are chosen, weighted or built in other ways."""

from tests.backends.test_routing import *  # noqa: F403

USUAL = (
    "test_experts_are_chosen_weighted_and_run_as_defined[gpt-oss]",
    "test_experts_are_chosen_weighted_and_run_as_defined[Nemotron-H]",
)
