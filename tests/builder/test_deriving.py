import shutil

import pyarrow as pa
import pytest

from mlindex import (
    ArgumentError,
    CorruptIndexError,
    Index,
    ManifestError,
    Source,
    build_index,
    verify_index,
)
from mlindex.stages.reading import StoredPiece
from tests import servers
from tests.builder.helpers import by_split, ids, records

HOLDOUT = {"holdout": {"val": 0.3}, "holdout_key": "id"}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    a = Source(
        records(0, 400),
        bucket="kind",
        attributes={"style": "oil"},
        bucket_attributes={"1": {"size": 1}},
    )
    sources = {"a": a, "b": records(400, 500)}
    return build_index(sources, tmp_path_factory.mktemp("origin"), block_rows=16, **HOLDOUT)


def everything(index):
    return {
        (split, name): list(source)
        for split in index.splits
        for name, source in index.with_split(split).sources.items()
    }


@pytest.mark.parametrize(("suffix", "block_rows"), [("", None), ("/index.json", 64)])
def test_sources_splits_buckets_and_attributes_carry_over(
    origin, out, small_tasks, suffix, block_rows
):
    index = build_index(origin.url + suffix, out, block_rows=block_rows)
    assert {p.run_rows for s in index.root.all_sources for p in s.partitions} == {block_rows or 16}
    assert everything(index) == everything(origin)
    assert index.fingerprint == origin.fingerprint
    assert verify_index(out)


def test_an_unchanged_source_is_copied_and_can_be_appended_to(origin, out, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(StoredPiece, "read")
        build_index(origin.url, out, select="b", attributes={"new": 1})
    index = build_index({"b": records(500, 600)}, out, append=True)
    whole = build_index({"b": records(400, 600)}, tmp_path / "b", attributes={"new": 1}, **HOLDOUT)
    assert (everything(index), index.fingerprint) == (everything(whole), whole.fingerprint)
    assert index.root.sources[0].statistics == whole.root.sources[0].statistics
    assert verify_index(out)


@pytest.mark.parametrize("options", [{}, {"columns": "id"}])
def test_a_damaged_origin_is_not_passed_on(out, tmp_path, options):
    origin = build_index(records(0, 99), tmp_path / "origin")
    (leaf,) = (tmp_path / "origin/leaves").iterdir()
    data = leaf.read_bytes()
    leaf.write_bytes(data[:600] + bytes(200) + data[800:])
    with pytest.raises(CorruptIndexError, match=leaf.name):
        build_index(origin.url, out, **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_stages_apply_to_every_split(origin, out, small_tasks, shuffle):
    options = {"where": "n < 450", "exclude": {"text": ["record 7"]}, "columns": "n"}
    index = build_index(origin.url, out, rename={"id": "n"}, shuffle=shuffle, **options)
    for place, old in everything(origin).items():
        kept = [one for one in old if one["id"] < 450 and one["id"] != 7]
        expected = [
            {"n": one["id"], **{k: v for k, v in one.items() if k not in ("id", "text", "kind")}}
            for one in kept
        ]
        found = everything(index)[place]
        assert (found != expected) == shuffle
        assert sorted(found, key=str) == sorted(expected, key=str)


def test_options_replace_what_would_carry_over(origin, out):
    options = {"bucket": "id:200", "attributes": {"style": "ink"}, "select": "a"}
    index = build_index(origin.url, out, holdout={"test": 0.1}, holdout_key="text", **options)
    assert list(index.splits) == ["train", "test", "val"]
    assert sum(index.splits.values()) == 400
    assert list(index.sources["a"].buckets) == ["<200", ">=200"]
    assert {(record["style"], "size" in record) for record in index} == {("ink", False)}


@pytest.mark.parametrize(
    ("name", "options", "names"),
    [
        ("default", {"select": "b"}, ["b"]),
        ("x", {"select": "b"}, ["x"]),
        ("x", {}, ["x/a", "x/b"]),
        ("default", {"select": "b", "source_by": "kind"}, ["b/0", "b/1", "b/2"]),
    ],
)
def test_a_name_replaces_one_sources_and_goes_before_several(origin, out, name, options, names):
    index = build_index({name: origin.url}, out, **options)
    assert list(index.sources) == names
    assert set(by_split(index)["val"]) <= set(by_split(origin)["val"])


def test_indexes_are_merged_by_their_sources_names(out, tmp_path):
    narrow = pa.table({"n": pa.array([1], pa.int8()), "t": ["x"]})
    one = build_index({"a": narrow, "b": records(0, 1)}, tmp_path / "one")
    two = build_index({"a": [{"t": "y", "n": 300}]}, tmp_path / "two")
    index = build_index([one.url, two.url], out)
    assert list(index) == [{"n": 1, "t": "x"}, {"n": 300, "t": "y"}, *records(0, 1)]


@pytest.mark.parametrize(
    ("theirs", "cure", "message"),
    [
        (HOLDOUT, HOLDOUT, "split in different ways"),
        ({"bucket": "kind"}, {"bucket": "kind"}, "different buckets"),
        ({"attributes": {"a": 1}}, {"attributes": {"a": 2}}, "differ in the attribute 'a'"),
    ],
)
def test_sources_that_differ_are_merged_only_once_told_how(out, tmp_path, theirs, cure, message):
    one = build_index(records(0, 30), tmp_path / "one")
    two = build_index(records(30, 60), tmp_path / "two", **theirs)
    with pytest.raises(ArgumentError, match=message):
        build_index([one.url, two.url], out)
    assert sum(build_index([one.url, two.url], out, **cure).splits.values()) == 60


def test_an_append_to_a_derived_source_is_split_and_bucketed_as_the_origin_was(origin, out):
    build_index(origin.url, out, select="a", rename={"id": "n"})
    index = build_index({"a": records(400, 500)}, out, append=True)
    assert {split: sorted(found) for split, found in by_split(index, "n").items()} == {
        split: sorted(found) for split, found in by_split(origin).items()
    }
    assert all(record["__bucket__"] == str(record["kind"]) for record in index)


def test_an_index_is_appended_once_and_by_the_sources_own_rules(origin, out):
    build_index({"b": records(0, 100)}, out, holdout={"dev": 0.5}, holdout_key="id")
    for _ in range(2):
        index = build_index(origin.url, out, select="b", append=True, splits=False)
        assert (index.version, list(index.splits)) == (2, ["train", "dev"])
    assert sum(index.splits.values()) == 200


def test_what_could_put_a_key_in_two_splits_is_refused(origin, out, tmp_path):
    with pytest.raises(ArgumentError, match="would change 'n', the key"):
        build_index(origin.url, out, rename={"id": "n"}, compute={"n": "n % 2"})
    with pytest.raises(ArgumentError, match="would change 'id', the key"):
        build_index(origin.url, out, join=[{"kind": 0, "id": 1}], on="kind")
    with pytest.raises(ManifestError, match="changed 'id', the key"):
        build_index(origin.url, out, transform=lambda b: b.set_column(0, "id", b["kind"]))

    keyless = build_index(origin.url, tmp_path / "keyless", select="b", columns="text")
    build_index(keyless.url, out)
    with pytest.raises(ArgumentError, match="cannot be split alike"):
        build_index({"b": [{"text": "record 400"}]}, out, append=True)

    build_index({"b": records(0, 9)}, out, overwrite=True)
    with pytest.raises(ArgumentError, match="a key could end up in two splits"):
        build_index(origin.url, out, select="b", append=True)


def test_an_index_may_be_derived_into_itself(origin, out):
    shutil.copytree(origin.url, out)
    index = build_index(out, out, select="a", where="id < 9", replace=True)
    assert sorted(n for found in by_split(index).values() for n in found) == [
        *range(9),
        *range(400, 500),
    ]
    assert everything(Index.open(out, version=1)) == everything(origin)


def test_an_index_is_read_from_any_store(out, store):
    old = build_index(records(0, 50), store.url, storage_options=store.options)
    index = build_index(Source(store.url, storage_options=store.options), out, where="id > 0")
    assert list(index) == list(old)[1:]


def test_an_index_is_read_over_http(origin, out):
    with servers.http_server(origin.url.rpartition("/")[0]) as server:
        index = build_index(f"{server.url}/{origin.url.rpartition('/')[2]}", out)
    assert index.fingerprint == origin.fingerprint


def test_an_index_object_stays_an_iterable_of_dicts(out, tmp_path):
    old = build_index({"a": records(0, 2), "b": records(2, 4)}, tmp_path / "old")
    index = build_index(old, out)
    assert (list(index.sources), ids(index)) == (["default"], [0, 1, 2, 3])


def test_a_mistaken_input_is_refused(origin, out, tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n")
    for inputs, options, message in [
        (origin.url, {"select": "c"}, "Known: 'a', 'b'"),
        (tmp_path / "a.csv", {"select": "a"}, "no input is one"),
        ([tmp_path / "a.csv", origin.url], {}, "together with other inputs"),
        (origin.url, {"types": "id=str"}, "`types` says how to read a manifest"),
        ([origin.url, origin.url + "/"], {}, "named twice"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            build_index(inputs, out, **options)


def test_an_index_may_be_called_like_a_manifest(out, tmp_path, http):
    old = build_index(records(0, 3), tmp_path / "laion.parquet")
    for given in (old.url, f"{http.url}/laion.parquet"):
        assert list(build_index(given, out, overwrite=True)) == list(old)


def test_an_opened_index_is_not_taken_for_its_training_records_alone(tmp_path):
    index = build_index(records(0, 40), tmp_path / "a", holdout={"val": 0.5}, holdout_key="id")
    with pytest.raises(ArgumentError, match=r"give its path.*iter\(index\)"):
        build_index(index, tmp_path / "b")
    assert build_index(str(index.folder), tmp_path / "b").splits == index.splits
    assert build_index(iter(index), tmp_path / "c").splits == {"train": len(index)}
