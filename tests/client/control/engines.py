"""In-process engines, what they answer, and a class for `--worker-extension-cls`."""

import os
import threading
from functools import partial

from safetensors.numpy import load_file

from engine_core import LLMEngine, SamplingParams
from engine_core.core.model_host import ModelHost

PROMPT = {"prompt_token_ids": list(range(20, 60))}
PARAMS = SamplingParams(max_tokens=12, seed=3, logprobs=1, ignore_eos=True, detokenize=False)

open_engine = partial(LLMEngine.in_process, threads=1, num_speculative_tokens=0)


def bits(output):
    [completion] = output.outputs
    return completion.token_ids, completion.cumulative_logprob


def answers(engine, prompt=PROMPT, **options):
    return bits(engine.generate(prompt, PARAMS, **options))


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def start(engine, request_id="r"):
    """Add a request and run it a little. It gives the output so far."""
    engine.add_request(request_id, PROMPT, PARAMS)
    while not (outputs := engine.step()):
        pass
    assert not outputs[0].finished
    return outputs[0]


def finish(engine):
    last = {}
    while engine.has_unfinished_requests():
        last |= {output.request_id: output for output in engine.step()}
    return last


class Probe:
    def describe(self, *args, **kwargs):
        return {"args": args, "kwargs": kwargs, "dtype": self.model.dtype, "pid": os.getpid()}

    def jam(self, method):
        setattr(ModelHost, method, lambda *_: threading.Event().wait())

    def fail(self):
        raise KeyError("oops")

    def leak(self):
        return self.model

    def _hidden(self):
        return "secret"
