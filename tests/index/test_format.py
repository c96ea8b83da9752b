"""The format can grow: splits need version 2, and members that we do not know are kept."""

import dataclasses
import json
import pickle

import pytest

from mlindex import ArgumentError, Index, build_index, export_index, gc_index, verify_index
from tests.commands import mlindex
from tests.indexes import commit, edit_root, write_index


@pytest.fixture
def split(tmp_path):
    """Source a holds out its bucket y as `val`, and source b holds out nothing."""
    index = write_index(tmp_path, {"a": {"x": 3, "y": 2}, "b": 4})
    a, b = index.root.all_sources
    x, y = a.partitions
    partitions = (dataclasses.replace(y, split="val", bucket="x"), x)
    commit(index.folder, [dataclasses.replace(a, partitions=partitions), b])
    return tmp_path


def stored(folder):
    return json.loads((folder / "index.json").read_text())


def texts(records):
    return [record["text"] for record in records]


def test_an_index_holds_one_split_and_train_by_default(split):
    train, val = Index.open(split), Index.open(split, split="val")
    assert texts(train) == ["a/x-0", "a/x-1", "a/x-2", "b-0", "b-1", "b-2", "b-3"]
    assert texts(val) == texts(train.with_split("val")) == ["a/y-0", "a/y-1"]
    assert [len(source) for source in val.sources.values()] == [2, 0]
    assert (val.splits, val.sources["b"].splits) == ({"train": 7, "val": 2}, {"train": 4})
    assert val.fingerprint != train.fingerprint
    assert "split 'val': 2 records" in repr(val)
    with pytest.raises(ArgumentError, match="Did you mean 'val'"):
        Index.open(split, split="valid")


def test_a_split_survives_pickling_and_a_source_can_stand_alone(split):
    val = Index.open(split, split="val")
    source = pickle.loads(pickle.dumps(val.sources["a"]))
    assert list(pickle.loads(pickle.dumps(val))) == list(source) == list(val)
    alone = Index(source.folder, source.root)
    assert (list(alone.sources), alone.split, list(alone)) == (["a"], "val", list(val))


def test_gc_and_verify_cover_every_split(split):
    assert gc_index(split, keep_days=0).removed == {}
    assert verify_index(split).records == 9
    for leaf in (split / "leaves").iterdir():
        leaf.unlink()
    assert len(verify_index(split).problems) == 3


def test_an_export_holds_one_split_and_says_so(split, tmp_path):
    out = tmp_path / "out.jsonl"
    assert export_index(split, out, split="val").records == 2
    assert export_index(Index.open(split, split="val"), out, overwrite=True).records == 2
    assert mlindex("export", split, "-o", out, "--overwrite", "--split", "val").status == 0
    assert texts(map(json.loads, out.read_text().splitlines())) == ["a/y-0", "a/y-1"]


def test_an_append_keeps_the_members_that_it_does_not_know(tmp_path):
    build_index({"a": [{"id": 1}], "b": [{"id": 2}]}, tmp_path)

    def add_members(root):
        root["later"] = {"k": [1]}
        for source in root["sources"]:
            source["later"] = source["partitions"][0]["later"] = source["name"]

    edit_root(tmp_path, add_members)
    build_index({"a": [{"id": 3}]}, tmp_path, append=True)
    root = stored(tmp_path)
    assert (root["version"], root["later"]) == (2, {"k": [1]})
    assert [(s["later"], s["partitions"][0]["later"]) for s in root["sources"]] == [
        ("a", "a"),
        ("b", "b"),
    ]
    build_index({"a": [{"id": 3}]}, tmp_path, overwrite=True)
    assert "later" not in (tmp_path / "index.json").read_text()
