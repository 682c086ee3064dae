"""The conformance suite, on the cuda backend."""

from tests.backends.test_adapters import *  # noqa: F403
