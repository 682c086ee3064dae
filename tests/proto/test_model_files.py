import json

import pytest

from engine_core import ConfigError
from engine_core.proto.model_files import eos_token_ids, read_json, unnamed_special_tokens
from tests.tiny_tokenizers import EOS, tokenizer_files


def test_every_eos_counts_whichever_file_names_it():
    files = tokenizer_files() | {"generation_config.json": b'{"eos_token_id": [7, 8]}'}
    assert eos_token_ids(files) == {7, 8, EOS}
    assert eos_token_ids({"config.json": b'{"eos_token_id": 9}'}) == {9}


@pytest.mark.parametrize(
    ("listed", "expected"),
    [(["<a>", {"content": "<b>", "lstrip": False}], ["<a>", "<b>"]), ({"boi_token": "<c>"}, [])],
)
def test_unnamed_special_tokens_are_read_in_either_form(listed, expected):
    files = {"special_tokens_map.json": json.dumps({"extra_special_tokens": listed}).encode()}
    assert unnamed_special_tokens(files) == expected


def test_a_byte_order_mark_and_crlf_change_nothing():
    saved = "\ufeff" + json.dumps({"a": [1]}, indent=1).replace("\n", "\r\n") + "\r\n\r\n"
    assert read_json({"x.json": saved.encode()}, "x.json") == {"a": [1]}


@pytest.mark.parametrize("content", [b"{", b"[]", "{}".encode("utf-16")])
def test_an_unreadable_file_is_named(content):
    with pytest.raises(ConfigError, match=r"x\.json"):
        read_json({"x.json": content}, "x.json")
