"""`pytest --quick`, which is `make test-quick`: one case of every test that needs nothing slow.

A test is skipped at the moment when it starts a process of its own or asks the hub for a model. The
cores and servers that a whole session shares do run. Triton's tests and those marked `slow` do not.
"""

import subprocess
import threading

import pytest

from engine_core.client.launch.launcher import Launcher
from engine_core.models import hub_cache


class Quick:
    def __init__(self):
        self._sharing = False

    def pytest_ignore_collect(self, collection_path):
        return collection_path.name == "cuda" or None

    @pytest.hookimpl(trylast=True)  # after -k has chosen
    def pytest_collection_modifyitems(self, config, items):
        """The last case, since the first is often a baseline such as the reference backend."""
        last = {item.nodeid.partition("[")[0]: item for item in items}
        kept = {item for item in last.values() if not item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self):
        import huggingface_hub
        from transformers.utils import hub

        slow_calls = [
            (subprocess.Popen, "__init__", "it starts a process"),
            (Launcher, "launch", "it launches a core"),
            (huggingface_hub, "snapshot_download", "it needs the hub"),
            (hub_cache, "find_snapshot", "it needs the hub"),
            (hub, "hf_hub_download", "it needs the hub"),
        ]
        with pytest.MonkeyPatch.context() as patch:
            for owner, name, reason in slow_calls:
                patch.setattr(owner, name, self._skipping(getattr(owner, name), reason))
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        before, self._sharing = self._sharing, fixturedef.scope == "session"
        try:
            return (yield)
        finally:
            self._sharing = before

    def _skipping(self, function, reason):
        def call(*arguments, **options):
            # Only the test's own thread can skip it.
            if threading.current_thread() is threading.main_thread() and not self._sharing:
                pytest.skip(f"--quick: {reason}")
            return function(*arguments, **options)

        return call
