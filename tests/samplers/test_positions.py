import itertools
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from mlindex import (
    ArgumentError,
    DistributedSampler,
    EvalDistributedSampler,
    LoopSampler,
    MultiFoldDistributedSampler,
    TorchDefault,
)
from tests.indexes import write_index


def first(count, sampler):
    return list(itertools.islice(sampler, count))


def test_every_fold_of_every_epoch_is_a_new_permutation():
    sampler = MultiFoldDistributedSampler(range(30), 3)
    drawn = [index for _ in range(3) for index in sampler]
    folds = [tuple(drawn[start : start + 30]) for start in range(0, 270, 30)]
    assert all(sorted(fold) == list(range(30)) for fold in folds)
    assert len(set(folds)) == 9


@pytest.mark.parametrize(
    ("size", "folds", "ranks"), [(7, 3, 4), (1, 2, 5), (4500, 2, 7), (0, 2, 2)]
)
def test_ranks_share_the_folds_out_and_pad_only_the_end(size, folds, ranks):
    whole = list(MultiFoldDistributedSampler(range(size), folds))
    for rank in range(ranks):
        sampler = MultiFoldDistributedSampler(range(size), folds, ranks, rank)
        assert len(sampler) == -(-size * folds // ranks)
        assert list(sampler) == (whole * ranks)[rank::ranks][: len(sampler)]


def test_unshuffled_folds_are_in_row_order():
    assert list(MultiFoldDistributedSampler(range(3), 2, shuffle=False)) == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("size", [0, 1, 3, 8, 9, 11])
@pytest.mark.parametrize("ranks", [1, 2, 4, 7])
def test_eval_shares_are_contiguous_and_cover_each_item_once(size, ranks):
    plain = [EvalDistributedSampler(range(size), ranks, rank) for rank in range(ranks)]
    lengths = [len(sampler) for sampler in plain]
    assert [index for sampler in plain for index in sampler] == list(range(size))
    assert lengths == [len(list(sampler)) for sampler in plain] == sorted(lengths, reverse=True)
    assert lengths[0] - lengths[-1] <= 1
    for rank, unpadded in enumerate(plain):
        padded = EvalDistributedSampler(range(size), ranks, rank, padding=True)
        indices = list(padded)
        assert len(indices) == len(padded) == lengths[0]
        assert indices[: padded.num_valid] == list(unpadded)
        assert all(0 <= index < size for index in indices)


def test_torch_default_is_unsharded_and_follows_torchs_global_seed(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(TorchDefault(range(5))) == [0, 1, 2, 3, 4]

    def two_epochs(seed):
        torch.manual_seed(seed)
        sampler = TorchDefault(range(20), shuffle=True)
        return list(sampler), list(sampler)

    one, two = two_epochs(1)
    assert sorted(one) == sorted(two) == list(range(20))
    assert one != two
    assert two_epochs(1) == (one, two) != two_epochs(2)


def test_torch_default_takes_over_a_drawn_seed_from_the_state():
    saved, resumed = TorchDefault(range(20), True), TorchDefault(range(20), True)
    resumed.load_state_dict(saved.state_dict(step=4))
    assert list(resumed) == list(saved)[4:]


def test_loop_ranks_share_out_one_pass_after_another():
    whole = first(60, LoopSampler(size=20))
    passes = [tuple(whole[start : start + 20]) for start in (0, 20, 40)]
    assert all(sorted(one) == list(range(20)) for one in passes)
    assert len(set(passes)) == 3
    for rank in range(3):
        assert first(20, LoopSampler(size=20, num_replicas=3, rank=rank)) == whole[rank::3]


def test_loop_is_endless_and_reads_its_seed_from_anything_with_get():
    class Config:
        def get(self, key, default=None):
            return 5 if key == "SEED" else default

    sampler = LoopSampler(Config(), None)
    drawn = first(3000, sampler)
    sampler.set_epoch(4)
    assert drawn + first(5, sampler) == first(3005, LoopSampler({"SEED": 5}))
    assert drawn != first(3000, LoopSampler({"SEED": 6}))
    assert len(sampler) == sys.maxsize
    assert 0 <= min(drawn) < 2**62 < max(drawn) < sys.maxsize


def test_orders_are_pinned():
    assert list(MultiFoldDistributedSampler(range(5), 2, seed=1)) == [4, 2, 0, 1, 3, 1, 3, 2, 0, 4]
    assert first(2, MultiFoldDistributedSampler(range(10**10), 3, 4, 1)) == [9496696586, 8630429519]
    assert first(10, LoopSampler(size=5)) == [2, 0, 4, 1, 3, 0, 2, 3, 4, 1]
    assert first(2, LoopSampler({"SEED": 1}, num_replicas=2, rank=1)) == [
        3306013449499371211,
        7134750005765894606,
    ]
    assert list(TorchDefault(range(6), True, seed=2)) == [1, 4, 3, 2, 5, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MultiFoldDistributedSampler(range(3), 0), "num_folds must be at least 1"),
        (lambda: MultiFoldDistributedSampler(None), "dataset with a length"),
        (lambda: EvalDistributedSampler(10), r"range\(n\) stands in"),
        (lambda: TorchDefault({"SEED": 1}, seed="1"), "seed must be a whole number"),
        (lambda: LoopSampler(range(3)), r"size=len\(dataset\)"),
        (lambda: LoopSampler({"SEED": "x"}), "SEED must be a whole number"),
        (lambda: LoopSampler(size=0), "size must be at least 1"),
        (lambda: LoopSampler(size=2**63), "size must be below"),
    ],
)
def test_a_bad_argument_is_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()


def test_an_index_is_a_dataset(tmp_path):
    index = write_index(tmp_path, {"a": 21})
    ids = [
        number
        for rank in range(3)
        for batch in DataLoader(index, 4, sampler=DistributedSampler(index, 3, rank))
        for number in batch["id"].tolist()
    ]
    assert sorted(ids) == list(range(21))
