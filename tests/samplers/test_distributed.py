import itertools
import subprocess
import sys
import textwrap

import pytest
import torch.utils.data

from mlindex import ArgumentError, DistributedSampler, MlindexWarning

TorchSampler = torch.utils.data.DistributedSampler


@pytest.mark.parametrize("size", [0, 1, 2, 7, 12, 4099])
@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("drop_last", [True, False])
def test_indices_and_attributes_are_exactly_torchs(size, shuffle, drop_last):
    names = [
        "dataset",
        "num_replicas",
        "rank",
        "epoch",
        "drop_last",
        "num_samples",
        "total_size",
        "shuffle",
        "seed",
    ]
    for ranks, seed in itertools.product([1, 2, 5], [0, -3, 2**63 + 1]):
        for rank in range(ranks):
            arguments = (range(size), ranks, rank, shuffle, seed, drop_last)
            ours = DistributedSampler(*arguments, padding=None if shuffle else True)
            theirs = TorchSampler(*arguments)
            for epoch in (0, 1, 9, 2):
                ours.set_epoch(epoch)
                theirs.set_epoch(epoch)
                assert list(ours) == list(theirs)
                assert len(ours) == len(theirs)
                assert [getattr(ours, n) for n in names] == [getattr(theirs, n) for n in names]


def test_only_set_epoch_changes_the_order():
    sampler = DistributedSampler(range(20), 2, 1)
    first = list(sampler)
    assert list(sampler) == first
    assert all(type(index) is int for index in first)
    sampler.epoch = 1
    second = list(sampler)
    assert list(sampler) == second != first


def test_a_restored_epoch_stays_until_set_epoch():
    theirs = TorchSampler(range(20), 2, 1)
    theirs.set_epoch(2)
    sampler = DistributedSampler(range(20), 2, 1)
    list(sampler)
    sampler.load_state_dict(DistributedSampler(range(20), 2, 1).state_dict(step=23))
    assert sampler.epoch == 2
    assert list(sampler) == list(theirs)[3:]
    assert list(sampler) == list(theirs)


def shards(size, count, **options):
    return [
        list(
            DistributedSampler(range(size), num_shards=count, shard_id=n, shuffle=False, **options)
        )
        for n in range(count)
    ]


def test_mindspores_options_rotate_unpad_and_cap_the_shards():
    assert shards(7, 3, padding=True) == [[0, 3, 6], [1, 4, 0], [2, 5, 1]]
    assert shards(7, 3, offset=0) == shards(7, 3, offset=3) == [[0, 3, 6], [1, 4], [2, 5]]
    assert shards(7, 3, offset=1) == [[2, 5], [0, 3, 6], [1, 4]]
    assert shards(2, 5, offset=1) == [[0], [0], [1], [0], [1]]
    assert shards(7, 3, num_samples=2) == [[0, 3], [1, 4], [2, 5]]
    assert shards(7, 3, num_samples=50, offset=2) == [[1, 4], [2, 5], [0, 3, 6]]
    assert shards(7, 3, offset=1, drop_last=True) == [[2, 5], [0, 3], [1, 4]]


def test_the_dataset_can_be_bound_later_and_once():
    sampler = DistributedSampler(num_shards=2, shard_id=1, shuffle=False)
    for use in (len, list, DistributedSampler.state_dict):
        with pytest.raises(ArgumentError, match="for_dataset"):
            use(sampler)
    assert sampler.for_dataset(range(4)) is sampler
    assert list(sampler) == [1, 3]
    with pytest.raises(ArgumentError, match="already has a dataset"):
        sampler.for_dataset(range(9))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((4, 0), {}, "num_shards and shard_id by keyword"),
        (("data/index",), {}, "dataset with a length, not str"),
        ((iter([]),), {}, "dataset with a length"),
        ((range(4), 2, 2), {}, "rank must be below"),
        ((range(4), 2, 0), {"num_shards": 3}, "num_shards is another name for num_replicas"),
        ((range(4), 2, 0), {"offset": 3}, "offset must be at most"),
        ((range(4),), {"offset": -2}, "offset must be at least -1"),
        ((range(4),), {"num_samples": 0}, "num_samples must be at least 1"),
        ((range(4),), {"seed": 0.5}, "seed must be a whole number"),
    ],
)
def test_a_bad_argument_is_named(arguments, options, message):
    with pytest.raises(ArgumentError, match=message):
        DistributedSampler(*arguments, **options)


def test_a_dataset_that_changed_length_is_refused():
    dataset = [0, 1, 2]
    sampler = DistributedSampler(dataset)
    dataset.append(3)
    with pytest.raises(ArgumentError, match=r"had 3 items .* now has 4"):
        list(sampler)


@pytest.mark.parametrize("size", [1, 5, 4096, 4097, 9000])
def test_the_lazy_order_is_a_permutation_padded_from_its_start(size):
    whole = list(DistributedSampler(range(size), lazy=True))
    assert sorted(whole) == list(range(size))
    for rank in range(7):
        share = list(DistributedSampler(range(size), 7, rank, lazy=True))
        assert share == (whole * 7)[rank::7][: -(-size // 7)]


def test_the_lazy_order_is_pinned():
    sampler = DistributedSampler(range(8), seed=3, lazy=True)
    assert list(sampler) == [2, 4, 7, 1, 5, 6, 0, 3]
    vast = DistributedSampler(range(5 * 10**9), 8, 3, lazy=True)
    assert list(itertools.islice(vast, 3)) == [464136572, 3275469522, 405863712]
    vast.seek(3 * len(vast) - 2)
    assert list(vast) == [3099648680, 293632034]


def test_the_rank_comes_from_the_environment(monkeypatch):
    early = DistributedSampler(range(6))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert list(DistributedSampler(range(6), shuffle=False)) == [1, 4]
    with pytest.raises(ArgumentError, match="made as rank 0 of 1"):
        list(early)


def test_a_rank_without_a_world_size_gets_all_items_in_its_own_order():
    with pytest.warns(MlindexWarning, match="no world size"):
        alone = list(DistributedSampler(range(30), rank=2))
    assert sorted(alone) == list(range(30))
    assert alone != list(DistributedSampler(range(30)))


def test_without_torch_only_torchs_own_order_is_missing():
    code = """
        import sys

        class NoTorch:
            def find_spec(self, name, path, target=None):
                if name == "torch":
                    raise ModuleNotFoundError("No module named 'torch'", name="torch")

        sys.meta_path.insert(0, NoTorch())
        import mlindex as m

        data = range(5)
        print([len(list(sampler)) for sampler in (
            m.DistributedSampler(data, lazy=True), m.MultiFoldDistributedSampler(data, 2),
            m.EvalDistributedSampler(data, 2, 1), m.TorchDefault(data, True),
            m.UniformWithReplacementSampler(num_samples=5, sample_rate=0.25),
        )], next(iter(m.LoopSampler(size=1))))
        try:
            m.DistributedSampler(data)
        except m.MissingExtraError as error:
            print(error)
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    lengths, error = subprocess.check_output(command, text=True).splitlines()
    assert lengths == "[5, 10, 2, 5, 4] 0"
    assert "'torch' extra" in error
