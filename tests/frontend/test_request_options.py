"""The options that a frontend applies to each request, and vLLM's keywords."""

import pytest

from engine_core import LLM, ConfigError, InvalidRequestError, SamplingParams
from engine_core.proto.config import make_config
from engine_core.proto.engine_args import split_options
from tests.frontend.batch.batches import Batch, line
from tests.processes import Core
from tests.tiny_vision import random_image, write_tiny_smolvlm

HELLO = [{"role": "user", "content": "hello"}]


def test_vllms_keywords_pass_through_the_flags_table(caplog):
    config, pool, requests = split_options(
        model="M",
        dtype="half",
        max_model_len="8K",
        seed=0,
        data_parallel_size=2,
        speculative_config={"model": "D", "num_speculative_tokens": 3, "prompt_lookup_max": 4},
        enable_chunked_prefill=True,
        cpu_offload_gb=0.0,
        hf_token=None,
        kv_cache_dtype=None,
    )
    ours = {"draft_model": "D", "num_speculative_tokens": 3}
    assert config == make_config(model="M", dtype="float16", max_model_len=8192, **ours)
    assert (pool.data_parallel_size, requests.seed) == (2, 0)
    [logged] = caplog.messages
    assert "enable_chunked_prefill, cpu_offload_gb, speculative_config.prompt_lookup_max" in logged


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size '2' is not supported: a model"),
        ({"quantization": "bitsandbytes"}, "'bitsandbytes' is not supported. Choose from awq, "),
        ({"enable_chunked_prefil": None}, "unknown field `enable_chunked_prefil`"),
        ({"speculative_config": "ngram"}, "must be an object"),
        ({"hf_overrides": lambda config: config}, "hf_overrides"),
        ({"limit_mm_per_prompt": {"images": 1}}, "'images'"),
        ({"seed": -1}, "seed"),
        ({"chat_template": "no/such.jinja"}, "cannot be read"),
    ],
)
def test_a_bad_keyword_is_refused_before_a_core_starts(keywords, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM("M", **keywords)


def samples(core, prompts, params_seed=None, **options):
    params = SamplingParams(max_tokens=8, ignore_eos=True, seed=params_seed)
    with LLM.connect(core.address, **options) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False)
    return [tuple(each.outputs[0].token_ids) for each in outputs]


def test_seed_repeats_a_run_and_keeps_its_samples_apart(fake_core):
    first = samples(fake_core, ["a", "a", "b"], seed=0)
    assert len(set(first)) == 3
    assert samples(fake_core, ["b", "a", "a"], seed=0) == [first[2], *first[:2]]
    assert samples(fake_core, ["a", "a", "b"], seed=1) != first
    assert samples(fake_core, ["a", "a", "b"]) != samples(fake_core, ["a", "a", "b"])


def test_a_requests_own_seed_is_untouched(fake_core):
    assert samples(fake_core, ["a"], 5, seed=1) == samples(fake_core, ["a"], 5)


def test_a_seeded_batch_gives_the_same_answers_when_it_is_resumed(fake_core, tmp_path):
    lines = [line(str(n), prompt="a", max_tokens=8) for n in range(4)]
    lines += [line(f"own{n}", prompt="a", max_tokens=8, seed=3) for n in range(2)]
    batch = Batch(tmp_path, fake_core)
    batch.write(lines)
    batch.run_here(seed=7)
    whole = batch.texts()
    assert len({text for _, text in whole}) == 5
    batch.target.unlink()
    for count in (2, 6):
        batch.write(lines[:count])
        batch.run_here(seed=7)
    assert batch.texts() == whole


def test_a_requests_template_variables_beat_the_defaults(fake_core):
    options = {"chat_template": "{{ a }}{{ b }}", "default_chat_template_kwargs": {"a": 1, "b": 2}}
    with LLM.connect(fake_core.address, **options) as llm:
        assert llm.render_chat(HELLO)["prompt"] == "12"
        assert llm.render_chat(HELLO, chat_template_kwargs={"b": 3})["prompt"] == "13"


def test_images_are_limited_and_resized_as_the_options_say(tmp_path, new_address):
    def length(count, kwargs=None, **options):
        prompt = {"prompt": "<image>" * count, "mm_processor_kwargs": kwargs}
        prompt["multi_modal_data"] = {"image": [random_image()] * count}
        with LLM.connect(core.address, **options) as llm:
            return len(llm.generate(prompt, use_tqdm=False)[0].prompt_token_ids)

    whole, split = {"do_image_splitting": False}, {"do_image_splitting": True}
    with Core.fake(new_address(), model=str(write_tiny_smolvlm(tmp_path))) as core:
        usual = length(1, limit_mm_per_prompt={"image": 1, "video": 0})
        with pytest.raises(InvalidRequestError, match="2 images, and limit_mm_per_prompt allows 1"):
            length(2, limit_mm_per_prompt={"image": {"count": 1, "width": 512}})
        assert length(1, mm_processor_kwargs=whole) == length(1, whole) < usual
        assert length(1, split, mm_processor_kwargs=whole) == usual
        with LLM.connect(core.address) as llm:
            prompt = {"prompt": "<image>", "multi_modal_data": {"image": random_image()}}
            prompts = [prompt, prompt | {"mm_processor_kwargs": split}]
            outputs = llm.generate(prompts, mm_processor_kwargs=whole, use_tqdm=False)
        assert [len(each.prompt_token_ids) for each in outputs] == [length(1, whole), usual]
        with pytest.raises(ConfigError, match="mm_processor_kwargs must be"):
            LLM.connect(core.address, mm_processor_kwargs={"fps": 1})
