"""Schemas as grammars, byte by byte and with no model. The judges are other libraries."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from engine_core.runner.grammars.limits import parser_limits
from engine_core.runner.grammars.trial import Check, find_fault, translate
from engine_core.runner.json_schema.formats import FORMATS
from engine_core.runner.json_schema.terminals import BYTES

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
BIG = 1234567890123456789
ABC = {"type": "object", "properties": {name: {"type": "null"} for name in "abc"}}
CLOSED = ABC | {"additionalProperties": False}

# A walk favours the bytes that end things.
WEIGHTS = [
    {'"': 20, ",": 8, "]": 8, "}": 8, "@": 8}.get(chr(b), 1 / (1 + b // 128 * 99))
    for b in range(256)
]


class Grammar:
    def __init__(self, schema):
        self.text = schema if isinstance(schema, str) else json.dumps(schema)
        grammar = translate("json", self.text)["grammar"]
        self._matcher = LLMatcher(BYTES, grammar, log_level=0, limits=parser_limits())

    def allows(self, text):
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def fault(self, text):
        return find_fault(None, (Check("", self.text), [text]))

    def samples(self, count):
        chance, found = random.Random(0), []
        for _ in range(20 * count):
            matcher, text = self._matcher.deep_copy(), bytearray()
            while len(text) < 600:
                allowed = matcher.compute_logit_bias()
                assert not matcher.is_error(), text
                options = [byte for byte in range(255) if allowed[byte]]
                if allowed[BYTES.eos_token] and (not options or chance.random() < 0.3):
                    found.append(text.decode())
                    break
                text += bytes(chance.choices(options, [WEIGHTS[byte] for byte in options]))
                matcher.consume_token(text[-1])
            if len(found) == count:
                return found
        raise AssertionError("Too few walks came to an end.")


def keys(names):
    return json.dumps(dict.fromkeys(names))


EXACT = [
    ({"const": BIG}, [BIG], [1234567890123456768, BIG + 1]),
    ({"enum": [[-BIG], {"a": 10**30 + 1}]}, [[-BIG], {"a": 10**30 + 1}], [{"a": 10**30}, []]),
    ('{"const": 0.12345678901234567891}', ["0.12345678901234567891"], ["0.12345678901234568"]),
    (
        {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
        ["0.5", "0.500", "0.0001"],
        ["0", "0.0", "-0", "0.51", "0.50000000000000000001"],
    ),
    (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
    (INT64, [-(2**63), 0, 2**63 - 1], [-(2**63) - 1, 2**63, 1.5]),
    ({"type": "integer", "minimum": BIG, "maximum": BIG + 999}, [BIG], [BIG - 1, BIG + 1000]),
    ({"type": "number", "multipleOf": 0.01}, [19.99, 3], [0.001]),
    ({"type": "integer", "multipleOf": 7, "exclusiveMinimum": 7}, [14, 7007], [7, 15]),
    ({"type": "integer", "multipleOf": 1000}, [0, -5000], [500]),
    ({"type": "integer", "multipleOf": 123456789}, [246913578], [1]),
    (CLOSED | {"minProperties": 2}, [keys("ac"), keys("abc")], [keys("b"), '{"a":null,"a":null}']),
    (ABC | {"maxProperties": 2}, [keys("c"), keys("ax")], [keys("abc"), keys("axy")]),
    (ABC | {"dependencies": {"c": ["a"]}}, [keys("ac"), keys("b")], [keys("bc")]),
    (CLOSED | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [keys("bc")], [keys("ab")]),
    (ABC | {"if": {"required": ["a"]}, "then": {"required": ["c"]}}, [keys("b")], [keys("ab")]),
    ({"allOf": [ABC], "unevaluatedProperties": False}, [keys("ab")], [keys("ax")]),
    ({"oneOf": [{"type": "integer"}, {"type": "number", "minimum": 2}]}, [1, 2.5], [2, 1.5]),
    ({"type": "string", "not": {"enum": ["a"]}}, ['"b"', '"aa"'], ['"a"', r'"\u0061"']),
    ({"propertyNames": {"pattern": "^[a-c]$"}}, [keys("ca")], [keys("ad")]),
    ({"patternProperties": {"a": {"minimum": 1}, "b": {"maximum": 1}}}, [{"ab": 1}], [{"ab": 2}]),
    ({"items": {"enum": [1, 2, 3]}, "uniqueItems": True}, [[], [3, 1, 2]], [[1, 2, 1]]),
    ({"contains": {"const": 1}}, [[1], [0, 1, 2]], [[], [0]]),
    ({"items": [{"type": "null"}], "additionalItems": False}, [[], [None]], [[None, None], [1]]),
    ({"type": "array", "items": {"$ref": "#"}, "maxItems": 2**40}, [[[], [[]]]], [[[1]]]),
    ({"$ref": "#x", "$defs": {"a/b": {"$anchor": "x", "const": 1}}}, [1], [2]),
    ({"format": "date"}, ['"2024-02-29"', '"2000-02-29"'], ['"2023-02-29"', '"1900-02-29"']),
    ({"type": "string", "format": "path", "description": None}, ['"any"'], [1]),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), EXACT, ids=[str(e[0])[:70] for e in EXACT])
def test_the_grammar_and_the_validator_each_tell_valid_from_invalid(schema, valid, invalid):
    grammar = Grammar(schema)
    for value in [*valid, *invalid]:
        text, expected = value if isinstance(value, str) else json.dumps(value), value in valid
        assert (grammar.allows(text), not grammar.fault(text)) == (expected, expected), text


def test_a_number_stays_off_an_exclusive_bound_when_it_is_read_as_a_double():
    grammar = Grammar({"type": "number", "exclusiveMaximum": 1})
    assert grammar.allows("0.9999999999999999") and not grammar.allows("0.99999999999999999")


DECIMALS = st.decimals(-1200, 1200, places=2) | st.integers(-(10**25), 10**25).map(decimal.Decimal)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    DECIMALS,
    st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]),
    DECIMALS,
)
def test_a_bound_holds_at_and_around_itself(bound, keyword, other):
    kind = "integer" if abs(bound) > 1200 else "number"
    grammar = Grammar(f'{{"type": "{kind}", "{keyword}": {bound}}}')
    gaps = [1, 10] if kind == "integer" else [decimal.Decimal("0.001"), decimal.Decimal("0.1"), 1]
    near = [bound + gap * sign for gap in gaps for sign in (-1, 0, 1)]
    for value in [*near, int(other), 0 - bound, bound * 10]:
        beyond = value > bound if "inimum" in keyword else value < bound
        expected = beyond or (value == bound and "exclusive" not in keyword)
        assert grammar.allows(str(value + 0)) == expected, value


VALUES = [None, True, 0, 1, 2, 1.5, "", "a", "ab", [], [1], ["a", 1], {}]
VALUES += [{"a": 1}, {"b": "a"}, {"a": "a", "b": 2}, {"c": None}]
NAMES = st.sampled_from("ab")
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
PLAIN = {
    "type": TYPES | st.lists(TYPES, min_size=2, max_size=3, unique=True),
    "enum": st.lists(st.sampled_from(VALUES), min_size=1, max_size=4),
    "required": st.lists(NAMES, unique=True),
    "pattern": st.sampled_from(["^a", "b$", "^[ab]?$"]),
    "dependentRequired": st.just({"a": ["b"]}),
    **dict.fromkeys(["minimum", "exclusiveMaximum", "minLength", "maxItems"], st.integers(0, 2)),
    **dict.fromkeys(["minProperties", "maxProperties", "minItems"], st.integers(0, 2)),
}


def some_of(keywords):
    pairs = st.one_of([st.tuples(st.just(name), value) for name, value in keywords.items()])
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


def around(inner):
    several = st.lists(inner, min_size=2, max_size=3)
    return some_of(
        {"type": TYPES, "properties": st.dictionaries(NAMES, inner, min_size=1)}
        | dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several)
        | dict.fromkeys(["not", "if", "then", "else", "items", "additionalProperties"], inner)
    )


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.recursive(some_of(PLAIN), around, max_leaves=5))
@pytest.mark.slow
def test_the_logic_of_any_small_schema_is_kept(schema):
    judge = jsonschema.Draft202012Validator(schema)
    try:
        grammar = Grammar(schema)
    except ValueError as error:
        assert "allows no value" in str(error) and not any(map(judge.is_valid, VALUES))
        return
    for value in VALUES:
        spellings = [value, dict(reversed(value.items()))] if isinstance(value, dict) else [value]
        allowed = any(grammar.allows(json.dumps(each)) for each in spellings)
        assert allowed == judge.is_valid(value) == (not grammar.fault(json.dumps(value))), value


TEXTS = [
    "",
    "a",
    "A",
    "ab",
    "a\n",
    "a.b",
    "a..b",
    ".a",
    "b a",
    "7",
    "\u0667",
    'a"',
    "a\\",
    "é",
    "-",
    "aa",
]


@pytest.mark.parametrize(
    "pattern",
    [
        *["a", "^a|b$", "(^| )a", r"^\d$", r"^\w+$", r"^[\w-]$", "^.$", '^[^a]*$|"', r"\\", r"\n"],
        *[r"^(?!\.)(?!.*\.\.)[a-z.]+$", "^(?=.*b).{2}$", "(?i)^a$", r"^\x61{2,}?$", r"\u00e9|\-"],
    ],
)
def test_a_pattern_means_what_it_does_in_javascript(pattern):
    matching, others = Grammar({"pattern": pattern}), Grammar({"not": {"pattern": pattern}})
    for text in TEXTS:
        expected = bool(re.search(pattern.replace("$", r"\Z"), text, re.ASCII))
        spelled = json.dumps(text, ensure_ascii=False)
        assert matching.allows(spelled) == expected == (not matching.fault(spelled)), text
        assert others.allows(spelled) != expected, text


@pytest.mark.parametrize(
    ("schema", "text", "fault"),
    [
        ({"pattern": r"^(.)\1$"}, '"ab"', "it does not meet `pattern` at #."),
        ({"pattern": r"\bb"}, '"ab"', "it does not meet `pattern` at #."),
        ({"pattern": r"^(a+)+\1$"}, f'"{"a" * 60}b"', "it does not meet `pattern` at #."),
        (
            {
                "properties": {"a": {"$ref": "#/definitions/s"}},
                "definitions": {"s": {"uniqueItems": True}},
            },
            '{"a": [1, 1.0]}',
            "its value at /a does not meet `uniqueItems` at #/definitions/s.",
        ),
        ({"items": {"minProperties": 2}}, '[{"k": 1, "k": 1}]', "has the key /0/k twice."),
    ],
)
def test_what_no_grammar_can_enforce_is_reported_with_its_keyword_and_place(schema, text, fault):
    grammar = Grammar(schema)
    assert grammar.allows(text) and grammar.fault(text).endswith(fault)


def inside(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (inside({"type": "str"}), "`type` at #/properties/a, which must be among null"),
        (inside({"pattern": "("}), "`pattern` at #/properties/a, .* a group is not closed"),
        (inside({"required": True}), "`required` at #/properties/a"),
        (inside({"maxLength": -1}), "`maxLength` at #/properties/a, which must be a count"),
        (inside({"$ref": "#/$defs/b"}), r"`\$ref` at #/properties/a, .* not in the schema"),
        (inside({"$ref": "other.json"}), r"`\$ref` at #/properties/a, .* Nothing is fetched"),
        (inside({"allOf": [{"$ref": "#/properties/a"}]}), "straight back to #/properties/a"),
        (inside({"type": "null", "const": 1}), "no value: .*`type`, `const` at #/properties/a"),
        (inside({"type": "string", "pattern": "^a$", "minLength": 2}), "no value: .*`minLength`"),
        (inside({"$ref": "#"}), "no value"),
        (inside([]), "an object or a boolean at #/properties/a"),
        ('{"const": 1e999999999}', "`const` at #, which has a number of more than 400 digits"),
        ('{"const": NaN}', "is not JSON"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(schema, words):
    with pytest.raises(ValueError, match=words):
        Grammar(schema)


def test_logic_that_would_multiply_without_end_is_left_to_the_validator():
    names = [f"p{index}" for index in range(40)]
    needs = {name: [f"{name}x"] for name in names}
    grammar = Grammar({"type": "object", "dependentRequired": needs})
    assert not grammar.allows(keys(["p0"]))
    assert grammar.allows(keys(["p39"])) and "`dependentRequired`" in grammar.fault(keys(["p39"]))


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_written_as_the_validator_wants_it(name):
    grammar = Grammar({"type": "string", "format": name})
    assert [text for text in grammar.samples(10) if grammar.fault(text)] == []
    assert grammar.fault('"not one"')


@pytest.mark.parametrize(
    ("rule", "text"),
    [({"format": "email"}, "ann@example.com"), ({"pattern": r"^(\S+\s+){0,99}\S+$"}, "a b")],
)
def test_a_rule_stays_affordable_beside_a_long_maximum_length(rule, text):
    grammar = Grammar({"type": "string", "maxLength": 5000} | rule)
    assert grammar.allows(json.dumps(text)) and not grammar.allows('" "')
    assert grammar.samples(3)  # no walk runs out of fuel


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, pydantic.Field(gt=0, lt=2**63)] = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@pytest.mark.parametrize(
    "annotation",
    [
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        Annotated[float, pydantic.Field(gt=0, le=0.5)],
        pydantic.UUID4,
        uuid.UUID,
        pathlib.Path,
        set[str],
        frozenset[Size],
        dict[Size, bool],
        tuple[int, bool | None],
        datetime.datetime,
        datetime.time,
        ipaddress.IPv6Address,
    ],
    ids=lambda each: str(each)[:40],
)
def test_pydantic_reads_whatever_its_schema_allows(annotation):
    adapter = pydantic.TypeAdapter(annotation)
    for text in set(Grammar(adapter.json_schema()).samples(12)):
        adapter.validate_json(text)


def test_an_email_and_a_record_in_the_style_of_zod():
    address = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    email = {"type": "string", "format": "email", "pattern": address}
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": email}
    grammar = Grammar(record)
    assert grammar.allows('{"Ann": "ann.lee@example.com"}')
    assert not grammar.allows('{"Ann": "ann..lee@example.com"}')
    for text in Grammar(email).samples(5):
        assert re.search(address, json.loads(text))
