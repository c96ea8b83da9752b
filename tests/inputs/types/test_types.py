import datetime
import decimal
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex.errors import ArgumentError, ManifestError


def column(read, cells, **options):
    content = "path,x\n" + "".join(f"a.jpg,{cell}\n" for cell in cells)
    return [row[1] for row in read.text(content, **options).rows]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0", "-12", "", " 7 "], [0, -12, None, 7]),
        (["1", "2.50", "1e-05", "1.5E3", "-.5", ""], [1.0, 2.5, 1e-5, 1500.0, -0.5, None]),
        (["0.5", "1e5", "-inf"], [0.5, 1e5, -math.inf]),
        (["9223372036854775807", "-9223372036854775808"], [2**63 - 1, -(2**63)]),
        (["True", "false", ""], [True, False, None]),
        (["", ""], ["", ""]),
    ],
)
def test_plain_numbers_become_numbers(read, cells, values):
    assert repr(column(read, cells)) == repr(values)


@pytest.mark.parametrize(
    "odd",
    [
        "08123",
        "027_750",
        "1e5",
        "9" * 19,
        "1" * 20,
        "NA",
        "null",
        "nan",
        "2024-01-02",
        "+1",
        "0x1F",
    ],
)
def test_one_odd_value_anywhere_keeps_a_column_as_text(read, odd):
    cells = ["12"] * 3000 + ["", odd]
    assert column(read, cells, piece_bytes=5000) == cells


@pytest.mark.parametrize("cells", [["0.5", str(2**53 + 1)], ["0.5", "1e+999"], ["0.5", "00.5"]])
def test_a_float_never_changes_a_value(read, cells):
    assert column(read, cells) == cells


def test_a_note_says_why_numbers_stayed_text(read):
    assert "'n' has numbers, but stays text because of 'n/a'" in read.text("n\n1\n2\nn/a\n").notes


@pytest.mark.parametrize(
    ("kind", "cells", "values", "bad"),
    [
        ("int", ["007", "+5", "12.0", ""], [7, 5, 12, None], "1.5"),
        ("float", ["1e5", "007", ""], [1e5, 7.0, None], "NA"),
        ("bool", ["yes", "0", "TRUE"], [True, False, True], "2"),
        ("json", ['"[1, ""a""]"', "", "2"], [[1, "a"], None, 2], "[1"),
    ],
)
def test_types_convert_and_make_bad_rows_of_what_they_cannot(read, kind, cells, values, bad):
    assert column(read, cells, types={"x": kind}) == values
    assert column(read, [bad, *cells], types={"x": kind}, on_error="skip") == values
    with pytest.raises(ManifestError, match=f"line 2: in the field 'x'.* as {kind}"):
        column(read, [bad, *cells], types={"x": kind})


def test_types_apply_to_every_format(read, tmp_path):
    pq.write_table(pa.table({"a": [1], "b": ["02"]}), tmp_path / "t.parquet")
    sources = [
        read.write("t.csv", "a,b\n1,02\n"),
        read.write("t.jsonl", '{"a": 1, "b": "02"}\n'),
        tmp_path / "t.parquet",
        [{"a": 1, "b": "02"}],
    ]
    for source in sources:
        assert read(source, types="a=str,b=int").rows == [("1", 2)]
        with pytest.raises(ArgumentError, match="Unknown field in `types` 'c'"):
            read(source, types="c=int")


def test_files_of_one_source_share_types_and_may_order_columns_differently(read):
    read.write("1.csv", "path,id,size\na.jpg,1,\n")
    read.write("2.csv", "size;path;id\n2.5;b.jpg;007\n")
    read.write("3.csv", "")
    result = read(read.folder / "*.csv")
    assert result.rows == [("a.jpg", "1", None), ("b.jpg", "007", 2.5)]
    assert "3.csv: empty" in result.notes


def test_files_that_disagree_are_both_named(read):
    first = read.write("1.csv", "path,n\na.jpg,x\n")
    with pytest.raises(ManifestError, match=r"2.csv has the fields path, m, but .*1.csv has"):
        read([first, read.write("2.csv", "path,m\na.jpg,1\n")])
    with pytest.raises(ManifestError, match=r"'n' is string in .*1.csv, but int64 in .*3.jsonl"):
        read([first, read.write("3.jsonl", '{"n": 1}\n')])


def test_an_append_gets_exactly_the_existing_schema_or_fails_in_the_scan(read):
    schema = pa.schema({"id": pa.string(), "n": pa.int8(), "x": pa.float64(), "j": pa.json_()})
    appended = read.text("x,n,id,j\n1,2,3,\n", schema=schema)
    assert (appended.scan.schema, appended.rows) == (schema, [("3", 2, 1.0, None)])
    assert read([{"j": "a", "x": 1}], schema=schema).rows == [(None, None, 1.0, "a")]
    assert read.text('{"j": [1]}\n', "a.jsonl", schema=schema).rows == [(None, None, None, [1])]
    for content, cause in [
        ("x,n,id,j\n1,300,3,\n", "'n' does not fit the type int8"),
        ("x,n,id,j\n1,1.5,3,\n", "'n' is double"),
        ("x,n,id\n1,1,3\n", "but the source has"),
        ('{"new": 1}\n{"n": 1}\n', "but the source has"),
    ]:
        with pytest.raises(ManifestError, match=cause):
            read.text(content, schema=schema)


def test_arrow_types_are_made_plain_and_keep_their_values(read, tmp_path):
    words = pa.array(["a", None, "a"])
    columns = {
        "dictionary": words.dictionary_encode(),
        "view": words.cast(pa.string_view()),
        "runs": pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "b"]),
        "large": pa.array([["a"], None, []], pa.large_list(pa.large_string())),
        "list_view": pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())),
        "nested": pa.StructArray.from_arrays([words.dictionary_encode()], ["w"]),
        "map": pa.array([[("k", 1)], [], None], pa.map_(pa.large_string(), pa.int8())),
    }
    table = pa.table(columns, metadata={"by": "a test"})
    with pa.ipc.new_file(tmp_path / "t.bin", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    for source in (table, table.to_reader(), tmp_path / "t.bin"):
        result = read(source, piece_bytes=40)
        assert result.records == table.to_pylist()
        assert not any(
            w in str(result.scan.schema.types) for w in ("large", "_view", "dict", "run")
        )


def test_python_values_keep_their_types(read):
    record = {"b": b"\0", "d": datetime.date(2024, 1, 2), "m": decimal.Decimal("1.50")}
    numpy = {"i": np.int32(3), "v": np.arange(2.0), "s": np.str_("x")}
    assert read([record | numpy]).records == [record | {"i": 3, "v": [0.0, 1.0], "s": "x"}]
    with pytest.raises(ManifestError, match="record 2: a value of type object"):
        read([{"a": 1}, {"a": object()}])
