"""Habits with a plain DataLoader, on every kind of sampler. None may lose records in silence."""

import copy
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torchdata
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import mlindex as m
from tests.indexes import write_index
from tests.sampling import take
from tests.scepter.files import multi_level

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork"),
    pytest.mark.filterwarnings("ignore:.*set_vital"),
    pytest.mark.filterwarnings("ignore:.*holds no counts"),
]

DATA = range(24)
SEEDED = {"sample_rate": 0.2, "steps": 12}
FINITE = {
    "records": lambda at, **ranks: m.MultiLevelBatchSampler(at.index, 2, endless=False, **ranks),
    "distributed": lambda _, **ranks: m.DistributedSampler(DATA, **ranks),
    "folds": lambda _, **ranks: m.MultiFoldDistributedSampler(DATA, 2, **ranks),
    "eval": lambda _, **ranks: m.EvalDistributedSampler(DATA, **ranks),
    "default": lambda _: m.TorchDefault(DATA, True, seed=1),
    "poisson": lambda _: m.UniformWithReplacementSampler(
        num_samples=24, generator=np.random.default_rng(0), **SEEDED
    ),
    "distributed poisson": lambda _, **ranks: m.DistributedUniformWithReplacementSampler(
        total_size=24, generator=np.random.default_rng(0), **SEEDED, **ranks
    ),
}
ENDLESS = {
    "endless records": lambda at, **ranks: m.MultiLevelBatchSamplerMultiSource(
        at.index, 2, **ranks
    ),
    "walk": lambda at, **ranks: m.MultiLevelBatchSampler(at.lists, 2, **ranks),
    "loop": lambda _, **ranks: m.LoopSampler(size=24, **ranks),
    "mixture": lambda at, **ranks: m.MixtureOfSamplers(
        [FINITE["records"](at, **ranks), ENDLESS["walk"](at, **ranks)], [1, 1], **ranks
    ),
}
ALL = FINITE | ENDLESS
SHARDING = [name for name in ALL if name not in ("default", "poisson")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("habits")
    index = write_index(folder / "index", {"a": 14, "b": 10})
    return SimpleNamespace(index=index, lists=multi_level(folder))


@pytest.fixture
def make(name, data):
    return lambda **ranks: ALL[name](data, **ranks)


class Echo:
    def __getitem__(self, key):
        return key


def same(item):
    return item


def loader_of(sampler, kind=DataLoader, **options):
    return kind(Echo(), sampler=sampler, batch_size=None, collate_fn=same, **options)


@pytest.mark.parametrize("name", FINITE)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_at_one_batch_leaves_the_running_epoch_alone(make, workers):
    loader = loader_of(make(), num_workers=workers)
    running = iter(loader)
    drawn = take(running, 5)
    next(iter(loader))
    assert drawn + list(running) == list(make())


@pytest.mark.parametrize("name", ["records", "poisson", "distributed poisson"])
def test_an_epoch_that_lightning_announces_to_a_batch_sampler_is_a_new_one(make):
    sampler, reference, announced = make(), make(), []
    sampler.seek(2 * len(sampler) + 1)  # A restore, which a new Trainer's epoch 0 must not undo.
    for epoch in range(3):
        sampler.sampler.set_epoch(epoch)
        announced.append(take(sampler, 2))
    epochs = [list(reference) for _ in range(5)]
    assert announced == [epochs[2][1:3], epochs[3][:2], epochs[4][:2]]


@pytest.mark.parametrize("name", ALL)
def test_after_an_error_an_iterator_goes_on_from_the_failed_step(make, monkeypatch):
    sampler = make()
    steps, failures = sampler.machine.steps, [OSError("a passing fault")]
    items = steps.items

    def failing(step, stop):
        for number, item in enumerate(items(step, stop), step):
            if number == 3 and failures:
                raise failures.pop()
            yield item

    monkeypatch.setattr(steps, "items", failing)
    running = iter(sampler)
    drawn = take(running, 3)
    with pytest.raises(OSError, match="passing fault"):
        next(running)
    assert drawn + take(running, 4) == take(make(), 7)


class Wrapped(IterableDataset):
    """Yields the warnings that its sampler's first item gives."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        with warnings.catch_warnings(record=True, action="always") as caught:
            next(iter(self.sampler))
        yield from (str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", ALL)
def test_copies_in_two_workers_warn_unless_their_ranks_were_given(name, make):
    def messages(**ranks):
        return list(DataLoader(Wrapped(make(**ranks)), batch_size=None, num_workers=2))

    assert "every record comes 2 times. Give the sampler to mlindex.Loader" in messages()[0]
    assert name not in SHARDING or messages(rank=0, num_replicas=2) == []


@pytest.mark.parametrize("name", ENDLESS)
def test_a_new_iterator_behind_prefetching_workers_warns_unless_it_was_placed(make):
    loader = loader_of(make(), num_workers=1)
    drawn = take(loader, 2)
    loader.sampler.seek(2)
    assert drawn + take(loader, 2) == take(make(), 4)
    with pytest.warns(m.MlindexWarning, match="had prefetched.*Use mlindex.Loader"):
        take(loader, 1)


@pytest.mark.parametrize("name", ALL)
def test_a_saved_step_that_no_loop_can_be_at_warns(make):
    sampler = make()
    sampler.load_state_dict(make().state_dict(step=4))
    take(sampler, 3)
    assert [sampler.state_dict(step=step)["step"] for step in (4, 7)] == [4, 7]
    with pytest.warns(m.MlindexWarning, match="before this sampler's restored step.*Loader"):
        sampler.state_dict(step=3)
    with pytest.warns(m.MlindexWarning, match="past all that this sampler has handed out"):
        sampler.state_dict(step=8)


def test_a_restore_that_changes_the_shares_warns(data):
    def records(shares):
        return m.MultiLevelBatchSamplerMultiSource(data.index, 2, probabilities=shares)

    def mixture(shares):
        return m.MixtureOfSamplers([m.LoopSampler(), m.LoopSampler()], shares)

    for before, after in [(records({"a": 1}), records(None)), (mixture([1, 2]), mixture([1, 1]))]:
        with pytest.warns(m.MlindexWarning, match="The shares differ"):
            after.load_state_dict(before.state_dict(step=5))


@pytest.mark.parametrize("name", SHARDING)
@pytest.mark.parametrize("variable", ["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_that_look_like_one_rank_warn(make, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    assert make(rank=0, num_replicas=1).num_replicas == 1
    with pytest.warns(m.MlindexWarning, match=f"{variable} is 4, but this sampler sees one rank"):
        make()


@pytest.mark.parametrize("name", ["endless records", "walk", "mixture"])
@pytest.mark.parametrize("attribute", ["probabilities", "batch_size"])
def test_assigning_what_is_read_once_warns(make, attribute):
    with pytest.warns(m.MlindexWarning, match=f"Assigning sampler.{attribute} does not change"):
        setattr(make(), attribute, 7)


@pytest.mark.parametrize("name", ALL)
def test_a_shallow_copy_has_a_place_of_its_own(make):
    sampler = make()
    assert take(copy.copy(sampler), 3) == take(sampler, 3) == take(make(), 3)


def test_assigning_a_setting_of_positions_takes_effect():
    sampler = m.DistributedSampler(DATA)
    sampler.shuffle = False
    assert list(sampler) == list(DATA)


@pytest.mark.parametrize("name", ["records"])
def test_an_unknown_torchdata_is_not_second_guessed(make, monkeypatch):
    saving, loader = (loader_of(make(), StatefulDataLoader, num_workers=1) for _ in range(2))
    list(saving)
    loader.load_state_dict(saving.state_dict())
    monkeypatch.setattr(torchdata, "__version__", "9.0")
    with pytest.warns(m.MlindexWarning, match="torchdata 9.0 is restoring a finished epoch"):
        iter(loader)
