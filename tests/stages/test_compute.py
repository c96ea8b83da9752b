import datetime
import subprocess
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import ArgumentError, ManifestError, MissingExtraError, build_index
from mlindex.engine.records import Records
from mlindex.stages.compute import computed

NOON = datetime.datetime(2024, 3, 1, 12, tzinfo=datetime.UTC)
TABLE = pa.table(
    {
        "width": [3, 8],
        "Height": [4, None],
        "file": ["a.jpg", "b.jpg"],
        "tags": [[1, 2], []],
        "meta": [{"n": 1}, {"n": 2}],
        "the time": [NOON, NOON],
        "today": [1, 2],
    }
)


def values(sql, table=TABLE):
    class Piece:
        rows = len(table)
        read = staticmethod(lambda columns: table.to_batches())

    (piece,) = computed(Records.of(table.schema, [Piece]), "new", sql, f"`compute` {sql}").pieces
    return pa.Table.from_batches(piece.read())["new"]


@pytest.mark.parametrize(
    ("sql", "expected", "kind"),
    [
        ("least(width, height)", [3, 8], pa.int64()),
        ("'s3://b/' || file -- a comment", ["s3://b/a.jpg", "s3://b/b.jpg"], pa.string()),
        ("width * 0.5", [1.5, 4.0], pa.float64()),
        ("[0.5]", [[0.5], [0.5]], pa.list_(pa.float64())),
        ("'oil'", ["oil", "oil"], pa.string()),
        ("meta.n + today", [2, 4], pa.int64()),
        ("[tag * 2 for tag in tags]", [[2, 4], []], pa.list_(pa.int64())),
        ("list_max(tags)", [2, None], pa.int64()),
        ("CASE WHEN width > 5 THEN 'a' ELSE 'b' END::ENUM('a', 'b')", ["b", "a"], pa.string()),
    ],
)
def test_an_expression_gives_each_record_a_value_of_a_plain_type(sql, expected, kind):
    column = values(sql)
    assert (column.to_pylist(), column.type) == (expected, kind)


def test_the_zone_is_utc_wherever_the_task_runs(out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        index = build_index(TABLE, out, compute={"hour": 'hour("the time")'})
    time.tzset()
    assert index[0]["hour"] == 12


def test_expressions_run_in_order_after_renaming_and_before_filters(out):
    compute = {"w": "w * 2", "area": "w * coalesce(Height, 1)"}
    options = {"rename": {"width": "w"}, "where": "area > 20", "columns": "w,area"}
    assert list(build_index(TABLE, out, compute=compute, **options)) == [{"w": 6, "area": 24}]


def test_fields_that_differ_only_in_case_are_told_apart_or_refused():
    table = pa.table({"url": ["a"], "URL": ["b"]})
    assert values("URL", table).to_pylist() == ["b"]
    with pytest.raises(ArgumentError, match="differ only in case"):
        values("url || URL", table)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("row_number() OVER ()", "a window is not allowed"),
        ("width / max(width)", r"max\(\) is not"),
        ("geomean(width)", r"geomean\(\) is not"),
        ("(SELECT 1)", "a subquery"),
        ("width IN (FROM read_csv('a.csv'))", "a subquery"),
        ("unnest(tags)", "unnest"),
        ("regexp_split_to_table(file, 'a')", "regexp_split_to_table"),
        ("RANDOM() < 0.5", "random"),
        ("uuid()", "uuid"),
        ("now()", "now"),
        ("ago(INTERVAL 1 DAY)", "ago"),
        ("current_date", "current_date"),
        ("COLUMNS(*)", "COLUMNS"),
        ("1), (2", "more than one expression"),
        ("1) FROM range(9) WHERE (true", "more than one expression"),
        ("1); SELECT (2", "more than one expression"),
        ("width +", "syntax error"),
        ("widht", "The fields are width, Height"),
        ("read_text('a.txt')", "read_text"),
    ],
)
def test_what_does_not_follow_from_one_record_is_refused(sql, message):
    with pytest.raises(ArgumentError, match=message):
        values(sql)


def test_a_value_that_fails_is_named(out):
    with pytest.raises(ManifestError, match=r"compute=.*'a\.jpg'"):
        build_index(TABLE, out, compute={"n": "file::INT"})


def test_a_missing_duckdb_is_named(out, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(MissingExtraError, match="'sql' extra"):
        build_index(TABLE, out, compute={"n": "width + 41"})


@pytest.mark.slow
def test_the_command_exits_cleanly_though_its_threads_used_duckdb(tmp_path):
    pq.write_table(TABLE, tmp_path / "a.parquet")
    command = [sys.executable, "-m", "mlindex", "build", "a.parquet", "-o", "index", "--overwrite"]
    for _ in range(3):
        subprocess.run([*command, "--compute", "n=width + 1"], cwd=tmp_path, check=True)
