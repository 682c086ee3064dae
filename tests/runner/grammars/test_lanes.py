"""A grammar that is slow, fatal or abandoned costs the others nothing."""

import gc
import json
import threading

import psutil
import pytest
from tokenizers import Tokenizer

from engine_core import EngineCoreRequest, InvalidRequestError, SamplingParams
from engine_core import StructuredOutputsParams as Shape
from engine_core.runner.grammars import lanes as grammar_lanes
from engine_core.runner.grammars.cache import Grammars
from tests.tiny_tokenizers import EOS, byte_level, tokenizer_files

ENDLESS = Shape(regex="a?" * 100_000)
VOCAB_SIZE = byte_level().get_vocab_size()


def key(handle):
    return b"client", handle


def shaped(shape, salt=None):
    return EngineCoreRequest("r", [], SamplingParams(structured_outputs=shape), cache_salt=salt)


def new_grammars():
    return Grammars(tokenizer_files(), VOCAB_SIZE, frozenset([EOS]))


@pytest.fixture
def asked(monkeypatch):
    """The text of each job that a process gets. `gate` holds them up, and `slow` is set for one in
    the slow lane, which has no limit here."""

    class Asked(list):
        gate, slow = threading.Event(), threading.Event()

    def ask(process, job):
        asked.append(job[-1])
        if job[0] == 3600:
            asked.slow.set()
        asked.gate.wait()
        return real(process, job)

    asked, real = Asked(), grammar_lanes._Process.ask
    monkeypatch.setattr(grammar_lanes._Process, "ask", ask)
    monkeypatch.setattr(grammar_lanes, "SLOW_CPU_SECONDS", 3600)
    return asked


def test_no_work_is_done_for_clients_that_have_left(asked):
    grammars = new_grammars()
    for handle in range(41):
        grammars.prepare(key(handle), shaped(Shape(regex=f"a{handle}")))
    shared = grammars.prepare(key(41), shaped(Shape(regex="a40")))
    for handle in range(41):
        grammars.forget(key(handle))
    asked.gate.set()
    shared.result()
    assert asked[-1] == "a40" and len(asked) <= 2  # one may have begun


@pytest.mark.slow
def test_an_endless_grammar_holds_up_no_other_and_ends_with_its_request(asked):
    grammars = new_grammars()
    asked.gate.set()
    endless = grammars.prepare(key(0), shaped(ENDLESS))
    asked.slow.wait()
    grammars.prepare(key(1), shaped(Shape(regex="a"))).result()
    assert not endless.done()
    grammars.forget(key(0))
    many = {"properties": {f"p{index}": {"type": "null"} for index in range(1000)}}
    grammars.prepare(key(2), shaped(Shape(json=many))).result()  # it needs the slow lane too


def test_one_process_serves_every_grammar_is_replaced_if_killed_and_ends_with_the_core():
    def processes():
        return set(psutil.Process().children()) - before

    gc.collect()
    before, grammars = set(psutil.Process().children()), new_grammars()
    compiled = [grammars.prepare(key(h), shaped(Shape(regex=f"a{h}"))) for h in range(20)]
    assert len({id(each.result()) for each in compiled}) == 20
    [process] = processes()
    process.children()[0].kill()
    grammars.prepare(key(20), shaped(Shape(regex="b"))).result()
    [replacement] = processes()
    assert replacement != process
    family = [replacement, *replacement.children()]
    del grammars
    gc.collect()
    assert psutil.wait_procs(family, 60)[1] == []


def test_a_grammar_is_compiled_once_for_each_cache_salt(asked):
    grammars = new_grammars()
    asked.gate.set()
    for handle, salt in enumerate(["x", "y", "x", "y"]):
        grammars.prepare(key(handle), shaped(Shape(regex="a"), salt)).result()
        grammars.forget(key(handle))
    assert asked == ["a", "a"]


def test_the_samples_of_a_request_write_out_its_grammar_once(monkeypatch):
    grammars, written, source = new_grammars(), [], Shape.source
    request = shaped(Shape(choice=["a", "b"]))
    request.sampling_params.n = 50
    samples = request.samples()
    monkeypatch.setattr(Shape, "source", lambda shape: written.append(shape) or source(shape))
    futures = {grammars.prepare(key(handle), each) for handle, each in enumerate(samples)}
    assert (len(samples), len(futures), len(written)) == (50, 1, 1)
    futures.pop().result()


def test_an_output_that_takes_for_ever_to_check_fails_alone(monkeypatch):
    monkeypatch.setattr(grammar_lanes, "SLOW_CPU_SECONDS", 0.3)
    twice = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    schema = {"$ref": "#/$defs/0", "$defs": twice | {"60": {"type": "integer"}}}
    grammars, verdicts = new_grammars(), []
    for handle, each in enumerate([schema, {"type": "integer"}]):
        grammars.prepare(key(handle), shaped(Shape(json=json.dumps(each)))).result()
        grammars.mask(key(handle), shaped(None)).edits([byte_level().token_to_id("7")])
        verdicts.append(grammars.check(key(handle)))
    assert verdicts[1].result() is None
    with pytest.raises(InvalidRequestError, match=r"could not be checked.*too costly"):
        verdicts[0].result()


@pytest.mark.parametrize("special", [True, False])
def test_a_token_that_the_model_lacks_is_never_allowed(special):
    tokenizer = byte_level()
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(["image"])
    grammars = Grammars(tokenizer_files(tokenizer), VOCAB_SIZE, frozenset([EOS]))
    grammars.prepare(key(0), shaped(Shape(choice=["image"]))).result()
    [allow] = grammars.mask(key(0), shaped(None)).edits([])
    assert int.from_bytes(allow.bitmask.tobytes(), "little") == 1 << tokenizer.token_to_id("i")


def test_a_tag_that_is_a_word_of_the_vocabulary_can_stand_in_a_string():
    described = json.loads(byte_level().to_str())
    described["model"]["vocab"]["<b>"] = VOCAB_SIZE
    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.add_tokens(["<b>", "<think>"])
    grammars = Grammars(tokenizer_files(tokenizer), VOCAB_SIZE + 2, frozenset([EOS]))
    grammars.prepare(key(0), shaped(Shape(json={"type": "string"}))).result()
    [allow] = grammars.mask(key(0), shaped(None)).edits([tokenizer.token_to_id('"')])
    assert int.from_bytes(allow.bitmask.tobytes(), "little") >> VOCAB_SIZE == 0b01
