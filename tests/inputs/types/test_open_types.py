"""A field whose first shard shows no type takes the one that an append brings."""

import json
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import Index, ManifestError, MultiLevelBatchSampler, build_index, update_index
from mlindex.cli import main

FIRST_AND_LATER = [
    (None, 3),
    (None, "a"),
    (None, [1.5]),
    (None, {"a": 1}),
    ([], [1, 2]),
    ([], [{"box": [1, 2], "label": "cat"}]),
    ([[]], [[True]]),
    ({"a": 1, "b": None}, {"a": 2, "b": 0.5}),
]


def shard(folder, form, name, values, **more):
    records = [{"id": f"{name}{n}", "x": value, **more} for n, value in enumerate(values)]
    if form == "dicts":
        return records
    path = folder / f"{name}.{form}"
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def values(index):
    return [record["x"] for record in index]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "dicts"])
@pytest.mark.parametrize(("first", "later"), FIRST_AND_LATER, ids=str)
def test_an_append_gives_what_one_build_would(tmp_path, form, first, later):
    parts = {"a": first, "b": first, "c": later}
    shards = [shard(tmp_path, form, name, [value] * 2) for name, value in parts.items()]
    for one in shards:
        index = build_index(one, tmp_path / "index", append=one is not shards[0])
    whole = [record for one in shards for record in one] if form == "dicts" else shards
    assert values(index) == [first] * 4 + [later] * 2
    assert index.fingerprint == build_index(whole, tmp_path / "whole").fingerprint


def test_a_type_that_a_value_has_shown_stays(tmp_path):
    build_index([{"x": None}], tmp_path)
    build_index([{"x": 1}], tmp_path, append=True)
    build_index([{"x": None}], tmp_path, append=True)
    with pytest.raises(ManifestError, match=r"'x' is string in .*, but int64 in the source"):
        build_index([{"x": "a"}], tmp_path, append=True)
    assert values(Index.open(tmp_path)) == [None, 1, None]


def test_empty_lists_may_be_followed_by_objects_of_varying_keys(tmp_path):
    build_index([{"x": []}, {"x": None}], tmp_path)
    later = [{"a": 1}, {"b": 2}]
    assert values(build_index([{"x": later}], tmp_path, append=True)) == [[], None, later]


def test_empty_cells_become_null_when_numbers_follow(read):
    build_index(read.write("a.csv", "path,x\na.jpg,\n"), read.folder / "index")
    later = read.write("b.csv", "path,x\nb.jpg,3\n")
    assert values(build_index(later, read.folder / "index", append=True)) == [None, 3]


def test_a_column_of_nulls_that_pandas_calls_floats_takes_text(tmp_path):
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    pq.write_table(pa.table({"x": pa.nulls(1, pa.float64())}), paths[0])
    pq.write_table(pa.table({"x": ["a cat"]}), paths[1])
    assert values(build_index(paths, tmp_path / "whole")) == [None, "a cat"]
    for order in (paths, paths[::-1]):
        build_index(order[0], tmp_path / "index", overwrite=True)
        index = build_index(order[1], tmp_path / "index", append=True)
        assert set(values(index)) == {None, "a cat"}


def test_a_state_resumes_after_the_old_records_were_written_again(tmp_path):
    def draw(sampler, steps):
        return [[record["id"] for record in batch] for batch in islice(sampler, steps)]

    index = tmp_path / "index"
    build_index(shard(tmp_path, "dicts", "a", [[]] * 400), index, block_rows=4)
    sampler = MultiLevelBatchSampler(index, 10)
    expected = draw(sampler, 40)
    build_index(shard(tmp_path, "dicts", "b", [[1]] * 7), index, append=True)
    resumed = MultiLevelBatchSampler(index, 10)
    resumed.load_state_dict(sampler.state_dict(step=15))
    assert draw(resumed, 25) == expected[15:]
    assert main(["verify", str(index)]) == 0


def test_every_source_and_bucket_gets_the_type_even_after_an_update(tmp_path, capsys):
    first = [{"id": n, "x": None, "lang": lang} for n, lang in enumerate(["en", "en", "fr", "fr"])]
    build_index(first, tmp_path, source_by="lang", bucket="id")
    update_index(tmp_path, rename={"x": "y"})
    index = build_index([{"id": 0, "x": 5, "lang": "en"}], tmp_path, append=True, progress=True)
    assert "1 new record" in (summary := capsys.readouterr().err)
    assert "wrote 2 records again, for the first values of y (int64)" in summary
    index = build_index([{"id": 9, "x": 6, "lang": "fr"}], tmp_path, append=True)
    assert [record["y"] for record in index] == [None, 5, None, None, None, 6]
