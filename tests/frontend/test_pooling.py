"""Embeddings and scores on the Python frontends."""

import asyncio
import re

import numpy as np
import pytest

from engine_core import (
    LLM,
    AsyncLLM,
    ContextLengthError,
    EngineCoreRequest,
    InvalidRequestError,
    LLMEngine,
    PoolingParams,
    PoolingRequestOutput,
    RequestFailedError,
    SamplingParams,
)
from engine_core.frontend.pipeline.text_encoder import TEXTS_AT_ONCE
from tests.processes import ROOT
from tests.tiny_tokenizers import wordpiece

TEXTS = ["the cat sat", "Hello, world", "on the mat " * 9]


@pytest.fixture(scope="module")
def embedder(embedder_core):
    with LLM.connect(embedder_core.address) as llm:
        yield llm


@pytest.fixture(scope="module")
def reranker(reranker_core):
    with LLM.connect(reranker_core.address) as llm:
        yield llm


def vectors(llm, prompts, **options):
    return [output.outputs.embedding for output in llm.embed(prompts, use_tqdm=False, **options)]


def library_encoding(*texts, most=1000):
    tokenizer = wordpiece()
    tokenizer.no_padding()
    tokenizer.enable_truncation(most)
    return tokenizer.encode(*texts)


def test_a_text_has_one_vector_alone_among_many_or_as_token_ids(embedder):
    alone = [vectors(embedder, text)[0] for text in TEXTS]
    repeats = TEXTS_AT_ONCE // 2
    assert vectors(embedder, TEXTS * repeats) == alone * repeats
    mixed = [TEXTS[0], library_encoding(TEXTS[1]).ids, {"prompt": TEXTS[2]}]
    assert vectors(embedder, mixed) == alone
    assert np.allclose(np.linalg.norm(alone, axis=1), 1) and alone[0] != alone[1]


def test_all_three_frontends_give_the_same_output(embedder, embedder_core, tiny_embedder):
    async def encode():
        async with AsyncLLM.connect(embedder_core.address) as llm:
            return [output async for output in llm.encode(TEXTS[0], PoolingParams(), "a")]

    with LLMEngine.in_process(tiny_embedder, threads=1) as engine:
        ids = library_encoding(TEXTS[0]).ids
        engine.add_request("a", EngineCoreRequest("", ids, pooling_params=PoolingParams()))
        [output] = engine.step()
        assert not engine.has_unfinished_requests()
    assert asyncio.run(encode()) == [output]
    assert isinstance(output, PoolingRequestOutput) and output.finished
    assert output.prompt_token_ids == ids
    assert [output.outputs.data.tolist()] == vectors(embedder, TEXTS[0])


def test_a_shorter_vector_is_the_start_of_the_whole_one_normalized(embedder):
    params = [PoolingParams(use_activation=False), PoolingParams(dimensions=8)]
    raw, short = vectors(embedder, [TEXTS[0]] * 2, pooling_params=params)
    assert not np.isclose(np.linalg.norm(raw), 1)
    assert np.allclose(short, raw[:8] / np.linalg.norm(raw[:8]), atol=1e-6)


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder):
    with pytest.raises(ContextLengthError, match=r"32 tokens.*truncate_prompt_tokens.*Prompt 1"):
        embedder.embed(["a", "cat " * 40])
    for asked, most in (-1, 32), (5, 5):
        prompts = ["cat " * 40, "cat " * 100_000, list(range(4, 44))]
        outputs = embedder.embed(prompts, truncate_prompt_tokens=asked, use_tqdm=False)
        cut = library_encoding(prompts[0], most=most).ids
        assert [each.prompt_token_ids for each in outputs] == [cut, cut, prompts[2][:most]]


def test_a_prompt_goes_before_each_text_and_each_query(embedder, reranker):
    assert vectors(embedder, ["cat", "mat"], prompt="the ") == vectors(
        embedder, ["the cat", "the mat"]
    )
    named = PoolingParams(prompt_name="query")
    assert vectors(embedder, "cat", pooling_params=named, prompt="") == vectors(embedder, "cat")
    [output] = reranker.score("cat", "sat", prompt="the ", use_tqdm=False)
    assert output.prompt_token_ids == library_encoding("the cat", "sat").ids


def test_a_pair_is_scored_with_its_token_types(reranker):
    pair = library_encoding("the cat", "on the mat")
    typed = {"prompt_token_ids": pair.ids, "token_type_ids": pair.type_ids}
    with_types, without = reranker.encode([typed, pair.ids], pooling_task="score", use_tqdm=False)
    against_one = reranker.score("the cat", ["hello", "on the mat"], use_tqdm=False)
    pairwise = reranker.score(["sat", "the cat"], ["hello", "on the mat"], use_tqdm=False)
    assert against_one[1].outputs.score == pairwise[1].outputs.score == with_types.outputs.data[0]
    assert against_one[0].outputs.score != pairwise[0].outputs.score
    assert without.outputs != with_types.outputs


def test_a_classifier_gives_probabilities_and_the_likeliest_label(classifier_core):
    async def classify():
        async with AsyncLLM.connect(classifier_core.address) as llm:
            return await asyncio.gather(*map(llm.classify, TEXTS))

    with LLM.connect(classifier_core.address) as llm:
        assert llm.labels == ("bad", "fair", "good")
        found = [each.outputs for each in llm.classify(TEXTS, use_tqdm=False)]
        raw = PoolingParams(use_activation=False)
        logits = [each.outputs.probs for each in llm.classify(TEXTS, pooling_params=raw)]
    for each, odds in zip(found, np.exp(logits), strict=True):
        assert np.allclose(each.probs, odds / odds.sum(), atol=1e-6)
        assert (each.label, each.num_classes) == (("bad", "fair", "good")[odds.argmax()], 3)
    assert [each.outputs for each in asyncio.run(classify())] == found


def test_a_reranker_classifies_with_its_one_label(reranker):
    [scored] = reranker.score("cat", "sat", use_tqdm=False)
    [found] = reranker.classify({"prompt": "cat", "text_pair": "sat"}, use_tqdm=False)
    assert (found.outputs.probs, found.outputs.label) == ([scored.outputs.score], "LABEL_0")


def test_a_task_that_the_model_lacks_is_named(embedder, reranker, fake_core):
    assert (embedder.get_supported_tasks(), reranker.get_supported_tasks()) == (
        ("embed",),
        ("score",),
    )
    with LLM.connect(fake_core.address) as generator:
        for call, asked, offered in [
            (lambda: embedder.generate("a"), "generate", "embed"),
            (lambda: embedder.chat([{"role": "user", "content": "a"}]), "generate", "embed"),
            (lambda: embedder.score("a", "b"), "score", "embed"),
            (lambda: embedder.classify("a"), "classify", "embed"),
            (lambda: reranker.embed("a"), "embed", "score"),
            (lambda: generator.embed("a"), "embed", "generate"),
        ]:
            with pytest.raises(InvalidRequestError, match=f"task '{asked}', only '{offered}'"):
                call()


@pytest.mark.parametrize(
    ("prompt", "options", "param"),
    [
        ("", {}, "prompt"),
        ([], {}, "prompt"),
        (["a", "\ud800"], {}, "prompt"),
        ([10**6], {}, "prompt"),
        ({"prompt": "a", "text_pair": 1}, {}, "prompt"),
        ({"prompt_token_ids": [4], "text_pair": "a"}, {}, "prompt"),
        ({"prompt_token_ids": [4], "token_type_ids": [2]}, {}, "token_type_ids"),
        ({"prompt_token_ids": [4], "token_type_ids": [0, 0]}, {}, "token_type_ids"),
        ("a", {"pooling_params": PoolingParams(dimensions=49)}, "dimensions"),
        ("a", {"prompt": 1}, "prompt"),
        ([4], {"prompt": "a"}, "prompt"),
        ("a", {"prompt_name": "query"}, "prompt_name"),
        ("a", {"prompt": "a", "prompt_name": "query"}, "prompt_name"),
        ("a", {"pooling_params": SamplingParams()}, "pooling_params"),
        *(("a", {"truncate_prompt_tokens": n}, "truncate_prompt_tokens") for n in (-2, 0, 2, 33)),
    ],
    ids=ascii,
)
def test_bad_input_is_refused_by_name(embedder, prompt, options, param):
    with pytest.raises(InvalidRequestError, match=param) as refusal:
        embedder.embed(prompt, **options)
    assert refusal.value.param == param


def test_lists_that_make_no_pairs_are_refused(reranker):
    for queries, documents in (["a", "b"], ["c"] * 3), ([], ["c"]), ("a", []):
        with pytest.raises(InvalidRequestError, match=r"queries|documents"):
            reranker.score(queries, documents)


def test_an_aborted_request_raises_and_gives_no_empty_vector(embedder_core):
    async def abort():
        async with AsyncLLM.connect(embedder_core.address) as llm:
            reading = asyncio.ensure_future(anext(llm.encode("a", request_id="a")))
            await asyncio.sleep(0)  # it is sent, and the loop has not yet looked for an answer
            await llm.abort("a")
            await reading

    with pytest.raises(RequestFailedError, match="aborted"):
        asyncio.run(abort())


def test_the_manuals_example_runs(embedder_core, reranker_core, classifier_core, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embeddings.md").read_text(), re.S)
    for core in embedder_core, reranker_core, classifier_core:
        example = re.sub(r'LLM\(".*?"\)', f"LLM.connect({core.address!r})", example, count=1)
    exec(example, {})
    assert capsys.readouterr().out.startswith("48\n")
