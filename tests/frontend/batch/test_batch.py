import json
import signal

import psutil
import pytest

from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.service import Service
from engine_core.frontend.batch.input_file import MAX_LINE_CHARS
from tests.frontend.batch.batches import Batch, line
from tests.frontend.http.servers import ask, say
from tests.processes import Core, wait_until


@pytest.fixture
def batch(tmp_path, chatless_core):
    return Batch(tmp_path, chatless_core)


def test_rows_have_openais_shape_for_both_routes(tmp_path, fake_core):
    batch = Batch(tmp_path, fake_core)
    chat = line("chat", "/v1/chat/completions", model="fake", messages=ask(say("hi")))
    batch.write([chat, line("text", prompt=[say("a"), say("b")])])
    stderr = batch.run().stderr
    assert "2/2" in stderr and "2 answered, 0 failed." in stderr
    chat, text = sorted(batch.rows(), key=lambda row: row["custom_id"])
    assert chat.keys() == {"id", "custom_id", "response", "error"} and chat["error"] is None
    assert chat["response"].keys() == {"status_code", "request_id", "body"}
    assert chat["response"]["status_code"] == 200 and chat["id"] != text["id"]
    assert chat["response"]["body"]["choices"][0]["message"]["content"] == "hi"
    assert [choice["text"] for choice in text["response"]["body"]["choices"]] == ["a", "b"]


def test_crlf_a_byte_order_mark_and_blank_lines_change_nothing(batch):
    lines = [line("é", prompt=say("a\u2028b")), line("2", prompt=say("c"))]
    batch.source.write_bytes("\r\n \r\n\r\n".join([*lines, ""]).encode("utf-8-sig"))
    batch.run()
    assert batch.texts() == [("2", "c"), ("é", "a\u2028b")]
    batch.write(lines)
    assert "2 answered (2 in an earlier run), 0 failed" in batch.run().stderr
    assert batch.count() == 2


def test_it_takes_what_pandas_writes(batch):
    """The first two are as from `to_json`, and the third as from `json.dumps` of a record."""
    batch.write(
        [
            r'{"custom_id":1,"url":"\/v1\/completions","body":{"prompt":"<|say|>abcdefg<|say|>",'
            r'"max_tokens":4.0,"n":1.0,"seed":null,"logprobs":0.0,"temperature":1.0}}',
            r'{"custom_id":2.0,"method":null,"url":"\/v1\/completions","body":{"prompt":"a",'
            r'"seed":1.152921505e+18}}',
            '{"custom_id": 3.0, "method": NaN, "url": "/v1/completions", "body": {"prompt": '
            '"<|say|>abcdefg<|say|>", "max_tokens": NaN}}',
            line(4, prompt="a", max_tokens=4.5),
            line("1", prompt="a"),
            line(True, prompt="a"),
        ]
    )
    for earlier in (0, 2):
        assert batch.run_here().earlier == earlier
        assert batch.texts() == [("1", "abcd"), ("3", "abcdefg")]
        rows = sorted(batch.rows(), key=lambda row: row["id"].rpartition("_")[2])
        assert json.dumps([row["custom_id"] for row in rows]) == "[1, 2, 3, 4, null, null]"
        causes = ["seed must be an integer", "got 4.5", "taken by line 1", "string or an integer"]
        for row, cause in zip([row for row in rows if row["error"]], causes, strict=True):
            assert cause in row["error"]["message"]


def test_each_bad_line_gets_one_row_with_its_number_however_often_it_is_run(batch):
    bad = [
        ("{oops", None, "not valid JSON"),
        ("[]", None, "one request a line"),
        ("7", None, "JSON object"),
        ('{"a":' + "[" * 5000, None, "nested"),
        (line(7.5, prompt="a"), None, "custom_id"),
        (line("good", prompt="b"), None, "taken by line 1"),
        (line("latin", prompt="caf\udce9"), None, "not UTF-8"),
        (line("long", prompt="a" * MAX_LINE_CHARS), None, "characters"),
        ('{"custom_id": "bare"}', "bare", "url"),
        (line("get", prompt="a").replace("POST", "GET"), "get", "method must be POST"),
        (line("route", "/v1/images", prompt="a"), "route", "/v1/completions"),
        (line("hot", prompt="a", temperature=-1), "hot", "temperature"),
        (line("stream", prompt="a", stream=True), "stream", "stream"),
        (line("model", prompt="a", model="other"), "model", "no model"),
        (line("fails", prompt="<|fail|>"), "fails", "told to fail"),
    ]
    batch.write([line("good", prompt=say("a")), "", *(text for text, _, _ in bad)])
    for earlier in ("", " (1 in an earlier run)"):
        assert f"1 answered{earlier}, {len(bad)} failed" in batch.run().stderr
        errors = sorted((r for r in batch.rows() if r["error"]), key=lambda r: r["error"]["line"])
        for number, (row, (_, custom_id, cause)) in enumerate(zip(errors, bad, strict=True), 3):
            assert row["custom_id"] == custom_id and cause in row["error"]["message"]
            assert row["error"]["message"].startswith(f"Line {number}: ")
        assert [row["response"]["status_code"] for row in errors[-3:]] == [400, 404, 500]
        assert batch.texts() == [("good", "a")]


def test_after_kills_of_either_process_every_id_is_answered_once(tmp_path, new_address):
    ids = [f"{number:03}" for number in range(200)]
    with Core.fake(new_address(), max_num_seqs=2, chats=False) as core:
        batch = Batch(tmp_path, core, "--connect", core.address, "--recovery-timeout", "0.1")
        batch.write([line(each, prompt="<|pause|>" + say(each)) for each in ids])
        with batch.started() as process:
            wait_until(lambda: batch.count() >= 10)
            process.send_signal(signal.SIGSTOP)  # or it might finish while the second starts
            assert core.stats()["num_waiting_reqs"] <= 4  # it does not read far ahead
            assert "Another run is writing" in batch.run(status=1).stderr
        batch.target.write_bytes(batch.target.read_bytes()[:-20])  # as if killed in mid-write
        done = batch.count()
        with batch.started() as process:
            wait_until(lambda: batch.count() > done + 1)
            core.kill()
            assert "same command" in process.stderr.read() and process.wait() == 1
    assert batch.count() < len(ids)
    with Core.fake(core.address, chats=False):
        batch.run()
    assert batch.texts() == [(each, each) for each in ids] and batch.count() == len(ids)


def test_a_file_gets_the_same_answers_when_its_launched_core_is_killed(
    tmp_path, tiny_model, tiny_core
):
    calm = Batch(tmp_path, tiny_core)
    body = {"prompt": "hello", "max_tokens": 200, "ignore_eos": True}
    calm.write([line(str(seed), seed=seed, **body) for seed in range(60)])
    calm.run()
    expected = calm.texts()
    calm.target.unlink()
    batch = Batch(tmp_path, None, "--model", tiny_model, "--max-num-seqs", "1", "--threads", "1")
    with batch.started() as process:
        wait_until(batch.count)
        [core] = psutil.Process(process.pid).children()
        core.kill()
        assert batch.count() < 60
        assert "60 answered, 0 failed" in process.stderr.read() and process.wait() == 0
    assert batch.texts() == expected


def test_there_are_enough_lines_in_flight_for_every_core(tmp_path, new_address, chatless_core):
    with Core.fake(new_address(), max_num_seqs=1, chats=False) as small:
        batch = Batch(
            tmp_path, None, "--connect", small.address, "--connect", chatless_core.address
        )
        batch.write([line(str(each), prompt="<|pause|>", max_tokens=4000) for each in range(20)])
        with batch.started():
            wait_until(lambda: chatless_core.stats()["num_running_reqs"] > 2)
    chatless_core.wait_until_idle()


def test_a_line_whose_answer_is_too_large_fails_alone(batch):
    huge = line("huge", prompt="a", n=1024, logprobs=20, max_tokens=4000)
    batch.write([huge, line("small", prompt=say("a"))])
    batch.run_here()
    assert [row["error"]["code"] for row in batch.rows() if row["error"]] == ["answer_too_large"]
    assert batch.texts() == [("small", "a")]


def test_a_line_that_the_others_crowd_out_is_run_again(batch, monkeypatch):
    errors, answer = [StatusError(429, "queue_full", "Try again.")], Service.answer

    async def crowded_once(*arguments):
        if errors:
            raise errors.pop()
        return await answer(*arguments)

    monkeypatch.setattr(Service, "answer", crowded_once)
    batch.write([line("a", prompt=say("a"))])
    batch.run_here()
    assert batch.texts() == [("a", "a")] and not errors


def test_new_lines_are_answered_and_changed_ones_are_pointed_out(batch):
    batch.write([line("a", prompt=say("1"))])
    batch.run()
    batch.write([line("b", prompt=say("2")), line("a", prompt=say("3"))])
    assert "1 of the lines have changed" in batch.run(status=1).stderr
    assert batch.texts() == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize("content", [b"precious", b'{"id": 1}\n'])
def test_a_file_that_it_did_not_write_is_left_alone(batch, content):
    batch.write([line("a", prompt="a")])
    batch.target.write_bytes(content)
    assert "left alone" in batch.run(status=1).stderr
    assert batch.target.read_bytes() == content


def test_mistakes_with_files_are_explained(batch):
    assert "Cannot read" in batch.run(status=1).stderr
    batch.write([])
    assert "No request" in batch.run(status=1).stderr
    batch.target = batch.source
    assert "is the input file" in batch.run(status=1).stderr
    batch.target = batch.source.parent / "missing" / "out.jsonl"
    assert "Cannot write" in batch.run(status=1).stderr


def test_pipes_work_at_both_ends(batch):
    batch.source, batch.target = "/dev/stdin", "/dev/stdout"
    assert json.loads(batch.run(input=line("a", prompt="a")).stdout)["custom_id"] == "a"
