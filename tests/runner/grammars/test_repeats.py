import pytest

from engine_core.runner.grammars.repeats import Repeats, key_spelling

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
    endings = tuple(each.decode() for each in repeats.endings())
    assert {token for token in TOKENS if token.startswith(endings)} == banned
