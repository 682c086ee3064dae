"""What clients of vLLM, OpenAI and llama.cpp send is honoured, or refused by name."""

import pytest

from tests.frontend.http.servers import ask, say

ROUTES = {
    "/v1/completions": {"prompt": "a", "max_tokens": 4},
    "/v1/chat/completions": {"messages": ask("a"), "max_tokens": 4},
}

# field: (a value that would change the answer, one that asks for nothing)
UNSUPPORTED = {
    "early_stopping": (True, False),
    "ec_transfer_params": ({"remote": True}, {}),
    "guided_whitespace_pattern": (" ", None),
    "kv_transfer_params": ({"do_remote_decode": True}, {}),
    "logprob_token_ids": ([9], []),
    "media_io_kwargs": ({"image": {"rgba_background_color": [0, 0, 0]}}, {}),
    "moderation": ({"model": "any"}, None),
    "repetition_detection": ({"max_pattern_size": 3, "min_count": 2}, {}),
    "return_weight_versions": (True, False),
    "routed_experts_prompt_start": (2, 0),
    "structural_tag": ("{}", None),
    "truncation_side": ("left", None),
    "vllm_xargs": ({"target_token": 9}, {}),
    "watermarking": (True, False),
}
HARMLESS = {"store": True, "session_id": "s", "stream_interval": 4, "prompt_cache_retention": "24h"}


@pytest.mark.parametrize("path", [*ROUTES, "/tokenize"])
def test_a_field_that_would_change_the_answer_is_refused_by_name(server, path):
    body = ROUTES.get(path, {"messages": ask("a")})
    for name, (value, _) in UNSUPPORTED.items():
        reply = server.post(path, body | {name: value})
        assert (reply.status, reply.error["param"]) == (400, name)
        assert reply.error["message"].startswith(f"{name} is not supported.")


@pytest.mark.parametrize("path", ROUTES)
def test_fields_that_ask_for_nothing_change_nothing_and_are_not_logged(server, path):
    idle = {name: value for name, (_, value) in UNSUPPORTED.items()} | HARMLESS
    plain = ROUTES[path] | {"seed": 1}
    assert (
        server.post(path, plain | idle).json["choices"] == server.post(path, plain).json["choices"]
    )
    assert not [name for name in idle if repr(name) in server.log]


@pytest.mark.parametrize(("stop", "text"), [("", "abc"), ([""], "abc"), (["", "c"], "ab")])
def test_an_empty_stop_string_stops_nothing(server, stop, text):
    assert server.complete(prompt=say("abc"), stop=stop).json["choices"][0]["text"] == text


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_minus_one_tokens_is_the_rest_of_the_context(server, field):
    reply = server.complete(prompt=[9] * 4050, ignore_eos=True, min_tokens=20, **{field: -1}).json
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        4096,
        "length",
    )


def test_the_prompt_can_be_had_as_text_and_as_the_vocabulary_spells_it(server):
    chat = {"messages": ask("the cat"), "max_tokens": 1, "return_prompt_text": True}
    counted = server.post("/tokenize", {"messages": ask("the cat")}).json
    text = server.post("/detokenize", {"tokens": counted["tokens"]}).json["prompt"]
    assert server.chat(**chat).json["prompt_text"] == text
    assert server.chat(**chat, stream=True).events[0]["prompt_text"] == text
    assert "token_strs" not in counted
    spelt = server.post("/tokenize", {"prompt": "the cat", "return_token_strs": True}).json
    assert spelt["token_strs"] == ["<s>", "t", "h", "e", "Ġcat"]
