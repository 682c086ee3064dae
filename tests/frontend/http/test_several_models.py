"""Several models on one port: how requests choose, and what keeps the models apart."""

import json
import os
import re
import shlex
import signal
import subprocess

import openai
import psutil
import pytest

from engine_core import LLM
from tests.frontend.http.servers import ENDLESS, Server, ask, on_core, say
from tests.frontend.http.test_responses_socket import respond
from tests.frontend.http.test_workers import workers
from tests.processes import COMMAND, ROOT, Core, wait_until

PAGE = (ROOT / "docs/several-models.md").read_text()
PAIR = {"query": "a cat", "documents": ["the cat sat", "it rained"]}
GREEDY = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "logprobs": 0}


def write_config(folder, *models, **common):
    (path := folder / "models.yaml").write_text(
        json.dumps(common | {"models": models}, default=str)
    )
    return path


def item(core, *names, **options):
    return {"connect": core.address, "served-model-name": names, **options}


@pytest.fixture(scope="module")
def one_each(fake_core, embedder_core, reranker_core):
    """One model for each task, and the first cannot chat."""
    flags = "--connect", fake_core.address, "--connect", reranker_core.address
    with Server.on(embedder_core, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def listed(fake_core, lora_core, embedder_core, tiny_adapters, tmp_path_factory):
    config = write_config(
        tmp_path_factory.mktemp("listed"),
        item(fake_core, "chat", "alias"),
        item(lora_core, "tiny", lora_modules=f"tuned={tiny_adapters[0]}"),
        item(embedder_core, "vectors"),
        enable_admin_api=True,
        allow_runtime_lora_updating=True,
        log_stats_interval=0.05,
        max_num_queued_reqs=4,
    )
    with Server("--config", config) as server:
        yield server


def test_the_retrieval_example_runs_from_its_one_command(capsys, own_sockets):
    command, example = (
        re.search(f"```{kind}\n(.*?)```", PAGE, re.S)[1] for kind in ("sh", "python")
    )
    with Server(*shlex.split(command.replace("\\\n", ""))[2:]) as server:
        exec(example.replace("http://127.0.0.1:8000", server.url), {})
        best, answer = capsys.readouterr().out.split("\n", 1)
        assert best == "On Saturday the library closes at 4 pm." and "4" in answer

        # A launched core that is killed comes back, and the other models keep theirs.
        before = {core.pid for core in psutil.Process(server.pid).children()}
        os.kill(max(before), signal.SIGKILL)
        assert server.post("/rerank", PAIR).status == 200
        assert server.post("/v1/embeddings", {"input": "a"}).status == 200
        assert server.complete(prompt="a", max_tokens=1).status == 200
        after = {core.pid for core in psutil.Process(server.pid).children()}
        assert len(before) == len(after) == 3 and before - after == {max(before)}


def test_a_request_without_a_model_gets_the_only_one_for_its_task(
    one_each, tiny_embedder, tiny_reranker, embedder_core
):
    embedder, reranker = str(tiny_embedder), str(tiny_reranker)
    assert one_each.model == f"{embedder}, fake, {reranker}"
    for path, body, model in [
        ("/v1/chat/completions", {"messages": ask(say("a")), "model": None}, "fake"),
        ("/v1/completions", {"prompt": say("a"), "model": ""}, "fake"),
        ("/v1/responses", {"input": say("a")}, "fake"),
        ("/v1/messages", {"messages": ask(say("a")), "max_tokens": 9}, "fake"),
        ("/v1/embeddings", {"input": "a"}, embedder),
        ("/pooling", {"input": "a", "task": "embed"}, embedder),
        ("/pooling", {"input": "a", "task": "classify"}, reranker),
        ("/classify", {"input": "a"}, reranker),
        *((path, PAIR, reranker) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
        *((path, {"text_1": "a", "text_2": "b"}, reranker) for path in ("/score", "/v1/score")),
    ]:
        assert one_each.post(path, body).json["model"] == model, path
    assert "Several models" in one_each.post("/pooling", {"input": "a"}).error["message"]
    with LLM.connect(embedder_core.address) as llm:
        vector = llm.embed("the cat")[0].outputs.embedding
    assert (
        one_each.sdk.embeddings.create(model=embedder, input="the cat").data[0].embedding == vector
    )


def test_tokenizer_routes_use_the_named_model_or_else_the_one_that_generates(
    one_each, server, tiny_embedder
):
    text, named = {"prompt": "the cat"}, {"model": str(tiny_embedder)}
    assert one_each.post("/tokenize", text).json == server.post("/tokenize", text).json
    assert one_each.get("/tokenizer_info").json == server.get("/tokenizer_info").json
    counted = one_each.post("/tokenize", text | named).json
    assert counted["max_model_len"] == 32
    assert (
        "the cat"
        in one_each.post("/detokenize", named | {"tokens": counted["tokens"]}).json["prompt"]
    )
    assert one_each.get(f"/tokenizer_info?model={tiny_embedder}").json["chat_template"] is None
    assert server.get("/tokenizer_info").json["chat_template"]


def test_each_name_reaches_its_own_model_or_adapter(listed, lora_core):
    entries = {each.id: each for each in listed.sdk.models.list()}
    assert list(entries) == ["chat", "alias", "tiny", "tuned", "vectors"]
    assert [each.id for each in listed.anthropic.models.list()] == list(entries)
    assert (entries["tuned"].parent, entries["vectors"].supported_tasks) == ("tiny", ["embed"])
    assert listed.sdk.models.retrieve("vectors").max_model_len == 32

    def scores(name):
        reply = listed.complete(model=name, **GREEDY).json
        assert reply["model"] == name
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    assert scores("chat") == scores("alias") != scores("tiny") != scores("tuned")
    for name, limit in (("alias", 4096), ("tuned", entries["tiny"].max_model_len)):
        assert (
            listed.post("/tokenize", {"model": name, "prompt": "a"}).json["max_model_len"] == limit
        )
    with listed.anthropic.messages.stream(
        model="alias", messages=ask(say("hi")), max_tokens=9
    ) as s:
        assert s.get_final_text() == "hi"
    tiny = listed.anthropic.messages.create(model="tiny", messages=ask("hi"), max_tokens=2)
    counted = listed.anthropic.messages.count_tokens(model="tiny", messages=ask("hi"))
    assert tiny.model == "tiny" and counted.input_tokens > 0


@pytest.mark.parametrize(
    ("path", "model", "status", "cause"),
    [
        ("/v1/completions", None, 400, "Set model to 'chat' or 'tiny'."),
        ("/v1/messages", None, 400, "Set model to 'chat' or 'tiny'."),
        ("/tokenize", None, 400, "Set model to 'chat' or 'tiny'."),
        ("/v1/completions", "vectors", 400, "the task 'generate'. Use 'chat' or 'tiny'."),
        ("/v1/embeddings", "tuned", 400, "the task 'embed'. Use 'vectors'."),
        ("/rerank", None, 400, "No model here supports the task 'score'"),
        ("/v1/responses", "fake", 404, "no model 'fake' here. Use 'chat' or 'tiny'."),
        ("/v1/completions", "x" * 10**6, 404, "There is no model"),
        ("/v1/completions", ["chat"], 400, "model must be"),
        ("/v1/completions", "\ud800", 400, "model"),
        ("/sleep", None, 400, "Set model to 'chat', 'tiny' or 'vectors'."),
        ("/sleep", "tuned", 400, "such as 'tiny', and no adapter"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_request_that_cannot_be_placed_is_told_the_choices(listed, path, model, status, cause):
    reply = listed.post(path, {"model": model})
    assert reply.status == status and cause in reply.json["error"]["message"]
    assert len(reply.raw) < 400


def test_a_model_that_exists_but_is_not_listed_is_never_loaded(listed, tiny_reranker):
    with pytest.raises(openai.NotFoundError):
        listed.sdk.models.retrieve(str(tiny_reranker))
    assert listed.post("/rerank", PAIR | {"model": str(tiny_reranker)}).status == 404
    assert listed.get(f"/tokenizer_info?model={tiny_reranker}").status == 404


def test_a_body_is_read_as_on_a_server_of_one_model(one_each, server):
    wide = json.dumps({"prompt": say("é"), "model": "fake"}).encode("utf-16")
    assert one_each.post("/v1/completions", wide).json["choices"][0]["text"] == "é"
    for raw in (b"", b"[]", b'{"prompt": "a", "top_p": NaN}', b'{"a":' + b"[" * 10**5):
        mine, usual = (each.post("/v1/completions", raw) for each in (one_each, server))
        assert mine.status == 400 and mine.error == usual.error


def test_a_conversation_moves_between_models_when_stored_and_on_a_socket(listed):
    first = listed.sdk.responses.create(model="chat", input=say("one"))
    short = {"model": "tuned", "input": "b", "max_output_tokens": 2}
    alone = listed.sdk.responses.create(**short)
    second = listed.sdk.responses.create(previous_response_id=first.id, **short)
    assert second.usage.input_tokens > alone.usage.input_tokens + len("one")
    assert [listed.sdk.responses.retrieve(r.id).model for r in (first, second)] == ["chat", "tuned"]
    with listed.sdk.responses.connect() as socket:
        assert "'chat' or 'tiny'" in respond(socket, input="a").error.message
        one = respond(socket, model="chat", input=say("one"), store=False).response
        two = respond(socket, previous_response_id=one.id, **short).response
    assert (one.output_text, two.model) == ("one", "tuned")
    assert two.usage.input_tokens == second.usage.input_tokens


def test_an_adapter_is_loaded_on_its_model_and_its_name_is_taken_everywhere(listed, tiny_adapters):
    def load(name, **more):
        body = {"lora_name": name, "lora_path": str(tiny_adapters[1])}
        return listed.post("/v1/load_lora_adapter", body | more)

    assert load("late").status == 200
    assert listed.sdk.models.retrieve("late").parent == "tiny"
    assert listed.complete(model="late", prompt="a", max_tokens=1).status == 200
    assert "unlike any model's" in load("alias").error["message"]
    assert "adapter of 'tiny'" in load("late", model="chat", load_inplace=True).error["message"]
    assert "takes no LoRA" in load("other", model="chat").error["message"]
    assert listed.post("/v1/unload_lora_adapter", {"lora_name": "chat"}).status == 404
    assert listed.post("/v1/unload_lora_adapter", {"lora_name": "late"}).status == 200
    assert listed.complete(model="late", prompt="a").status == 404


def test_one_model_sleeps_or_fills_its_queue_and_the_others_answer(listed, fake_core):
    assert listed.post("/sleep?model=alias&level=0", b"").status == 200
    try:
        asleep = [
            listed.get(f"/is_sleeping?model={m}").json["is_sleeping"] for m in ("chat", "tiny")
        ]
        assert asleep == [True, False]
        assert listed.complete(model="tiny", prompt="a", max_tokens=1).status == 200
    finally:
        assert listed.post("/wake_up", {"model": "chat"}).status == 200
    with listed.stream(model="chat", n=4, **ENDLESS):
        assert listed.complete(model="chat", prompt="a").status == 429
        assert listed.complete(model="tiny", prompt="a", max_tokens=1, n=4).status == 200
    fake_core.wait_until_idle()


def test_metrics_status_and_the_log_say_which_model(listed):
    def generated():
        names = ("chat", "tiny", "vectors")
        return [listed.metric("generation_tokens_total", model_name=name) for name in names]

    chat, tiny, vectors = generated()
    listed.complete(model="alias", prompt="a", max_tokens=3, ignore_eos=True)
    listed.complete(model="tuned", prompt="a", max_tokens=5, ignore_eos=True)
    assert generated() == [chat + 3, tiny + 5, vectors]
    assert listed.metric("engine_up", model_name="vectors", engine="0") == 1
    wait_until(lambda: all(f"{name}: Prompt " in listed.log for name in ("chat", "tiny")))
    report = listed.get("/status").json
    assert [model["name"] for model in report["models"]] == ["chat", "tiny", "vectors"]
    assert [(c["model"], c["rank"]) for c in report["cores"]] == [
        ("chat", 0),
        ("tiny", 0),
        ("vectors", 0),
    ]
    shown = subprocess.check_output([COMMAND, "status", "--url", listed.url], text=True)
    assert re.findall(r"^(\w+)$|^ +0 +ready", shown, re.M) == [
        "chat",
        "",
        "tiny",
        "",
        "vectors",
        "",
    ]


def test_a_dead_model_takes_neither_the_others_nor_a_new_worker_down(
    new_address, fake_core, tmp_path
):
    with Core.fake(new_address()) as doomed, Core.fake(new_address()) as second:
        steady = item(fake_core, "steady") | {"connect": [fake_core.address, second.address]}
        config = write_config(tmp_path, item(doomed, "doomed", recovery_timeout=0), steady)
        with Server("--config", config, "--api-server-count", 2) as server:
            assert server.model == "doomed, steady"
            for name, rank, status in (("steady", 1, 200), ("doomed", 0, 200), ("doomed", 1, 400)):
                body = {"model": name, "prompt": "a", "max_tokens": 2, "ignore_eos": True}
                assert server.post("/v1/completions", body, on_core(rank)).status == status
            for labels in ({"model_name": "steady", "engine": "1"}, {"model_name": "doomed"}):
                assert server.metric("generation_tokens_total", **labels) == 2

            doomed.kill()
            for pid in workers(server):
                os.kill(pid, signal.SIGKILL)
            wait_until(lambda: len(workers(server)) == 4)
            assert server.complete(model="doomed", prompt="a").status == 503
            assert server.complete(model="steady", prompt="a").status == 200
            for path in ("/health", "/ready"):
                queries = ("", "?model=steady", "?model=doomed", "?model=other")
                assert [server.get(path + each).status for each in queries] == [200, 200, 503, 404]
            assert "steady" not in server.get("/health?model=other").error["message"]

            with Core.fake(doomed.address):
                wait_until(lambda: server.complete(model="doomed", prompt="a").status == 200)
