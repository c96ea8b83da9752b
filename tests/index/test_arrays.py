"""Selecting rows gives those rows, whatever their type and wherever they lie in their buffers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import MultiLevelBatchSampler, build_index
from mlindex.index.arrays import filtered, take
from mlindex.index.fingerprint import Digest

MATRIX = pa.list_(pa.list_(pa.int32(), 3), 2)
MATRICES = pa.array([None if n == 9 else [[n, 1, 2], [3, 4, n]] for n in range(30)], MATRIX)
SLICES = {
    "matrices": MATRICES[5:12],
    "in a struct": pa.StructArray.from_arrays([MATRICES], ["x"])[5:12],
    "in lists": pa.ListArray.from_arrays(list(range(8)), MATRICES[10:]),
    "of sliced rows": pa.FixedSizeListArray.from_arrays(MATRICES.values[2:16], 2),
}


@pytest.mark.parametrize("column", SLICES.values(), ids=SLICES)
def test_rows_are_selected_from_a_slice_of_matrices(column):
    values, mask = column.to_pylist(), pa.array([n in (1, 6) for n in range(7)])
    for data, wrap in [(column, lambda x: x), (pa.record_batch({"c": column}), lambda x: {"c": x})]:
        assert take(data, [6, 1]).to_pylist() == [wrap(values[6]), wrap(values[1])]
        assert filtered(data, mask).to_pylist() == [wrap(values[1]), wrap(values[6])]


def test_the_digest_of_matrices_does_not_depend_on_their_batches():
    batch = pa.record_batch({"c": MATRICES})
    assert Digest().extended(batch[:5]).extended(batch[5:]) == Digest().extended(batch)


@pytest.mark.parametrize("options", [{}, {"where": "id != 40000"}, {"shuffle": False}], ids=str)
def test_each_record_keeps_its_matrix_through_a_build_and_an_epoch(tmp_path, options):
    ids = np.arange(70_000, dtype=np.int32)
    rows = pa.FixedSizeListArray.from_arrays(pa.array(ids.repeat(6)), 3)
    table = pa.table({"id": ids, "matrix": pa.FixedSizeListArray.from_arrays(rows, 2)})
    pq.write_table(table, tmp_path / "in.parquet")
    index = build_index({"a": table, "b": tmp_path / "in.parquet"}, tmp_path / "index", **options)
    count = 0
    for batch in MultiLevelBatchSampler(index, 500, endless=False, record_format="numpy"):
        assert (batch["matrix"] == batch["id"][:, None, None]).all()
        count += len(batch["id"])
    assert count == len(index)


def test_a_transform_may_select_matrices_with_arrows_own_methods(tmp_path):
    ids = np.arange(3000, dtype=np.int32)
    rows = pa.FixedSizeListArray.from_arrays(pa.array(ids.repeat(6)), 3)
    table = pa.table({"id": ids, "matrix": pa.FixedSizeListArray.from_arrays(rows, 2)})
    index = build_index(table, tmp_path, transform=lambda batch: batch.take(np.arange(len(batch))))
    assert all(record["matrix"] == [[record["id"]] * 3] * 2 for record in index[:])
