import pickle

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine_core import RequestOutputKind, SamplingParams, StructuredOutputsParams
from engine_core.proto import messages as m
from engine_core.proto import wire

REQUEST = m.EngineCoreRequest("a", [1, 300], SamplingParams(seed=7), -1, "s", 2, [5], [[6]])
SCORES = m.TokenLogprobs(-0.5, 1, [9], [-0.5])
FAILURE = m.Failure("failed", "x", "p")
OUTPUT = m.EngineCoreOutput(3, 1, [9], [SCORES], "stop", 9, m.PrefillReport(16, 0.25), FAILURE)

# Clients in other languages depend on these bytes. A later release may add to them, at the end.
GOLDEN = [
    (m.Hello(), "92a568656c6c6f01"),
    (
        m.Add(3, REQUEST),
        (
            b"\x95\xa3add\x03\x88\xaarequest_id\xa1a\xb0prompt_token_ids\x92\x01\xcd\x01\x2c"
            b"\xafsampling_params\xde\x00\x01\xa4seed\x07\xa8priority\xff\xaacache_salt\xa1s"
            b"\xabchild_index\x02\xb0output_token_ids\x91\x05\xb3bad_words_token_ids\x91\x91\x06"
            b"\x00\xc0"
        ).hex(),
    ),
    (m.Ping(), "91a470696e67"),
    (m.Abort([3, 4]), "92a561626f7274920304"),
    (m.Ack(70000), "92a361636bce00011170"),
    (m.Call(1, "get_stats"), "94a463616c6c01a96765745f737461747390"),
    (m.Reply(1, True), "94a57265706c7901c3c0"),
    (m.Goodbye("x"), "92a7676f6f64627965a178"),
    (
        m.EngineCoreOutputs(
            [OUTPUT], m.SchedulerStats(1, 2, 0.5, 3, 4, 5, 6, 7, 8, 9, 10, 11, ("a",))
        ),
        "94a76f757470757473 9199 0301 9109 9194cbbfe0000000000000019109 91cbbfe0000000000000"
        "a473746f70 09 9310cb3fd0000000000000c0 93a66661696c6564a178a170 c0"
        "dc0012 0102cb3fe000000000000003 04050607 08090a0b 91a161 90 00000000 c0",
    ),
]


@pytest.mark.parametrize(("message", "golden"), GOLDEN, ids=lambda each: type(each).__name__)
def test_golden_bytes(message, golden):
    decode = wire.decode_to_core if isinstance(message, m.ToCore) else wire.decode_to_client
    assert wire.encode(message) == bytes.fromhex(golden)
    assert decode(bytes.fromhex(golden)) == message


def test_every_parameter_survives_the_wire():
    params = SamplingParams(
        temperature=0.1,
        seed=2**64 - 1,
        logit_bias={5: -3},
        max_tokens=None,
        structured_outputs=StructuredOutputsParams(json={"maximum": 10**30}),
        output_kind=RequestOutputKind.DELTA,
    )
    message = m.Add(0, m.EngineCoreRequest("é", [1], params))
    assert wire.decode_to_core(wire.encode(message)) == message


def test_fields_appended_by_a_later_release_are_skipped():
    assert wire.decode_to_core(msgspec.msgpack.encode(["abort", [1], "new"])) == m.Abort([1])


@pytest.mark.parametrize("extra", [{"magic": 1}, {"sampling_params": {"magic": 1}}])
def test_a_field_that_this_core_does_not_know_is_refused_and_not_ignored(extra):
    request = {"request_id": "a", "prompt_token_ids": [1]} | extra
    invalid = wire.decode_to_core(msgspec.msgpack.encode(["add", 7, request]))
    assert invalid.handle == 7
    assert "magic" in str(invalid.error)


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        pickle.dumps(m.Hello()),
        b"\x91" * 100_000,
        b"\x92\xa2\xff\xfe\x01",
        b"\xdd\xff\xff\xff\xff",
    ],
    ids=["empty", "pickle", "nested", "not utf-8", "claims 4 billion items"],
)
def test_garbage_decodes_to_nothing(frame):
    assert wire.decode_to_core(frame) is None


@given(st.data())
def test_a_damaged_frame_never_raises(data):
    frame = bytearray(wire.encode(m.Add(3, REQUEST)))
    for _ in range(data.draw(st.integers(1, 4))):
        frame[data.draw(st.integers(0, len(frame) - 1))] = data.draw(st.integers(0, 255))
    assert isinstance(wire.decode_to_core(bytes(frame)), m.ToCore | wire.InvalidAdd | None)
