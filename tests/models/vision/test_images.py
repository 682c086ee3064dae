"""Images through the whole engine, with tiny random models, against transformers."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from engine_core import (
    Array,
    ConfigError,
    EngineCoreRequest,
    InvalidRequestError,
    LLMEngine,
    LoRARequest,
    MultiModalFeature,
    SamplingParams,
)
from engine_core.models.vision.tower import Tower
from engine_core.runner.inputs.images import Images
from tests.models.decoding import Model, edit_json
from tests.tiny_vision import (
    GEMMA3_IMAGE,
    GEMMA4_IMAGE,
    QWEN3_VL_IMAGE,
    TINY_VLMS,
    data_url,
    random_image,
    write_tiny_gemma3,
    write_tiny_gemma4,
    write_tiny_qwen3_vl,
)

WIDE, TALL, DOT = random_image(70, 30), random_image(20, 50, seed=1), random_image(1, 1)


# What is the same for every family is tested on two.
two_families = pytest.mark.parametrize("tiny", ["smolvlm", "qwen3_vl"], indirect=True)


class Vlm:
    def __init__(self, folder, mark):
        self.folder, self.mark = folder, mark
        self.reference = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        self.processor = transformers.AutoImageProcessor.from_pretrained(folder)
        self.placeholder = self.reference.config.image_token_id
        self.family = self.reference.config.model_type
        self.engine = self.start()

    def start(self, **options):
        return LLMEngine.in_process(self.folder, kv_cache_dtype="float32", threads=1, **options)

    def prompt(self, *images, question="the cat sat on the mat?"):
        text = "hello" + f" world{self.mark}" * len(images) + question
        return {"prompt": text, "multi_modal_data": {"image": list(images)}}

    def logprobs(self, token_ids, images):
        token_ids = torch.tensor([token_ids])
        options = {"patch_size": 8} if self.family == "mistral3" else {}  # as its processor asks
        inputs = dict(self.processor(images, return_tensors="pt", **options)) if images else {}
        for unused in ("num_crops", "num_soft_tokens_per_image"):
            inputs.pop(unused, None)
        if images and self.family not in ("idefics3", "mistral3"):
            name = "token_type_ids" if self.family == "gemma3" else "mm_token_type_ids"
            inputs[name] = (token_ids == self.placeholder).int()
        with torch.no_grad():
            return self.reference(input_ids=token_ids, **inputs).logits[0].log_softmax(-1)


@pytest.fixture(scope="module", params=TINY_VLMS)
def tiny(request, tmp_path_factory):
    write, mark = TINY_VLMS[request.param]
    with pytest.MonkeyPatch.context() as patch:
        rows = (
            250 if request.param == "gemma4" else 11
        )  # so that layers are cut up, as real ones are
        patch.setattr("engine_core.models.vision.tower._CPU_SLICE_ROWS", rows)
        vlm = Vlm(write(tmp_path_factory.mktemp("vlm")), mark)
        with vlm.engine:
            yield vlm


@pytest.fixture
def vlm(tiny):
    tiny.engine.reset_prefix_cache()
    tiny.engine.reset_encoder_cache()
    return tiny


@pytest.fixture
def encoded(monkeypatch):
    """The digest of each feature that a tower is run on."""
    digests, encode = [], Tower.encode

    def counting(tower, feature):
        digests.append(feature.digest)
        return encode(tower, feature)

    monkeypatch.setattr(Tower, "encode", counting)
    return digests


@pytest.fixture(scope="module")
def workload(tiny):
    prompts = [tiny.prompt(*images) for images in ([WIDE], [TALL], [], [WIDE, TALL], [TALL, TALL])]
    params, alone = sampling(n=2, max_tokens=17, logprobs=1), []
    for prompt in prompts:
        tiny.engine.reset_prefix_cache()
        tiny.engine.reset_encoder_cache()
        alone.append(tiny.engine.generate(prompt, params).outputs)
    return prompts, params, alone


def sampling(**changes):
    # transformers would take a sampled placeholder for a part of an image.
    common = {"seed": 0, "max_tokens": 12, "logprobs": 5, "allowed_token_ids": list(range(9, 250))}
    return SamplingParams(**common | changes)


def together(engine, prompts, params):
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), prompt, params)
    latest = {}
    while engine.has_unfinished_requests():
        latest |= {output.request_id: output for output in engine.step()}
    return [latest[str(index)] for index in range(len(prompts))]


def largest_error(vlm, images, output):
    [completion] = output.outputs
    expected = vlm.logprobs(output.prompt_token_ids + completion.token_ids, images)
    rows = zip(expected[:-1], output.prompt_logprobs[1:] + completion.logprobs, strict=True)
    return max(abs(row[at] - ours[at].logprob) for row, ours in rows for at in ours)


def test_logprobs_agree_with_transformers_in_chunks_and_beside_text(vlm):
    albums = [[WIDE], [], [TALL, DOT, WIDE], [DOT]]
    if vlm.family == "mistral3":  # transformers fails on a lone image of one token
        albums.pop()
    with vlm.start(max_num_batched_tokens=7) as engine:
        outputs = together(
            engine, [vlm.prompt(*each) for each in albums], sampling(prompt_logprobs=5)
        )
    for images, output in zip(albums, outputs, strict=True):
        assert largest_error(vlm, images, output) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 3},
        {"max_num_encoder_tokens": 1, "encoder_cache_tokens": 36},
        {"async_scheduling": True, "max_num_batched_tokens": 11},
        {"kv_cache_memory_bytes": 150_000, "scheduling_policy": "fifo"},
    ],
    ids=["batched", "chunked", "scarce encoder", "two in flight", "preempted"],
)
@pytest.mark.parametrize(
    "tiny", [name for name in TINY_VLMS if name not in ("qwen3_5_moe", "qwen4_exp")], indirect=True
)
def test_the_bits_are_those_of_a_request_alone_and_cold(vlm, workload, options):
    prompts, params, expected = workload
    if vlm.family == "gemma4" and "kv_cache_memory_bytes" in options:  # its prompts are longer
        options = options | {"kv_cache_memory_bytes": 137_000}
    with vlm.start(**options) as engine:
        for _ in ("cold", "cached"):
            assert [each.outputs for each in together(engine, prompts, params)] == expected
        [core] = engine.get_cores()
        assert (core.stats.num_preemptions > 0) == ("kv_cache_memory_bytes" in options)


@pytest.mark.parametrize("tiny", ["gemma3", "gemma4"], indirect=True)
def test_a_prefix_hit_may_end_among_tokens_that_see_each_other(vlm):
    prompt = vlm.prompt(WIDE, question="")
    cold, cached = (vlm.engine.generate(prompt, sampling()) for _ in range(2))
    around = cached.prompt_token_ids[cached.num_cached_tokens - 1 : cached.num_cached_tokens + 1]
    assert around == [vlm.placeholder] * 2
    assert cached.outputs == cold.outputs


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_gemma4s_small_sizes_have_images_whose_tokens_see_only_back(tmp_path, backend):
    vlm = Vlm(write_tiny_gemma4(tmp_path, two_way=None), GEMMA4_IMAGE)
    with vlm.engine, vlm.start(max_num_batched_tokens=30, backend=backend) as engine:
        output = engine.generate(vlm.prompt(WIDE), sampling(prompt_logprobs=5))
    assert largest_error(vlm, [WIDE], output) < 1e-3


@pytest.mark.parametrize("tiny", ["gemma3", "gemma4"], indirect=True)
def test_an_encoding_that_is_under_way_survives_sleep_and_takes_new_weights(
    vlm, tmp_path, monkeypatch
):
    shutil.copytree(vlm.folder, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights[next(name for name in sorted(weights) if "encoder.layers.0.mlp" in name)] += 1
    save_file(weights, tmp_path / "model.safetensors")
    options = {"kv_cache_dtype": "float32", "threads": 1}
    with LLMEngine.in_process(tmp_path, **options) as engine:
        new = engine.generate(vlm.prompt(WIDE), sampling()).outputs
    old = vlm.engine.generate(vlm.prompt(WIDE), sampling()).outputs
    assert new != old

    def watched(tower, feature, encode=Tower.encode):
        for result in encode(tower, feature):
            slices.append(result)
            yield result

    slices = []
    monkeypatch.setattr(Tower, "encode", watched)
    monkeypatch.setattr(Images, "prepare", lambda *_: None)  # so that it waits for no thread

    def sleep():
        engine.sleep(1, mode="keep")
        engine.wake_up()

    def update():
        engine.pause_generation(mode="keep")
        engine.update_weights(str(tmp_path))
        engine.resume_generation()

    with vlm.start(max_num_encoder_tokens=1) as engine:
        for interrupt, expected in (sleep, old), (update, new):
            engine.reset_prefix_cache()
            engine.reset_encoder_cache()
            engine.add_request("a", vlm.prompt(WIDE), sampling())
            engine.add_request("beside it", "the cat", sampling(), priority=-1)
            slices.clear()
            while len(slices) < 2:
                engine.step()
            interrupt()
            assert not any(slices)
            while engine.has_unfinished_requests():
                outputs = engine.step()
            assert outputs[-1].outputs == expected


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5", "mistral3"])
@pytest.mark.parametrize("lack", ["torch", "weights"])
def test_without_its_tower_a_family_runs_as_a_text_model(tmp_path, monkeypatch, family, lack):
    write, mark = TINY_VLMS[family]
    path = write(tmp_path) / "model.safetensors"
    if lack == "torch":
        monkeypatch.setattr("engine_core.proto.extras.find_spec", lambda name: name != "torch")
    else:
        save_file({name: each for name, each in load_file(path).items() if "vis" not in name}, path)
    with LLMEngine.in_process(tmp_path, threads=1) as engine:
        assert len(engine.generate("the cat", sampling()).outputs[0].token_ids) == 12
        with pytest.raises(InvalidRequestError, match=f"takes no images here, since .*{lack}"):
            engine.generate({"prompt": mark, "multi_modal_data": {"image": WIDE}})


@pytest.mark.parametrize("family", ["gemma3", "smolvlm"])
def test_the_tower_can_be_left_out_and_the_text_keeps_its_bits(tmp_path, family):
    write, mark = TINY_VLMS[family]
    with LLMEngine.in_process(write(tmp_path), threads=1) as engine:
        expected = engine.generate("the cat", sampling()).outputs
    with LLMEngine.in_process(tmp_path, threads=1, language_model_only=True) as engine:
        assert engine.generate("the cat", sampling()).outputs == expected
        with pytest.raises(InvalidRequestError, match="language_model_only"):
            engine.generate({"prompt": mark, "multi_modal_data": {"image": WIDE}})


def test_an_adapter_that_also_changes_gemma_3s_tower_runs_only_on_text(tmp_path):
    folder = write_tiny_gemma3(tmp_path / "model")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(tmp_path / "adapter")
    lora = LoRARequest("a", 1, str(tmp_path / "adapter"))
    prompt = {"prompt": GEMMA3_IMAGE, "multi_modal_data": {"image": WIDE}}
    with LLMEngine.in_process(folder, enable_lora=True, threads=1) as engine:
        assert engine.generate("the cat", sampling(), lora_request=lora).finished
        with pytest.raises(InvalidRequestError, match="changes the vision tower"):
            engine.generate(prompt, sampling(), lora_request=lora)


@two_families
def test_audio_and_video_are_refused_by_name(vlm):
    for kind, medium in ("input_audio", "audio"), ("video_url", "video"):
        with pytest.raises(InvalidRequestError, match=f"{medium} input is not supported"):
            vlm.engine.render_chat([{"role": "user", "content": [{"type": kind, kind: {}}]}])
        with pytest.raises(InvalidRequestError, match=f"{medium} input is not supported"):
            vlm.engine.generate({"prompt": "a", "multi_modal_data": {medium: b""}})


def test_a_mark_without_an_image_is_refused(vlm):
    with pytest.raises(InvalidRequestError, match="comes with no image"):
        vlm.engine.generate(vlm.mark)


@two_families
def test_the_prefix_cache_tells_images_apart(vlm):
    twin = random_image(*WIDE.size, seed=2)
    first = vlm.engine.generate(vlm.prompt(WIDE), sampling())
    other = vlm.engine.generate(vlm.prompt(twin), sampling())
    again = vlm.engine.generate(vlm.prompt(WIDE, question=" stop here"), sampling())
    assert other.prompt_token_ids == first.prompt_token_ids
    assert other.outputs != first.outputs
    assert other.num_cached_tokens == 0 < again.num_cached_tokens


@two_families
def test_an_image_is_encoded_once_until_the_cache_is_reset(vlm, encoded):
    first = vlm.engine.generate(vlm.prompt(WIDE), sampling(n=3))
    features = list(encoded)
    assert len(features) == len(set(features)) > 0
    vlm.engine.reset_prefix_cache()
    assert vlm.engine.generate(vlm.prompt(WIDE), sampling(n=3)).outputs == first.outputs
    assert encoded == features
    vlm.engine.reset_prefix_cache()
    vlm.engine.reset_encoder_cache()
    assert vlm.engine.generate(vlm.prompt(WIDE), sampling(n=3)).outputs == first.outputs
    assert encoded == features * 2


def test_a_chat_takes_a_data_url(vlm):
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(WIDE)}},
        {"type": "text", "text": " the cat"},
    ]
    chat = vlm.engine.render_chat([{"role": "user", "content": parts}])
    text = {"prompt": f"[user] {vlm.mark} the cat[assistant]", "multi_modal_data": {"image": WIDE}}
    ours, expected = together(vlm.engine, [chat, text], sampling())
    assert (ours.prompt_token_ids, ours.outputs) == (expected.prompt_token_ids, expected.outputs)


def processed_request(vlm, token_ids, image):
    """A request as a caller would make it from the arrays of transformers' processor."""
    arrays = vlm.processor(images=image, return_tensors="np")
    if "image_grid_thw" in arrays:
        pieces = [{**arrays, "image_grid_thw": arrays["image_grid_thw"][0]}]
    else:
        pieces = [{"pixel_values": tile} for tile in arrays["pixel_values"][0]]
    runs = np.flatnonzero(np.equal(token_ids, vlm.placeholder)).reshape(len(pieces), -1).tolist()
    features = [
        MultiModalFeature(run[0], len(run), {name: Array.of(piece[name]) for name in piece})
        for run, piece in zip(runs, pieces, strict=True)
    ]
    return EngineCoreRequest("", token_ids, sampling(), mm_features=features)


@two_families
def test_transformers_own_arrays_give_the_same_bits_and_a_request_resumes(vlm):
    whole = vlm.engine.generate(vlm.prompt(WIDE), sampling())
    request = processed_request(vlm, whole.prompt_token_ids, WIDE)
    assert vlm.engine.generate(request).outputs == whole.outputs

    [completion] = whole.outputs
    request.output_token_ids = completion.token_ids[:5]
    vlm.engine.reset_prefix_cache()
    vlm.engine.reset_encoder_cache()
    [resumed] = vlm.engine.generate(request).outputs
    assert resumed.logprobs[-7:] == completion.logprobs[5:]


@two_families
def test_bad_features_are_refused_and_the_same_image_is_then_served(vlm):
    expected = vlm.engine.generate(vlm.prompt(WIDE), sampling())
    good = processed_request(vlm, expected.prompt_token_ids, WIDE)
    first, *others = good.mm_features
    values = first.data["pixel_values"]
    nan = Array.of(np.full(values.shape, np.nan, np.float32))
    faults = {
        "placeholder": (first.offset - 1, first.length, first.data),
        "normalized": (first.offset, first.length, first.data | {"pixel_values": nan}),
        "each way": (first.offset, first.length, {"pixels": Array.of(np.asarray(WIDE))}),
        "must be 'pixels'": (first.offset, first.length, {"pixels": values}),
    }
    vlm.engine.reset_prefix_cache()
    vlm.engine.reset_encoder_cache()
    for message, fields in faults.items():
        features = [MultiModalFeature(*fields), *others]
        with pytest.raises(InvalidRequestError, match=message):
            vlm.engine.generate(EngineCoreRequest("", good.prompt_token_ids, mm_features=features))
    short = [MultiModalFeature(0, 1, first.data)]
    with pytest.raises(InvalidRequestError, match=f"of length {first.length}"):
        vlm.engine.generate(EngineCoreRequest("", [vlm.placeholder], mm_features=short))
    with pytest.raises(InvalidRequestError, match="logprobs"):
        vlm.engine.generate(vlm.prompt(WIDE), sampling(logprobs=10**6))
    assert vlm.engine.generate(good).outputs == expected.outputs


def test_an_image_that_could_outlast_step_timeout_is_refused_if_it_could_be_smaller(tmp_path):
    prompt = {"prompt": QWEN3_VL_IMAGE, "multi_modal_data": {"image": WIDE}}
    with LLMEngine.in_process(write_tiny_qwen3_vl(tmp_path), step_timeout=1e-6) as engine:
        with pytest.raises(InvalidRequestError, match=r"could outlast step_timeout.*max_pixels"):
            engine.generate(prompt, sampling())
        assert engine.generate("the cat", sampling()).finished


def test_the_towers_weights_are_checked_and_may_be_made_up(vlm, tmp_path):
    shutil.copytree(vlm.folder, tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    del weights[missing := min(name for name in weights if "vis" in name)]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=f"missing .*{missing.split('.', 2)[2]}"):
        LLMEngine.in_process(tmp_path)
    with LLMEngine.in_process(tmp_path, load_format="dummy") as engine:
        assert len(engine.generate(vlm.prompt(WIDE), sampling()).outputs[0].token_ids) == 12


@two_families
def test_only_the_image_fingerprint_names_the_machine(tiny, monkeypatch):
    monkeypatch.setattr("engine_core.models.vision.tower.processor_name", lambda: "another")
    with tiny.start() as elsewhere:
        ours, theirs = (each.get_cores()[0].info for each in (tiny.engine, elsewhere))
    assert ours.fingerprint == theirs.fingerprint
    assert ours.image_fingerprint != theirs.image_fingerprint
    assert torch.__version__ in ours.image_fingerprint


def test_the_digest_covers_the_towers_settings(tmp_path):
    before = Model(write_tiny_gemma3(tmp_path)).loaded.weights_digest
    vision = json.loads((tmp_path / "config.json").read_text())["vision_config"]
    edit_json(tmp_path / "config.json", vision_config=vision | {"layer_norm_eps": 0.01})
    assert Model(tmp_path).loaded.weights_digest != before
