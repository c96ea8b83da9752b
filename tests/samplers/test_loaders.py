"""The samplers behind torch's DataLoader and torchdata's StatefulDataLoader."""

import copy
import gc
import itertools
import threading

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from mlindex import MixtureOfSamplers, MultiLevelBatchSampler, RecordDataset
from tests.indexes import write_index
from tests.sampling import take, texts, through_json
from tests.threads import ends

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*set_vital"),  # torchdata calls it.
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork"),
]

FORK = {"num_workers": 2, "multiprocessing_context": "fork"}
PERSISTENT = {**FORK, "persistent_workers": True}
WORKERS = pytest.mark.parametrize(
    "workers", [{}, FORK, PERSISTENT], ids=["no workers", "workers", "persistent"]
)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("index"), {"a": 26, "b": 10})


def loader_of(sampler, kind=DataLoader, **options):
    return kind(RecordDataset(), batch_sampler=sampler, collate_fn=list, **options)


def restored(sampler, state, workers):
    loader = loader_of(sampler, StatefulDataLoader, **workers)
    loader.load_state_dict(state)
    return loader


def epochs(batches, count):
    return [list(batches) for _ in range(count)]


def mixture(index):
    endless = MultiLevelBatchSampler(index, 4, seed=1)
    finite = MultiLevelBatchSampler(index, 12, seed=2, endless=False)
    return MixtureOfSamplers([endless, finite], [1, 2])


@WORKERS
def test_a_loader_yields_the_samplers_epochs(index, workers):
    expected = epochs(MultiLevelBatchSampler(index, 4, endless=False), 3)
    loader = loader_of(MultiLevelBatchSampler(index, 4, endless=False), **workers)
    assert epochs(loader, 3) == expected
    assert len(loader) == len(expected[0])
    assert expected[0] != expected[1]


def test_spawned_workers_fetch_the_same_batches(index, tmp_path, http):
    expected = epochs(MultiLevelBatchSampler(index, 4, endless=False), 2)
    for text in texts(itertools.chain(*expected[0])):
        (tmp_path / text).write_text(text)
    dataset = RecordDataset(fetch="text")
    dataset[{"text": f"{http.url}/a-0"}]  # A dataset that has been used must still pickle.
    sampler = MultiLevelBatchSampler(index, 4, endless=False, prefixes={"text": f"{http.url}/"})
    spawn = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=list, **spawn)
    for epoch in expected:
        found = [[record["__bytes__"].decode() for record in batch] for batch in loader]
        assert found == list(map(texts, epoch))


def test_after_ten_batches_from_four_workers_the_restored_next_is_the_eleventh(index):
    expected = take(MultiLevelBatchSampler(index, 4), 13)
    sampler = MultiLevelBatchSampler(index, 4)
    assert take(loader_of(sampler, num_workers=4), 10) == expected[:10]
    assert sampler.step == 18  # It has prefetched two batches for each worker.
    resumed = MultiLevelBatchSampler(index, 4)
    resumed.load_state_dict(through_json(sampler.state_dict(step=10)))
    assert take(loader_of(resumed, num_workers=4), 3) == expected[10:]


@WORKERS
@pytest.mark.parametrize("make", [lambda index: MultiLevelBatchSampler(index, 4), mixture])
def test_a_stateful_loader_chains_resumes_of_an_endless_sampler(index, make, workers):
    found, state = [], {}
    for steps in (0, 1, 0, 12, 5):
        loader = restored(make(index), state, workers)
        found += take(loader, steps)
        state = copy.deepcopy(loader.state_dict())
    assert found == take(make(index), 18)


@WORKERS
@pytest.mark.parametrize("batch_size", [6, 26], ids=["long", "shorter than the prefetch"])
def test_a_stateful_loader_resumes_anywhere_in_an_epoch(index, batch_size, workers):
    def make():
        return MultiLevelBatchSampler(index, batch_size, endless=False)

    _, second, third, fourth = epochs(make(), 4)
    loader = loader_of(make(), StatefulDataLoader, **workers)
    list(loader)
    states = [copy.deepcopy(loader.state_dict()) for _ in loader]
    middle, last, after = states[0], states[-1], copy.deepcopy(loader.state_dict())

    assert epochs(restored(make(), middle, workers), 2) == [second[1:], third]
    assert epochs(restored(make(), last, workers), 2) == [third, fourth]
    assert epochs(restored(make(), after, workers), 2) == [third, fourth]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [{}, FORK], ids=["no workers", "workers"])
def test_a_loop_that_sets_epochs_repeats_none_after_a_save_at_the_last_batch(index, kind, workers):
    def make():
        return MultiLevelBatchSampler(index, 6, endless=False)

    first, second, third = epochs(make(), 3)
    sampler, resumed = make(), make()
    saving, loader = loader_of(sampler, kind, **workers), loader_of(resumed, kind, **workers)
    take(saving, len(first))
    if kind is DataLoader:
        resumed.load_state_dict(sampler.state_dict(step=len(first)))
    else:
        loader.load_state_dict(saving.state_dict())
    found = []
    for epoch in range(3):
        resumed.set_epoch(epoch)
        found.append(list(loader))
    assert found == [[], second, third]


def test_setting_the_current_epoch_does_not_restart_what_workers_have_prefetched(index):
    sampler = MultiLevelBatchSampler(index, 4, endless=False)
    batches = iter(loader_of(sampler, **FORK))
    sampler.set_epoch(0)
    assert list(batches) == list(MultiLevelBatchSampler(index, 4, endless=False))


def test_arrow_batches_cross_to_workers_whole(index):
    sampler = MultiLevelBatchSampler(index, 4, record_format="arrow")
    loader = DataLoader(RecordDataset(), sampler=sampler, batch_size=None, **FORK)
    found = [batch.to_pylist() for batch in take(loader, 5)]
    assert found == take(MultiLevelBatchSampler(index, 4), 5)


@WORKERS
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_no_thread_outlives_a_dropped_loader_and_sampler(index, kind, workers):
    before = set(threading.enumerate())
    batches = iter(loader_of(mixture(index), kind, **workers))
    take(batches, 5)
    started = set(threading.enumerate()) - before
    assert any(thread.name == "mlindex-producer" for thread in started)
    del batches
    gc.collect()
    for thread in started:
        ends(thread, 10)
    assert set(threading.enumerate()) <= before
