"""The promise, and prefix hits, on models whose layers have recurrent state or windows."""

import contextlib
import os
import random
import signal
from pathlib import Path

import pytest

from engine_core import LLM, LLMEngine, RequestOutputKind, SamplingParams, StructuredOutputsParams
from engine_core.client.core_client import CoreClient
from engine_core.proto.config import make_pool_config
from engine_core.proto.messages import AdapterRef
from engine_core.runner.drafting.draft_model import ModelDrafter
from engine_core.tools.simulation.calibration import measure_profile
from tests.client.control.engines import answers, open_engine
from tests.runner.driving import Driver, request
from tests.tiny_models import write_tiny_adapter, write_tiny_model
from tests.tiny_tokenizers import write_tokenizer

WITH_STATE = ["qwen3_next", "qwen3_5_moe_text", "lfm2", "lfm2_moe", "nemotron_h", "qwen3_5_text"]
WITH_STATE += ["qwen4_exp_text"]
FAMILIES = ["mistral", "gemma4_text", "gpt_oss", "deepseek_v3", *WITH_STATE]
CONTEXT = 160

DROPS_THOUGHTS = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content.split('</think>')[-1] }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] <think>\n{% endif %}"
)


def text(seed, length):
    return random.Random(seed).choices(range(10, 500), k=length)


def workload():
    """Prompts that share their starts, and answers that repeat, so that guesses come true."""
    few = dict.fromkeys([70, 71], 12.0)
    variety = [
        {"temperature": 0, "logit_bias": few},
        {"temperature": 0.7, "logit_bias": few},
        {"temperature": 1.2},
        {"temperature": 0, "prompt_logprobs": 1},
    ]
    lengths = [100, 100, 63, 79, 47, 100, 0, 15]
    return [
        request(
            text(0, length) + text(index + 1, 1 + 3 * index), max_tokens=36, **variety[index % 4]
        )
        for index, length in enumerate(lengths)
    ]


REQUESTS = workload()


def driver(model, **options):
    return Driver(model, **{"max_model_len": CONTEXT, "threads": 1} | options)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: str(write_tiny_model(tmp_path_factory.mktemp(name), name)) for name in FAMILIES}


@pytest.fixture(scope="module")
def plain(models):
    """Each family's answers alone, cold and without guesses, and the steps that they took."""
    cores = {name: driver(models[name], num_speculative_tokens=0) for name in FAMILIES}
    return {name: (core.alone_and_cold(REQUESTS), core.num_steps) for name, core in cores.items()}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"threads": 3},
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 7, "num_speculative_tokens": 0},
        {"max_num_batched_tokens": 37, "async_scheduling": True},
    ],
    ids=["batched", "one token a step", "odd chunks", "two steps in flight"],
)
def test_cold_and_then_cached(models, plain, family, options):
    core, (expected, _) = driver(models[family], **options), plain[family]
    assert core.together(REQUESTS) == expected
    assert (again := core.together(REQUESTS)) == expected
    assert again[0].num_cached_tokens >= 80


@pytest.mark.parametrize("family", FAMILIES)
def test_guesses_save_steps_and_change_no_bit(models, plain, family):
    core, (expected, steps) = driver(models[family]), plain[family]
    assert core.alone_and_cold(REQUESTS) == expected
    assert core.num_steps < steps - 20


@pytest.mark.parametrize("family", FAMILIES)
def test_preempted(models, plain, family):
    options = {"max_num_batched_tokens": 24}
    pool = driver(models[family], **options).engine.host._pool_plan
    size = (pool.footprint.pages(CONTEXT) + 1) * pool.layout.page_bytes
    core = driver(models[family], kv_cache_memory_bytes=size, **options)
    assert core.together(REQUESTS) == plain[family][0]
    assert core.num_preemptions > 0


@pytest.mark.parametrize(
    ("family", "draft"),
    [
        ("mistral", "lfm2"),
        ("nemotron_h", "gemma4_text"),
        ("gemma4_text", "gemma4_text"),
        ("qwen3_5_text", "qwen3_5_text"),
    ],
)
def test_a_draft_model_may_have_state_or_windows(models, plain, monkeypatch, family, draft):
    def priced_as_small(*arguments):
        return ModelDrafter(*arguments[:-1], relative_size=0.01)

    monkeypatch.setattr("engine_core.runner.assembly.ModelDrafter", priced_as_small)
    core = driver(models[family], draft_model=models[draft], num_speculative_tokens=3)
    assert core.together(REQUESTS) == plain[family][0]
    if draft == family:  # with a sound cache of its own it is never wrong, also after a hit
        core.num_steps = 0
        [answer] = core.together(REQUESTS[2:3])
        assert (answer.num_cached_tokens > 0, core.num_steps) == (True, 1 + -(-35 // 4))


def test_a_quantized_hybrids_snapshots_belong_to_their_adapter(models, tmp_path):
    core = driver(models["qwen3_5_text"], enable_lora=True, quantization="int8")
    path = str(write_tiny_adapter(tmp_path, Path(models["qwen3_5_text"]), targets="down_proj"))
    adapter = AdapterRef(path, core.engine.adapters.load(path).result())
    requests = [request(text(0, 90), adapter=each) for each in (None, adapter)]
    expected = core.alone_and_cold(requests)
    assert expected[0] != expected[1]
    assert (again := core.together(requests)) == expected
    assert [each.num_cached_tokens for each in again] == [0, 64]


def check_that_streams_outlive_their_core(model, length):
    def run(kill):
        for index in range(3):
            params = SamplingParams(
                max_tokens=length, seed=index, logprobs=1, ignore_eos=True, output_kind=cumulative
            )
            engine.add_request(str(index), [*text(0, 60), 10 + index], params)
        last = {}
        while engine.has_unfinished_requests():
            last |= {output.request_id: output for output in engine.step()}
            if kill and last:
                kill = os.kill(victim, signal.SIGKILL)
        return {name: output.outputs for name, output in last.items()}

    cumulative = RequestOutputKind.CUMULATIVE
    with LLMEngine(model, threads=1, max_num_seqs=2) as engine:
        victim = engine.get_cores()[0].pid
        assert run(kill=False) == run(kill=True)


@pytest.mark.parametrize("family", WITH_STATE)
def test_a_killed_cores_streams_go_on(models, family):
    check_that_streams_outlive_their_core(models[family], 300)


def test_sleep_and_new_weights_leave_no_state_behind(models, tmp_path):
    trained = write_tiny_model(tmp_path, "qwen3_5_text", seed=1)
    with open_engine(trained) as engine:
        new = answers(engine)
    with open_engine(models["qwen3_5_text"]) as engine:
        old = answers(engine)
        engine.sleep(1)
        engine.wake_up()
        assert answers(engine) == old != new
        engine.update_weights(trained)
        assert answers(engine) == new


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    write_tiny_model(folder, "qwen3_5_text", max_position_embeddings=4096)
    write_tokenizer(folder, chat_template=DROPS_THOUGHTS)
    with LLM(folder, threads=1) as llm:
        yield llm


def test_each_of_ten_turns_computes_little_more_than_what_is_new(hybrid):
    reply = StructuredOutputsParams(regex="(hm, ){50}</think>(yes, |no, ){20}")
    params, messages = SamplingParams(seed=0, max_tokens=400, structured_outputs=reply), []
    answer = ""
    for turn in range(10):
        question = f"Question {turn}: " + "what then? " * (3 + turn)
        messages.append({"role": "user", "content": question})
        prompt = hybrid.render_chat(messages)["prompt_token_ids"]  # so the regex covers the thought
        [output] = hybrid.generate(prompt, params, use_tqdm=False)
        assert "</think>" not in hybrid.get_tokenizer().decode(output.prompt_token_ids)
        new = f"{answer}\n[user] {question}\n[assistant] <think>\n"
        allowed = len(hybrid.get_tokenizer().encode(new)) + 64
        assert len(output.prompt_token_ids) - output.num_cached_tokens <= allowed
        messages.append({"role": "assistant", "content": output.outputs[0].text})
        _, answer = output.outputs[0].text.split("</think>")


def test_a_2000_token_system_prompt_is_hit_from_the_third_request_on(hybrid):
    params = SamplingParams(max_tokens=4)
    outputs = [hybrid.generate(text(0, 2000) + text(seed, 90), params) for seed in range(1, 6)]
    assert [output.num_cached_tokens for [output] in outputs][2:] == [2000] * 3


def test_a_measured_profile_has_the_cores_groups(hybrid):
    client = CoreClient.connect([hybrid.get_cores()[0].address], None, make_pool_config())
    with contextlib.closing(client):
        profile = measure_profile(client, 0)
    assert [group.kind for group in profile.footprint.groups] == ["full", "state"]
    assert profile.context == 4096
