"""The methods that act on the cores and not on one request, each defined once for every frontend.

Each starts some work and gives a future. On a blocking frontend it is a plain method that waits
for the future, and on an asyncio frontend a coroutine. Most are procedures of calls to every core,
as `client/control/fan_out.py` describes, and those take a `timeout` in seconds.
"""

import asyncio
import contextlib
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_args, overload

import msgspec

from engine_core.client.control.fan_out import Procedure, Targets, check_sendable
from engine_core.client.control.state_sync import RunState
from engine_core.client.control.weights import Weights, send_weights
from engine_core.client.pool import CoreStatus
from engine_core.frontend.pipeline.async_pipeline import AsyncPipeline
from engine_core.frontend.pipeline.lora import LoRARequest
from engine_core.frontend.pipeline.pipeline import Pipeline
from engine_core.proto import checks
from engine_core.proto.errors import ControlError, EngineDeadError
from engine_core.proto.messages import SLEEP_TAGS, ControlState, PauseMode, SleepTag

P = ParamSpec("P")
T = TypeVar("T")
States = dict[int, ControlState]
"""Each core's state after a call, by rank."""

DEFAULT_TIMEOUT = 600.0

_WHILE_UNLOADED: dict[str, Callable[[RunState], Any]] = {
    "is_sleeping": lambda state: bool(state.asleep),
    "is_paused": lambda state: state.paused,
    "reset_prefix_cache": lambda state: True,
    "reset_encoder_cache": lambda state: None,
}
"""The results of the calls that are no reason to load a model."""


class _Method(Generic[P, T]):
    def __init__(self, start: Callable[Concatenate[Pipeline, P], Future[T]]) -> None:
        self._start = start

    @overload
    def __get__(self, frontend: "BlockingControls", _: type) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, frontend: "AsyncControls", _: type
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...

    def __get__(self, frontend: Any, _: type) -> Any:
        if frontend is None:
            return self._start

        @functools.wraps(self._start)
        def method(*args: P.args, **kwargs: P.kwargs) -> Any:
            return frontend._complete(lambda pipeline: self._start(pipeline, *args, **kwargs))

        _pipeline, *own = inspect.signature(self._start).parameters.values()
        method.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
        return method


def _procedure(procedure: Callable[Concatenate[Targets, P], Procedure[T]]) -> _Method[P, T]:
    @functools.wraps(procedure)
    def start(pipeline: Pipeline, /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        timeout = inspect.signature(procedure).bind(None, *args, **kwargs).arguments.get("timeout")
        timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        seconds = checks.number("timeout", timeout, 0, 1e6, exclude_low=True)
        if pipeline.client.residence == "unloaded" and procedure.__name__ in _WHILE_UNLOADED:
            return _done(_WHILE_UNLOADED[procedure.__name__](pipeline.client.run_state))
        return pipeline.client.control(lambda cores: procedure(cores, *args, **kwargs), seconds)

    return _Method(start)


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


class Controls:
    @_Method
    @staticmethod
    def get_supported_tasks(pipeline: Pipeline) -> Future[tuple[str, ...]]:
        return _done(pipeline.client.info.supported_tasks)

    @_Method
    @staticmethod
    def get_cores(pipeline: Pipeline) -> Future[list[CoreStatus]]:
        """Each core's state and last report."""
        return _done(pipeline.client.cores())

    @_Method
    @staticmethod
    def add_core(
        pipeline: Pipeline, address: str | None = None, *, timeout: float | None = None
    ) -> Future[int]:
        """Attach to a core, or with no address launch one, and give its rank once it is ready."""
        return pipeline.client.add_core(address, timeout)

    @_Method
    @staticmethod
    def remove_core(pipeline: Pipeline, rank: int) -> Future[None]:
        """Move a core's requests elsewhere, and stop the core if this frontend launched it."""
        pipeline.client.remove_core(rank)
        return _done(None)

    @_Method
    @staticmethod
    def add_lora(pipeline: Pipeline, lora_request: LoRARequest) -> Future[bool]:
        """Have every core read an adapter now. It replaces any that has its id."""
        return pipeline.adapters.add(lora_request)

    @_Method
    @staticmethod
    def remove_lora(pipeline: Pipeline, lora_id: int) -> Future[bool]:
        """Gives whether there was such an adapter. Requests that use it go on."""
        return _done(pipeline.adapters.remove(lora_id))

    @_Method
    @staticmethod
    def list_loras(pipeline: Pipeline) -> Future[set[int]]:
        return _done(pipeline.adapters.ids())

    @_procedure
    @staticmethod
    def sleep(
        targets: Targets, level: int = 1, mode: PauseMode = "abort", *, timeout: float | None = None
    ) -> Procedure[States]:
        """Level 0 stops scheduling, 1 also drops the KV pool and moves the weights off the device,
        and 2 drops the weights too. `mode` is as for `pause_generation`."""
        level = checks.integer("level", level, 0, 2)
        return (yield from _stop(targets, mode, "sleep", level, mode))

    @_procedure
    @staticmethod
    def wake_up(
        targets: Targets, tags: Sequence[SleepTag] | None = None, *, timeout: float | None = None
    ) -> Procedure[States]:
        """Wake everything, or only some of "weights", "kv_cache" and "scheduling"."""
        listed = isinstance(tags, list | tuple) and all(tag in SLEEP_TAGS for tag in tags)
        if tags is not None and not listed:
            checks.refuse("tags", f"a list of some of {', '.join(SLEEP_TAGS)}", tags)
        return _states((yield targets.call("wake_up", tags)))

    @_procedure
    @staticmethod
    def is_sleeping(targets: Targets, *, timeout: float | None = None) -> Procedure[bool]:
        """Whether any part of any core is asleep."""
        return any(state.asleep for state in _states((yield targets.call("get_state"))).values())

    @_procedure
    @staticmethod
    def pause_generation(
        targets: Targets,
        mode: PauseMode = "abort",
        *,
        clear_cache: bool = True,
        timeout: float | None = None,
    ) -> Procedure[States]:
        """Abort the cores' requests, wait for them to end, or keep them for later. New ones wait
        for `resume_generation`."""
        clear_cache = checks.flag("clear_cache", clear_cache)
        return (yield from _stop(targets, mode, "pause", mode, clear_cache))

    @_procedure
    @staticmethod
    def resume_generation(targets: Targets, *, timeout: float | None = None) -> Procedure[States]:
        return _states((yield targets.call("resume")))

    @_procedure
    @staticmethod
    def is_paused(targets: Targets, *, timeout: float | None = None) -> Procedure[bool]:
        """Whether any core is."""
        return any(state.paused for state in _states((yield targets.call("get_state"))).values())

    @_procedure
    @staticmethod
    def update_weights(
        targets: Targets,
        weights: Weights | None = None,
        *,
        version: int | None = None,
        timeout: float | None = None,
    ) -> Procedure[States]:
        """From a checkpoint's path, or from some or all of the named tensors, or with neither
        from the checkpoint that was read last. By default the version goes up by one."""
        return _states((yield from send_weights(targets, weights, version)))

    @_procedure
    @staticmethod
    def collective_rpc(
        targets: Targets,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Procedure[list[Any]]:
        """Call a method of the `worker_extension_cls` on each core. Results are in rank order."""
        if not isinstance(method, str):
            checks.refuse("method", "the name of a method of the worker_extension_cls", method)
        if method == "reload_weights" and not args and not kwargs:  # as scripts for vLLM say it
            return [None] * len((yield from send_weights(targets, None, None)))
        arguments = checks.phrase("method", method), args, {} if kwargs is None else kwargs
        check_sendable("args", arguments)
        results = yield targets.call("collective_rpc", *arguments)
        if lost := sorted(targets.sessions.keys() - results.keys()):
            raise ControlError(f"The cores {lost} were lost before they answered.", results)
        return list(results.values())

    @_procedure
    @staticmethod
    def execute_dummy_batch(targets: Targets, *, timeout: float | None = None) -> Procedure[None]:
        """Run one token through the model, for no request."""
        yield targets.call("execute_dummy_batch")

    @_procedure
    @staticmethod
    def start_profile(targets: Targets, *, timeout: float | None = None) -> Procedure[None]:
        yield targets.call("start_profile")

    @_procedure
    @staticmethod
    def stop_profile(
        targets: Targets, *, timeout: float | None = None
    ) -> Procedure[dict[int, str]]:
        """Each core writes a trace in its `profile_dir`. This gives their paths, by rank."""
        return (yield targets.call("stop_profile"))

    @_procedure
    @staticmethod
    def reset_prefix_cache(targets: Targets, *, timeout: float | None = None) -> Procedure[bool]:
        """Forget every cached prefix, for all of the core's clients. Running requests go on."""
        targets.router.forget_prefixes()
        yield targets.call("reset_prefix_cache")
        return True

    @_procedure
    @staticmethod
    def reset_encoder_cache(targets: Targets, *, timeout: float | None = None) -> Procedure[None]:
        """Forget what the vision tower made of every image, for all of the core's clients."""
        yield targets.call("reset_encoder_cache")


class BlockingControls(Controls, ABC):
    @abstractmethod
    def _complete(self, start: Callable[[Pipeline], Future[T]]) -> T: ...


class AsyncControls(Controls):
    _driver: AsyncPipeline

    async def _complete(self, start: Callable[[Pipeline], Future[T]]) -> T:
        with self._driver.client():
            future = start(self._driver.pipeline)
        try:
            return await asyncio.wrap_future(future)
        finally:
            if future.cancel():  # the client must look once more, to end the procedure
                with contextlib.suppress(EngineDeadError), self._driver.client():
                    pass


def _states(results: dict[int, Any]) -> States:
    return msgspec.convert(results, States)


def _stop(targets: Targets, mode: PauseMode, method: str, *args: Any) -> Procedure[States]:
    """A pause or a sleep. The cores cannot abort the requests that they do not have yet."""
    if mode not in get_args(PauseMode):
        checks.refuse("mode", f"one of {', '.join(get_args(PauseMode))}", mode)
    states = yield targets.call(method, *args)
    if mode == "abort":
        targets.abort_waiting()
    return _states(states)
