"""The outputs of several cores, joined into one request's, with no I/O."""

from types import SimpleNamespace

import pytest

from engine_core import EngineCoreRequest, SamplingParams
from engine_core.frontend.pipeline.input_processor import PreparedRequest
from engine_core.frontend.pipeline.output_processor import OutputProcessor
from engine_core.frontend.pipeline.request_state import GenerationState
from engine_core.proto.messages import (
    ControlState,
    EngineCoreOutput,
    EngineCoreOutputs,
    SchedulerStats,
)


@pytest.mark.parametrize("versions", [(3, 3, 4), (3, 4, 3), (4, 3, 3)])
def test_an_answer_shows_mixed_weights_in_whatever_order_its_cores_are_read(versions):
    request = EngineCoreRequest("r", [1], SamplingParams(n=len(versions)))
    state = GenerationState(PreparedRequest(request, None, 0.0, {}), None, None)
    processor = OutputProcessor(None)
    for rank, handle in enumerate(processor.register(state)):
        last = EngineCoreOutput(handle, 0, [7], None, "length")
        control = ControlState(weights_version=versions[rank])
        processor.process(rank, EngineCoreOutputs([last], SchedulerStats(), control))
    output = state.take()
    assert output.finished and (output.first_weights_version, output.weights_version) == (3, 4)


@pytest.mark.parametrize("num_tokens", [0, 2])
def test_an_abort_is_not_timed_as_a_token(num_tokens):
    request = EngineCoreRequest("r", [1], SamplingParams())
    state, records = GenerationState(PreparedRequest(request, None, 0.0, {}), None, None), []
    processor = OutputProcessor(SimpleNamespace(record=lambda _, stats: records.append(stats)))
    [handle] = processor.register(state)
    tokens = [EngineCoreOutput(handle, start, [7]) for start in range(num_tokens)]
    abort = EngineCoreOutput(handle, num_tokens, [], None, "abort")
    processor.process(0, EngineCoreOutputs([*tokens, abort], SchedulerStats()))
    [stats] = records
    assert len(stats.time_to_first_tokens) == len(stats.inter_token_latencies) == num_tokens // 2
    assert (state.take().metrics.first_token_time is None) == (num_tokens == 0)
