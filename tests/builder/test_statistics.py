import datetime
import decimal
import math
import random
import shutil
from fractions import Fraction

import pyarrow as pa
import pytest

from mlindex import ArgumentError, CorruptIndexError, Index, build_index, gc_index, update_index
from mlindex.builder.statistics import Measure, measures, statistics_of
from mlindex.engine import tasks
from mlindex.index.statistics import FieldStatistics, read_statistics
from tests.builder.helpers import write_parts
from tests.test_released import FORMAT_1


def stored(index):
    """Each bucket's statistics, for the index's first source."""
    source = index.root.sources[0]
    found = read_statistics(index.folder, source)
    return {p.bucket: found.get(p.fingerprint) for p in source.partitions}


def measured(index, field):
    return measures(index.folder, index.root.sources[0], field)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([3, None, -5], (1, 2, -5, 3, -2, False)),
        ([2**63 - 1] * 3 + [-(2**63)], (0, 4, -(2**63), 2**63 - 1, 2**64 - 3, False)),
        (pa.array([2**64 - 1] * 2, pa.uint64()), (0, 2, 2**64 - 1, 2**64 - 1, 2**65 - 2, False)),
        (pa.array([127] * 9, pa.int8()), (0, 9, 127, 127, 1143, False)),
        ([0.5, math.nan, math.inf, None, -2.0], (1, 2, -2, 0.5, -1.5, False)),
        ([1e308, 5e-324, -1e308], (0, 3, -1e308, 1e308, Fraction(5e-324), False)),
        (pa.array([1.5], pa.float32()).cast(pa.float16()), (0, 1, 1.5, 1.5, 1.5, False)),
        ([decimal.Decimal("1.25")], (0, 1, 1.25, 1.25, 1.25, False)),
        (["é😀", "", None], (1, 2, 0, 2, 2, True)),
        ([[1, None], []], (0, 2, 0, 2, 2, True)),
        (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), (1, 1, 2, 2, 2, True)),
        (pa.array(['[1,"a,b"]', "7", "{", None], pa.json_()), (1, 1, 2, 2, 2, True)),
        (pa.array([None], pa.string()), (1, 0, None, None, 0, True)),
        ([datetime.date(2020, 1, 1), None], (1,)),
        ([True], (0,)),
        ([None, None], (2,)),
    ],
)
def test_numbers_are_measured_by_value_and_text_and_lists_by_length(values, expected):
    batch = pa.record_batch({"v": values})
    padded = pa.concat_batches([batch] * 3)[len(batch) : 2 * len(batch)]
    assert statistics_of(batch) == statistics_of(padded) == {"v": FieldStatistics(*expected)}


def test_a_structs_members_are_measured_unless_a_field_has_their_name():
    rows = [{"m": {"a": 1, "b": {"c": "xy"}}, "m.a": 7}, {"m": None, "m.a": 8}]
    found = statistics_of(pa.RecordBatch.from_pylist(rows))
    assert {name: (one.nulls, one.total) for name, one in found.items()} == {
        "m": (1, 0),
        "m.a": (0, 15),
        "m.b": (1, 0),
        "m.b.c": (1, 2),
    }


def test_sums_are_exact_however_tasks_and_appends_cut_the_records(tmp_path, monkeypatch):
    draw = random.Random(0)
    values = [draw.uniform(-1, 1) * 10.0 ** draw.randint(-20, 20) for _ in range(3000)]
    rows = pa.table({"v": values, "kind": [n % 2 for n in range(3000)]})
    whole = build_index(rows, tmp_path / "a", bucket="kind")
    monkeypatch.setattr(tasks, "TASK_BYTES", 2000)
    build_index(write_parts(tmp_path / "in", rows[:1999], [1, 700]), tmp_path / "b", bucket="kind")
    build_index(rows[1999:2000], tmp_path / "b", append=True)  # One bucket gets nothing.
    parts = build_index(rows[2000:], tmp_path / "b", append=True)
    assert parts.root.sources[0].statistics == whole.root.sources[0].statistics
    assert stored(parts)["1"]["v"].total == sum(map(Fraction, values[1::2]))


def test_the_file_holds_no_text_of_a_record_and_survives_gc(out):
    index = build_index([{"text": "a secret", "tags": ["another secret"]}], out)
    gc_index(out, keep_days=0)
    (file,) = out.glob("statistics/*")
    assert b"secret" not in file.read_bytes()
    assert stored(index)[None]["text"].maximum == 8
    file.write_bytes(file.read_bytes().replace(b"8", b"9"))
    with pytest.raises(CorruptIndexError, match="statistics"):
        stored(index)


def test_an_append_does_not_pass_off_the_new_records_statistics_as_those_of_all(tmp_path):
    old = shutil.copytree(FORMAT_1 / "index", tmp_path / "old")
    index = build_index({"art": [{"path": "new.png", "extra": [1, "x"]}]}, old, append=True)
    (art,) = [source for source in index.root.sources if source.name == "art"]
    with pytest.raises(ArgumentError, match=r"'art' has no statistics.*mlindex update"):
        measures(index.folder, art, "len(path)")


def test_an_index_that_lost_its_statistics_can_be_read_and_appended_to(out):
    build_index([{"v": 1}], out)
    shutil.rmtree(out / "statistics")
    assert stored(build_index([{"v": 2}], out, append=True)) == {None: None}
    assert list(Index.open(out)) == [{"v": 1}, {"v": 2}]


@pytest.mark.filterwarnings("ignore:.*without a value")
def test_a_measure_knows_its_buckets_edge_among_several_buckets(out):
    rows = pa.table({"lang": ["a/b"] * 4, "s": [1.0, 1.5, 9.0, None], "text": ["xy"] * 4})
    index = build_index(rows, out, bucket=["lang", "s:2,5"])
    assert measured(index, "s") == {
        "a%2Fb/<2": Measure(1.25, 2.5, 1.5, 0, 2),
        "a%2Fb/>=5": Measure(9, 9, 9, 0, None),
        "a%2Fb/__null__": Measure(0, 0, None, 1, None),
    }
    assert measured(index, "len(text)")["a%2Fb/<2"] == Measure(2, 4, 2, 0, None)


def test_an_edge_that_an_update_has_moved_values_past_is_not_given(out):
    build_index(pa.table({"s": [1.0, 4.0]}), out, bucket="s:2,9")
    update_index(out, compute={"s": "s * 2.125"})
    found = measured(Index.open(out), "s").values()
    assert [(one.largest, one.edge) for one in found] == [(2.125, None), (8.5, 9)]


@pytest.mark.parametrize(
    ("field", "message"),
    [("txet", "Did you mean 'text'"), ("text", r"write len\(text\)"), ("len(n)", "needs text")],
)
def test_a_field_that_cannot_be_counted_is_named(out, field, message):
    with pytest.raises(ArgumentError, match=f"Source 'default'.*{message}"):
        measured(build_index([{"text": "a", "n": 1}], out), field)
