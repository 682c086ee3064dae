import json
import random
from itertools import pairwise

import pytest

from engine_core.frontend.api.responses.custom_input import CustomInputReader


def pieces_of(arguments, cuts):
    reader = CustomInputReader()
    edges = [0, *sorted(cuts), len(arguments)]
    read = [reader.read(arguments[a:b]) for a, b in pairwise(edges)]
    return read, reader.finish()


def test_the_input_is_what_a_json_parser_finds_however_the_arguments_are_cut():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices('ab"\\/\n\t\0u é😀{}', k=rng.randint(0, 20)))
        style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 2])}
        arguments = json.dumps({"input": text}, **style)
        cuts = rng.sample(range(len(arguments)), rng.randint(0, len(arguments)))
        read, rest = pieces_of(arguments, cuts)
        assert ("".join(read), rest) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"input": "cut sh', "cut sh"),
        ('{"input": "a\nb"}', "a\nb"),
        (r'{"input": "\ud83d and \ud83d\n \ude00"}', "\ufffd and \ufffd\n \ufffd"),
        (r'{"input": "\d+ \user"}', r"\d+ \user"),
        ('{"why": 1, "input": "late"}', "late"),
        ('{"input": [1]}', "[1]"),
        ('{"patch": "p"}', '{"patch": "p"}'),
    ],
)
def test_arguments_that_no_grammar_held_lose_nothing(arguments, text):
    for cuts in ([], range(len(arguments))):
        read, rest = pieces_of(arguments, cuts)
        assert "".join(read) + rest == text
