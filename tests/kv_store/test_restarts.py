"""A new core starts from what another saved, with the same bits, and only where that is right."""

import shutil

import pytest
from msgspec.structs import replace

from engine_core import PoolingParams
from engine_core.backends.cpu.instruction_sets import UNFUSED, available_instruction_sets
from engine_core.frontend.pipeline.images.processor import ImageProcessor
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.kv_store import offers
from engine_core.models.text_files import read_model_files
from engine_core.models.torch_bridge import Bridge
from engine_core.proto.messages import AdapterRef
from tests.client.control.engines import PARAMS, PROMPT, bits, open_engine, tensors_of
from tests.kv_store.cores import LONG, StoringDriver, entries, text
from tests.models.decoding import rewrite, weights_of
from tests.runner.driving import request
from tests.runner.test_overflow import LOUD, decoder
from tests.tiny_models import write_tiny_llama, write_tiny_model
from tests.tiny_mtp import write_with_random_head
from tests.tiny_vision import random_image, write_tiny_qwen3_vl


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.mark.parametrize(
    "family",
    [
        "gemma4_text",
        "gpt_oss",
        "deepseek_v3",
        "nemotron_h",
        "qwen4_exp_text",
        "qwen3_5_text",
        "llama",
    ],
)
def test_a_restarted_core_goes_on_from_the_last_answer(tmp_path, store, family):
    model = write_tiny_model(tmp_path / "model", family)
    first = StoringDriver(model, store, num_speculative_tokens=0)
    asked = request(text(0, 70), max_tokens=30)
    [answer] = first.together([asked])
    next_turn = request([*asked.prompt_token_ids, *answer.token_ids, *text(1, 9)], max_tokens=6)
    expected = StoringDriver(model, None).together([next_turn])

    # Its blocks lie elsewhere, in a pool whose last shelf is short.
    pool = first.engine.host._pool_plan
    size = (pool.footprint.pages(160) + 13) * pool.layout.page_bytes
    second = StoringDriver(model, store, kv_cache_memory_bytes=size, async_scheduling=True)
    second.together([request(text(2, 150), max_tokens=1)])
    assert (again := second.together([next_turn])) == expected
    assert again[0].num_cached_tokens == second.stats.external_prefix_cache_hits == 96
    assert (repeated := second.from_store(asked)) == answer
    assert repeated.num_cached_tokens >= 48
    assert second.stats.kv_store_errors == second.stats.kv_cache_usage == 0


@pytest.mark.parametrize("family", ["qwen3_5_text", "llama"])
def test_a_sibling_takes_over_in_mid_answer(tmp_path, store, family, monkeypatch):
    monkeypatch.setattr(offers, "PASSING_BYTES_PER_SECOND", float("inf"))
    model = write_tiny_model(tmp_path / "model", family)
    first = StoringDriver(model, store, num_speculative_tokens=0)
    so_far = first.add(0, asked := request(text(0, 40), max_tokens=90))
    while len(so_far.token_ids) < 80:
        first.step()
        first.engine.scheduler.store.flush()
    # Seven blocks; and of a state, the snapshot near the prompt's end and the latest.
    assert len(entries(store)) == 7 + 2 * (family != "llama")
    second = StoringDriver(model, store)
    second.engine.add((b"", 0), replace(asked, output_token_ids=so_far.token_ids.copy()))
    outputs = []
    while second.engine.has_work:
        outputs += second.engine.step()[b""]
    first.finish()
    assert [each for output in outputs for each in output.new_logprobs] == so_far.logprobs[80:]
    assert second.stats.external_prefix_cache_hits == 112


@pytest.mark.skipif(UNFUSED in available_instruction_sets(), reason="it has its own bits")
@pytest.mark.parametrize("other", available_instruction_sets()[1:])
def test_another_processor_reads_the_same_blocks_and_states(tmp_path, store, other, monkeypatch):
    model = write_tiny_model(tmp_path / "model", "qwen3_5_text", linear_value_head_dim=40)
    expected = StoringDriver(model, store).from_store()
    monkeypatch.setattr("engine_core.backends.cpu.backend.best_instruction_set", lambda: other)
    answer = StoringDriver(model, store).from_store()
    assert (answer, answer.num_cached_tokens) == (expected, 96)


def test_an_8_bit_block_is_stored_with_its_scales(tiny_model, store):
    expected = StoringDriver(tiny_model, store, kv_cache_dtype="int8").from_store()
    second = StoringDriver(tiny_model, store, kv_cache_dtype="int8")
    second.together([request(text(2, 50), max_tokens=1)])
    assert (answer := second.from_store()) == expected
    assert answer.num_cached_tokens == 96


def test_salts_and_adapters_keep_their_own_entries(tiny_model, tiny_adapters, tmp_path, store):
    def hits(core, path):
        adapter = AdapterRef(str(path), core.engine.adapters.load(str(path)).result())
        changes = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"adapter": adapter}]
        return [core.from_store(replace(LONG, **each)).num_cached_tokens for each in changes]

    path = shutil.copytree(tiny_adapters[0], tmp_path / "adapter")
    assert hits(StoringDriver(tiny_model, store, enable_lora=True), path) == [0, 0, 0, 0]
    assert hits(core := StoringDriver(tiny_model, store, enable_lora=True), path) == [96] * 4
    shutil.copytree(tiny_adapters[1], path, dirs_exist_ok=True)
    assert hits(core, path) == [96, 96, 96, 0]


def test_other_weights_or_arithmetic_find_nothing(tmp_path, store):
    def hit(**options):
        return StoringDriver(model, store, **options).from_store().num_cached_tokens

    model = write_tiny_llama(tmp_path / "model")
    assert [hit(), hit(threads=2, max_num_batched_tokens=7)] == [0, 96]
    assert [hit(quantization="int8"), hit(kv_cache_dtype="float32")] == [0, 0]
    assert hit(hf_overrides={"rms_norm_eps": 0.1}) == 0
    drafts = [str(write_tiny_llama(tmp_path / str(seed), seed=seed)) for seed in (1, 2)]
    assert [hit(draft_model=drafts[index]) for index in (0, 1, 0)] == [0, 0, 96]
    write_tiny_llama(model, seed=3)
    assert hit() == 0


def test_an_mtp_heads_rows_belong_to_its_weights(tmp_path, store):
    def hit(**options):
        return StoringDriver(model, store, **options).from_store().num_cached_tokens

    model = write_with_random_head(tmp_path / "model", "qwen3_5_text")
    assert [hit(), hit(), hit(speculative_method="ngram")] == [0, 96, 0]
    with open_engine(model, kv_store=store, max_model_len=160, num_speculative_tokens=3) as engine:
        rewrite(model, {"mtp.fc.weight": 2 * weights_of(model)["mtp.fc.weight"]})
        assert hit() == 0
        shutil.rmtree(store)
        engine.update_weights(model)
        engine.generate(LONG.prompt_token_ids, PARAMS)
    assert hit() == 96


def test_entries_follow_updates_and_outlast_sleep(tiny_model, tmp_path, store):
    def ask(engine):
        output = engine.generate(PROMPT, PARAMS)
        return bits(output), output.num_cached_tokens

    trained = shutil.copytree(tiny_model, tmp_path / "trained")
    rewrite(trained, {name: 1.5 * x for name, x in tensors_of(trained).items() if "k_proj" in name})
    options = {"kv_store": store, "kv_store_loads": "always"}
    options["worker_extension_cls"] = "tests.client.control.engines.Probe"
    with open_engine(tiny_model, **options) as engine:
        old, _ = ask(engine)
        engine.sleep(1)
        engine.wake_up()
        assert ask(engine) == (old, 32)
        engine.update_weights(trained)
        new, cached = ask(engine)
        assert (new != old, cached) == (True, 0)
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(tiny_model)
        assert ask(engine) == (old, 32)
    with open_engine(trained, **options) as engine:
        assert ask(engine) == (new, 32)
        engine.collective_rpc("describe")  # which could have changed the weights
        engine.reset_prefix_cache()
        assert ask(engine) == (new, 0)


def test_images_are_shared_only_among_like_machines(tmp_path, store, monkeypatch):
    model = write_tiny_qwen3_vl(tmp_path / "model")
    files, core = read_model_files(model), StoringDriver(model, store)
    expand = ImageProcessor(files, load_tokenizer(files), 512).expand
    prompt = [*range(10, 45), core.engine.info.image_token_id, *range(20, 60)]
    one, other = (
        request(tokens, mm_features=features, max_tokens=2)
        for tokens, features in (expand(prompt, random_image(seed=seed)) for seed in (0, 1))
    )
    expected = core.from_store(one)
    assert (again := core.from_store(one)) == expected
    assert (again.num_cached_tokens, core.from_store(other).num_cached_tokens) == (80, 32)
    assert StoringDriver(model, store).from_store(one).num_cached_tokens == 80
    monkeypatch.setattr(Bridge, "arithmetic", "another processor")
    assert StoringDriver(model, store).from_store(one).num_cached_tokens == 32


@pytest.mark.parametrize("options", [{"backend": "reference"}, {"model_impl": "transformers"}])
def test_a_core_with_no_promise_of_equal_bits_leaves_the_store(tiny_model, store, options, caplog):
    StoringDriver(tiny_model, store, **options).from_store()
    assert not store.exists() and "The block store is not used" in caplog.text


def test_an_encoder_has_nothing_to_store(tiny_embedder, store):
    asked = replace(request(range(5, 35)), pooling_params=PoolingParams())
    assert StoringDriver(tiny_embedder, store, max_model_len=32).from_store(asked).pooled
    assert not store.exists()


def test_a_request_that_fails_with_nan_leaves_nothing(tmp_path, store):
    core = StoringDriver(decoder(tmp_path / "model"), store, max_num_batched_tokens=32)
    answer = core.add(0, request([LOUD, *text(0, 99)]))
    while not entries(store):  # nothing shows the NaN until a token is picked
        core.step()
        core.engine.scheduler.store.flush()
    core.together([])
    assert (answer.finish_reason, entries(store)) == ("error", [])
