"""Batches by seconds or tokens."""

import numpy as np
import pytest

from mlindex import SAMPLERS, ArgumentError, Budget, MultiLevelBatchSampler, build_index
from tests.sampling import take


def clips(durations):
    return [{"text": f"clip-{n}", "duration": duration} for n, duration in enumerate(durations)]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    records = clips([1.0, 1.5] * 200 + [2.5, 4.0] * 100 + [7.0, 12.0] * 20)
    return build_index(
        {"speech": records}, tmp_path_factory.mktemp("speech"), bucket="duration:2,5"
    )


def test_no_batch_is_over_the_budget_and_most_are_near_it(tmp_path):
    durations = np.random.default_rng(0).lognormal(1.5, 0.4, 20_000).clip(1, 30).tolist()
    index = build_index(clips(durations), tmp_path, bucket="duration:auto")
    sampler = MultiLevelBatchSampler(index, Budget("duration", 300), min_bucket=300)
    padded = [len(batch) * max(r["duration"] for r in batch) for batch in take(sampler, 200)]
    assert max(padded) <= 300
    assert np.mean(padded) > 290


@pytest.mark.parametrize(
    ("batch_size", "expected"),
    [
        (Budget("duration", 60), {30, 12, 5}),  # The last range has no edge, and its longest is 12.
        (Budget("duration", 60, max_records=20), {20, 12, 5}),
        ({"FIELD": "duration", "LIMIT": 60, "MAX_RECORDS": 20}, {20, 12, 5}),
        ({"speech": {"field": "duration", "limit": 24.5}}, {12, 4, 2}),
        ({"speech": Budget("duration", 10), ("speech", ">=5"): 3}, {5, 2, 3}),
        (Budget("len(text)", 64), {8}),
    ],
)
def test_each_bucket_takes_what_fits_at_its_edge(index, batch_size, expected):
    config = {"NAME": "MultiLevelBatchSampler", "BATCH_SIZE": batch_size}
    assert set(map(len, take(SAMPLERS.build(config, index_file=index), 200))) == expected


def test_an_epoch_is_whole_when_the_ranks_and_the_budget_change(index):
    def samplers(limit, ranks):
        budget = Budget("duration", limit)
        options = {"num_replicas": ranks, "endless": False}
        return [MultiLevelBatchSampler(index, budget, rank, **options) for rank in range(ranks)]

    first, second = samplers(30, 2), samplers(45, 3)
    batches = [batch for sampler in first for batch in take(sampler, 9)]
    for sampler in second:
        sampler.load_state_dict(first[0].state_dict())
        batches += sampler
    drawn = [r["text"] for batch in batches for r in batch if "__padding__" not in r]
    assert sorted(drawn) == sorted(record["text"] for record in index)


def test_a_record_that_fits_is_drawn_though_its_edge_does_not(tmp_path):
    index = build_index(clips([6.0, 7.0]), tmp_path, bucket="duration:10")
    assert len(next(iter(MultiLevelBatchSampler(index, Budget("duration", 8))))) == 1


@pytest.mark.parametrize(
    ("durations", "budget", "message"),
    [
        ([1.0, 9.5], ("duration", 9), r"duration is 9.5, over the budget of 9.*duration <= 9"),
        ([1.0, None], ("duration", 9), "1 record without duration.*duration != null"),
        ([0.0, 0.0], ("duration", 9), "Give `max_records`"),
        ([1.0], ("duraton", 9), "duraton"),
        ([1.0], ("text", 9), r"write len\(text\)"),
        ([1.0], (9, "duration"), "begins with a field"),
        ([1.0], ("duration", 0), "above 0"),
        ([1.0], ("duration", 9, 0), "max_records must be at least 1"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(tmp_path, durations, budget, message):
    index = build_index(clips(durations), tmp_path)
    with pytest.raises(ArgumentError, match=message):
        MultiLevelBatchSampler(index, Budget(*budget))


def test_a_budget_in_a_config_names_its_keys(index):
    config = {"NAME": "MultiLevelBatchSampler", "INDEX_FILE": index}
    with pytest.raises(ArgumentError, match="a budget needs LIMIT"):
        SAMPLERS.build(config | {"BATCH_SIZE": {"FIELD": "duration"}})
    with pytest.raises(ArgumentError, match="Did you mean 'LIMIT'"):
        SAMPLERS.build(config | {"BATCH_SIZE": {"FIELD": "duration", "LIMT": 3}})
