"""Images beside the runner's other parts, and a vision tower that fails."""

import pytest
from msgspec.structs import replace

from engine_core.frontend.pipeline.images.processor import ImageProcessor
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.models.text_files import read_model_files
from engine_core.models.vision.tower import Tower
from engine_core.runner.inputs.images import Images
from tests.runner.driving import Driver, request
from tests.tiny_vision import random_image, write_tiny_qwen3_vl

REPEATING = {"logit_bias": dict.fromkeys([70, 71], 12.0), "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_qwen3_vl(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def driver(model):
    return Driver(model, num_speculative_tokens=0)


@pytest.fixture(scope="module")
def requests(model, driver):
    """Two with the first image, one with the second, and one of text."""
    files = read_model_files(model)
    expand = ImageProcessor(files, load_tokenizer(files), 512).expand
    prompt = [*range(10, 20), driver.engine.info.image_token_id, *range(20, 45)]
    (first, one), (second, other) = (expand(prompt, random_image(seed=seed)) for seed in (0, 1))
    return [
        request(first, mm_features=one, **REPEATING),
        request([*first, 9], mm_features=one, temperature=50),
        request(second, mm_features=other, **REPEATING),
        request(range(50, 70), **REPEATING),
    ]


@pytest.fixture(scope="module")
def expected(driver, requests):
    answers = driver.alone_and_cold(requests)
    assert {answer.finish_reason for answer in answers} == {"length"}
    return answers


@pytest.mark.parametrize("draft", ["n-grams", "a model"])
def test_guesses_get_the_rope_positions_of_the_tokens_that_they_stand_for(
    model, requests, expected, free_drafts, draft
):
    driver = Driver(model, draft_model=model if draft == "a model" else None)
    assert driver.alone_and_cold(requests[:2]) == expected[:2]
    assert driver.num_steps < sum(len(answer.token_ids) for answer in expected[:2])
    assert driver.together(requests) == expected


@pytest.mark.parametrize(
    "options",
    [{}, {"async_scheduling": True, "max_num_batched_tokens": 7}],
    ids=["one step", "two small steps in flight"],
)
def test_a_tower_that_raises_fails_only_those_that_need_the_image(
    model, requests, expected, monkeypatch, options
):
    def encode(tower, feature, encode=Tower.encode):
        slices = encode(tower, feature)
        yield next(slices)
        if feature.digest == requests[0].mm_features[0].digest:
            raise MemoryError("no room")
        yield from slices

    driver = Driver(model, **options)
    with monkeypatch.context() as patch:
        patch.setattr(Tower, "encode", encode)
        answers = driver.together(requests)
    assert [each.failure.kind for each in answers[:2]] == ["failed", "failed"]
    assert "no room" in answers[0].failure.message
    assert answers[2:] == expected[2:]
    assert driver.together(requests) == expected  # nothing of the failure was cached


def test_a_tower_that_raises_spares_those_that_are_decoding_with_the_image(
    driver, requests, expected, monkeypatch
):
    decoding = driver.add(0, requests[0])
    while not decoding.token_ids:
        driver.step()
    driver.engine.scheduler.reset_encoder_cache()
    monkeypatch.setattr(Tower, "encode", lambda *_: (1 / 0 for _ in "a"))
    later = driver.add(1, replace(requests[0], cache_salt="cold"))
    for part in driver.engine._runner._inputs:  # once its check is done, the two share a step
        if isinstance(part, Images):
            part._worker.submit(lambda: None).result()
    driver.finish()
    assert (decoding, later.failure.kind) == (expected[0], "failed")


def test_features_must_cover_the_placeholders_exactly(driver, requests):
    prompt, [feature] = requests[0].prompt_token_ids, requests[0].mm_features
    shifted = replace(requests[0], mm_features=[replace(feature, offset=feature.offset + 1)])
    one_more = replace(requests[0], prompt_token_ids=[*prompt, prompt[feature.offset]])
    for answer in driver.together([shifted, one_more]):
        assert (answer.failure.kind, answer.failure.param) == ("invalid_request", "mm_features")
        assert "placeholder" in answer.failure.message
