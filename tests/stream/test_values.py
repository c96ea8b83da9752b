"""Values that need care on their way into a record."""

import subprocess
import sys

import pyarrow as pa
import pytest

from mlindex import MultiLevelBatchSamplerMultiSource, Source, build_index
from tests.sampling import take


@pytest.mark.parametrize("record_format", ["dict", "arrow", "numpy"])
def test_a_null_attribute_takes_no_prefix_and_stays_null(tmp_path, record_format):
    images = pa.table({"path": ["a.png"], "caption": ["a"]})
    text = Source(pa.table({"caption": ["b"]}), attributes={"path": None})
    index = build_index({"images": images, "text": text}, tmp_path)
    options = {"prefixes": {"path": "data/"}, "record_format": record_format}
    sampler = MultiLevelBatchSamplerMultiSource(index, 1, endless=False, shuffle=False, **options)
    batches = [batch.to_pydict() if record_format == "arrow" else batch for batch in sampler]
    paths = [b[0]["path"] if record_format == "dict" else b["path"][0] for b in batches]
    assert paths == ["data/a.png", None]


@pytest.mark.parametrize("record_format", ["numpy", "torch"])
def test_a_null_attribute_shares_a_batch_of_columns_with_text(tmp_path, record_format):
    images = pa.table({"path": ["a.png"] * 9, "n": [1] * 9})
    text = Source(pa.table({"n": [2] * 9}), attributes={"path": None})
    index = build_index({"images": images, "text": text}, tmp_path)
    options = {"prefixes": {"path": "data/"}, "record_format": record_format}
    batches = take(MultiLevelBatchSamplerMultiSource(index, 4, mix="record", **options), 9)
    pairs = {pair for b in batches for pair in zip(b["path"], b["n"].tolist(), strict=True)}
    assert pairs == {("data/a.png", 1), (None, 2)}


@pytest.mark.filterwarnings("ignore::mlindex.MlindexWarning")
def test_without_pandas_nanoseconds_are_cut_to_microseconds(tmp_path):
    times = pa.array([1_000_000_001_500], pa.timestamp("ns"))
    nested = pa.array([[{"took": 2_999}]], pa.list_(pa.struct({"took": pa.duration("ns")})))
    build_index(pa.table({"at": times, "spans": nested}), tmp_path)
    (tmp_path / "pandas.py").write_text("raise ImportError")
    program = (
        "import sys; sys.modules['torch'] = None; sys.path.insert(0, sys.argv[1])\n"
        "from mlindex import MultiLevelBatchSampler\n"
        "(record,) = next(iter(MultiLevelBatchSampler(sys.argv[1], 1)))\n"
        "print(record['at'], record['spans'][0]['took'])"
    )
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1970-01-01 00:16:40.000001 0:00:00.000002\n", "")


def test_a_tensor_column_keeps_its_shape(tmp_path):
    values = pa.array([range(6), range(6, 12)], pa.list_(pa.float32(), 6))
    column = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2, 3]), values)
    index = build_index(pa.table({"x": column}), tmp_path)
    sampler = MultiLevelBatchSamplerMultiSource(index, 2, shuffle=False, record_format="numpy")
    assert take(sampler, 1)[0]["x"].tolist() == [[[0, 1, 2], [3, 4, 5]], [[6, 7, 8], [9, 10, 11]]]
    assert index[0]["x"] == [[0, 1, 2], [3, 4, 5]]
