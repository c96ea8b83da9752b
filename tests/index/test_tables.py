import sys

import pyarrow as pa
import pytest

from mlindex import ArgumentError, MissingExtraError, Source, build_index
from tests.indexes import write_huge_index, write_index


def test_a_table_holds_the_records_in_their_order(tmp_path):
    index = write_index(tmp_path, {"a": {"x": 3, "y": 90}, "none": 0, "b": 2})
    assert index.sources["a"].to_arrow().to_pylist() == list(index.sources["a"])
    assert index.to_arrow().to_pylist() == [
        {"__bucket__": None, **record, "__source__": name}
        for name, source in index.sources.items()
        for record in source
    ]
    for limit in (0, 3, 70, 94, 1000):
        assert index.to_arrow(["text", "id"], limit=limit).to_pylist() == [
            {"text": record["text"], "id": record["id"]} for record in index[:limit]
        ]
    assert index.sources["none"].to_arrow().schema.names == ["id", "text"]


def test_a_data_frame_keeps_large_ids_and_decodes_json(tmp_path):
    rows = [{"id": 2**60 + 1, "extra": [1, "a"]}, {"id": None, "extra": {"k": 2}}]
    index = build_index(Source(rows, attributes={"odd": [1, 2.5]}), tmp_path)
    assert index.to_pandas().to_dict("records") == list(index)
    assert list(index.sources["default"].to_pandas("id", limit=1)) == ["id"]


def test_a_column_of_two_types_is_named(tmp_path):
    sources = {"a": pa.table({"id": [1], "n": [1]}), "b": pa.table({"id": ["x"], "n": [2]})}
    index = build_index(sources, tmp_path)
    with pytest.raises(ArgumentError, match=r"'id' is int64 and string.*`columns`"):
        index.to_arrow()
    assert index.to_arrow(["n"]).to_pydict() == {"n": [1, 2]}


@pytest.mark.parametrize("columns", [None, ["id"]])
def test_more_than_memory_holds_is_refused_at_once(tmp_path, columns):
    index = write_huge_index(tmp_path, [1000] * 4)
    with pytest.raises(ArgumentError, match="Pass `limit`"):
        index.to_arrow(columns)
    assert index.to_arrow(columns, limit=2)["id"].to_pylist() == [0, 1]


def test_without_pandas_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    index = write_index(tmp_path, {"a": 1})
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(MissingExtraError, match="pip install pandas"):
        index.to_pandas()
