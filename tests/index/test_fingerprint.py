import itertools
import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlindex import build_index
from mlindex.index.fingerprint import Digest
from tests.builder.helpers import records, write_parts


def fingerprint(*arrays):
    digests = (Digest().extended(pa.record_batch({"a": array})) for array in arrays)
    return sum(digests, Digest()).fingerprint(pa.schema({"a": arrays[0].type}))


def optional(values):
    return st.none() | values


TEXT, NUMBER = optional(st.text("ab", max_size=3)), optional(st.integers(0, 3))
COLUMNS = [
    (pa.null(), st.none()),
    (pa.bool_(), st.booleans()),
    (pa.int16(), NUMBER),
    (pa.string(), TEXT),
    (pa.binary(2), st.binary(min_size=2, max_size=2)),
    (pa.json_(), NUMBER.map(json.dumps)),
    (pa.list_(pa.list_(pa.string())), st.lists(optional(st.lists(TEXT, max_size=2)), max_size=2)),
    (pa.list_(pa.int8(), 2), st.lists(NUMBER, min_size=2, max_size=2)),
    (
        pa.struct({"x": pa.int64(), "y": pa.string()}),
        st.fixed_dictionaries({"x": NUMBER, "y": TEXT}),
    ),
    (pa.map_(pa.string(), pa.int8()), st.lists(st.tuples(st.text("ab"), NUMBER), max_size=2)),
]


@pytest.mark.parametrize(("kind", "values"), COLUMNS, ids=[str(kind) for kind, _ in COLUMNS])
@settings(max_examples=30)
@given(data=st.data())
def test_a_fingerprint_follows_the_values_and_not_their_batches(kind, values, data):
    rows, others = (data.draw(st.lists(optional(values), max_size=10)) for _ in range(2))
    cut = data.draw(st.integers(0, len(rows)))
    whole, padded = pa.array(rows, kind), pa.array(others + rows + others, kind)
    assert fingerprint(whole) == fingerprint(whole[:cut], whole[cut:])
    assert fingerprint(whole) == fingerprint(padded[len(others) :][: len(rows)])
    assert (fingerprint(whole) == fingerprint(pa.array(others, kind))) == (rows == others)


def test_unions_are_digested_by_value():
    codes, numbers, texts = pa.array([0, 1, 1, 0], pa.int8()), [1, 9, 9, 2], ["", "a", "b", ""]
    sparse = pa.UnionArray.from_sparse(codes, [pa.array(numbers), pa.array(texts)])
    offsets = pa.array([0, 1, 2, 3], pa.int32())
    dense = pa.UnionArray.from_dense(codes, offsets, [pa.array(numbers), pa.array(texts)])
    for union in (sparse, dense):
        assert fingerprint(union) == fingerprint(union[:2], union[2:])
        assert fingerprint(union[1:2]) != fingerprint(union[2:3])


def test_what_lies_under_a_null_is_ignored():
    mask = np.array([False, True])
    one, other = (pa.array(np.array([1, hidden]), mask=mask) for hidden in (2, 3))
    assert fingerprint(one) == fingerprint(other)


def test_near_misses_differ():
    columns = [["ab", "c"], ["a", "bc"], ["c", "ab"], ["abc", ""], ["abc", None], [b"ab", b"c"]]
    assert len({fingerprint(pa.array(column)) for column in columns}) == len(columns)


@pytest.mark.parametrize("shaping", [{}, {"where": "id>7", "bucket": "kind", "shuffle": True}])
def test_the_same_records_give_one_fingerprint_however_they_are_built(tmp_path, shaping):
    rows = [{**row, "tags": ["a"] * row["kind"]} for row in records(0, 500)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    inputs = [rows, tmp_path / "a.jsonl", write_parts(tmp_path / "in", rows, [1, 99, 400])]
    layouts = [{"workers": 1}, {"workers": 3, "block_rows": 7, "leaf_rows": 200, "fanout": 3}]
    found = {
        build_index(source, tmp_path / str(number), **layout, **shaping).fingerprint
        for number, (source, layout) in enumerate(itertools.product(inputs, layouts))
    }
    assert len(found) == 1


def test_fingerprints_and_shuffles_are_pinned(tmp_path):
    assert (
        build_index(records(0, 10), tmp_path / "a").fingerprint
        == "27141f5700b4b60acf8fab2c3534e273"
    )
    shuffled = build_index(records(0, 10), tmp_path / "b", shuffle=True)
    assert [record["id"] for record in shuffled] == [4, 2, 6, 0, 1, 8, 7, 3, 5, 9]
