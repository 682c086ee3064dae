import pytest

from engine_core.runner.repeats import Repeats, Spellings, key_spelling

TOKENS = ['"', '":', 'a"', 'b"', '""', ' ""', ",", "]", "}", "a", '\\"']


@pytest.mark.parametrize(
    ("text", "banned"),
    [
        ('{"a": 1, "a', {'"', '":', '""'}),
        ('{"a": 1, "', {'a"'}),
        ('{"a": 1, "ab', set()),
        ('{"": 1,', {'""', ' ""'}),
        ('{"a": 1, "x": "a', set()),
        ('{"a": {"b": 1, "', {'b"'}),
        ('{"a": {"b": 1}, "', {'a"'}),
        (r'{"x": "\\", "a": "}\",\"b", "', {'a"'}),
        ('{"set": ["a", "b", "', {'a"', 'b"'}),
        ('{"list": ["a", "', set()),
        ('{"set": [12, 12', {",", "]"}),
        ('{"set": [12, 1', set()),
        ('{"set": [{"k": 1}, {"k": 1', {"}"}),
        ('say "hi] {"a": 1}\n{"', set()),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 100])
def test_only_tokens_that_would_finish_a_repeat_are_banned(text, banned, size):
    repeats = Repeats({key_spelling("set")})
    for start in range(0, len(text), size):
        repeats.read(text[start : start + size].encode())
    spellings = Spellings([each.encode() for each in TOKENS])
    assert {TOKENS[i] for each in repeats.endings() for i in spellings.starting(each)} == banned
