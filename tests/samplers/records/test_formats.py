"""Batches of NumPy arrays and torch tensors."""

import copy
import datetime
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import DataLoader

from mlindex import (
    ArgumentError,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    RecordDataset,
    Source,
    build_index,
)
from mlindex.index.columns import Columns
from mlindex.index.leaf import encode_leaf
from mlindex.index.root import PartitionMeta, SourceMeta
from mlindex.storage import Location
from tests.indexes import commit, write_index
from tests.sampling import on_ranks, take

FORMATS = {"numpy": np.ndarray, "torch": torch.Tensor}
ROWS = 300


def plain(value):
    """Arrays and tensors as lists, with None for NaN."""
    if isinstance(value, np.ndarray | torch.Tensor):
        value = value.tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    return None if value != value else value


def records_of(batch):
    columns = map(plain, batch.values())
    return [dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]


def form(column):
    if isinstance(column, list):
        return list
    return type(column), np.asarray(column).dtype.name, tuple(column.shape[1:])


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    def column(make, kind=None, null_every=1):
        return pa.array([None if n % null_every == 3 else make(n) for n in range(ROWS)], kind)

    table = pa.table(
        {
            "id": column(int),
            "byte": column(lambda n: n % 200, pa.uint8()),
            "short": column(lambda n: 60_000 + n, pa.uint16()),
            "score": column(lambda n: n / 4, pa.float32(), 7),
            "flag": column(lambda n: n % 3 == 0),
            "text": column(str, None, 5),
            "day": column(lambda n: datetime.date(2026, 1, 1 + n % 28)),
            "grid": column(lambda n: [[n, 1, 2], [3, 4, n]], pa.list_(pa.list_(pa.int32(), 3), 2)),
            "ids": column(lambda n: list(range(n, n + n % 4)), None, 11),
            "boxes": column(lambda n: [[n, 0.5]] * (n % 3), pa.list_(pa.list_(pa.float64(), 2))),
            "turns": column(lambda n: [[n] * k for k in range(n % 4)], None, 13),
            "pair": column(lambda n: [[n], [1, 2]], pa.list_(pa.list_(pa.int16()), 2)),
            "tags": column(lambda n: ["a", str(n)]),
            "meta": column(lambda n: {"n": n}),
        }
    )
    source = Source(table, attributes={"weight": 0.5, "language": "en"})
    return build_index({"a": source, "b": source}, tmp_path_factory.mktemp("varied"))


@pytest.mark.parametrize("record_format", FORMATS)
@pytest.mark.parametrize("mix", ["batch", "record"])
def test_columns_hold_the_records_that_dicts_do(varied, record_format, mix):
    options = {"mix": mix, "with_ids": True, "with_seeds": True}
    expected = take(MultiLevelBatchSamplerMultiSource(varied, 7, **options), 120)
    sampler = MultiLevelBatchSamplerMultiSource(varied, 7, record_format=record_format, **options)
    batches = take(sampler, 120)
    assert list(map(records_of, batches)) == expected
    assert [records_of(pickle.loads(pickle.dumps(batch))) for batch in batches] == expected
    assert len({tuple((name, form(c)) for name, c in batch.items()) for batch in batches}) == 1


@pytest.mark.parametrize(("record_format", "kind"), FORMATS.items())
def test_each_type_becomes_what_the_docs_say(varied, record_format, kind):
    options = {"shuffle": False, "select_sources": "a", "record_format": record_format}
    batch = next(iter(MultiLevelBatchSamplerMultiSource(varied, 6, **options)))
    assert (type(batch), batch.rows) == (Columns, 6)
    arrays = {name: form(c)[1:] for name, c in batch.items() if isinstance(c, kind)}
    assert arrays == {
        "id": ("int64", ()),
        "byte": ("uint8", ()),
        "short": ("int64" if kind is torch.Tensor else "uint16", ()),
        "score": ("float32", ()),
        "flag": ("bool", ()),
        "grid": ("int32", (2, 3)),
        "weight": ("float64", ()),
    }
    assert form(batch["ids"][2]) == (kind, "int64", ())
    assert form(batch["boxes"][2]) == (kind, "float64", (2,))
    assert form(batch["turns"][2][1]) == (kind, "int64", ())
    assert (batch["ids"][3], batch["text"][2:4], batch["tags"][0]) == (
        None,
        ["2", None],
        ["a", "0"],
    )


def test_a_batch_is_writable_and_shares_nothing_with_others(varied):
    def sampler():
        return MultiLevelBatchSamplerMultiSource(varied, 20, record_format="numpy")

    expected = list(map(records_of, take(sampler(), 60)))
    for records, batch in zip(expected, sampler(), strict=False):
        assert records_of(batch) == records
        for array in (batch["id"], batch["grid"], batch["weight"], *batch["boxes"]):
            array[:] = -1
        assert batch["grid"].base is None
        assert batch["boxes"][0].base.size == sum(box.size for box in batch["boxes"])


@pytest.mark.parametrize(
    "values", [[1, 2, 3, None], [True] * 3 + [None], [[1], [2], [3], [4, None]]], ids=str
)
def test_a_null_integer_stops_the_step_that_holds_it_and_names_the_field(tmp_path, values):
    index = build_index(pa.table({"label": values}), tmp_path)
    sampler = MultiLevelBatchSampler(index, 1, shuffle=False, record_format="numpy")
    with pytest.raises(ArgumentError, match="'label' has a null"):
        take(sampler, 4)
    assert sampler.step == 3


def test_a_null_among_fixed_size_lists_of_floats_is_nan(tmp_path):
    vectors = pa.array([[1, 2], None, [None, 4]], pa.list_(pa.float32(), 2))
    index = build_index(pa.table({"x": vectors}), tmp_path)
    (batch,) = take(MultiLevelBatchSampler(index, 3, shuffle=False, record_format="torch"), 1)
    assert plain(batch["x"]) == [[1, 2], [None, None], [None, 4]]


@pytest.mark.parametrize("record_format", FORMATS)
def test_a_run_that_may_pad_always_has_the_column(tmp_path, record_format):
    index = write_index(tmp_path, {"a": 7})
    samplers = on_ranks(index, 6, 3, endless=False, record_format=record_format)
    marks = [[plain(batch["__padding__"]) for batch in sampler] for sampler in samplers]
    assert marks == [[[False] * 2, [False]], [[False] * 2, [True]], [[False] * 2, [True]]]
    for options in ({}, {"endless": False, "drop_last": True}):
        sampler = on_ranks(index, 6, 3, record_format=record_format, **options)[0]
        assert "__padding__" not in next(iter(sampler))


def packs(kind, first):
    fields = [
        pa.field("input_ids", pa.list_(kind, 6), metadata={"mlindex.role": "packed"}),
        pa.field("seq_lens", pa.list_(pa.int32()), metadata={"mlindex.role": "seq_lens"}),
    ]
    ids = [[first + n] * 6 for n in range(4)]
    return pa.table([ids, [[6], [2, 1, 3], [1, 3], [1]]], pa.schema(fields))


POSITIONS = [[0, 1, 2, 3, 4, 5], [0, 1, 0, 0, 1, 2], [0, 0, 1, 2, 0, 1], [0, 0, 1, 2, 3, 4]]


@pytest.mark.parametrize("mix", ["batch", "record"])
def test_packs_give_int64_ids_and_positions_that_start_again_at_each_document(tmp_path, mix):
    folder = Location.of(tmp_path)
    index = commit(
        folder,
        [stored(folder, "a", packs(pa.uint8(), 0)), stored(folder, "b", packs(pa.int32(), 4))],
    )
    options = {"mix": mix, "columns": ["input_ids"], "record_format": "torch"}
    for batch in take(MultiLevelBatchSamplerMultiSource(index, 3, **options), 40):
        assert list(batch) == ["input_ids", "__source__", "position_ids"]
        assert batch["input_ids"].dtype == batch["position_ids"].dtype == torch.int64
        assert plain(batch["position_ids"]) == [POSITIONS[n % 4] for n in batch["input_ids"][:, 0]]
    batch = next(
        iter(MultiLevelBatchSamplerMultiSource(index, 3, select_sources="a", record_format="numpy"))
    )
    assert (list(batch), batch["input_ids"].dtype) == (
        ["input_ids", "seq_lens", "__source__", "position_ids"],
        "uint8",
    )


def stored(folder, name, table):
    data, (node,) = encode_leaf(table.schema, table.to_batches())
    (folder / node.path).write(data)
    return SourceMeta(name, table.schema, (PartitionMeta(None, node, 4, 100, node.length, name),))


def test_sources_of_other_types_cannot_share_a_batch_of_columns(tmp_path):
    index = build_index({"a": pa.table({"x": [1]}), "b": pa.table({"x": [0.5]})}, tmp_path)
    with pytest.raises(ArgumentError, match=r"differ in \['x'\]"):
        MultiLevelBatchSamplerMultiSource(index, 2, mix="record", record_format="torch")


def test_a_batch_travels_as_whole_columns_and_takes_no_chunk_along(tmp_path):
    tokens = [list(range(n % 9)) for n in range(20_000)]
    index = build_index(pa.table({"ids": tokens, "n": range(20_000)}), tmp_path)
    batch = take(MultiLevelBatchSampler(index, 1000, record_format="torch"), 12)[-1]
    sent = bytes(ForkingPickler.dumps(batch))
    assert len(sent) < 1.1 * 8 * (1000 + sum(map(len, batch["ids"])))
    assert b"rebuild" not in sent  # So torch shares no memory, and opens no file for it.


def test_whatever_a_transform_adds_survives_pickling():
    batch = Columns(
        half=torch.ones(2, dtype=torch.bfloat16),
        images=[torch.ones(3, 2), torch.ones(3, 4)],
        scalars=[torch.tensor(1), torch.tensor(2)],
        assorted=[np.ones(2), [1, 2]],
        types=[np.ones(1, np.int8), np.ones(1, np.float32)],
        large=torch.ones(2, 100_000),
        absent=[None, None],
    )
    again = pickle.loads(pickle.dumps(batch))
    assert repr(again) == repr(batch)
    assert copy.copy(batch)["images"] is batch["images"]


@pytest.mark.parametrize(("array", "kind"), [(np.array, np.ndarray), (torch.tensor, torch.Tensor)])
def test_records_can_be_taken_from_a_batch_and_marked_as_padding(array, kind):
    batch = Columns(text=["a", "b", "c"], n=array([1, 2, 3]))
    marked = batch.take([2]).marked_as_padding()
    assert records_of(marked) == [{"text": "c", "n": 3, "__padding__": True}]
    assert marked.with_padding_column() is marked
    assert form(batch.with_padding_column()["__padding__"]) == (kind, "bool", ())
    assert list(batch) == ["text", "n"]


def test_batches_come_through_a_data_loaders_workers(varied):
    def sampler():
        return MultiLevelBatchSamplerMultiSource(varied, 50, endless=False, record_format="torch")

    loader = DataLoader(RecordDataset(), sampler=sampler(), batch_size=None, num_workers=1)
    assert list(map(records_of, loader)) == list(map(records_of, sampler()))
