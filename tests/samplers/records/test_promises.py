"""Exactly once, the same batches on any number of ranks, and exact shares."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlindex import MultiLevelBatchSampler, MultiLevelBatchSamplerMultiSource, ReadOptions
from tests.indexes import write_huge_index, write_index
from tests.sampling import (
    assert_whole_passes,
    global_batches,
    on_ranks,
    rows_by_partition,
    take,
    texts,
)

AWKWARD = [1, 2, 3, 7, 31, 32, 33, 127, 128, 129, 257, 1009]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    sizes = {"big": 5003, "mid": 700, "ten": 10}
    return write_index(tmp_path_factory.mktemp("mixed"), sizes, run_rows=32, block_rows=[20, 45])


@settings(max_examples=60)
@given(
    sizes=st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=3),
    block_rows=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    fanout=st.sampled_from([2, 3, 16]),
    ranks=st.sampled_from([1, 2, 3, 5]),
    local=st.sampled_from([1, 4, 9]),
    lanes=st.sampled_from([1, 6, 512]),
    shuffle=st.booleans(),
)
def test_every_record_comes_once_in_each_pass(
    sizes, block_rows, fanout, ranks, local, lanes, shuffle
):
    sizes = {f"s{n}": size for n, size in enumerate(sizes)}
    index = write_index("memory://once", sizes, block_rows=block_rows, fanout=fanout)
    everything = sorted(texts(index))
    options = {"read": ReadOptions(lanes=lanes), "shuffle": shuffle}
    samplers = on_ranks(index, local * ranks, ranks, endless=False, padding=True, **options)
    for _ in range(2):
        epoch = global_batches(samplers)  # It also checks that all ranks make as many steps.
        assert sorted(itertools.chain(*epoch)) == everything
        assert {len(sampler) for sampler in samplers} == {len(epoch)}
    endless = global_batches(on_ranks(index, local * ranks, ranks, **options), 3 * len(epoch))
    assert {len(batch) for batch in endless} == {local * ranks}
    for name, steps in rows_by_partition(endless).items():
        assert_whole_passes(steps, [sizes[name]])


@pytest.mark.parametrize(("fanout", "depth"), [(512, 1), (32, 2), (8, 3), (5, 4)])
def test_65537_records_come_once_at_any_depth(tmp_path, fanout, depth):
    layout = {"run_rows": 256, "block_rows": [300, 1, 255, 77], "leaf_blocks": 50, "fanout": fanout}
    index = write_index(tmp_path, {"a": 65_537}, **layout)
    assert index.root.sources[0].partitions[0].top.height == depth
    epoch = global_batches(on_ranks(index, 96, 3, endless=False))
    assert sorted(itertools.chain(*rows_by_partition(epoch)["a"])) == list(range(65_537))


def test_ranks_without_a_record_get_marked_padding(tmp_path):
    index = write_index(tmp_path, {"a": 3})
    batches = [batch for sampler in on_ranks(index, 16, 8, endless=False) for batch in sampler]
    assert [len(batch) for batch in batches] == [1] * 8
    assert [batch[0].get("__padding__", False) for batch in batches] == [False] * 3 + [True] * 5
    assert sorted(batch[0]["id"] for batch in batches[:3]) == [0, 1, 2]


def test_a_short_last_step_is_dealt_evenly(tmp_path):
    index = write_index(tmp_path, {"a": 32 + 10})
    assert [len(list(s)[-1]) for s in on_ranks(index, 32, 4, endless=False)] == [3, 3, 2, 2]


def test_drop_last_drops_other_records_in_each_epoch(mixed):
    samplers = on_ranks(mixed, 48, 2, endless=False, drop_last=True, select_sources="big")
    epochs = [set(itertools.chain(*global_batches(samplers))) for _ in range(3)]
    assert [len(epoch) for epoch in epochs] == [5003 // 48 * 48] * 3
    assert len(set.union(*epochs)) == 5003


@pytest.mark.parametrize(
    "options",
    [{}, {"endless": False}, {"mix": "record", "temperature": 3}, {"read": ReadOptions(lanes=4)}],
)
@pytest.mark.slow
def test_global_batches_are_the_same_on_any_number_of_ranks(mixed, options):
    steps = 1100 if options.get("endless", True) else None
    alone = global_batches(on_ranks(mixed, 12, 1, **options), steps)
    for ranks in (2, 3, 4, 6):
        assert global_batches(on_ranks(mixed, 12, ranks, **options), steps) == alone


@pytest.mark.parametrize("mix", ["rank", "record"])
def test_slots_that_choose_alone_have_whole_passes_at_each_windows_end(mixed, mix):
    shares = {"big": 6, "mid": 3, "ten": 1}
    batches = global_batches(on_ranks(mixed, 12, 3, mix=mix, probabilities=shares), 2048)
    assert sum(len(rows_by_partition([batch])) > 1 for batch in batches) > 1000
    for end in (1024, 2048):
        for name, steps in rows_by_partition(batches[:end]).items():
            rows = list(itertools.chain(*steps))
            assert abs(len(rows) / 12 - end * shares[name] / 10) <= 1
            times = Counter(rows)
            times = [times[row] for row in range(len(mixed.sources[name]))]
            assert max(times) - min(times) <= 1


def test_rank_mixing_keeps_each_local_batch_to_one_source(mixed):
    for sampler in on_ranks(mixed, 12, 3, mix="rank", temperature=5):
        assert {len({r["__source__"] for r in batch}) for batch in take(sampler, 200)} == {1}


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, {"big": 5003, "mid": 700, "ten": 10}),
        ({"probabilities": {"big": 0.7, "ten": 0.3}}, {"big": 7, "ten": 3}),
        ({"weights": {"big": 0, "ten": 35}}, {"mid": 700, "ten": 350}),
        ({"temperature": 2}, {"big": 5003**0.5, "mid": 700**0.5, "ten": 10**0.5}),
        ({"select_sources": ["ten", "mid"]}, {"mid": 700, "ten": 10}),
    ],
)
def test_shares_are_exact_over_whole_windows(mixed, options, shares):
    sampler = MultiLevelBatchSamplerMultiSource(mixed, 1, **options)
    counts = Counter(batch[0]["__source__"] for batch in take(sampler, 3072))
    assert counts.keys() == shares.keys()
    assert counts == sampler.stats()["records"]
    for name, share in shares.items():
        assert abs(counts[name] - 3072 * share / sum(shares.values())) <= 1


def test_the_order_ignores_the_scale_of_shares_and_the_order_of_sources(tmp_path):
    one = write_index(tmp_path / "one", {"a": 500, "b": 90})
    other = write_index(tmp_path / "other", {"c": 4, "b": 90, "a": 500}, block_rows=[5], fanout=2)
    assert global_batches(on_ranks(one, 8, 1, probabilities={"a": 0.7, "b": 0.3}), 300) == (
        global_batches(on_ranks(other, 8, 1, probabilities={"b": 3, "a": 7, "c": 0}), 300)
    )


@pytest.mark.parametrize("rows", [100, 3000])
def test_one_seeds_second_pass_is_not_the_next_seeds_first(tmp_path, rows):
    index = write_index(tmp_path, {"a": rows})
    first, second = take(MultiLevelBatchSampler(index, rows, seed=0), 2)
    (other,) = take(MultiLevelBatchSampler(index, rows, seed=1), 1)
    for one, another in itertools.combinations([first, second, other], 2):
        assert sum(a == b for a, b in zip(one, another, strict=True)) < rows / 10


def test_a_small_source_comes_in_a_new_order_on_each_pass(mixed):
    batches = global_batches(on_ranks(mixed, 1, 1, probabilities={"big": 1, "ten": 1}), 1024)
    rows = [row for (row,) in rows_by_partition(batches)["ten"]]
    passes = [tuple(rows[start : start + 10]) for start in range(0, 500, 10)]
    assert {tuple(sorted(one)) for one in passes} == {tuple(range(10))}
    assert len(set(passes)) == 50


def test_unshuffled_epochs_are_in_row_order(tmp_path):
    index = write_index(tmp_path, {"z": {"b": 11, "a": 2500}, "y": 5})
    epoch = global_batches(on_ranks(index, 2, 2, endless=False, shuffle=False, padding=True))
    assert list(itertools.chain(*epoch)) == texts(index)


def test_rows_past_two_to_the_32_resolve_rightly(tmp_path):
    index = write_huge_index(tmp_path, [36, 250, 250, 63])
    sampler = MultiLevelBatchSampler(index, 16, with_ids=True, read=ReadOptions(lanes=32))
    sampler.seek(10**12)
    records = list(itertools.chain(*take(sampler, 8)))
    assert sum(record["__row__"] > 2**32 for record in records) > 100
    assert all(record["id"] == record["__row__"] % 7168 for record in records)


def test_buckets_of_any_size_come_whole_and_unmixed(tmp_path):
    index = write_index(tmp_path, {"a": {"w": 1, "x": 3, "y": 11, "z": 1000}})
    epoch = list(MultiLevelBatchSampler(index, 10, endless=False, with_ids=True))
    assert {len({record["__bucket__"] for record in batch}) for batch in epoch} == {1}
    by_row = sorted(itertools.chain(*epoch), key=lambda record: record["__row__"])
    assert texts(by_row) == texts(index)


def test_batch_sizes_can_differ_while_probabilities_count_steps(tmp_path):
    index = write_index(tmp_path, {"images": 900, "videos": {"long": 100, "short": 400}})
    sizes = {"images": 64, "videos": 4, ("videos", "long"): 1}
    sampler = MultiLevelBatchSamplerMultiSource(
        index, sizes, probabilities={"images": 1, "videos": 1}
    )
    shapes = Counter((batch[0].get("__bucket__"), len(batch)) for batch in take(sampler, 1024))
    assert shapes == {(None, 64): 512, ("long", 1): 256, ("short", 4): 256}
