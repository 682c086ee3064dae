"""A checkpoint's MTP head guesses as it was trained to, saves steps, and changes no bit."""

import shutil
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core import ConfigError, InvalidRequestError, LLMEngine, SamplingParams
from engine_core.frontend.pipeline.images.processor import ImageProcessor
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.models.decoder import Decoder
from engine_core.models.mtp_heads import MtpHead, StreamMtpHead
from engine_core.models.text_files import read_model_files
from engine_core.runner.drafting.mtp import MtpDrafter
from engine_core.runner.drafting.pricing import HitRate, StepCost
from tests.models.decoding import random_prompts, rewrite, weights_of
from tests.runner.driving import Driver, request
from tests.runner.test_adapters import load
from tests.runner.test_drafting import CASES, run
from tests.tiny_models import write_tiny_adapter, write_tiny_model
from tests.tiny_mtp import (
    MTP_FAMILIES,
    TorchHead,
    TorchStreamHead,
    write_with_good_head,
    write_with_random_head,
    write_with_stream_head,
)
from tests.tiny_vision import random_image, write_tiny_qwen3_5

PROMPT, OTHER = random_prompts(70, 41)
OPTIONS = {"threads": 1, "scheduling_policy": "fifo", "num_speculative_tokens": 3}
OFF = {"threads": 1, "num_speculative_tokens": 0}


@pytest.fixture(scope="module")
def random_head(tmp_path_factory):
    @cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        if family == "qwen4":
            return write_with_stream_head(folder)
        return write_with_random_head(folder, family)

    return write


@pytest.fixture(scope="module")
def good_head(tmp_path_factory):
    return write_with_good_head(tmp_path_factory.mktemp("good"))


@pytest.fixture
def small_head(monkeypatch):
    """A tiny model's head is nearly as large as the model. Price it as a large dense model's."""
    monkeypatch.setattr(
        "engine_core.runner.assembly.MtpDrafter",
        lambda *arguments: MtpDrafter(*arguments[:-2], cost=StepCost(12), relative_size=0.15),
    )


@pytest.fixture
def always_guessing(monkeypatch, small_head):
    monkeypatch.setattr("engine_core.runner.drafting.mtp.GOOD_CHANCE", 0.99)
    monkeypatch.setattr(HitRate, "record", lambda *_: None)


@pytest.fixture
def head_logits(monkeypatch):
    """Those of each pass of the head."""
    seen, originals = [], {kind: kind.logits for kind in (MtpHead, StreamMtpHead)}

    def logits(head, hidden, rows):
        result = originals[type(head)](head, hidden, rows)
        seen.append(np.asarray(result).copy())
        return result

    for kind in originals:
        monkeypatch.setattr(kind, "logits", logits)
    return seen


@pytest.mark.parametrize("family", [*MTP_FAMILIES, "qwen4"])
def test_the_logits_of_chained_guesses_are_those_of_a_head_in_torch(
    random_head, always_guessing, head_logits, family
):
    folder = random_head(family)
    theirs = (TorchStreamHead if family == "qwen4" else TorchHead)(folder)
    for backend in ("cpu", "reference"):
        options = {"backend": backend, "kv_cache_dtype": "float32", "max_num_batched_tokens": 23}
        driver = Driver(folder, threads=1, num_speculative_tokens=3, **options)
        [answer] = driver.together([request(OTHER, temperature=0, max_tokens=6)])
        text = OTHER + answer.token_ids
        states = theirs.hidden_states(text)
        expected = [theirs.logits(text[: len(OTHER) + known], states, 3) for known in (1, 2)]
        assert_allclose(np.vstack(head_logits[:6]), np.vstack(expected), atol=1e-3)
        head_logits.clear()


# Qwen4's state takes two pages, so a tight pool has room for fewer guesses.
@pytest.mark.parametrize(
    ("family", "memory", "compared"),
    [("qwen3_5_text", 300_000, 60), ("glm4_moe_lite", 120_000, 60), ("qwen4", 300_000, 25)],
)
def test_the_guesses_are_the_same_cold_and_cached_in_company_and_after_preemption(
    random_head, always_guessing, monkeypatch, family, memory, compared
):
    drafts, propose = {}, MtpDrafter.propose

    def noting(drafter, step):
        propose(drafter, step)
        made = [each for each in step.values() if each.guesses]
        drafts.update({tuple(each.chunk.token_ids): step.ids(each.guesses) for each in made})

    monkeypatch.setattr(MtpDrafter, "propose", noting)
    prompts = [PROMPT, PROMPT[:55] + OTHER[:9], OTHER, PROMPT]
    requests = [request(each, seed=seed, max_tokens=90) for seed, each in enumerate(prompts)]
    roomy = Driver(random_head(family), threads=1, num_speculative_tokens=3)
    expected, alone = roomy.alone_and_cold(requests), drafts.copy()

    small = {"kv_cache_memory_bytes": memory, "max_num_batched_tokens": 19, "max_model_len": 176}
    tight = Driver(random_head(family), threads=1, num_speculative_tokens=3, **small)
    for driver in (roomy, tight):
        drafts.clear()
        answers = driver.together(requests)
        assert answers == expected
        assert any(answer.num_cached_tokens for answer in answers)
        common = drafts.keys() & alone.keys()
        assert len(common) > compared
        for text in common:
            assert drafts[text] == alone[text][: len(drafts[text])]
    assert tight.num_preemptions


def sampled(engine, n=1, max_tokens=81):
    """The output, and in how many steps it came."""
    params = SamplingParams(n=n, seed=1, max_tokens=max_tokens, logprobs=1, ignore_eos=True)
    engine.add_request("r", PROMPT, params)
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()[-1:]
    return outputs[-1], len(outputs)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_good_head_saves_steps_cold_and_cached_and_for_each_of_n(
    good_head, small_head, quantization
):
    options = {"quantization": quantization, "max_num_batched_tokens": 40}
    with (
        LLMEngine.in_process(good_head, **OFF, **options) as plain,
        LLMEngine.in_process(good_head, **OPTIONS, **options) as engine,
    ):
        for n, cached in [(1, False), (1, True), (3, True)]:
            output, steps = sampled(engine, n)
            assert output.outputs == sampled(plain, n)[0].outputs
            assert bool(output.num_cached_tokens) == cached
            assert steps < 40


def test_the_bits_are_those_without_it_whatever_the_parameters(good_head, always_guessing):
    with (
        LLMEngine.in_process(good_head, **OFF) as plain,
        LLMEngine.in_process(good_head, **OPTIONS) as engine,
    ):
        assert run(engine, CASES)[0] == run(plain, CASES)[0]


def test_an_adapter_keeps_its_bits_and_what_it_has_for_the_head_is_left(
    good_head, always_guessing, head_logits, tmp_path
):
    folder, answers = write_tiny_adapter(tmp_path, good_head), []
    assert any("mtp." in name for name in weights_of(folder, "adapter_model.safetensors"))
    for guesses in (0, 3):
        driver = Driver(good_head, enable_lora=True, num_speculative_tokens=guesses)
        adapters = load(driver, folder), None
        answers.append(driver.together([request(PROMPT, adapter=each) for each in adapters]))
    assert head_logits
    assert answers[0] == answers[1]


def test_after_an_image_a_guess_has_the_rope_position_of_the_models_row(
    tmp_path, random_head, always_guessing, monkeypatch
):
    head = {k: x for k, x in weights_of(random_head("qwen3_5_text")).items() if "mtp." in k}
    files = read_model_files(folder := rewrite(write_tiny_qwen3_5(tmp_path), head))
    plain, driver = Driver(folder, **OFF), Driver(folder, threads=1, num_speculative_tokens=3)
    expand = ImageProcessor(files, load_tokenizer(files), 512).expand
    prompt, features = expand([10, plain.engine.info.image_token_id, 20, 21], random_image())
    requests = [request(prompt, mm_features=features), request(PROMPT)]
    expected, rows = plain.together(requests), {Decoder: set(), MtpHead: set()}

    def noting(forward):
        def noted(model, batch, extras=None):
            if (rope := batch.rope_positions) is not None:
                rows[type(model)].update(map(tuple, np.column_stack([batch.positions, rope])))
            return forward(model, batch, extras)

        return noted

    for each in rows:
        monkeypatch.setattr(each, "forward", noting(each.forward))
    assert driver.together(requests) == expected
    assert rows[MtpHead] <= rows[Decoder]
    assert any(position != time for position, time, _, _ in rows[MtpHead])


def test_a_useless_head_is_seldom_run_and_n_grams_still_serve(random_head, small_head, head_logits):
    with LLMEngine.in_process(random_head("qwen3_5_text"), **OPTIONS) as engine:
        params = SamplingParams(seed=1, temperature=0.1, max_tokens=60, ignore_eos=True)
        for _ in range(2):  # what it has learned holds for later requests
            head_logits.clear()
            for _ in range(3):
                engine.generate({"prompt_token_ids": PROMPT}, params)
        assert 1 <= len(head_logits) <= 4
        assert run(engine, ["grammar"])[1] < 30


def test_an_update_may_bring_the_head_or_not_and_sleep_keeps_it(good_head, small_head):
    tensors = weights_of(good_head)
    head = {name: tensors.pop(name) for name in list(tensors) if name.startswith("mtp.")}
    with LLMEngine.in_process(good_head, **OPTIONS) as engine:
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(tensors.items())
        assert sampled(engine, max_tokens=150)[1] < 75
        engine.update_weights([("mtp.fc.weight", -head["mtp.fc.weight"])])
        assert sampled(engine, max_tokens=150)[1] > 120
        with pytest.raises(InvalidRequestError, match=r"misshapen.*mtp\.fc"):
            engine.update_weights([("mtp.fc.weight", head["mtp.norm.weight"])])
        engine.update_weights(good_head)
        sampled(engine, max_tokens=150)  # in which it is tried again
        assert sampled(engine, max_tokens=150)[1] < 75


@pytest.mark.parametrize(
    "options",
    [{"num_speculative_tokens": 0}, {"speculative_method": "ngram"}],
)
def test_a_core_without_the_head_has_more_room_and_the_same_fingerprint(good_head, options):
    options = [{}, options]
    used, unused = (Driver(good_head, kv_cache_memory_bytes=2**20, **o).engine for o in options)
    assert used.info.fingerprint == unused.info.fingerprint
    assert used.info.num_blocks < unused.info.num_blocks


def test_a_draft_model_takes_its_place(good_head, tiny_model, monkeypatch):
    monkeypatch.setattr(MtpHead, "__init__", lambda *_: pytest.fail("the head was loaded"))
    [answer] = Driver(good_head, draft_model=tiny_model).together([request(PROMPT)])
    assert answer.finish_reason == "length"


def test_a_head_that_is_asked_for_must_be_there_and_whole(tmp_path, good_head, caplog):
    asked = {"speculative_config": {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}}
    with pytest.raises(ConfigError, match="has no MTP head"):
        LLMEngine.in_process(write_tiny_model(tmp_path / "none", "qwen3_next"), **asked)
    with pytest.raises(ConfigError, match="cannot run with tensor_parallel_size"):
        glm = write_with_random_head(tmp_path / "glm", "glm4_moe")
        LLMEngine.in_process(glm, tensor_parallel_size=2, **asked)
    broken = rewrite(shutil.copytree(good_head, tmp_path / "part"), {"mtp.norm.weight": None})
    with pytest.raises(ConfigError, match=r"MTP head.*1 missing \(mtp\.norm\.weight"):
        LLMEngine.in_process(broken, **asked)
    [answer] = Driver(broken).together([request(PROMPT)])
    assert answer.finish_reason == "length"
    assert "mtp.norm.weight" in caplog.text
