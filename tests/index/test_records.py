import datetime
import decimal
import json

from mlindex.index.records import json_line


def test_a_record_is_one_line_that_reads_back():
    record = {
        "text": 'é😀"\n\r\x85\u2028\u2029\ud800',
        "big": 2**70,
        "far": float("inf"),
        "no": None,
    }
    line = json_line(record)
    assert (json.loads(line), len(line.decode().splitlines())) == (record, 1)
    assert "é😀".encode() in line


def test_values_that_json_lacks_become_text():
    record = {"a": b"\xff", "b": [datetime.datetime(2020, 1, 2)], "c": decimal.Decimal("0.10")}
    assert json_line(record) == b'{"a": "/w==", "b": ["2020-01-02T00:00:00"], "c": "0.10"}\n'
