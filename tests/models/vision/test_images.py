"""Images through the whole engine, with tiny random models, against transformers."""

import shutil

import numpy as np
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
    MultiModalFeature,
    SamplingParams,
)
from engine_core.models.vision.tower import Tower
from tests.tiny_vision import (
    QWEN3_VL_IMAGE,
    SMOLVLM_IMAGE,
    data_url,
    random_image,
    write_tiny_qwen3_vl,
    write_tiny_smolvlm,
)

WIDE, TALL, DOT = random_image(70, 30), random_image(20, 50, seed=1), random_image(1, 1)


@pytest.fixture(scope="module", autouse=True)
def small_slices():
    """So that a tiny image's layers are cut up, as a real one's are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine_core.models.vision.tower._CPU_SLICE_ROWS", 11)
        yield


class Vlm:
    def __init__(self, folder, mark):
        self.folder, self.mark = folder, mark
        self.reference = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        self.processor = transformers.AutoImageProcessor.from_pretrained(folder)
        self.placeholder = self.reference.config.image_token_id
        self.engine = self.start()

    def start(self, **options):
        return LLMEngine.in_process(self.folder, kv_cache_dtype="float32", threads=1, **options)

    def prompt(self, *images, question="the cat sat on the mat?"):
        text = "hello" + f" world{self.mark}" * len(images) + question
        return {"prompt": text, "multi_modal_data": {"image": list(images)}}

    def logprobs(self, token_ids, images):
        token_ids = torch.tensor([token_ids])
        inputs = dict(self.processor(images=images, return_tensors="pt")) if images else {}
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (token_ids == self.placeholder).int()
        with torch.no_grad():
            return self.reference(input_ids=token_ids, **inputs).logits[0].log_softmax(-1)


@pytest.fixture(
    scope="module",
    params=[(write_tiny_smolvlm, SMOLVLM_IMAGE), (write_tiny_qwen3_vl, QWEN3_VL_IMAGE)],
    ids=["smolvlm", "qwen3_vl"],
)
def tiny(request, tmp_path_factory):
    write, mark = request.param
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


def test_logprobs_agree_with_transformers_in_chunks_and_beside_text(vlm):
    albums = [[WIDE], [], [TALL, DOT, WIDE], [DOT]]
    with vlm.start(max_num_batched_tokens=7) as engine:
        outputs = together(
            engine, [vlm.prompt(*each) for each in albums], sampling(prompt_logprobs=5)
        )
    for images, output in zip(albums, outputs, strict=True):
        [completion] = output.outputs
        expected = vlm.logprobs(output.prompt_token_ids + completion.token_ids, images)
        rows = zip(expected[:-1], output.prompt_logprobs[1:] + completion.logprobs, strict=True)
        assert max(abs(row[at] - ours[at].logprob) for row, ours in rows for at in ours) < 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 3},
        {"max_num_encoder_tokens": 1, "encoder_cache_tokens": 36},
        {"async_scheduling": True, "max_num_batched_tokens": 11},
        {"kv_cache_memory_bytes": 150_000},
    ],
    ids=["batched", "chunked", "scarce encoder", "two in flight", "preempted"],
)
def test_the_bits_are_those_of_a_request_alone_and_cold(vlm, workload, options):
    prompts, params, expected = workload
    with vlm.start(**options) as engine:
        for _ in ("cold", "cached"):
            assert [each.outputs for each in together(engine, prompts, params)] == expected
        [core] = engine.get_cores()
        assert (core.stats.num_preemptions > 0) == ("kv_cache_memory_bytes" in options)


def test_the_prefix_cache_tells_images_apart(vlm):
    twin = random_image(*WIDE.size, seed=2)
    first = vlm.engine.generate(vlm.prompt(WIDE), sampling())
    other = vlm.engine.generate(vlm.prompt(twin), sampling())
    again = vlm.engine.generate(vlm.prompt(WIDE, question=" stop here"), sampling())
    assert other.prompt_token_ids == first.prompt_token_ids
    assert other.outputs != first.outputs
    assert other.num_cached_tokens == 0 < again.num_cached_tokens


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
    del weights[missing := min(name for name in weights if name.startswith("model.vis"))]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ConfigError, match=f"missing .*{missing}"):
        LLMEngine.in_process(tmp_path)
    with LLMEngine.in_process(tmp_path, load_format="dummy") as engine:
        assert len(engine.generate(vlm.prompt(WIDE), sampling()).outputs[0].token_ids) == 12
