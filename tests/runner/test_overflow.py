"""A key or value that the KV cache cannot hold fails its own request, and nothing else."""

import numpy as np
import pytest

from engine_core import PoolingParams
from tests.models.decoding import rewrite, weights_of
from tests.runner.driving import Driver, request
from tests.tiny_models import write_pooling, write_tiny_encoder, write_tiny_model

LOUD = 7
REMEDY = "--kv-cache-dtype float32"
HEALTHY = list(range(10, 50))


def overflowing(folder, projection):
    """Only the token LOUD has a first feature, which the projection multiplies by a million."""
    names = "model.embed_tokens.weight", f"model.layers.0.self_attn.{projection}.weight"
    table, matrix = (weights_of(folder)[name].copy() for name in names)
    table[:, 0], table[LOUD, 0], matrix[0, 0] = 0, 1, -1e6
    return rewrite(folder, {names[0]: table, names[1]: matrix})


def decoder(folder, family="llama", projection="k_proj"):
    return overflowing(write_tiny_model(folder, family), projection)


@pytest.mark.parametrize(
    ("family", "projection", "options"),
    [
        ("llama", "k_proj", {}),
        ("llama", "v_proj", {"async_scheduling": True}),
        ("llama", "k_proj", {"backend": "reference"}),
        ("gemma2", "k_proj", {}),  # soft caps
        ("mixtral", "v_proj", {"quantization": "int8"}),
        ("mixtral", "k_proj", {"model_impl": "transformers"}),
    ],
    ids=str,
)
def test_a_generation_that_overflows_fails_alone(tmp_path, family, projection, options):
    folder = decoder(tmp_path, family, projection)
    options = {"threads": 1, "max_num_batched_tokens": 25, **options}
    sound = request(HEALTHY, max_tokens=4, temperature=0)
    loud = request([*HEALTHY[:30], LOUD, 3, 4], max_tokens=4)
    core = Driver(folder, **options)
    [expected] = core.alone_and_cold([sound])
    core.engine.scheduler.kv_cache.reset_prefix_cache()

    failed, beside = core.together([loud, sound])
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert REMEDY in failed.failure.message
    [again] = core.together([loud])
    assert again.failure == failed.failure
    assert again.num_cached_tokens <= 16  # the second block holds LOUD
    [heir] = core.alone_and_cold([sound])  # it takes the blocks that were just freed
    assert beside.token_ids == heir.token_ids == expected.token_ids
    if not {"backend", "model_impl"} & options.keys():  # those promise no equal bits
        assert beside == heir == expected

    [held] = Driver(folder, kv_cache_dtype="float32", **options).together([loud])
    assert held.finish_reason == "length"


def test_prompt_logprobs_that_overflow_fail(tmp_path):
    scored = request([3, LOUD, 4, 5], max_tokens=1, prompt_logprobs=0)
    [answer] = Driver(decoder(tmp_path), threads=1).together([scored])
    assert REMEDY in answer.failure.message


def test_a_draft_model_that_overflows_changes_no_answer(tmp_path):
    model, draft = write_tiny_model(tmp_path / "model", "llama"), decoder(tmp_path / "draft")
    loud = [request([3, LOUD, 4], max_tokens=6)]
    drafting = Driver(model, threads=1, draft_model=str(draft), num_speculative_tokens=2)
    assert drafting.together(loud) == Driver(model, threads=1).together(loud)


@pytest.mark.parametrize("mode", ["cls", "max", "mean"])
def test_an_embedding_that_overflows_fails_alone(tmp_path, mode):
    folder = write_pooling(write_tiny_encoder(tmp_path), mode)
    words, key = "embeddings.word_embeddings.weight", "encoder.layer.0.attention.self.key.weight"
    table, matrix = (weights_of(folder)[name].copy() for name in (words, key))
    table[LOUD, 0], matrix[0, 0] = 100, -1.5e4  # a layer norm leaves LOUD about 7, and others 1
    rewrite(folder, {words: table, key: matrix})
    loud, sound = requests = [request([3, LOUD, 4]), request([3, 5, 4])]
    loud.pooling_params = sound.pooling_params = PoolingParams()
    core = Driver(folder, threads=1)
    failed, beside = core.together(requests)
    assert REMEDY in failed.failure.message
    assert [beside] == core.together([sound])
    assert np.isfinite(np.frombuffer(beside.pooled, np.float32)).all()
    assert Driver(folder, threads=1, kv_cache_dtype="float32").together([loud])[0].pooled
