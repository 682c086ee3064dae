"""From the models that the operator listed to a client for each, whose cores are ready.

Each model has a pool of its own, so its cores' ranks, restarts and losses concern no other model.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from engine_core.client.core_client import CoreClient
from engine_core.client.discovery import SCHEME
from engine_core.client.launch.together import ModelLaunch, launch_together
from engine_core.frontend.api.config import (
    ModelOptions,
    ModelPlan,
    ServingConfig,
    check_adapter_name,
)
from engine_core.frontend.pipeline.lora import read_adapter
from engine_core.proto.config import PoolConfig
from engine_core.proto.errors import ConfigError, EngineDeadError, InvalidRequestError
from engine_core.proto.messages import AdapterRef, CoreInfo


class OpenedModel(NamedTuple):
    client: CoreClient
    serving: ServingConfig

    @property
    def names(self) -> list[str]:
        return self.serving.options.names(self.client.info.model)


@contextlib.contextmanager
def open_models(
    plans: Sequence[ModelPlan],
    meanwhile: Callable[[], object] = lambda: None,
    memory_bytes: int | None = None,
) -> Iterator[list[OpenedModel]]:
    """Mistakes that need no model are found before one loads. `meanwhile` is work for this thread,
    and is called only if there are launched cores to wait for."""
    servings = []
    for plan in plans:
        with _blaming(plan, plans):
            servings.append(ServingConfig(plan.options, plan.options.read_chat_template()))
            _check_adapter_names(plan.options, plan.known_names)
    _check_distinct([*plan.known_names, *plan.options.adapter_paths()] for plan in plans)
    with contextlib.ExitStack() as stack:
        models = []
        for plan, serving, clients in zip(
            plans, servings, _launch(plans, meanwhile, memory_bytes, stack), strict=True
        ):
            with _blaming(plan, plans):
                models += [_with_adapters(OpenedModel(client, serving)) for client in clients]
        _check_distinct([*model.names, *model.serving.adapters] for model in models)
        for model in models if len(models) > 1 else ():
            model.client.name_in_logs(model.names[0])
        yield models


def _launch(
    plans: Sequence[ModelPlan],
    meanwhile: Callable[[], object],
    memory_bytes: int | None,
    stack: contextlib.ExitStack,
) -> list[list[CoreClient]]:
    """Each plan's clients: one, unless its addresses lead to several models."""
    clients: list[list[CoreClient]] = [[] for _ in plans]
    launches = {}
    for place, plan in enumerate(plans):
        if plan.engine:
            launches[place] = ModelLaunch(plan.known_names[0], plan.engine, plan.pool)
        else:
            clients[place] += (stack.enter_context(contextlib.closing(c)) for c in _connect(plan))
    if len(plans) == len(launches) == 1 and memory_bytes is None:
        launched = [CoreClient.launch(launches[0].config, launches[0].options, meanwhile)]
    else:
        launched = launch_together(list(launches.values()), memory_bytes, meanwhile)
    for place, client in zip(launches, launched, strict=True):
        clients[place].append(stack.enter_context(contextlib.closing(client)))
    return clients


def _connect(plan: ModelPlan) -> Iterator[CoreClient]:
    """Cores are asked for their models one by one only if they will not share a pool."""
    try:
        whole = CoreClient.connect(plan.addresses, None, plan.pool)
    except ConfigError:
        fixed = [each for each in plan.addresses if not each.startswith(SCHEME)]
        groups = group_by_model({each: describe_core(each, plan.pool) for each in fixed})
        if len(groups) < 2:
            raise
        if len(fixed) < len(plan.addresses):
            raise ConfigError(
                f"The cores are of {len(groups)} models, and a {SCHEME} name could belong to any. "
                "Give each model its own `connect` in a --config file."
            ) from None
    else:
        yield whole
        return
    for addresses in groups:
        yield CoreClient.connect(addresses, None, plan.pool)


def describe_core(address: str, options: PoolConfig, timeout: float | None = None) -> CoreInfo:
    with contextlib.closing(CoreClient.connect([address], timeout, options)) as client:
        return client.info


def group_by_model(cores: dict[str, CoreInfo]) -> list[list[str]]:
    """The addresses of each model. Cores are of one model if they have one name, or one set of
    weights for one task. If such cores give other bits, their pool refuses them, where two pools
    would hide the mistake."""

    def contents(info: CoreInfo) -> object:
        return info.fingerprint.get("weights"), info.supported_tasks

    groups: list[list[str]] = []
    for address, info in cores.items():
        for group in groups:
            if any(
                cores[at].model == info.model or contents(cores[at]) == contents(info)
                for at in group
            ):
                group.append(address)
                break
        else:
            groups.append([address])
    return groups


def _with_adapters(model: OpenedModel) -> OpenedModel:
    options, client = model.serving.options, model.client
    _check_adapter_names(options, model.names)
    adapters: dict[str, AdapterRef] = {}
    for name, path in options.adapter_paths().items():
        with _blaming_adapter(name, path):
            adapters[name] = client.wait(read_adapter(client, path))
    return model._replace(serving=ServingConfig(options, model.serving.template, adapters))


def _check_adapter_names(options: ModelOptions, model_names: list[str]) -> None:
    for name, path in options.adapter_paths().items():
        with _blaming_adapter(name, path):
            check_adapter_name(name, model_names)


def _check_distinct(names_by_model: Iterable[list[str]]) -> None:
    taken: set[str] = set()
    for names in names_by_model:
        if twice := next((name for name in names if name in taken), None):
            raise ConfigError(
                f"Two models have the name {twice!r}, and a request could mean either. Flags apply "
                "to every model: to give each its own served-model-name or lora-modules, list them "
                "under `models:` in a --config file."
            )
        taken.update(names)


@contextlib.contextmanager
def _blaming_adapter(name: str, path: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise ConfigError(f"--lora-modules {name}={path}: {error}") from None


@contextlib.contextmanager
def _blaming(plan: ModelPlan, plans: Sequence[ModelPlan]) -> Iterator[None]:
    """Among several models, say which one an error is about."""
    try:
        yield
    except (ConfigError, EngineDeadError) as error:
        if len(plans) == 1:
            raise
        name = [*plan.known_names, *plan.addresses][0]
        raise type(error)(f"{name}: {error}") from None
