"""Tokens to text, against the tokenizer's own decoding of the whole sequence."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_core import EngineCoreRequest, SamplingParams
from engine_core.frontend.pipeline.detokenizer import StopStrings
from engine_core.frontend.pipeline.request_state import Completion
from engine_core.frontend.pipeline.tokenizer import load_tokenizer
from engine_core.proto.messages import EngineCoreOutput, TokenLogprobs
from tests.tiny_tokenizers import (
    BOS,
    EOS,
    WORDS,
    byte_level,
    sentencepiece,
    tokenizer_files,
)

BYTES = load_tokenizer(tokenizer_files(byte_level()))
PIECES = load_tokenizer(tokenizer_files(sentencepiece()))
TEXT = st.lists(st.sampled_from([*WORDS, " ", " ", "é", "€", "😀", "\n", "\ufffd"])).map("".join)


def ids(text):
    return BYTES.encode(text, add_special_tokens=False)


def stream(tokens, tokenizer=BYTES, prompt=(BOS,), group=1, finish="length", **params):
    """The deltas that a reader sees when the core sends `group` tokens at a time."""
    request = EngineCoreRequest("r", list(prompt), SamplingParams(max_tokens=None, **params))
    completion, deltas = Completion(0, request, tokenizer), []
    for start in range(0, len(tokens), group):
        new = tokens[start : start + group]
        scores = [TokenLogprobs(-1.0, 1, [], [])] * len(new)
        last = start + group >= len(tokens)
        completion.update(EngineCoreOutput(0, start, new, scores, finish if last else None))
        deltas.append(completion.take(delta=True))
        if completion.finish_reason:
            break
    return deltas


def texts(*args, **params):
    return [delta.text for delta in stream(*args, **params)]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte level", "sentencepiece"])
@pytest.mark.parametrize("skip", [True, False])
@given(text=TEXT, data=st.data())
def test_prompt_plus_output_is_the_decoding_of_all_ids(tokenizer, skip, text, data):
    tokens = tokenizer.encode(text)
    whole = tokenizer.decode(tokens, skip)
    cuts = [
        at
        for at in range(1, len(tokens) + 1)
        if whole.startswith(tokenizer.decode(tokens[:at], skip))
    ]
    cuts = [at for at in cuts if not tokenizer.decode(tokens[:at]).endswith("\ufffd")]
    at = data.draw(st.sampled_from(cuts))
    output = texts(tokens[at:], tokenizer, tokens[:at], skip_special_tokens=skip)
    assert tokenizer.decode(tokens[:at], skip) + "".join(output) == whole


@given(st.lists(st.integers(0, 511)))
def test_any_ids_decode_as_the_tokenizer_would(tokens):
    assert "".join(texts(tokens)) == BYTES.decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte level", "sentencepiece"])
def test_characters_split_over_tokens(tokenizer):
    *prompt, a, b, c = tokenizer.encode("x€")
    [x] = prompt[-1:]
    assert [tokenizer.token_bytes(each) for each in (a, b, c)] == [b"\xe2", b"\x82", b"\xac"]
    assert texts([a, b, c], tokenizer, prompt) == ["", "", "€"]
    assert texts([c, x], tokenizer, prompt) == ["\ufffd", "x"]
    assert texts([x, a, b], tokenizer, prompt) == ["x", "", "\ufffd"]
    # A prompt that ends inside a character:
    assert texts([c, x], tokenizer, [*prompt, a, b]) == ["€", "x"]
    assert texts([x], tokenizer, [*prompt, a, b]) == ["x"]


def test_an_id_that_the_tokenizer_lacks_decodes_to_nothing():
    assert texts([*ids("a"), 511, *ids("b")]) == ["a", "", "b"]


def test_a_stop_token_has_no_text_unless_asked_for():
    tokens = ids(" the cat")
    assert texts(tokens, finish="stop") == [" the", ""]
    assert texts(tokens, finish="stop", include_stop_str_in_output=True) == [" the", " cat"]
    assert texts([EOS], skip_special_tokens=False) == ["</s>"]


@pytest.mark.parametrize("group", [1, 2, 5])
def test_a_stop_string_across_three_tokens_cuts_everything_at_the_last(group):
    tokens = ids(" the cat sat on mat")
    deltas = stream(tokens, group=group, stop="t sat o", logprobs=0)
    assert "".join(delta.text for delta in deltas) == " the ca"
    assert [token for delta in deltas for token in delta.token_ids] == tokens[:4]
    assert sum(len(delta.logprobs) for delta in deltas) == 4
    last = deltas[-1]
    assert (last.finish_reason, last.stop_reason, last.cumulative_logprob) == (
        "stop",
        "t sat o",
        -4,
    )


def test_only_what_could_begin_a_stop_string_is_held_and_then_flushed():
    assert texts(ids(" the cat the cat"), stop="at sat") == [" the", " c", "at the", " cat"]


def test_the_stop_string_that_completes_first_wins():
    [delta] = stream(ids(" hello"), stop=["hello", "el"])
    assert (delta.text, delta.stop_reason) == (" h", "el")


def test_a_stop_string_counts_only_after_min_tokens():
    assert "".join(texts(ids(" cat on cat on"), stop="cat", min_tokens=1)) == " cat on "


@given(
    pieces=st.lists(st.text("ab", max_size=4)),
    stops=st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_streamed_stops_equal_a_search_of_the_whole_text(pieces, stops, include):
    expected = whole = "".join(pieces)
    for end in range(len(whole) + 1):
        if found := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if include else end - max(map(len, found))]
            break
    watcher, shown = StopStrings(stops, include), ""
    for piece in pieces:
        text, stop = watcher.push(piece, armed=True)
        shown += text
        if stop:
            break
    assert shown + watcher.flush() == expected


def test_padding_and_truncation_stored_in_a_tokenizer_are_off():
    stored = byte_level()
    stored.enable_truncation(4)
    stored.enable_padding(length=50)
    assert load_tokenizer(tokenizer_files(stored)).encode("abcdefgh") == BYTES.encode("abcdefgh")
