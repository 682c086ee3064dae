"""Adapters by model name: named at start, or loaded while serving."""

import json
import signal
import subprocess

import pytest

from engine_core import LLM, ConfigError, LoRARequest, SamplingParams
from engine_core.frontend.api.config import ModelOptions
from tests.frontend.http.servers import Server, ask
from tests.processes import COMMAND, wait_until

PROMPT = list(range(10, 50))
BODY = {"prompt": PROMPT, "temperature": 0, "max_tokens": 8, "return_token_ids": True}


@pytest.fixture(scope="module")
def expected(lora_core, tiny_adapters):
    """With each adapter, and with none."""
    loras = [*(LoRARequest("a", i, path) for i, path in enumerate(tiny_adapters, 1)), None]
    with LLM.connect(lora_core.address) as llm:
        params = SamplingParams(temperature=0, max_tokens=8)
        outputs = llm.generate([PROMPT] * 3, params, lora_request=loras, use_tqdm=False)
    answers = [output.outputs[0].token_ids for output in outputs]
    assert len(set(map(tuple, answers))) == 3
    return answers


@pytest.fixture(scope="module")
def flags(tiny_adapters):
    first, second = tiny_adapters
    return ["--served-model-name", "base", "--lora-modules", f"one={first}", f"two={second}"]


@pytest.fixture(scope="module")
def adapted(lora_core, flags):
    with Server.on(lora_core, *flags, "--allow-runtime-lora-updating") as server:
        yield server


def tokens(server, name):
    reply = server.complete(model=name, **BODY).json
    assert reply["model"] == name
    return reply["choices"][0]["token_ids"]


def test_a_name_chooses_an_adapter(adapted, expected, tiny_adapters):
    assert [tokens(adapted, name) for name in ("one", "two", "base")] == expected
    listed = [(each.id, each.parent) for each in adapted.sdk.models.list()]
    assert listed == [("base", None), ("one", "base"), ("two", "base")]
    assert adapted.sdk.models.retrieve("two").root == str(tiny_adapters[1])
    chat = {"messages": ask("a"), "temperature": 0, "max_tokens": 8, "logprobs": True}
    one, base = (adapted.chat(model=name, **chat).json["choices"] for name in ("one", "base"))
    assert one != base


def test_adapters_are_loaded_replaced_and_unloaded(adapted, expected, tiny_adapters, tmp_path):
    def load(name, path, **more):
        body = {"lora_name": name, "lora_path": str(path), **more}
        return adapted.post("/v1/load_lora_adapter", body)

    def unload(name):
        return adapted.post("/v1/unload_lora_adapter", {"lora_name": name}).status

    assert load("new", tiny_adapters[0]).status == 200 and tokens(adapted, "new") == expected[0]
    for name in "new", "base", "a,b", "":
        assert load(name, tiny_adapters[1]).error["param"] == "lora_name"
    for path in tmp_path, "", "\0":
        assert load("new", path, load_inplace=True).error["param"] == "lora_path"
    assert tokens(adapted, "new") == expected[0]
    assert load("new", tiny_adapters[1], load_inplace=True).status == 200
    assert tokens(adapted, "new") == expected[1]
    assert (unload("new"), unload("new"), unload("base")) == (200, 404, 404)
    assert adapted.complete(model="new", **BODY).error["code"] == "model_not_found"
    assert tokens(adapted, "two") == expected[1]


def test_the_metrics_name_the_adapters_in_use(adapted):
    def labels():
        [sample] = [s for s in adapted.samples() if s.name == "vllm:lora_requests_info"]
        return sample.labels

    crowd = {"prompt": "a", "n": 1024, "max_tokens": 500, "ignore_eos": True}
    with adapted.stream(model="two", **crowd):
        wait_until(lambda: labels()["waiting_lora_adapters"] == "two")
        assert labels()["running_lora_adapters"] == "two"
    idle = {"max_lora": "8", "running_lora_adapters": "", "waiting_lora_adapters": ""}
    wait_until(lambda: labels() == idle)


def test_server_processes_share_the_named_adapters_and_take_no_more(lora_core, flags, expected):
    with Server.on(lora_core, *flags, "--api-server-count", 2) as server:
        assert [tokens(server, "two") for _ in range(6)] == [expected[1]] * 6
        for path in "/v1/load_lora_adapter", "/v1/unload_lora_adapter":
            reply = server.post(path, {"lora_name": "one", "lora_path": "a"})
            assert reply.status == 403 and "--allow-runtime" in reply.error["message"]
        server.send_signal(signal.SIGTERM)
        assert server.wait() == 0


def test_a_batch_file_chooses_by_name(lora_core, flags, expected):
    lines = [
        json.dumps({"custom_id": name, "url": "/v1/completions", "body": BODY | {"model": name}})
        for name in ("one", "two", "base")
    ]
    command = [COMMAND, "batch", "-i", "/dev/stdin", "-o", "/dev/stdout", *flags, "--connect"]
    done = subprocess.run(
        [*command, lora_core.address], input="\n".join(lines), capture_output=True, text=True
    )
    bodies = [json.loads(row)["response"]["body"] for row in done.stdout.splitlines()]
    answers = {body["model"]: body["choices"][0]["token_ids"] for body in bodies}
    assert answers == dict(zip(("one", "two", "base"), expected, strict=True))


@pytest.mark.parametrize("entries", [["path"], ["=path"], ["a="], ["a=/b", "a=/c"]], ids=str)
def test_each_adapter_needs_a_name_of_its_own_and_a_path(entries):
    with pytest.raises(ConfigError, match="--lora-modules"):
        ModelOptions(lora_modules=entries).adapter_paths()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["--lora-modules", "a=/nowhere"], "a=/nowhere: Cannot load"),
        (["--allow-runtime-lora-updating", "--api-server-count", "2"], "--api-server-count 1"),
    ],
)
def test_a_mistake_in_the_flags_stops_the_server(lora_core, given, cause):
    command = [COMMAND, "serve", "--port", "0", "--connect", lora_core.address, *given]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
