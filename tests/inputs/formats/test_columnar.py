import datetime
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mlindex import MultiLevelBatchSampler, build_index
from mlindex.errors import ManifestError
from mlindex.inputs import InputOptions, find_inputs, scan
from mlindex.inputs.formats import columnar
from mlindex.storage import Location
from tests.inputs.reading import run

TENSORS = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


@pytest.fixture
def parquet(tmp_path):
    def write(columns, name="t.parquet", **options):
        pq.write_table(pa.table(columns), tmp_path / name, **options)
        return tmp_path / name

    return write


def pieces_of(source, folder):
    scratch = Location.of(folder)
    found = scan(find_inputs(source), InputOptions(), run=run, scratch=scratch, rejects=scratch)
    return found.pieces


def test_sparks_far_dates_do_not_overflow(read, parquet):
    days = [datetime.datetime(9999, 12, 31), None, datetime.datetime(3000, 1, 1, 0, 0, 0, 5)]
    columns = {"day": days, "nested": [[{"day": day}] for day in days]}
    result = read(parquet(columns, use_deprecated_int96_timestamps=True, store_schema=False))
    assert (result.records, result.warnings) == (pa.table(columns).to_pylist(), "")


def test_int96_keeps_its_nanoseconds_beside_a_column_of_far_dates(read, parquet):
    fine, far = pa.array([1001] * 5, pa.timestamp("ns")), [[datetime.datetime(9999, 12, 31)]] * 5
    path = parquet({"t": fine, "far": far}, use_deprecated_int96_timestamps=True, row_group_size=2)
    result = read(path, types="t=int")
    assert (result.rows, result.warnings) == ([(1001, far[0])] * 5, "")
    assert next(result.scan.pieces[0].read(["t"])).to_pylist()[0] == {"t": 1001}


def test_one_column_of_int96_with_both_stops_the_build(read, parquet):
    days = pa.array([0, 2932896 * 86400], pa.timestamp("s"))  # The second is 9999-12-31.
    plain = {"use_dictionary": False, "compression": "none"}
    path = parquet({"t": days}, use_deprecated_int96_timestamps=True, **plain)
    epoch = (2440588).to_bytes(4, "little")  # As a Julian day, which follows its nanoseconds.
    path.write_bytes(
        path.read_bytes().replace(bytes(8) + epoch, (1001).to_bytes(8, "little") + epoch)
    )
    with pytest.raises(ManifestError, match=r"'t' has nanoseconds.* types={'t': 'int'}"):
        read(path)
    assert read(path, types="t=int").rows == [(1,), (2932896 * 86400 * 10**6,)]


@pytest.mark.parametrize(
    ("kind", "number", "said"),
    [
        (pa.timestamp("ns"), 1001, "finer than a microsecond"),
        (pa.time64("ns"), 1001, "finer than a microsecond"),
        (pa.duration("ns"), 1001, "finer than a microsecond"),
        (pa.timestamp("us"), 2**62, "outside the years 1 to 9999"),
        (pa.date32(), 2**30, "outside the years 1 to 9999"),
    ],
    ids=str,
)
def test_times_that_python_cannot_hold_are_named_by_the_scan(read, parquet, kind, number, said):
    def warnings(source):
        scratch = Location.of(read.folder)
        options = {"run": run, "scratch": scratch, "rejects": scratch}
        return "".join(scan(find_inputs(source), InputOptions(), **options).warnings)

    table = pa.table({"t": pa.array([0, None, number], kind)})
    for source in (table, table.to_reader(), parquet(table)):
        assert f"'t' has {'dates' if 'years' in said else 'times'} {said}" in warnings(source)
    assert said in warnings(pa.table({"t": pa.array([[number]], pa.list_(kind))}))
    assert not warnings(table[:2])
    as_numbers = read(parquet(table), types="t=int")
    assert (as_numbers.rows, as_numbers.warnings) == ([(0,), (None,), (number,)], "")


@pytest.mark.parametrize("arrays", [TENSORS, TENSORS.transpose(0, 2, 1)], ids=["plain", "permuted"])
def test_tensors_keep_their_shape(read, parquet, arrays):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(arrays)
    columns = {
        "top": column,
        "member": pa.StructArray.from_arrays([column], ["t"]),
        "items": pa.ListArray.from_arrays([0, 1, 2, 3, 4], column),
    }
    expected = [(one, {"t": one}, [one]) for one in arrays.tolist()]
    assert read(parquet(columns)).rows == expected
    assert read(pa.table(columns)[1:], piece_bytes=50).rows == expected[1:]
    assert read(pa.table({"t": column.take([None, 1])})).rows == [(None,), (arrays[1].tolist(),)]


def test_rays_tensors_keep_their_shape_unless_that_is_pickled(read, parquet):
    def saved(shape):
        marks = {"ARROW:extension:name": "ray.data.arrow_tensor_v2"}
        marks["ARROW:extension:metadata"] = shape
        field = pa.field("t", pa.large_list(pa.float32()), metadata=marks)
        return pa.table([TENSORS.reshape(4, 6).tolist()], schema=pa.schema([field]))

    assert read(parquet(saved(json.dumps([2, 3])))).rows == [(one,) for one in TENSORS.tolist()]
    assert "they are flat lists" in read(saved(b"\x80\x05K\x02.")).warnings


def test_tensors_are_appended_to_a_source_that_holds_them_flat(read):
    table = pa.table({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS)})
    flat = pa.schema({"t": pa.list_(pa.float32(), 6)})
    assert read(table, schema=flat).rows == [(one,) for one in TENSORS.reshape(4, 6).tolist()]


def test_a_sampler_gives_tensors_as_arrays_of_their_shape(parquet, tmp_path):
    path = parquet({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS)})
    index = build_index(path, tmp_path / "index")
    sampler = MultiLevelBatchSampler(index, 4, shuffle=False, record_format="numpy")
    assert np.array_equal(next(iter(sampler))["t"], TENSORS)


def repeated(rows):
    return pa.DictionaryArray.from_arrays(np.arange(rows) // (rows // 9), ["", *["x" * 20_000] * 9])


@pytest.mark.parametrize("form", ["dictionary", "nested", "delta", "ones"])
def test_parquet_that_swells_is_decoded_in_small_batches(parquet, tmp_path, monkeypatch, form):
    column, options = repeated(4000), {"store_schema": False}
    if form == "nested":
        column = pa.ListArray.from_arrays(np.arange(4001, dtype=np.int32), column)
    elif form == "delta":
        column = pa.chunked_array([pa.array(["x" * 20_000] * 100)] * 40)
        options |= {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    elif form == "ones":
        ones = pa.FixedSizeListArray.from_arrays(np.ones(100 * 2000, np.int64), 2000)
        column = pa.chunked_array([ones] * 40)
    sizes, plain_batches = [], columnar.plain_batches
    monkeypatch.setattr(
        columnar, "plain_batches", lambda batch: sizes.append(batch.nbytes) or plain_batches(batch)
    )
    (piece,) = pieces_of(parquet({"x": column}, **options), tmp_path)
    assert sum(map(len, piece.read())) == 4000
    assert max(sizes) < 20e6 < 60e6 < sum(sizes)


@pytest.mark.parametrize("form", ["dictionary", "runs", "views"])
def test_arrow_data_that_swells_is_written_out_in_small_batches(tmp_path, form):
    prompt = pa.array(["x" * 20_000])
    column = {
        "dictionary": repeated(2000),
        "runs": pa.RunEndEncodedArray.from_arrays([2000], prompt),
        "views": pa.concat_arrays([prompt.cast(pa.string_view())] * 2000),
    }[form]
    pieces = pieces_of(pa.table({"x": column}), tmp_path)
    sizes = [batch.nbytes for piece in pieces for batch in piece.read()]
    assert max(sizes) < 9e6 < 35e6 < sum(sizes)


def test_a_piece_of_parquet_reads_only_the_fields_that_are_asked_for(parquet, tmp_path):
    (piece,) = pieces_of(parquet({"a": [1], "b": [{"c": 2}], "d": [3]}), tmp_path)
    assert next(piece.piece.read(["d", "b"])).to_pylist() == [{"b": {"c": 2}, "d": 3}]
    (piece,) = pieces_of(parquet({"": [1], "b.c": [2], "d": [3]}), tmp_path)
    assert next(piece.read(["f0", "b.c"])).to_pylist() == [{"f0": 1, "b.c": 2}]


def test_a_piece_of_arrow_reads_only_the_fields_that_are_asked_for(tmp_path):
    table = pa.table({"a": [1], "b": [2], "c": [3]})
    with pa.ipc.new_file(tmp_path / "t.arrow", table.schema) as writer:
        writer.write_table(table)
    (piece,) = pieces_of(tmp_path / "t.arrow", tmp_path)
    assert next(piece.piece.read(["c", "a"])).to_pylist() == [{"a": 1, "c": 3}]
