import json

import pyarrow as pa
import pytest
import xxhash

from mlindex import ArgumentError, ManifestError, MlindexWarning, Source, build_index
from tests.builder.helpers import by_split, ids, records, write_parts

HOLDOUT = {"holdout": {"val": 0.2, "test": 0.1}, "holdout_key": "id"}


def test_a_split_follows_from_the_hash_of_the_keys_text(out, tmp_path, small_tasks):
    index = build_index(write_parts(tmp_path / "in", records(0, 900), [100, 500]), out, **HOLDOUT)
    expected = {"train": [], "test": [], "val": []}
    for n in range(900):
        place = xxhash.xxh3_64_intdigest(str(n).encode()) / 2**64
        expected["val" if place < 0.2 else "test" if place < 0.3 else "train"].append(n)
    assert by_split(index) == expected
    assert expected["val"][:6] == [0, 7, 9, 11, 14, 25]
    assert ids(index) == expected["train"]
    assert json.loads((out / "index.json").read_text())["format_version"] == 3


def test_equal_keys_stay_together_whatever_their_source_or_type(out):
    sources = {
        kind.__name__: [{"id": n, "key": kind(n % 50)} for n in range(100)]
        for kind in (int, str, float)
    }
    index = build_index(sources, out, holdout={"val": 0.3}, holdout_key="key", columns="id")
    held = {name: ids(one) for name, one in index.with_split("val").sources.items()}
    assert held["int"] == held["str"] == held["float"] != []
    assert {(n + 50) % 100 for n in held["int"]} == set(held["int"])


def test_one_more_split_leaves_the_earlier_as_they_were(tmp_path):
    one = build_index(records(0, 200), tmp_path / "a", holdout={"val": 0.2}, holdout_key="id")
    two = build_index(records(0, 200), tmp_path / "b", **HOLDOUT)
    assert by_split(one)["val"] == by_split(two)["val"]


def test_a_field_may_name_the_splits(out):
    rows = [{"id": n, "part": part} for n, part in enumerate(["val", "train", None, " val ", "7"])]
    with pytest.raises(ManifestError, match=r"no part, so its split is not known.*len\(part\) > 0"):
        build_index(rows, out, split_field="part", columns="id")
    assert len(build_index(rows, out / "dropped", split_field="part", where="len(part) > 0")) == 1
    index = build_index(rows, out, split_field="part", columns="id", splits=True)
    assert by_split(index) == {"train": [1, 2], "7": [4], "val": [0, 3]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_field": "kind"}, "no record in 'train'.* are '0', '1', '2'"),
        ({"holdout": {"val": 1e-9}, "holdout_key": "id"}, "no record in 'val'"),
    ],
)
def test_an_empty_split_gets_a_warning(out, options, message):
    with pytest.warns(MlindexWarning, match=message):
        build_index(records(0, 9), out, **options)


def test_splits_sources_buckets_and_a_shuffle_combine(out, tmp_path, small_tasks):
    glob = write_parts(tmp_path / "in", records(0, 600), [100, 350])
    options = {**HOLDOUT, "source_by": "kind", "bucket": "id:300", "shuffle": True}
    index = build_index({"web": glob}, out, **options)
    plain = by_split(build_index(glob, tmp_path / "plain", **HOLDOUT))
    assert list(index.sources) == ["web/0", "web/1", "web/2"]
    for split, expected in plain.items():
        for kind, source in enumerate(index.with_split(split).sources.values()):
            assert sorted(ids(source)) == [n for n in expected if n % 3 == kind] != ids(source)
            assert all((r["id"] < 300) == (r["__bucket__"] == "<300") for r in source)
    whole = build_index({"web": records(0, 600)}, tmp_path / "whole", **options)
    assert by_split(whole) == by_split(index)


def test_each_value_becomes_a_source_with_the_attributes(out):
    rows = [{"id": n, "lang": lang} for n, lang in enumerate(["en", "de", None, "en", " "])]
    with pytest.warns(MlindexWarning, match="2 records without a value.*'__null__'"):
        index = build_index(rows, out, source_by="lang", attributes={"web": True})
    found = {name: ids(source) for name, source in index.sources.items()}
    assert found == {"__null__": [2, 4], "de": [1], "en": [0, 3]}
    assert all(record["web"] for record in index)


def test_a_value_cannot_take_another_sources_name(out):
    by_lang = Source([{"lang": "en"}], source_by="lang")
    with pytest.raises(ArgumentError, match="Two sources would be called 'en'"):
        build_index({"default": by_lang, "en": records(0, 1)}, out)
    build_index({"en": records(0, 1)}, out)
    with pytest.raises(ArgumentError, match="Two sources would be called 'en'"):
        build_index(by_lang, out, append=True)


def test_a_sources_own_way_of_splitting_replaces_the_shared_one(out):
    own = Source(
        [{"id": 1, "part": "dev"}, {"id": 2, "part": "train"}], split_field="part", holdout={}
    )
    assert "dev" in build_index({"a": records(0, 50), "b": own}, out, **HOLDOUT).splits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"holdout": {"val": 0.1}}, "needs `holdout_key`"),
        ({"holdout_key": "id"}, "needs holdout="),
        ({"holdout": {"val": 10}}, "0.01 for 1%"),
        ({"holdout": {"val": "1%"}}, "0.01 for 1%"),
        ({"holdout": {"train": 0.9}}, "cannot name a split 'train'"),
        ({"holdout": {"val": 0.5, "test": 0.5}}, "must leave a share"),
        ({**HOLDOUT, "holdout_key": "tags"}, "a key must be text"),
        ({"split_field": "id"}, "more than 64 values"),
        ({"source_by": "id"}, "more than 4,096 values"),
        ({"source_by": "odd"}, "must be printable"),
    ],
)
def test_a_division_that_cannot_work_is_refused(out, options, message):
    table = pa.table({"id": range(5000), "tags": [[1]] * 5000, "odd": ["a\x1b"] * 5000})
    with pytest.raises((ArgumentError, ManifestError), match=message):
        build_index(table, out, **options)
