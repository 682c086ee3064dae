"""Images: the vision tower's output, kept by digest, and put in place of their placeholders.

The scheduler says how far to encode and what to drop. An image that the tower fails on is not kept,
and its rows are NaN: blocks are shared as soon as they are planned, so whoever reads them must
fail too, and not get a wrong answer.
"""

import dataclasses
import logging
import math
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Backend
from engine_core.models.interface import EncodedImage, ImageTokens, VisionTower
from engine_core.proto import checks
from engine_core.proto.messages import EngineCoreRequest, Failure
from engine_core.proto.multimodal import MultiModalFeature
from engine_core.runner.inputs.interface import PassInputs
from engine_core.runner.preparation import Worker
from engine_core.scheduling.plan import Chunk, Plan, SequenceKey

logger = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class _Encoding:
    slices: Iterator[EncodedImage[Any] | None] | None  # until it has an outcome
    done: int = 0
    outcome: EncodedImage[Any] | Failure | None = None


class Images:
    def __init__(
        self, tower: VisionTower[Any], backend: Backend[Any], hidden_size: int, tokens: ImageTokens
    ) -> None:
        self._tower = tower
        self._backend = backend
        self._hidden_size = hidden_size
        self._tokens, self._placeholder = tokens, tokens.placeholder
        self._worker = Worker("mm_features")
        self._encodings: dict[bytes, _Encoding] = {}

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[None] | None:
        return self._worker.submit(self._check, request) if request.mm_features else None

    def forget(self, key: SequenceKey) -> None:
        pass

    def drop_encodings(self) -> None:
        self._encodings.clear()

    def encode(self, plan: Plan) -> None:
        for digest in plan.evict:
            self._encodings.pop(digest, None)
        for each in plan.encode:
            self._advance(each.feature, each.end)
        if not plan.chunks:  # wait for the device, or the next step would be charged its time
            self._backend.read(self._backend.empty(1))

    def add_to(self, inputs: PassInputs, plan: Plan) -> None:
        in_prompts = [  # a decode is past its images, and no longer depends on the tower
            (index, chunk, feature)
            for index, chunk in enumerate(plan.chunks)
            if chunk.start < len(chunk.request.prompt_token_ids)
            for feature in chunk.request.mm_features
        ]
        images: list[tuple[range, EncodedImage[Any]]] = []
        failures: dict[bytes, Failure] = {}
        for index, chunk, feature in in_prompts:
            if feature.offset >= chunk.end or feature.offset + feature.length <= chunk.start:
                continue
            # This has work to do only for an image that has failed before, and gets another try.
            outcome = self._advance(feature, math.inf)
            if isinstance(outcome, Failure):
                failures[feature.digest] = outcome
            to_row = int(inputs.batch.row_starts[index]) - chunk.start
            for span, own in self._pieces(feature, chunk):
                image = outcome[own] if isinstance(outcome, EncodedImage) else None
                rows = range(span.start + to_row, span.stop + to_row)
                images.append((rows, image or self._not_numbers(len(span))))
        if images:
            inputs.extras = dataclasses.replace(inputs.extras, images=images)
            inputs.batch = self._marked(inputs.batch, [rows for rows, _ in images])
        if failures:
            inputs.failures |= {
                index: failures[feature.digest]
                for index, chunk, feature in in_prompts
                if feature.digest in failures and feature.offset < chunk.end
            }
            for digest in failures:
                del self._encodings[digest]

    def _marked(self, batch: Batch, images: list[range]) -> Batch:
        """With what the decoder must know of the rows that images take."""
        if self._tokens.looked_up_as is not None:
            batch = dataclasses.replace(batch, token_ids=batch.token_ids.copy())
            for rows in images:
                batch.token_ids[rows.start : rows.stop] = self._tokens.looked_up_as
        if self._tokens.see_each_other:
            last_seen = batch.positions.copy()
            for rows in images:  # each reaches to its image's end, though it may begin later
                last_seen[rows.start : rows.stop] = batch.positions[rows[-1]]
            batch = dataclasses.replace(batch, last_seen=last_seen)
        return batch

    def _pieces(self, feature: MultiModalFeature, chunk: Chunk) -> Iterator[tuple[range, slice]]:
        """Each run of the feature's placeholders in the chunk, and its rows of the encoding."""
        passed = 0
        for run in self._tower.runs(feature):
            first = feature.offset + run.start
            if span := range(max(first, chunk.start), min(first + len(run), chunk.end)):
                yield span, slice(passed + span.start - first, passed + span.stop - first)
            passed += len(run)

    def _check(self, request: EngineCoreRequest) -> None:
        prompt, covered = request.prompt_token_ids, 0
        for feature in request.mm_features:
            self._tower.check(feature)
            for run in self._tower.runs(feature):
                tokens = prompt[feature.offset + run.start : feature.offset + run.stop]
                if tokens.count(self._placeholder) != len(run):
                    wanted = f"placed over runs of the placeholder token {self._placeholder}"
                    checks.refuse("mm_features", wanted, tokens)
                covered += len(run)
            _ = feature.digest  # it is cached, so the loop will not have to hash the pixels
        if (count := prompt.count(self._placeholder)) != covered:
            checks.refuse("mm_features", f"as long in all as the {count} placeholders", covered)

    def _advance(
        self, feature: MultiModalFeature, end: float
    ) -> EncodedImage[Any] | Failure | None:
        """Run its slices up to `end`. One that was dropped meanwhile starts again."""
        if (encoding := self._encodings.get(feature.digest)) is None:
            encoding = self._encodings[feature.digest] = _Encoding(self._tower.encode(feature))
        while encoding.slices and encoding.done < end:
            try:
                encoding.outcome = next(encoding.slices)
            except Exception as error:
                logger.exception("The vision tower failed on an image.")
                message = f"The vision tower failed on an image: {error!r:.500}"
                encoding.outcome = Failure("failed", message, "mm_features")
            encoding.done += 1
            if encoding.outcome is not None:
                encoding.slices = None  # which frees its activations
        return encoding.outcome

    def _not_numbers(self, rows: int) -> EncodedImage[Any]:
        embeddings = self._backend.empty(rows, self._hidden_size)
        self._backend.write(embeddings, np.full((rows, self._hidden_size), np.nan, np.float32))
        return EncodedImage(embeddings)
