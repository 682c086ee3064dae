"""Texts become the library's ids, and no more of them is tokenized than their result needs."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_core import ContextLengthError
from engine_core.frontend.pipeline.prompts import PromptReader
from engine_core.frontend.pipeline.text_encoder import CHARS_AT_ONCE, Text, TextEncoder
from engine_core.frontend.pipeline.tokenizer import Tokenizer
from tests.tiny_tokenizers import WORDS, byte_level, sentencepiece, wordpiece


class Metered(Tokenizer):
    """It notes how many characters each call is given."""

    def __init__(self, backend):
        self.calls = []
        super().__init__(backend)

    def encode(self, text, add_special_tokens=True):
        self.calls.append(len(text))
        return super().encode(text, add_special_tokens)

    def encode_batch(self, texts):
        self.calls.append(sum(map(len, texts)))
        return super().encode_batch(texts)


def assert_as_library(make, texts, most, direction="right"):
    library = make()
    library.no_padding()
    library.enable_truncation(most, direction=direction)
    expected = library.encode(*texts)
    encoder = TextEncoder(Tokenizer(make()), keeps_end=direction == "left")
    [encoded] = encoder.encode_all([Text(*texts, most_tokens=most)])
    assert encoded == (expected.ids, expected.type_ids if len(texts) == 2 else None)


def prose(num_words, seed=0):
    return " ".join(random.Random(seed).choices([*WORDS, "é", "zebra,", "\n"], k=num_words))


@given(st.integers(1, 12), st.integers(0, 12), st.integers(5, 24), st.booleans())
def test_a_pair_is_cut_as_the_library_cuts_it(first, second, most, left):
    texts = " ".join("abcdefghijkl"[:first]), " ".join("mnopqrstuvwx"[:second])
    assert_as_library(wordpiece, texts, most, "left" if left else "right")


@pytest.mark.parametrize("make", [wordpiece, byte_level, sentencepiece])
@pytest.mark.parametrize("words", [(9000,), (9, 9000), (9000, 9), (1500, 9000), (9000, 1500)])
def test_long_texts_are_cut_as_if_they_were_read_whole(make, words):
    for most in 2000, 2001:  # the odd token goes to the longer text
        assert_as_library(make, [prose(count, count) for count in words], most)
    assert_as_library(make, [prose(words[0])], 40)


def test_a_query_is_read_once_and_a_document_only_as_far_as_is_kept():
    tokenizer, query, document = Metered(wordpiece()), prose(14_000), prose(14_000, 1)
    list(TextEncoder(tokenizer).encode_all([Text(query, "the cat", 512)] * 600))
    assert len(query) < sum(tokenizer.calls) < len(query) + 600 * 8
    tokenizer.calls.clear()
    list(
        TextEncoder(tokenizer).encode_all([Text("the cat", document, 512), Text(query, None, 512)])
    )
    assert sum(tokenizer.calls) < len(document) / 2


def test_a_long_list_is_tokenized_a_little_at_a_time():
    tokenizer = Metered(wordpiece())
    encoded = TextEncoder(tokenizer).encode_all([Text(prose(2000, seed)) for seed in range(50)])
    next(encoded)
    assert CHARS_AT_ONCE / 2 < sum(tokenizer.calls) <= CHARS_AT_ONCE + 10


def reader(tokenizer, max_model_len):
    info = SimpleNamespace(max_model_len=max_model_len, supported_tasks=("generate",))
    return PromptReader(info, {}, tokenizer)


def test_a_text_is_refused_as_soon_as_it_is_surely_too_long_unless_it_is_only_counted():
    tokenizer, text = Metered(byte_level()), prose(50_000)
    with pytest.raises(ContextLengthError, match=rf"8192 tokens.* of its {len(text)} characters"):
        reader(tokenizer, 8192).encode(text)
    assert sum(tokenizer.calls) < len(text) / 5
    assert reader(tokenizer, 8192).for_counting().encode(text) == byte_level().encode(text).ids


@pytest.mark.parametrize(
    ("make", "text"),
    [(byte_level, " hello world" * 8000), (wordpiece, "a" * 149 + " " + ("z" * 101 + " ") * 2000)],
    ids=["long tokens", "words too long to spell"],
)
def test_a_text_that_just_fits_is_not_refused(make, text):
    tokenizer = Tokenizer(make())
    ids = tokenizer.encode(text)
    assert reader(tokenizer, len(ids)).encode(text) == ids
