"""Estimates, against what the loaded model turns out to take."""

import pytest

from engine_core.core import survey
from engine_core.core.assembly import assemble_engine
from engine_core.models import loader
from engine_core.proto.config import make_config
from engine_core.proto.launch import Share
from tests.tiny_models import write_tiny_model
from tests.tiny_mtp import MTP_FAMILIES, write_with_random_head
from tests.tiny_tokenizers import write_tokenizer


def estimate(model, **options):
    return survey.estimate_model(make_config(model=model, device="cpu", **options))


def loaded(model, pool_bytes=None, **options):
    config = make_config(model=model, device="cpu", threads=1, **options)
    return assemble_engine(config, share=Share(pool_bytes=pool_bytes)).info


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next", "deepseek_v3", "embedder"])
def test_the_pools_that_are_estimated_are_those_that_a_core_makes(family, tmp_path, tiny_embedder):
    is_decoder = family != "embedder"
    model = write_tokenizer(write_tiny_model(tmp_path, family)) if is_decoder else tiny_embedder
    found, alone = estimate(model), loaded(model)
    assert loaded(model, found.wanted_pool_bytes).num_blocks == alone.num_blocks
    assert loaded(model, found.least_pool_bytes).max_model_len == alone.max_model_len
    assert loaded(model, found.least_pool_bytes - 1).max_model_len < alone.max_model_len


def test_the_least_pool_has_room_for_an_image_that_may_not_be_split(tmp_path):
    from tests.tiny_vision import write_tiny_gemma3

    model, options = write_tiny_gemma3(tmp_path), {"max_num_batched_tokens": 16}
    least = estimate(model, max_model_len=128, **options).least_pool_bytes
    assert loaded(model, least, max_model_len=128, **options).max_model_len == 128


def test_a_long_context_need_not_fit_whole_unless_it_is_asked_for(tmp_path):
    model = write_tiny_model(tmp_path, "llama", max_position_embeddings=4 * survey.LEAST_CONTEXT)
    asked = estimate(model, max_model_len=4 * survey.LEAST_CONTEXT)
    assert asked.least_pool_bytes == 4 * estimate(model).least_pool_bytes


@pytest.mark.parametrize(
    ("options", "bits", "is_mapped"),
    [({"dtype": "float32"}, 32, False), ({}, 12.25, False), ({"quantization": "int8"}, 8.25, True)],
)
def test_weights_count_in_the_format_that_they_will_have_and_none_is_read(
    options, bits, is_mapped, tmp_path, monkeypatch
):
    def weight_bytes(layers):
        sizes = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 4}
        folder = tmp_path / str(layers)
        write_tiny_model(folder, "llama", dtype="bfloat16", num_hidden_layers=layers, **sizes)
        found = estimate(folder, **options)
        assert bool(found.mapped_bytes) == is_mapped
        return found.rank_bytes + found.mapped_bytes

    monkeypatch.delattr(loader.Loader, "fill")
    assert weight_bytes(2) - weight_bytes(1) == pytest.approx(7 * 256**2 * bits / 8, rel=0.05)


def test_a_draft_model_counts(tiny_model):
    with_draft, without = estimate(tiny_model, draft_model=str(tiny_model)), estimate(tiny_model)
    assert with_draft.least_pool_bytes == 2 * without.least_pool_bytes
    assert with_draft.rank_bytes > without.rank_bytes


def test_the_survey_stops_at_a_model_that_cannot_run(tiny_model, tmp_path):
    configs = [make_config(model=each) for each in (tiny_model, tmp_path, tiny_model)]
    found = survey.survey([(config, 1) for config in configs])
    assert len(found.estimates) == 1 and "config.json" in found.error


def test_an_mtp_head_counts_if_it_will_be_used(tmp_path):
    model = write_tokenizer(write_with_random_head(tmp_path, next(iter(MTP_FAMILIES))))
    found, unused = estimate(model), estimate(model, num_speculative_tokens=0)
    assert found.rank_bytes > unused.rank_bytes
    assert loaded(model, found.wanted_pool_bytes).num_blocks == loaded(model).num_blocks


def test_a_vision_tower_counts_with_torch(tmp_path):
    from tests.tiny_vision import write_tiny_smolvlm

    model = write_tiny_smolvlm(tmp_path)
    more = estimate(model).rank_bytes - estimate(model, language_model_only=True).rank_bytes
    assert more > survey.TORCH_BYTES - survey.PROCESS_BYTES


def test_transformers_modules_are_estimated_from_the_config(tiny_model):
    guessed, measured = estimate(tiny_model, model_impl="transformers"), estimate(tiny_model)
    assert guessed.least_pool_bytes == measured.least_pool_bytes


def test_ranks_divide_the_pool(tiny_model):
    halves, whole = estimate(tiny_model, tensor_parallel_size=2), estimate(tiny_model)
    assert (halves.ranks, 2 * halves.least_pool_bytes) == (2, whole.least_pool_bytes)
