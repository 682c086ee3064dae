"""Answers a batch file: every line gets one row, over however many runs that takes.

A row is a whole answer, or the line's own failure. Whatever passes, such as another client's pause
or sleep, is waited out, and the line is run again from its start. A model whose cores are gone
for good leaves its lines to a later run, and the other models finish theirs.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from itertools import count
from pathlib import Path
from typing import NoReturn

import uvloop
import xxhash
from tqdm import tqdm

from engine_core.frontend.api.dialect import Job, Step, is_streamed
from engine_core.frontend.api.dialects import ENDPOINTS, dialect_of
from engine_core.frontend.api.errors import with_status
from engine_core.frontend.api.fields import checked_body, convert
from engine_core.frontend.api.models import Models
from engine_core.frontend.api.opening import OpenedModel
from engine_core.frontend.api.response_store import ResponseStore
from engine_core.frontend.api.service import Service
from engine_core.frontend.batch.input_file import CustomId, Entry, Line, count_lines, read_lines
from engine_core.frontend.batch.output_file import OutputFile
from engine_core.frontend.batch.provenance import Provenance, maker
from engine_core.frontend.batch.rows import Answer, Row
from engine_core.frontend.outputs import RequestAbortedError
from engine_core.frontend.telemetry.terminal import printable
from engine_core.proto import checks
from engine_core.proto.errors import (
    ConfigError,
    EngineDeadError,
    EngineError,
    EngineUnavailableError,
    InvalidRequestError,
)

LINES_PER_SEAT = 2
"""How many lines are in flight for each sequence that a core can run, so that it never waits."""

WATCH_SECONDS = 0.2
"""How often the cores' states are looked at, and the least time before a line is run again."""

NOTICE_AFTER_TRIES = 10


@dataclass(slots=True)
class Tally:
    answered: int = 0
    failed: int = 0
    earlier: int = 0  # of the answered, those that an earlier run wrote
    changed: int = 0  # of those, the ones whose line is no longer what it was
    first_failure: str | None = None


def run_batch(
    open_models: Callable[[], AbstractContextManager[list[OpenedModel]]], source: Path, target: Path
) -> Tally:
    """Mistakes that need no model are found before one loads."""
    total = count_lines(source)
    if target.is_file() and target.samefile(source):
        raise ConfigError(f"{target} is the input file. Choose another output file.")
    with (
        contextlib.closing(OutputFile(target)) as output,
        open_models() as opened,
        contextlib.closing(ResponseStore()) as store,  # lines run in any order, so none is kept
        contextlib.closing(Models(opened, store)) as models,
    ):
        progress = {}
        for service, (client, *_) in zip(models.services, opened, strict=True):
            model = service.model
            earlier = (each for each in output.origins if maker(each, models.catalog) is model)
            provenance = Provenance(str(target), earlier, model.info, model.names, model.adapters)
            provenance.observe(states := [core.control for core in client.cores() if core.control])
            provenance.check(max((state.weights_version for state in states), default=0))
            prefix = f"{model.name}: " if len(opened) > 1 else ""
            progress[service] = _Progress(provenance, prefix)
        if removed := output.remove_non_answers():
            _say(f"Removed the rows that held no answer ({removed}), to run their lines again.")
        with tqdm(total=total, desc="Answering", unit="line") as bar:
            batch = _Batch(models, progress, output, bar.update)
            uvloop.run(batch.run(read_lines(source)))
    return batch.tally


@dataclass(slots=True)
class _Progress:
    """How one model is getting on."""

    provenance: Provenance
    prefix: str  # of messages about it
    may_retry: asyncio.Event = field(default_factory=asyncio.Event)
    loss: str | None = None  # why its lines are left for another run


class _Batch:
    def __init__(
        self,
        models: Models,
        progress: dict[Service, _Progress],
        output: OutputFile,
        on_line: Callable[[], object],
    ) -> None:
        self.tally = Tally()
        self._models = models
        self._progress = progress
        self._output = output
        self._on_line = on_line

    async def run(self, lines: Iterator[Line]) -> None:
        async def work() -> None:
            for line in lines:
                await self._settle(line)
                self._on_line()
                await asyncio.sleep(0)  # a long run of finished lines must not hold up Ctrl-C

        seats = sum(
            (core.info or service.model.info).max_num_seqs
            for service in self._progress
            for core in service.cores()
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                watchers = [tasks.create_task(self._watch_cores(each)) for each in self._progress]
                await asyncio.wait(
                    [tasks.create_task(work()) for _ in range(LINES_PER_SEAT * seats)]
                )
                for watcher in watchers:
                    watcher.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._models.close()
        self._check_losses(any)

    def _check_losses(self, enough: Callable[[Iterable[object]], bool]) -> None:
        losses = [each.loss for each in self._progress.values()]
        if enough(losses):
            causes = " ".join(filter(None, losses))
            raise EngineDeadError(f"{causes} Run the same command to go on.") from None

    async def _watch_cores(self, service: Service) -> NoReturn:
        """Hold retries back while no core serves, and say why. With no core at all they go ahead,
        since it is a waiting request that starts the clock of the recovery timeout."""
        progress, told = self._progress[service], list[str]()
        while True:
            ready = [core for core in service.cores() if core.activity]
            if ready and all(core.activity != "serving" for core in ready):
                progress.may_retry.clear()
                reasons = [f"Core {core.rank}: {core.reason}." for core in ready]
            else:
                progress.may_retry.set()
                reasons = []
            if reasons and reasons != told:
                _say(f"{progress.prefix}Waiting; Ctrl-C loses no answer. {' '.join(reasons)}")
            told = reasons
            await asyncio.sleep(WATCH_SECONDS)

    async def _settle(self, line: Line) -> None:
        try:
            custom_id = line.custom_id
            if (first := self._output.claim(custom_id, line.number)) != line.number:
                raise InvalidRequestError(f"The custom_id {custom_id!r} is taken by line {first}.")
        except InvalidRequestError as error:
            self._write(Row.unreadable(line, error))
            return
        if digest := self._output.answered_digest(custom_id):
            self.tally.answered += 1
            self.tally.earlier += 1
            self.tally.changed += not line.has_digest(digest)
            return
        try:
            routed = await self._models.lanes.run(len(line.text), partial(self._route, line))
        except EngineError as error:
            self._write(_refused(line, custom_id, error))
        else:
            await self._run_line(*routed, line, custom_id)

    def _route(self, line: Line) -> tuple[Service, Callable[[], Step[Job]]]:
        """A line's model, and what makes its job."""
        entry = convert(line.fields, Entry)
        if entry.method != "POST":
            checks.refuse("method", "POST", entry.method)
        if entry.url not in ENDPOINTS:
            checks.refuse("url", " or ".join(ENDPOINTS), entry.url)
        service = self._models.choose(entry.body, dialect_of(entry.url).tasks(entry.url))
        return service, lambda: ENDPOINTS[entry.url](service.model, checked_body(entry.body))

    async def _run_line(
        self, service: Service, make_job: Callable[[], Step[Job]], line: Line, custom_id: CustomId
    ) -> None:
        progress = self._progress[service]
        for tries in count(1):
            if progress.loss:
                return
            try:
                return self._write(await self._attempt(service, make_job, line, custom_id))
            except EngineDeadError as error:
                progress.loss = f"{progress.prefix}{error}"
                return self._check_losses(all)
            except (EngineUnavailableError, RequestAbortedError) as error:
                if tries == NOTICE_AFTER_TRIES:
                    _say(f"Line {line.number} is still being tried, after {tries} times: {error}")
            await asyncio.sleep(WATCH_SECONDS)
            await progress.may_retry.wait()

    async def _attempt(
        self, service: Service, make_job: Callable[[], Step[Job]], line: Line, custom_id: CustomId
    ) -> Row:
        """It raises whatever is no fault of the line's, which then stays to be done."""
        try:
            job = await service.interpret(len(line.text), make_job)
            if is_streamed(job):
                checks.refuse("stream", "false in a batch", True)
            _seed(job, line, service.model.prompts.config.seed)
            async with service.memory.room_for(job) as states:
                body = await service.answer(job, states)
        except (EngineDeadError, EngineUnavailableError, RequestAbortedError):
            raise
        except EngineError as error:
            if with_status(error).status == HTTPStatus.TOO_MANY_REQUESTS:  # others took its room
                raise RequestAbortedError(str(error)) from None
            return _refused(line, custom_id, error)
        answer, provenance = Answer.read(body), self._progress[service].provenance
        provenance.observe(core.control for core in service.cores() if core.control)
        fingerprint = answer.is_whole and provenance.admit(answer.model, answer.weights_version)
        if not fingerprint:
            raise RequestAbortedError("A pause, a sleep or an update of the weights cut it off.")
        return Row.answered(line, custom_id, body, fingerprint)

    def _write(self, row: Row) -> None:
        self._output.append(row)
        self.tally.failed += row.error is not None
        self.tally.answered += row.error is None
        if row.error and not self.tally.first_failure:
            self.tally.first_failure = row.error.message


def _refused(line: Line, custom_id: CustomId, error: EngineError) -> Row:
    refusal, dialect = with_status(error), dialect_of(str(line.fields.get("url")))
    return Row.refused(line, custom_id, refusal, dialect.error_body(refusal))


def _seed(job: Job, line: Line, seed: int | None) -> None:
    """With `--seed`, a line's id decides its samples, so that a resumed run gives the same answers.
    Counting a prompt's repeats, as a server does, would start again from 0."""
    if seed is None or line.fields["body"].get("seed") is not None:
        return
    for index, request in enumerate(each.request for each in job.requests):
        if not request.pooling_params:
            name = repr((line.custom_id, index)).encode()
            request.sampling_params.seed = xxhash.xxh3_64_intdigest(name, seed) >> 1


def _say(notice: str) -> None:
    tqdm.write(printable(notice, 1000), file=sys.stderr)
