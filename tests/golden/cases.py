"""The golden cases. Each takes an instruction set and a free path, and gives its `Result`."""

from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np

from engine_core.backends import elementary
from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.pages import KvPlace
from engine_core.models.pooling import MODES
from engine_core.models.rope import read_rope
from tests.backends.batches import Chunk, make_batch
from tests.backends.encoded import ENCODINGS, random_rows
from tests.backends.operations import linear, normal, pack
from tests.backends.test_recurrences import DeltaRule, Mamba2, Slots
from tests.golden.checkpoints import write_encoder, write_gguf
from tests.golden.fixed_random import FixedRandom
from tests.golden.runs import digest, pooled, run, text
from tests.processes import REAL_MODEL
from tests.tiny_models import (
    TINY_FAMILIES,
    write_pooling,
    write_tiny_adapter,
    write_tiny_encoder,
    write_tiny_model,
)


class Result(NamedTuple):
    inputs: str  # a digest, which tells a changed case from changed arithmetic
    outputs: list[str]


USUAL = [text(37, temperature=0, prompt_logprobs=1), text(3, temperature=0.8, top_p=0.9)]
LONG = [text(290, temperature=0), *USUAL]  # more than one segment of attention
FILTERS = [
    text(5, max_tokens=16, **params)
    for params in (
        {},
        {"temperature": 0.3},
        {"temperature": 7.0, "top_p": 0.5},
        {"top_k": 17},
        {"min_p": 0.2},
        {"top_k": 90, "top_p": 0.8, "min_p": 0.01, "temperature": 1.3},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": -0.7},
        {"logit_bias": {7: 3.3, 8: -100}, "temperature": 0},
        {"allowed_token_ids": list(range(100, 140))},
    )
]
_ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 64}
_LONG_FACTORS = {"short_factor": [1 + i / 7 for i in range(8)], "long_factor": list(range(1, 9))}
ROPES = {
    "default": {},
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 2.0},
    "llama3": _ORIGINAL | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": _ORIGINAL | {"truncate": False, "mscale": 1.1, "mscale_all_dim": 0.7},
    "longrope": _ORIGINAL | _LONG_FACTORS,
    "proportional": {"partial_rotary_factor": 0.5},
}
GGUF_TYPES = {
    "plain": ("Q4_0", "Q8_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL"),
    "K": ("Q4_K", "Q6_K", "Q2_K", "Q3_K", "Q5_K", "IQ4_XS"),
    "grids": ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "TQ1_0", "TQ2_0"),
}


def _model(write, requests=USUAL, **options):
    def case(instruction_set, folder):
        with mock.patch("numpy.random.default_rng", FixedRandom):
            model = write(folder)
            adapter = options.get("enable_lora") and write_tiny_adapter(folder / "lora", model)
        files = [path.read_bytes() for path in sorted(folder.rglob("*.*"))]
        outputs = run(instruction_set, model, requests, adapter, **options)
        return Result(digest(*files, repr(options).encode(), *map(_asked, requests)), outputs)

    return case


def _asked(request):
    params = request.pooling_params or request.sampling_params
    usual, fields = type(params)(), params.__struct_fields__
    given = [(n, getattr(params, n)) for n in fields if getattr(params, n) != getattr(usual, n)]
    return repr((request.prompt_token_ids, given)).encode()


def _decoder(family="llama", dtype="bfloat16", **settings):
    return partial(write_tiny_model, family=family, dtype=dtype, **settings)


def _embedder(folder):
    return write_pooling(write_tiny_encoder(folder), list(MODES), dense=40)


def _real(instruction_set, _):
    request = text(0, temperature=0.7, top_p=0.9, max_tokens=3, prompt_logprobs=1)
    request.prompt_token_ids = [504, 3575, 282, 4649, 314]
    return Result(digest(_asked(request)), run(instruction_set, REAL_MODEL, [request]))


def _products(encoding, instruction_set, _):
    """So many rows that each of the kernels' ways is taken."""
    random, backend = FixedRandom(encoding.name), CpuBackend(1, "float16", instruction_set)
    rows, x = random_rows(random, encoding, 70, 576), normal(random, 37, 576)
    matrix = pack(backend, rows, encoding)
    products = [linear(backend, matrix, x[:count], 70) for count in (1, 2, 5, 37)]
    return Result(digest(rows.codes, x), [digest(*products)])


def _states(instruction_set, _):
    """The bytes of their pages, which another machine may read from a store."""
    random, backend = FixedRandom("states"), CpuBackend(1, "float16", instruction_set)
    inputs, outputs = [], []
    for layer in (DeltaRule(random, 1, 2, 9, 53), Mamba2(random, 1, 2, 5, 72)):
        slots, x = Slots(backend, layer, random), normal(random, 3, layer.inputs)
        slots.run((x, -1, [-1, 0, 1]))
        inputs.append(x)
        outputs.append(digest(slots.memory))
    return Result(digest(*inputs), outputs)


def _kv_pages(dtype, instruction_set, _):
    """The same for keys and values, some of which are subnormal in 16 bits."""
    backend = CpuBackend(1, dtype, instruction_set)
    pages = backend.new_pages(2, backend.kv_block_bytes(2, 40))
    qkv = normal(FixedRandom("pages"), 21, 6 * 40) * np.float32([[1], [1e-5], [1e4]] * 7)
    batch = make_batch(Chunk([0] * 21, 0, [1, 0]))
    backend.new_kv_cache(KvPlace(pages), 2, 40).rope_and_store(batch, qkv.copy(), None)
    return Result(digest(qkv), [digest(pages)])


def _rope_table(kind, settings, *_):
    """The frequencies are doubles, whose last bits show what a table's floats seldom would."""
    given = {"rope_type": kind, "rope_theta": 500000.0, "llama_4_scaling_beta": 0.1} | settings
    rope = read_rope({"rope_parameters": given}, 16, 512)
    tables = rope.table(0, 2000), rope.table(10**6, 10**6 + 2000)
    return Result(digest(repr(given).encode()), [digest(*rope.frequencies()), digest(*tables)])


def _elementary(*_):
    x = FixedRandom("elementary").normal(0, 1, (4, 1000)) * [[1e-3], [1], [300], [1e6]]
    results = elementary.exp(x), elementary.log(abs(x)), *elementary.cos_and_sin(x)
    return Result(digest(x), [*map(digest, results), digest(elementary.total(x))])


_SENTENCES = [pooled(length) for length in (1, 9, 150)]
_WIDE = {"hidden_size": 128, "intermediate_size": 320}
_LABELS = {"id2label": {"0": "bad", "1": "fair", "2": "good"}}

CASES = {
    **{f"family {name}": _model(_decoder(name)) for name in TINY_FAMILIES},
    **{
        f"weights {dtype}": _model(_decoder(dtype=dtype), LONG, dtype=dtype)
        for dtype in ("float32", "float16", "bfloat16")
    },
    **{
        f"weights {name}": _model(_decoder(**_WIDE), quantization=name) for name in ("int8", "int4")
    },
    **{
        f"gguf {name}": _model(lambda folder, types=types: write_gguf(folder, *types))
        for name, types in GGUF_TYPES.items()
    },
    **{f"encoding {name}": partial(_products, each) for name, each in ENCODINGS.items()},
    "kv float32": _model(_decoder(), LONG, kv_cache_dtype="float32"),
    "kv int8": _model(_decoder(), LONG, kv_cache_dtype="int8"),
    "long latent": _model(_decoder("deepseek_v3"), LONG),
    "long indexed": _model(_decoder("qwen4_text"), LONG),
    "states": _states,
    **{f"pages {dtype}": partial(_kv_pages, dtype) for dtype in ("float16", "float32", "int8")},
    "adapter": _model(_decoder(), enable_lora=True),
    "sampling": _model(_decoder(), FILTERS),
    "sampling processed": _model(_decoder(), FILTERS, logprobs_mode="processed_logprobs"),
    **{f"rope {kind}": partial(_rope_table, kind, each) for kind, each in ROPES.items()},
    "elementary functions": _elementary,
    "pooling bert": _model(_embedder, _SENTENCES),
    "pooling mpnet": _model(
        partial(write_encoder, family="mpnet", architecture="MPNetModel"), _SENTENCES
    ),
    "pooling sigmoid": _model(partial(write_tiny_encoder, scores=True), [pooled(9, task="score")]),
    "pooling modernbert": _model(
        partial(
            write_encoder,
            family="modernbert",
            architecture="ModernBertForSequenceClassification",
            local_attention=12,
            **_LABELS,
        ),
        [pooled(length, task="classify") for length in (3, 40)],
    ),
    "real SmolLM2-135M": _real,
}
