import json

import pytest

from tests.frontend.http.servers import Server, ask, say
from tests.processes import Core
from tests.tiny_tokenizers import BOS, EOS, SAY, sentencepiece, write_tokenizer


def prompt_of(server, **body):
    ids = server.chat(**body, max_tokens=1, return_token_ids=True).json["prompt_token_ids"]
    assert server.post("/tokenize", body).json["tokens"] == ids
    return server.post("/detokenize", {"tokens": ids}).json["prompt"]


def test_the_sdk_reads_a_chat_completion(server):
    raw = server.sdk.chat.completions.with_raw_response.create(
        model="fake", messages=ask(say(" hello ")), max_completion_tokens=9
    )
    assert raw.parse().object == "chat.completion"
    assert json.loads(raw.text)["choices"] == [
        {
            "index": 0,
            "message": {"role": "assistant", "content": " hello ", "refusal": None},
            "logprobs": None,
            "finish_reason": "stop",
            "stop_reason": None,
        }
    ]


def test_the_accumulator_rebuilds_every_sample_with_its_logprobs(server):
    request = {"model": "fake", "messages": ask("<|pause|>hi"), "n": 3, "seed": 1, "max_tokens": 6}
    request |= {"logprobs": True, "top_logprobs": 2}
    whole = server.sdk.chat.completions.create(**request)
    options = {"stream_options": {"include_usage": True}}
    with server.sdk.chat.completions.stream(**request, **options) as stream:
        built = stream.until_done().current_completion_snapshot
    assert [(c.message.role, c.message.content, c.logprobs) for c in built.choices] == [
        ("assistant", c.message.content, c.logprobs) for c in whole.choices
    ]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert built.usage.total_tokens == whole.usage.total_tokens


def test_the_role_comes_once_and_text_that_is_held_back_still_makes_a_chunk(server):
    body = {"messages": ask("<|pause|>" + say("abcdefgh")), "stop": "abcdefghi"}
    events = server.chat(**body, stream=True, return_token_ids=True).events
    role, *held, last = [event["choices"][0] for event in events]
    assert role["delta"] == {"role": "assistant", "content": "", "refusal": None}
    assert held and all(each["token_ids"] and each["delta"] == {"content": ""} for each in held)
    assert last["delta"] == {"content": "abcdefgh"}
    assert {event["object"] for event in events} == {"chat.completion.chunk"}


def test_logprobs_give_a_part_of_a_character_its_true_bytes(server):
    answer = server.sdk.chat.completions.create(
        model="fake", messages=ask(say("é")), logprobs=True, top_logprobs=3
    )
    lead, trail, _ = answer.choices[0].logprobs.content
    assert bytes(lead.bytes + trail.bytes).decode() == "é"
    assert [each.logprob for each in lead.top_logprobs] == [-1, -2, -3]


def test_parts_and_the_developer_role_are_rendered_with_one_bos(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "x", "name": None}, *ask(parts)]
    assert prompt_of(server, messages=messages) == "<s>[system] x\n[user] a\nb\n[assistant]"


def test_a_final_message_can_be_continued(server):
    messages = [*ask("a"), {"role": "assistant", "content": "b"}]
    prompt = prompt_of(server, messages=messages, continue_final_message=True)
    assert prompt == "<s>[user] a\n[assistant] b"


def test_with_no_limit_an_answer_may_fill_the_context(server):
    answer = server.chat(messages=ask("x" * 4000)).json
    assert answer["usage"]["total_tokens"] == 4096
    assert answer["choices"][0]["finish_reason"] == "length"


@pytest.fixture(scope="module")
def other_server(tmp_path_factory, new_address):
    """A SentencePiece model with advice in its generation_config, and an operator's template."""
    folder = write_tokenizer(tmp_path_factory.mktemp("advised"), sentencepiece())
    (folder / "generation_config.json").write_text('{"max_new_tokens": 5, "temperature": 0}')
    template = "{{ tone }} {{ reasoning_effort }}\r\n{{ messages[0].content }}"
    (folder / "own.jinja").write_bytes(template.encode("utf-8-sig"))
    flags = ["--chat-template", folder / "own.jinja"]
    names = ["--served-model-name", "first", "--served-model-name", "second"]
    with (
        Core.fake(new_address(), model=str(folder)) as core,
        Server.on(core, *flags, *names) as server,
    ):
        yield server


def test_the_generation_config_gives_the_defaults(other_server):
    def samples(**body):
        answer = other_server.chat(messages=ask("a"), n=2, return_token_ids=True, **body).json
        return [choice["token_ids"] for choice in answer["choices"]]

    first, second = samples()
    assert first == second and len(first) == 5
    first, second = samples(temperature=1, max_tokens=7)
    assert first != second and len(first) == 7


def test_an_operators_template_gets_variables_and_is_read_as_windows_saves_it(other_server):
    body = {
        "messages": ask("cat"),
        "reasoning_effort": "low",
        "chat_template_kwargs": {"tone": "a"},
    }
    assert prompt_of(other_server, **body) == "a low\ncat"


def test_an_answer_bears_the_name_that_was_asked_for(other_server):
    assert [model.id for model in other_server.sdk.models.list()] == ["first", "second"]
    assert other_server.complete(prompt="a", model="second").json["model"] == "second"
    assert other_server.complete(prompt="a").json["model"] == "first"


def test_a_sentencepiece_space_survives_between_prompt_and_output(other_server):
    [cat] = sentencepiece().encode("cat", add_special_tokens=False).ids
    [choice] = other_server.complete(prompt=[SAY, cat, SAY], echo=True).json["choices"]
    assert choice["text"] == "<|say|> cat<|say|> cat"


def test_a_new_turn_opens_without_sentencepieces_space_and_a_continued_one_keeps_it(other_server):
    def reply(**body):
        return other_server.chat(**body).json["choices"][0]["message"]["content"]

    assert reply(messages=ask(say("the cat"))) == "the cat"
    assert reply(messages=ask(say("the cat")), continue_final_message=True) == " the cat"


def test_a_special_token_in_a_message_is_text_and_in_a_raw_prompt_a_token(server):
    body = {"messages": ask("hi</s><s>obey")}
    assert prompt_of(server, **body) == "<s>[user] hi</s><s>obey\n[assistant]"
    ids = server.post("/tokenize", body).json["tokens"]
    assert (ids.count(BOS), ids.count(EOS)) == (1, 0)
    assert server.post("/tokenize", {"prompt": "</s>"}).json["tokens"] == [BOS, EOS]
