"""The conformance suite, on the cuda backend."""

from tests.backends.test_rows import *  # noqa: F403
