"""Offline generation at scale: a class for Ray Data's `map_batches`. It does not import Ray.

Each of Ray's actors launches a core of its own, and runs a batch's rows on it together. A row
that is refused, fails or is cut off gets an `error` and costs the others nothing.
"""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from engine_core.frontend.batch.cells import is_missing, whole_as_int
from engine_core.frontend.llm_engine import LLMEngine
from engine_core.frontend.outputs import RequestOutput
from engine_core.frontend.pipeline.input_processor import check_kind
from engine_core.proto import checks
from engine_core.proto.errors import ConfigError, InvalidRequestError
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.proto.structured_outputs import StructuredOutputsParams

INPUTS = ("messages", "prompt", "prompt_token_ids")


class _Answer(NamedTuple):
    """The columns that are added. None is ever null, so that every block has one schema."""

    generated_text: str = ""
    finish_reason: str = "error"
    num_input_tokens: int = 0
    num_generated_tokens: int = 0
    error: str = ""


class BatchGenerator:
    def __init__(
        self,
        model: str | os.PathLike[str],
        sampling_params: SamplingParams | None = None,
        *,
        allow_control_tokens: bool = False,
        **options: Any,
    ) -> None:
        """`options` are those of `LLM`. A row's `sampling_params` go on top of these."""
        # Ray sets it to the actor's CPUs, and does not keep a process from using the others.
        if (cpus := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            options.setdefault("threads", int(cpus))
        check_kind(sampling_params, SamplingParams)
        checks.flag("allow_control_tokens", allow_control_tokens)
        self._engine = LLMEngine(model, **options)
        self._render = partial(self._engine.render_chat, allow_control_tokens=allow_control_tokens)
        self._params = sampling_params or self._engine.get_default_sampling_params()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Return the batch's columns, and those of the answers."""
        if not any(name in batch for name in INPUTS):
            raise ConfigError(
                f"The rows need one of the columns {', '.join(INPUTS)}, but have {list(batch)}."
            )
        columns = {name: batch[name] for name in (*INPUTS, "sampling_params") if name in batch}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        answers = self._answer(rows)
        added = {name: [getattr(each, name) for each in answers] for name in _Answer._fields}
        # Ray cannot turn its own arrays of messages back into Arrow, and would pickle them.
        kept = {name: _plain(batch[name]) if name == "messages" else batch[name] for name in batch}
        return kept | added

    def close(self) -> None:
        self._engine.close()

    def _answer(self, rows: list[dict[str, Any]]) -> list[_Answer]:
        answers = [_Answer()] * len(rows)
        try:
            for index, row in enumerate(rows):
                try:
                    self._add(str(index), _plain(row))
                except InvalidRequestError as error:
                    answers[index] = _Answer(error=str(error))
            while self._engine.has_unfinished_requests():
                for output in self._engine.step():
                    assert isinstance(output, RequestOutput)
                    answers[int(output.request_id)] = _summary(output)
        finally:  # Ray may try the batch again on this actor
            self._engine.abort_request([str(index) for index in range(len(rows))])
        return answers

    def _add(self, request_id: str, row: dict[str, Any]) -> None:
        params = self._params_with(row.pop("sampling_params", {}))
        if len(row) != 1:
            checks.refuse("A row", f"filled in for one of {', '.join(INPUTS)}", list(row))
        prompt: Any = self._render(row["messages"]) if "messages" in row else row
        self._engine.add_request(request_id, prompt, params)

    def _params_with(self, changes: Any) -> SamplingParams:
        if not isinstance(changes, dict):
            checks.refuse("sampling_params", "a dict", changes)
        if isinstance(shape := changes.get("structured_outputs"), dict):
            _check_fields("structured_outputs", shape, StructuredOutputsParams.__struct_fields__)
            changes["structured_outputs"] = StructuredOutputsParams(**shape)
        _check_fields("sampling_params", changes, SamplingParams.__struct_fields__)
        params = self._params.clone(**changes | {"output_kind": RequestOutputKind.FINAL_ONLY})
        if params.n != 1:
            checks.refuse("n", "1 here; repeat the row for more samples", params.n)
        return params


def _check_fields(name: str, given: dict[Any, Any], known: tuple[str, ...]) -> None:
    if unknown := [key for key in given if key not in known]:
        checks.refuse(name, "free of unknown fields", unknown)


def _plain(value: Any) -> Any:
    """Ray hands over numpy's arrays and scalars, which are a table's cells at every depth."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        fields = {key: _plain(each) for key, each in value.items()}
        return {key: each for key, each in fields.items() if not is_missing(each)}
    return whole_as_int(value)


def _summary(output: RequestOutput) -> _Answer:
    [completion] = output.outputs
    if completion.finish_reason == "abort":
        return _Answer(error="It was cut off: a client paused the engine or put it to sleep.")
    return _Answer(
        completion.text,
        str(completion.finish_reason),
        len(output.prompt_token_ids),
        len(completion.token_ids),
        str(output.error or ""),
    )
