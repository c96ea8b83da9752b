import random
import types

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import ArgumentError, ManifestError, MlindexWarning, Source, build_index
from mlindex.engine import lookup, spills
from tests.builder.helpers import records, write_parts


def test_fields_are_added_or_replaced_and_the_unmatched_keep_theirs(out, capsys):
    theirs = [
        {"key": 2, "text": "new", "score": 0.5},
        {"key": 0, "text": None, "score": 0.25},
        {"key": 9, "text": "unused", "score": 1.0},
        {"key": None, "text": "no key", "score": 1.0},
    ]
    ours = [*records(0, 3), {"id": None, "text": "no key either", "kind": 0}]
    index = build_index(ours, out, join=theirs, on="id=key", progress=True)
    assert list(index) == [
        {"id": 0, "text": None, "kind": 0, "score": 0.25},
        {"id": 1, "text": "record 1", "kind": 1, "score": None},
        {"id": 2, "text": "new", "kind": 2, "score": 0.5},
        {"id": None, "text": "no key either", "kind": 0, "score": None},
    ]
    note = "2 records matched and 2 did not; 2 of its 4 rows matched nothing; it replaced text"
    assert note in capsys.readouterr().err


@pytest.mark.parametrize("key", [int, str])
def test_a_join_larger_than_memory_equals_a_plain_one(
    out, tmp_path, small_tasks, monkeypatch, capsys, key
):
    choose = random.Random(0)
    ours = [{"n": n, "k": key(choose.choice([7, choose.randrange(900)]))} for n in range(1200)]
    theirs = {key(n): [n] * (n % 4) for n in choose.sample(range(1000), 600)}
    table = [{"k": k, "items": items} for k, items in theirs.items()]
    held, find = [], lookup.Entries.find
    monkeypatch.setattr(
        lookup.Entries, "find", lambda s, *a: held.append(len(s.high)) or find(s, *a)
    )
    monkeypatch.setattr(spills, "_ROUND_BITS", 1)  # So that it takes several rounds.
    monkeypatch.setattr(spills, "_SPARE_BITS", 0)
    index = build_index(
        write_parts(tmp_path / "ours", ours, range(170, 1200, 170)),
        out,
        join=write_parts(tmp_path / "theirs", table, [100, 350]),
        on="k",
        progress=True,
    )
    assert list(index) == [{**one, "items": theirs.get(one["k"])} for one in ours]
    assert max(held) < 200
    unused = len(theirs.keys() - {one["k"] for one in ours})
    assert f"; {unused} of its 600 rows matched nothing" in capsys.readouterr().err


def test_hashes_that_share_their_high_half_are_told_apart():
    high, low = (np.array(half, np.uint64) for half in ([5, 3, 5, 5, 5, 9], [4, 1, 2, 4, 8, 1]))
    cell = types.SimpleNamespace(read=lambda: [lookup.hashed_batch({}, high, low)])
    entries = lookup.Entries.of(cell)
    assert [(entries.high[at], entries.low[at]) for at in entries.repeats] == [(5, 4)]
    asked = (np.array(half, np.uint64) for half in ([5, 5, 5, 9, 10, 0], [8, 3, 2, 2, 1, 1]))
    assert entries.find(*asked).tolist() == [3, -1, 1, -1, -1, -1]


@pytest.mark.parametrize("rows", [3, 2000])
def test_a_key_that_the_table_has_twice_is_named(out, small_tasks, rows):
    table = [{"text": f"record {n}", "score": n} for n in [*range(rows), 1]]
    with pytest.raises(ManifestError, match="key text = 'record 1' more than once"):
        build_index(records(2, 3), out, join=table, on="text")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([7, 8], "7"),
        ([7, 8], "007"),
        ([7, 8], "7.0"),
        (["7", "007"], "7"),
        (["007", "7"], "007"),
        (["2101.10000", "2101.1"], "2101.10000"),
        ([7.0, float("nan")], "7"),
        ([7, "x"], "7"),
        ([1e15, 7.5], "1000000000000000"),
    ],
)
def test_keys_match_by_their_text(out, tmp_path, ours, theirs):
    (tmp_path / "t.csv").write_text(f"id,found\n{theirs},yes\n")
    source = Source([{"id": one} for one in ours], types={"id": "json"} if "x" in ours else None)
    index = build_index(source, out, join=tmp_path / "t.csv", on="id")
    assert [record["found"] for record in index] == ["yes", None]


def test_a_negative_key_is_not_a_large_unsigned_one(out):
    theirs = pa.table({"id": pa.array([2**64 - 1, 1], pa.uint64()), "found": [True, True]})
    index = build_index([{"id": -1}, {"id": 1}], out, join=theirs, on="id")
    assert [record["found"] for record in index] == [None, True]


def test_many_records_may_ask_for_one_long_value(out, monkeypatch):
    monkeypatch.setattr(lookup, "_BATCH_BYTES", 10_000)
    sizes = []

    def note(batch):
        sizes.append(batch.nbytes)
        return batch

    table = [{"k": n, "text": "x" * (5000 if n == 0 else 1)} for n in range(500)]
    index = build_index([{"k": 0}] * 100, out, join=table, on="k", transform=note)
    assert list(index) == table[:1] * 100
    assert max(sizes) < 11_000


def test_joins_run_in_turn_on_any_input_with_options_of_its_own(out, tmp_path):
    kinds = build_index([{"kind": n, "name": f"kind {n}"} for n in range(3)], tmp_path / "kinds")
    names = Source(
        ({"title": f"kind {n}", "id": n * 10, "junk": 0} for n in range(3)),
        rename={"id": "code"},
        columns=["code"],
    )
    sources = {"a": records(1, 2), "b": records(2, 3)}
    index = build_index(sources, out, join=[kinds.url, names], on=["kind", "name=title"])
    assert list(index) == [
        {**one, "name": f"kind {one['id']}", "code": one["id"] * 10} for one in records(1, 3)
    ]


def test_later_stages_see_the_joined_fields(out, tmp_path):
    pq.write_table(pa.table({"id": [0, 1, 2], "tier": ["a", "b", "c"]}), tmp_path / "t.parquet")
    options = {"where": ["tier != b", "tier != null"], "exclude": {"tier": ["c"]}, "columns": "id"}
    index = build_index(records(0, 4), out, join=tmp_path / "t.parquet", on="id", **options)
    assert list(index) == [{"id": 0}]


def test_a_join_that_matches_nothing_gets_a_warning(out):
    with pytest.warns(MlindexWarning, match="matched no record on id"):
        build_index(records(0, 3), out, join=[{"id": 5, "score": 1}], on="id")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"join": [{"id": 1, "a": 1}]}, "must be given together"),
        ({"join": "a.csv", "on": ["id", "kind"]}, "exactly one field"),
        ({"join": [{"id": 1, "a": 1}], "on": "id="}, "KEY or OURS=THEIRS"),
        ({"join": [{"id": 1, "a": 1}], "on": "idd"}, "Did you mean 'id'"),
        ({"join": [{"key": 1, "a": 1}], "on": "id"}, "`join` .*Unknown field 'id'"),
        ({"join": [{"id": 1}], "on": "id"}, "no field to add.*`include`"),
        ({"join": [{"id": [1], "a": 1}], "on": "id"}, "a key must be text"),
        ({"join": [{"id": 1, "text": 1}], "on": "id"}, "int64 in the field 'text'"),
        ({"join": Source([{"id": 1}], where="id>1"), "on": "id"}, "cannot have `where`"),
    ],
)
def test_a_join_that_cannot_work_is_refused(out, options, message):
    with pytest.raises(ArgumentError, match=message):
        build_index(records(0, 3), out, **options)
