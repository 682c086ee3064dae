import contextlib
import os
import sys

import pytest

from tests.cluster import real_ray
from tests.cluster.ray_stand_in import StandIn

NODES = {"127.0.0.1": {"CPU": 2}, "127.0.0.2": {"CPU": 2}}


@pytest.fixture
def ray_cluster(monkeypatch):
    """Two nodes of a stand-in, or under `make test-ray` of Ray itself."""
    if real_ray.VARIABLE in os.environ:
        with contextlib.closing(real_ray.RealCluster(NODES)) as cluster:
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
            yield cluster
    else:
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setitem(sys.modules, "ray", StandIn(NODES))
        yield sys.modules["ray"]
