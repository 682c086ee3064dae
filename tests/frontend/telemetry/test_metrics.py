import asyncio
from types import SimpleNamespace

from engine_core.frontend.telemetry.metrics import ThroughputLog
from engine_core.frontend.telemetry.stats import IterationStats
from engine_core.proto.messages import SchedulerStats


def test_the_log_leaves_out_the_last_load_of_a_core_that_was_lost(caplog):
    loads = SchedulerStats(num_running_reqs=2), SchedulerStats(num_running_reqs=5)
    cores = [SimpleNamespace(stats=load) for load in loads]

    async def main():
        log = ThroughputLog(0.001, "", lambda: cores)
        for rank in range(2):
            log.record(IterationStats(engine_index=rank, num_generation_tokens=1))
        cores[1].stats = None
        while not caplog.messages:
            await asyncio.sleep(0)

    caplog.set_level("INFO", "engine_core")
    asyncio.run(main())
    assert "; 2 running, 0 waiting" in caplog.messages[0]
