"""The promise, adapters, speculation, sleep and updates, on GGUF and quantized safetensors."""

from pathlib import Path
from typing import NamedTuple

import pytest

from engine_core.proto.errors import EngineError
from engine_core.proto.messages import AdapterRef
from engine_core.runner.drafting.draft_model import ModelDrafter
from engine_core.runner.drafting.mtp import MtpDrafter
from engine_core.runner.drafting.pricing import StepCost
from tests.client.control.engines import answers, open_engine, tensors_of
from tests.models.decoding import edit_json
from tests.models.quantized.writers import LINEARS, fp8, gptq, quantize
from tests.runner.driving import request
from tests.test_hybrids import check_that_streams_outlive_their_core, driver, text, workload
from tests.tiny_gguf import write_gguf, write_tiny_gguf
from tests.tiny_models import write_tiny_adapter, write_tiny_model
from tests.tiny_mtp import write_with_good_head

REQUESTS = workload()[:5]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
ORDERED = {LINEARS: gptq(ordered=True, symmetric=False)}


class Files(NamedTuple):
    model: str
    floats: Path  # the same values, unquantized


def write_q4_k_m(folder, seed=0):
    def types(name):
        return "Q6_K" if any(each in name for each in ("attn_v", "ffn_down", "output.")) else "Q4_K"

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    return Files(str(write_tiny_gguf(folder, "llama", types, seed=seed, **sizes)), folder)


def write_hybrid_gguf(folder, seed=0):
    return Files(str(write_tiny_gguf(folder, "qwen3_5_moe_text", "Q8_0", seed=seed)), folder)


def write_gptq(folder, seed=0):
    plain = write_tiny_model(folder / "plain", "llama", seed=seed)
    return Files(str(quantize(plain, folder / "gptq", GPTQ, ORDERED)), plain)


def write_fp8_experts(folder, seed=0):
    plain = write_tiny_model(folder / "plain", "deepseek_v3", seed=seed)
    return Files(str(quantize(plain, folder / "fp8", FP8, {LINEARS: fp8()})), plain)


WRITERS = {
    "Q4_K_M": write_q4_k_m,
    "Q8_0 hybrid": write_hybrid_gguf,
    "GPTQ": write_gptq,
    "FP8 experts": write_fp8_experts,
}
every_kind = pytest.mark.parametrize("kind", WRITERS)
each_container = pytest.mark.parametrize("kind", ["Q4_K_M", "GPTQ"])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {kind: write(tmp_path_factory.mktemp("model")) for kind, write in WRITERS.items()}


@pytest.fixture(scope="module")
def plain(files):
    """The answers alone, cold, without guesses and without the cache of packed weights."""
    options = {"num_speculative_tokens": 0, "weight_cache_bytes": 0}
    return {k: driver(files[k].model, **options).alone_and_cold(REQUESTS) for k in WRITERS}


@every_kind
@pytest.mark.parametrize("options", [{"threads": 2}, {"max_num_batched_tokens": 7}])
def test_batches_chunks_guesses_and_hits_change_no_bit(files, plain, kind, options):
    core = driver(files[kind].model, **options)
    assert core.together(REQUESTS) == plain[kind]
    assert (again := core.together(REQUESTS)) == plain[kind]
    assert again[0].num_cached_tokens >= 80


@every_kind
def test_an_adapter_acts_as_on_the_same_values_in_floats(files, kind, tmp_path):
    model, floats = files[kind]
    path = str(write_tiny_adapter(tmp_path, floats, targets=r"(self|linear)_attn\.\w+_proj"))

    def scores(core, run):
        adapter = AdapterRef(path, core.engine.adapters.load(path).result())
        asked = {"max_tokens": 1, "prompt_logprobs": 0}
        return run(core, [request(text(0, 40), adapter=each, **asked) for each in (None, adapter)])

    core, exact = (driver(str(each), enable_lora=True) for each in (model, floats))
    base, adapted = scores(core, type(core).alone_and_cold)
    assert scores(core, type(core).together) == [base, adapted]
    _, expected = scores(exact, type(core).together)
    assert distance(adapted, expected) < distance(base, expected) / 4


def distance(one, other):
    pairs = zip(one.prompt_logprobs, other.prompt_logprobs, strict=True)
    return sum(abs(ours.logprob - theirs.logprob) for ours, theirs in pairs)


@pytest.mark.parametrize(
    ("kind", "options"), [("Q4_K_M", {"load_format": "gguf"}), ("GPTQ", {"quantization": "gptq"})]
)
def test_a_gguf_draft_guesses_and_changes_no_bit(files, plain, monkeypatch, kind, options):
    def priced_as_small(*arguments):
        return ModelDrafter(*arguments[:-2], cost=StepCost(12), relative_size=0.01)

    monkeypatch.setattr("engine_core.runner.assembly.ModelDrafter", priced_as_small)
    draft = {"draft_model": files["Q4_K_M"].model, "num_speculative_tokens": 3}
    core = driver(files[kind].model, **draft, **options)
    assert core.together(REQUESTS) == plain[kind]
    if kind == "Q4_K_M":  # it is never wrong about itself, also after the deepest sleep
        host = core.engine.host
        core.engine.scheduler.forget_computed()
        host.sleep(2)
        host.wake_weights()
        list(host.reload_drafts())
        host.wake_kv_cache()
        host.begin_update(None, False)
        while host.read_next():
            pass
        core.num_steps = 0
        assert core.together(REQUESTS[2:3]) == plain[kind][2:3]
        assert core.num_steps == 1 + -(-35 // 4)


def name_the_head(tensors):
    """The gguf package may not know that Qwen3.5 has one."""
    for name in [name for name in tensors if name.startswith("model.layers.2.")]:
        own = name.removeprefix("model.layers.2.").replace("shared_head.", "shared_head_")
        tensors[f"blk.2.nextn.{own}"] = tensors.pop(name)


@pytest.mark.parametrize("kind", ["GGUF", "FP8"])
def test_a_quantized_mtp_head_guesses_on_a_first_and_a_second_start(tmp_path, monkeypatch, kind):
    def priced_as_small(*arguments):
        return MtpDrafter(*arguments[:-2], cost=StepCost(12), relative_size=0.15)

    monkeypatch.setattr("engine_core.runner.assembly.MtpDrafter", priced_as_small)
    floats = write_with_good_head(tmp_path / "plain")
    if kind == "GGUF":
        edit_json(floats / "config.json", linear_conv_kernel_dim=4)  # which a file must state
        model = str(write_gguf(floats, tmp_path / "model.gguf", edit=name_the_head))
    else:
        model = str(quantize(floats, tmp_path / "fp8", FP8, {f"{LINEARS}|mtp.fc": fp8()}))
    requests = [request(text(1, 30), max_tokens=40, temperature=0)]
    unaided = driver(model, num_speculative_tokens=0, weight_cache_bytes=0)
    expected = unaided.together(requests)
    for _ in range(2):
        core = driver(model, speculative_method="mtp")
        assert core.together(requests) == expected
        assert core.num_steps < 0.8 * unaided.num_steps


@every_kind
def test_sleep_and_an_update_from_a_like_checkpoint(files, kind, tmp_path):
    model, trained = files[kind].model, WRITERS[kind](tmp_path, seed=1).model
    with open_engine(trained) as engine:
        new, digest = answers(engine), engine.get_cores()[0].info.fingerprint["weights"]
    with open_engine(model) as engine:
        old = answers(engine)
        for level in (1, 2):
            engine.sleep(level)
            engine.wake_up()
            if level == 2:
                engine.update_weights()
            assert answers(engine) == old != new
        [state] = engine.update_weights(trained).values()
        assert answers(engine) == new
        assert (state.weights_digest, state.checkpoint) == (digest, trained)
    with open_engine(model) as engine:
        assert answers(engine) == old


@each_container
def test_an_unlike_update_is_refused_and_spoils_nothing(files, kind):
    model, floats = files[kind]
    with open_engine(model) as engine:
        before = answers(engine)
        for weights in (floats, tensors_of(floats)):
            with pytest.raises(
                EngineError, match=r"not quantized as the model's are .* is F32, not"
            ):
                engine.update_weights(weights)
        assert answers(engine) == before
    with open_engine(floats) as engine, pytest.raises(EngineError, match="not floats"):
        engine.update_weights(model)


def test_a_gguf_file_that_was_replaced_is_read_by_its_new_header(tmp_path):
    file = write_tiny_gguf(tmp_path / "old")
    newer = write_tiny_gguf(tmp_path / "new", seed=1, metadata={"general.name": "a long name" * 9})
    with open_engine(newer) as engine:
        expected = answers(engine)
    with open_engine(file) as engine:
        newer.replace(file)
        engine.update_weights()
        assert answers(engine) == expected


@each_container
def test_a_killed_cores_streams_go_on(files, kind):
    check_that_streams_outlive_their_core(files[kind].model, 200)
