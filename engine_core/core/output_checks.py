"""Holds back the last output of a request until its JSON has been checked against its schema.

So no client is ever told "stop" for an invalid output. If the core dies meanwhile, the client
has not had the last token, and the core that resumes the request checks it in its turn.
"""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future

from msgspec.structs import replace

from engine_core.proto import wire
from engine_core.proto.errors import EngineError
from engine_core.proto.messages import EngineCoreOutput
from engine_core.scheduling.plan import SequenceKey
from engine_core.scheduling.scheduler import OutputsByClient

Check = Callable[[SequenceKey], Future[None] | None]
"""Starts checking a request's output, if it has a schema. The future may fail with an error."""


class OutputChecks:
    def __init__(self, check: Check | None) -> None:
        self._check = check
        self._held: dict[SequenceKey, tuple[EngineCoreOutput, Future[None]]] = {}

    def __len__(self) -> int:
        return len(self._held)

    def holds(self, key: SequenceKey, output: EngineCoreOutput) -> bool:
        """Whether it keeps this output. Ask before the runner forgets the request."""
        if output.finish_reason == "stop" and self._check and (verdict := self._check(key)):
            self._held[key] = output, verdict
            return True
        return False

    def drop(self, key: SequenceKey) -> int | None:
        """For an abort. Returns how many tokens its client has had, if it was held."""
        if key not in self._held:
            return None
        output, verdict = self._held.pop(key)
        verdict.cancel()
        return output.start

    def release(self, outputs: OutputsByClient, patience: float) -> None:
        """Adds those whose checks are done, after waiting this many seconds for the first."""
        verdicts = [verdict for _, verdict in self._held.values()]
        if patience:
            concurrent.futures.wait(verdicts, patience, concurrent.futures.FIRST_COMPLETED)
        for key in [key for key, (_, verdict) in self._held.items() if verdict.done()]:
            output, verdict = self._held.pop(key)
            try:
                verdict.result()
                outputs[key[0]].append(output)
            except EngineError as error:
                outputs[key[0]] += _failed(output, error)


def _failed(last: EngineCoreOutput, error: EngineError) -> list[EngineCoreOutput]:
    """The tokens before the EOS still go out, so the text is the same however they were grouped."""
    tokens, scores = last.new_token_ids[:-1], last.new_logprobs and last.new_logprobs[:-1]
    before = replace(
        last, new_token_ids=tokens, new_logprobs=scores, finish_reason=None, stop_reason=None
    )
    failure = wire.to_failure(error)
    end = EngineCoreOutput(
        last.handle, last.start + len(tokens), [], None, "error", failure=failure
    )
    return [before, end] if tokens else [end]
