import copy
import itertools
import json
from collections import Counter

import pytest
from torch.utils.data import BatchSampler
from torch.utils.data import DistributedSampler as TorchDistributedSampler

from mlindex import (
    ArgumentError,
    LoopSampler,
    MixtureOfSamplers,
    MlindexWarning,
    MultiFoldDistributedSampler,
    MultiLevelBatchSamplerMultiSource,
    StateError,
)
from tests.indexes import write_index
from tests.sampling import (
    assert_whole_passes,
    global_batches,
    rows_by_partition,
    take,
    through_json,
)

SIZES = {"a": 500, "b": 64, "c": 10}


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("mixture"), SIZES, run_rows=64)


def mixtures(index, ranks, state=None, probabilities=(3, 1), seed=8888, **options):
    """On each rank, source a mixed with a mixture of b, in epochs, and c."""

    def on(rank):
        place = {"rank": rank, "num_replicas": ranks}
        a, b, c = (
            MultiLevelBatchSamplerMultiSource(
                index, 4 // ranks, seed=seed, select_sources=name, endless=name != "b", **place
            )
            for name in "abc"
        )
        inner = MixtureOfSamplers([b, c], [1, 1], **place, **options)
        outer = MixtureOfSamplers([a, inner], probabilities, **place, **options)
        if state:
            outer.load_state_dict(through_json(state))
        return outer

    return [on(rank) for rank in range(ranks)]


def test_any_iterables_mix_in_exact_shares_and_start_again():
    drawn = take(MixtureOfSamplers(["ab", [1, 2, 3], range(0)], [0.75, 0.25, 0]), 2048)
    assert "".join(item for item in drawn if isinstance(item, str)) == "ab" * 768
    assert [item for item in drawn if isinstance(item, int)] == ([1, 2, 3] * 171)[:512]


def test_a_finite_child_is_told_its_next_epoch():
    def child():
        return TorchDistributedSampler(range(20), num_replicas=1, rank=0)

    reference, expected = child(), []
    for epoch in range(3):
        reference.set_epoch(epoch)
        expected += reference
    mixture = MixtureOfSamplers([BatchSampler(child(), 5, drop_last=False)], [1])
    assert list(itertools.chain(*take(mixture, 5), *take(mixture, 7))) == expected


@pytest.mark.parametrize("keep_order", [True, False])
def test_ranks_choose_alike_only_when_they_keep_order(keep_order):
    runs = [
        take(MixtureOfSamplers(["a", "b"], [1, 1], r, num_replicas=2, keep_order=keep_order), 1024)
        for r in range(2)
    ]
    assert (runs[0] == runs[1]) == keep_order
    assert Counter(runs[0]) == Counter(runs[1]) == {"a": 512, "b": 512}


@pytest.mark.parametrize("keep_order", [True, False])
@pytest.mark.parametrize("step", [0, 77, 1024])
def test_rank_zeros_state_resumes_every_rank(index, keep_order, step):
    unbroken = mixtures(index, 2, keep_order=keep_order)
    expected = global_batches(unbroken, step + 60)[step:]
    state = unbroken[0].state_dict(step=step)
    assert unbroken[1].state_dict(step=step) == state
    assert global_batches(mixtures(index, 2, state, keep_order=keep_order), 60) == expected


def test_ranks_and_probabilities_can_change_when_order_is_kept(index):
    before = mixtures(index, 2, keep_order=True)
    batches = global_batches(before, 100)
    batches += global_batches(
        mixtures(index, 4, before[0].state_dict(), (1, 3), keep_order=True), 1948
    )
    for name, steps in rows_by_partition(batches).items():
        assert_whole_passes(steps, [SIZES[name]])
    assert len(rows_by_partition(batches[1024:])["a"]) == 256


def test_otherwise_probabilities_change_at_the_windows_end(index):
    before = mixtures(index, 2)
    state = before[0].state_dict(step=1000)
    before[0].seek(1000)
    after = take(mixtures(index, 2, state, (1, 0))[0], 100)
    assert after[:8] == take(before[0], 8)
    assert {batch[0]["__source__"] for batch in after[8:]} == {"a"}
    with pytest.raises(StateError, match="saved on 2 ranks"):
        mixtures(index, 4, state)


@pytest.mark.parametrize("keep_order", [True, False])
def test_shares_are_exact_every_16_steps(keep_order):
    drawn = take(MixtureOfSamplers(["a", "b"], [3, 1], keep_order=keep_order), 320)
    assert {drawn[at : at + 16].count("b") for at in range(0, 320, 16)} == {4}


def test_a_state_keeps_its_window_unless_another_was_asked_for(index):
    (before,) = mixtures(index, 1, window=1024)
    take(before, 100)
    state = before.state_dict()
    assert take(mixtures(index, 1, state)[0], 100) == take(before, 100)
    with pytest.raises(StateError, match="window=1024"):
        mixtures(index, 1, state, window=16)
    with pytest.raises(ArgumentError, match="window must be from 16"):
        mixtures(index, 1, window=8)


def test_two_copies_do_not_disturb_each_other(index):
    (first,), (reference,) = mixtures(index, 1), mixtures(index, 1)
    expected, running = take(reference, 60), iter(first)
    drawn = take(running, 5)
    second, start = copy.copy(first), mixtures(index, 1)[0].state_dict()
    for step in range(5, 30):
        assert take(second, 2) == expected[2 * step - 5 : 2 * step - 3]
        drawn += take(running, 1)
    second.load_state_dict(start)
    assert (drawn + take(running, 30), take(second, 9)) == (expected, expected[:9])


def test_children_can_be_added_but_not_swapped(index):
    def mixture(names):
        children = [MultiLevelBatchSamplerMultiSource(index, 4, select_sources=n) for n in names]
        return MixtureOfSamplers(children, [1] * len(names), keep_order=True)

    before, after = mixture("ab"), mixture("abc")
    batches = global_batches([before], 30)
    after.load_state_dict(before.state_dict())
    drawn = rows_by_partition(batches + global_batches([after], 100))
    for name, size in SIZES.items():
        assert_whole_passes(drawn[name], [size])
    assert drawn["c"]
    with pytest.raises(StateError, match="another child drew"):
        mixture("ba").load_state_dict(before.state_dict())
    with pytest.raises(StateError, match="checksum"):
        after.load_state_dict(before.state_dict() | {"phases": []})


def test_a_childs_refusal_names_it(index):
    state = mixtures(index, 1)[0].state_dict(step=5)
    with pytest.raises(StateError, match=r"samplers\[0\] .*seed=8888"):
        mixtures(index, 1, state, seed=1)


def test_a_child_that_cannot_seek_is_named(index):
    (ours,) = mixtures(index, 1)
    mixture = MixtureOfSamplers([ours, MixtureOfSamplers([range(5)], [1])], [1, 1])
    assert len(take(mixture, 50)) == 50
    for action in (mixture.state_dict, lambda: mixture.seek(3)):
        with pytest.raises(StateError, match=r"samplers\[0\] \(range\) cannot seek"):
            action()


@pytest.mark.parametrize(
    ("samplers", "probabilities", "message"),
    [
        (["a"], [1, 1], "2 probabilities for 1 samplers"),
        (["a", "b"], [0, 0], "above 0"),
        ([], [], "above 0"),
        (["a", "b"], [1, -1], r"probabilities\[1\]"),
        (["a", 5], [1, 1], "cannot be iterated"),
        ([range(3)] * 2, [1, 1], "twice"),
        ({"a": "a"}, [1], "must be a list"),
    ],
)
def test_bad_arguments_are_named(samplers, probabilities, message):
    with pytest.raises(ArgumentError, match=message):
        MixtureOfSamplers(samplers, probabilities)


@pytest.mark.parametrize("child", [[], iter([1, 2])])
def test_a_child_that_runs_dry_is_an_error_not_a_hang(child):
    with pytest.raises(ArgumentError, match="yields nothing"):
        take(MixtureOfSamplers([child], [1]), 3)


def two_loops(shares, **options):
    children = [MultiFoldDistributedSampler(range(7)), LoopSampler({"SEED": 1})]
    return MixtureOfSamplers(children, shares, keep_order=True, **options)


def test_live_shares_are_fair_however_often_they_change_and_go_on_after_a_restart():
    mixture, due, drawn = two_loops([1, 1]), 0, 0
    for step in range(1, 600):
        mixture.set_probabilities([8, step])
        due += 8 / (8 + step)
        drawn += take(mixture, 1)[0] < 7
        assert abs(drawn - due) < 5
    state = through_json(mixture.state_dict())
    assert len(json.dumps(state)) < 10_000
    same, changed = two_loops([1, 1]), two_loops([1, 0])
    same.load_state_dict(state)
    with pytest.warns(MlindexWarning, match="shares differ"):
        changed.load_state_dict(state)
    assert take(same, 300) == take(mixture, 300)
    assert max(take(changed, 50)) < 7
