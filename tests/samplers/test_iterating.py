"""Epochs, iterators and the form of records."""

import copy
import pickle
import sys

import pyarrow as pa
import pytest
import torch

from mlindex import (
    ArgumentError,
    MultiLevelBatchSampler,
    MultiLevelBatchSamplerMultiSource,
    Source,
    build_index,
)
from tests.indexes import write_index
from tests.sampling import on_ranks, take


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("iterating"), {"a": 150, "b": 31})


@pytest.fixture
def epochs(index):
    sampler = MultiLevelBatchSampler(index, 10, endless=False)
    return [list(sampler) for _ in range(3)]


def test_an_endless_sampler_goes_on_in_each_new_iterator(index):
    unbroken, sampler = take(MultiLevelBatchSampler(index, 7), 30), MultiLevelBatchSampler(index, 7)
    assert isinstance(sampler, torch.utils.data.Sampler)
    assert len(sampler) == sys.maxsize
    iter(sampler)
    first = take(sampler, 12)
    sampler.set_epoch(5)
    assert first + take(sampler, 18) == unbroken
    assert sampler.step == 30


def test_a_live_iterator_follows_a_seek(index):
    sampler = MultiLevelBatchSampler(index, 7)
    batches = iter(sampler)
    drawn = take(batches, 10)
    sampler.seek(3)
    assert take(batches, 7) == drawn[3:]


def test_an_iteration_starts_at_its_epochs_beginning(index, epochs):
    sampler = MultiLevelBatchSampler(index, 10, endless=False)
    assert len(sampler) == 19
    assert epochs[0] != epochs[1]
    take(sampler, 5)
    assert take(sampler, 19) == epochs[0]  # As a trainer that never asks for a 20th.
    assert list(sampler) == epochs[1]
    sampler.set_epoch(0)
    assert list(sampler) == epochs[0]


def test_a_restored_position_holds_while_its_epoch_lasts(index, epochs):
    sampler = MultiLevelBatchSampler(index, 10, endless=False)
    sampler.seek(19 + 4)
    sampler.set_epoch(1)
    iter(sampler)
    assert take(sampler, 2) == epochs[1][4:6]
    assert list(sampler) == epochs[1][4:]
    assert list(sampler) == epochs[2]
    sampler.seek(19 + 4)
    sampler.set_epoch(2)
    assert list(sampler) == epochs[2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_copy_made_while_iterating_goes_on_alike(index, duplicate):
    sampler = MultiLevelBatchSampler(index, 7, prefixes={"text": "> "})
    batches = iter(sampler)
    take(batches, 3)
    twin = duplicate(sampler)
    assert take(twin, 5) == take(batches, 5)


@pytest.mark.parametrize(
    "options", [{}, {"mix": "record"}, {"endless": False}, {"columns": ["text"], "with_ids": True}]
)
def test_arrow_batches_hold_the_same_records(index, options):
    dicts, arrow = (
        take(on_ranks(index, 30, 3, record_format=kind, **options)[2], 25)
        for kind in ("dict", "arrow")
    )
    assert all(isinstance(batch, pa.RecordBatch) for batch in arrow)
    assert [batch.to_pylist() for batch in arrow] == dicts


def test_an_arrow_batch_goes_to_a_worker_without_the_rest_of_its_chunk(tmp_path):
    index = write_index(tmp_path, {"a": 20_000}, run_rows=1024)
    batches = take(MultiLevelBatchSampler(index, 8, record_format="arrow"), 300)
    assert max(len(pickle.dumps(batch)) for batch in batches) < 2000


def test_records_hold_fields_attributes_prefixes_and_ids(tmp_path):
    records = [{"path": "a.png", "extra": [1, "x"]}, {"path": None, "extra": {"k": 2}}]
    source = Source(records, attributes={"size": [4, 3], "style": "ink"})
    index = build_index({"art": source}, tmp_path)
    prefixes = {"path": "s3://data/", "style": "<b> "}
    sampler = MultiLevelBatchSampler(index, 2, shuffle=False, with_ids=True, prefixes=prefixes)
    first, second = take(sampler, 2)
    shared = {"size": [4, 3], "style": "<b> ink", "__source__": "art"}
    assert first == [
        {"path": "s3://data/a.png", "extra": [1, "x"], **shared, "__row__": 0},
        {"path": None, "extra": {"k": 2}, **shared, "__row__": 1},
    ]
    first[0]["size"].append(0)
    assert second[0]["size"] == first[1]["size"] == index[0]["size"] == [4, 3]
    only = MultiLevelBatchSamplerMultiSource(index, 3, columns=["style"])
    assert take(only, 1) == [[{"style": "ink", "__source__": "art"}] * 3]


@pytest.mark.filterwarnings("ignore:.*outside the years")
def test_a_value_that_python_cannot_hold_is_named(tmp_path):
    index = build_index(pa.table({"when": pa.array([2**40], pa.timestamp("s"))}), tmp_path)
    with pytest.raises(ArgumentError, match="field 'when'"):
        take(MultiLevelBatchSampler(index, 1), 1)


def test_ids_find_the_record_in_the_index(tmp_path):
    index = write_index(tmp_path, {"a": 500, "b": {"x": 3, "y": 400}})
    for batch in take(MultiLevelBatchSampler(index, 5, with_ids=True), 200):
        for record in batch:
            assert index.sources[record.pop("__source__")][record.pop("__row__")] == record
