"""A real core process, spoken to over a bare socket by clients that misbehave."""

import pickle
import random
from itertools import islice

import pytest

from engine_core import LLM, EngineCoreRequest, LLMEngine, SamplingParams
from engine_core.proto.limits import MAX_MESSAGE_BYTES
from engine_core.proto.messages import Abort, Add, Call, Goodbye, Hello
from tests.bad_input import BAD_PARAMS, BAD_PROMPT_IDS
from tests.fake_core import VOCAB_SIZE
from tests.processes import Core, RawClient, wait_until
from tests.tiny_tokenizers import PAUSE

GREEDY = SamplingParams(temperature=0, max_tokens=5)
ENDLESS = EngineCoreRequest("endless", [PAUSE], SamplingParams(max_tokens=None))


def tokens_of(client, handle, request):
    client.send(Add(handle, request))
    tokens = []
    for output in client.outputs():
        if output.handle == handle:
            tokens += output.new_token_ids
            if output.finish_reason:
                return tokens


def refusal(core, request):
    with RawClient(core.address) as client:
        client.send(["add", 7, request])
        output = next(client.outputs())
        assert (output.handle, output.finish_reason) == (7, "error")
        assert len(tokens_of(client, 7, EngineCoreRequest("good", [9], GREEDY))) == 5
    return output.failure


@pytest.mark.parametrize(("name", "value"), [*BAD_PARAMS, ("stop", "a")], ids=repr)
def test_the_core_checks_parameters_itself(fake_core, name, value):
    assert name in refusal(fake_core, EngineCoreRequest("r", [9], {name: value})).message


def test_the_samples_of_one_add_take_the_next_handles_and_equal_those_added_singly(fake_core):
    params = SamplingParams(seed=1, max_tokens=5, prompt_logprobs=0)
    with RawClient(fake_core.address) as client:
        singly = [
            tokens_of(client, index, EngineCoreRequest("r", [9, 9], params, child_index=index))
            for index in (1, 2, 3)
        ]
        client.send(Add(10, EngineCoreRequest("r", [9, 9], params.clone(n=3), child_index=1)))
        together, scored = {10: [], 11: [], 12: []}, []
        for output in client.outputs():
            together[output.handle] += output.new_token_ids
            scored += [output.handle] if output.prefill and output.prefill.prompt_logprobs else []
            if sum(map(len, together.values())) == 15:
                break
        assert (list(together.values()), scored) == (singly, [10])
        assert len(set(map(tuple, singly))) == 3

        client.send(Add(20, EngineCoreRequest("r", [VOCAB_SIZE], params.clone(n=2))))
        refused = islice(client.outputs(), 2)
        assert [(each.handle, each.failure.param) for each in refused] == [
            (20, "prompt"),
            (21, "prompt"),
        ]
        client.send(Add(2**64 - 1, EngineCoreRequest("r", [9], params.clone(n=2))))
        assert isinstance(client.receive(), Goodbye)


@pytest.mark.parametrize("prompt", [*BAD_PROMPT_IDS, "text"], ids=repr)
def test_the_core_checks_prompts_itself(fake_core, prompt):
    assert "prompt" in refusal(fake_core, EngineCoreRequest("r", prompt)).message


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("output_token_ids", {"output_token_ids": [VOCAB_SIZE]}),
        ("output_token_ids", {"output_token_ids": [9] * 16}),
        ("bad_words", {"bad_words_token_ids": [[-1]]}),
        ("bad_words", {"bad_words_token_ids": [[]]}),
        ("child_index", {"child_index": -1}),
        ("priority", {"priority": 2**63}),
        ("cache_salt", {"cache_salt": ""}),
    ],
)
def test_the_core_checks_the_other_fields_itself(fake_core, name, fields):
    assert refusal(fake_core, EngineCoreRequest("r", [9], **fields)).param == name


def test_a_prompt_beyond_the_context_is_refused_with_both_numbers(fake_core):
    failure = refusal(fake_core, EngineCoreRequest("r", [9] * 5000))
    assert failure.kind == "context_length"
    assert "4096" in failure.message
    assert "5000" in failure.message


def test_garbage_is_dropped_and_counted_while_a_stream_goes_on(fake_core):
    request = EngineCoreRequest("r", [PAUSE], GREEDY.clone(max_tokens=20))
    garbage = [
        [random.Random(0).randbytes(1000)],
        [b""],
        [b"two", b"frames"],
        [pickle.dumps(Hello())],
        [b"\x91" * 1_000_000],
    ]
    with RawClient(fake_core.address) as good, RawClient(fake_core.address) as bad:
        expected = tokens_of(good, 0, request)
        before = bad.call("get_stats")["num_dropped_messages"]
        for frames in garbage:
            bad.socket.send_multipart(frames)
        assert tokens_of(good, 1, request) == expected
        assert bad.call("get_stats")["num_dropped_messages"] == before + len(garbage)


def test_an_oversized_frame_costs_only_its_sender(fake_core):
    with RawClient(fake_core.address) as bad:
        bad.send(Add(0, ENDLESS))
        next(bad.outputs())
        bad.socket.send(bytes(MAX_MESSAGE_BYTES + 1))
        fake_core.wait_until_idle()


def test_only_calls_in_the_table_exist(fake_core):
    with RawClient(fake_core.address) as client:
        assert "no call '__class__'" in client.call("__class__").message


@pytest.mark.parametrize(
    ("first", "reason"), [(Hello(99), "protocol 1, and the client 99"), (Call(0, "x"), "no hello")]
)
def test_a_client_must_open_with_a_hello_that_the_core_understands(fake_core, first, reason):
    with RawClient(fake_core.address, hello=False) as client:
        client.send(first)
        assert reason in client.receive().reason


def test_two_clients_may_use_one_handle_and_neither_can_abort_the_others(fake_core):
    with RawClient(fake_core.address) as first, RawClient(fake_core.address) as second:
        first.send(Add(0, ENDLESS))
        assert len(tokens_of(second, 0, EngineCoreRequest("endless", [9], GREEDY))) == 5
        second.send(Abort([0]))
        assert second.call("get_stats")["num_running_reqs"] == 1
        assert [output.start for output in islice(first.outputs(), 20)] == list(range(20))
    fake_core.wait_until_idle()


def test_a_client_that_reuses_a_live_handle_is_told_and_dropped(fake_core):
    with RawClient(fake_core.address) as client:
        client.send(Add(0, ENDLESS))
        client.send(Add(0, ENDLESS))
        while not isinstance(message := client.receive(), Goodbye):
            pass
        assert "handle 0" in message.reason
        fake_core.wait_until_idle()


def test_a_vanished_clients_queued_request_is_aborted_before_it_runs(new_address):
    with Core.fake(new_address(), max_num_seqs=1) as core, RawClient(core.address) as staying:
        staying.send(Add(0, ENDLESS))
        next(staying.outputs())
        with RawClient(core.address) as leaving:
            leaving.send(Add(0, ENDLESS))
            assert leaving.call("get_stats")["num_waiting_reqs"] == 1
        wait_until(lambda: staying.call("get_stats")["num_waiting_reqs"] == 0)
        assert staying.call("get_stats")["num_running_reqs"] == 1


def test_clients_that_came_and_went_are_forgotten(new_address):
    with Core.fake(new_address()) as core:
        for _ in range(20):
            core.stats()
        with RawClient(core.address) as client:
            wait_until(lambda: client.call("get_stats")["num_clients"] == 1)


def test_a_client_that_stops_reading_is_dropped_and_one_that_reads_is_not(new_address, caplog):
    wordy = SamplingParams(temperature=0, max_tokens=None, logprobs=20)
    with (
        Core.fake(new_address(), max_client_backlog_bytes=100_000, pause_seconds=0.002) as core,
        LLMEngine.connect(core.address) as stalled,
        LLM.connect(core.address) as reading,
    ):
        stalled.add_request("unread", [PAUSE], wordy)
        [output] = reading.generate([PAUSE, 9], wordy.clone(max_tokens=800), use_tqdm=False)
        assert len(output.outputs[0].token_ids) == 800  # twice the limit in bytes
        assert core.stats()["num_running_reqs"] == 0
        # Once it reads again, it learns why, and takes its request up where that stood.
        while "unread" not in caplog.text:
            stalled.step()
        while not (outputs := stalled.step()):
            pass
        assert (
            outputs[0].outputs[0].token_ids
            == reading.generate(
                [PAUSE], wordy.clone(max_tokens=len(outputs[0].outputs[0].token_ids))
            )[0]
            .outputs[0]
            .token_ids
        )
