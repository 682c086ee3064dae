"""The conformance suite, on the cuda backend."""

from tests.backends.test_experts import *  # noqa: F403
