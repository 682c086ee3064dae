import pytest

from engine_core import LLM, SamplingParams
from tests.frontend.http.servers import say
from tests.tiny_tokenizers import BOS, EOS, SAY, byte_level

TOKENIZER = byte_level()

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of completions


@pytest.fixture(scope="module")
def llm(tiny_core):
    with LLM.connect(tiny_core.address) as llm:
        yield llm


def joined(events):
    """A stream's choices, put together as an unstreamed answer has them."""
    choices = {}
    for piece in (choice for event in events for choice in event["choices"]):
        whole = choices.setdefault(piece["index"], piece)
        if whole is not piece:
            assert whole["finish_reason"] is None
            for name in piece.keys() & {"text", "token_ids"}:
                whole[name] += piece[name]
            for name, values in (piece["logprobs"] or {}).items():
                whole["logprobs"][name] += values
            whole |= {name: piece[name] for name in ("finish_reason", "stop_reason")}
    return [choices[index] for index in sorted(choices)]


def streamed_equals_unstreamed(server, **body):
    body |= {"return_token_ids": True, "seed": 3}
    whole = server.complete(**body).json
    events = server.complete(**body, stream=True, stream_options={"include_usage": True}).events
    assert joined(events) == whole["choices"]
    assert events[-1]["choices"] == []
    for name in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert events[-1]["usage"][name] == whole["usage"][name]
    return whole


def test_the_sdk_reads_a_completion(server):
    answer = server.sdk.completions.create(model="fake", prompt=say(" the cat"))
    [choice] = answer.choices
    assert (answer.object, answer.model) == ("text_completion", "fake")
    assert (choice.text, choice.finish_reason, choice.index) == (" the cat", "stop", 0)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 3, 8)


def test_the_sdk_reads_a_stream(server):
    chunks = list(server.sdk.completions.create(model="fake", prompt=say("añb"), stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == "añb"
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert all(chunk.usage is None for chunk in chunks)


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": 0.7, "top_p": 0.8, "top_k": 40, "min_p": 0.01, "seed": 2**63 - 1},
        {"presence_penalty": 1.5, "frequency_penalty": -1, "repetition_penalty": 1.3, "n": 3},
        {"logit_bias": {40: 6.0, 41: -100}, "bad_words": ["the"], "top_k": 0},
        {"allowed_token_ids": [EOS, 50, 51], "min_tokens": 5, "skip_special_tokens": False},
        {"allowed_token_ids": [EOS, 50], "ignore_eos": True},
        {"allowed_token_ids": [50, 51], "stop_token_ids": [51], "include_stop_str_in_output": True},
    ],
)
def test_each_sampling_parameter_does_what_it_does_in_python(tiny_server, llm, params):
    params = {"seed": 1, "max_tokens": 12} | params
    [expected] = llm.generate("hello", SamplingParams(**params), use_tqdm=False)
    choices = tiny_server.complete(prompt="hello", return_token_ids=True, **params).json["choices"]
    assert [(each["text"], each["token_ids"], each["finish_reason"]) for each in choices] == [
        (each.text, each.token_ids, each.finish_reason) for each in expected.outputs
    ]


@pytest.mark.parametrize("extreme", [{"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 0}])
def test_a_vanishing_temperature_or_top_p_is_greedy(tiny_server, extreme):
    greedy = tiny_server.complete(prompt="hello", temperature=0).json["choices"]
    assert tiny_server.complete(prompt="hello", **extreme).json["choices"] == greedy


def test_a_huge_top_k_is_no_limit(tiny_server):
    unlimited = tiny_server.complete(prompt="hello", seed=1).json["choices"]
    assert tiny_server.complete(prompt="hello", seed=1, top_k=2**31).json["choices"] == unlimited


def test_choices_are_numbered_prompt_by_prompt(server):
    prompts = [say("a"), say("b"), say("c")]
    answer = streamed_equals_unstreamed(server, prompt=prompts, n=2)
    assert [(each["index"], each["text"]) for each in answer["choices"]] == list(
        enumerate("aabbcc")
    )
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (12, 12)


def test_token_prompts_get_no_bos_and_text_gets_one_unless_asked(server):
    def seen(**body):
        choices = server.complete(return_token_ids=True, **body).json["choices"]
        return [choice["prompt_token_ids"] for choice in choices]

    letter = TOKENIZER.token_to_id("a")
    assert seen(prompt=[7, 8]) == [[7, 8]]
    assert seen(prompt=[[7, 8], [9]]) == [[7, 8], [9]]
    assert seen(prompt="a") == [[BOS, letter]]
    assert seen(prompt="a", add_special_tokens=False) == [[letter]]


def test_nulls_mean_unset(server):
    names = ["model", "max_tokens", "n", "stream", "stop", "echo", "logprobs", "suffix", "best_of"]
    answer = server.complete(prompt="a", **dict.fromkeys(names)).json
    assert answer["usage"]["completion_tokens"] == 16


def test_usage_counts_cached_tokens_within_one_salt(server):
    def cached(salt):
        usage = server.complete(prompt=list(range(100, 140)), cache_salt=salt).json["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("one"), cached("one"), cached("two")] == [0, 32, 0]


def test_continuous_usage_is_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "<|pause|>", "max_tokens": 6, "return_token_ids": True}
    *chunks, last = server.complete(**body, stream=True, stream_options=options).events
    count = 0
    for chunk in chunks:
        count += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == count
    assert last["usage"]["completion_tokens"] == count == 6


def test_echo_scores_the_prompt_as_lm_eval_expects(tiny_server, llm):
    prompts = [[BOS, 60, 61, 62, 63], [70]]
    params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=1, logprobs=1)
    answer = tiny_server.complete(
        prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0
    )
    outputs = llm.generate(prompts, params, use_tqdm=False)
    for choice, output in zip(answer.json["choices"], outputs, strict=True):
        positions = output.prompt_logprobs[1:] + output.outputs[0].logprobs
        scores = choice["logprobs"]
        own = [next(iter(position.values())).logprob for position in positions]
        best = [max(entry.logprob for entry in position.values()) for position in positions]
        assert scores["token_logprobs"] == [None, *own]
        assert [top and max(top.values()) for top in scores["top_logprobs"]] == [None, *best]


def test_echo_with_no_new_tokens_only_scores(server):
    answer = streamed_equals_unstreamed(
        server, prompt="é the cat", echo=True, logprobs=0, max_tokens=0
    )
    [choice] = answer["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("é the cat", "length")
    assert choice["logprobs"]["tokens"] == ["<s>", r"bytes:\xc3", r"bytes:\xa9", " the", " cat"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 0, 1, 5]
    assert answer["usage"]["completion_tokens"] == 0


def test_a_generated_eos_keeps_its_logprob(server):
    [choice] = server.complete(prompt=[SAY, SAY], echo=True, logprobs=1).json["choices"]
    assert choice["logprobs"]["tokens"] == ["<|say|>", "<|say|>", "</s>"]


def test_every_sample_echoes_its_prompt_once_and_offsets_point_into_the_text(server):
    prompt = say(" the cat sat")
    answer = streamed_equals_unstreamed(server, prompt=prompt, n=3, echo=True, logprobs=2)
    for choice in answer["choices"]:
        assert choice["text"] == prompt + " the cat sat"
        scores = choice["logprobs"]
        for token, offset in list(zip(scores["tokens"], scores["text_offset"], strict=True))[1:-1]:
            assert choice["text"].startswith(token, offset)


def test_prompt_logprobs_come_by_token_id_and_are_the_same_over_a_cache_hit(tiny_server):
    body = {"prompt": list(range(30, 70)), "prompt_logprobs": 0, "max_tokens": 1}
    cold, warm = (tiny_server.complete(**body).json["choices"][0] for _ in range(2))
    assert cold["prompt_logprobs"] == warm["prompt_logprobs"]
    assert [each and list(each) for each in cold["prompt_logprobs"][:3]] == [None, ["31"], ["32"]]


def test_tokens_can_be_spelt_as_ids(server):
    body = {"prompt": [SAY, 9, SAY], "logprobs": 0, "return_tokens_as_token_ids": True}
    [choice] = server.complete(**body).json["choices"]
    assert choice["logprobs"]["tokens"] == ["token_id:9", f"token_id:{EOS}"]


@pytest.mark.parametrize(
    ("said", "params", "text", "count"),
    [
        ("日本🙂", {}, "日本🙂", 11),
        (" the cat sat on", {"stop": "e cat s"}, " th", 3),
        (" the cat", {"stop": " cat sat"}, " the cat", 3),
        (" hello world", {"stop": ["hello world", "lo w", "1", "2", "3"]}, " hel", 2),
        (" stop here stop on", {"stop": "stop", "min_tokens": 2}, " stop here ", 3),
    ],
)
def test_text_is_whole_and_cut_alike_streamed_or_not(server, said, params, text, count):
    answer = streamed_equals_unstreamed(server, prompt="<|pause|>" + say(said), **params)
    assert answer["choices"][0]["text"] == text
    assert answer["usage"]["completion_tokens"] == count


def test_odd_bytes_and_unknown_ids_still_make_text(server):
    lead, trail = TOKENIZER.encode("é", add_special_tokens=False).ids
    letter = TOKENIZER.token_to_id("a")

    def text(*prompt, **body):
        return streamed_equals_unstreamed(server, prompt=prompt, **body)["choices"][0]["text"]

    assert text(SAY, trail, letter, lead, SAY, letter) == "\ufffda\ufffd"
    assert text(SAY, 511, letter, SAY) == "a"
    assert text(SAY, trail, letter, SAY, lead) == "éa"


def test_the_tokenizer_routes_agree_with_the_tokenizer(server):
    ids = TOKENIZER.encode("hello é").ids
    assert server.post("/tokenize", {"prompt": "hello é"}).json == {
        "tokens": ids,
        "count": len(ids),
        "max_model_len": 4096,
    }
    bare = server.post("/tokenize", {"prompt": "hello é", "add_special_tokens": False})
    assert bare.json["tokens"] == ids[1:]
    assert server.post("/detokenize", {"tokens": ids}).json == {"prompt": "<s>hello é"}
    info = server.get("/tokenizer_info").json
    assert (info["bos_token"], info["eos_token"], info["pad_token"]) == ("<s>", "</s>", None)
    assert "add_generation_prompt" in info["chat_template"]


def test_models_lists_the_served_name_and_where_it_came_from(tiny_server, tiny_model):
    [model] = tiny_server.sdk.models.list()
    assert (model.id, model.object, model.root) == ("tiny", "model", str(tiny_model))
    assert model.max_model_len > 0
    assert tiny_server.sdk.models.retrieve("tiny") == model
    assert tiny_server.get("/v1/models/an/other").status == 404
