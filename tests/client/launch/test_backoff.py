from engine_core.client.launch.supervisor import Backoff


def test_delays_double_up_to_a_limit_and_start_over_after_a_long_life():
    backoff = Backoff()
    assert [backoff.delay_after(1) for _ in range(8)] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5]
    assert [backoff.delay_after(seconds) for seconds in (11, 0)] == [0.1, 0.2]
