"""Runs a golden case's requests on an engine in this process, and writes down their bits."""

import hashlib
import struct
from collections import defaultdict
from unittest import mock

import msgspec
import numpy as np

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.core import assembly
from engine_core.proto.config import make_config
from engine_core.proto.messages import AdapterRef, EngineCoreRequest
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.sampling_params import SamplingParams
from tests.golden.fixed_random import FixedRandom


def digest(*parts):
    """Of bytes and arrays. Processors do not agree on the bits of a NaN."""
    whole = hashlib.sha256()
    for part in parts:
        assert isinstance(part, bytes) or not np.isnan(part).any()
        whole.update(part if isinstance(part, bytes) else np.asarray(part).tobytes())
    return whole.hexdigest()[:16]


def text(length, **params):
    common = {"seed": 1, "max_tokens": 6, "ignore_eos": True, "logprobs": 5}
    return EngineCoreRequest("golden", _prompt(length), SamplingParams(**common | params))


def pooled(length, **params):
    return EngineCoreRequest("golden", _prompt(length), pooling_params=PoolingParams(**params))


def _prompt(length):
    return FixedRandom(length).integers(3, 512, length).tolist()


def run(instruction_set, model, requests, adapter=None, **options):
    """A line for each request."""
    config = make_config(model=str(model), weight_cache_bytes=0, max_model_len=320, **options)
    backend = CpuBackend(1, options.get("kv_cache_dtype", "float16"), instruction_set)
    with mock.patch.object(assembly, "create_backend", lambda *_, **__: backend):
        engine = assembly.assemble_engine(config)
    lora = adapter and AdapterRef(str(adapter), engine.adapters.load(str(adapter)).result())
    for handle, request in enumerate(requests):
        [sample] = engine.accept(msgspec.structs.replace(request, adapter=lora))
        engine.add((b"golden", handle), sample)
    outputs = defaultdict(list)
    while engine.has_work:
        for output in engine.step().get(b"golden", ()):
            assert not output.failure, output.failure
            outputs[output.handle].append(output)
    return [_line(outputs[handle]) for handle in range(len(requests))]


def _line(outputs):
    """A vector's start, or the tokens and the first logprob. Then a digest of every number."""
    if vector := outputs[0].pooling_output:
        return f"{vector[:4].hex()} {digest(np.frombuffer(vector, '<f4'))}"
    tokens = [token for output in outputs for token in output.new_token_ids]
    made = [each for output in outputs for each in output.new_logprobs or ()]
    numbers = [
        np.float64([each.logprob, each.rank, *each.top_token_ids, *each.top_logprobs])
        for each in (*(outputs[0].prefill.prompt_logprobs or ()), *made)
    ]
    first = struct.pack(">f", made[0].logprob).hex()
    return f"{' '.join(map(str, tokens))} | {first} {digest(*numbers)}"
