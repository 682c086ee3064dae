"""Answers a batch file: every line gets one row, over however many runs that takes.

A row is a whole answer, or the line's own failure. Whatever passes, such as another client's pause
or sleep, is waited out, and the line is run again from its start. A model whose cores are gone
for good leaves its lines to a later run, and the other models finish theirs.

Each model has its own slots for lines in flight, and may borrow as many as the others leave free.
When a line finds none, reading waits. If its model is not serving and another is, the line is set
aside instead, so that it holds up no other model.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import count
from pathlib import Path
from typing import NoReturn

import uvloop
import xxhash
from tqdm import tqdm

from engine_core.client.pool import AWAY
from engine_core.frontend.api.dialect import Job, Step, is_streamed
from engine_core.frontend.api.dialects import ENDPOINTS, dialect_of
from engine_core.frontend.api.errors import with_status
from engine_core.frontend.api.fields import checked_body, convert
from engine_core.frontend.api.models import Models
from engine_core.frontend.api.opening import OpenedModel
from engine_core.frontend.api.response_store import ResponseStore
from engine_core.frontend.api.service import Service
from engine_core.frontend.batch.input_file import Backlog, Entry, Line, count_lines, read_lines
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

SLOTS_PER_SEQUENCE = 2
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
        queues = {}
        for service, (client, *_) in zip(models.services, opened, strict=True):
            model = service.model
            earlier = (each for each in output.origins if maker(each, models.catalog) is model)
            provenance = Provenance(str(target), earlier, model.info, model.names, model.adapters)
            provenance.observe(states := [core.control for core in client.cores() if core.control])
            provenance.check(max((state.weights_version for state in states), default=0))
            prefix = f"{model.name}: " if len(opened) > 1 else ""
            seqs = sum((core.info or model.info).max_num_seqs for core in client.cores())
            queues[service] = _ModelQueue(service, provenance, prefix, SLOTS_PER_SEQUENCE * seqs)
        if removed := output.remove_non_answers():
            _say(f"Removed the rows that held no answer ({removed}), to run their lines again.")
        with tqdm(total=total, desc="Answering", unit="line") as bar:
            batch = _Batch(models, queues, output, bar.update)
            uvloop.run(batch.run(read_lines(source)))
    return batch.tally


@dataclass(slots=True)
class _ModelQueue:
    """One model's lines, and how the model is getting on."""

    service: Service
    provenance: Provenance
    prefix: str  # of messages about it
    free_slots: int  # negative while it borrows
    backlog: Backlog = field(default_factory=Backlog)
    is_serving: bool = True  # or will be, once it has had its turn to load
    may_retry: asyncio.Event = field(default_factory=asyncio.Event)
    loss: str | None = None  # why its lines are left for another run


class _Batch:
    def __init__(
        self,
        models: Models,
        queues: dict[Service, _ModelQueue],
        output: OutputFile,
        on_line: Callable[[], object],
    ) -> None:
        self.tally = Tally()
        self._models = models
        self._queues = queues
        self._output = output
        self._on_line = on_line
        self._changed = asyncio.Event()  # a slot was freed, or the cores were looked at

    async def run(self, lines: Iterator[Line]) -> None:
        queues = self._queues.values()
        try:
            async with asyncio.TaskGroup() as tasks:
                watchers = [tasks.create_task(self._watch_cores(each)) for each in queues]
                await self._answer_all(lines)
                for watcher in watchers:
                    watcher.cancel()
        except ExceptionGroup as errors:
            first: Exception = errors
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None
        finally:
            self._models.close()
            for queue in queues:
                queue.backlog.close()
        self._check_losses(any)

    async def _answer_all(self, lines: Iterator[Line]) -> None:
        async with asyncio.TaskGroup() as slots:
            for line in lines:
                if (queue := self._queue_for(line)) is None:
                    self._on_line()
                elif await self._take_slot(queue):
                    slots.create_task(self._fill_slot(queue, line))
                else:
                    queue.backlog.put(line)
                await asyncio.sleep(0)  # for the line to start, and for Ctrl-C

    async def _take_slot(self, queue: _ModelQueue) -> bool:
        """Wait for one. False if the wait would hold up a model that could be at work."""
        queues = self._queues.values()
        while queue.free_slots <= 0 and sum(each.free_slots for each in queues) <= 0:
            if not queue.is_serving and any(each.is_serving for each in queues):
                return False
            self._changed.clear()
            await self._changed.wait()
        queue.free_slots -= 1
        return True

    async def _fill_slot(self, queue: _ModelQueue, line: Line | None) -> None:
        """Run a line, and then any that were set aside."""
        while line:
            await self._run_line(queue, line)
            self._on_line()
            if line := queue.backlog.take():
                await asyncio.sleep(0)  # those of a lost model pass without a wait
        queue.free_slots += 1
        self._changed.set()

    def _check_losses(self, enough: Callable[[Iterable[object]], bool]) -> None:
        losses = [each.loss for each in self._queues.values()]
        if enough(losses):
            causes = " ".join(filter(None, losses))
            raise EngineDeadError(f"{causes} Run the same command to go on.") from None

    async def _watch_cores(self, queue: _ModelQueue) -> NoReturn:
        """Hold retries back while no core serves, and say why. With no core at all they go ahead,
        since it is a waiting request that starts the clock of the recovery timeout."""
        told: list[str] = []
        while True:
            cores = queue.service.cores()
            queue.is_serving = any(c.activity == "serving" or c.state in AWAY for c in cores)
            self._changed.set()
            ready = [] if queue.is_serving else [core for core in cores if core.activity]
            reasons = [f"Core {core.rank}: {core.reason}." for core in ready]
            if reasons:
                queue.may_retry.clear()
            else:
                queue.may_retry.set()
            if reasons and reasons != told:
                _say(f"{queue.prefix}Waiting; Ctrl-C loses no answer. {' '.join(reasons)}")
            told = reasons
            await asyncio.sleep(WATCH_SECONDS)

    def _queue_for(self, line: Line) -> _ModelQueue | None:
        """That of the line's model. None for a line that is answered already, or is refused."""
        try:
            custom_id = line.custom_id
            if (first := self._output.claim(custom_id, line.number)) != line.number:
                raise InvalidRequestError(f"The custom_id {custom_id!r} is taken by line {first}.")
        except InvalidRequestError as error:
            self._write(Row.unreadable(line, error))
            return None
        if digest := self._output.answered_digest(custom_id):
            self.tally.answered += 1
            self.tally.earlier += 1
            self.tally.changed += not line.has_digest(digest)
            return None
        try:
            entry = convert(line.fields, Entry)
            if entry.method != "POST":
                checks.refuse("method", "POST", entry.method)
            if entry.url not in ENDPOINTS:
                checks.refuse("url", " or ".join(ENDPOINTS), entry.url)
            tasks = dialect_of(entry.url).tasks(entry.url)
            return self._queues[self._models.choose(entry.body, tasks)]
        except EngineError as error:
            self._write(_refused(line, error))
            return None

    async def _run_line(self, queue: _ModelQueue, line: Line) -> None:
        for tries in count(1):
            if queue.loss:
                return
            try:
                return self._write(await self._attempt(queue, line))
            except EngineDeadError as error:
                queue.loss = f"{queue.prefix}{error}"
                return self._check_losses(all)
            except (EngineUnavailableError, RequestAbortedError) as error:
                if tries == NOTICE_AFTER_TRIES:
                    _say(f"Line {line.number} is still being tried, after {tries} times: {error}")
            await asyncio.sleep(WATCH_SECONDS)
            await queue.may_retry.wait()

    async def _attempt(self, queue: _ModelQueue, line: Line) -> Row:
        """It raises whatever is no fault of the line's, which then stays to be done."""

        def make_job() -> Step[Job]:
            return ENDPOINTS[line.fields["url"]](service.model, checked_body(line.fields["body"]))

        service, provenance = queue.service, queue.provenance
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
            return _refused(line, error)
        answer = Answer.read(body)
        provenance.observe(core.control for core in service.cores() if core.control)
        fingerprint = answer.is_whole and provenance.admit(answer.model, answer.weights_version)
        if not fingerprint:
            raise RequestAbortedError("A pause, a sleep or an update of the weights cut it off.")
        return Row.answered(line, body, fingerprint)

    def _write(self, row: Row) -> None:
        self._output.append(row)
        self.tally.failed += row.error is not None
        self.tally.answered += row.error is None
        if row.error and not self.tally.first_failure:
            self.tally.first_failure = row.error.message


def _refused(line: Line, error: EngineError) -> Row:
    refusal, dialect = with_status(error), dialect_of(str(line.fields.get("url")))
    return Row.refused(line, refusal, dialect.error_body(refusal))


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
