"""What a launcher and the core that it owns say over the core's standard input and output.

The launcher writes one `Launch` as a line of JSON and keeps the pipe open; the core exits when it
closes. The core answers with one `Launched` line.
"""

import msgspec

from engine_core.proto.config import EngineConfig

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


class Launch(msgspec.Struct):
    config: EngineConfig
    address: str
    log_level: int
    machine_shares: int  # by default the core takes one in this many of the CPUs and the memory


class Launched(msgspec.Struct):
    error: str | None = None  # why the core could not start
