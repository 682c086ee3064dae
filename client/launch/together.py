"""Launches several models on one machine, and divides its processors and memory among them.

Models that do not fit together are each loaded once at the start, group by group. So a mistake in
any shows at once, and each has its description and its tokenizer even while it is not loaded.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple

import msgspec

from engine_core.client.core_client import CoreClient
from engine_core.client.launch.launcher import Launcher
from engine_core.client.launch.process import take_core
from engine_core.client.launch.supervisor import exit_reason, send_line
from engine_core.client.residency.budget import Budget, Claim, Needs, fit
from engine_core.client.residency.keeper import Keeper
from engine_core.proto.address import socket_folder
from engine_core.proto.config import EngineConfig, PoolConfig
from engine_core.proto.errors import ConfigError, EngineDeadError
from engine_core.proto.launch import Board, Share
from engine_core.proto.survey import HOST, Survey, SurveyOrder

logger = logging.getLogger(__name__)

SLOT_BYTES = 8
SPARE_SLOTS = 16
"""On the board, for cores that are added later."""


class ModelLaunch(NamedTuple):
    name: str
    config: EngineConfig
    options: PoolConfig = PoolConfig()


def launch_together(
    models: Sequence[ModelLaunch],
    memory_bytes: int | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> list[CoreClient]:
    """A client for each. `memory_bytes` is the most of the host's memory that they may take, and
    `meanwhile` is work for this thread while it waits."""
    with contextlib.ExitStack() as stack:
        clients = {}
        for model in models:
            client = CoreClient(model.options, model.config)
            clients[stack.enter_context(contextlib.closing(client))] = model
            client.name_in_logs(model.name)
        local = {c: m for c, m in clients.items() if m.options.data_parallel_backend != "ray"}
        if len(local) > 1 or (local and memory_bytes):
            _share_machine(local, memory_bytes, meanwhile)
        _load({client: model for client, model in clients.items() if not client.cores()})
        stack.pop_all()
    return list(clients)


def _share_machine(
    models: dict[CoreClient, ModelLaunch], memory_bytes: int | None, meanwhile: Callable[[], object]
) -> None:
    clients, launches = list(models), list(models.values())
    launchers = [client.launcher for client in clients if client.launcher]
    survey = _survey(launches, meanwhile)
    claims = [
        Claim(model.name, estimate, model.options.data_parallel_size)
        for model, estimate in zip(launches, survey.estimates, strict=True)
    ]
    budget = Budget(claims, survey.memories, memory_bytes)
    with _nameless_file() as file:
        ranks = sum(claim.cores * claim.estimate.ranks for claim in claims)
        file.write(bytes(SLOT_BYTES * (ranks + SPARE_SLOTS)))
        for launcher, pool_bytes in zip(launchers, budget.pool_bytes, strict=True):
            launcher.cleanup.callback(os.close, descriptor := os.dup(file.fileno()))
            launcher.share = Share(Board(descriptor, survey.processors), pool_bytes)

    first, *others = budget.groups()
    _log_budget(claims, budget, takes_turns=bool(others))
    for group in reversed(others):
        _load({clients[model]: launches[model] for model in group})
        for model in group:
            launchers[model].unload()
    _load({clients[model]: launches[model] for model in first})
    keeper = Keeper(budget, launchers) if others else None
    for model, launcher in enumerate(launchers):
        launcher.check_room = partial(_check_room, budget, launchers, model)
        if keeper:
            launcher.open_link = partial(keeper.open_link, model)
            clients[model].follow_keeper(keeper.open_link(model))


def _nameless_file() -> IO[bytes]:
    """In memory if it can be, since a write to a page may wait while that is written to a disk."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("board"), "r+b")
    return tempfile.TemporaryFile(dir=socket_folder())


def _survey(models: Sequence[ModelLaunch], meanwhile: Callable[[], object]) -> Survey:
    order = SurveyOrder([(m.config, m.options.data_parallel_size) for m in models])
    with take_core() as process:
        try:
            assert process.stdout
            send_line(process, msgspec.json.encode(order))
            meanwhile()
            if not (line := process.stdout.readline()):
                raise EngineDeadError(f"The models could not be measured: {exit_reason(process)}.")
        finally:
            process.kill()
    survey = msgspec.json.decode(line, type=Survey)
    if survey.error:
        raise ConfigError(f"{models[len(survey.estimates)].name}: {survey.error}")
    return survey


def _load(models: dict[CoreClient, ModelLaunch]) -> None:
    """All at once."""
    joining = []
    for client, model in models.items():
        with _blaming(model):
            joining += [
                (client, client.add_core()) for _ in range(model.options.data_parallel_size)
            ]
    for client, joined in joining:
        with _blaming(models[client]):
            client.wait(joined)
            client.model_files()


@contextlib.contextmanager
def _blaming(model: ModelLaunch) -> Iterator[None]:
    try:
        yield
    except (ConfigError, EngineDeadError) as error:
        raise type(error)(f"{model.name}: {error}") from None


def _check_room(
    budget: Budget, launchers: Sequence[Launcher], model: int, seats: Collection[int]
) -> None:
    """For one more core of a model, which would then have cores in these seats."""
    others = [i for i, each in enumerate(launchers) if each.is_loaded and i != model]
    needs = [budget.needs(other, launchers[other].seats) for other in others]
    if not fit(budget.capacity, [*needs, budget.uncapped_needs(model, seats)]):
        names = " and ".join(str(launchers[other].name) for other in others)
        beside = names and f", beside {names}"
        raise ConfigError(
            f"There is no memory for another core of {launchers[model].name}: it would need about "
            f"{_megabytes(budget.uncapped_needs(model, seats))} in all{beside}. The models may "
            f"take {_megabytes(budget.capacity)}. Give it a higher data_parallel_size at start-up."
        )


def _log_budget(claims: Sequence[Claim], budget: Budget, takes_turns: bool) -> None:
    sizes = (f"{c.name} {_megabytes(budget.needs(model))}" for model, c in enumerate(claims))
    logger.info("The models may take %s: %s.", _megabytes(budget.capacity), "; ".join(sizes))
    if takes_turns:
        logger.info("They do not fit together. Each is loaded once now, and later on demand.")


def _megabytes(needs: Needs) -> str:
    return " and ".join(
        f"{size / 1e6:,.0f} MB{'' if device == HOST else f' of {device}'}"
        for device, size in needs.items()
    )
