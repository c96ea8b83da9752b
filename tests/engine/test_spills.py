import itertools
import random

import numpy as np
import pyarrow as pa
import pytest

from mlindex import MultiLevelBatchSampler, build_index, verify_index
from mlindex.engine import spills, tasks
from mlindex.storage import Location
from tests.builder.helpers import ids, records, write_parts


@pytest.mark.parametrize("bucket", [None, "kind"])
def test_a_shuffle_larger_than_memory_equals_one_in_memory(tmp_path, monkeypatch, bucket):
    rows = records(0, 3000)
    expected = build_index(rows, tmp_path / "whole", shuffle=True, bucket=bucket)
    assert sorted(ids(expected)) == list(range(3000))

    held, join = [], spills.join
    monkeypatch.setattr(tasks, "TASK_BYTES", 12_000)
    monkeypatch.setattr(spills, "_ROUND_BITS", 1)  # So that it takes several rounds.
    monkeypatch.setattr(
        spills, "join", lambda some, *_: held.append(sum(map(len, some))) or join(some)
    )
    glob = write_parts(tmp_path / "in", rows, range(170, 3000, 170))
    index = build_index(glob, tmp_path / "parts", shuffle=True, bucket=bucket, workers=3)
    assert list(index) == list(expected)
    assert max(held) < 400


@pytest.mark.parametrize(("name", "size"), [("_LIGHT_BYTES", 0), ("_CACHED_BYTES", 9_000)])
def test_a_seed_gives_one_order_however_records_are_spilled(tmp_path, monkeypatch, name, size):
    glob = write_parts(tmp_path / "in", records(0, 3000), range(170, 3000, 170))
    expected = build_index(glob, tmp_path / "usual", shuffle=True)
    monkeypatch.setattr(spills, name, size)
    assert ids(build_index(glob, tmp_path / "other", shuffle=True)) == ids(expected)


def test_records_larger_than_a_task_are_shuffled_too(out, small_tasks):
    index = build_index([{"id": n, "text": "x" * 9000} for n in range(9)], out, shuffle=True)
    assert sorted(ids(index)) == list(range(9)) != ids(index)


def test_spills_work_on_every_store_and_are_removed(store):
    options = {"storage_options": store.options, "shuffle": True, "bucket": "kind"}
    index = build_index(records(0, 300), store.url, **options)
    assert sorted(ids(index)) == list(range(300))
    assert verify_index(store.url, store.options)
    folder = Location.of(store.url, store.options)
    assert (folder / "scratch").files() == (folder / "tasks").files() == []


def test_each_seed_gives_its_own_order(tmp_path):
    orders = [
        tuple(ids(build_index(records(0, 50), tmp_path / str(n), shuffle=True, seed=seed)))
        for n, seed in enumerate([0, 1, -1, 2**70, 0])
    ]
    assert len(set(orders)) == 4
    assert orders[0] == orders[-1]


def test_shuffled_class_sorted_input_draws_as_many_classes_as_a_true_shuffle(tmp_path):
    labels = np.repeat(np.arange(1000), 1024)

    def classes(**options):
        index = build_index(pa.table({"label": labels}), tmp_path / str(len(options)), **options)
        batches = itertools.islice(MultiLevelBatchSampler(index, 16), 100)
        return len({record["label"] for batch in batches for record in batch})

    true = len(set(random.Random(0).sample(labels.tolist(), 1600)))  # About 800, give or take 10.
    assert classes() == pytest.approx(true, abs=40)
    assert classes(shuffle=False) < true - 80
