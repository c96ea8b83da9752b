import datetime
import decimal
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex.errors import ArgumentError, ManifestError
from mlindex.inputs.types.cells import CellSorts, Seen, classify


def column(read, cells, delimiter="\t", **options):
    content = f"path{delimiter}x\n" + "".join(f"a.jpg{delimiter}{cell}\n" for cell in cells)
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
        (["3", "NA", "n/a", "null", "NaN", "#N/A", "\\N"], [3, *[None] * 6]),
        (["NULL", "0.5", " nan", "None"], [None, 0.5, None, None]),
        (["-nan", "0.5"], [None, 0.5]),
        (["1.00", "1.0"], [1.0, 1.0]),
        (["TRUE", "NA"], [True, None]),
        (["NA", "DE", "null"], ["NA", "DE", "null"]),
        (["NA", ""], ["NA", ""]),
        (["1.024", "2.560"], [1.024, 2.56]),
        (["1.024", "3", "0.512"], [1.024, 3.0, 0.512]),
        (["1.50", "2.5", "1.50", "15"], [1.5, 2.5, 1.5, 15.0]),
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
        "0,5",
        "1.2.3",
        "?",
        "2024-01-02",
        "+1",
        "0x1F",
    ],
)
def test_one_odd_value_anywhere_keeps_a_column_as_text(read, odd):
    cells = ["12"] * 3000 + ["", odd]
    assert column(read, cells, piece_bytes=5000) == cells


@pytest.mark.parametrize("odd", ["01.5", "1.2.3", ".", "1.5x", "1" * 17 + ".5", "1.5 2", "é.5"])
def test_one_late_odd_value_keeps_decimals_as_text(read, odd):
    cells = ["0.25", "-1.5e-05", "", "12.5"] * 3000 + [odd, "0.5"]
    path = read.write("a.csv", "x,n\n" + "".join(f"{cell},1\n" for cell in cells))
    assert [row[0] for row in read(path).rows] == cells
    assert classify(pa.array(cells), CellSorts(Seen.DECIMAL)).type == pa.string()


@pytest.mark.parametrize("cells", [["0.5", str(2**53 + 1)], ["0.5", "1e+999"], ["0.5", "00.5"]])
def test_a_float_never_changes_a_value(read, cells):
    assert column(read, cells) == cells


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0,5", "-12,25", "3", "NA", "1,5E-05"], [0.5, -12.25, 3.0, None, 1.5e-5]),
        (["1.024,5", "2.048", "1,024", "1.048.576"], [1024.5, 2048.0, 1.024, 1048576.0]),
        (["1\xa0024,5"], [1024.5]),
        (["1\xa0024", "512", "1.048.576", "2.048"], [1024, 512, 1048576, 2048]),
        (["1,024", "2,560"], [1.024, 2.56]),
        (["1.024", "2.560"], [1.024, 2.56]),
        (["0,5", "0.5"], ["0,5", "0.5"]),
        (["0,5", "1,2,3"], ["0,5", "1,2,3"]),
    ],
)
def test_commas_mark_decimals_between_semicolons(read, cells, values):
    assert column(read, cells, ";") == values


@pytest.mark.parametrize(
    ("kind", "cells", "values"),
    [
        ("float", ["0,5", "1,024", "NA"], [0.5, 1.024, None]),
        ("float", ["1,024", "1,024.5", "7"], [1024.0, 1024.5, 7.0]),
        ("float", ["1,024", "0.5"], [1024.0, 0.5]),
        ("float", ["512", "1.024"], [512.0, 1.024]),
        ("int", ["512", "1,024", "1,048,576", "n/a"], [512, 1024, 1048576, None]),
        ("int", ["512", "1.024", "2.000"], [512, 1024, 2000]),
        ("int", ["12.000", "7.000"], [12, 7]),
    ],
)
@pytest.mark.parametrize("piece_bytes", [12, 1 << 20])
def test_types_read_commas_and_points_as_the_column_shows(read, kind, cells, values, piece_bytes):
    assert column(read, cells, types={"x": kind}, piece_bytes=piece_bytes) == values


def test_a_field_whose_type_is_set_gets_no_note(read):
    assert "stays text" not in read.text("path|x\na.jpg|5\nb.jpg|1,024\n", types="x=int").notes


@pytest.mark.parametrize(
    ("content", "options", "advised"),
    [
        ("path,x\na.jpg,512\nb.jpg,1.024\n", {}, {"float": 1.024, "int": 1024, "str": "1.024"}),
        ("path;x\na.jpg;512\nb.jpg;1,024\n", {}, {"float": 1.024, "int": 1024, "str": "1,024"}),
        ("size;x\n0,5;2.048\n1,5;1.024\n", {}, {"float": 1.024, "int": 1024, "str": "1.024"}),
        ("path|x\nb.jpg|1,024\n", {"types": "x=float"}, {"int": 1024, "str": "1,024"}),
    ],
)
def test_a_mark_that_may_be_thousands_stops_and_each_advice_works(read, content, options, advised):
    with pytest.raises(ManifestError, match="may be a decimal or thousands") as raised:
        read.text(content, **options)
    kinds = re.findall(r"types={'x': '(\w+)'}", str(raised.value))
    assert {k: read.text(content, types={"x": k}).rows[-1][1] for k in kinds} == advised


def test_a_number_of_json_is_never_taken_for_thousands(read):
    with pytest.raises(ManifestError, match="cannot be read as int"):
        read([{"x": 1.024}], types="x=int")


def test_ids_that_are_one_float_stop_the_build_however_far_apart(read):
    cells = ["2101.10000", *(f"2101.{n}1" for n in range(3000)), "2101.1"]
    with pytest.raises(ManifestError, match=r"both 2101\.10000 and 2101\.1,.*'str'.*'float'"):
        column(read, cells, piece_bytes=5000)
    assert column(read, cells, types="x=str") == cells
    assert column(read, cells, types="x=float")[-1] == 2101.1
    with pytest.raises(ManifestError, match=r"2101\.10000, which looks like an id.*'str'.*'float'"):
        column(read, cells[:-1])


@pytest.mark.parametrize(
    ("name", "cells", "are_ids"),
    [
        ("paper", ["2101.10000", "1412.6980", "2305.12345"], True),
        ("paper", ["2305.12345"], True),
        ("version", ["1.10", "1.9"], True),
        ("icd_code", ["250.40", "401.91"], True),
        ("imageId", ["7.10", "7.11"], True),
        ("version", ["0.10", "0.9"], True),
        ("id", ["7.0", "8.0"], False),
        ("acc_id", ["0.850", "0.251"], False),
        ("p_code", ["1.5e-10", "0.25"], False),
        ("paid", ["1.50", "2101.10"], False),
        ("seconds", ["2101.10000", "2117.50000"], False),
        ("latitude", ["40.7580", "40.712776"], False),
    ],
)
def test_decimals_that_are_ids_keep_their_zeros(read, name, cells, are_ids):
    content = f"path,{name}\n" + "".join(f"a.jpg,{cell}\n" for cell in cells)
    result = read.text(content, piece_bytes=12)
    assert [row[1] for row in result.rows] == (cells if are_ids else list(map(float, cells)))
    assert ("look like ids" in result.notes) == are_ids


def test_an_append_of_ids_to_floats_stops_only_if_zeros_would_be_lost(read):
    schema = pa.schema({"path": pa.string(), "x": pa.float64()})
    assert column(read, ["2305.12345"], schema=schema) == [2305.12345]
    with pytest.raises(ManifestError, match=r"look like ids.*types={'x': 'float'}"):
        column(read, ["2101.10000"], schema=schema)
    assert column(read, ["2101.10000"], schema=schema, types="x=float") == [2101.1]


def test_an_append_of_missing_values_alone_fits_a_field_of_numbers(read):
    schema = pa.schema({"path": pa.string(), "x": pa.int64()})
    assert column(read, ["NA"], schema=schema) == [None]


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64", "float32"])
def test_numpys_rows_of_numbers_keep_their_type(read, dtype):
    def records():
        row = np.zeros(3, dtype)
        for row[0] in range(3):
            yield {"x": row[: int(row[0])]}

    result = read(records())
    assert result.scan.schema.types == [pa.list_(pa.from_numpy_dtype(dtype))]
    assert result.rows == [([],), ([1],), ([2, 0],)]


@pytest.mark.parametrize("piece_bytes", [1, 1 << 20])
@pytest.mark.parametrize("other", [[70_000], np.array([-1], "int32"), [0.5], "text"], ids=str)
def test_numpys_rows_widen_beside_other_values(read, other, piece_bytes):
    result = read([{"x": np.array([1, 65535], "uint16")}, {"x": other}], piece_bytes=piece_bytes)
    assert result.rows == [([1, 65535],), (np.array(other).tolist(),)]


def test_an_append_of_tokens_takes_the_sources_width_if_they_fit_it(read):
    schema = pa.schema({"x": pa.list_(pa.uint16())})
    assert read([{"x": [1, 65535]}], schema=schema).rows == [([1, 65535],)]
    with pytest.raises(ManifestError, match="does not fit the type"):
        read([{"x": [65536]}], schema=schema)


def test_a_note_says_why_numbers_stayed_text(read):
    assert (
        "'n' has numbers, but stays text because of 'big'"
        in read.text("n\n1\n2\nbig\n", header=True).notes
    )


@pytest.mark.parametrize(
    ("kind", "cells", "values", "bad"),
    [
        ("int", ["007", "+5", "12.0", ""], [7, 5, 12, None], "1.5"),
        ("float", ["1e5", "007", ""], [1e5, 7.0, None], "1,2,3"),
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
