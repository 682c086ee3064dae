"""A model with random weights has no idea of JSON, so only the grammar can make it valid."""

import json
import re

import jsonschema
import pytest

from engine_core import (
    LLM,
    EngineCoreRequest,
    InvalidRequestError,
    LLMEngine,
    RequestFailedError,
    SamplingParams,
)
from engine_core import StructuredOutputsParams as Shape
from tests.processes import Core
from tests.tiny_tokenizers import EOS

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 2, "maxItems": 3},
    },
    "required": ["name", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "é"]}, {"type": "boolean"}]}},
}


@pytest.fixture
def llm(tiny_core):
    with LLM.connect(tiny_core.address) as llm:
        yield llm
        tiny_core.wait_until_idle()


def shaped(shape, **params):
    return SamplingParams(**{"structured_outputs": shape, "max_tokens": 200, "seed": 0} | params)


def texts(llm, shape, **params):
    [output] = llm.generate("hello", shaped(shape, n=8, **params))
    assert {each.finish_reason for each in output.outputs} == {"stop"}
    return [each.text for each in output.outputs]


@pytest.mark.parametrize("schema", [SCHEMA, json.dumps(SCHEMA)], ids=["dict", "text"])
def test_a_json_schema(llm, schema):
    for text in texts(llm, Shape(json=schema)):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_any_json_object(llm):
    closers = dict.fromkeys(llm.get_tokenizer().encode('"}', add_special_tokens=False), 6)
    for text in texts(llm, Shape(json_object=True), logit_bias=closers):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        (Shape(regex=r"[0-9]{3}-[a-c]{2,4}"), r"[0-9]{3}-[a-c]{2,4}"),
        (Shape(choice=["a.b", '"€"']), r'a\.b|"€"'),
        (Shape(grammar='start: "(" start ")" | "x"'), r"\(*x\)*"),
        (Shape(grammar='root ::= "yes" | "no" [!?]'), r"yes|no[!?]"),
    ],
    ids=["regex", "choice", "lark", "gbnf"],
)
def test_the_other_kinds(llm, shape, pattern):
    made = texts(llm, shape)
    assert all(re.fullmatch(pattern, text) for text in made)
    assert len(set(made)) > 1


def test_thousands_of_choices(llm):
    choices = [f"item {index}" for index in range(2100)]
    made = set(texts(llm, Shape(choice=choices)))
    assert len(made) > 1 and made <= set(choices)


def test_a_schema_within_a_lark_grammar_is_exact_too(llm):
    lark = 'start: "%json " %json {"const": 1234567890123456789} // %json is a comment here'
    assert texts(llm, Shape(grammar=lark)) == ["%json 1234567890123456789"] * 8


def test_a_model_is_steered_away_from_repeating_a_key_or_an_item(llm):
    letter = {"type": "string", "pattern": "^[a-c]$"}
    items = {"type": "array", "items": letter, "uniqueItems": True, "minItems": 3, "maxItems": 3}
    members = {"propertyNames": letter, "additionalProperties": {"type": "null"}}
    members |= {"type": "object", "minProperties": 3, "maxProperties": 3}
    for text in texts(llm, Shape(json=items)) + texts(llm, Shape(json=members)):
        assert sorted(json.loads(text)) == ["a", "b", "c"]


NEVER_VALID = {"type": "string", "pattern": r"^a\bb$"}  # a grammar cannot follow \b


@pytest.mark.parametrize(
    "shape",
    [Shape(json=NEVER_VALID), Shape(grammar=f"start: %json {json.dumps(NEVER_VALID)}")],
    ids=["json", "lark"],
)
def test_an_output_that_breaks_its_schema_is_an_error_even_if_resumed(llm, shape):
    begun = llm.get_tokenizer().encode('"a', add_special_tokens=False)
    [whole] = llm.generate("hello", shaped(shape))
    [resumed] = llm.generate(EngineCoreRequest("r", [9], shaped(shape), output_token_ids=begun))
    for output, text in [(whole, '"ab"'), (resumed, 'b"')]:
        assert (output.outputs[0].text, output.outputs[0].finish_reason) == (text, "error")
        assert isinstance(output.error, RequestFailedError)
        assert "does not meet `pattern` at #." in str(output.error)
    [cut] = llm.generate("hello", shaped(shape, max_tokens=2))
    assert (cut.outputs[0].finish_reason, cut.error) == ("length", None)


def test_no_stop_cuts_json_short(llm):
    commas = llm.get_tokenizer().encode(",", add_special_tokens=False)
    stopped = texts(llm, Shape(json=SCHEMA), stop="pets", stop_token_ids=commas)
    assert stopped == texts(llm, Shape(json=SCHEMA))


def test_a_model_that_craves_whitespace_still_finishes(llm):
    spaces = dict.fromkeys(llm.get_tokenizer().encode(" \n\t", add_special_tokens=False), 100)
    loose = SCHEMA | {"x-guidance": {"whitespace_flexible": True, "whitespace_pattern": "[ ]+"}}
    for text in texts(llm, Shape(json=loose), logit_bias=spaces):
        assert ": [" in text


@pytest.mark.parametrize("params", [{"min_tokens": 50}, {"ignore_eos": True}], ids=repr)
def test_a_complete_grammar_ends_the_output_whatever_else_is_asked(llm, params):
    assert texts(llm, Shape(choice=["ok"]), **params) == ["ok"] * 8


def test_outputs_keep_their_bits_under_preemption_beside_free_requests(
    llm, tiny_model, new_address
):
    params = [shaped(Shape(json=SCHEMA), n=4, logprobs=1), shaped(None, n=4, max_tokens=60)]
    alone = [llm.generate("hello", each)[0].outputs for each in params]
    with Core.real(tiny_model, new_address(), "--kv-cache-memory-bytes", "60000") as core:
        with LLM.connect(core.address) as tight:
            assert [output.outputs for output in tight.generate(["hello"] * 2, params)] == alone
        assert core.stats()["num_preemptions"] > 0


def test_a_resumed_request_picks_up_its_grammar_where_it_was(llm):
    params = shaped(Shape(json=SCHEMA))
    whole = llm.generate([9], params)[0].outputs[0].token_ids
    [rest] = llm.generate(EngineCoreRequest("r", [9], params, output_token_ids=whole[:7]))
    assert rest.outputs[0].token_ids == whole[7:]
    [astray] = llm.generate(EngineCoreRequest("r", [9], params, output_token_ids=[EOS, 9]))
    assert isinstance(astray.error, InvalidRequestError)


CHAIN = "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(16_000)) + 'r16000: "x"'


@pytest.mark.parametrize(
    "shape",
    [
        Shape(regex="(unclosed"),
        Shape(json="{not json"),
        Shape(json={"type": "integer", "minimum": 2, "maximum": 1}),
        Shape(grammar="start: missing"),
        Shape(grammar=CHAIN),
        Shape(regex="a?" * 100_000),
    ],
    ids=["regex", "json", "unsatisfiable", "lark", "overflows the stack", "takes minutes"],
)
@pytest.mark.slow
def test_a_grammar_that_does_not_compile_fails_alone(llm, shape):
    bad, good = llm.generate(["hello"] * 2, [shaped(shape, n=2), shaped(Shape(choice=["ok"]))])
    assert isinstance(bad.error, InvalidRequestError)
    assert bad.error.param == "structured_outputs"
    assert good.outputs[0].text == "ok"


def test_a_grammar_that_turns_costly_fails_alone(tiny_model, monkeypatch):
    monkeypatch.setattr("engine_core.runner.grammars.mask.MAX_MASK_CPU_SECONDS", -1)
    with LLMEngine.in_process(tiny_model) as engine:
        with pytest.raises(InvalidRequestError, match="too costly"):
            engine.generate("hello", shaped(Shape(regex="a+")))
        assert engine.generate("hello").finished


def test_a_trial_that_cannot_start_fails_one_request_and_is_tried_again(tiny_model, monkeypatch):
    def cannot_start():
        raise OSError("Too many open files")

    params = shaped(Shape(choice=["ok"]))
    with LLMEngine.in_process(tiny_model) as engine:
        with monkeypatch.context() as patch:
            patch.setattr("engine_core.runner.grammars.lanes._Process", cannot_start)
            with pytest.raises(InvalidRequestError, match="Too many open files"):
                engine.generate("hello", params)
        assert engine.generate("hello", params).outputs[0].text == "ok"


def test_a_request_can_be_aborted_while_its_grammar_compiles(tiny_core):
    params = shaped(Shape(regex="(aborted ){1,99}"))
    with LLMEngine.connect(tiny_core.address) as engine:
        engine.add_request("r", "hello", params)
        engine.abort_request("r")
        assert engine.generate("hello", params).outputs[0].text.startswith("aborted")
        tiny_core.wait_until_idle()


@pytest.mark.parametrize(
    "fields",
    [{}, {"choice": []}, {"regex": "\ud800"}, {"regex": "a" * 2**19}, {"json": {"a": {1}}}],
    ids=["none", "no choice", "surrogate", "too long", "not json"],
)
def test_a_malformed_shape_is_refused_at_once(fields):
    with pytest.raises(InvalidRequestError, match="structured_outputs"):
        Shape(**fields)
