"""The outputs of several cores, joined into one request's, with no I/O."""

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
