import pickle

import numpy as np
import pytest

from mlindex import Index, MlindexError, NotFoundError, Source, build_index
from tests.indexes import write_huge_index, write_index


def texts(records):
    return [record["text"] for record in records]


@pytest.mark.parametrize(("fanout", "depth"), [(256, 1), (8, 2), (4, 3), (3, 4), (2, 6)])
def test_every_row_is_found_at_any_depth(tmp_path, fanout, depth):
    write_index(tmp_path, {"a": 257}, block_rows=[1, 7, 3, 13], leaf_blocks=3, fanout=fanout)
    index = Index.open(tmp_path)
    expected = [{"id": n, "text": f"a-{n}"} for n in range(257)]
    assert index.root.sources[0].partitions[0].top.height == depth
    assert list(index) == [index[n] for n in range(257)] == expected
    assert index.take(np.arange(257)[::-1]) == expected[::-1]


def test_rows_are_numbered_by_source_and_then_by_bucket(store):
    write_index(store.url, {"b": 2, "none": 0, "a": {"x": 1, "y": 100}}, options=store.options)
    index = Index.open(f"{store.url}/index.json", store.options)
    assert texts(index[:4]) == ["b-0", "b-1", "a/x-0", "a/y-0"]
    assert texts(index.take([-1, 0, 50, 0])) == ["a/y-99", "b-0", "a/y-47", "b-0"]
    assert index.sources["a"][1] == {"id": 0, "text": "a/y-0", "__bucket__": "y"}
    assert index.sources["a"].buckets == {"x": 1, "y": 100}
    assert [len(source) for source in index.sources.values()] == [2, 0, 101]
    assert list(pickle.loads(pickle.dumps(index))) == list(index)


def test_rows_past_two_to_the_32_resolve_rightly(tmp_path):
    index = write_huge_index(tmp_path, [36, 250, 250, 63])
    rows = [2**31, 2**32 - 1, 2**32, 2**32 + 1, 10**12, len(index) - 1]
    assert [record["id"] for record in index.take(rows)] == [row % 7168 for row in rows]


def test_a_missing_row_or_source_is_named(tmp_path):
    index = write_index(tmp_path, {"photos": 3})
    for row in (3, -4):
        with pytest.raises(IndexError, match=f"Row {row} is out of range") as caught:
            index[row]
        assert isinstance(caught.value, MlindexError)
    with pytest.raises(KeyError, match="Did you mean 'photos'"):
        index.sources["fotos"]


def test_a_missing_index_or_version_is_named(store):
    with pytest.raises(NotFoundError, match="There is no index at"):
        Index.open(store.url, store.options)
    write_index(store.url, {"a": 1}, options=store.options)
    assert Index.open(store.url, store.options, version=1).version == 1
    with pytest.raises(NotFoundError, match="has no version 2"):
        Index.open(store.url, store.options, version=2)


def test_a_row_costs_one_request_for_each_level(tmp_path, http):
    write_huge_index(tmp_path, [36, 250, 250, 63])
    assert Index.open(http.url)[10**12]["id"] == 10**12 % 7168
    folders = [request.path.partition("/")[0] for request in http.requests]
    assert folders == ["index.json", *["branches"] * 4, "leaves"]


@pytest.mark.parametrize("names", [["k0"], ["v1", "columns", "zip", "'}] + 1 / 0 #", "{x}\n\\"]])
def test_any_name_is_a_key_as_it_is(tmp_path, names):
    records = [{name: f"{name}{row}" for name in names} for row in range(3)]
    index = build_index(Source(records, attributes={"'": "{1 / 0}"}), tmp_path)
    assert list(index) == [{**record, "'": "{1 / 0}"} for record in records]
