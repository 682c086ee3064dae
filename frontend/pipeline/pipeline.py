"""The path of a request through a frontend: prepare, register, send, and process what returns.

`LLMEngine`, `LLM` and `AsyncLLM` are thin shells over this, and differ only in how they wait.
"""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from engine_core.client.core_client import CoreClient
from engine_core.frontend.pipeline.input_processor import InputProcessor, PreparedRequest
from engine_core.frontend.pipeline.lora import LoadedAdapters
from engine_core.frontend.pipeline.output_processor import OutputProcessor
from engine_core.frontend.pipeline.prompts import PromptReader
from engine_core.frontend.pipeline.request_state import GenerationState, PoolingState, RequestState
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.frontend.telemetry.stats import StatLogger
from engine_core.frontend.telemetry.tracing import RequestTracer
from engine_core.proto.config import RequestConfig
from engine_core.proto.messages import EngineCoreRequest
from engine_core.proto.model_files import read_json


class Pipeline:
    def __init__(
        self,
        client: CoreClient,
        stat_logger: StatLogger | None,
        config: RequestConfig | None = None,
    ) -> None:
        self.client = client
        self.files = client.model_files()
        self.tokenizer = load_tokenizer(self.files)
        self.prompts = PromptReader(client.info, self.files, self.tokenizer, config)
        generation_config = read_json(self.files, "generation_config.json")
        self.inputs = InputProcessor(client.info, self.prompts, generation_config)
        endpoint = client.options.otlp_traces_endpoint
        self._tracer = None if endpoint is None else RequestTracer(endpoint, client.info.model)
        self.outputs = OutputProcessor(stat_logger, self._tracer)
        self.adapters = LoadedAdapters(client)

    def submit(
        self, prepared: PreparedRequest, on_output: Callable[[], object] | None = None
    ) -> RequestState[Any]:
        kind = PoolingState if prepared.request.pooling_params else GenerationState
        state: RequestState[Any] = kind(prepared, self.tokenizer, on_output)
        if self._tracer:
            self._tracer.begin(
                state, prepared.request, prepared.arrival_time, prepared.trace_headers
            )
        try:
            handles = self.outputs.register(state)
            self.client.add(handles[0], _for_core(prepared.request))
        except BaseException:
            self.abort(state)
            raise
        return state

    def abort(self, state: RequestState[Any]) -> None:
        """Does nothing to a request that has finished, and never raises."""
        self.client.abort(self.outputs.abort(state, self.client.rank_of(state.running)))

    def pump(self, block: bool) -> bool:
        """Process the outputs that have arrived, and return whether there were any."""
        messages = self.client.poll(block)
        for rank, message in messages:
            self.client.abort(self.outputs.process(rank, message))
        return bool(messages)

    def close(self) -> None:
        self.client.close()
        if self._tracer:
            self._tracer.close()


def _for_core(request: EngineCoreRequest) -> EngineCoreRequest:
    """The request without its stop strings and bad words. Those need text, so the frontend handles
    them."""
    params = request.sampling_params
    if params.stop or params.bad_words:
        return replace(request, sampling_params=params.clone(stop=None, bad_words=None))
    return request
