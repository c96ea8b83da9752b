import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

from mlindex import (
    ArgumentError,
    ConflictError,
    Index,
    MlindexWarning,
    NotFoundError,
    Source,
    StorageError,
    build_index,
    gc_index,
    update_index,
    verify_index,
)
from mlindex.builder.commit import Transaction
from mlindex.index.lineage import Lineage
from mlindex.index.statistics import read_statistics
from tests.builder.helpers import ids, records
from tests.commands import mlindex
from tests.indexes import write_index

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1/index"


def partitions(index):
    return [p for source in index.root.all_sources for p in source.partitions]


def statistics(index):
    return [read_statistics(index.folder, source) for source in index.root.all_sources]


def test_an_update_equals_a_build_of_the_records_that_are_left(store, small_tasks):
    options = {"storage_options": store.options}
    build_index(records(0, 300), f"{store.url}/a", bucket="kind", block_rows=16, **options)
    gone = {*range(0, 300, 7), *range(100, 200)}
    index = update_index(f"{store.url}/a", exclude={"id": gone}, **options)
    left = [record for record in records(0, 300) if record["id"] not in gone]
    fresh = build_index(left, f"{store.url}/b", bucket="kind", **options)
    assert list(Index.open(index.url, store.options)) == list(fresh)
    assert (index.fingerprint, statistics(index)) == (fresh.fingerprint, statistics(fresh))
    assert {partition.run_rows for partition in partitions(index)} == {16}
    assert (index.root.format_version, index.root.base_version) == (3, 2)
    assert verify_index(index.url, store.options).problems == {}


def test_every_old_row_is_found_again_in_every_split_after_gc(out, small_tasks):
    old = build_index(records(0, 600), out, bucket="kind", holdout={"val": 0.3}, holdout_key="id")
    before = {split: list(old.with_split(split)) for split in old.splits}
    update_index(out, exclude={"id": range(0, 600, 5)}, rename={"text": "caption"})
    build_index(records(600, 700), out, append=True)
    update_index(out, where="kind!=1")
    gc_index(out, keep_days=0)
    for split, rows in before.items():
        now = Index.open(out, split=split)
        lineage = Lineage(now.folder, now.root)
        for partition in old.with_split(split).root.sources[0].partitions:
            then = ids(r for r in rows if r["__bucket__"] == partition.bucket)
            today = ids(r for r in now if r["__bucket__"] == partition.bucket)
            found = lineage.since(
                "default", partition.bucket, partition.rows, partition.fingerprint
            )
            expected = [today.index(n) if n % 5 and n % 3 != 1 else -1 for n in then]
            assert found.new_rows(range(len(then))).tolist() == expected
            assert found.emptied == (partition.bucket == "1")
    assert verify_index(out).problems == {}


def test_only_what_changes_is_written_again(out):
    old = build_index({"a": Source(records(0, 9), bucket="kind"), "b": records(0, 9)}, out)
    new = update_index(out, ["a"], exclude={"id": [4]})
    assert [a == b for a, b in zip(partitions(old), partitions(new), strict=True)] == [
        *(True, False, True),
        True,
    ]
    assert [(change.source, change.bucket) for change in new.root.lineage] == [("a", "1")]
    assert new.root.all_sources[1] == old.root.all_sources[1]


def test_fields_change_and_records_keep_their_places(out, tmp_path):
    old = build_index(Source(records(0, 9), attributes={"style": "ink"}), out, bucket="kind")
    (tmp_path / "new.csv").write_text("id,caption\n4,a cat\n5,a dog\n")
    new = update_index(
        out,
        rename={"text": "caption"},
        join=tmp_path / "new.csv",
        on="id",
        compute={"kind": "kind + 10"},
    )
    assert ids(new) == ids(old)
    assert new[4] == {"id": 4, "caption": "a cat", "kind": 11, "style": "ink", "__bucket__": "1"}
    assert new[0]["caption"] == "record 0"
    assert [change.drops for change in new.root.lineage] == [None] * 3


def test_an_append_repeats_a_removal_and_goes_on_from_its_fingerprint(out, tmp_path):
    build_index(records(0, 6), out, bucket="kind")
    # It empties one bucket, and names a later record.
    update_index(out, exclude={"id": [1, 4, 6]}, allow_unmatched=True)
    grown = build_index(records(6, 9) + records(4, 5), out, append=True)
    fresh = build_index([records(0, 9)[n] for n in (0, 2, 3, 5, 7, 8)], tmp_path, bucket="kind")
    assert (list(grown), grown.fingerprint) == (list(fresh), fresh.fingerprint)


def contents(file):
    """A file's bytes, with a leaf's values uncompressed."""
    if file.suffix == ".arrow":
        return repr(pa.ipc.open_file(file.read_bytes()).read_all().to_pylist()).encode()
    return file.read_bytes()


@pytest.mark.parametrize("stage", ["exclude", "include"])
def test_after_gc_no_file_holds_a_removed_record(out, tmp_path, monkeypatch, stage):
    secret = {"key": "secret-key", "text": "zzz the secret text", "phone": 987654321987}
    rows = [{"key": f"k{n}", "text": f"text {n}", "phone": n} for n in range(50)]
    keys = [row["key"] for row in [*rows, secret]]
    unlisted = {"key": "unlisted", "text": "", "phone": 0}
    sources = {"a": [*rows[:20], secret], "b": [secret, *rows, unlisted]}
    build_index(sources, out, include={"key": keys})
    build_index({"a": rows[20:]}, out, append=True)
    with monkeypatch.context() as patch:  # An update that failed leaves copies of the record.
        patch.setattr(Transaction, "commit", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            update_index(out, exclude={"key": ["k1"]})
    (tmp_path / "keys.txt").write_text("\n".join(keys[-1:] if stage == "exclude" else keys[:-1]))
    assert mlindex("update", out, f"--{stage}", f"key={tmp_path}/keys.txt").status == 0

    def holders():
        files = (file for file in out.rglob("*") if file.is_file())
        words = (b"secret", b"987654321987")
        return {file.parent.name for file in files if any(w in contents(file) for w in words)}

    assert holders() >= {"leaves", "statistics"}
    gc_index(out, keep_days=0)
    assert holders() == set()
    assert list(Index.open(out)) == rows + rows
    assert verify_index(out).problems == {}


def test_it_adds_statistics_and_changes_nothing_else(out, tmp_path, small_tasks):
    old = Index.open(shutil.copytree(FORMAT_1, out))
    new = update_index(out)
    assert (new.version, new.root.base_version, partitions(new)) == (3, 1, partitions(old))
    assert [s.inputs for s in new.root.all_sources] == [s.inputs for s in old.root.all_sources]
    derived = build_index(out, tmp_path / "derived")
    assert statistics(new) == statistics(derived) != statistics(old)
    assert update_index(out).version == 3


def test_damaged_statistics_are_worked_out_again(out):
    expected = statistics(build_index(records(0, 9), out))
    next((out / "statistics").iterdir()).write_text("{}")
    assert not verify_index(out)
    assert statistics(update_index(out)) == expected
    assert verify_index(out)


def test_a_source_that_cannot_be_appended_to_can_be_updated(out):
    write_index(out, {"a": 20, "empty": 0})
    assert ids(update_index(out, where="id>16")) == [17, 18, 19]


def test_an_update_without_effect_warns_and_keeps_the_base_version(out):
    build_index(records(0, 9), out)
    with pytest.warns(MlindexWarning, match="dropped no record"):
        index = update_index(out, where="id < 99")
    assert (index.version, index.root.base_version, len(index)) == (2, 1, 9)


def test_removing_everything_is_refused_and_emptying_a_source_warns(out):
    build_index({"a": records(0, 3), "b": records(3, 6)}, out)
    with pytest.raises(ArgumentError, match="would remove all of the index's 6 records"):
        update_index(out, where="id>9")
    with pytest.warns(MlindexWarning, match="'a' is empty"):
        index = update_index(out, where="id>2")
    assert (index.version, ids(index)) == (2, [3, 4, 5])
    assert ids(build_index({"a": records(0, 8)}, out, append=True)) == [3, 4, 5, 6, 7, 3, 4, 5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": ["fotos"]}, "Did you mean 'photos'"),
        ({"sources": {"photos": records(3, 5)}}, "call build_index with append=True"),
        ({"sources": []}, "at least one source"),
        ({"exlude": {"id": [1]}}, "Did you mean 'exclude'"),
        ({"bucket": "kind"}, "bucket"),
        ({"where": "idd>1"}, "Did you mean 'id'"),
        ({"rename": {"text": "style"}}, "attribute 'style'"),
        ({"engine": "rai"}, "Did you mean 'ray'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(out, options, message):
    build_index({"photos": records(0, 3)}, out, attributes={"style": "ink"})
    with pytest.raises(ArgumentError, match=message):
        update_index(out, **options)
    assert Index.open(out).version == 1


def test_a_source_without_the_field_stops_the_update_until_it_is_left_out(out):
    build_index({"a": records(0, 3), "b": [{"other": 1}]}, out)
    with pytest.raises(ArgumentError, match=r"Source 'b'.*'id'.*name them with `sources`"):
        update_index(out, exclude={"id": [1]})
    assert update_index(out, "a", exclude={"id": [1]}).version == 2


def test_there_must_be_an_index_that_can_be_written(tmp_path, http):
    with pytest.raises(NotFoundError, match="There is no index"):
        update_index(tmp_path, where="id>1")
    with pytest.raises(StorageError, match="read-only"):
        update_index(http.url, where="id>1")


def before_commit(monkeypatch, rival):
    """Let `rival` run between the next writer's work and its commit."""
    commit = Transaction.commit

    def hooked(*args, **options):
        monkeypatch.setattr(Transaction, "commit", commit)
        rival()
        return commit(*args, **options)

    monkeypatch.setattr(Transaction, "commit", hooked)


@pytest.mark.parametrize("first", ["append", "update"])
@pytest.mark.parametrize("source", ["a", "b"])
def test_a_racing_append_is_never_lost(out, monkeypatch, first, source):
    old = build_index({"a": records(0, 4), "b": records(0, 4)}, out)
    writers = {
        "append": lambda: build_index({source: records(4, 6)}, out, append=True),
        "update": lambda: update_index(out, ["a"], exclude={"id": [1, 5]}, allow_unmatched=True),
    }
    before_commit(monkeypatch, writers.pop(first))
    (second,) = writers.values()
    if source == "a":
        with pytest.raises(ConflictError, match="changed its source 'a'"):
            second()
        assert Index.open(out).version == 2
    index = second()
    found = {name: ids(view) for name, view in index.sources.items()}
    if source == "a":
        assert found == {"a": [0, 2, 3, 4], "b": [0, 1, 2, 3]}
    else:
        assert found == {"a": [0, 2, 3], "b": [0, 1, 2, 3, 4, 5]}
    lineage = Lineage(index.folder, index.root)
    maps = [lineage.since(s.name, None, 4, s.partitions[0].fingerprint) for s in old.root.sources]
    assert [rows.new_rows(range(4)).tolist() for rows in maps] == [[0, -1, 1, 2], [0, 1, 2, 3]]


def test_an_update_that_readers_never_saw_is_not_applied_twice(out):
    build_index(records(1, 3), out)
    update_index(out, compute={"id": "id * 10"})
    shutil.copy(out / "roots/1.json", out / "index.json")  # As a kill inside the commit leaves it.
    with pytest.raises(ConflictError, match="committed as version 2"):
        update_index(out, compute={"id": "id * 10"})
    assert ids(Index.open(out)) == [10, 20]


def test_damaged_drops_are_reported_and_those_of_no_update_are_collected(out):
    build_index(records(0, 9), out)
    update_index(out, where="id!=3")
    (leaf,) = (out / "drops/leaves").iterdir()
    stray = leaf.with_stem("0" * 32)
    stray.write_bytes(b"left over")
    removed = gc_index(out, keep_days=0).removed
    assert [path for path in removed if "drops" in path] == [f"drops/leaves/{stray.name}"]
    leaf.write_bytes(leaf.read_bytes()[:-1])
    assert list(verify_index(out).problems) == [f"drops/leaves/{leaf.name}"]
    build_index(records(20, 29), out, overwrite=True)
    assert verify_index(out)
    gc_index(out, keep_days=0)
    assert not any(path.is_file() for path in (out / "drops").rglob("*"))


def test_two_updates_that_drop_the_same_row_share_a_file_and_verify(out):
    build_index(records(0, 9), out)
    for gone in (1, 2):
        update_index(out, exclude={"id": [gone]})
    assert len(list((out / "drops/leaves").iterdir())) == 1
    assert verify_index(out).problems == {}


def test_the_command_says_what_it_did(out):
    build_index({"a": records(0, 9), "b": records(0, 9)}, out)
    outcome = mlindex("update", out, "--source", "a", "--where", "kind!=0", "--columns", "id")
    assert (outcome.status, outcome.out) == (0, "")
    assert "a: 6 records, after removing 3" in outcome.err
    assert "`mlindex gc`" in outcome.err
    assert "version 2, 15 records" in outcome.err
    assert Index.open(out)[0] == {"id": 1}
    assert mlindex("update", out, "--quiet").err == ""
    assert json.loads((out / "index.json").read_text())["version"] == 2
