"""A core of two real gloo ranks: it answers as one model, and lives and dies as one process."""

import os
import signal
import subprocess
import sys
import tempfile
from ipaddress import ip_address

import psutil
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

from engine_core import LLM, ConfigError, LLMEngine, LoRARequest, RequestOutputKind, SamplingParams
from tests.client.launch.test_supervisor import alive
from tests.models.decoding import random_prompts
from tests.processes import COMMAND, PATIENCE, Core, wait_until
from tests.tiny_models import write_tiny_adapter, write_tiny_llama, write_tiny_model
from tests.tiny_vision import QWEN3_VL_IMAGE, random_image, write_tiny_qwen3_vl

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks need Linux")

UNEVEN = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
OPTIONS = {"kv_cache_dtype": "float32", "enable_lora": True, "threads": 1}
PROMPTS = [{"prompt_token_ids": each} for each in random_prompts(70, 5, 33)]
SEEDED = SamplingParams(max_tokens=12, ignore_eos=True, seed=3, logprobs=0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("uneven"), **UNEVEN, attention_bias=True)


@pytest.fixture(scope="module")
def engine(model):
    options = OPTIONS | {"async_scheduling": True, "max_num_batched_tokens": 40}
    with LLMEngine(model, tensor_parallel_size=2, recovery_timeout=PATIENCE, **options) as engine:
        yield engine


def ranks_of(pid):
    [follower] = wait_until(psutil.Process(pid).children)
    return psutil.Process(pid), follower


def logprobs(completion):
    return [
        each[t].logprob for each, t in zip(completion.logprobs, completion.token_ids, strict=True)
    ]


def assert_close(ours, expected):
    assert ours.token_ids == expected.token_ids
    assert_allclose(logprobs(ours), logprobs(expected), atol=1e-3)


def together(engine, midway=lambda: None):
    for index, prompt in enumerate(PROMPTS):
        engine.add_request(str(index), prompt, SEEDED)
    midway()
    finals = {}
    while engine.has_unfinished_requests():
        finals |= {output.request_id: output.outputs[0] for output in engine.step()}
    return [finals[str(index)] for index in range(len(PROMPTS))]


def assert_matches_transformers(engine, folder):
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    for prompt, ours in zip(PROMPTS, together(engine), strict=True):
        tokens = torch.tensor([*prompt["prompt_token_ids"], *ours.token_ids])
        with torch.no_grad():
            scores = theirs(tokens[None, :-1]).logits[0].log_softmax(-1)
        expected = scores.gather(1, tokens[1:, None])[-len(ours.token_ids) :, 0]
        assert_allclose(logprobs(ours), expected, atol=1e-3)


def test_two_ranks_match_transformers(engine, model):
    assert_matches_transformers(engine, model)


def test_bits_are_the_same_together_cached_and_alone(engine):
    engine.reset_prefix_cache()
    expected = together(engine)
    cached = [engine.generate(prompt, SEEDED) for prompt in PROMPTS]
    assert cached[0].num_cached_tokens
    engine.reset_prefix_cache()
    alone = [engine.generate(prompt, SEEDED) for prompt in PROMPTS]
    assert [each.outputs[0] for each in cached + alone] == expected * 2


def test_guesses_are_accepted_and_have_the_bits_of_a_prompt(engine):
    repeating = SEEDED.clone(allowed_token_ids=[70], max_tokens=40)
    engine.add_request("r", PROMPTS[1], repeating.clone(output_kind=RequestOutputKind.DELTA))
    pieces = []
    while engine.has_unfinished_requests():
        pieces += [output.outputs[0] for output in engine.step()]
    assert max(len(each.token_ids) for each in pieces) > 1
    whole = {"prompt_token_ids": PROMPTS[1]["prompt_token_ids"] + [70] * 40}
    scored = engine.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=0))
    expected = [each[70].logprob for each in scored.prompt_logprobs[-40:]]
    assert [each for piece in pieces for each in logprobs(piece)] == expected


def test_an_adapter_reaches_both_ranks(engine, model, tmp_path):
    lora = LoRARequest("a", 1, write_tiny_adapter(tmp_path, model))
    with LLMEngine.in_process(model, **OPTIONS) as whole:
        [expected] = whole.generate(PROMPTS[0], SEEDED, lora_request=lora).outputs
    assert_close(engine.generate(PROMPTS[0], SEEDED, lora_request=lora).outputs[0], expected)


def test_sleep_and_updates_reach_both_ranks(engine, model, tmp_path):
    before = together(engine)
    other = write_tiny_llama(tmp_path, **UNEVEN, attention_bias=True, seed=1)
    engine.update_weights(AutoModelForCausalLM.from_pretrained(other).named_parameters())
    assert_matches_transformers(engine, other)
    engine.sleep(2)
    engine.wake_up()
    engine.update_weights(model)
    assert together(engine) == before


def test_the_ranks_use_loopback_alone(engine):
    sockets = [s for rank in ranks_of(engine.get_cores()[0].pid) for s in rank.net_connections()]
    assert sockets
    assert all(ip_address(each.laddr.ip).is_loopback for each in sockets)


def test_requests_resume_after_a_rank_is_killed(engine):
    expected, (core, follower) = together(engine), ranks_of(engine.get_cores()[0].pid)
    follower.suspend()  # so that it dies with the requests unfinished
    assert together(engine, follower.kill) == expected
    assert not alive(core)


def test_images_and_a_draft_work_until_a_frozen_rank_ends_the_core(tmp_path, own_sockets):
    folder = write_tiny_qwen3_vl(tmp_path / "sees")
    prompt = {"prompt": f"{QWEN3_VL_IMAGE}hi", "multi_modal_data": {"image": random_image()}}
    with LLMEngine.in_process(folder, kv_cache_dtype="float32", threads=1) as whole:
        [expected] = whole.generate(prompt, SEEDED).outputs
        vocab_size = whole._pipeline.client.info.vocab_size
    draft = write_tiny_llama(tmp_path / "guesses", vocab_size=vocab_size)
    flags = ["--tensor-parallel-size", "2", "--kv-cache-dtype", "float32", "--draft-model", draft]
    with (
        tempfile.TemporaryFile("w+") as log,
        Core([COMMAND, "--model", folder, "--threads", "1", *flags], stderr=log) as core,
    ):
        with LLM.connect() as llm:
            assert_close(llm.generate(prompt, SEEDED)[0].outputs[0], expected)
            assert llm._pipeline.client.info.fingerprint["tensor_parallel_size"] == "2"
        _, follower = ranks_of(core.pid)
        follower.suspend()
        assert core.wait(PATIENCE) == 1
        log.seek(0)
        assert "Rank 1 of the core was frozen" in log.read()
    wait_until(lambda: not alive(follower))
    assert list(own_sockets.iterdir()) == []


@pytest.mark.parametrize("victim", ["launcher", "core, with a frozen rank", "rank"])
def test_nothing_is_left_by_a_kill_while_loading(model, own_sockets, victim):
    command = [COMMAND, "generate", "--model", model, "--tensor-parallel-size", "2", "hi"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        [child] = wait_until(psutil.Process(launcher.pid).children)
        core, follower = ranks_of(child.pid)
        wait_until(lambda: "engine_core.core.ranks" in follower.cmdline())
        if "frozen" in victim:
            follower.suspend()
            wait_until(lambda: follower.status() == psutil.STATUS_STOPPED)
        os.kill({"launcher": launcher, "rank": follower}.get(victim, core).pid, signal.SIGKILL)
        _, complaints = launcher.communicate(timeout=PATIENCE)
    wait_until(lambda: not alive(core) and not alive(follower))
    assert list(own_sockets.iterdir()) == []
    assert "Traceback" not in complaints
    assert ("engine-core: Rank 1 of the core was killed" in complaints) == (victim == "rank")


def test_a_core_in_this_process_has_one_rank(model):
    with pytest.raises(ConfigError, match="a process of its own"):
        LLMEngine.in_process(model, tensor_parallel_size=2)


def test_ranks_share_out_a_pool_of_windows_and_states(tmp_path):
    model = write_tiny_model(tmp_path / "model", "gemma3_text")
    draft = write_tiny_model(tmp_path / "draft", "lfm2")
    options = {"kv_cache_dtype": "float32", "threads": 1, "max_num_batched_tokens": 20}
    with LLMEngine(model, tensor_parallel_size=2, draft_model=str(draft), **options) as engine:
        assert_matches_transformers(engine, model)
