"""Old rows are found again through any chain of appends and updates."""

import pickle
import shutil
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlindex import Index, StateError, build_index
from mlindex.index import lineage as stored
from mlindex.index.lineage import Drops, DropsReader, DropsWriter, Lineage, RowMap
from mlindex.storage import Location
from tests.indexes import with_rows, without_rows, write_index

NAME = ("a", None)


def since(then, now):
    (partition,) = then.root.sources[0].partitions
    return Lineage(now.folder, now.root).since(*NAME, partition.rows, partition.fingerprint)


@settings(max_examples=25, deadline=None)
@given(st.data())
def test_every_earlier_version_maps_to_todays_rows(data):
    with tempfile.TemporaryDirectory() as url, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "_BLOCK_DROPS", 3)
        patch.setattr(stored, "_LEAF_BLOCKS", 2)
        patch.setattr("mlindex.index.lineage._MOST_HELD_OF_ONE", data.draw(st.integers(0, 30)))
        versions = [write_index(url, {"a": 30, "b": 5})]
        for step in data.draw(st.lists(st.sampled_from(["append", "drop", "other"]), max_size=5)):
            index, size = versions[-1], len(versions[-1].sources["a"])
            if step == "drop" and size:
                rows = st.sets(st.integers(0, size - 1), min_size=1) | st.just(range(size))
                versions.append(without_rows(index, {NAME: data.draw(rows)}))
            elif step == "other":
                versions.append(without_rows(index, {("b", None): [0]}))
            else:
                versions.append(with_rows(index, {NAME: data.draw(st.integers(1, 20))}))
        today = [record["id"] for record in versions[-1].sources["a"]]
        for number, then in enumerate(versions):
            if not (ids := [record["id"] for record in then.sources["a"]]):
                continue
            rows = pickle.loads(pickle.dumps(since(then, versions[-1])))
            expected = [today.index(id_) if id_ in today else -1 for id_ in ids]
            gone = [row for row, new in enumerate(expected) if new < 0]
            assert rows.new_rows(range(len(ids))[::-1]).tolist() == expected[::-1]
            assert rows.kept == len(ids) - len(gone)
            assert rows.emptied == any(not len(v.sources["a"]) for v in versions[number:])
            start = data.draw(st.integers(0, len(ids)))
            stop = data.draw(st.integers(start, len(ids)))
            assert rows.dropped_before(start) == sum(row < start for row in gone)
            assert rows.dropped_within(start, stop).tolist() == [
                r for r in gone if start <= r < stop
            ]
            old = [ids.index(id_) if id_ in ids else None for id_ in today]
            assert list(map(rows.old_row, range(len(today)))) == old


def test_a_rebuild_ends_the_lineage_unless_its_records_are_the_same(tmp_path):
    def build(ids, **options):
        return build_index({"a": [{"id": n} for n in ids]}, tmp_path, **options)

    first = build([1, 2])
    build([3], append=True)
    assert since(first, build([1, 2, 3], overwrite=True)) == RowMap(2, 1024)
    assert since(first, build([7, 8, 9], overwrite=True)) is None


def test_one_row_of_many_millions_costs_one_block(tmp_path):
    folder, rows = Location.of(tmp_path), 2**40
    dropped = np.arange(3_000_000) * 300_007 + 5
    writer = DropsWriter(folder, rows)
    for part in np.array_split(dropped, 7):
        writer.add(part)
    top = writer.finish()
    fresh = folder.reconnected()
    drops = Drops(DropsReader(fresh), top)
    assert drops.before(2**39) == dropped.searchsorted(2**39)
    assert fresh.traffic.requests == top.height + 1 == 3
    assert drops.before(rows) == len(dropped)
    assert drops.within(dropped[4090], dropped[4100]).tolist() == dropped[4090:4100].tolist()


def test_without_the_dropped_rows_a_state_is_refused(tmp_path):
    old = write_index(tmp_path, {"a": 30})
    without_rows(old, {NAME: [3]})
    since(old, Index.open(tmp_path)).check()
    shutil.rmtree(tmp_path / "drops")
    with pytest.raises(StateError, match="drops/"):
        since(old, Index.open(tmp_path)).check()
