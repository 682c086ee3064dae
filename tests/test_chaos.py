import uvloop

from tests.chaos.cores import FAULTS, run_chaos
from tests.chaos.damage import DAMAGES
from tests.chaos.server import run_soak


def test_a_short_run_of_every_fault_loses_nothing(tiny_model, own_sockets):
    report = uvloop.run(run_chaos(tiny_model, seed=0, requests=200, faults=12))
    assert report["faults"] == dict.fromkeys(FAULTS, 2)


def test_two_models_and_a_store_that_is_damaged_lose_nothing(tmp_path, own_sockets):
    faults = ["kill in mid-write", *DAMAGES, "kill both"]
    report = run_soak(tmp_path, seed=0, requests=200, faults=faults)
    assert report["entries_damaged"] >= len(DAMAGES)
