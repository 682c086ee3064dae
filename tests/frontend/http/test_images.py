"""Images in chat reach the core the same from Python, over HTTP and from a batch file. The fake
core's answer depends on every pixel that it is sent."""

import asyncio
import json
import subprocess
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from engine_core import LLM, AsyncLLM, InvalidRequestError, SamplingParams
from tests.frontend.http.servers import Server
from tests.processes import COMMAND, Core
from tests.tiny_vision import data_url, random_image, write_tiny_smolvlm

IMAGE = random_image()
BODY = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
PARAMS = SamplingParams(temperature=0, max_tokens=8)


def about(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def core(tmp_path_factory, new_address):
    model = write_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))
    with Core.fake(new_address(), model=str(model)) as core:
        yield core


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """A host and port that serves /a.png."""
    folder = tmp_path_factory.mktemp("site")
    IMAGE.save(folder / "a.png")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{site.server_port}"
        site.shutdown()


@pytest.fixture(scope="module")
def seeing(core, host):
    with Server.on(core, "--allowed-media-domains", host) as server:
        yield server


@pytest.fixture(scope="module")
def expected(core):
    with LLM.connect(core.address) as llm:
        prompt = {"prompt": "[user] <image>What?[assistant]"}
        prompts = [
            prompt | {"multi_modal_data": {"image": i}} for i in (IMAGE, random_image(seed=1))
        ]
        output, other = llm.generate(prompts, PARAMS, use_tqdm=False)
    assert output.outputs != other.outputs
    return output


def test_python_fetches_only_from_listed_hosts(core, host, expected):
    async def answer(**options):
        async with AsyncLLM.connect(core.address, **options) as llm:
            await llm.reset_encoder_cache()
            return [each async for each in llm.generate(llm.render_chat(messages), PARAMS)][-1]

    messages = about(f"http://{host}/a.png")
    with LLM.connect(core.address, allowed_media_domains=[host]) as llm:
        assert llm.chat(messages, PARAMS, use_tqdm=False)[0].outputs == expected.outputs
    assert asyncio.run(answer(allowed_media_domains=[host])).outputs == expected.outputs
    with pytest.raises(InvalidRequestError, match="allowed_media_domains"):
        asyncio.run(answer())
    with LLM.connect(core.address) as llm, pytest.raises(InvalidRequestError, match="allowed_"):
        llm.chat(messages)


def test_a_placeholder_in_a_text_needs_an_image(core, seeing):
    chat = seeing.chat(messages=[{"role": "user", "content": "<image>What?"}], max_tokens=1)
    assert chat.status == 200  # in a message it is text
    reply = seeing.complete(prompt="<image>What?")
    assert reply.status == 400
    assert "<image> and comes with no image" in reply.error["message"]
    with LLM.connect(core.address) as llm:
        with pytest.raises(InvalidRequestError, match="comes with no image"):
            llm.generate({"prompt": "<image>What?", "multi_modal_data": {"image": []}})
        [output] = llm.generate(llm.get_tokenizer().encode("<image>"), PARAMS, use_tqdm=False)
    assert output.outputs[0].finish_reason == "length"


def test_the_server_takes_data_urls_and_listed_hosts(seeing, host, expected):
    for url in data_url(IMAGE), f"http://{host}/a.png":
        reply = seeing.chat(messages=about(url), **BODY).json
        assert reply["choices"][0]["token_ids"] == expected.outputs[0].token_ids
        assert reply["prompt_token_ids"] == expected.prompt_token_ids
        counted = seeing.post("/tokenize", {"messages": about(url)}).json
        assert counted["tokens"] == expected.prompt_token_ids
    chunks = seeing.sdk.chat.completions.create(
        model=seeing.model, messages=about(url), temperature=0, max_tokens=8, stream=True
    )
    assert "".join(each.choices[0].delta.content for each in chunks) == expected.outputs[0].text
    whole = seeing.chat(
        messages=about(url), mm_processor_kwargs={"do_image_splitting": False}, **BODY
    )
    assert whole.json["usage"]["prompt_tokens"] < len(expected.prompt_token_ids)


def test_tools_are_spelled_out_around_an_image(seeing):
    tools = [{"type": "function", "function": {"name": "look"}}]
    result = about(data_url(IMAGE))[0] | {"role": "tool"}
    body = {"messages": [*about(data_url(IMAGE)), result], "tools": tools}
    tokens = seeing.post("/tokenize", body).json["tokens"]
    text = seeing.post("/detokenize", {"tokens": tokens}).json["prompt"]
    marks = ['"look"', "<image>", "What?", "<tool_response>", "<image>", "What?\n</tool_response>"]
    for mark in marks:
        _, found, text = text.partition(mark)
        assert found


def test_an_image_that_cannot_be_had_is_the_fault_of_the_messages(seeing, host, tmp_path):
    IMAGE.save(path := tmp_path / "a.png")
    unlisted = f"http://{host.replace('127.0.0.1', 'localhost')}/a.png"
    for url in (
        unlisted,
        f"http://{host}/b.png",
        str(path),
        path.as_uri(),
        "data:image/png;base64,AA",
        1,
    ):
        reply = seeing.chat(messages=about(url))
        assert (reply.status, reply.error["param"]) == (400, "messages")


def test_a_batch_file_has_images(core, host, expected):
    body = BODY | {"messages": about(f"http://{host}/a.png")}
    line = json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body})
    command = [COMMAND, "batch", "-i", "/dev/stdin", "-o", "/dev/stdout", "--connect", core.address]
    done = subprocess.run(
        [*command, "--allowed-media-domains", host], input=line, capture_output=True, text=True
    )
    [choice] = json.loads(done.stdout)["response"]["body"]["choices"]
    assert choice["token_ids"] == expected.outputs[0].token_ids


def test_a_message_may_have_images_and_so_may_a_tools_result(seeing, host, expected):
    def answer(messages):
        fields = {"model": seeing.model, "messages": messages}
        greedy = {"max_tokens": 8, "extra_body": {"temperature": 0}}
        text = seeing.anthropic.messages.create(**fields, **greedy).content[0].text
        return text, seeing.anthropic.messages.count_tokens(**fields).input_tokens

    def inline(image):
        return {"type": "base64", "media_type": "image/png", "data": data_url(image).split(",")[1]}

    def returned(source):
        call = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
        content = [{"type": "image", "source": source}]
        result = {"type": "tool_result", "tool_use_id": "t", "content": content}
        turns = ("user", "Look."), ("assistant", [call]), ("user", [result])
        return answer([{"role": role, "content": content} for role, content in turns])

    fetched = {"type": "url", "url": f"http://{host}/a.png"}
    for source in (inline(IMAGE), fetched):
        content = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
        text, length = answer([{"role": "user", "content": content}])
        assert (text, length) == (expected.outputs[0].text, len(expected.prompt_token_ids))
    assert returned(inline(IMAGE)) == returned(fetched) != returned(inline(random_image(seed=1)))
