from collections import defaultdict
from concurrent.futures import Future

from engine_core import RequestFailedError
from engine_core.core.output_checks import OutputChecks
from engine_core.proto.messages import EngineCoreOutput

KEY = (b"client", 3)
LAST = EngineCoreOutput(3, 5, [10, 11, 1], None, "stop")


def holding():
    verdict = Future()
    checks = OutputChecks(lambda key: verdict)
    assert not checks.holds(KEY, EngineCoreOutput(3, 5, [10], None, "length"))
    assert checks.holds(KEY, LAST)
    return checks, verdict


def released(checks):
    checks.release(outputs := defaultdict(list), 0)
    return outputs[b"client"]


def test_stop_is_said_only_once_the_output_is_known_to_be_valid():
    checks, verdict = holding()
    assert released(checks) == []
    verdict.set_result(None)
    assert released(checks) == [LAST] and not checks


def test_an_invalid_output_keeps_its_text_and_ends_with_the_error():
    checks, verdict = holding()
    verdict.set_exception(RequestFailedError("why"))
    text, end = released(checks)
    assert text == EngineCoreOutput(3, 5, [10, 11])
    assert (end.start, end.finish_reason, end.failure.message) == (7, "error", "why")


def test_an_abort_cancels_the_check_and_counts_only_what_was_delivered():
    checks, verdict = holding()
    assert checks.drop(KEY) == 5
    assert verdict.cancelled() and released(checks) == []
