"""A Loader reads the files of a worker's next batch early, and each record still gets its own."""

import os
import pickle
import time
from collections import Counter

import pytest

from mlindex import Loader, MultiLevelBatchSampler, NotFoundError, RecordDataset, build_index

RECORDS, BATCH = 24, 2


@pytest.fixture
def index(tmp_path, http):
    """Record n names a file that holds n."""
    for number in range(RECORDS):
        (tmp_path / str(number)).write_text(str(number))
    records = [{"path": f"{http.url}/{number}", "n": number} for number in range(RECORDS)]
    build_index(records, tmp_path / "index")
    return tmp_path / "index"


def in_order(index, **options):
    return MultiLevelBatchSampler(index, BATCH, shuffle=False, endless=False, **options)


def fetched(batch):
    return [int(content) for content in batch["__bytes__"]]


def asked(http):
    return Counter(int(request.path) for request in http.requests)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("record_format", ["dict", "numpy"])
def test_each_file_is_read_once_and_reaches_its_record(index, http, workers, record_format):
    sampler = in_order(index, record_format=record_format)
    loader = Loader(sampler, RecordDataset(fetch="path"), num_workers=workers)
    assert [n for batch in loader for n in fetched(batch)] == list(range(RECORDS))
    assert asked(http) == Counter(range(RECORDS))


@pytest.mark.parametrize(("options", "batches"), [({}, 2), ({"num_workers": 2}, 7)])
def test_the_next_batch_is_read_before_it_is_asked_for(index, http, options, batches):
    """Two workers have been given five batches by then, and each reads for one more."""
    running = iter(Loader(in_order(index), RecordDataset(fetch="path"), **options))
    next(running)
    wait_for(lambda: len(asked(http)) >= batches * BATCH)
    assert asked(http) == Counter(range(batches * BATCH))


def test_nothing_is_read_past_max_steps(index, http):
    assert len(list(Loader(in_order(index), RecordDataset(fetch="path"), max_steps=3))) == 3
    assert asked(http) == Counter(range(3 * BATCH))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_seek_does_not_get_what_was_read_for_another_step(index, options):
    loader = Loader(in_order(index), RecordDataset(fetch="path"), **options)
    running = iter(loader)
    assert fetched(next(running)) == [0, 1]
    loader.seek(9)
    assert [fetched(batch) for batch in running] == [[18, 19], [20, 21], [22, 23]]


def test_loaders_that_share_a_dataset_keep_their_own_reads(index, http):
    dataset = RecordDataset(fetch="path")
    shuffled = MultiLevelBatchSampler(index, BATCH, endless=False)
    for pair in zip(Loader(in_order(index), dataset), Loader(shuffled, dataset), strict=True):
        assert [fetched(batch) for batch in pair] == [batch["n"].tolist() for batch in pair]
    assert asked(http) == Counter(2 * list(range(RECORDS)))


def test_a_missing_file_fails_its_own_step_and_is_asked_for_again(index, tmp_path):
    (tmp_path / "2").unlink()
    loader = Loader(in_order(index), RecordDataset(fetch="path"))
    running = iter(loader)
    assert fetched(next(running)) == [0, 1]
    with pytest.raises(NotFoundError):
        next(running)
    (tmp_path / "2").write_text("2")
    assert fetched(next(iter(loader))) == [2, 3]


def test_a_file_that_is_skipped_counts_in_its_own_step(index, tmp_path):
    (tmp_path / "2").unlink()
    loader = Loader(in_order(index), RecordDataset(fetch="path", on_error="skip"), max_steps=2)
    seen = [(fetched(batch), loader.stats()["skipped"]) for batch in loader]
    assert seen == [([0, 1], 0), ([3], 1)]


def test_a_subclass_gets_plain_records(index):
    class Reversed(RecordDataset):
        def __getitems__(self, records):
            return super().__getitems__(records[::-1])

    assert fetched(Loader(in_order(index), Reversed(fetch="path")).peek()) == [1, 0]


def test_a_wrapped_method_gets_plain_records(index):
    dataset = RecordDataset(fetch="path")
    loader, load = Loader(in_order(index), dataset), dataset.__getitems__
    dataset.__getitems__ = lambda records: load(records[::-1])
    assert fetched(loader.peek()) == [1, 0]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_running_loader_can_be_pickled_and_forked(index):
    loader = Loader(in_order(index), RecordDataset(fetch="path"))
    running = iter(loader)
    next(running)
    assert pickle.loads(pickle.dumps(loader)).step == 1
    if not (child := os.fork()):
        try:
            os._exit(fetched(next(running)) != [2, 3])
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert fetched(next(running)) == [2, 3]
