import uvloop

from tests.chaos import FAULTS, run_chaos


def test_a_short_run_of_every_fault_loses_nothing(tiny_model, own_sockets):
    report = uvloop.run(run_chaos(tiny_model, seed=0, requests=200, faults=12))
    assert report["faults"] == dict.fromkeys(FAULTS, 2)
