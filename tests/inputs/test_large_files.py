"""What comes late in a file, after the part that detection sees, and files that change."""

import io
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import ManifestError
from mlindex.inputs.formats import json_lines, lines

ROWS, LATE = 4000, 3000
HEADER = "path,width,score,flag,spare,caption"
CSV = [HEADER, *(f"img/{n}.jpg,{n % 900},0.{n}5,true,,a cat {n}" for n in range(ROWS))]
JSON = [json.dumps({"id": n, "text": "cat", "box": {"x": n}, "tags": []}) for n in range(ROWS)]


@pytest.fixture
def late(read, monkeypatch):
    """Reads a file of several spans, each of several blocks, with one more line far into it."""
    monkeypatch.setattr(lines, "BLOCK_BYTES", 16 << 10)

    def read_with(rows, line, **options):
        text = "\n".join([*rows[:LATE], line, *rows[LATE:]]) + "\n"
        return read.text(text.encode(errors="surrogateescape"), piece_bytes=80 << 10, **options)

    return read_with


@pytest.mark.parametrize(
    ("rows", "line", "field", "first", "value"),
    [
        (CSV, "x.jpg,1.5,0.5,true,,cat", "width", 0.0, 1.5),
        (CSV, "x.jpg,007,0.5,true,,cat", "width", "0", "007"),
        (CSV, "x.jpg,NA,0.5,true,,cat", "width", 0, None),
        (CSV, "x.jpg,7,9007199254740993,true,,cat", "score", "0.05", "9007199254740993"),
        (CSV, "x.jpg,7,0.5,1,,cat", "flag", "true", "1"),
        (CSV, "x.jpg,7,0.5,true,3,cat", "spare", None, 3),
        (CSV, 'x.jpg,7,0.5,true,,"a\ncat"', "caption", "a cat 0", "a\ncat"),
        (CSV, "x.jpg,7,0.5,true,,a\rcat", "caption", "a cat 0", "a\rcat"),
        (JSON, '{"id": 1.5}', "id", 0.0, 1.5),
        (JSON, '{"id": "seven"}', "id", 0, "seven"),
        (JSON, '{"id": 9007199254740993}', "id", 0, 9007199254740993),
        (JSON, '{"new": true}', "new", None, True),
        (JSON, '{"box": {"x": 1, "y": 2}}', "box", {"x": 0}, {"x": 1, "y": 2}),
        (JSON, '{"box": {}}', "box", {"x": 0}, {}),
        (JSON, '{"tags": [1]}', "tags", [], [1]),
        (JSON, '{"id": 1, "id": 2}', "id", 0, 2),
        (JSON, '\ufeff{"id": 1}', "id", 0, 1),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_late_value_settles_the_type_of_all(late, rows, line, field, first, value):
    values = [record[field] for record in late(rows, line).records]
    place = LATE - 1 if rows is CSV else LATE
    assert (len(values), repr(values[0]), repr(values[place])) == (
        ROWS + 1,
        repr(first),
        repr(value),
    )


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        (CSV, "x.jpg,7"),
        (CSV, "Total,7,0.5,true,,"),
        (CSV, "x.jpg,7,0.5,true,,caf\udce9"),
        (JSON, '{"id": 1}{"id": 2}'),
        (JSON, '{"id": 7, "text": "a'),
        (JSON, '{"text": "caf\udce9"}'),
    ],
    ids=range(6),
)
def test_a_late_bad_row_is_named_or_set_aside(late, rows, line):
    with pytest.raises(ManifestError, match=f"line {LATE + 1}: "):
        late(rows, line)
    result = late(rows, line, on_error="skip")
    assert (len(result.rows), len(result.rejects)) == (ROWS, 1)


def test_the_first_bad_row_is_named_though_a_later_file_has_one_sooner(read):
    first = read.write("a.csv", "\n".join([*CSV, "short"]))
    with pytest.raises(ManifestError, match=rf"a\.csv, line {ROWS + 2}:"):
        read([first, read.write("b.csv", "\n".join([*CSV[:9], "short"]))], piece_bytes=80 << 10)


def test_json_lines_are_parsed_once_unless_the_source_widens_a_type(read, monkeypatch):
    parsed, parse = [], json_lines._arrow_table
    monkeypatch.setattr(
        json_lines, "_arrow_table", lambda data, *rest: parsed.append(data) or parse(data, *rest)
    )
    rows = [json.dumps({"id": n, "text": f"a cat {n}"}) for n in range(ROWS)]
    path = read.write("a.jsonl", "\n".join(rows) + "\n")
    assert read(path, piece_bytes=40 << 10).records == list(map(json.loads, rows))
    assert b"".join(parsed) == path.read_bytes()
    wider = read([path, read.write("b.jsonl", '{"id": 0.5}\n')])
    assert repr(wider.rows[1]) == "(1.0, 'a cat 1')"


def parquet(numbers):
    pq.write_table(pa.table({"n": numbers}), data := io.BytesIO(), compression="none")
    return data.getvalue()


def arrow(numbers):
    table = pa.table({"n": numbers})
    with pa.ipc.new_file(data := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return data.getvalue()


def npy(numbers):
    np.save(data := io.BytesIO(), numbers)
    return data.getvalue()


WRITERS = {
    "csv": lambda numbers: "".join(f"{n}\n" for n in ["n", *numbers]),
    "jsonl": lambda numbers: "".join(f'{{"n": {n}}}\n' for n in numbers),
    "json": lambda numbers: json.dumps([{"n": n} for n in numbers]),
    "parquet": parquet,
    "arrow": arrow,
    "npy": npy,
}


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("rows", [10, 9000])
@pytest.mark.parametrize("cut", [False, True], ids=["as long", "cut off"])
def test_a_file_that_is_replaced_after_its_survey_is_refused(read, format, rows, cut):
    numbers = list(range(rows))
    path = read.write(f"a.{format}", WRITERS[format](numbers))
    (piece,) = read(path).scan.pieces
    other = WRITERS[format](numbers[::-1])
    read.write(path.name, other[:20] if cut else other)
    os.utime(path, (1e9, 1e9))
    with pytest.raises(ManifestError, match=rf"a\.{format} changed during the build"):
        list(piece.read())


def test_a_file_that_is_rewritten_while_it_is_read_is_refused(read):
    path = read.write("a.parquet", parquet(range(10)))
    batches = read(path).scan.pieces[0].read()
    next(batches)
    read.write(path.name, parquet(range(11)))
    with pytest.raises(ManifestError, match="changed during the build"):
        list(batches)
