"""`share_by`, `max_passes`, `min_bucket` and `window`, and the warnings about shares."""

from collections import Counter

import pytest

from mlindex import (
    SAMPLERS,
    ArgumentError,
    MlindexWarning,
    MultiLevelBatchSampler,
    build_index,
)
from tests.indexes import with_rows, write_index
from tests.sampling import assert_whole_passes, global_batches, on_ranks, rows_by_partition, take

SIZES = {"big": 2000, "math": 103, "photos": {"tall": 200, "wide": 50, "rare": 3}}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return write_index(tmp_path_factory.mktemp("shares"), SIZES, run_rows=64)


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Their documents have 40, 4 and 10 tokens on average, and they have 4,000, 4,000 and 1,000."""
    lengths = {"web": [30, 50] * 50, "chat": [4] * 1000, "math": [10] * 100}
    records = {name: [{"ids": [1] * n} for n in own] for name, own in lengths.items()}
    return build_index(records, tmp_path_factory.mktemp("corpora"))


def step_counts(batches):
    return {name: len(steps) for name, steps in rows_by_partition(batches).items()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"probabilities": {"web": 6, "chat": 3, "math": 1}}, [0.6, 0.3, 0.1]),
        ({"temperature": 2}, [0.4, 0.4, 0.2]),
        ({"weights": {"math": 2}}, [0.4, 0.4, 0.2]),
    ],
)
def test_shares_count_tokens(corpora, options, expected):
    config = {"NAME": "MultiLevelBatchSamplerMultiSource", "SHARE_BY": "len(ids)"}
    config |= {"BATCH_SIZE": {"web": 2, "chat": 5, "math": 1}}
    sampler, tokens = SAMPLERS.build(config, index_file=corpora, **options), Counter()
    for batch in take(sampler, 1024):
        tokens[batch[0]["__source__"]] += sum(len(record["ids"]) for record in batch)
    found = [tokens[name] / tokens.total() for name in ("web", "chat", "math")]
    assert found == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("passes", "steps"), [(4, 52), (1, 13), (0.5, 7), (2.25, 29)])
def test_a_source_stops_with_a_short_step(index, passes, steps):
    options = {"probabilities": {"big": 3, "math": 1}, "max_passes": {"math": passes}}
    batches = global_batches(on_ranks(index, 8, 2, **options), 400)
    assert step_counts(batches) == {"math": steps, "big": 400 - steps}
    assert sum(map(len, rows_by_partition(batches)["math"])) == int(103 * passes)
    for name, rows in rows_by_partition(batches).items():
        assert_whole_passes(rows, [SIZES[name]])
    # Up to there it is the order without a limit.
    end = max(step for step, batch in enumerate(batches) if batch[0].startswith("math"))
    plain = on_ranks(index, 8, 1, probabilities=options["probabilities"])
    assert global_batches(plain, end) == batches[:end]
    for step in (end, end + 1, end + 2):
        state = on_ranks(index, 8, 1, **options)[0].state_dict(step=step)
        assert global_batches(on_ranks(index, 8, 4, state, **options), 9) == batches[step:][:9]


def test_a_limit_holds_for_each_bucket_through_stages_and_restarts(index):
    stages = {0: {"big": 1, "photos": 1}, 30: {"big": 1}, 60: {"big": 1, "photos": 9}}
    options = {"probabilities": stages, "max_passes": {"photos": 2}, "min_bucket": 10}
    first = on_ranks(index, 4, 1, **options)
    batches = global_batches(first, 70)
    batches += global_batches(on_ranks(index, 8, 2, first[0].state_dict(), **options), 300)
    drawn = {name: sum(map(len, steps)) for name, steps in rows_by_partition(batches).items()}
    assert (drawn["photos/tall"], drawn["photos/wide"]) == (400, 100)


def test_a_limit_far_away_is_found_without_drawing(index):
    options = {"probabilities": {"big": 1, "math": 1}, "max_passes": {"math": 10**9}}
    (sampler,) = on_ranks(index, 1, 1, **options)
    sampler.seek(2 * 103 * 10**9 - 1024)
    assert step_counts(global_batches([sampler], 1100))["math"] == 512


def test_a_job_whose_sources_all_run_out_says_so_before_and_then(index):
    with pytest.warns(MlindexWarning, match="At step 21, every source"):
        (sampler,) = on_ranks(index, 10, 1, select_sources="math", max_passes={"math": 2})
    batches = iter(sampler)
    assert len(take(batches, 21)) == 21
    with pytest.raises(ArgumentError, match="At step 21, every source"):
        next(batches)
    sampler.seek(25)
    raised = on_ranks(index, 10, 1, sampler.state_dict(), select_sources="math", max_passes={})
    assert step_counts(global_batches(raised, 3)) == {"math": 3}


@pytest.mark.parametrize("endless", [True, False])
def test_small_buckets_are_left_out_and_counted(index, endless):
    sampler = MultiLevelBatchSampler(index.sources["photos"], 5, min_bucket=50, endless=endless)
    drawn = step_counts(global_batches([sampler], 1024))
    assert drawn.keys() == {"photos/tall", "photos/wide"}
    assert drawn["photos/tall"] / drawn["photos/wide"] == pytest.approx(4, abs=0.03)
    assert sampler.stats()["left_out"] == {"photos": {"buckets": 1, "records": 3}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Bucket 'rare' of 'photos' has 3 records and a step takes 128.* min_bucket=51 leaves"),
        ({"select_sources": "math"}, "Source 'math' has 103 records .* Lower `batch_size`"),
    ],
)
def test_a_batch_that_must_repeat_a_record_gets_one_warning(index, options, message):
    with pytest.warns(MlindexWarning, match=message) as caught:
        take(on_ranks(index, 128, 1, **options)[0], 3)
    assert len(caught) == 1
    on_ranks(index, 128, 1, endless=False, **options)
    on_ranks(index, 128, 1, mix="record", probabilities={"big": 1, "math": 1})


@pytest.mark.parametrize("mix", ["batch", "rank", "record"])
def test_shares_are_exact_in_every_window_and_a_stage_begins_on_time(index, mix):
    stages = {0: {"big": 3, "math": 1}, 60: {"math": 1}}
    batches = global_batches(on_ranks(index, 4, 2, probabilities=stages, mix=mix, window=20), 80)
    windows = [batches[start : start + 20] for start in range(0, 80, 20)]
    math = [sum(text.startswith("math") for batch in w for text in batch) for w in windows]
    assert math == [20, 20, 20, 80]


def test_a_window_shuffles_an_epoch_without_losing_a_record(index):
    batches = global_batches(on_ranks(index, 8, 2, endless=False, window=17))
    assert sorted(text for batch in batches for text in batch) == sorted(r["text"] for r in index)


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        ([4500], r"stage for step 4,500 begins at step 5,120\. To begin on time, use window=900"),
        ([7, 9], "step 7 would begin at step 1,024, where a later one replaces it. Also late: 1"),
    ],
)
def test_a_stage_that_cannot_begin_on_time_names_its_real_step(index, starts, message):
    stages = {0: {"big": 1}} | {start: {"big": start, "math": 1} for start in starts}
    with pytest.warns(MlindexWarning, match=message):
        on_ranks(index, 4, 1, probabilities=stages, mix="rank", window=1024)


def test_a_restore_warns_of_other_shares_but_not_of_more_rows(tmp_path):
    old = write_index(tmp_path, {"a": 100, "b": 100})
    state = on_ranks(old, 2, 1)[0].state_dict(step=5)
    with pytest.warns(MlindexWarning, match="had 50.00% of the steps, and now gets [27]5.00%"):
        on_ranks(old, 2, 1, state, weights={"a": 3})
    on_ranks(with_rows(old, {("a", None): 50}), 4, 2, state)


def test_temperature_with_one_source_points_to_source_by(tmp_path):
    alone = write_index(tmp_path, {"all": 20})
    with pytest.raises(ArgumentError, match=r"has only one.*--source-by"):
        on_ranks(alone, 2, 1, temperature=2)
    assert take(*on_ranks(alone, 2, 1, temperature=1), 1)


def test_a_job_with_a_temperature_may_select_one_of_its_sources(index):
    (batch,) = take(*on_ranks(index, 2, 1, select_sources="big", temperature=2), 1)
    assert {record["__source__"] for record in batch} == {"big"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 15}, "from 16 to 1,024"),
        ({"window": 1025}, "from 16 to 1,024"),
        ({"max_passes": 4}, "must map source names"),
        ({"max_passes": {"maths": 4}}, "Did you mean 'math'"),
        ({"max_passes": {"math": -1}}, "at least 0"),
        ({"max_passes": {"math": 4}, "mix": "rank"}, "needs mix='batch'"),
        ({"max_passes": {"math": 4}, "endless": False}, "excludes max_passes"),
        ({"share_by": "id"}, "has no statistics.*mlindex update"),
        ({"share_by": ["id"]}, "must name a field"),
        ({"min_bucket": 0}, "at least 1"),
        ({"min_bucket": 201, "probabilities": {"photos": 1}}, "every bucket of 'photos'.* 200"),
        ({"min_bucket": 201, "select_sources": "photos"}, "every bucket of 'photos'"),
    ],
)
def test_a_mistake_is_refused(index, options, message):
    with pytest.raises(ArgumentError, match=message):
        on_ranks(index, 2, 1, **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"window": 16}, "math-91 big-1189 math-49 math-23 math-72 big-1551 big-1742"),
        (
            {"window": 100, "mix": "record"},
            "big-214 math-49 big-455 math-23 math-45 big-1762 math-67",
        ),
        (
            {"max_passes": {"math": 20}, "window": 1024},
            "math-49 math-23 big-230 big-1189 big-1551 big-1742 big-757",
        ),
    ],
)
def test_new_orders_are_pinned(index, options, expected):
    (sampler,) = on_ranks(index, 2, 1, seed=1, probabilities={"big": 1, "math": 1}, **options)
    sampler.seek(2056)
    assert " ".join(batch[-1] for batch in global_batches([sampler], 7)) == expected
