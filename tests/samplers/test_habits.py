"""Habits with a plain DataLoader, on every kind of sampler. None may lose records in silence."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torchdata
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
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
    "poisson": lambda _, **ranks: m.UniformWithReplacementSampler(
        num_samples=24, generator=np.random.default_rng(0), **SEEDED, **ranks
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
SHARDING = [name for name in ALL if name != "default"]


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


@pytest.fixture
def short_looks(monkeypatch):
    """A look is at one batch, since a whole epoch of these samplers would pass for one."""
    monkeypatch.setattr("mlindex.samplers.guards._FEW_BATCHES", 1)
    monkeypatch.setattr("mlindex.samplers.guards._LARGE_BATCH", 1)


def in_pairs(sampler, kind=DataLoader, **options):
    """A DataLoader that makes batches of two positions, or else takes the sampler's."""
    size = 2 if sampler.machine.steps.yields == "positions" else None
    return kind(Echo(), sampler=sampler, batch_size=size, collate_fn=same, **options)


@pytest.mark.parametrize("name", ["records", "folds", "default"])
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", [0, 1])
def test_loops_that_keep_leaving_a_shuffled_epoch_stop_but_looks_do_not(
    make, kind, workers, short_looks
):
    loader = in_pairs(make(), kind, num_workers=workers)
    first, second = (list(in_pairs(sampler)) for sampler in [make()] * 2)
    assert [take(loader, count) for count in (1, 1, 1, 2, 2)] == [first[:1]] * 3 + [first[:2]] * 2
    with pytest.raises(m.StateError, match=r"same records.*set_epoch\(1\).*set_epoch\(0\)"):
        # A StatefulDataLoader keeps its last iterator alive until the next has begun.
        [take(loader, 2) for _ in range(1 + (kind is StatefulDataLoader))]
    for epoch, batches in [(0, first)] * 3 + [(1, second)]:
        loader.sampler.set_epoch(epoch)
        assert take(loader, 2) == batches[:2]


def test_looks_at_a_few_batches_never_stop_and_a_loader_takes_over_after_longer_ones(data):
    sampler = m.MultiLevelBatchSampler(data.index, 1, endless=False)
    for count in (3, 3, 10, 10, 10, 11, 11):
        take(loader_of(sampler), count)
    with pytest.raises(m.StateError, match="same records"):
        next(iter(sampler))
    assert len(list(m.Loader(sampler))) == 24


def test_looks_through_a_batch_sampler_of_the_users_do_not_stop():
    sampler = m.TorchDefault(range(1000), True, seed=1)

    class Batches:
        def __iter__(self):
            positions = iter(sampler)
            return iter(lambda: take(positions, 64), [])

    loader = DataLoader(Echo(), batch_sampler=Batches(), collate_fn=same)
    assert len({tuple(next(iter(loader))) for _ in range(4)}) == 1


@pytest.mark.parametrize("name", FINITE)
def test_a_trial_before_each_epoch_and_looks_inside_it_do_not_stop(make, short_looks):
    sampler = make()
    for _ in range(3):
        take(sampler, 3)
        drawn = [item for item in sampler if next(iter(sampler)) is not None]
        assert len(drawn) == len(sampler)


@pytest.mark.parametrize("name", ["distributed", "eval", "poisson"])
def test_an_epoch_may_be_left_again_and_again_if_that_costs_no_training_record(
    name, make, short_looks
):
    sampler = make()
    starts = {repr(take(sampler, 3)) for _ in range(4)}
    assert len(starts) == (4 if name == "poisson" else 1)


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
    """Yields the first items of the sampler that `make` gives each worker."""

    def __init__(self, make):
        self.make = make

    def __iter__(self):
        try:
            yield take(self.make(get_worker_info().id), 3)
        except m.ArgumentError as error:
            yield str(error)


@pytest.mark.parametrize("name", ALL)
def test_copies_in_two_workers_stop_and_name_the_ranks_that_allow_them(name, make):
    def found(make):
        return list(DataLoader(Wrapped(make), batch_size=None, num_workers=2, collate_fn=same))

    sampler = make()
    for message in found(lambda _: sampler):
        assert "every record would come 2 times" in message
        assert "rank=rank * 2 + worker.id and num_replicas=world_size * 2" in message
    if name != "default":
        first, second = found(lambda worker: make(rank=worker, num_replicas=2))
        assert len(first) == len(second) == 3
        assert first != second


@pytest.mark.parametrize("name", ENDLESS)
@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_new_iterator_that_would_skip_prefetched_batches_stops(make, kind):
    loader = loader_of(make(), kind, num_workers=1)
    drawn = take(loader, 2)
    with pytest.raises(m.StateError, match=r"skip the 2 batches.*mlindex.Loader.*seek\(consumed"):
        take(loader, 1)
    loader.sampler.seek(2)
    assert drawn + take(loader, 2) == take(make(), 4)


@pytest.mark.parametrize("name", ENDLESS)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_look_at_one_batch_behind_workers_costs_no_other(make, persistent):
    options = {"collate_fn": same, "num_workers": 1, "persistent_workers": persistent}
    loader = DataLoader(Echo(), batch_size=3, sampler=make(), **options)
    iter(loader)
    drawn = [next(iter(loader)), next(iter(loader)), *take(loader, 2)]
    assert [item for batch in drawn for item in batch] == take(make(), 12)


@pytest.mark.parametrize("name", ALL)
def test_a_state_that_is_ahead_of_the_loop_stops_and_one_at_an_epochs_end_does_not(name, make):
    sampler = make()
    batches = iter(loader_of(sampler, num_workers=1))
    take(batches, 5)
    with pytest.raises(m.StateError, match=r"mlindex.Loader.*state_dict\(step=consumed\)"):
        sampler.state_dict()
    assert sampler.state_dict(step=5) == make().state_dict(step=5)
    if name in FINITE:
        take(batches, len(sampler) - 6)  # The sampler has ended, and the loop has one to go.
        with pytest.raises(m.StateError, match="has not taken"):
            sampler.state_dict()
        next(batches)
        assert sampler.state_dict() == make().state_dict(step=len(sampler))


@pytest.mark.parametrize("name", ALL)
def test_a_saved_step_that_no_loop_can_be_at_stops(make):
    sampler = make()
    sampler.load_state_dict(make().state_dict(step=4))
    take(sampler, 3)
    assert [sampler.state_dict(step=step)["step"] for step in (4, 7)] == [4, 7]
    with pytest.raises(m.StateError, match=r"before this sampler's restored step.*Loader"):
        sampler.state_dict(step=3)
    with pytest.raises(m.StateError, match=r"past all that this sampler has handed out.*seek"):
        sampler.state_dict(step=8)
    for step in (3, 8):
        sampler.seek(step)
        assert sampler.state_dict(step=step)["step"] == step


def test_a_restore_that_changes_the_shares_warns(data):
    def records(shares):
        return m.MultiLevelBatchSamplerMultiSource(data.index, 2, probabilities=shares)

    def mixture(shares):
        return m.MixtureOfSamplers([m.LoopSampler(), m.LoopSampler()], shares)

    for before, after in [(records({"a": 1}), records(None)), (mixture([1, 2]), mixture([1, 1]))]:
        with pytest.warns(m.MlindexWarning, match="The shares differ"):
            after.load_state_dict(before.state_dict(step=5))


@pytest.mark.parametrize("name", SHARDING)
@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_several_tasks_that_look_like_one_rank_stop_at_the_first_batch(make, monkeypatch, variable):
    monkeypatch.setenv(variable, "4")
    assert len(take(make(rank=0, num_replicas=1), 2)) == 2
    sampler = make()
    with pytest.raises(m.ArgumentError, match=f"{variable} is 4.*rank=0 and num_replicas=1"):
        take(sampler, 1)


@pytest.mark.parametrize("name", SHARDING)
def test_one_process_of_a_slurm_job_with_several_tasks_is_alone(make, monkeypatch):
    expected = take(make(), 2)
    monkeypatch.setenv("SLURM_NTASKS", "8")
    assert take(make(), 2) == expected


@pytest.mark.filterwarnings("ignore:Rank 1 has no world size")
@pytest.mark.parametrize("name", ["endless records", "walk", "loop", "distributed"])
def test_a_rank_without_a_world_size_must_be_an_argument(make, monkeypatch):
    expected = [take(make(rank=rank), 2) for rank in range(2)]
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    for rank in range(2):
        monkeypatch.setenv("SLURM_PROCID", str(rank))
        assert take(make(rank=rank), 2) == expected[rank]
    with pytest.raises(m.ArgumentError, match="every task would draw the same"):
        take(make(rank=0), 1)
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(m.ArgumentError, match=r"WORLD_SIZE is not set.*rank=1 alone"):
        take(make(), 1)
    assert take(make(rank=1), 2) == expected[1]


@pytest.mark.parametrize("name", ["records", "endless records", "walk", "mixture"])
@pytest.mark.parametrize("attribute", ["probabilities", "batch_size"])
def test_assigning_what_is_read_once_raises(make, attribute):
    sampler = make()
    with pytest.raises(m.ArgumentError, match=f"Assigning sampler.{attribute} would not change"):
        setattr(sampler, attribute, 7)
    sampler.seed = 8888  # As a subclass may, with the value that it passed on.


@pytest.mark.parametrize("name", ALL)
def test_a_shallow_copy_has_a_place_of_its_own(make):
    sampler = make()
    assert take(copy.copy(sampler), 3) == take(sampler, 3) == take(make(), 3)


def test_assigning_a_setting_of_positions_takes_effect():
    sampler = m.DistributedSampler(DATA)
    sampler.shuffle = False
    assert list(sampler) == list(DATA)


@pytest.mark.parametrize("name", ["records", "folds", "poisson"])
def test_a_finished_epoch_is_restored_alike_whatever_torchdatas_version(make, monkeypatch):
    saving, loader = (loader_of(make(), StatefulDataLoader, num_workers=1) for _ in range(2))
    list(saving)
    loader.load_state_dict(saving.state_dict())
    monkeypatch.setattr(torchdata, "__version__", "9.0")
    assert list(loader) == list(saving)


def loader_over(sampler):
    sizes = {"batch_size": 2} if sampler.machine.steps.yields == "positions" else {}
    return m.Loader(sampler, Echo(), collate_fn=same, **sizes)


def epochs_of(sampler, batches):
    loader, found = loader_over(sampler), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        found.append(take(loader, batches))
    return found


TRAINING = [name for name in FINITE if name != "eval"]


@pytest.mark.parametrize("name", TRAINING)
def test_a_loaders_training_epoch_that_was_left_gives_way_to_the_next(make):
    loader = loader_over(make())
    assert [take(loader, 2) for _ in range(3)] == epochs_of(make(), 2)
    assert loader.epoch == 2


@pytest.mark.parametrize("name", ["records", "poisson"])
def test_it_stops_where_max_steps_would_count_the_batches_that_were_left(make):
    loader = m.Loader(make(), Echo(), collate_fn=same, max_steps=20)
    take(loader, 2)
    with pytest.raises(m.StateError, match=r"max_steps would count.*set_epoch\(1\)"):
        take(loader, 1)
    loader.set_epoch(1)
    assert len(list(loader)) == 20 - len(loader)


@pytest.mark.parametrize("option", ["endless", "padding", "num_worker"])
def test_a_loader_refuses_a_false_option_that_is_not_its_own(data, option):
    with pytest.raises(TypeError, match=option):
        m.Loader(ALL["records"](data), **{option: False})


@pytest.mark.parametrize("attribute", ["sampler", "dataset", "batch_size"])
def test_assigning_what_a_loader_has_read_raises(data, attribute):
    with pytest.raises(m.ArgumentError, match=f"Assigning loader.{attribute} would not change"):
        setattr(m.Loader(ALL["records"](data)), attribute, 7)


def test_a_mixture_pads_a_child_that_reads_in_order():
    ranks = {"rank": 1, "num_replicas": 2}
    child = m.DistributedSampler(range(3), shuffle=False, **ranks)
    assert take(m.MixtureOfSamplers([child], [1], **ranks), 4) == [1, 0, 1, 0]


@pytest.mark.parametrize("name", [name for name in TRAINING if name != "default"])
def test_on_several_ranks_it_stops_and_names_set_epoch_but_a_look_does_not(name, make):
    ranks = {"rank": 1, "num_replicas": 2}
    loader, expected = loader_over(make(**ranks)), epochs_of(make(**ranks), 2)
    take(loader, 1)
    assert (take(loader, 2) == expected[0]) != ("poisson" in name)
    batches = iter(loader)  # Lightning may make it before it sets the epoch.
    with pytest.raises(m.StateError, match=r"set_epoch\(1\).*set_epoch\(0\)"):
        next(batches)
    assert loader.step == 2
    loader.set_epoch(0)
    assert (take(batches, 2) == expected[0]) != ("poisson" in name)
    loader.set_epoch(1)
    assert (take(loader, 2) == expected[1]) != ("poisson" in name)


@pytest.mark.parametrize("name", ["poisson", "distributed poisson"])
@pytest.mark.parametrize("through", [same, loader_over], ids=["alone", "Loader"])
def test_a_poisson_batch_never_comes_twice(name, through):
    def make():
        options = {"sample_rate": 0.1, "steps": 4, "generator": np.random.default_rng(0)}
        if name == "poisson":
            return through(m.UniformWithReplacementSampler(num_samples=999, **options))
        return through(m.DistributedUniformWithReplacementSampler(total_size=999, **options))

    batches = make()
    drawn = take(batches, 1) + take(batches, 1) + take(batches, 3) + list(batches)
    for _ in range(2):
        batches.set_epoch(0)
        drawn += batches
    batches.set_epoch(0)
    running = iter(batches)
    drawn += take(running, 2)
    resumed = make()
    resumed.load_state_dict(batches.state_dict())
    rest = list(resumed)
    assert rest == list(running)
    assert len(set(map(tuple, drawn + rest))) == len(drawn + rest) == 21


def test_a_poisson_batch_does_not_come_again_after_a_loop_inside_a_loop():
    sampler = m.UniformWithReplacementSampler(
        num_samples=999, sample_rate=0.1, steps=4, generator=np.random.default_rng(0)
    )
    outer = iter(sampler)
    drawn = [next(outer), *sampler, *sampler, *outer, *sampler]
    assert len(set(map(tuple, drawn))) == len(drawn) == 16
