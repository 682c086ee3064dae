import json
from itertools import pairwise

import pytest

from engine_core.proto.errors import ConfigError
from engine_core.tools.simulation import traces
from engine_core.tools.simulation.traces import read_trace
from engine_core.tools.simulation.traffic import DeadlineClass, Shape, make_traffic

AZURE = """TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 23:59:59.2500000,300,40
2023-11-17 00:00:01.7500000,20,7
"""


def line(**fields):
    return json.dumps({"timestamp": 0, "input_length": 600, "output_length": 5} | fields) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(content, limit=None):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, limit)

    return read


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n\r\n"),
        AZURE.replace(",", ";") + ";;\n",
        AZURE.replace(",", "\t").lower().rstrip(),
        AZURE.replace(",", " , ").replace("300", "300.0").replace("40", "4.0E+01"),
        "\n".join(AZURE.splitlines()[index] for index in (0, 2, 1)),
        AZURE.replace("2023-11-17 00:00:01.7500000", "2023-11-17T01:00:01.75+01:00"),
    ],
    ids=["plain", "windows", "semicolons", "tabs", "spaces", "unsorted", "time zone"],
)
def test_azures_dates_and_counts_are_read(read, text):
    shapes, times = read(text)
    assert shapes == [(300, 40, []), (20, 7, [])]
    assert times[1] - times[0] == pytest.approx(2.5)


def test_mooncakes_times_are_milliseconds_and_its_hashes_name_blocks(read):
    text = line(hash_ids=[-9, 2**63]) + line(timestamp=1500, hash_ids=[-9, 4]) + line(timestamp=2e3)
    assert read(text) == ([(600, 5, [0, 1]), (600, 5, [0, 2]), (600, 5, [])], [0, 1.5, 2])


def test_sharegpts_lengths_have_no_times(read):
    text = "num_prefill_tokens,num_decode_tokens,num_total_tokens,pd_ratio\n74,918,992,0.08\n"
    assert read(text) == ([(74, 918, [])], None)


def test_a_limit_stops_the_reading(read):
    assert len(read(AZURE + "rubbish\n", limit=2).shapes) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no requests"),
        (AZURE.splitlines()[0], "has no requests"),
        ("\ntime,in,out\n", "line 2: .*a header that has one of ContextTokens"),
        (AZURE.replace(",20,", ",2.5,"), "line 3: ContextTokens must be a whole number.*'2.5'"),
        (AZURE.replace(",20,", ",1.000,"), "line 3: ContextTokens .*no separators"),
        (AZURE.replace(",20,", ",1,000,"), "line 3: it has 4 values, and the header names 3"),
        (AZURE.replace(",7", ""), "line 3: GeneratedTokens must be"),
        (AZURE.replace(",40", ",0"), "line 2: GeneratedTokens must be"),
        (AZURE.replace("2023-11-17", "01/02/2023"), "line 3: timestamp must be"),
        (AZURE.encode("utf-16"), "line 1: this is not UTF-8"),
        (line() + "\n" + line()[:20], "line 3: each line must be one JSON object"),
        ("[" + line() + "]", "line 1: each line must be one JSON object"),
        ('{"input_length": 3}', "line 1: it must have one of GeneratedTokens"),
        (line(timestamp="nan"), "line 1: timestamp must be"),
        (line(input_length=True), "line 1: input_length must be"),
        (line() + '{"input_length": 1, "output_length": 1}', "line 2: either every request"),
        (line(hash_ids=["a"]), "line 1: hash_ids must be a JSON list of integers"),
        (line(hash_ids=[1, 2, 3]), "line 1: hash_ids names 3 blocks.* has only 2"),
    ],
    ids=lambda each: "" if len(each) > 60 or isinstance(each, bytes) else None,
)
def test_a_bad_file_is_refused_by_its_line(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_a_trace_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(traces, "MAX_REQUESTS", 2)
    assert len(read(line() * 2).shapes) == 2
    with pytest.raises(ConfigError, match=r"line 3: the limit is 2 requests.*--num-prompts"):
        read(line() * 3)


def test_poisson_traffic_has_its_rate_its_shares_and_exponential_gaps():
    classes = [DeadlineClass(1), DeadlineClass(19)]
    arrivals = make_traffic([Shape(1, 1)] * 2001, None, classes).at_rate(4).arrivals
    assert (arrivals[0].time, arrivals[-1].time) == (0, pytest.approx(500))
    strict = [index for index, each in enumerate(arrivals) if each.class_index == 0]
    assert len(strict) == 100 and strict[0] < 200 and strict[-1] > 1800
    long_gaps = sum(b.time - a.time > 0.25 for a, b in pairwise(arrivals))
    assert long_gaps / 2000 == pytest.approx(0.368, abs=0.03)  # 1 / e
