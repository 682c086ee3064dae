"""The routes for vectors and scores give what Python gives."""

import base64
import json
import struct
import subprocess

import pytest

from engine_core import LLM, PoolingParams
from tests.frontend.http.servers import Server, ask
from tests.processes import COMMAND
from tests.tiny_tokenizers import wordpiece

TEXTS = ["the cat sat", "hello world", "on the mat"]


@pytest.fixture(scope="module")
def embedder(embedder_core):
    with Server.on(embedder_core) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(reranker_core):
    with Server.on(reranker_core) as server:
        yield server


@pytest.fixture(scope="module")
def embed(embedder_core):
    with LLM.connect(embedder_core.address) as llm:
        yield lambda texts, **params: llm.embed(
            texts, pooling_params=PoolingParams(**params), use_tqdm=False
        )


def vectors(outputs):
    return [output.outputs.embedding for output in outputs]


def run_batch(core, requests):
    lines = [
        json.dumps({"custom_id": name, "url": path, "body": body})
        for name, (path, body) in requests.items()
    ]
    command = [COMMAND, "batch", "-i", "/dev/stdin", "-o", "/dev/stdout", "--connect"]
    done = subprocess.run(
        [*command, core.address], input="\n".join(lines), capture_output=True, text=True
    )
    return {row["custom_id"]: row for row in map(json.loads, done.stdout.splitlines())}


def test_the_sdk_gets_the_same_vectors_in_every_spelling(embedder, embed):
    def create(given, **options):
        reply = embedder.sdk.embeddings.create(model=embedder.model, input=given, **options)
        assert [(each.index, each.object) for each in reply.data] == [
            (index, "embedding") for index in range(len(reply.data))
        ]
        return [each.embedding for each in reply.data], reply.usage.total_tokens

    expected = embed(TEXTS)
    ids = [output.prompt_token_ids for output in expected]
    assert create(TEXTS) == create(ids, encoding_format="float") == (vectors(expected), 14)
    assert create(TEXTS[0]) == create(ids[0]) == (vectors(expected[:1]), 5)
    assert create(TEXTS, dimensions=8)[0] == vectors(embed(TEXTS, dimensions=8))
    cut = create("cat " * 99, extra_body={"truncate_prompt_tokens": -1})
    assert cut == (vectors(embed("cat " * 30)), 32)
    assert create(TEXTS * 300, encoding_format="float")[0] == vectors(expected) * 300
    assert embedder.metric("prompt_tokens_total") == 14 * 303 + 10 + 32


def test_documents_are_ranked_by_their_scores(reranker, reranker_core):
    with LLM.connect(reranker_core.address) as llm:
        scores = [each.outputs.score for each in llm.score("cat", TEXTS, use_tqdm=False)]
    scored = reranker.post("/v1/score", {"text_1": "cat", "text_2": TEXTS}).json
    assert [(each["index"], each["score"]) for each in scored["data"]] == [*enumerate(scores)]

    body = {"query": "cat", "documents": [TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]}
    ranked = reranker.post("/v1/rerank", body).json
    assert ranked["results"] == [
        {"index": index, "relevance_score": score, "document": {"text": TEXTS[index]}}
        for index, score in sorted(enumerate(scores), key=lambda pair: -pair[1])
    ]
    assert ranked["usage"] == scored["usage"] == {"prompt_tokens": 20, "total_tokens": 20}
    best = reranker.post("/v1/rerank", body | {"top_n": 1, "return_documents": False}).json
    assert best["results"] == [{"index": scores.index(max(scores)), "relevance_score": max(scores)}]


def scores_from(server, path, body):
    reply = server.post(path, body).json
    if "results" in reply:
        in_order = sorted(reply["results"], key=lambda each: each["index"])
        return [each["relevance_score"] for each in in_order]
    return [each["score"] for each in reply["data"]]


def test_each_of_vllms_paths_and_field_names_gives_the_same_scores(reranker):
    expected = scores_from(reranker, "/v1/score", {"text_1": "cat", "text_2": TEXTS})
    assert len(set(expected)) == 3
    for first, second in [("queries", "documents"), ("queries", "items"), ("data_1", "data_2")]:
        assert scores_from(reranker, "/score", {first: ["cat"], second: TEXTS}) == expected
    for path in ("/rerank", "/v2/rerank"):
        assert scores_from(reranker, path, {"query": "cat", "documents": TEXTS}) == expected
    alone = reranker.post("/rerank", {"query": "cat", "documents": TEXTS[0]}).json["results"]
    assert alone == [{"index": 0, "relevance_score": expected[0], "document": {"text": TEXTS[0]}}]


def test_queries_and_documents_are_cut_to_their_own_limits(reranker):
    documents = ["the cat sat " * 9000, "hello"]
    limits = {"max_tokens_per_query": 1, "max_tokens_per_doc": 2}
    expected = scores_from(reranker, "/score", {"queries": "on", "items": ["the cat", "hello"]})
    body = {"query": "on the mat", "documents": documents} | limits
    assert scores_from(reranker, "/v2/rerank", body) == expected
    returned = reranker.post("/v2/rerank", body).json["results"]
    assert {each["document"]["text"] for each in returned} == set(documents)
    body = {"queries": "on the mat", "items": documents} | limits
    assert scores_from(reranker, "/score", body) == expected


def test_pooling_gives_what_the_model_makes(embedder, embed, reranker, reranker_core):
    def pooled(server, **body):
        data = server.post("/pooling", {"input": TEXTS} | body).json["data"]
        assert [(each["index"], each["object"]) for each in data] == [*enumerate(["pooling"] * 3)]
        return [each["data"] for each in data]

    assert pooled(embedder) == pooled(embedder, task="embed") == vectors(embed(TEXTS))
    assert pooled(embedder, use_activation=False) == vectors(embed(TEXTS, use_activation=False))
    with LLM.connect(reranker_core.address) as llm:
        outputs = llm.encode(TEXTS, pooling_task="score", use_tqdm=False)
    scores = [each.outputs.data.tolist() for each in outputs]
    assert pooled(reranker) == pooled(reranker, task="classify") == scores
    packed = pooled(reranker, encoding_format="base64")
    assert [list(struct.unpack("<f", base64.b64decode(each))) for each in packed] == scores


def test_the_server_and_a_batch_file_classify_as_python_does(classifier_core):
    with LLM.connect(classifier_core.address) as llm:
        found = [each.outputs for each in llm.classify(TEXTS, use_tqdm=False)]
    expected = [
        {"index": index, "label": each.label, "probs": each.probs, "num_classes": 3}
        for index, each in enumerate(found)
    ]
    with Server.on(classifier_core) as server:
        reply = server.post("/classify", {"input": TEXTS}).json
        pooled = server.post("/pooling", {"input": TEXTS}).json["data"]
        refused = server.post("/rerank", {"query": "a", "documents": ["b"]})
    assert (reply["object"], reply["data"], reply["usage"]["total_tokens"]) == (
        "list",
        expected,
        14,
    )
    assert [each["data"] for each in pooled] == [each.probs for each in found]
    assert "task 'score', only 'classify'" in refused.error["message"]
    rows = run_batch(classifier_core, {"a": ("/classify", {"input": TEXTS})})
    assert rows["a"]["response"]["body"]["data"] == expected


def test_an_instruction_goes_into_the_operators_template(reranker_core):
    template = "{% for each in messages %}{{ each.content }} stop {% endfor %}"
    with LLM.connect(reranker_core.address) as llm:
        outputs = llm.score("cat", TEXTS, prompt="hello", chat_template=template, use_tqdm=False)
    body = {"query": "cat", "documents": TEXTS, "instruction": "hello"}
    with Server.on(reranker_core, "--chat-template", template) as server:
        assert scores_from(server, "/rerank", body) == [each.outputs.score for each in outputs]
        assert server.post("/rerank", body | {"prompt": "a"}).error["param"] == "instruction"
    assert wordpiece().decode(outputs[1].prompt_token_ids) == "hello stop cat stop hello world stop"


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        *(("embeddings", {"input": bad}, "input") for bad in ("", [], [[]], [-1], ["a", 1], None)),
        ("embeddings", {"input": ["a"] * 4097}, "input"),
        ("embeddings", {"input": "a " * 40}, "input"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("embeddings", {"input": "a", "dimensions": 49}, "dimensions"),
        ("embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("embeddings", {"input": "a", "add_special_tokens": False}, "add_special_tokens"),
        ("embeddings", {"input": "a", "ttft_deadline_ms": 50}, "ttft_deadline_ms"),
        ("embeddings", {"input": "a", "stream": True}, "stream"),
        ("embeddings", {"input": "a", "top_n": 1}, "top_n"),
        ("embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name"),
        ("embeddings", {"input": "a", "prompt": ["a"]}, "prompt"),
        ("embeddings", {"input": ["a"] * 4000, "prompt": "a" * 5000}, "input"),
        ("chat/completions", {"messages": ask("a")}, "model"),
        ("completions", {"prompt": "a"}, "model"),
        ("rerank", {"query": "", "documents": ["a"]}, "query"),
        ("rerank", {"query": "a", "documents": []}, "documents"),
        ("rerank", {"query": "a" * 5000, "documents": ["a"] * 4000}, "documents"),
        ("rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
        ("rerank", {"query": "a", "documents": ["a"], "dimensions": 8}, "dimensions"),
        ("score", {"text_1": "a", "text_2": "b", "temperature": 0}, "temperature"),
        ("score", {"text_1": ["a", "b"], "text_2": ["c"]}, "text_1"),
        ("score", {"text_1": "", "text_2": "c"}, "text_1"),
        ("score", {"text_1": "a", "text_2": []}, "text_2"),
        ("score", {"queries": "a"}, "documents"),
        ("score", {"queries": "a", "text_1": "a", "items": "b"}, "queries"),
        ("score", {"queries": "a", "items": "b " * 9000}, "items"),
        ("score", {"data_1": "a", "data_2": {"content": []}}, "data_2"),
        ("score", {"queries": "a", "items": "b", "instruction": "Judge."}, "instruction"),
        ("score", {"queries": "a", "items": "b", "max_tokens_per_doc": -1}, "max_tokens_per_doc"),
        ("embeddings", {"input": "a", "max_tokens_per_doc": 1}, "max_tokens_per_doc"),
        ("embeddings", {"input": "a", "padding": "max_length"}, "padding"),
        ("embeddings", {"input": "a", "truncation_side": "left"}, "truncation_side"),
        ("embeddings", {"input": "a", "late_chunking_params": {}}, "late_chunking_params"),
        ("pooling", {"input": "a", "task": "token_embed"}, "task"),
        ("pooling", {"input": "a", "task": "classify"}, "model"),
        ("classify", {"input": "a"}, "model"),
        ("classify", {"input": "a", "dimensions": 2}, "dimensions"),
        ("classify", {"messages": ask("a")}, "messages"),
        ("pooling", {"data": {"url": "a"}}, "data"),
        ("pooling", {"messages": ask("a")}, "messages"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_is_refused_by_its_field(embedder, reranker, path, body, param):
    server = reranker if path in ("rerank", "score") else embedder
    reply = server.post(f"/{path}" if path in ("pooling", "classify") else f"/v1/{path}", body)
    assert (reply.status, reply.error["param"]) == (400, param)


def test_a_request_may_bring_a_prompt(embedder, embed):
    [entry] = embedder.post("/v1/embeddings", {"input": "cat", "prompt": "the "}).json["data"]
    assert [entry["embedding"]] == vectors(embed("the cat"))


def test_another_routes_field_may_ask_for_nothing(embedder):
    idle = {"stream": False, "n": 1, "ttft_deadline_ms": None, "user": "u", "unheard_of": 1}
    assert embedder.post("/v1/embeddings", {"input": "a"} | idle).status == 200


def test_a_batch_file_embeds(embedder_core, embed):
    requests = {
        "a": ("/v1/embeddings", {"input": TEXTS, "prompt": "hello "}),
        "b": ("/score", {"queries": "a", "documents": "b"}),
        "c": ("/pooling", {"input": TEXTS, "prompt": "hello "}),
    }
    rows = run_batch(embedder_core, requests)
    answered = [each["embedding"] for each in rows["a"]["response"]["body"]["data"]]
    assert answered == vectors(embed(["hello " + text for text in TEXTS]))
    assert [each["data"] for each in rows["c"]["response"]["body"]["data"]] == answered
    assert "does not support the task 'score'" in rows["b"]["error"]["message"]
