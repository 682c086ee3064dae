"""A core that a launcher owns. It exits when its standard input closes, even while loading."""

import logging
import os
import sys
import threading
from concurrent.futures import Future
from functools import partial
from typing import BinaryIO

import msgspec

from engine_core.proto.address import is_tcp, remove_socket_files
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import EngineError
from engine_core.proto.launch import (
    LOG_FORMAT,
    Launch,
    lasting_objects,
    take_answer_pipe,
    take_report_pipe,
)
from engine_core.proto.secret import read_keys
from engine_core.proto.survey import SurveyOrder

with lasting_objects():
    from engine_core.backends.numa import bind_core
    from engine_core.backends.select import place_core
    from engine_core.core.assembly import assemble_engine
    from engine_core.core.engine import EngineCore
    from engine_core.core.loop import run_core
    from engine_core.core.ranks.team import abandon_core


def main() -> None:
    # Not `sys.stdin`, whose lock the interpreter needs as it exits.
    orders = open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)  # noqa: SIM115
    if not (line := orders.readline()):
        return
    launch = msgspec.json.decode(line, type=Launch | SurveyOrder)
    logging.basicConfig(format=LOG_FORMAT)
    if isinstance(launch, SurveyOrder):
        return _answer_survey(launch, orders)
    logging.getLogger("engine_core").setLevel(launch.log_level)
    context: Future[int | None] = Future()
    arguments = orders, context, launch.address
    threading.Thread(target=_follow_launcher, args=arguments, daemon=True).start()

    report = take_report_pipe()

    def assemble(config: EngineConfig) -> EngineCore:
        abandon = partial(abandon_core, launch.address, report)
        engine = assemble_engine(
            config, launch.machine_shares, abandon, context.result, launch.share
        )
        report(None, engine.info.max_model_len)
        return engine

    try:
        keys = read_keys(None) if is_tcp(launch.address) else None
        config = place_core(launch.config, launch.seat or 0)
        if launch.seat is not None:
            config = bind_core(config, launch.seat, launch.machine_shares)
        run_core(config, launch.address, assemble, keys=keys)
    except EngineError as error:
        report(str(error))
        sys.exit(1)


def _answer_survey(order: SurveyOrder, orders: BinaryIO) -> None:
    """It logs only warnings, since each model's core will say the rest."""
    from engine_core.core.survey import survey

    threading.Thread(target=lambda: orders.read() or os._exit(0), daemon=True).start()
    take_answer_pipe()(survey(order.models))


def _follow_launcher(orders: BinaryIO, context: Future[int | None], address: str) -> None:
    if (line := orders.readline()).endswith(b"\n"):
        context.set_result(msgspec.json.decode(line, type=int | None))
        orders.read()
    remove_socket_files(address)
    os._exit(0)


if __name__ == "__main__":
    main()
