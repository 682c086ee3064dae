"""The engine at its lowest level: add requests, then step until they have finished."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any, cast

from engine_core.frontend.base import BlockingFrontend
from engine_core.frontend.outputs import Pooled, RequestOutput
from engine_core.frontend.pipeline.input_processor import RawRequest, check_kind
from engine_core.frontend.pipeline.lora import LoRARequest
from engine_core.frontend.pipeline.prompts import Prompt, as_fields
from engine_core.frontend.pipeline.request_state import RequestState
from engine_core.proto import checks
from engine_core.proto.multimodal import MultiModalFeature
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams


class LLMEngine(BlockingFrontend):
    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | PoolingParams | None = None,
        priority: int = 0,
        *,
        lora_request: LoRARequest | None = None,
        mm_features: Sequence[MultiModalFeature] | None = None,
        data_parallel_rank: int | None = None,
        trace_headers: Mapping[str, str] | None = None,
    ) -> str:
        """Queue text, token ids or an `EngineCoreRequest`, and return `request_id`.

        A lower priority goes first. `mm_features` go with token ids whose placeholders are
        expanded. A bad request raises `InvalidRequestError` and changes nothing.
        """
        if mm_features:
            prompt = cast(Prompt, {**as_fields(prompt), "mm_features": mm_features})
        [adapter] = self._adapters([lora_request])
        raw = RawRequest(request_id, prompt, params, priority, data_parallel_rank, adapter)
        prepared = self._pipeline.inputs.prepare(raw._replace(trace_headers=trace_headers))
        with self._lock:
            if request_id in self._unfinished:  # `step` could not tell the two apart
                checks.refuse("request_id", "unlike that of any unfinished request", request_id)
            updated = self._updated  # not `self`, which must stay collectable
            self._unfinished[request_id] = self._pipeline.submit(
                prepared, lambda: updated.setdefault(request_id)
            )
        return request_id

    def step(self) -> list[RequestOutput | Pooled]:
        """Wait for the core's next outputs and process them. The list may be empty.

        Raise `EngineDeadError` once no core has been ready for `recovery_timeout`.
        """
        with self._lock:
            if self._unfinished and not self._updated:
                self._pump()
            states = [self._unfinished[each] for each in self._updated if each in self._unfinished]
            self._updated.clear()
            for state in states:
                if state.finished:
                    del self._unfinished[state.request_id]
            return [state.take() for state in states]

    def abort_request(self, request_ids: str | list[str]) -> None:
        """End requests, with no further output. An unknown or finished id does nothing."""
        with self._lock:
            for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
                if state := self._unfinished.pop(request_id, None):
                    self._pipeline.abort(state)
                    self._updated.pop(request_id, None)

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def get_num_unfinished_requests(self) -> int:
        return len(self._unfinished)

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        request_id: str | None = None,
        priority: int = 0,
        *,
        lora_request: LoRARequest | None = None,
        data_parallel_rank: int | None = None,
    ) -> RequestOutput:
        """Run one request to its end. The outputs of others are kept for `step`."""
        label = uuid.uuid4().hex if request_id is None else request_id
        check_kind(params, SamplingParams)
        [adapter] = self._adapters([lora_request])
        kind = RequestOutputKind.FINAL_ONLY
        raw = RawRequest(label, prompt, params, priority, data_parallel_rank, adapter, kind)
        [output] = self._follow(self._pipeline.inputs.prepare(raw))
        return cast(RequestOutput, output)

    def _start(self) -> None:
        super()._start()
        self._unfinished: dict[str, RequestState[Any]] = {}  # until `step` gives its last output
        self._updated: dict[str, None] = {}  # an ordered set of those with an output to take
