import csv
import datetime
import decimal
import json
import resource
import tempfile
import uuid
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlindex import (
    ArgumentError,
    Index,
    IndexExistsError,
    MlindexWarning,
    NotFoundError,
    Source,
    StorageError,
    build_index,
    export_index,
)
from mlindex.storage import Location
from tests.indexes import write_index

FORMATS = ["jsonl", "csv", "parquet"]
TEXTS = ["", " ", "007", "12", "1e5", "null", "true", '"', 'a,"b"', "x\ny", "\r", "\u2028😀", "#"]
FLOATS = [1.0, -0.0, 0.1, 1e300, 5e-324, 1e15, 1e21, float("nan"), float("-inf"), None]
PLAIN = {
    "text": pa.array(TEXTS),
    "digits": pa.array(["1", "2"]),
    "empty": pa.array(["", ""]),
    "int": pa.array([0, -(2**63), 2**63 - 1, None]),
    "uint": pa.array([2**64 - 1, 0, None], pa.uint64()),
    "float": pa.array(FLOATS),
    "float32": pa.array([0.1, None, 2.0], pa.float32()),
    "bool": pa.array([True, None, False]),
    "nothing": pa.nulls(2, pa.int64()),
    "list": pa.array([["a", None], [], None]),
    "struct": pa.array([{"a": 1, "b": [0.5]}, None, {"a": None, "b": None}]),
    "json": pa.array(['"a"', '["a"]', '{"k": 1}', "2.5", '""', None], pa.json_()),
    "numbers": pa.array(["1", "2.5"], pa.json_()),
}
RICH = {
    "bytes": pa.array([b"\xff\0", b"", None]),
    "time": pa.array([datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC), None]),
    "seconds": pa.array([1, None], pa.timestamp("s")),
    "date": pa.array([datetime.date(1, 1, 1), None]),
    "span": pa.array([datetime.timedelta(1, 2, 3), None]),
    "decimal": pa.array([decimal.Decimal("0.10"), None]),
    "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int64())),
    "nested": pa.array([[{"raw": b"a"}], None]),
}


def build(sources, **options):
    return build_index(sources, f"memory://{uuid.uuid4().hex}", workers=1, **options)


def rebuilt(index, format, **options):
    with tempfile.TemporaryDirectory() as folder:
        done = export_index(index, f"{folder}/out.{format}", escape_formulas=False)
        assert done.records == len(index)
        return build(f"{folder}/out.{format}", **done.build_options, **options)


def assert_same(index, other):
    assert repr(list(other)) == repr(list(index))  # Tells 1 from 1.0, and takes NaN for NaN.


def assert_round_trip(index, format):
    """A build reads `nan` in CSV as a missing number."""

    def expected(value):
        return None if format == "csv" and value != value else value

    records = [{name: expected(value) for name, value in record.items()} for record in index]
    assert_same(records, rebuilt(index, format))


def test_csv_keeps_nan_apart_from_null_for_other_programs(tmp_path):
    export_index(build(pa.table({"n": [1, 2], "x": [float("nan"), None]})), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split() == ['"n","x"', "1,nan", "2,"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", PLAIN)
def test_a_column_round_trips_alone(name, format):
    index = build(pa.table({name: PLAIN[name]}))
    assert_round_trip(index, format)


@pytest.mark.parametrize("name", RICH)
def test_a_type_that_only_parquet_holds_is_refused_by_the_others(tmp_path, name):
    index = build(pa.table({name: RICH[name], "n": range(len(RICH[name]))}))
    assert_same(index, rebuilt(index, "parquet"))
    for format in ("jsonl", "csv"):
        with pytest.raises(ArgumentError, match=f"field '{name}' .* Export as parquet"):
            export_index(index, tmp_path / "out", format=format)
    assert not list(tmp_path.iterdir())
    assert export_index(index, tmp_path / "out.csv", columns=["n"]).records == len(index)


def test_a_type_that_parquet_lacks_is_named(tmp_path):
    index = build(pa.table({"gap": pa.array([(1, 2, 3)], pa.month_day_nano_interval())}))
    with pytest.raises(ArgumentError, match=r"field 'gap' .* Parquet cannot hold"):
        export_index(index, tmp_path / "out.parquet")


ROWS = st.fixed_dictionaries(
    {
        "text": st.text() | st.sampled_from(TEXTS),
        "count": st.none() | st.integers(-(2**63), 2**63 - 1),
        "score": st.none() | st.floats(),
        "tags": st.none() | st.text() | st.lists(st.text() | st.integers()),
    }
)


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=20)
@given(rows=st.lists(ROWS, min_size=1, max_size=6))
def test_random_records_round_trip(format, rows):
    index = build(rows, types={"count": "int", "score": "float", "tags": "json"}, block_rows=2)
    assert_round_trip(index, format)


@pytest.mark.parametrize("format", FORMATS)
def test_an_ordinary_table_comes_back_without_options(tmp_path, format):
    rows = [{"path": f"{n}.jpg", "caption": f'a "{n}",\nb', "score": float(n)} for n in range(9)]
    export_index(build(rows), tmp_path / f"out.{format}")
    assert repr(list(build(tmp_path / f"out.{format}"))) == repr(rows)


def test_a_name_that_a_csv_header_would_change_is_refused(tmp_path):
    with pytest.raises(ArgumentError, match="' a' would lose its outer spaces"):
        export_index(build(pa.table({" a": [1]})), tmp_path / "out.csv")


def test_null_text_is_refused_by_csv_only(tmp_path):
    index = build([{"caption": ""}] * 5 + [{"caption": None}], block_rows=1)
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(ArgumentError, match="'caption' is null in row 5 of source 'default'"):
        export_index(index, tmp_path / "out.csv", overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    assert_same(index, rebuilt(index, "jsonl"))
    assert_same(index, rebuilt(index, "parquet"))


@pytest.mark.parametrize("format", FORMATS)
def test_attributes_become_fields(format):
    attributes = {"kind": "photo", "size": [1, 2], "odd": [1, 2.5], "none": None, "empty": {}}
    index = build(Source([{"n": 1}, {"n": 2}], attributes=attributes))
    assert list(rebuilt(index, format)) == [{"n": 1, **attributes}, {"n": 2, **attributes}]


@pytest.mark.parametrize("format", FORMATS)
def test_buckets_come_back_by_bucketing_the_fields_again(format):
    rows = [{"width": 300 + 200 * (n % 3), "height": 500} for n in range(7)]
    index = build(rows, bucket="aspect")
    with pytest.warns(MlindexWarning, match="'__bucket__' is reserved"):
        assert_same(index, rebuilt(index, format, columns=["width", "height"], bucket="aspect"))


def test_records_of_several_sources_say_which_they_are_from(tmp_path):
    index = write_index(tmp_path / "index", {"a": 2, "none": 0, "b": 1})
    expected = [{**r, "__source__": name} for name, view in index.sources.items() for r in view]
    for format in FORMATS:
        export_index(tmp_path / "index", tmp_path / f"out.{format}")
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == expected
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist() == expected
    with open(tmp_path / "out.csv") as file:
        assert list(csv.DictReader(file)) == [{**r, "id": str(r["id"])} for r in expected]


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_unlike_sources_do_not_share_a_table(tmp_path, format):
    index = build({"a": [{"id": 1, "x": 1, "y": 1}], "b": [{"id": "one", "y": 2}]})
    out = tmp_path / f"out.{format}"
    with pytest.raises(ArgumentError, match="'id' is int64 and string"):
        export_index(index, out)
    with pytest.raises(ArgumentError, match="source 'b' lack 'x'"):
        export_index(index, out, columns=["x"])
    export_index(index, out, columns=["y"])
    assert list(build(out, header=True if format == "csv" else None)) == [{"y": 1}, {"y": 2}]
    assert export_index(index, out, sources=["b"], overwrite=True).records == 1


def test_an_empty_source_keeps_its_columns(tmp_path):
    export_index(write_index(tmp_path / "index", {"a": 0}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == '"id","text"\n'


def test_parquet_is_written_a_row_group_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("mlindex.maintenance.export._ROW_GROUP_BYTES", 2000)
    index = write_index(tmp_path / "index", {"a": 1000})
    export_index(index, tmp_path / "out.parquet")
    file = pyarrow.parquet.ParquetFile(tmp_path / "out.parquet")
    assert file.num_row_groups > 4
    assert file.read().to_pylist() == list(index)


def test_a_file_is_replaced_only_when_asked(store):
    write_index(f"{store.url}/index", {"a": 1, "b": 1}, options=store.options)
    urls, options = (f"{store.url}/index", f"{store.url}/out.jsonl"), store.options
    export_index(*urls, sources=["a"], storage_options=options)
    with pytest.raises(IndexExistsError, match="Pass overwrite=True"):
        export_index(*urls, sources=["b"], storage_options=options)
    assert Location.of(urls[1], options).read() == b'{"id": 0, "text": "a-0"}\n'
    export_index(*urls, sources=["b"], storage_options=options, overwrite=True)
    assert Location.of(urls[1], options).read() == b'{"id": 0, "text": "b-0"}\n'


def test_a_failed_export_leaves_nothing(tmp_path):
    index = write_index(tmp_path / "index", {"a": 100}, leaf_blocks=1)
    max((tmp_path / "index/leaves").iterdir()).unlink()
    for format in FORMATS:
        with pytest.raises(NotFoundError):
            export_index(index, tmp_path / f"out.{format}")
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("out.txt", {}, "Say which format"),
        ("out.csv.gz", {"format": "csv"}, "would not be compressed"),
        ("out", {"format": "parkuet"}, "Did you mean 'parquet'"),
        ("out.csv", {"sources": ["fotos"]}, "Did you mean 'photos'"),
        ("out.csv", {"columns": ["txt"]}, "Did you mean 'text'"),
        ("out.csv", {"columns": []}, "at least one column"),
        ("index", {"format": "csv", "overwrite": True}, "is a folder"),
        ("index/index.json", {"format": "csv", "overwrite": True}, "a part of the index"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, options, message):
    with pytest.raises(ArgumentError, match=message):
        export_index(write_index(tmp_path / "index", {"photos": 1}), tmp_path / name, **options)


def test_http_is_refused(tmp_path, http):
    with pytest.raises(StorageError, match="read-only"):
        export_index(write_index(tmp_path, {"a": 1}), f"{http.url}/out.csv")


@pytest.mark.parametrize(
    ("last", "where"), [({"a": "=1+1"}, "field 'a' .* has '=1\\+1'"), ({"@b": "x"}, "header")]
)
def test_a_formula_stops_a_csv_export_and_leaves_no_file(tmp_path, last, where):
    index = build([dict.fromkeys(last, "plain")] * 5 + [last], block_rows=2)
    advice = "escape_formulas=True .* escape_formulas=False .* jsonl and parquet"
    with pytest.raises(ArgumentError, match=f"{where}.*{advice}"):
        export_index(index, tmp_path / "a.csv")
    assert not list(tmp_path.iterdir())


def test_formulas_are_kept_or_made_text_as_asked(tmp_path):
    risky = ["=1+1", "@SUM(A1)", "+a", "-2+3", "\t=1", "=a\n=b"]
    rows = [{"=name": text, "n": -1} for text in [*risky, "a=b", "", "'x"]]
    index = build(Source(rows, attributes={"kind": "plain"}), block_rows=2)
    assert list(rebuilt(index, "csv")) == list(index)
    assert export_index(index, tmp_path / "a.csv", escape_formulas=True).formulas == 7
    with open(tmp_path / "a.csv", newline="") as file:
        names, numbers, _ = zip(*csv.reader(file), strict=True)
    assert list(names) == ["'=name", *(f"'{text}" for text in risky), "a=b", "", "'x"]
    assert set(numbers) == {"n", "-1"}
    with pytest.raises(ArgumentError, match="is for CSV"):
        export_index(index, tmp_path / "a.jsonl", escape_formulas=True)


@pytest.mark.parametrize("format", [*FORMATS, "scepter"])
@pytest.mark.parametrize("remote", [False, True])
def test_an_output_that_cannot_grow_is_named(tmp_path, format, remote):
    index = write_index(tmp_path / "index", {"a": 5000}, run_rows=512)
    output = f"memory://{uuid.uuid4().hex}/out" if remote else tmp_path / "out"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(StorageError, match=f"Could not write (to )?{output}: ") as raised:
            export_index(index, output, format=format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ("TMPDIR" in str(raised.value)) == remote
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


@pytest.fixture
def split_index():
    rows = [{"n": n, "part": "val" if n < 2 else "train"} for n in range(5)]
    return build(Source(rows, split_field="part", columns=["n"]))


def test_with_several_splits_an_export_asks_which(split_index, tmp_path):
    out = tmp_path / "out.jsonl"
    with pytest.raises(ArgumentError, match=r"splits train, val.*split='train'.*split='all'"):
        export_index(split_index, out)
    with pytest.raises(ArgumentError, match="SCEPTER's files have no splits"):
        export_index(split_index, out, format="scepter", split="all")
    assert not out.exists()
    assert export_index(split_index, out, split="train").records == 3
    assert export_index(split_index.with_split("val"), out, overwrite=True).records == 2


@pytest.mark.parametrize("format", FORMATS)
def test_all_splits_come_back_as_they_were(split_index, tmp_path, format):
    done = export_index(split_index, tmp_path / f"out.{format}", split="all", columns=["n"])
    again = build(tmp_path / f"out.{format}", **done.build_options)
    assert done.build_options["split_field"] == "split"
    found = {name: [record["n"] for record in again.with_split(name)] for name in again.splits}
    assert found == {"train": [2, 3, 4], "val": [0, 1]}


def test_the_column_of_splits_replaces_no_field(tmp_path):
    index = build([{"split": "left"}])
    export_index(index, tmp_path / "out.jsonl", split="all")
    written = json.loads((tmp_path / "out.jsonl").read_text())
    assert written == {"split": "left", "index_split": "train"}


def test_an_export_says_if_a_default_made_its_order_random(split_index, tmp_path):
    def shuffled(choice):
        source = replace(split_index.root.all_sources[0], shuffle=choice, shuffled=True)
        return Index(split_index.folder, replace(split_index.root, all_sources=(source,)))

    with pytest.warns(MlindexWarning, match="random order.*shuffle=False"):
        export_index(shuffled(None), tmp_path / "a.jsonl", split="train")
    assert export_index(shuffled(None), tmp_path / "b.jsonl", split="val").records == 2
    assert export_index(shuffled(True), tmp_path / "c.jsonl", split="train").records == 3
