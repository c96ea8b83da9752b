import copy
import itertools
import json
import pickle

import numpy as np
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from mlindex import (
    DistributedSampler,
    DistributedUniformWithReplacementSampler,
    EvalDistributedSampler,
    LoopSampler,
    MixtureOfSamplers,
    MultiFoldDistributedSampler,
    StateError,
    TorchDefault,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]

DATA = range(13)
FINITE = {
    "torch": lambda ranks, rank: DistributedSampler(DATA, ranks, rank),
    "lazy": lambda ranks, rank: DistributedSampler(DATA, ranks, rank, lazy=True),
    "drop_last": lambda ranks, rank: DistributedSampler(DATA, ranks, rank, drop_last=True),
    "capped": lambda ranks, rank: DistributedSampler(DATA, ranks, rank, num_samples=3),
    "offset": lambda ranks, rank: DistributedSampler(DATA, ranks, rank, offset=1),
    "folds": lambda ranks, rank: MultiFoldDistributedSampler(DATA, 2, ranks, rank),
    "eval": lambda ranks, rank: EvalDistributedSampler(DATA, ranks, rank),
    "eval_empty": lambda ranks, rank: EvalDistributedSampler(range(2), ranks, rank),
    "eval_padded": lambda ranks, rank: EvalDistributedSampler(DATA, ranks, rank, True),
    "default": lambda ranks, rank: TorchDefault(DATA, True, seed=1),
    "poisson": lambda ranks, rank: DistributedUniformWithReplacementSampler(
        total_size=200,
        sample_rate=0.1,
        steps=4,
        generator=np.random.default_rng(0),
        num_replicas=ranks,
        rank=rank,
    ),
}
every_finite = pytest.mark.parametrize("make", FINITE.values(), ids=FINITE)


def loop(ranks, rank):
    return LoopSampler(size=13, num_replicas=ranks, rank=rank)


def first(count, sampler):
    return list(itertools.islice(sampler, count))


def restored(sampler, state):
    sampler.load_state_dict(json.loads(json.dumps(state)))
    return sampler


def until_epoch(stop, sampler):
    for epoch in range(sampler.epoch, stop):
        sampler.set_epoch(epoch)
        yield from sampler


def in_step(samplers):
    """What the ranks draw in an iteration, step by step."""
    return [index for step in zip(*samplers, strict=True) for index in step]


@every_finite
def test_ranks_in_step_have_one_state_that_resumes_them_all(make):
    samplers = [make(3, rank) for rank in range(3)]
    drawn, saves = [[], [], []], []
    for epoch in range(3):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        iterators = [iter(sampler) for sampler in samplers]
        for _ in range(max(map(len, samplers))):
            saves.append((samplers[0].state_dict(), [len(items) for items in drawn]))
            for items, iterator in zip(drawn, iterators, strict=True):
                items.extend(first(1, iterator))
            assert all(sampler.state_dict() == samplers[0].state_dict() for sampler in samplers)
    for (state, counts), rank in itertools.product(saves, range(3)):
        sampler = restored(make(3, rank), state)
        assert sampler.state_dict() == state
        assert list(until_epoch(3, sampler)) == drawn[rank][counts[rank] :]


@every_finite
@pytest.mark.parametrize("rank", [0, 1])
def test_step_seek_and_state_dict_count_this_ranks_items_across_epochs(make, rank):
    running = make(4, rank)
    drawn, steps = zip(*((item, running.step) for item in until_epoch(3, running)), strict=True)
    assert steps == tuple(range(1, len(drawn) + 1))
    for step in range(len(drawn)):
        past, future = running.state_dict(step=step), make(4, rank).state_dict(step=step)
        assert past == future
        assert tuple(until_epoch(3, restored(make(4, rank), past))) == drawn[step:]
        running.seek(step)
        assert tuple(until_epoch(3, running)) == drawn[step:]


@every_finite
def test_a_position_restored_at_an_epochs_end_does_not_repeat_that_epoch(make):
    state = make(1, 0).state_dict(step=len(make(1, 0)))
    sampler = restored(make(1, 0), state)
    sampler.set_epoch(0)
    assert list(sampler) == []
    assert list(until_epoch(2, sampler)) == list(until_epoch(2, make(1, 0)))[len(sampler) :]


@every_finite
def test_a_running_iterator_ignores_set_epoch_and_other_iterators(make):
    sampler, expected = make(1, 0), list(make(1, 0))
    iterator = iter(sampler)
    drawn = first(1, iterator)
    sampler.set_epoch(0)
    assert (first(1, sampler) == drawn) != isinstance(drawn[0], list)  # Poisson draws anew.
    drawn += first(1, iterator)
    assert sampler.step == 2
    sampler.set_epoch(5)
    assert drawn + list(iterator) == expected
    assert sampler.epoch == 5


@pytest.mark.parametrize("name", ["folds", "default", "poisson"])
def test_the_last_item_moves_on_to_the_next_epoch(name):
    sampler = FINITE[name](2, 1)
    drawn = [item for _ in range(3) for item in first(len(sampler), sampler)]
    assert drawn == list(until_epoch(3, FINITE[name](2, 1)))


@pytest.mark.parametrize("make", [*FINITE.values(), loop], ids=[*FINITE, "loop"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike_from_a_far_step(make, clone):
    sampler = make(2, 1)
    sampler.seek(10**15 + 1)
    assert first(3, clone(sampler)) == first(3, sampler) != []


@pytest.mark.parametrize("name", ["torch", "lazy", "folds"])
@pytest.mark.parametrize("counts", [(2, 3, 1), (4, 1, 5), (3, 20, 2), (1, 4, 4)])
def test_the_rest_of_an_epoch_is_dealt_to_any_number_of_ranks(name, counts):
    make = FINITE[name]
    epochs = list(until_epoch(2, make(1, 0)))
    size = len(epochs) // 2
    for steps in itertools.product(range(3), repeat=2):
        state, drawn = make(counts[0], 0).state_dict(), []
        for ranks, count in zip(counts, [*steps, 99], strict=True):
            samplers = [restored(make(ranks, rank), state) for rank in range(ranks)]
            if samplers[0].epoch == 0:
                drawn += in_step([first(count, sampler) for sampler in samplers])
            state = samplers[0].state_dict()
        assert drawn[:size] == epochs[:size]
        assert len(drawn) - size < max(counts)
        for sampler in samplers:
            sampler.set_epoch(1)
        assert in_step(samplers)[:size] == epochs[size:]


def test_steps_count_on_through_a_change_of_ranks_and_the_past_stays_known():
    make = FINITE["lazy"]
    order = list(make(1, 0))
    sampler = restored(make(1, 0), make(4, 0).state_dict(step=2))
    assert (sampler.step, first(2, sampler), sampler.step) == (2, order[8:10], 4)
    assert list(restored(make(1, 0), sampler.state_dict(step=3))) == order[9:]
    sampler.seek(1)
    assert list(sampler) == order[4:]
    assert list(sampler) == order


def test_loop_goes_on_without_a_repeat_or_gap_on_other_ranks():
    state, drawn = loop(1, 0).state_dict(), []
    for ranks in (3, 2, 7, 7):
        samplers = [restored(loop(ranks, rank), state) for rank in range(ranks)]
        drawn += in_step([first(5, sampler) for sampler in samplers])
        state = samplers[-1].state_dict()
    assert drawn == first(95, loop(1, 0))


@pytest.mark.parametrize("name", ["capped", "offset", "eval", "eval_padded"])
def test_other_shares_change_ranks_only_between_epochs(name):
    make = FINITE[name]
    sampler, saved = make(2, 1), make(3, 1 if name == "offset" else 0)
    before = sampler.state_dict()
    with pytest.raises(StateError, match="num_replicas=3, and this sampler has num_replicas=2"):
        sampler.load_state_dict(saved.state_dict(step=1))
    assert sampler.state_dict() == before
    sampler.load_state_dict(saved.state_dict(step=len(saved)))
    expected = list(until_epoch(3, make(2, 1)))[len(sampler) :]
    assert list(until_epoch(3, sampler)) == expected


@pytest.mark.parametrize(
    ("saved", "other", "name"),
    [
        (DistributedSampler(DATA), DistributedSampler(range(14)), "dataset_length"),
        (DistributedSampler(DATA), DistributedSampler(DATA, seed=1), "seed"),
        (DistributedSampler(DATA), DistributedSampler(DATA, lazy=True), "lazy"),
        (DistributedSampler(DATA), DistributedSampler(DATA, num_samples=2), "num_samples"),
        (DistributedSampler(DATA), MultiFoldDistributedSampler(DATA), "kind"),
        (MultiFoldDistributedSampler(DATA), MultiFoldDistributedSampler(DATA, 2), "num_folds"),
        (MultiFoldDistributedSampler(DATA), MultiFoldDistributedSampler(DATA, seed=2), "seed"),
        (EvalDistributedSampler(DATA), EvalDistributedSampler(range(3)), "dataset_length"),
        (TorchDefault(DATA, True, seed=1), TorchDefault(DATA, True, seed=2), "seed"),
        (LoopSampler(), LoopSampler({"SEED": 1}), "seed"),
        (LoopSampler(), LoopSampler(size=4), "size"),
    ],
)
def test_another_setting_is_refused_by_name(saved, other, name):
    with pytest.raises(StateError, match=f"saved with {name}="):
        other.load_state_dict(saved.state_dict(step=1))
    assert other.step == 0


@pytest.mark.parametrize("starts", [None, [], [[0, 0]], [[0, 0, 0, 0]], [[3, 0, 0, 1]], "abcd"])
def test_a_damaged_state_is_refused(starts):
    sampler = DistributedSampler(DATA)
    with pytest.raises(StateError, match="damaged"):
        sampler.load_state_dict(sampler.state_dict() | {"starts": starts})


@pytest.mark.parametrize("keep_order", [True, False])
def test_a_mixture_of_them_resumes_every_rank_from_rank_0s_state(keep_order):
    def mixture(rank):
        children = [FINITE[name](3, rank) for name in ("torch", "eval", "folds", "poisson")]
        children.append(loop(3, rank))
        return MixtureOfSamplers(children, [1] * 5, rank, keep_order=keep_order, num_replicas=3)

    for rank, step in itertools.product(range(3), [0, 17, 90]):
        resumed = restored(mixture(rank), mixture(0).state_dict(step=step))
        assert first(120 - step, resumed) == first(120, mixture(rank))[step:]


def test_a_mixture_takes_its_child_through_its_epochs_on_any_number_of_ranks():
    def mixture(ranks, rank):
        child = DistributedSampler(range(12), ranks, rank)
        return MixtureOfSamplers([child], [1], rank, keep_order=True, num_replicas=ranks)

    expected = list(until_epoch(3, DistributedSampler(range(12))))
    state = mixture(2, 0).state_dict(step=9)
    assert in_step([first(6, restored(mixture(3, r), state)) for r in range(3)]) == expected[18:]


def stateful_run(sampler, options, epoch=0, state=None):
    """The batches of three epochs, and a checkpoint after each batch and each epoch."""
    loader = StatefulDataLoader(DATA, 4, sampler=sampler, collate_fn=list, **options)
    if state is not None:
        loader.load_state_dict(state)
    batches, saves = [], []
    for number in range(epoch, 3):
        sampler.set_epoch(number)
        for batch in loader:
            batches.append(batch)
            saves.append((len(batches), number, copy.deepcopy(loader.state_dict())))
        saves.append((len(batches), number + 1, copy.deepcopy(loader.state_dict())))
    return batches, saves


@pytest.mark.parametrize(
    ("name", "workers"),
    [("torch", 0), ("folds", 0), ("eval", 0), ("default", 0), ("torch", 1)],
)
@pytest.mark.parametrize("drop_last", [False, True])
def test_stateful_dataloader_resumes_after_any_batch_or_epoch(name, workers, drop_last):
    options = {"num_workers": workers, "drop_last": drop_last}
    batches, saves = stateful_run(FINITE[name](1, 0), options)
    for done, epoch, state in saves[: len(saves) // 3 + 1]:
        assert stateful_run(FINITE[name](1, 0), options, epoch, state)[0] == batches[done:]


def test_stateful_dataloader_resumes_an_endless_loop():
    def loader():
        return StatefulDataLoader(DATA, 4, sampler=loop(2, 1), collate_fn=list, num_workers=1)

    running, resumed = loader(), loader()
    iterator = iter(running)
    first(5, iterator)
    resumed.load_state_dict(running.state_dict())
    assert first(5, resumed) == first(5, iterator)
