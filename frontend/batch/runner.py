"""Answers a batch file: every line gets one row, over however many runs that takes.

A row is a whole answer, or the line's own failure. Whatever passes, such as another client's pause
or sleep, is waited out, and the line is run again from its start.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from itertools import count
from pathlib import Path
from typing import NoReturn

import uvloop
import xxhash
from tqdm import tqdm

from engine_core.client.core_client import CoreClient
from engine_core.frontend.api.answer_memory import AnswerMemory
from engine_core.frontend.api.config import ModelOptions, open_serving
from engine_core.frontend.api.dialect import Job, Step, checked_body, convert, is_streamed
from engine_core.frontend.api.dialects import ENDPOINTS, dialect_of
from engine_core.frontend.api.errors import with_status
from engine_core.frontend.api.response_store import ResponseStore
from engine_core.frontend.api.service import Service
from engine_core.frontend.batch.input_file import CustomId, Entry, Line, count_lines, read_lines
from engine_core.frontend.batch.output_file import OutputFile
from engine_core.frontend.batch.provenance import Provenance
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
    open_core: Callable[[], CoreClient], source: Path, target: Path, options: ModelOptions
) -> Tally:
    """Mistakes that need no model are found before it loads."""
    total = count_lines(source)
    if target.is_file() and target.samefile(source):
        raise ConfigError(f"{target} is the input file. Choose another output file.")
    with (
        contextlib.closing(OutputFile(target)) as output,
        open_serving(open_core, options) as (client, serving),
        contextlib.closing(ResponseStore()) as store,  # lines run in any order, so none is kept
        contextlib.closing(Service(client, serving, None, store)) as service,
    ):
        model = service.model
        provenance = Provenance(
            str(target), output.origins, model.info, model.names, model.adapters
        )
        provenance.observe(states := [core.control for core in client.cores() if core.control])
        provenance.check(max((state.weights_version for state in states), default=0))
        if removed := output.remove_non_answers():
            _say(f"Removed the rows that held no answer ({removed}), to run their lines again.")
        with tqdm(total=total, desc="Answering", unit="line") as bar:
            memory = AnswerMemory(model.info, options.max_answer_bytes)
            batch = _Batch(service, memory, output, provenance, bar.update)
            uvloop.run(batch.run(read_lines(source)))
    return batch.tally


class _Batch:
    def __init__(
        self,
        service: Service,
        memory: AnswerMemory,
        output: OutputFile,
        provenance: Provenance,
        on_line: Callable[[], object],
    ) -> None:
        self.tally = Tally()
        self._service = service
        self._memory = memory
        self._output = output
        self._provenance = provenance
        self._on_line = on_line
        self._may_retry = asyncio.Event()

    async def run(self, lines: Iterator[Line]) -> None:
        async def work() -> None:
            for line in lines:
                await self._settle(line)
                self._on_line()
                await asyncio.sleep(0)  # a long run of finished lines must not hold up Ctrl-C

        usual = self._service.model.info
        seats = sum((core.info or usual).max_num_seqs for core in self._service.cores())
        try:
            async with asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(self._watch_cores())
                await asyncio.wait(
                    [tasks.create_task(work()) for _ in range(LINES_PER_SEAT * seats)]
                )
                watcher.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._service.close()

    async def _watch_cores(self) -> NoReturn:
        """Hold retries back while no core serves, and say why. With no core at all they go ahead,
        since it is a waiting request that starts the clock of the recovery timeout."""
        told: list[str] = []
        while True:
            ready = [core for core in self._service.cores() if core.activity]
            if ready and all(core.activity != "serving" for core in ready):
                self._may_retry.clear()
                reasons = [f"Core {core.rank}: {core.reason}." for core in ready]
            else:
                self._may_retry.set()
                reasons = []
            if reasons and reasons != told:
                _say(f"Waiting; Ctrl-C loses no answer. {' '.join(reasons)}")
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
        for tries in count(1):
            try:
                self._write(await self._attempt(line, custom_id))
                return
            except (EngineUnavailableError, RequestAbortedError) as error:
                if tries == NOTICE_AFTER_TRIES:
                    _say(f"Line {line.number} is still being tried, after {tries} times: {error}")
            await asyncio.sleep(WATCH_SECONDS)
            await self._may_retry.wait()

    async def _attempt(self, line: Line, custom_id: CustomId) -> Row:
        """It raises whatever is no fault of the line's, which then stays to be done."""
        try:
            job = await self._service.interpret(len(line.text), lambda: self._job(line))
            if is_streamed(job):
                checks.refuse("stream", "false in a batch", True)
            self._seed(job, line)
            async with self._memory.room_for(job) as states:
                body = await self._service.answer(job, states)
        except EngineDeadError as error:
            raise EngineDeadError(f"{error} Run the same command to go on.") from None
        except (EngineUnavailableError, RequestAbortedError):
            raise
        except EngineError as error:
            refusal = with_status(error)
            if refusal.status == HTTPStatus.TOO_MANY_REQUESTS:  # the other lines took its room
                raise RequestAbortedError(str(refusal)) from None
            dialect = dialect_of(str(line.fields.get("url")))
            return Row.refused(line, custom_id, refusal, dialect.error_body(refusal))
        answer = Answer.read(body)
        self._provenance.observe(core.control for core in self._service.cores() if core.control)
        fingerprint = answer.is_whole and self._provenance.admit(
            answer.model, answer.weights_version
        )
        if not fingerprint:
            raise RequestAbortedError("A pause, a sleep or an update of the weights cut it off.")
        return Row.answered(line, custom_id, body, fingerprint)

    def _job(self, line: Line) -> Step[Job]:
        entry = convert(line.fields, Entry)
        if entry.method != "POST":
            checks.refuse("method", "POST", entry.method)
        if entry.url not in ENDPOINTS:
            checks.refuse("url", " or ".join(ENDPOINTS), entry.url)
        return ENDPOINTS[entry.url](self._service.model, checked_body(entry.body))

    def _seed(self, job: Job, line: Line) -> None:
        """With `--seed`, a line's id decides its samples, so that a resumed run gives the same
        answers. Counting a prompt's repeats, as a server does, would start again from 0."""
        seed = self._service.model.prompts.config.seed
        if seed is None or line.fields["body"].get("seed") is not None:
            return
        for index, request in enumerate(each.request for each in job.requests):
            if not request.pooling_params:
                name = repr((line.custom_id, index)).encode()
                request.sampling_params.seed = xxhash.xxh3_64_intdigest(name, seed) >> 1

    def _write(self, row: Row) -> None:
        self._output.append(row)
        self.tally.failed += row.error is not None
        self.tally.answered += row.error is None
        if row.error and not self.tally.first_failure:
            self.tally.first_failure = row.error.message


def _say(notice: str) -> None:
    tqdm.write(printable(notice, 1000), file=sys.stderr)
