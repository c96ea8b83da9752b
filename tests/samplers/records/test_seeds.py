"""`with_seeds`: a seed for each draw of a record."""

import hashlib
import json

import numpy as np
import pytest

from mlindex import ArgumentError, MultiLevelBatchSampler
from tests.indexes import write_huge_index, write_index
from tests.sampling import on_ranks, take


def seeds_by_step(samplers, steps):
    runs = [take(sampler, steps) for sampler in samplers]
    return [
        sorted(
            (r["text"], r["__seed__"]) for batch in step for r in batch if "__padding__" not in r
        )
        for step in zip(*runs, strict=True)
    ]


def expected_seed(seed, source, bucket, pass_number, row):
    """The rule, in Python's own integers."""

    def split_mix(key, counter):
        x = (key + counter * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    name = json.dumps([seed, "seeds", source, bucket]).encode()
    key = int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little")
    return split_mix(split_mix(key, pass_number), row) >> 32


def test_the_seeds_are_pinned(tmp_path):
    index = write_index(tmp_path, {"a": 3})
    sampler = MultiLevelBatchSampler(index, 6, seed=1, shuffle=False, with_seeds=True)
    assert [record["__seed__"] for record in next(iter(sampler))] == [
        321554574,
        3705627842,
        219978570,
        1725200320,
        2369177621,
        3403642108,
    ]


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_seed_follows_from_the_partition_the_pass_and_the_row(tmp_path, shuffle):
    index = write_index(tmp_path, {"a": {"small": 20, "large": 300}})
    options = {"seed": 5, "shuffle": shuffle, "endless": False, "with_seeds": True}
    sampler = MultiLevelBatchSampler(index, 16, **options)
    for epoch in range(3):
        records = [record for batch in sampler for record in batch]
        expected = [expected_seed(5, "a", r["__bucket__"], epoch, r["id"]) for r in records]
        assert [record["__seed__"] for record in records] == expected
        assert len(set(expected)) == 320


@pytest.mark.parametrize("options", [{}, {"mix": "record"}, {"endless": False}], ids=str)
def test_seeds_are_the_same_after_a_resume_on_other_ranks(tmp_path, options):
    index = write_index(tmp_path, {"a": 400, "b": 50})
    (alone,) = on_ranks(index, 12, 1, with_seeds=True, **options)
    state, expected = alone.state_dict(step=9), seeds_by_step([alone], 38)
    resumed = on_ranks(index, 12, 4, state, with_seeds=True, **options)
    assert seeds_by_step(resumed, 29) == expected[9:]


def test_every_generator_takes_the_seeds_of_rows_past_32_bits(tmp_path):
    index = write_huge_index(tmp_path, [250, 250, 63])
    sampler = MultiLevelBatchSampler(index, 8, with_ids=True, with_seeds=True)
    batch = next(iter(sampler))
    assert max(record["__row__"] for record in batch) > 2**32
    for record in batch:
        assert record["__seed__"] == expected_seed(8888, "huge", None, 0, record["__row__"])
        np.random.RandomState(record["__seed__"])


def test_with_seeds_is_not_a_seed(tmp_path):
    with pytest.raises(ArgumentError, match="with_seeds must be True or False"):
        MultiLevelBatchSampler(write_index(tmp_path, {"a": 3}), 1, with_seeds=42)
