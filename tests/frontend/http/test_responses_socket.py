"""/v1/responses over a WebSocket, and streams that are kept waiting or cut off."""

import contextlib
import json

import openai
import pytest

from tests.frontend.http.servers import SLOW, ask, say
from tests.frontend.http.test_keep_alive import held_back
from tests.frontend.http.test_responses import CLOCK, EVENT, call, parse_events, stages

ENDINGS = ("response.completed", "response.incomplete", "response.failed", "error")
HASHED = {"temperature": 0, "max_output_tokens": 8, "store": False}


@pytest.fixture
def socket(eager):
    with eager.sdk.responses.connect() as connection:
        yield connection


@contextlib.contextmanager
def paused(server):
    assert server.post("/pause?mode=keep", b"").status == 200
    try:
        yield
    finally:
        server.post("/resume", b"")


def until(socket, *kinds):
    while (event := socket.recv()).type not in (kinds or ENDINGS):
        assert event.type not in ENDINGS, event
    return event


def respond(socket, **body):
    socket.send({"type": "response.create", **body})
    return until(socket)


def steer(socket, response_id, text, **more):
    body = {"type": "response.steer", "previous_response_id": response_id, "input": text}
    socket.send(body | more)
    return until(socket, "response.steer.accepted", "response.steer.failed")


def posted(server, *items, **body):
    response = server.sdk.responses.create(model="fake", input=list(items), **HASHED | body)
    return response.output_text


def test_a_waiting_stream_gets_events_which_hold_no_token(eager):
    early, rest = held_back(eager, "/v1/responses", {"input": say("hello")})
    events = parse_events(early + rest)
    assert stages(events)[:3] == ["created", "in_progress", "output_item.added"]
    assert b"delta" not in early and events[-1]["type"] == "response.completed"
    for event in events:
        EVENT.validate_python(event)


def test_a_failure_in_mid_stream_is_an_error_and_then_a_failed_response(eager):
    *_, error, failed = parse_events(
        b"".join(held_back(eager, "/v1/responses", {"input": "<|fail|>"}))
    )
    assert error["type"] == "error" and failed["type"] == "response.failed"
    codes = {error["code"], error["error"]["code"], failed["response"]["error"]["code"]}
    assert codes == {"generation_failed"}
    assert eager.get(f"/v1/responses/{failed['response']['id']}").status == 404


def test_the_sdk_raises_when_a_pause_cuts_a_stream_off(eager):
    with eager.sdk.responses.create(model="fake", input=SLOW, stream=True) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
        try:
            assert eager.post("/pause?mode=abort", b"").status == 200
            with pytest.raises(openai.APIError, match="paused"):
                list(stream)
        finally:
            eager.post("/resume", b"")


def test_a_connection_continues_its_latest_response_though_it_is_not_stored(eager, socket):
    warm = respond(socket, input="One.", generate=False, store=False).response
    assert (warm.status, warm.output) == ("completed", [])
    first = respond(socket, previous_response_id=warm.id, **HASHED).response
    assert first.output_text == posted(eager, *ask("One."))
    assert eager.get(f"/v1/responses/{first.id}").status == 404
    continued = {"previous_response_id": first.id, "input": "Two."}
    with eager.sdk.responses.connect() as other:
        refusal = respond(other, **continued)
    assert (refusal.status, refusal.error.code) == (404, "previous_response_not_found")
    second = respond(socket, **continued, **HASHED | {"store": True}).response
    history = [*ask("One."), *first.output, *ask("Two.")]
    assert second.output_text == posted(eager, *history)
    assert posted(eager, *ask("Three."), previous_response_id=second.id) == posted(
        eager, *history, *second.output, *ask("Three.")
    )


def test_a_failed_continuation_forgets_its_response_and_the_connection_goes_on(socket):
    first = respond(socket, input="One.", **HASHED).response
    failed = respond(socket, input="<|fail|>", previous_response_id=first.id)
    assert failed.response.error.code == "generation_failed"
    again = respond(socket, input="Two.", previous_response_id=first.id)
    assert again.error.code == "previous_response_not_found"
    for message in ("[", '{"type": "response.cancel"}'):
        socket.send_raw(message)
        assert until(socket).status == 400
    assert respond(socket, input=say("hi")).response.output_text == "hi"


def test_requests_that_are_sent_together_are_answered_in_order(socket):
    for text in "abcd":
        socket.send({"type": "response.create", "input": say(text)})
    assert [until(socket).response.output_text for _ in "abcd"] == list("abcd")


def test_a_hang_up_aborts_the_response(eager, fake_core):
    with eager.sdk.responses.connect() as socket:
        socket.send({"type": "response.create", "input": SLOW})
        until(socket, "response.output_text.delta")
    fake_core.wait_until_idle()


def test_steering_input_starts_the_next_response_with_the_same_settings(eager, socket):
    with paused(eager):
        socket.send({"type": "response.create", "input": "One.", "instructions": "I.", **HASHED})
        target = until(socket, "response.created").response.id
        assert steer(socket, "resp_other", "Lost.").error.code == "response_not_found"
        refused = steer(socket, target, "Lost.", model="fake")
        assert (refused.error.code, refused.steer.input) == ("invalid_input", "Lost.")
        for text in ("Two.", ask("Three.")):
            assert steer(socket, target, text).type == "response.steer.accepted"
    first, second = until(socket).response, until(socket).response
    assert (first.id, second.previous_response_id) == (target, target)
    history = [*ask("One."), *first.output, *ask("Two."), *ask("Three.")]
    assert second.output_text == posted(eager, *history, instructions="I.")


def test_steering_input_waits_for_the_result_of_a_call(eager, socket):
    first = respond(socket, input=say(call("clock")), tools=[CLOCK]).response
    accepted = steer(socket, first.id, say("Steered."))
    pending = until(socket, "response.steer.pending")
    [required] = pending.required_input
    assert (pending.steer.id, required.call_id) == (accepted.steer.id, first.output[0].call_id)
    result = {"type": required.type, "call_id": required.call_id, "output": "Noon."}
    second = respond(socket, previous_response_id=first.id, input=[result]).response
    assert second.output_text == "Steered."


def test_steering_input_that_cannot_be_applied_is_given_back(socket):
    first = respond(socket, input=say("a")).response
    accepted = steer(socket, first.id, "x" * 5000)
    assert until(socket).error.code == "context_length_exceeded"
    failed = until(socket, "response.steer.failed")
    assert (failed.steer.id, failed.steer.input) == (accepted.steer.id, "x" * 5000)


def test_a_message_may_be_binary(socket):
    socket.send_raw(json.dumps({"type": "response.create", "input": say("é")}).encode())
    assert until(socket).response.output_text == "é"
