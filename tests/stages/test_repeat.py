from collections import Counter

import pyarrow as pa
import pytest

from mlindex import ArgumentError, ManifestError, build_index, update_index
from mlindex.stages import repeat
from tests.builder.helpers import by_split, ids, records, write_parts


def test_a_record_is_stored_so_many_times_and_its_copies_are_shuffled(out):
    found = ids(build_index(records(0, 60), out, repeat="kind"))
    assert Counter(found) == {n: n % 3 for n in range(60) if n % 3}
    assert found != sorted(found)
    assert ids(update_index(out, exclude={"id": [2]})) == [n for n in found if n != 2]


def test_a_fraction_is_a_chance_that_the_seed_decides(tmp_path, small_tasks):
    glob = write_parts(tmp_path / "in", records(0, 2000), [7, 900])
    one = ids(build_index(glob, tmp_path / "a", repeat=1.25))
    assert set(Counter(one).values()) == {1, 2}
    assert len(one) == pytest.approx(2500, abs=60)
    assert ids(build_index(records(0, 2000), tmp_path / "b", repeat="1.25")) == one
    assert Counter(ids(build_index(glob, tmp_path / "c", repeat=1.25, seed=1))) != Counter(one)


def test_held_out_records_come_once_and_appends_are_repeated_too(out):
    build_index(records(0, 30), out, repeat=3, holdout={"check": 0.3}, holdout_key="id")
    found = by_split(build_index(records(30, 60), out, append=True))
    assert set(Counter(found["train"]).values()) == {3}
    assert found["check"] == sorted(set(range(60)) - set(found["train"]))


def test_many_copies_of_a_large_record_come_in_small_batches(out, monkeypatch):
    sizes, take = [], repeat.take
    monkeypatch.setattr(
        repeat, "take", lambda batch, rows: sizes.append((some := take(batch, rows)).nbytes) or some
    )
    table = pa.table({"text": ["x" * 100_000, *["y"] * 999], "n": [300, *[1] * 999]})
    assert len(build_index(table, out, repeat="n")) == 1299
    assert max(sizes) <= 4 << 20


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("id - 1", "gives -1.0"),
        ("nullif(id, 1)", "gives None"),
        ("1e9", "must give 0 to"),
        ("text", "must give numbers"),
    ],
)
def test_a_weight_that_is_no_count_is_refused(out, sql, message):
    with pytest.raises((ArgumentError, ManifestError), match=message):
        build_index(records(0, 3), out, repeat=sql)


def test_weights_on_an_index_that_has_some_are_new_or_multiply_as_asked(tmp_path):
    build_index(records(0, 5), first := tmp_path / "a", repeat=2)
    with pytest.raises(ManifestError, match="repeated records already"):
        build_index(first, tmp_path / "b", repeat=3)
    assert len(build_index(first, tmp_path / "b", repeat=3, unique="id")) == 15
    assert len(build_index(first, tmp_path / "c", repeat=3, copies="add")) == 30
