"""Vision towers, transformers' decoders and the host's logprobs beside the cuda backend."""

import pytest
import torch

from engine_core import LLMEngine, SamplingParams
from tests.backends.cuda.conftest import ON_GPU
from tests.backends.cuda.test_engine import unchecked  # noqa: F401
from tests.models.transformers_impl import test_transformers_impl
from tests.tiny_vision import TINY_VLMS, random_image

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("drive", "unchecked")]

OPTIONS = {"kv_cache_dtype": "float32", "threads": 1}
if not ON_GPU:
    OPTIONS |= {"enforce_eager": True, "max_num_seqs": 1, "max_num_batched_tokens": 16}


def assert_as_on_the_cpu(model, prompt, **options):
    count, results = 4 if ON_GPU else 2, []
    params = SamplingParams(seed=0, top_k=20, max_tokens=count, ignore_eos=True, logprobs=0)
    for device in "cuda", "cpu":
        with LLMEngine.in_process(model, device=device, **OPTIONS | options) as engine:
            results += engine.generate(prompt, params).outputs
    ours, theirs = results
    assert ours.token_ids == theirs.token_ids
    assert ours.cumulative_logprob == pytest.approx(theirs.cumulative_logprob, abs=1e-3 * count)


@pytest.mark.parametrize(("write", "mark"), TINY_VLMS.values(), ids=TINY_VLMS)
def test_an_image_is_read_as_on_the_cpu(tmp_path, write, mark):
    prompt = {"prompt": f"hi{mark}!", "multi_modal_data": {"image": random_image()}}
    # By default cuDNN would round a float32 tower's patches to 11 bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_as_on_the_cpu(write(tmp_path), prompt)


@pytest.mark.parametrize("kind", ["gpt2", "qwen2_moe"])
def test_transformers_modules_run_as_on_the_cpu(tmp_path, kind):
    model = test_transformers_impl.write(tmp_path, kind)
    assert_as_on_the_cpu(model, list(range(3, 60 if ON_GPU else 30)), model_impl="transformers")


def test_processed_logprobs_are_as_on_the_cpu(tiny_model):
    assert_as_on_the_cpu(tiny_model, "hello world", logprobs_mode="processed_logprobs")
